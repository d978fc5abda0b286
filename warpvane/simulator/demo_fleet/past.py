"""Makes up hourly ledger rows for the weeks before the history, which would take too long to sample."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from math import cos, tau
from random import Random
from typing import NamedTuple

from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS
from schemas.goodput import RunTime
from schemas.ledger import Account, Amounts, LedgerDelta, LedgerState, PoolChange, PoolGpus
from schemas.store import Baseline, DayPeaks
from schemas.text import qualified
from warpvane.simulator.demo_fleet.assigned_groups import owner_names
from warpvane.simulator.demo_fleet.build import node_names
from warpvane.simulator.demo_fleet.mig import LEVELS_PCT
from warpvane.simulator.demo_fleet.plan import MIG_LAYOUT, Assignment, DemoCluster, Pool
from warpvane.simulator.hardware import MIG_KIT
from warpvane.simulator.workloads.serving import is_weekend
from warpvane.simulator.workloads.sharing import REPLICAS

# Longer than any month, so that even on the 31st there is a past month to close.
PAST_DAYS = 32
_BUSIEST_HOUR = 14
# Of a job's first hour.
_STARTING_SHARE = 0.08
_FORGOTTEN_SHARE = 0.05


class _Hour(NamedTuple):
    start_ms: int
    # From 0 on a weekend's night to 1 on a weekday's afternoon.
    busyness: float
    demand: float


class _Usage(NamedTuple):
    """One workload's use of its GPUs for one hour."""

    assignment: Assignment
    name: str
    gpus: float
    utilization: float
    idle_share: float = 0


def _first_ms(until_ms: int) -> int:
    return until_ms // HOUR_MS * HOUR_MS - PAST_DAYS * DAY_MS


def _hours(pool: Pool, until_ms: int) -> Iterator[_Hour]:
    first_ms, (early, late) = _first_ms(until_ms), pool.demand
    for start_ms in range(first_ms, until_ms, HOUR_MS):
        daylight = (1 + cos(tau * (start_ms / DAY_MS - _BUSIEST_HOUR / 24))) / 2
        busyness = daylight * (0.35 if is_weekend(start_ms / 1000) else 1)
        yield _Hour(
            start_ms, busyness, early + (late - early) * (start_ms - first_ms) / (until_ms - first_ms)
        )


def _jobs(
    assignment: Assignment, hours: list[_Hour], numbers: Iterator[int], rng: Random
) -> Iterator[_Usage | None]:
    most_hours = {"long_training": 120, "notebooks": 7}.get(assignment.use, 6)
    name, left, utilization, forgotten = "", 0, 0.0, 0
    for hour in hours:
        chance = hour.demand**2 * (0.15 + 1.4 * hour.busyness) * (0.6 if assignment.use == "notebooks" else 1)
        if starts := not left and rng.random() < chance:
            name, left = f"{assignment.name}-{next(numbers)}", rng.randint(most_hours // 3, most_hours)
            utilization = rng.uniform(0.35, 0.7) if assignment.use == "notebooks" else rng.uniform(0.75, 0.98)
            forgotten = rng.randint(1, 9) if rng.random() < _FORGOTTEN_SHARE else 0
            left += forgotten
        idle_share = (
            1 if left <= forgotten else 0.55 if assignment.use == "notebooks" else _STARTING_SHARE * starts
        )
        yield _Usage(assignment, name, assignment.gpus, utilization, idle_share) if left else None
        left = max(left - 1, 0)


def _steady(assignment: Assignment, gpus: float, peak: float, hours: list[_Hour]) -> Iterator[_Usage]:
    for hour in hours:
        idle_share = 1 - 0.4 * hour.busyness if assignment.use == "sparse_service" else 0
        yield _Usage(assignment, assignment.name, gpus, peak * (0.65 + 0.35 * hour.busyness), idle_share)


def _allocations(
    pool: Pool, hours: list[_Hour], numbers: Iterator[int], rng: Random
) -> Iterator[Iterator[_Usage | None]]:
    for assignment in pool.assignments:
        if assignment.is_numbered:
            yield _jobs(assignment, hours, numbers, rng)
        elif assignment.use == "mig":
            # The ledger goes by the whole GPU's work, so it books an idle slice beside a busy one as busy.
            pieces = [piece for own in MIG_LAYOUT for piece in own if piece.state != "empty"]
            for owner in dict.fromkeys(piece.assignment for piece in pieces):
                gpus = sum(piece.share for piece in pieces if piece.assignment == owner)
                yield _steady(owner, gpus, LEVELS_PCT["warm"][0] / 100, hours)
        elif assignment.use == "shared":
            yield _steady(assignment, assignment.gpus * assignment.sharers / REPLICAS, 0.6, hours)
        elif assignment.use != "free":
            yield _steady(assignment, assignment.gpus, assignment.utilization, hours)


def _capacity(demo: DemoCluster, pool: Pool) -> str:
    return pool.capacity if demo.scheduler == "kubernetes" else ""


def _pool_ledger(
    demo: DemoCluster, pool: Pool, until_ms: int, numbers: Iterator[int], rng: Random
) -> Iterator[LedgerDelta]:
    hours, model = list(_hours(pool, until_ms)), pool.kit.model
    nobody = Account(model.name, pool=pool.name, capacity=_capacity(demo, pool))
    for hour, *allocations in zip(hours, *_allocations(pool, hours, numbers, rng), strict=True):
        length_ms = min(until_ms - hour.start_ms, HOUR_MS)
        free_ms = pool.gpus * length_ms
        sums: dict[tuple[Account, LedgerState], Amounts] = defaultdict(lambda: Amounts(0))
        for held in filter(None, allocations):
            namespace, workload = owner_names(demo, held.assignment, held.name)
            account = Account(
                model.name, namespace, workload, held.assignment.team, held.assignment.user, *nobody[5:]
            )
            held_ms = int(held.gpus * length_ms)
            idle_ms = int(held_ms * held.idle_share)
            busy_ms, free_ms = held_ms - idle_ms, free_ms - held_ms
            power_w = model.loaded_w + 0.75 * held.utilization * (model.limit_w - model.loaded_w)
            busy = Amounts(busy_ms, int(busy_ms * power_w), int(1000 * busy_ms * held.utilization))
            sums[account, "busy"] = busy.plus(sums[account, "busy"])
            sums[account, "idle"] = Amounts(idle_ms, int(idle_ms * model.loaded_w), 0).plus(
                sums[account, "idle"]
            )
        sums[nobody, "unallocated"] = Amounts(free_ms, int(free_ms * model.empty_w))
        for (account, state), amounts in sums.items():
            if amounts.gpu_ms:
                yield LedgerDelta(hour.start_ms, account, state, *amounts, 0, length_ms // MINUTE_MS)


def past_ledger(demo: DemoCluster, seed: int, until_ms: int) -> Iterator[LedgerDelta]:
    """Every GPU's time is booked once, up to that minute."""
    rng, numbers = Random(f"past {demo.cluster} {seed}"), count(1)
    for pool in demo.pools:
        yield from _pool_ledger(demo, pool, until_ms, numbers, rng)


def past_run_times(ledger: Iterable[LedgerDelta]) -> Iterator[RunTime]:
    """The same time by run, so that goodput agrees with the ledger. Each workload is one run."""
    for each in ledger:
        if each.state == "busy" or each.state == "idle":
            yield RunTime(
                each.hour_ms, each.minutes, each.account, each.account.workload, each.state, each.gpu_ms
            )


def _day_peaks(pool: Pool, assignment: Assignment, day: int, gpu_s: float) -> DayPeaks:
    card_mib = pool.kit.model.memory_mib
    # Tasks are even, while any service has moments at its limit. Each replica is a run of one GPU.
    peak_pct = round(100 * assignment.utilization) if assignment.use == "tasks" else 100
    times_s, memory_mib = (
        (gpu_s, gpu_s, int(gpu_s / assignment.gpus)),
        (int(assignment.memory * card_mib), card_mib),
    )
    return DayPeaks(day, *times_s, *memory_mib, peak_pct, peak_pct, 1, 1, assignment.use in ("mig", "shared"))


def past_baselines(demo: DemoCluster, ledger: Iterable[LedgerDelta], until_ms: int) -> Iterator[Baseline]:
    """Only the daily peaks of lasting workloads, by which requests are sized."""
    days_ms: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for each in ledger:
        days_ms[each.account.namespace, each.account.workload][each.hour_ms // DAY_MS] += each.gpu_ms
    for pool in demo.pools:
        assignments = (
            [piece.assignment for own in MIG_LAYOUT for piece in own]
            if pool.kit == MIG_KIT
            else pool.assignments
        )
        for names, assignment in {
            owner_names(demo, each, each.name): each for each in assignments if each.name
        }.items():
            if peaks := [_day_peaks(pool, assignment, day, ms / 1000) for day, ms in days_ms[names].items()]:
                yield Baseline(qualified(*names), pool.kit.model.name, until_ms, {}, peaks=tuple(peaks))


def past_pools(demo: DemoCluster, until_ms: int) -> Iterator[PoolChange]:
    for pool in demo.pools:
        holding = PoolGpus(pool.name, pool.kit.model.name, _capacity(demo, pool), pool.kit.model.per_node)
        yield from (PoolChange(name, _first_ms(until_ms), (holding,)) for name in node_names(pool))
