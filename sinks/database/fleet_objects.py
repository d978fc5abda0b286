"""Reads the pods, nodes and waiting work that a cluster's watcher has reported."""

import msgspec
from sqlalchemy import Connection, select

from schemas.cluster import FleetObject
from sinks.database import tables


def read_objects(connection: Connection, cluster: str) -> list[FleetObject]:
    row = tables.fleet_objects.c
    details = connection.scalars(select(row.detail).where(row.cluster == cluster)).all()
    return msgspec.convert(details, list[FleetObject])
