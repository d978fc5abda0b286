"""Reads the ledger's charges for any period, from the coarsest rows that cover it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple

from sqlalchemy import Column, ColumnElement, Connection, Table, and_, func, literal, or_, select, union_all

from schemas.clock import DAY_MS, HOUR_MS, MAX_TIME_MS, MINUTE_MS, next_month, to_datetime, to_ms
from schemas.errors import UserError
from schemas.ledger import Charge, LedgerState, Rate
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import Scope
from sinks.ledger.billing import midnight_ms
from sinks.ledger.calendar import Calendar
from sinks.ledger.totals import Charges

_Part = tuple[Table, ColumnElement[bool]]
_KIND = "state", "usd_per_hour", "priced", "currency", "for_month"


def find_charges(database: Database, scope: Scope, by: Sequence[str], zone: tzinfo = UTC) -> Charges:
    with database.transaction(write=False) as connection:
        calendar = Calendar(connection, zone)
        return read_charges(connection, calendar, scope.cluster, span_ms(calendar, scope), by)


def find_workload_charges(
    database: Database, cluster: str, namespace: str, workload: str, since: date
) -> Charges:
    """By project, from that day in UTC."""
    row, charges = tables.ledger_days.c, Charges()
    own = row.workload == workload, row.day >= since, row.cluster == cluster, row.namespace == namespace
    with database.transaction(write=False) as connection:
        for each in connection.execute(select(tables.ledger_days).where(*own, row.state != "unallocated")):
            rate, measured = Rate(each.usd_per_hour, each.priced), (each.energy_mj, each.used_us)
            charge = Charge(each.state, each.gpu_ms, rate, *measured, False, each.currency, each.for_month)
            charges.setdefault((each.project,), []).append(charge)
    return charges


class Spending(NamedTuple):
    """A cost at the start of a row. With `for_month` it is an adjustment that was posted there."""

    at: datetime
    currency: str
    state: LedgerState
    for_month: str
    amount: Decimal


def find_spending(
    database: Database, cluster: str | None, projects: Collection[str] | None, span: tuple[int, int]
) -> list[Spending]:
    row = tables.ledger_pools.c
    what = row.hour, row.minute, row.currency, row.state, row.for_month, row.usd_per_hour
    query = select(*what, func.sum(row.gpu_ms)).where(*within(tables.ledger_pools, cluster, projects, span))
    with database.transaction(write=False) as connection:
        found = connection.execute(query.group_by(*what).having(func.sum(row.gpu_ms) != 0))
        return [
            Spending(hour + timedelta(minutes=minute), currency, state, month, rate * int(gpu_ms) / HOUR_MS)
            for hour, minute, currency, state, month, rate, gpu_ms in found
        ]


def within(
    table: Table, cluster: str | None, projects: Collection[str] | None, span: tuple[int, int]
) -> list[ColumnElement[bool]]:
    """None is every cluster, or every project."""
    return [
        starting_within(table, *span),
        *([] if cluster is None else [table.c.cluster == cluster]),
        *([] if projects is None else [table.c.project.in_(projects)]),
    ]


def span_ms(calendar: Calendar, scope: Scope) -> tuple[int, int]:
    """It takes in the whole hour that it starts in, unless rows are cut just there."""
    start_ms = min(max(to_ms(scope.since), 0), MAX_TIME_MS) if scope.since else 0
    end_ms = min(max(to_ms(scope.until), 0), MAX_TIME_MS) if scope.until else MAX_TIME_MS
    day = to_datetime(start_ms).astimezone(calendar.zone).date()
    is_cut = start_ms in calendar.bounds_ms or start_ms == midnight_ms(day, calendar.zone)
    return start_ms if is_cut else start_ms - start_ms % HOUR_MS, end_ms


def read_charges(
    connection: Connection, calendar: Calendar, cluster: str | None, span: tuple[int, int], by: Sequence[str]
) -> Charges:
    """By those columns. What has been booked and reversed is left out."""
    for month in {calendar.closed_month(each) for each in span if each not in calendar.bounds_ms}:
        if month and is_pruned(connection, calendar, month):
            raise UserError(f"the hours of {month} are past their retention, so ask for all of that month")
    names, parts = list(dict.fromkeys([*_KIND, *by])), []
    for (table, condition), settled in _cover(calendar, *span, with_months="workload" not in by):
        row = table.c
        amounts = row.gpu_ms, row.energy_mj, row.used_us, row.used_us.is_(None).label("no_use")
        part = select(*amounts, literal(settled).label("settled"), *(row[name] for name in names))
        parts.append(part.where(condition, *[row.cluster == cluster] * bool(cluster)))
    charges: Charges = defaultdict(list)
    if not parts:
        return charges
    rows = union_all(*parts).subquery().c
    columns = [rows[name] for name in ("settled", *_KIND, *by)]
    sums = select(*map(func.sum, (rows.gpu_ms, rows.energy_mj, rows.used_us)), *columns)
    for found in connection.execute(sums.group_by(rows.no_use, *columns).having(func.sum(rows.gpu_ms) != 0)):
        gpu_ms, energy_mj, used_us, settled, state, usd_per_hour, priced, currency, for_month, *group = found
        measured = (None if each is None else int(each) for each in (energy_mj, used_us))
        rate = Rate(usd_per_hour, priced)
        charge = Charge(
            state, int(gpu_ms), rate, next(measured), next(measured), bool(settled), currency, for_month
        )
        charges[tuple(group)].append(charge)
    return charges


def is_pruned(connection: Connection, calendar: Calendar, closed_month: str) -> bool:
    """Whether some of its hours are gone."""
    pools, lines = tables.ledger_pools, tables.settled_lines
    kept = select(func.sum(pools.c.gpu_ms)).where(starting_within(pools, *calendar.closed_ms[closed_month]))
    settled = select(func.sum(lines.c.gpu_ms)).where(lines.c.month == closed_month)
    return bool(connection.scalar(kept) != connection.scalar(settled))


def booked_span_ms(connection: Connection, calendar: Calendar) -> tuple[int, int] | None:
    """From the first hour or closed month to the end of the last."""
    hour = tables.ledger_pools.c.hour
    hours_ms = [
        to_ms(each) for pick in (func.min, func.max) if (each := connection.scalar(select(pick(hour))))
    ]
    known_ms = [*calendar.bounds_ms, *hours_ms, *(each + HOUR_MS for each in hours_ms)]
    return (min(known_ms), max(known_ms)) if known_ms else None


def booked_months(
    connection: Connection, calendar: Calendar, span: tuple[int, int]
) -> Iterator[tuple[str, tuple[int, int]]]:
    """The billing months that have rows in the period, each with its part of that."""
    if known_ms := booked_span_ms(connection, calendar):
        at_ms, end_ms = max(span[0], known_ms[0]), min(span[1], known_ms[1])
        while at_ms < end_ms:
            first_ms, at_ms = calendar.span_ms(month := calendar.month_at(at_ms))
            yield month, (max(first_ms, span[0]), min(at_ms, span[1]))


def as_booked_ms(connection: Connection, at_ms: int) -> int:
    """Where a period really ends or begins, since a row counts whole to the time in which it starts."""
    row, hour_ms, minute = tables.ledger_pools.c, at_ms - at_ms % HOUR_MS, at_ms % HOUR_MS / MINUTE_MS
    across = (
        row.hour == to_datetime(hour_ms),
        row.minute < minute,
        row.minute + row.minutes > minute,
        row.for_month == "",
    )
    end = connection.scalar(select(func.max(row.minute + row.minutes)).where(*across))
    return hour_ms + end * MINUTE_MS if end else at_ms


def _cover(calendar: Calendar, start_ms: int, end_ms: int, with_months: bool) -> Iterator[tuple[_Part, bool]]:
    """Each part, and whether it lies in a closed month."""
    whole = [
        month for month, (a_ms, b_ms) in calendar.closed_ms.items() if start_ms <= a_ms and b_ms <= end_ms
    ]
    if whole:
        yield (tables.settled_lines, tables.settled_lines.c.month.in_(whole)), True
    for edge_ms in sorted({end_ms, *(each for each in calendar.bounds_ms if each < end_ms)}):
        if start_ms < edge_ms:
            if (month := calendar.closed_month(start_ms)) not in whole:
                yield from ((part, bool(month)) for part in _by_size(start_ms, edge_ms, with_months))
            start_ms = edge_ms


def _by_size(start_ms: int, end_ms: int, with_months: bool) -> Iterator[_Part]:
    """Whole months, the whole days beside those, and the hours at either end."""
    first_ms, last_ms = start_ms + -start_ms % DAY_MS, end_ms - end_ms % DAY_MS
    edges = [(start_ms, first_ms), (last_ms, end_ms)] if first_ms < last_ms else [(start_ms, end_ms)]
    yield from ((tables.ledger, starting_within(tables.ledger, *edge)) for edge in edges if edge[0] < edge[1])
    if first_ms >= last_ms:
        return
    day, month = tables.ledger_days.c.day, tables.ledger_months.c.month
    days = to_datetime(first_ms).date(), to_datetime(last_ms).date()
    months = next_month(to_datetime(first_ms - DAY_MS).date()), days[1].replace(day=1)
    spans: list[tuple[Column[Any], Any, Any]] = [(day, *days)]
    if with_months and months[0] < months[1]:
        spans = [(day, days[0], months[0]), (day, months[1], days[1]), (month, *months)]
    yield from ((column.table, and_(column >= a, column < b)) for column, a, b in spans if a < b)


def starting_within(table: Table, start_ms: int, end_ms: int) -> ColumnElement[bool]:
    """For a table whose rows are parts of hours."""
    row = table.c
    first, last = (to_datetime(each - each % HOUR_MS) for each in (start_ms, end_ms - 1))
    first_minute, last_minute = -(-(start_ms % HOUR_MS) // MINUTE_MS), (end_ms - 1) % HOUR_MS // MINUTE_MS
    return and_(
        row.hour.between(first, last),
        or_(row.hour > first, row.minute >= first_minute),
        or_(row.hour < last, row.minute <= last_minute),
    )
