"""Writes the hourly rows, and the sums that make long periods quick to read. Closed months get none."""

from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime
from schemas.ledger import Account, Amounts, LedgerDelta, LedgerState, Rate, round_usd
from schemas.text import digest
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.sums import Row, RowId, SumsTable
from sinks.ledger.calendar import Calendar
from sinks.ledger.entries import Entries, Pricer, add_to
from sinks.ledger.prices import Prices

_HOURS = SumsTable(tables.ledger, Amounts._fields)
_DAYS = SumsTable(tables.ledger_days, Amounts._fields)
_MONTHS = SumsTable(tables.ledger_months, Amounts._fields, renewed=["stored_at"])
_POOLS = SumsTable(tables.ledger_pools, Amounts._fields)
_SETTLED = SumsTable(tables.settled_lines, Amounts._fields)


class Adjustment(NamedTuple):
    id: str
    kind: str
    made_by: str
    reason: str


class Line(NamedTuple):
    """What a row is of, in every table."""

    account: Account
    state: LedgerState
    rate: Rate
    currency: str
    for_month: str
    # Time from before usage was measured must not dilute the time after.
    has_usage: bool


class _When(NamedTuple):
    """Where an entry is written."""

    hour_ms: int
    minute: int
    minutes: int
    adjustment: str = ""
    for_month: str = ""
    for_start_ms: int | None = None
    for_minutes: int | None = None


def write_ledger(
    database: Database, connection: Connection, prices: Prices, cluster: str, deltas: Iterable[LedgerDelta]
) -> None:
    if deltas := list(deltas):
        calendar = Calendar.locked(database, connection, prices.billing.zone)
        entries = Pricer(prices, cluster, calendar.bounds_ms).price(deltas)
        post(database, connection, calendar, cluster, entries)


def post(
    database: Database,
    connection: Connection,
    calendar: Calendar,
    cluster: str,
    entries: Entries,
    adjustment: Adjustment | None = None,
) -> None:
    """Time of a closed month goes to the start of the next open one, as late data if it is nothing else."""
    why = adjustment or Adjustment(f"late-{cluster}", "late_data", "worker", f"late data from {cluster}")

    @cache
    def place(start_ms: int, minutes: int) -> _When:
        at_ms = calendar.first_open_ms(start_ms)
        hour_ms, minute = at_ms - at_ms % HOUR_MS, at_ms % HOUR_MS // MINUTE_MS
        if at_ms == start_ms:
            return _When(hour_ms, minute, minutes, why.id if adjustment else "")
        return _When(hour_ms, minute, 60 - minute, why.id, calendar.month_at(start_ms), start_ms, minutes)

    hours: dict[tuple[_When, Line], Amounts] = {}
    for entry, amounts in entries.items():
        when = place(entry.start_ms, entry.minutes)
        hours[when, Line(*entry[2:], when.for_month, amounts.used_us is not None)] = amounts
    _write(database, connection, cluster, hours)
    _audit(database, connection, why, worth_by_month(calendar, entries, only_closed=not adjustment))


def _write(
    database: Database, connection: Connection, cluster: str, hours: dict[tuple[_When, Line], Amounts]
) -> None:
    lines: dict[str, Line] = {}
    periods: dict[tuple[datetime, str], _When] = {}

    @cache
    def key_of(account: tuple[str, ...], rest: tuple[Any, ...]) -> str:
        line = Line(Account(*account), *rest)
        lines[key := _key(line)] = line
        return key

    @cache
    def timed(when: _When) -> tuple[datetime, date, date, str, str]:
        """Its hour, day and month, and the ends of its keys in `ledger` and in `ledger_pools`."""
        hour, unadjusted = to_datetime(when.hour_ms), _When(*when[:3])
        periods.update({(hour, _suffix(each)): each for each in (when, unadjusted)})
        return hour, hour.date(), hour.date().replace(day=1), _suffix(when), _suffix(unadjusted)

    by_hour: dict[RowId, Amounts] = {}
    by_day: dict[RowId, Amounts] = {}
    by_month: dict[RowId, Amounts] = {}
    by_pool: dict[RowId, Amounts] = {}
    for (when, line), amounts in hours.items():
        own, rest = line.account, line[1:]
        hour, day, month, suffix, pool_suffix = timed(when)
        lines[key := _key(line)] = line
        pool_key = key_of((own.model, "", "", "", "", "", own.pool, own.capacity, own.project), rest)
        by_hour[hour, cluster, key + suffix] = amounts
        add_to(by_day, (day, cluster, key), amounts)
        add_to(by_month, (month, cluster, key_of((*own[:2], "", *own[3:]), rest)), amounts)
        add_to(by_pool, (hour, cluster, pool_key + pool_suffix), amounts)

    def describe(id: RowId) -> Row:
        return _columns(lines[id[2]])

    def describe_hour(id: RowId) -> Row:
        key, dash, suffix = id[2].partition("-")
        return _columns(lines[key]) | _period_columns(periods[id[0], dash + suffix])

    _HOURS.add(database, connection, by_hour, describe_hour)
    _DAYS.add(database, connection, by_day, describe)
    _MONTHS.add(database, connection, by_month, describe, stored_at=wall_clock())
    _POOLS.add(database, connection, by_pool, describe_hour)


def _suffix(when: _When) -> str:
    """Most rows are whole hours, and have the same key as their day's."""
    return "" if when == _When(when.hour_ms, 0, 60) else f"-{digest(*when)}"


def _period_columns(when: _When) -> Row:
    return {
        "minute": when.minute,
        "minutes": when.minutes,
        "adjustment": when.adjustment,
        "for_start": when.for_start_ms and to_datetime(when.for_start_ms),
        "for_minutes": when.for_minutes,
    }


def _key(line: Line) -> str:
    account, state, (usd_per_hour, priced), *rest = line
    return digest(*account, state, str(usd_per_hour), priced, *rest)


def _columns(line: Line) -> Row:
    account, state, rate, currency, for_month, _ = line
    return account._asdict() | rate._asdict() | {"state": state, "currency": currency, "for_month": for_month}


def settle_lines(
    database: Database, connection: Connection, month: str, lines: Iterable[tuple[str, Line, Amounts]]
) -> None:
    """Stores a closed month's sums, each with its cluster."""
    rows = (
        _columns(line) | amounts._asdict() | {"month": month, "cluster": cluster, "key": _key(line)}
        for cluster, line, amounts in lines
    )
    _SETTLED.add_rows(database, connection, rows)


Worth = dict[tuple[str, str, str], tuple[int, Decimal]]


def worth_by_month(calendar: Calendar, entries: Entries, only_closed: bool = False) -> Worth:
    """GPU time and money, by the month that it is for, the month that it is posted to, and currency."""

    @cache
    def months(at_ms: int) -> tuple[str, str] | None:
        open_ms = calendar.first_open_ms(at_ms)
        skipped = only_closed and open_ms == at_ms
        return None if skipped else (calendar.month_at(at_ms), calendar.month_at(open_ms))

    found: Worth = {}
    for entry, amounts in entries.items():
        if both := months(entry.start_ms):
            gpu_ms, amount = found.get(key := (*both, entry.currency), (0, Decimal(0)))
            found[key] = gpu_ms + amounts.gpu_ms, amount + amounts.gpu_ms * entry.rate.usd_per_hour / HOUR_MS
    return found


def _audit(database: Database, connection: Connection, why: Adjustment, worth: Worth) -> None:
    """Nobody else writes under this id meanwhile: a worker is fenced, and a repricing's id is its own."""
    table = tables.adjustments
    for (for_month, posted_month, currency), (gpu_ms, amount) in worth.items():
        key = {"id": why.id, "for_month": for_month, "posted_month": posted_month, "currency": currency}
        if known := connection.execute(select(table).filter_by(**key)).first():
            gpu_ms, amount = gpu_ms + known.gpu_ms, amount + known.amount
        figures = {"gpu_ms": gpu_ms, "amount": round_usd(amount), "made_at": wall_clock()}
        database.upsert(connection, table, [why._asdict() | key | figures])
