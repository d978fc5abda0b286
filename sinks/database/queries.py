"""Queries that read clusters, their objects and their open incidents from the database."""

from collections import defaultdict
from datetime import datetime

import msgspec
from sqlalchemy import select

from schemas.cluster import FleetObject
from schemas.incidents import PricedIncident
from sinks.database import tables
from sinks.database.connection import Database


class Scope(msgspec.Struct, frozen=True):
    cluster: str | None = None
    since: datetime | None = None
    until: datetime | None = None


def open_incidents(database: Database, cluster: str) -> list[PricedIncident]:
    incident = tables.incidents.c
    query = select(incident.state).where(incident.cluster == cluster, incident.resolved_at.is_(None))
    with database.transaction(write=False) as connection:
        return msgspec.convert(connection.scalars(query.order_by(incident.id)).all(), list[PricedIncident])


def cluster_names(database: Database) -> list[str]:
    with database.transaction(write=False) as connection:
        return sorted(connection.scalars(select(tables.clusters.c.name)))


def node_names(database: Database) -> dict[str, set[str]]:
    """By cluster, the nodes that Kubernetes lists or that have had a GPU."""
    objects, placement = tables.fleet_objects.c, tables.gpu_placements.c
    listed = select(objects.cluster, objects.name).where(objects.kind.in_(("node", "collector")))
    found: dict[str, set[str]] = defaultdict(set)
    with database.transaction(write=False) as connection:
        for cluster, node in connection.execute(listed.union(select(placement.cluster, placement.node))):
            found[cluster].add(node)
    return dict(found)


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
