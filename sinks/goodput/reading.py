"""Reads goodput, and what was lost by cause, for any period and grouping."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, timedelta, tzinfo
from itertools import chain
from typing import Any, Literal, get_args

from msgspec.structs import asdict
from sqlalchemy import case, func, select

from schemas.goodput import (
    MEASURES,
    PARTS,
    GoodputLine,
    GoodputReport,
    PricedTime,
    add_up_goodput,
    divide,
)
from schemas.ledger import Rate
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import Scope
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import span_ms, within

Grouping = Literal["day", "run", "workload", "team", "cluster"]
GROUPINGS: tuple[Grouping, ...] = get_args(Grouping)
# A name is unique only within what comes before it.
_NAMES: dict[Grouping, tuple[str, ...]] = {
    "day": ("day",),
    "run": ("cluster", "namespace", "workload", "run"),
    "workload": ("cluster", "namespace", "workload"),
    "team": ("team",),
    "cluster": ("cluster",),
}
_row = tables.run_hours.c
# Each of `PARTS` in milliseconds, for one row.
PART_COLUMNS: dict[str, Any] = divide(
    {name: _row[f"{name}_ms"] for name in MEASURES}, lambda one, other: case((one < other, one), else_=other)
)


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
    names = list(dict.fromkeys(name for each in by for name in _NAMES[each]))
    plain = [name for name in names if name != "day"]
    columns = [_row[name] for name in (*plain, *("hour", "minute") * ("day" in names))]
    columns += [_row.usd_per_hour, _row.priced, _row.currency]
    query = select(*(func.sum(PART_COLUMNS[part]) for part in PARTS), *columns).group_by(*columns)
    query = query.where(*(_row[name] == value for name, value in (only or {}).items()))
    groups: dict[tuple[str, ...], list[PricedTime]] = defaultdict(list)
    with database.transaction(write=False) as connection:
        span = span_ms(Calendar(connection, zone), scope)
        for found in connection.execute(
            query.where(*within(tables.run_hours, scope.cluster, projects, span))
        ):
            if any(parts_ms := found[: len(PARTS)]):
                group = dict(zip(plain, found[len(PARTS) :], strict=False))
                if "day" in names:
                    group["day"] = (
                        f"{(found.hour + timedelta(minutes=found.minute)).astimezone(zone):%Y-%m-%d}"
                    )
                gpu_ms = dict(zip(PARTS, map(int, parts_ms), strict=True))
                time = PricedTime(Rate(found.usd_per_hour, found.priced), found.currency, gpu_ms)
                groups[tuple(group[name] for name in names)].append(time)
    return report_of(groups, names, currency)


def report_of(
    groups: Mapping[tuple[str, ...], Sequence[PricedTime]], names: Sequence[str], currency: str
) -> GoodputReport:
    everything = list(chain.from_iterable(groups.values()))
    codes = {each.currency for each in everything}
    currency = currency if currency in codes else min(codes, default=currency)
    lines = [
        GoodputLine(group=dict(zip(names, group, strict=True)), **asdict(add_up_goodput(own, currency)))
        for group, own in sorted(groups.items())
        if names
    ]
    lines.sort(key=lambda line: (line.group.get("day", ""), -line.lost_usd, -line.lost_gpu_hours))
    return GoodputReport(lines=lines, **asdict(add_up_goodput(everything, currency)))
