"""Reads incidents and cost back for people."""

from collections import defaultdict
from datetime import datetime

import msgspec
from sqlalchemy import or_, select

from schemas.cluster import FleetObject
from schemas.incidents import SEVERITIES, PricedIncident, Severity
from sinks import tables
from sinks.database import Database


class Scope(msgspec.Struct, frozen=True):
    cluster: str | None = None
    since: datetime | None = None
    until: datetime | None = None


def open_incidents(database: Database, cluster: str) -> list[PricedIncident]:
    incident = tables.incidents.c
    query = select(incident.state).where(incident.cluster == cluster, incident.resolved_at.is_(None))
    with database.transaction(write=False) as connection:
        return msgspec.convert(connection.scalars(query.order_by(incident.id)).all(), list[PricedIncident])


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


def cluster_names(database: Database) -> list[str]:
    with database.transaction(write=False) as connection:
        return sorted(connection.scalars(select(tables.clusters.c.name)))


def workers_own_settings(database: Database, cluster: str | None) -> set[str]:
    """The billing settings that some worker didn't leave at their defaults."""
    row = tables.clusters.c
    with database.transaction(write=False) as connection:
        found = connection.scalars(select(row.own_settings).where(*[row.name == cluster] * bool(cluster)))
        return {name for names in found for name in names.split()}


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
