"""The work that waits for each pool, which is the part of hidden demand that can be seen."""

from collections import Counter, defaultdict
from functools import cache

from msgspec import Struct

from detectors.columns import where_true
from detectors.scheduling.causes import Cause
from detectors.scheduling.fit import Room
from detectors.scheduling.work import Shape, gpu_units, waiting_work
from sinks.database import Database
from sinks.queries import Scope, find_objects, last_heard_ms
from sinks.use import read_use
from warpvane.waiting import WaitingItem, find_waiting


class Backlog(Struct, frozen=True):
    """Work that could go to several pools counts in each."""

    count: int
    # By resource, since slices and shares don't add up to GPUs.
    requests: dict[str, float]
    causes: dict[Cause, int]


def find_backlogs(database: Database, cluster: str) -> dict[tuple[str, str], Backlog]:
    """By pool and model. Nothing where Kubernetes was no longer being read when the cluster last spoke."""
    objects = find_objects(database, Scope(cluster)).get(cluster, [])
    heard_ms = last_heard_ms(database).get(cluster) or 0
    waiting = find_waiting(database, cluster, objects, heard_ms, heard_ms)
    if waiting.stale or not waiting.count:
        return {}
    room, use = Room(objects), read_use(database, cluster)
    # The ledger spells a model as the driver does, and labels don't.
    models = {gpu.node: gpu.model for gpu in use.gpus} if use else {}
    homes = [(node.pool, models.get(node.name) or node.gpu_model) for node in room.nodes]

    @cache
    def pools_for(shape: Shape) -> set[tuple[str, str]]:
        return {homes[number] for number in where_true(room.fitting(shape)).tolist()}

    by_pool = defaultdict(list)
    for work, item in zip(waiting_work(objects), waiting.items, strict=True):
        for pool in set().union(*map(pools_for, work.shapes)):
            by_pool[pool].append(item)
    return {pool: _add_up(items) for pool, items in by_pool.items()}


def _add_up(items: list[WaitingItem]) -> Backlog:
    requests: dict[str, float] = defaultdict(float)
    for item in items:
        for name, amount in gpu_units(item.requests).items():
            requests[name] += amount
    return Backlog(len(items), dict(requests), dict(Counter(item.cause for item in items).most_common()))
