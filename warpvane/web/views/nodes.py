"""Builds a cluster's nodes from its GPUs' usage, its Kubernetes objects and its open incidents."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from schemas.cluster import ClusterNode, FleetObject, NodeCollector
from schemas.incidents import GpuRef, Incident
from schemas.text import counting_order
from schemas.usage import FleetUsage, GpuUsage
from sinks.ledger.prices import Prices
from warpvane.reports.waiting import pool_of
from warpvane.web.views.models import Gpu, Mark, Node
from warpvane.web.views.units import Divider, Part, slots_by_gpu, whole_readings

# Three samples at the longest usual interval.
_SILENT_MS = 180_000
# A code from before the collector came, and a node that was stopped or scaled down.
_NOT_BLINDNESS = ("earlier_xid", "stopped")
# A GPU with an incident of these kinds can't be given work, even if it is unallocated.
_BREAKING_KINDS = ("gpu_lost",)

_Blamed = list[tuple[Mark, Sequence[GpuRef]]]


class NodeView(NamedTuple):
    node: Node
    listed: ClusterNode | None
    # For each of the node's GPUs.
    parts: list[list[Part]]
    usages: Sequence[GpuUsage]


def _by_node(incidents: Sequence[Incident]) -> dict[str, _Blamed]:
    """The most severe first. An incident that has cleared for now, or a recovered GPU, gets no mark."""
    found: dict[str, _Blamed] = defaultdict(list)
    present = (each for each in incidents if not each.cleared_at)
    for each in sorted(present, key=lambda each: (-each.severity.rank, each.caused_by is not None)):
        mark = Mark(each.id, each.kind, each.severity, each.caused_by is not None)
        refs: dict[str, list[GpuRef]] = {ref.node: [] for ref in each.gpus}
        for ref in each.gpus:
            if not each.has_recovered(ref):
                refs[ref.node].append(ref)
        for node in refs or each.nodes:
            found[node].append((mark, refs.get(node, ())))
    return found


def _names(ref: GpuRef, gpu: GpuUsage) -> bool:
    if ref.uuid and gpu.id.startswith("GPU-"):
        return ref.uuid == gpu.id
    return ref.index is not None and ref.index == gpu.index


def build_node_views(
    usage: FleetUsage, objects: Sequence[FleetObject], incidents: Sequence[Incident], prices: Prices
) -> Iterator[NodeView]:
    listed = {each.name: each for each in objects if isinstance(each, ClusterNode)}
    collectors = {each.name: each for each in objects if isinstance(each, NodeCollector)}
    sampled = {name: list(own) for name, own in groupby(usage.gpus, lambda gpu: gpu.node)}
    blamed, projects = _by_node(incidents), dict[str, str]()
    hung_runs = {each.run for each in incidents if each.kind == "hang" and not each.cleared_at}
    for name in sorted(sampled.keys() | listed.keys(), key=counting_order):
        usages, own = sampled.get(name, []), listed.get(name)
        pool = pool_of(usages[0] if usages else None, own)
        capacity = (usages[0].capacity if usages else "") or (own.capacity_type if own else "")
        if pool not in projects:
            projects[pool] = prices.billing.project_of(usage.cluster, pool)
        place, marks = (usage.cluster, pool, projects[pool], name), blamed.get(name, [])
        state = _state(usages, own, usage.at_ms)
        divider, gpus, parts = Divider(usage.at_ms, state == "ready", hung_runs), [], []
        rates = {
            model: prices.rate(model, usage.cluster, pool, capacity) for model in {o.model for o in usages}
        }
        for gpu, slots in zip(usages, slots_by_gpu(usages, own), strict=True):
            its = tuple([mark for mark, refs in marks if any(_names(ref, gpu) for ref in refs)])
            whole, rate = whole_readings(gpu), rates[gpu.model]
            parts.append(divider.parts(gpu, slots, whole, any(o.kind in _BREAKING_KINDS for o in its)))
            units = tuple([part.unit for part in parts[-1]])
            gpus.append(
                Gpu(
                    *(*place, gpu.id, gpu.index, gpu.model, units[0].kind),
                    *(whole.activity_pct, whole.basis, whole.utilization_pct),
                    *(gpu.memory_used_mib, gpu.memory_total_mib, gpu.temperature_c, gpu.power_w),
                    usd_per_hour=float(rate.usd_per_hour),
                    priced=rate.priced,
                    units=units,
                    incidents=its,
                )
            )
        problems = collectors[name].problems if name in collectors else ()
        node = Node(
            *place,
            state,  # type: ignore[arg-type]
            next((gpu.nvlink_domain for gpu in usages if gpu.nvlink_domain), ""),
            own.instance_type if own else "",
            capacity,
            tuple(each.detail for each in problems if each.kind not in _NOT_BLINDNESS),
            tuple(gpus),
            tuple(mark for mark, _ in marks),
            own.slurm.in_words if own and own.slurm else "",
        )
        yield NodeView(node, own, parts, usages)


def _state(usages: Sequence[GpuUsage], listed: ClusterNode | None, at_ms: int) -> str:
    if listed and listed.state != "ready":
        return listed.state
    if not usages:
        return "no_collector"
    return "silent" if at_ms - max(gpu.heard_ms or 0 for gpu in usages) > _SILENT_MS else "ready"
