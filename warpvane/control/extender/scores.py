"""How good a node is for a pod, from 0 to the scheduler's 10. Any fault counts for more than all else."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from schemas.incidents import Incident, Severity
from schemas.usage import FleetUsage, GpuUsage
from warpvane.control.hardware_faults import hardware_faults

CRITICAL, WARNING, NEUTRAL = 0, 2, 8
# For a node that has stopped reporting, which may be healthy or not.
_SILENT = 5
_CONTENTION_POINTS, _DOMAIN_POINTS, _SPLIT_POINTS = 4, 2, 1
# Only recent load counts as contention.
_LATEST_MINUTES = 3


class GpuRequest(NamedTuple):
    gpus: float
    namespace: str = ""
    job: str = ""


class _Node(NamedTuple):
    is_reporting: bool
    # The load, from 0 to 1, on the GPUs that a new pod may be given.
    contention: float
    # Free GPUs, by NVLink domain. GPUs that name none are under "".
    free: Counter[str]


class Scores:
    def __init__(self, usage: FleetUsage, incidents: Iterable[Incident], fresh_s: int) -> None:
        self.at_ms = usage.at_ms
        # A fault that has cleared for now may return, so its node is avoided, but less than a broken one.
        self._faults = {
            node: Severity.WARNING if own[0].is_away else own[0].severity
            for node, own in hardware_faults(incidents).items()
        }
        by_node: dict[str, list[GpuUsage]] = defaultdict(list)
        self._domains_by_job: dict[tuple[str, str], set[str]] = defaultdict(set)
        for gpu in usage.gpus:
            by_node[gpu.node].append(gpu)
            for allocated in gpu.allocations if gpu.nvlink_domain else ():
                self._domains_by_job[allocated.namespace, allocated.workload].add(gpu.nvlink_domain)
        self._nodes = {name: _node(gpus, usage.at_ms - fresh_s * 1000) for name, gpus in by_node.items()}

    def of(self, name: str, request: GpuRequest) -> int:
        if name in self._faults:
            return CRITICAL if self._faults[name] is Severity.CRITICAL else WARNING
        if (node := self._nodes.get(name)) is None:
            return NEUTRAL
        if not node.is_reporting:
            return _SILENT
        return NEUTRAL - round(_CONTENTION_POINTS * node.contention) + self._for_links(node, request)

    def _for_links(self, node: _Node, request: GpuRequest) -> int:
        if request.gpus < 2 or not (domains := {name for name in node.free if name}):
            return 0
        if not (roomy := {name for name in domains if node.free[name] >= request.gpus}):
            # The scheduler's count is newer than ours, so too few free GPUs alone prove nothing.
            return -_SPLIT_POINTS if len(node.free) > 1 else 0
        job_domains = self._domains_by_job.get((request.namespace, request.job)) if request.job else None
        return _DOMAIN_POINTS if not job_domains or job_domains & roomy else 0


def _node(gpus: list[GpuUsage], fresh_since_ms: int) -> _Node:
    # A MIG slice is isolated from its neighbours, and a fully allocated GPU goes to no other pod.
    offered = [
        gpu
        for gpu in gpus
        if gpu.allocations_known and not gpu.sliced and sum(each.share for each in gpu.allocations) < 0.999
    ]
    loads = [
        fmean(known) / 100
        for gpu in offered
        if (known := [each for each in gpu.utilization_pct[-_LATEST_MINUTES:] if each is not None])
    ]
    return _Node(
        any((gpu.heard_ms or 0) >= fresh_since_ms for gpu in gpus),
        fmean(loads) if loads else 0,
        Counter(gpu.nvlink_domain for gpu in offered if not gpu.allocations),
    )
