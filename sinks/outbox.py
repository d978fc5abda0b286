"""Turns outbox rows into deliveries, and hands those out in order, to one sender at a time."""

from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Connection, exists, func, insert, select, update

from schemas.incidents import AnomalyEvent, Incident
from sinks import tables
from sinks.database import ROUTING_LOCK, Database
from sinks.routing import should_announce

_ROUTING_BATCH = 500
_decode_event = msgspec.json.Decoder(AnomalyEvent).decode


class Delivery(NamedTuple):
    channel: str
    outbox_id: int
    attempts: int
    body: bytes
    event: AnomalyEvent


class Outbox:
    def __init__(self, database: Database) -> None:
        self._database = database

    def route(self, for_people: Collection[str], for_all: Collection[str]) -> int:
        """Make the deliveries for a batch of new rows. Returns how many rows there were."""
        outbox = tables.outbox.c
        unrouted = select(outbox.id, outbox.event).where(outbox.announced.is_(None)).order_by(outbox.id)
        with self._database.transaction(ROUTING_LOCK) as connection:
            rows = connection.execute(unrouted.limit(_ROUTING_BATCH)).all()
            by_incident: dict[str, list[tuple[int, Incident]]] = defaultdict(list)
            for outbox_id, body in rows:
                incident = _decode_event(body).data
                by_incident[incident.id].append((outbox_id, incident))
            for incident_id, revisions in by_incident.items():
                last = _last_announced(connection, incident_id)
                for position, (outbox_id, revision) in enumerate(revisions, 1):
                    announce = should_announce(revision, last, (newer for _, newer in revisions[position:]))
                    last = revision if announce else last
                    connection.execute(
                        update(tables.outbox).where(outbox.id == outbox_id).values(announced=announce)
                    )
                    pending = {
                        "outbox_id": outbox_id,
                        "incident_id": incident_id,
                        "state": "pending",
                        "attempts": 0,
                    }
                    for channel in (*for_all, *(for_people if announce else ())):
                        connection.execute(
                            insert(tables.deliveries).values(channel=channel, not_before=_now(), **pending)
                        )
        return len(rows)

    def take(self, channel: str, lease_s: float) -> Delivery | None:
        """A delivery that is due and first for its incident. It is due again when the lease ends."""
        delivery, earlier = tables.deliveries.c, tables.deliveries.alias().c
        waiting_behind = exists().where(
            earlier.channel == channel,
            earlier.state == "pending",
            earlier.incident_id == delivery.incident_id,
            earlier.outbox_id < delivery.outbox_id,
        )
        due = (
            select(delivery.outbox_id, delivery.attempts)
            .where(
                delivery.channel == channel,
                delivery.state == "pending",
                delivery.not_before <= _now(),
                ~waiting_behind,
            )
            # Untried ones first, or one that always fails would be the only one ever tried.
            .order_by(delivery.attempts, delivery.outbox_id)
            .limit(1)
            .with_for_update(skip_locked=True)
        )
        with self._database.transaction() as connection:
            if (row := connection.execute(due).first()) is None:
                return None
            _update(connection, channel, row.outbox_id, attempts=row.attempts + 1, not_before=_now(lease_s))
            body = connection.execute(
                select(tables.outbox.c.event).where(tables.outbox.c.id == row.outbox_id)
            ).scalar_one()
        return Delivery(channel, row.outbox_id, row.attempts + 1, body.encode(), _decode_event(body))

    def mark_sent(self, delivery: Delivery) -> None:
        self._finish(delivery, state="sent", last_error=None)

    def postpone(self, delivery: Delivery, wait_s: float, reason: str) -> None:
        self._finish(delivery, not_before=_now(wait_s), last_error=reason)

    def give_up(self, delivery: Delivery, reason: str) -> None:
        self._finish(delivery, state="refused", last_error=reason)

    def _finish(self, delivery: Delivery, **values: Any) -> None:
        with self._database.transaction() as connection:
            _update(connection, delivery.channel, delivery.outbox_id, **values)

    def pending(self, channel: str) -> tuple[int, float]:
        """How many deliveries wait, and the seconds until the last of them is due."""
        delivery = tables.deliveries.c
        with self._database.transaction(write=False) as connection:
            waiting = delivery.channel == channel, delivery.state == "pending"
            count, due = connection.execute(
                select(func.count(), func.max(delivery.not_before)).where(*waiting)
            ).one()
        return count, (due - _now()).total_seconds() if due else 0


def _now(plus_s: float = 0) -> datetime:
    return datetime.now(UTC) + timedelta(seconds=plus_s)


def _update(connection: Connection, channel: str, outbox_id: int, **values: Any) -> None:
    delivery = tables.deliveries.c
    connection.execute(
        update(tables.deliveries)
        .where(delivery.channel == channel, delivery.outbox_id == outbox_id)
        .values(values)
    )


def _last_announced(connection: Connection, incident_id: str) -> Incident | None:
    outbox = tables.outbox.c
    newest = (
        select(outbox.event)
        .where(outbox.incident_id == incident_id, outbox.announced)
        .order_by(outbox.id.desc())
    )
    body = connection.scalar(newest.limit(1))
    return _decode_event(body).data if body else None
