"""All that the database knows of one incident."""

from collections import defaultdict
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, select

from schemas.errors import UserError
from schemas.incidents import AnomalyEvent, PricedIncident
from schemas.text import listed
from sinks import tables
from sinks.database import Database

_MATCHES_SHOWN = 5


class Revision(NamedTuple):
    incident: PricedIncident
    # By channel: pending, sent or refused. Only for a revision that people were to hear of.
    deliveries: dict[str, str]


class History(NamedTuple):
    incident: PricedIncident
    revisions: list[Revision]
    cause: PricedIncident | None
    symptoms: list[PricedIncident]


def find_history(database: Database, id_prefix: str) -> History:
    row = tables.incidents.c
    matching = select(row.state).where(row.id.startswith(id_prefix.lower(), autoescape=True)).order_by(row.id)
    with database.transaction(write=False) as connection:
        found = msgspec.convert(
            connection.scalars(matching.limit(_MATCHES_SHOWN + 1)).all(), list[PricedIncident]
        )
        if not found or not id_prefix:
            raise UserError(f"no incident's id starts with {id_prefix!r}; `warpvane incidents` lists them")
        if len(found) > 1:
            shown = [f"{each.id} ({each.kind})" for each in found[:_MATCHES_SHOWN]] + ["more"] * (
                len(found) > _MATCHES_SHOWN
            )
            raise UserError(f"{id_prefix!r} starts several ids: {listed(shown, len(shown))}")
        incident = found[0]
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
    own = outbox.incident_id == incident_id
    sent = (
        select(outbox.id, delivery.channel, delivery.state)
        .join_from(tables.outbox, tables.deliveries)
        .where(own, outbox.announced)
        .order_by(delivery.channel)
    )
    deliveries: dict[int, dict[str, str]] = defaultdict(dict)
    for outbox_id, channel, state in connection.execute(sent):
        deliveries[outbox_id][channel] = state
    events = connection.execute(select(outbox.id, outbox.event).where(own).order_by(outbox.revision))
    return [
        Revision(msgspec.json.decode(body, type=AnomalyEvent).data, deliveries[id]) for id, body in events
    ]
