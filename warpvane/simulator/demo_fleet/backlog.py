"""Waiting work, each piece stuck for a different cause.

Its owners withdraw it after a while, and send more.
"""

from collections.abc import Iterator
from random import Random
from typing import Literal, NamedTuple

from schemas.cluster import Pod, QueuedWork, Scaling, WatchedObject
from schemas.vendors import NVIDIA
from warpvane.simulator.demo_fleet.assigned_groups import host_resources, in_pool
from warpvane.simulator.demo_fleet.plan import HISTORY_MINUTES
from warpvane.simulator.faults.case import Case
from warpvane.simulator.runs import OWNER_KINDS
from warpvane.simulator.timeline import MINUTE_S, Script
from warpvane.simulator.world import GpuGroup, Workload, World

_NO_NODE = "0/14 nodes are available: "
_OTHER_POOLS = "node(s) didn't match Pod's node affinity/selector."


class _Request(NamedTuple):
    workload: Workload
    pool: str
    pods: int
    units: int
    priority: int
    reason: str
    resource: str = NVIDIA.resource
    scheduler: Literal["volcano", "kueue"] | None = None
    scaling: Scaling | None = None
    # By default it is withdrawn before its wait would count as a stall.
    minutes: tuple[float, float] = (6, 12)


_WISHES = (
    _Request(
        Workload("long-context", "research", "training"),
        *("h100-training", 2, 8, 100),
        "couldn't assign flavors to pod set main: insufficient unused quota for nvidia.com/gpu",
        scheduler="kueue",
        minutes=(120, 240),
    ),
    _Request(
        Workload("translation", "speech", "training"),
        *("h100-training", 3, 8, 1500),
        "3/3 tasks in gang unschedulable: pod group is not ready, 3 Pending, 3 minAvailable",
        scheduler="volcano",
    ),
    _Request(
        Workload("depth-estimator", "vision", "training"),
        *("a100-research", 1, 8, 0),
        f"{_NO_NODE}3 Insufficient {NVIDIA.resource}, 11 {_OTHER_POOLS}",
    ),
    _Request(
        Workload("reranker", "search", "inference"),
        *("h100-mig", 2, 1, 500),
        f"{_NO_NODE}1 Insufficient nvidia.com/mig-3g.40gb, 13 {_OTHER_POOLS}",
        "nvidia.com/mig-3g.40gb",
    ),
    _Request(
        Workload("ad-ranker", "ads", "inference"),
        *("l40s-serving", 1, 2, 0),
        f"{_NO_NODE}4 Insufficient {NVIDIA.resource}, 10 {_OTHER_POOLS}",
        scaling=Scaling("at_max", "pod didn't trigger scale-up: 1 max node group size reached"),
    ),
)
_MISSPELT = _Request(
    Workload("backfill", "ads", "batch"), "a100_research", 3, 1, 0, f"{_NO_NODE}14 {_OTHER_POOLS}"
)


def _objects(world: World, wish: _Request, rng: Random) -> Iterator[WatchedObject]:
    (stem, team, workload_class), run = wish.workload, f"{rng.getrandbits(64):016x}"
    name = stem if workload_class == "inference" else f"{stem}-{next(world.numbers)}"
    if wish.scheduler:
        yield QueuedWork(
            name=name,
            namespace=team,
            scheduler=wish.scheduler,
            state="waiting",
            workload=name,
            queue=team,
            priority_class="high" if wish.priority > 1000 else "normal",
            created_ms=world.tick_ms,
            requests={wish.resource: wish.pods * wish.units},
            reason=wish.reason,
            priority=wish.priority,
        )
    gated = wish.scheduler == "kueue"
    for rank in range(wish.pods):
        yield Pod(
            name=f"{name}-{run[:5]}-{rank}",
            namespace=team,
            uid=f"{run}-{rank}",
            state="waiting",
            workload=name,
            run=run if wish.scheduler else f"{run}-{rank}",
            owner_kind="batch.volcano.sh/Job" if wish.scheduler == "volcano" else OWNER_KINDS[workload_class],
            workload_class=workload_class,
            team=team,
            priority=wish.priority,
            created_ms=world.tick_ms,
            requests={wish.resource: wish.units} | host_resources(wish.units / 8),
            pod_group=name if wish.scheduler else "",
            reason="Scheduling is blocked due to non-empty scheduling gates" if gated else wish.reason,
            constraints=in_pool(wish.pool),
            gated=gated,
            scaling=wish.scaling,
        )


def _wait(group: GpuGroup, wish: _Request, for_s: float) -> Script:
    keys = [group.world.kubernetes.put(each) for each in _objects(group.world, wish, group.rng)]
    yield for_s
    for key in keys:
        group.world.kubernetes.remove(key)


def _keep_requesting(group: GpuGroup, wish: _Request) -> Script:
    yield group.minutes(20, 40)
    while True:
        yield from _wait(group, wish, group.minutes(*wish.minutes))


def _misspell(group: GpuGroup) -> Script:
    yield (HISTORY_MINUTES - 40) * MINUTE_S
    while True:
        case = Case(group, "queue_stalled", "misspelt selector", ())
        case.begin()
        yield from _wait(group, _MISSPELT, group.minutes(60, 90))
        case.end()
        yield group.minutes(300, 600)


def backlog(group: GpuGroup) -> Iterator[Script]:
    yield _misspell(group.part(group.slots))
    yield from (_keep_requesting(group.part(group.slots), wish) for wish in _WISHES)
