"""How much work waits in a cluster, for how long and why: for `status` and the dashboard."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from detectors.scheduling.causes import IDLE_AFTER_MS, Cause, Causes, idle_holders
from detectors.scheduling.fit import Room
from detectors.scheduling.work import Source, waiting_work
from schemas.cluster import STALE_CLUSTER_MS, FleetObject, Watcher
from schemas.use import FleetUse
from sinks.database import Database
from sinks.use import read_use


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


class Tally(Struct, frozen=True):
    count: int
    mean_wait_s: float


class Waiting(Struct, frozen=True):
    count: int
    mean_wait_s: float | None
    # Whether the cluster is no longer stated. Waits then end at the last news of it.
    stale: bool
    # The commonest first.
    by_cause: dict[str, Tally]
    by_kind: dict[str, Tally]
    # The oldest first.
    items: list[WaitingItem]


def find_waiting(
    database: Database, cluster: str, objects: Sequence[FleetObject], heard_ms: int | None, now_ms: int
) -> Waiting:
    """`objects` and `heard_ms` are the cluster's, from `find_objects` and `last_heard_ms`."""
    stated_ms = [each.stated_ms for each in objects if isinstance(each, Watcher)]
    known_ms = min([now_ms if heard_ms is None else heard_ms, *stated_ms])
    stale = now_ms - known_ms > STALE_CLUSTER_MS
    at_ms, items = known_ms if stale else now_ms, []
    if waiting := waiting_work(objects):
        causes = Causes(Room(objects), waiting, _idle(database, cluster, at_ms))
        items = [
            WaitingItem(
                *(work.source, work.namespace, work.name, work.workload, work.queue, work.priority),
                *(dict(work.requests), work.since_ms, max(at_ms - work.since_ms, 0) // 1000),
                *(why.cause, why.detail, work.reason),
            )
            for work, why in zip(waiting, map(causes.of, waiting), strict=True)
        ]
    mean_s = _tally(items).mean_wait_s if items else None
    return Waiting(len(items), mean_s, stale, _by("cause", items), _by("kind", items), items)


def _idle(database: Database, cluster: str, at_ms: int) -> set[tuple[str, str]]:
    use = read_use(database, cluster)
    if use is None or at_ms - use.at_ms > STALE_CLUSTER_MS:
        return set()
    return idle_runs(use)


def idle_runs(use: FleetUse) -> set[tuple[str, str]]:
    return idle_holders(
        (
            gpu.node,
            [each.run for each in gpu.holders],
            gpu.idle_since_ms is not None and use.at_ms - gpu.idle_since_ms >= IDLE_AFTER_MS,
        )
        for gpu in use.gpus
    )


def _tally(items: Sequence[WaitingItem]) -> Tally:
    return Tally(len(items), round(sum(each.wait_s for each in items) / len(items), 1))


def _by(field: str, items: Sequence[WaitingItem]) -> dict[str, Tally]:
    groups: dict[str, list[WaitingItem]] = defaultdict(list)
    for each in items:
        groups[getattr(each, field)].append(each)
    return {name: _tally(own) for name, own in sorted(groups.items(), key=lambda group: -len(group[1]))}
