"""Reads stored attempts."""

from collections.abc import Iterable, Iterator
from datetime import datetime

import msgspec
from sqlalchemy import ColumnElement, Connection, or_, select

from schemas.incidents import PricedIncident
from schemas.runs import Attempt, StoredAttempt, Verdict
from sinks.database import tables
from sinks.database.connection import in_chunks
from sinks.incidents.rows import read_incidents

_row = tables.run_attempts.c


def read_attempts(
    connection: Connection, *conditions: ColumnElement[bool], latest: int | None = None
) -> list[StoredAttempt]:
    """Oldest first. `latest` keeps only so many of the newest."""
    query = (
        select(_row.attempt, _row.verdict)
        .where(*conditions)
        .order_by(_row.started_at.desc(), _row.restarts.desc(), _row.ended_at.desc().nulls_first(), _row.id)
        .limit(latest)
    )
    return [
        StoredAttempt(msgspec.convert(attempt, Attempt), msgspec.convert(verdict, Verdict))
        for attempt, verdict in reversed(connection.execute(query).all())
    ]


def followed_attempts(connection: Connection, cluster: str) -> list[Attempt]:
    return [each.attempt for each in read_attempts(connection, _row.cluster == cluster, _row.is_followed)]


def failed_attempts(
    connection: Connection, since: datetime, until: datetime, cluster: str | None = None
) -> list[StoredAttempt]:
    """Those that ended in this period and have a cause.

    That is each one that failed, and each that was stopped or vanished just as its hardware broke.
    """
    own = [_row.cluster == cluster] if cluster else []
    return read_attempts(
        connection, _row.cause.is_not(None), _row.ended_at >= since, _row.ended_at < until, *own
    )


def incidents_on(
    connection: Connection, nodes: Iterable[str], since: datetime, until: datetime | None = None
) -> Iterator[tuple[str, PricedIncident]]:
    """Those of any cluster that were open at some time in the period, each with one of these nodes."""
    name, incident = tables.incident_names.c, tables.incidents.c
    query = (
        select(name.name, name.incident_id)
        .join(tables.incidents, incident.id == name.incident_id)
        .where(name.field == "node", or_(incident.resolved_at.is_(None), incident.resolved_at >= since))
        .where(*[incident.started_at <= until] if until else [])
    )
    pairs = [
        row for chunk in in_chunks(nodes) for row in connection.execute(query.where(name.name.in_(chunk)))
    ]
    found = read_incidents(connection, {id for _, id in pairs})
    return ((node, found[id].shown) for node, id in pairs if id in found)
