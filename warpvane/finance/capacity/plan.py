"""Reads the database and works out the whole plan. It prints nothing, and its result encodes as JSON."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from schemas.clock import DAY_MS, HOUR_MS, to_datetime
from schemas.errors import UserError
from schemas.text import listed
from sinks.database.connection import Database
from sinks.database.queries import cluster_names
from sinks.history.baselines import read_peaks
from sinks.ledger.pool_changes import spans_without_gpus_ms
from sinks.ledger.pool_hours import last_booked_hour_ms, read_pool_hours, read_workload_days
from sinks.ledger.prices import Prices
from warpvane.finance.capacity.backlog import Backlog, find_backlogs
from warpvane.finance.capacity.forecast import HISTORY_HOURS, MAX_HORIZON_DAYS
from warpvane.finance.capacity.history import PoolHistory, histories
from warpvane.finance.capacity.idle import IdleSpan, idle_spans
from warpvane.finance.capacity.outlook import Outlook, look_ahead
from warpvane.finance.capacity.workloads import LeftAlone, Suggestion, first_day, size_workloads
from warpvane.names import check_known

MAX_POOLS = 500
# A cluster whose ledger ended this long before the newest is planned only if it is named.
_ENDED_MS = 28 * DAY_MS


class Question(NamedTuple):
    """`model` is any part of the name. `gpus` stands in for the size or the maximum of a single pool."""

    cluster: str | None = None
    pool: str | None = None
    model: str | None = None
    horizon_days: int = 28
    gpus: int | None = None

    def covers(self, pool: str, model: str) -> bool:
        return self.pool in (None, pool) and (self.model or "").casefold() in model.casefold()


class Note(Struct, frozen=True):
    label: str
    lines: tuple[str, ...]


class Summary(Struct, frozen=True):
    """What is said of the whole plan."""

    timezone: str = "UTC"
    # Where the plan is not what was asked for, or not of the present.
    warnings: tuple[str, ...] = ()
    # How to read the figures.
    key: tuple[str, ...] = ()
    suggestions: str = ""
    caution: str = ""
    left_alone: str = ""
    # Each is labelled with its number of workloads.
    reasons: tuple[Note, ...] = ()


class PoolPlan(Outlook, frozen=True, kw_only=True):
    cluster: str
    pool: str
    model: str
    # None with too little history.
    idle: tuple[IdleSpan, ...] | None
    waiting: Backlog | None
    # The same in sentences, which `wording.py` fills in for the terminal and the dashboard alike.
    headline: str = ""
    notes: tuple[Note, ...] = ()


class Plan(Struct, frozen=True):
    timezone: str
    currency: str
    horizon_days: int
    # The most pressing first, and the largest saving.
    pools: list[PoolPlan]
    suggestions: list[Suggestion]
    left_alone: list[LeftAlone]
    ended_clusters: dict[str, datetime]
    summary: Summary = Summary()

    @property
    def saved(self) -> Decimal:
        return sum((each.saved for each in self.suggestions), Decimal(0))


def make_plan(database: Database, prices: Prices, question: Question) -> Plan:
    """Each cluster is planned from where its ledger ends, whatever the time is now."""
    if not 1 <= question.horizon_days <= MAX_HORIZON_DAYS:
        raise UserError(f"the horizon must be from 1 to {MAX_HORIZON_DAYS} days")
    names = [question.cluster] if question.cluster else cluster_names(database)
    with database.transaction(write=False) as connection:
        ends_ms = {name: at for name in names if (at := last_booked_hour_ms(connection, name)) is not None}
        newest_ms = max(ends_ms.values(), default=0)
        ended = {name: to_datetime(at) for name, at in ends_ms.items() if at < newest_ms - _ENDED_MS}
        ends_ms = {name: at for name, at in ends_ms.items() if name not in ended}
        found = []
        for name, end_ms in ends_ms.items():
            since_ms = end_ms - (HISTORY_HOURS + 1) * HOUR_MS
            hours = read_pool_hours(connection, name, since_ms, end_ms + HOUR_MS)
            empty_ms = spans_without_gpus_ms(connection, name)
            found += [(name, history) for history in histories(hours, empty_ms, since_ms, end_ms)]
    chosen = _choose(found, question)
    backlogs = {name: find_backlogs(database, name) for name in sorted({name for name, _ in chosen})}
    pools = [
        _plan_pool(name, history, backlogs[name].get((history.pool, history.model)), prices, question)
        for name, history in chosen
    ]
    sized = [
        each for cluster in backlogs for each in _size(database, prices, cluster, ends_ms[cluster], question)
    ]
    return Plan(
        prices.billing.timezone,
        prices.currency,
        question.horizon_days,
        sorted(pools, key=lambda each: each.urgency),
        sorted((each for each in sized if isinstance(each, Suggestion)), key=lambda each: -each.saved),
        [each for each in sized if isinstance(each, LeftAlone)],
        ended,
    )


def _choose(found: Sequence[tuple[str, PoolHistory]], question: Question) -> list[tuple[str, PoolHistory]]:
    check_known(
        "pool", question.pool, sorted({each.pool for _, each in found if each.pool or question.pool == ""})
    )
    chosen = [(cluster, each) for cluster, each in found if question.covers(each.pool, each.model)]
    if not chosen:
        models = {each.model for _, each in found if question.pool in (None, each.pool)}
        check_known("GPU model with a name like", question.model, sorted(filter(None, models)))
    if question.gpus and len(chosen) > 1:
        titles = listed([pool_title(cluster, each.pool, each.model) for cluster, each in chosen])
        raise UserError(f"--gpus is for one pool; choose among {titles} with --cluster, --pool or --model")
    if len(chosen) > MAX_POOLS:
        raise UserError(f"{len(chosen):,} pools is over the limit of {MAX_POOLS}; pass --cluster or --model")
    return chosen


def pool_title(cluster: str, pool: str, model: str) -> str:
    return f"{cluster}{'/' * bool(pool)}{pool} ({model or 'unknown model'})"


def _plan_pool(
    cluster: str, history: PoolHistory, waiting: Backlog | None, prices: Prices, question: Question
) -> PoolPlan:
    zone = prices.billing.zone
    at_most = history.gpus if waiting and waiting.is_at_maximum else None
    outlook = look_ahead(history, zone, question.horizon_days, question.gpus or at_most)
    idle = idle_spans(history, zone) if outlook.weeks else None
    return PoolPlan(
        **asdict(outlook), cluster=cluster, pool=history.pool, model=history.model, idle=idle, waiting=waiting
    )


def _size(
    database: Database, prices: Prices, cluster: str, end_ms: int, question: Question
) -> list[Suggestion | LeftAlone]:
    with database.transaction(write=False) as connection:
        booked = read_workload_days(connection, cluster, first_day(end_ms))
        peaks = read_peaks(connection, cluster)
    return [
        each
        for each in size_workloads(cluster, booked, peaks, prices, end_ms)
        if any(question.covers(pool, each.model) for pool in each.pools)
    ]
