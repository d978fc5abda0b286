"""Reads goodput, and what was lost by cause, for any period and grouping."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, timedelta, tzinfo

from sqlalchemy import ColumnElement, Connection, Table, and_, func, select

from schemas.clock import DAY_MS, to_datetime
from schemas.goodput import PARTS, GoodputReport, PricedTime
from schemas.ledger import Rate
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import Scope
from sinks.database.tables.goodput import part_columns
from sinks.goodput.groups import Grouping, Groups, keys_of, report_of
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import span_ms, starting_within


def find_goodput(
    database: Database,
    scope: Scope,
    by: Sequence[Grouping] = (),
    *,
    only: Mapping[str, str] | None = None,
    projects: Collection[str] | None = None,
    zone: tzinfo = UTC,
    currency: str = "USD",
) -> GoodputReport:
    """The period takes in every hour that it touches, as a cost statement does. Days are those of `zone`.

    `only` keeps the rows with these values, such as {"run": ...}. For `projects`, None is all of them.
    Money is in `currency`, unless nothing was booked in that.
    """
    keys, only = keys_of(by), {**(only or {}), **({"cluster": scope.cluster} if scope.cluster else {})}
    with database.transaction(write=False) as connection:
        span = span_ms(Calendar(connection, zone), scope)
        return report_of(read_groups(connection, span, keys, only, projects, zone), keys, currency)


def read_groups(
    connection: Connection,
    span: tuple[int, int],
    keys: Sequence[str],
    only: Mapping[str, str],
    projects: Collection[str] | None = None,
    zone: tzinfo = UTC,
) -> Groups:
    groups: Groups = defaultdict(list)
    plain = [key for key in keys if key != "day"]
    needs_hours = "run" in (*keys, *only) or ("day" in keys and str(zone) != "UTC")
    for table, is_within in _cover(span, needs_hours):
        row, parts, is_hourly = table.c, part_columns(table), table is tables.goodput_hours
        period = (("hour", "minute") if is_hourly else ("day",)) * ("day" in keys)
        names = (*("user_name" if key == "user" else key for key in plain), *period)
        columns = [*(row[name] for name in names), row.usd_per_hour, row.priced, row.currency]
        query = select(*(func.sum(parts[part]) for part in PARTS), *columns).group_by(*columns)
        query = query.where(is_within, *(row[name] == value for name, value in only.items()))
        for found in connection.execute(
            query if projects is None else query.where(row.project.in_(projects))
        ):
            if not any(parts_ms := found[: len(PARTS)]):
                continue
            group = dict(zip(plain, found[len(PARTS) :], strict=False))
            if period:
                at = (
                    (found.hour + timedelta(minutes=found.minute)).astimezone(zone)
                    if is_hourly
                    else found.day
                )
                group["day"] = f"{at:%Y-%m-%d}"
            gpu_ms = dict(zip(PARTS, map(int, parts_ms), strict=True))
            time = PricedTime(Rate(found.usd_per_hour, found.priced), found.currency, gpu_ms)
            groups[tuple(group[key] for key in keys)].append(time)
    return groups


def _cover(span: tuple[int, int], needs_hours: bool) -> Iterator[tuple[Table, ColumnElement[bool]]]:
    """Whole days, and the hours at either end."""
    (start_ms, end_ms), hours, day = span, tables.goodput_hours, tables.goodput_days.c.day
    first_ms, last_ms, edges = start_ms + -start_ms % DAY_MS, end_ms - end_ms % DAY_MS, [span]
    if first_ms < last_ms and not needs_hours:
        yield day.table, and_(day >= to_datetime(first_ms).date(), day < to_datetime(last_ms).date())
        edges = [(start_ms, first_ms), (last_ms, end_ms)]
    yield from ((hours, starting_within(hours, *edge)) for edge in edges if edge[0] < edge[1])
