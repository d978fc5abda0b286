"""Writes the hourly rows, and the sums that make long periods quick to read. Closed months get none."""

from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import JSON, Connection, Table, cast, func, literal, literal_column, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime
from schemas.ledger import Account, Amounts, LedgerDelta, LedgerState, Rate, round_usd
from schemas.text import digest
from sinks import tables
from sinks.clock import wall_clock
from sinks.database import Database
from sinks.ledger.calendar import Calendar
from sinks.ledger.entries import Entries, Pricer
from sinks.prices import Prices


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
    # Time from before use was measured must not thin out the time after.
    has_use: bool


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
        calendar = Calendar.held(database, connection, prices.billing.zone)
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
    pools: dict[tuple[tuple[int, ...], Line], Amounts] = {}
    moment, stored_at = cache(to_datetime), wall_clock()
    for (when, line), amounts in hours.items():
        day, own = moment(when.hour_ms).date(), line.account
        pool = Account(own.model, pool=own.pool, project=own.project, capacity=own.capacity)
        _add_to(days, (day, line), amounts)
        _add_to(months, (day.replace(day=1), Line(own._replace(workload=""), *line[1:])), amounts)
        _add_to(pools, (when[:3], Line(pool, *line[1:])), amounts)

    def timed(hour_ms: int, minute: int, minutes: int) -> dict[str, Any]:
        return {"hour": moment(hour_ms), "minute": minute, "minutes": minutes}

    def adjusted(when: _When) -> dict[str, Any]:
        for_start = when.for_start_ms and moment(when.for_start_ms)
        return {"adjustment": when.adjustment, "for_start": for_start, "for_minutes": when.for_minutes}

    by_table = {
        tables.ledger: [
            row_of(cluster, line, amounts, when[1:]) | timed(*when[:3]) | adjusted(when)
            for (when, line), amounts in hours.items()
        ],
        tables.ledger_days: [row_of(cluster, line, own) | {"day": day} for (day, line), own in days.items()],
        tables.ledger_months: [
            row_of(cluster, line, own) | {"month": month, "stored_at": stored_at}
            for (month, line), own in months.items()
        ],
        tables.ledger_pools: [
            row_of(cluster, line, own, when[1:]) | timed(*when) for (when, line), own in pools.items()
        ],
    }
    for table, rows in by_table.items():
        add_rows(database, connection, table, rows)


def _add_to(sums: dict[Any, Amounts], key: object, amounts: Amounts) -> None:
    sums[key] = sums[key].plus(amounts) if key in sums else amounts


def row_of(
    cluster: str, line: Line, amounts: Amounts, more_of_key: tuple[object, ...] = ()
) -> dict[str, Any]:
    account, state, (usd_per_hour, priced), currency, for_month, _ = line
    return {
        "cluster": cluster,
        "key": digest(*account, state, str(usd_per_hour), priced, *line[3:], *more_of_key),
        **account._asdict(),
        "state": state,
        "usd_per_hour": usd_per_hour,
        "priced": priced,
        "currency": currency,
        "for_month": for_month,
        **amounts._asdict(),
    }


def add_rows(database: Database, connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    """Keys that the table has no column for are left out."""
    if not rows:
        return
    # One order for all writers, so that a worker and a repricing can't lock each other out.
    rows.sort(key=itemgetter(*table.primary_key.columns.keys()))
    names, statement = [name for name in rows[0] if name in table.c], database.insert(table)
    if not database.is_sqlite:
        # As one document, since the driver takes several times as long over a row as Postgres does.
        document = cast(literal(msgspec.json.encode(rows).decode()), JSON)
        unpacked = func.json_populate_recordset(literal_column(f"NULL::{table.name}"), document)
        statement = statement.from_select(names, select(unpacked.table_valued(*names)))
    new, old = statement.excluded, table.c
    changes = {name: func.coalesce(old[name] + new[name], old[name], new[name]) for name in Amounts._fields}
    adding = statement.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_=changes | {name: new[name] for name in ["stored_at"] if name in new},
    )
    plain = [{name: row[name] for name in names} for row in rows] if database.is_sqlite else None
    connection.execute(adding, plain)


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
