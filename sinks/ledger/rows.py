"""Writes the hourly rows, and the sums that make long periods quick to read. Closed months get none."""

from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, func, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime
from schemas.ledger import Account, Amounts, LedgerDelta, LedgerState, Rate, round_usd
from schemas.text import digest
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.ledger.calendar import Calendar
from sinks.ledger.entries import Entries, Pricer, add_to
from sinks.ledger.prices import Prices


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
    days: dict[tuple[date, Line], Amounts] = {}
    months: dict[tuple[date, Line], Amounts] = {}
    pools: dict[tuple[_When, Line], Amounts] = {}
    moment, stored_at = cache(to_datetime), wall_clock()
    for (when, line), amounts in hours.items():
        day, own, rest = moment(when.hour_ms).date(), line.account, line[1:]
        pool = Account(own.model, pool=own.pool, project=own.project, capacity=own.capacity)
        add_to(days, (day, line), amounts)
        add_to(months, (day.replace(day=1), Line(Account(*own[:2], "", *own[3:]), *rest)), amounts)
        add_to(pools, (_When(*when[:3]), Line(pool, *rest)), amounts)

    @cache
    def timed(when: _When) -> tuple[str, dict[str, Any]]:
        """Most rows are whole hours, and have the same key as their day's."""
        row = {"hour": moment(when.hour_ms), "minute": when.minute, "minutes": when.minutes}
        for_start = when.for_start_ms and moment(when.for_start_ms)
        row |= {"adjustment": when.adjustment, "for_start": for_start, "for_minutes": when.for_minutes}
        return "" if when == _When(when.hour_ms, 0, 60) else f"-{digest(*when)}", row

    columns = cache(partial(columns_of, cluster))

    def hourly(sums: dict[tuple[_When, Line], Amounts]) -> Iterator[tuple[dict[str, Any], Amounts]]:
        for (when, line), amounts in sums.items():
            (suffix, period), row = timed(when), columns(line)
            yield {**row, **period, "key": row["key"] + suffix}, amounts

    by_day = ((columns(line) | {"day": day}, own) for (day, line), own in days.items())
    by_month = (
        (columns(line) | {"month": month, "stored_at": stored_at}, own)
        for (month, line), own in months.items()
    )
    add_rows(database, connection, tables.ledger, hourly(hours))
    add_rows(database, connection, tables.ledger_days, by_day)
    add_rows(database, connection, tables.ledger_months, by_month)
    add_rows(database, connection, tables.ledger_pools, hourly(pools))


def columns_of(cluster: str, line: Line) -> dict[str, Any]:
    account, state, (usd_per_hour, priced), currency, for_month, _ = line
    return {
        "cluster": cluster,
        "key": digest(*account, state, str(usd_per_hour), priced, *line[3:]),
        **account._asdict(),
        "state": state,
        "usd_per_hour": usd_per_hour,
        "priced": priced,
        "currency": currency,
        "for_month": for_month,
    }


def add_rows(
    database: Database, connection: Connection, table: Table, found: Iterable[tuple[dict[str, Any], Amounts]]
) -> None:
    """Takes the rows over, and drops the keys that the table has no column for."""
    rows, unknown = [], None
    for row, amounts in found:
        unknown = row.keys() - table.c.keys() if unknown is None else unknown
        for name in unknown:
            del row[name]
        row["gpu_ms"], row["energy_mj"], row["used_us"] = amounts
        rows.append(row)
    # One order for all writers, so that a worker and a repricing can't lock each other out.
    rows.sort(key=itemgetter(*table.primary_key.columns.keys()))
    database.upsert(connection, table, rows, _merge)


def _merge(old: Any, new: Any) -> Any:
    return func.coalesce(old + new, old, new) if old.name in Amounts._fields else new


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
