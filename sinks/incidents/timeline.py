"""One incident's history: its revisions, their deliveries, its cause and its symptoms."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, select

from schemas.errors import UserError
from schemas.incidents import AnomalyEvent, PricedIncident
from schemas.text import listed, printable
from sinks.database import tables
from sinks.database.connection import Database, in_chunks

_MATCHES_SHOWN = 5


class Revision(NamedTuple):
    incident: PricedIncident
    # By channel: pending, sent, refused, folded or dropped. Only for a revision that was to be sent.
    deliveries: dict[str, str]


class History(NamedTuple):
    incident: PricedIncident
    revisions: list[Revision]
    cause: PricedIncident | None
    symptoms: list[PricedIncident]


def ids_meant_by(connection: Connection, id_prefix: str) -> list[str]:
    """The id of the one incident that starts so, or the ids of a summary's members."""
    row = tables.incidents.c
    prefix = printable(id_prefix.lower())
    # Ids are hexadecimal. A range can use the index, as LIKE can't under most collations.
    matching = select(row.id, row.kind).where(
        row.id.between(prefix, f"{prefix}g"), row.id.startswith(prefix, autoescape=True)
    )
    found = connection.execute(matching.order_by(row.id).limit(_MATCHES_SHOWN + 1)).all()
    if id_prefix and not found and (members := _members_of(connection, prefix)):
        return members
    if not found or not id_prefix:
        raise UserError(f"no incident's id starts with {id_prefix!r}; `warpvane incidents` lists them")
    if len(found) > 1:
        shown = [f"{id} ({kind})" for id, kind in found[:_MATCHES_SHOWN]] + ["more"] * (
            len(found) > _MATCHES_SHOWN
        )
        raise UserError(f"{id_prefix!r} starts several ids: {listed(shown, len(shown))}")
    return [found[0].id]


def _members_of(connection: Connection, prefix: str) -> list[str]:
    row, id = tables.notification_log.c, tables.incidents.c.id
    summaries = select(row.members).where(
        row.key.startswith(prefix, autoescape=True), row.members.is_not(None)
    )
    found = connection.scalars(summaries.limit(2)).all()
    chunks = in_chunks(found[0].split() if len(found) == 1 else ())
    return [each for chunk in chunks for each in connection.scalars(select(id).where(id.in_(chunk)))]


def find_history(database: Database, id_prefix: str) -> History:
    row = tables.incidents.c
    with database.transaction(write=False) as connection:
        if len(ids := ids_meant_by(connection, id_prefix)) > 1:
            raise UserError(f"{id_prefix!r} is a summary's id; its incidents are {listed(ids, 20)}")
        own = select(row.state).where(row.id == ids[0])
        incident = msgspec.convert(connection.scalar(own), PricedIncident)
        cause = connection.scalar(select(row.state).where(row.id == (incident.caused_by or "")))
        symptoms = select(row.state).where(row.caused_by == incident.id).order_by(row.opened_at, row.id)
        return History(
            incident,
            _revisions(connection, incident.id),
            msgspec.convert(cause, PricedIncident) if cause else None,
            msgspec.convert(connection.scalars(symptoms).all(), list[PricedIncident]),
        )


def _revisions(connection: Connection, incident_id: str) -> list[Revision]:
    outbox, delivery = tables.outbox.c, tables.deliveries.c
    sent = (
        select(delivery.revision, delivery.channel, delivery.state)
        .where(delivery.key == incident_id, delivery.reason.not_in(("event", "edit", "reminder")))
        .order_by(delivery.channel, delivery.id)
    )
    deliveries: dict[int, dict[str, str]] = defaultdict(dict)
    for revision, channel, state in connection.execute(sent):
        deliveries[revision][channel] = state
    events = (
        select(outbox.revision, outbox.event)
        .where(outbox.incident_id == incident_id)
        .order_by(outbox.revision)
    )
    return [
        Revision(msgspec.json.decode(body, type=AnomalyEvent).data, deliveries[revision])
        for revision, body in connection.execute(events)
    ]
