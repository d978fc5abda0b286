"""One pool's contents, with the sums that a request would otherwise take over all its GPUs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, get_args

from detectors.scheduling.fit import HOST_RESOURCES, unit_name
from detectors.scheduling.work import gpu_units
from schemas.cluster import Pod
from schemas.text import counted
from warpvane.web.views.models import Accumulated, Basis, Gpu, Pool, Resource, UnitKind, Work, Workload
from warpvane.web.views.nodes import NodeView

_NODE_TROUBLE = {
    "not_ready": "not ready",
    "cordoned": "cordoned",
    "silent": "silent",
    "no_collector": "with no collector",
}


class UnitGroup(NamedTuple):
    """The key under which a pool's units are counted."""

    model: str
    kind: UnitKind
    profile: str
    # "busy" is allocated, and not idle for ten minutes.
    state: str


@dataclass
class Mean:
    total_pct: float = 0
    gpus: int = 0

    def add(self, pct: float | None) -> None:
        if pct is not None:
            self.total_pct += pct
            self.gpus += 1

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.total_pct + other.total_pct, self.gpus + other.gpus)

    @property
    def pct(self) -> float | None:
        return round(self.total_pct / self.gpus, 1) if self.gpus else None


@dataclass
class Sums:
    units: Counter[UnitGroup] = field(default_factory=Counter)
    gpus: dict[UnitGroup, float] = field(default_factory=lambda: defaultdict(float))
    usd_per_hour: dict[UnitGroup, float] = field(default_factory=lambda: defaultdict(float))
    physical: Counter[UnitKind] = field(default_factory=Counter)
    # By basis. A GPU is under the better of those that it reports.
    activity: dict[Basis, Mean] = field(default_factory=lambda: {each: Mean() for each in get_args(Basis)})
    # Of every GPU that reports plain utilisation, with or without SM activity.
    utilization: Mean = field(default_factory=Mean)
    unpriced_gpus: int = 0

    def add(self, gpu: Gpu) -> None:
        self.physical[gpu.kind] += 1
        self.unpriced_gpus += not gpu.priced
        self.activity[gpu.basis].add(gpu.activity_pct)
        self.utilization.add(gpu.activity_pct if gpu.kind == "mig" else gpu.utilization_pct)
        for unit in gpu.units:
            state = "idle" if unit.idle_since else "busy" if unit.occupants else unit.state
            group = UnitGroup(gpu.model, unit.kind, unit.profile, state)
            self.units[group] += 1
            self.gpus[group] += unit.share
            self.usd_per_hour[group] += unit.share * gpu.usd_per_hour

    def count(self, *states: str) -> int:
        return sum(count for group, count in self.units.items() if group.state in states)

    def loss_per_hour(self, state: str) -> float:
        return sum(usd for group, usd in self.usd_per_hour.items() if group.state == state)


class PoolView(NamedTuple):
    card: Pool
    nodes: list[NodeView]
    workloads: list[Workload]
    sums: Sums

    def gpus(self) -> Iterator[Gpu]:
        return (gpu for placed in self.nodes for gpu in placed.node.gpus)


def build_pool_view(
    nodes: list[NodeView],
    workloads: list[Workload],
    work: Sequence[Work],
    pods: Iterable[Pod],
    cost: Accumulated,
) -> PoolView:
    sums, first, gpus = Sums(), nodes[0].node, [gpu for each in nodes for gpu in each.node.gpus]
    for gpu in gpus:
        sums.add(gpu)
    basis: Basis = "sm_activity" if sums.activity["sm_activity"].gpus else "utilization"
    resources = tuple(_resources(nodes, pods, gpus, sums))
    card = Pool(
        *(first.cluster, first.pool, first.project, tuple(sorted({gpu.model for gpu in gpus}))),
        nodes=len(nodes),
        gpus=len(gpus),
        units=sums.units.total(),
        allocated_units=sums.count("busy", "idle"),
        idle_units=sums.count("idle"),
        running=sum(each.state == "running" for each in work),
        waiting=sum(each.jobs for each in work if each.state == "waiting"),
        activity_pct=sums.activity[basis].pct,
        usd_per_hour=round(sum(gpu.usd_per_hour for gpu in gpus), 4),
        cost=cost,
        resources=resources,
        warnings=tuple(_warnings(nodes, sums, resources)),
    )
    return PoolView(card, nodes, workloads, sums)


def _resources(
    nodes: Iterable[NodeView], pods: Iterable[Pod], gpus: list[Gpu], sums: Sums
) -> Iterator[Resource]:
    """Whole GPUs and parts of them are never added up, even where they go by one name."""
    total: dict[tuple[str, str], float] = defaultdict(float)
    used: dict[tuple[str, str], float] = defaultdict(float)
    by_name = {each.node.name: each.listed for each in nodes if each.listed}

    @cache
    def key_of(node: str, name: str) -> tuple[str, str]:
        unit = "" if name in HOST_RESOURCES or "/mig-" in name else unit_name(by_name[node], name)
        return name, "" if unit == "GPU" else unit

    for node, listed in by_name.items():
        host = {name: listed.allocatable[name] for name in HOST_RESOURCES if name in listed.allocatable}
        for name, amount in (gpu_units(listed.advertised) | host).items():
            total[key_of(node, name)] += amount
    for pod in pods:
        for name, amount in pod.requests.items() if pod.node in by_name else ():
            used[key_of(pod.node, name)] += amount
    if not total:
        held = sum(share for group, share in sums.gpus.items() if group.state in ("busy", "idle"))
        yield Resource("GPU", round(held, 2), len(gpus))
    for name, unit in sorted(total, key=lambda key: (key[0] in HOST_RESOURCES, key)):
        yield Resource(name, round(used[name, unit], 2), round(total[name, unit], 2), unit)
    known = [gpu for gpu in gpus if gpu.memory_total_mib and gpu.memory_used_mib is not None]
    if known:
        used_mib = sum(gpu.memory_used_mib or 0 for gpu in known)
        yield Resource("gpu_memory_mib", round(used_mib), sum(gpu.memory_total_mib or 0 for gpu in known))


def _warnings(nodes: Sequence[NodeView], sums: Sums, resources: Iterable[Resource]) -> Iterator[str]:
    marks = {mark for each in nodes for mark in each.node.incidents if not mark.is_symptom}
    for severity in ("critical", "warning"):
        if count := sum(mark.severity == severity for mark in marks):
            yield counted(count, "critical incident" if severity == "critical" else "open warning")
    states = Counter[str](each.node.state for each in nodes)
    is_slurm = any(each.listed and each.listed.slurm for each in nodes)
    troubles = _NODE_TROUBLE | {"cordoned": "drained"} if is_slurm else _NODE_TROUBLE
    yield from (
        f"{counted(states[name], 'node')} {words}" for name, words in troubles.items() if states[name]
    )
    if gone := round(sum(sum(gpu_units({o.name: o.used - o.total}).values()) for o in resources)):
        yield f"{counted(gone, 'unit')} held but no longer offered"
    if impaired := sum(bool(each.node.problems) for each in nodes):
        yield f"{counted(impaired, 'collector')} partly blind"
    if sums.unpriced_gpus:
        yield f"{counted(sums.unpriced_gpus, 'GPU')} with no price"
