"""What waits in a cluster, why, and where it could go: for `status`, `capacity` and the dashboard."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple, get_args

from msgspec import Struct

from detectors.arrays.columns import where_true
from detectors.scheduling.causes import IDLE_AFTER_MS, MAX_SHAPES, Cause, Why, idle_allocations
from detectors.scheduling.fit import Room
from detectors.scheduling.slurm import causes_in
from detectors.scheduling.work import Shape, Source, Work, waiting_work
from schemas.cluster import STALE_CLUSTER_MS, ClusterNode, FleetObject, Watcher
from schemas.text import clean_name
from schemas.usage import FleetUsage, GpuUsage
from sinks.database.connection import Database
from sinks.history.usage import read_usage

# How the capacity plan and the dashboard word each cause.
CAUSE_WORDS: dict[Cause, str] = {cause: cause.replace("_", " ") for cause in get_args(Cause)} | {
    "capacity": "no free capacity",
    "priority": "held by lower priority",
    "cpu_memory": "CPU or memory",
    "idle_gpus": "GPUs held idle",
    "scale_up": "scaling up",
    "autoscaler_max": "autoscaler at maximum",
    "unknown": "cause unknown",
    "other": "another cause",
}


class Queued(NamedTuple):
    work: Work
    why: Why
    # The nodes that could take it once they are open and empty, counted by pool and GPU model.
    fitting_nodes: Counter[tuple[str, str]]


class WaitingItem(Struct, frozen=True):
    kind: Source
    namespace: str
    name: str
    workload: str
    queue: str
    priority: int | None
    requests: dict[str, float]
    since_ms: int
    wait_s: float
    cause: Cause
    detail: str
    # The scheduler's own words.
    reason: str
    # How many it stands for, which is more than one only in Slurm.
    jobs: int = 1


class WaitTotals(Struct, frozen=True):
    count: int
    mean_wait_s: float


class Waiting(Struct, frozen=True):
    count: int
    mean_wait_s: float | None
    # Whether the cluster has stopped reporting. Waits then end at its last report.
    stale: bool
    # The commonest first.
    by_cause: dict[str, WaitTotals]
    by_kind: dict[str, WaitTotals]
    # The oldest first.
    items: list[WaitingItem]


def pool_of(sampled: GpuUsage | None, listed: ClusterNode | None) -> str:
    """A node's pool, as the ledger spells it."""
    return (sampled.pool if sampled else "") or clean_name(listed.pool if listed else "")


def last_reported_ms(objects: Iterable[FleetObject]) -> int | None:
    """When `collect-cluster` last reported the pods. None if the cluster has no such collector."""
    return next((each.stated_ms for each in objects if isinstance(each, Watcher)), None)


def waited_s(since_ms: int, until_ms: int) -> int:
    return max(until_ms - since_ms, 0) // 1000


def explain_queue(objects: Sequence[FleetObject], usage: FleetUsage | None) -> list[Queued]:
    """The oldest first."""
    if not (waiting := waiting_work(objects)):
        return []
    room, sampled = Room(objects), {gpu.node: gpu for gpu in usage.gpus} if usage else {}
    is_current = usage and (last_reported_ms(objects) or 0) - usage.at_ms <= STALE_CLUSTER_MS
    causes = causes_in(room)(room, waiting, _idle_runs(usage) if usage and is_current else ())
    # The ledger spells a model as the driver does, and labels don't.
    places = [
        (pool_of(gpu := sampled.get(node.name), node), (gpu and gpu.model) or node.gpu_model)
        for node in room.nodes
    ]

    @cache
    def fitting_nodes(shape: Shape) -> Counter[tuple[str, str]]:
        if fitting_nodes.cache_info().currsize >= MAX_SHAPES:
            return Counter()
        fitting = room.fitting_once_open(shape)
        large = fitting & room.large_enough(shape)
        return Counter(places[each] for each in where_true(large if large.any() else fitting).tolist())

    @cache
    def of_all(shapes: tuple[Shape, ...]) -> Counter[tuple[str, str]]:
        return sum(map(fitting_nodes, shapes), Counter())

    return [Queued(work, causes.of(work), of_all(work.shapes)) for work in waiting]


def find_waiting(
    database: Database, cluster: str, objects: Sequence[FleetObject], received_ms: int | None, now_ms: int
) -> Waiting:
    """`objects` and `received_ms` are the cluster's, from `find_objects` and `last_heard_ms`."""
    known_ms = min(
        (each for each in (received_ms, last_reported_ms(objects)) if each is not None), default=now_ms
    )
    stale = now_ms - known_ms > STALE_CLUSTER_MS
    at_ms = known_ms if stale else now_ms
    items = [
        WaitingItem(
            *(work.source, work.namespace, work.name, work.workload, work.queue, work.priority),
            *(dict(work.requests), work.since_ms, waited_s(work.since_ms, at_ms)),
            *(why.cause, why.detail, work.reason),
            jobs=work.jobs,
        )
        for work, why, _ in explain_queue(objects, read_usage(database, cluster))
    ]
    mean_s = _totals(items).mean_wait_s if items else None
    return Waiting(
        sum(each.jobs for each in items), mean_s, stale, _by("cause", items), _by("kind", items), items
    )


def _idle_runs(usage: FleetUsage) -> set[tuple[str, str]]:
    return idle_allocations(
        (
            gpu.node,
            [each.run for each in gpu.allocations],
            gpu.idle_since_ms is not None and usage.at_ms - gpu.idle_since_ms >= IDLE_AFTER_MS,
        )
        for gpu in usage.gpus
    )


def _totals(items: Sequence[WaitingItem]) -> WaitTotals:
    count = sum(each.jobs for each in items)
    return WaitTotals(count, round(sum(each.wait_s * each.jobs for each in items) / count, 1))


def _by(field: str, items: Sequence[WaitingItem]) -> dict[str, WaitTotals]:
    groups: dict[str, list[WaitingItem]] = defaultdict(list)
    for each in items:
        groups[getattr(each, field)].append(each)
    return {name: _totals(own) for name, own in sorted(groups.items(), key=lambda group: -len(group[1]))}
