"""Reads incidents and cost back for people."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import msgspec
from sqlalchemy import BigInteger, Column, cast, func, or_, select, union_all

from schemas.clock import MAX_TIME_MS, next_month, to_datetime
from schemas.cluster import FleetObject
from schemas.incidents import SEVERITIES, PricedIncident, Severity
from schemas.ledger import Charge, Rate
from sinks import tables
from sinks.database import Database


class Scope(msgspec.Struct, frozen=True):
    cluster: str | None = None
    since: datetime | None = None
    until: datetime | None = None


def find_incidents(
    database: Database, scope: Scope, *, only_open: bool, kind: str | None, severity: Severity, limit: int
) -> list[PricedIncident]:
    """The newest `limit` that were open at some time in the period, oldest first."""
    incident = tables.incidents.c
    query = select(incident.state).where(
        incident.severity.in_([s.value for s in SEVERITIES[severity.rank - 1 :]])
    )
    if scope.cluster:
        query = query.where(incident.cluster == scope.cluster)
    if scope.since:
        query = query.where(or_(incident.resolved_at.is_(None), incident.resolved_at >= scope.since))
    if scope.until:
        query = query.where(incident.opened_at < scope.until)
    if only_open:
        query = query.where(incident.resolved_at.is_(None))
    if kind:
        query = query.where(incident.kind == kind)
    with database.transaction(write=False) as connection:
        states = connection.scalars(
            query.order_by(incident.opened_at.desc(), incident.id.desc()).limit(limit)
        ).all()
    return msgspec.convert(states[::-1], list[PricedIncident])


def find_charges(database: Database, scope: Scope, by: Sequence[str]) -> dict[tuple[str, ...], list[Charge]]:
    """The ledger's hours that overlap the period, by those columns."""
    names = ["state", "usd_per_hour", "priced", *by]
    parts = []
    for period, start, end in _cover(scope, with_months="workload" not in by):
        row = period.table.c
        part = select(row.gpu_ms, *(row[name] for name in dict.fromkeys(names)))
        part = part.where(row.cluster == scope.cluster) if scope.cluster else part
        parts.append(part.where(period >= start, period < end))
    if not parts:
        return {}
    rows = union_all(*parts).subquery().c
    columns = [rows[name] for name in names]
    charges: dict[tuple[str, ...], list[Charge]] = defaultdict(list)
    with database.transaction(write=False) as connection:
        for gpu_ms, state, usd_per_hour, priced, *group in connection.execute(
            select(cast(func.sum(rows.gpu_ms), BigInteger), *columns).group_by(*columns)
        ).all():
            charges[tuple(group)].append(Charge(state, gpu_ms, Rate(usd_per_hour, priced)))
    return charges


def _cover(scope: Scope, with_months: bool) -> list[tuple[Column[Any], date, date]]:
    """Splits the period into whole months, the whole days beside those, and the hours at either end."""
    first, last = to_datetime(0), to_datetime(MAX_TIME_MS)
    since = (
        min(max(scope.since or first, first), last).astimezone(UTC).replace(minute=0, second=0, microsecond=0)
    )
    until = min(max(scope.until or last, first), last).astimezone(UTC)
    hour, day, month = tables.ledger.c.hour, tables.ledger_days.c.day, tables.ledger_months.c.month
    days = (since + timedelta(hours=23)).date(), until.date()
    months = next_month(days[0] - timedelta(days=1)), days[1].replace(day=1)
    spans: list[tuple[Column[Any], date, date]] = [(hour, since, until)]
    if days[0] < days[1]:
        midnights = [datetime.combine(each, time(), UTC) for each in days]
        spans = [(hour, since, midnights[0]), (hour, midnights[1], until), (day, *days)]
    if with_months and months[0] < months[1]:
        spans[-1:] = [(day, days[0], months[0]), (day, months[1], days[1]), (month, *months)]
    return [(period, start, end) for period, start, end in spans if start < end]


def cluster_names(database: Database) -> list[str]:
    with database.transaction(write=False) as connection:
        return sorted(connection.scalars(select(tables.clusters.c.name)))


def find_objects(database: Database, scope: Scope) -> dict[str, list[FleetObject]]:
    """Each cluster's nodes, collectors, pods and queued work."""
    objects = tables.fleet_objects.c
    query = select(objects.cluster, objects.detail).order_by(
        objects.cluster, objects.kind, objects.namespace, objects.name
    )
    found: dict[str, list[FleetObject]] = defaultdict(list)
    with database.transaction(write=False) as connection:
        for cluster, detail in connection.execute(
            query.where(objects.cluster == scope.cluster) if scope.cluster else query
        ):
            found[cluster].append(msgspec.convert(detail, FleetObject))
    return found


def last_heard_ms(database: Database) -> dict[str, int | None]:
    """The time of each cluster's last stored record."""
    clusters = tables.clusters.c
    with database.transaction(write=False) as connection:
        rows = connection.execute(select(clusters.name, clusters.last_time_ms))
        return {row.name: row.last_time_ms for row in rows}
