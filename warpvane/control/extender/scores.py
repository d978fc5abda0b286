"""How good a node is for a pod, from 0 to the scheduler's 10. Any fault counts for more than all else."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from schemas.incidents import Incident, Severity
from schemas.usage import FleetUsage, GpuUsage
from warpvane.control.hardware_faults import hardware_faults

CRITICAL, WARNING, NEUTRAL = 0, 2, 8
# For a node that has gone quiet, which may be well or not.
_UNHEARD = 5
_CONTENTION_POINTS, _DOMAIN_POINTS, _SPLIT_POINTS = 4, 2, 1
# Contention is a matter of now.
_LATEST_MINUTES = 3


class Wish(NamedTuple):
    gpus: float
    namespace: str = ""
    job: str = ""


class _Node(NamedTuple):
    is_heard: bool
    # The load, from 0 to 1, on the GPUs that a new pod may be given.
    contention: float
    # Free GPUs, by NVLink domain. GPUs that name none are under "".
    free: Counter[str]


class Scores:
    def __init__(self, use: FleetUsage, incidents: Iterable[Incident], fresh_s: int) -> None:
        self.at_ms = use.at_ms
        # A fault that is away may well return, so its node is avoided, but not as one that is broken now.
        self._faults = {
            node: Severity.WARNING if own[0].is_away else own[0].severity
            for node, own in hardware_faults(incidents).items()
        }
        by_node: dict[str, list[GpuUsage]] = defaultdict(list)
        self._homes: dict[tuple[str, str], set[str]] = defaultdict(set)
        for gpu in use.gpus:
            by_node[gpu.node].append(gpu)
            for holding in gpu.allocations if gpu.nvlink_domain else ():
                self._homes[holding.namespace, holding.workload].add(gpu.nvlink_domain)
        self._nodes = {name: _node(gpus, use.at_ms - fresh_s * 1000) for name, gpus in by_node.items()}

    def of(self, name: str, wish: Wish) -> int:
        if name in self._faults:
            return CRITICAL if self._faults[name] is Severity.CRITICAL else WARNING
        if (node := self._nodes.get(name)) is None:
            return NEUTRAL
        if not node.is_heard:
            return _UNHEARD
        return NEUTRAL - round(_CONTENTION_POINTS * node.contention) + self._for_links(node, wish)

    def _for_links(self, node: _Node, wish: Wish) -> int:
        if wish.gpus < 2 or not (domains := {name for name in node.free if name}):
            return 0
        if not (roomy := {name for name in domains if node.free[name] >= wish.gpus}):
            # The scheduler's count is newer than ours, so too few free GPUs alone prove nothing.
            return -_SPLIT_POINTS if len(node.free) > 1 else 0
        home = self._homes.get((wish.namespace, wish.job)) if wish.job else None
        return _DOMAIN_POINTS if not home or home & roomy else 0


def _node(gpus: list[GpuUsage], heard_since_ms: int) -> _Node:
    # A slice is walled off from its neighbours, and a GPU that one pod holds whole goes to no other.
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
        any((gpu.heard_ms or 0) >= heard_since_ms for gpu in gpus),
        fmean(loads) if loads else 0,
        Counter(gpu.nvlink_domain for gpu in offered if not gpu.allocations),
    )
