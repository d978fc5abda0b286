"""Each pool's life: when it got, changed and gave up its GPUs, at what rate, and its cost until then."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, func, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.ledger import Holding, Source, round_usd, to_cents
from sinks import tables
from sinks.clock import wall_clock
from sinks.database import Database
from sinks.ledger.calendar import Calendar
from sinks.prices import Prices

Event = Literal["Allocated", "Changed", "Released", "Now"]
# A model and a kind of capacity.
_Kind = tuple[str, str]
# Longer than this after its last booking, nothing says that a pool still runs.
_ESTIMATED_MS = HOUR_MS


class PoolEntry(Struct, frozen=True):
    at: datetime
    event: Event
    gpus: dict[str, int]
    hourly_rate: Decimal
    running_cost: Decimal
    source: Source


class PoolHistory(Struct, frozen=True):
    """The last entry is the present state."""

    cluster: str
    pool: str
    project: str
    currency: str
    entries: list[PoolEntry]


class _Piece(NamedTuple):
    """An hour, or a part of one, as the ledger has it."""

    start_ms: int
    end_ms: int
    cost: Decimal
    rates: dict[_Kind, Decimal]
    unpriced: bool


def find_pools(
    database: Database, prices: Prices, cluster: str | None, pool: str | None
) -> list[PoolHistory]:
    with database.transaction(write=False) as connection:
        calendar, cursor, row = (
            Calendar(connection, prices.billing.zone),
            tables.ledger_cursors.c,
            tables.clusters.c,
        )
        booked = connection.execute(
            select(cursor.cluster, func.max(cursor.booked_until)).group_by(cursor.cluster)
        )
        booked_ms = {name: to_ms(until) for name, until in booked}
        histories = []
        for name in [cluster] if cluster else sorted(connection.scalars(select(row.name))):
            for own, steps in sorted(_steps(connection, name).items()):
                if pool in (None, own):
                    story = _Story(connection, prices, calendar, name, own)
                    entries = list(story.entries(steps, booked_ms.get(name, steps[-1][0])))
                    histories.append(PoolHistory(name, own, story.project, story.currency, entries))
        return histories


def _steps(connection: Connection, cluster: str) -> dict[str, list[tuple[int, Counter[_Kind]]]]:
    """Each pool's GPUs after each change. Nodes that come or go within one minute are one change."""
    row = tables.pool_changes.c
    changes = (
        select(row.changed_at, row.node, row.holdings).where(row.cluster == cluster).order_by(row.changed_at)
    )
    held: dict[str, tuple[Holding, ...]] = {}
    steps: dict[str, list[tuple[int, Counter[_Kind]]]] = defaultdict(list)
    for changed_at, node, stored in connection.execute(changes):
        before, at_ms = held.get(node, ()), to_ms(changed_at)
        held[node] = msgspec.convert(stored, tuple[Holding, ...])
        for sign, holdings in ((-1, before), (1, held[node])):
            for pool, model, capacity, gpus in holdings:
                own = steps[pool]
                if not own or at_ms - own[-1][0] >= MINUTE_MS:
                    own.append((at_ms, +own[-1][1] if own else Counter()))
                own[-1][1][model, capacity] += sign * gpus
    # A node is booked for some seconds before Kubernetes names its pool, which makes no pool.
    return {pool: own for pool, own in steps.items() if any(+gpus for _, gpus in own)}


class _Story:
    def __init__(
        self, connection: Connection, prices: Prices, calendar: Calendar, cluster: str, pool: str
    ) -> None:
        self._prices, self._calendar, self._place = prices, calendar, (cluster, pool)
        row = tables.ledger_pools.c
        what = row.hour, row.minute, row.minutes, row.model, row.capacity, row.usd_per_hour, row.priced
        more = row.currency, row.for_month, row.project
        query = select(*what, *more, func.sum(row.gpu_ms).label("gpu_ms")).where(
            row.cluster == cluster, row.pool == pool
        )
        rows = connection.execute(
            query.group_by(*what, *more).having(func.sum(row.gpu_ms) != 0).order_by(row.hour, row.minute)
        ).all()
        net_ms: Counter[str] = Counter()
        for each in rows:
            net_ms[each.currency] += int(each.gpu_ms)
        in_use = (each.currency for each in reversed(rows) if net_ms[each.currency] and not each.for_month)
        self.currency = next(in_use, prices.currency)
        stamped = next((each.project for each in reversed(rows) if each.gpu_ms > 0), "")
        self.project = prices.billing.project_of(cluster, pool) or stamped
        self._pieces = [
            piece
            for hour, own in groupby(
                (each for each in rows if each.currency == self.currency), lambda each: each.hour
            )
            for piece in _pieces(to_ms(hour), list(own))
        ]
        self._starts_ms = [each.start_ms for each in self._pieces]

    def _rate(self, gpus: Counter[_Kind], at_ms: int) -> Decimal:
        """As booked, since this machine may lack the workers' prices."""
        cluster, pool = self._place
        index, rate = bisect_right(self._starts_ms, at_ms) - 1, Decimal(0)
        near = [each.rates for step in (0, 1, -1) for each in self._pieces[max(index + step, 0) :][:1]]
        for (model, stated), count in (+gpus).items():
            booked = (
                price
                for rates in near
                for kind in ((model, stated), (model, "*"))
                if (price := rates.get(kind)) is not None
            )
            rate += count * next(booked, self._prices.rate(model, cluster, pool, stated, at_ms).usd_per_hour)
        return round_usd(rate)

    def entries(self, steps: list[tuple[int, Counter[_Kind]]], booked_ms: int) -> Iterator[PoolEntry]:
        stated, gpus, now_ms = dict(steps), Counter[_Kind](), to_ms(wall_clock())
        is_running = 0 < now_ms - booked_ms < _ESTIMATED_MS
        starting = {each.start_ms: each for each in self._pieces}
        # Within a piece the cost grows at the pool's rate, up to what the piece holds.
        before = within = ceiling = rate = told_cost = Decimal(0)
        last_ms, unpriced, told = 0, False, (Counter[_Kind](), rate)
        for at_ms in (
            moments_ms := sorted({*stated, *starting, booked_ms, now_ms if is_running else booked_ms})
        ):
            within += rate * (at_ms - last_ms) / HOUR_MS
            if piece := starting.get(at_ms):
                before, within, ceiling = before + ceiling, Decimal(0), piece.cost
                unpriced |= piece.unpriced
            running = before + min(within, ceiling)
            if at_ms >= booked_ms:
                running = before + ceiling + is_running * rate * (at_ms - booked_ms) / HOUR_MS
            gpus, last_ms = +stated.get(at_ms, gpus), at_ms
            rate = self._rate(gpus, at_ms)
            source: Source = "no price" if unpriced else self._source(at_ms)
            if is_running and gpus and at_ms > booked_ms and not unpriced:
                source = "rate estimate"
            if (gpus, rate) != told:
                event: Event = "Released" if not gpus else "Changed" if told[0] else "Allocated"
                told, told_cost = (gpus, rate), running
                yield _entry(at_ms, event, gpus, rate, running, source)
            # An adjustment can move the cost of a pool that is long gone.
            if at_ms == moments_ms[-1] and (gpus or to_cents(running) != to_cents(told_cost)):
                yield _entry(at_ms, "Now", gpus, rate, running, source)

    def _source(self, at_ms: int) -> Source:
        first_ms = self._starts_ms[0] if self._starts_ms else at_ms
        is_closed = self._calendar.closed_month(first_ms) and self._calendar.first_open_ms(first_ms) >= at_ms
        return "settled" if is_closed else "ledger estimate"


def _pieces(hour_ms: int, rows: list[Any]) -> Iterator[_Piece]:
    """A repricing may have cut the hour anew, so rows are spread over all its cuts."""
    cuts = sorted({edge for each in rows for edge in (each.minute, each.minute + each.minutes)})
    for first, last in pairwise(cuts):
        cost, unpriced_ms = Decimal(0), Decimal(0)
        worth: dict[_Kind, Decimal] = defaultdict(Decimal)
        time_ms: dict[_Kind, Decimal] = defaultdict(Decimal)
        for each in rows:
            if each.minute <= first and last <= each.minute + each.minutes:
                gpu_ms = Decimal(each.gpu_ms) * (last - first) / each.minutes
                cost += gpu_ms * each.usd_per_hour / HOUR_MS
                unpriced_ms += 0 if each.priced else gpu_ms
                # The settings may have called its capacity something else than the node did.
                for kind in () if each.for_month else ((each.model, each.capacity), (each.model, "*")):
                    worth[kind] += gpu_ms * each.usd_per_hour
                    time_ms[kind] += gpu_ms
        rates = {kind: round(worth[kind] / gpu_ms, 6) for kind, gpu_ms in time_ms.items() if gpu_ms > 1_000}
        if cost or rates:
            yield _Piece(
                hour_ms + first * MINUTE_MS, hour_ms + last * MINUTE_MS, cost, rates, unpriced_ms > 1_000
            )


def _entry(
    at_ms: int, event: Event, gpus: Counter[_Kind], rate: Decimal, running: Decimal, source: Source
) -> PoolEntry:
    by_model: Counter[str] = Counter()
    for (model, _), count in sorted(gpus.items()):
        by_model[model] += count
    return PoolEntry(to_datetime(at_ms), event, dict(by_model), rate, round_usd(running), source)
