"""Each pool's history: when it got, changed and gave up its GPUs, at what rate, and its running cost."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from functools import cache, partial
from typing import Literal

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, func, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.ledger import PoolGpus, Source, round_usd, to_cents
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.ledger.booked_rates import BookedRates, Booking, Kind, Price, Steps
from sinks.ledger.calendar import Calendar
from sinks.ledger.pool_bookings import Bookings, Terms, condensed, read_bookings
from sinks.ledger.prices import Prices

Event = Literal["Allocated", "Changed", "Released", "Adjusted", "Now"]
# By currency.
_Money = defaultdict[str, Decimal]
_no_money = partial(_Money, Decimal)
# Longer than this after its last booking, nothing says that a pool still runs.
_ESTIMATED_MS = HOUR_MS


class PoolMoney(Struct, frozen=True):
    currency: str
    hourly_rate: Decimal
    running_cost: Decimal


class PoolAdjustment(Struct, frozen=True):
    for_month: str
    currency: str
    amount: Decimal


class PoolEntry(Struct, frozen=True):
    """`hourly_rate` and `running_cost` are in `currency`. Each currency has a running cost of its own."""

    at: datetime
    # `Allocated` when the pool got GPUs, `Changed` when their number or rate changed, `Released` when the
    # last one left, `Adjusted` when a closed month's adjustment was posted, and `Now` for the present.
    event: Event
    gpus: dict[str, int]
    hourly_rate: Decimal
    running_cost: Decimal
    source: Source
    currency: str
    other_currencies: list[PoolMoney]
    # On an `Adjusted` entry, what was posted for closed months.
    adjustments: list[PoolAdjustment]


class PoolHistory(Struct, frozen=True):
    """The last entry is the present state, and `currency` is that entry's."""

    cluster: str
    pool: str
    project: str
    currency: str
    entries: list[PoolEntry]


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
            bookings = read_bookings(connection, name, pool)
            for own, steps in sorted(_steps(connection, name).items()):
                if pool in (None, own):
                    builder = _HistoryBuilder(connection, prices, calendar, (name, own), steps, bookings[own])
                    entries = list(builder.entries(booked_ms.get(name, steps[-1][0])))
                    currency = entries[-1].currency
                    histories.append(PoolHistory(name, own, builder.project, currency, entries))
        return histories


def _steps(connection: Connection, cluster: str) -> dict[str, list[tuple[int, Counter[Kind]]]]:
    """Each pool's GPUs after each change. Nodes that come or go within one minute are one change."""
    row = tables.pool_changes.c
    changes = (
        select(row.changed_at, row.node, row.holdings).where(row.cluster == cluster).order_by(row.changed_at)
    )
    by_node: dict[str, tuple[PoolGpus, ...]] = {}
    steps: dict[str, list[tuple[int, Counter[Kind]]]] = defaultdict(list)
    for changed_at, node, stored in connection.execute(changes):
        before, at_ms = by_node.get(node, ()), to_ms(changed_at)
        by_node[node] = msgspec.convert(stored, tuple[PoolGpus, ...])
        for sign, holdings in ((-1, before), (1, by_node[node])):
            for pool, model, capacity, gpus in holdings:
                own = steps[pool]
                if not own or at_ms - own[-1][0] >= MINUTE_MS:
                    own.append((at_ms, +own[-1][1] if own else Counter()))
                own[-1][1][model, capacity] += sign * gpus
    # A node is booked for some seconds before Kubernetes names its pool, which makes no pool.
    return {pool: own for pool, own in steps.items() if any(+gpus for _, gpus in own)}


class _HistoryBuilder:
    def __init__(
        self,
        connection: Connection,
        prices: Prices,
        calendar: Calendar,
        place: tuple[str, str],
        steps: Steps,
        booked: Bookings,
    ) -> None:
        self._connection, self._prices, self._calendar = connection, prices, calendar
        self._place, self._reported = place, dict(steps)
        # By the start of each hour; adjustments by the moment that they were posted to.
        self._costs: dict[int, _Money] = defaultdict(_no_money)
        self._unpriced_ms: Counter[int] = Counter()
        self._posted: dict[int, dict[str, _Money]] = defaultdict(lambda: defaultdict(_no_money))
        bookings: dict[int, list[Booking]] = defaultdict(list)
        ruled, stamped = prices.billing.capacity_of(*place), ""
        trusted = {kind for _, gpus in steps for kind in gpus if kind[1] != ruled}

        def rivals(terms: Terms) -> Kind | str:
            """`BookedRates` may take the rows of any other capacity for the same GPUs."""
            return kind if (kind := (terms.model, terms.capacity)) in trusted else terms.model

        for hour_ms, each, gpu_ms in condensed(booked, self._reported, rivals):
            cost = gpu_ms * each.usd_per_hour / HOUR_MS
            stamped = each.project if gpu_ms > 0 else stamped
            if each.for_month:
                self._posted[hour_ms + each.minute * MINUTE_MS][each.for_month][each.currency] += cost
                continue
            self._costs[hour_ms][each.currency] += cost
            self._unpriced_ms[hour_ms] += 0 if each.priced else gpu_ms
            price, end = Price(each.usd_per_hour, each.currency), each.minute + each.minutes
            bookings[hour_ms].append(Booking((each.model, each.capacity), price, each.minute, end, gpu_ms))
        self.project = prices.billing.project_of(*place) or stamped
        self._first_ms = max(min(self._costs, default=0), steps[0][0])
        self._rates = BookedRates(bookings, steps, ruled, cache(self._repriced))

    def _repriced(self, hour_ms: int) -> set[Price]:
        row = tables.ledger.c
        query = select(row.usd_per_hour, row.currency).where(
            *(row.hour == to_datetime(hour_ms), row.cluster == self._place[0], row.pool == self._place[1]),
            *(row.adjustment != "", row.for_month == "", row.gpu_ms > 0),
        )
        return {Price(*each) for each in self._connection.execute(query.distinct())}

    def _rate(self, gpus: Counter[Kind], at_ms: int) -> dict[str, Decimal]:
        """As booked, since this machine may lack the workers' prices."""
        rate, prices = _no_money(), self._prices
        for (model, capacity), count in gpus.items():
            price = self._rates.price((model, capacity), at_ms) or Price(
                prices.rate(model, *self._place, capacity, at_ms).usd_per_hour, prices.currency
            )
            rate[price.currency] += count * price.per_hour
        return dict(rate)

    def entries(self, booked_ms: int) -> Iterator[PoolEntry]:
        now_ms = to_ms(wall_clock())
        is_running = 0 < now_ms - booked_ms < _ESTIMATED_MS
        changes_ms = {*self._reported, *(at_ms for own in self._rates.changes.values() for at_ms, _ in own)}
        ends_ms = booked_ms, now_ms if is_running else booked_ms
        moments_ms = sorted({*changes_ms, *self._costs, *self._posted, *ends_ms})
        meter = _Meter(booked_ms, is_running)
        gpus, rate, cents = Counter[Kind](), dict[str, Decimal](), dict[str, Decimal]()
        unpriced, adjusted, currency = False, False, self._prices.currency
        for at_ms in moments_ms:
            meter.run_until(at_ms, rate)
            if at_ms in self._costs:
                meter.start_hour(self._costs[at_ms])
                unpriced |= self._unpriced_ms[at_ms] > 0
            events: list[tuple[Event, list[PoolAdjustment]]] = []
            if at_ms in changes_ms:
                old_gpus, old_rate, gpus = gpus, rate, +self._reported.get(at_ms, gpus)
                rate = self._rate(gpus, at_ms)
                currency = max(rate, key=lambda code: (code == self._prices.currency, code), default=currency)
                if (gpus, rate) != (old_gpus, old_rate):
                    events.append(("Released" if not gpus else "Changed" if old_gpus else "Allocated", []))
            if adjustments := self._adjustments(at_ms):
                events.append(("Adjusted", adjustments))
            if at_ms == moments_ms[-1]:
                events.append(("Now", []))
            for event, posted in events:
                meter.post(posted)
                adjusted, running = adjusted or bool(posted), meter.total()
                last_cents, cents = cents, {code: to_cents(each) for code, each in running.items() if each}
                source: Source = "settled" if self._is_closed(at_ms) and not adjusted else "ledger estimate"
                if unpriced or (is_running and gpus and at_ms > booked_ms):
                    source = "no price" if unpriced else "rate estimate"
                # A pool that is gone needs a `Now` entry only if the ledger has more than its last entry.
                if event != "Now" or gpus or cents != last_cents:
                    yield _entry(at_ms, event, gpus, rate, running, currency, source, posted)

    def _adjustments(self, at_ms: int) -> list[PoolAdjustment]:
        return [
            PoolAdjustment(month, currency, round_usd(amount))
            for month, own in sorted(self._posted.get(at_ms, {}).items())
            for currency, amount in sorted(own.items())
            if round_usd(amount)
        ]

    def _is_closed(self, until_ms: int) -> bool:
        first_ms, calendar = self._first_ms, self._calendar
        return bool(calendar.closed_month(first_ms)) and calendar.first_open_ms(first_ms) >= until_ms


class _Meter:
    """The running cost. Within an hour it grows at the pool's rate, up to what that hour holds."""

    def __init__(self, booked_ms: int, is_running: bool) -> None:
        self._booked_ms, self._is_running, self._at_ms = booked_ms, is_running, 0
        self._earlier, self._hour, self._grown, self._estimated = (_no_money() for _ in range(4))

    def run_until(self, at_ms: int, rate: dict[str, Decimal]) -> None:
        grown = self._estimated if self._is_running and at_ms > self._booked_ms else self._grown
        for currency, per_hour in rate.items():
            grown[currency] += per_hour * (at_ms - self._at_ms) / HOUR_MS
        self._at_ms = at_ms

    def start_hour(self, booked: _Money) -> None:
        for currency, amount in self._hour.items():
            self._earlier[currency] += amount
        self._hour, self._grown = booked, _no_money()

    def post(self, adjustments: list[PoolAdjustment]) -> None:
        for each in adjustments:
            self._earlier[each.currency] += each.amount

    def total(self) -> _Money:
        total, is_booked = self._earlier.copy(), self._at_ms >= self._booked_ms
        for currency, amount in self._hour.items():
            total[currency] += amount if is_booked else min(self._grown[currency], amount)
        for currency, amount in self._estimated.items():
            total[currency] += amount
        return total


def _entry(
    at_ms: int,
    event: Event,
    gpus: Counter[Kind],
    rate: dict[str, Decimal],
    running: _Money,
    currency: str,
    source: Source,
    adjustments: list[PoolAdjustment],
) -> PoolEntry:
    by_model: Counter[str] = Counter()
    for (model, _), count in sorted(gpus.items()):
        by_model[model] += count
    own, *others = (
        PoolMoney(each, round_usd(rate.get(each, Decimal(0))), round_usd(running[each]))
        for each in [currency, *sorted({*rate, *running} - {currency})]
    )
    others = [each for each in others if each.hourly_rate or each.running_cost]
    figures = dict(by_model), own.hourly_rate, own.running_cost, source
    return PoolEntry(to_datetime(at_ms), event, *figures, currency, others, adjustments)
