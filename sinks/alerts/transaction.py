"""A database transaction over the queue of deliveries and the notification log."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import starmap
from typing import Any, Literal

import msgspec
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, Select, bindparam, insert, or_, select, update

from schemas.incidents import AnomalyEvent, PricedIncident, encode_json
from schemas.summaries import SummaryEvent
from sinks.alerts.channels.base import Channel, Reason
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import ROUTING_LOCK, Database, in_chunks
from sinks.incidents.faults import is_quiet_return
from sinks.incidents.rows import as_event, read_incidents

# The groups of deliveries that aren't a route's. What is sent in a group's place is marked `RELEASED`.
STORM, REMINDERS, BACKLOG, RELEASED = "storm", "reminders", "backlog", "released"

decode_event = msgspec.json.Decoder(AnomalyEvent).decode

_LOG_ENTRIES = select(tables.notification_log).where(tables.notification_log.c.key.in_(bindparam("keys")))
_STORED_EVENT = select(tables.outbox.c.event).filter_by(
    incident_id=bindparam("incident"), revision=bindparam("revision")
)


@dataclass
class NotificationLogEntry:
    """What one channel has been sent about one incident or summary.

    What is `tried` may or may not have arrived, and what is `told` has. What is `summarized` ends with its
    summary, if any. The fields are the table's columns, in their order.
    """

    key: str
    channel: str
    state: Literal["waiting", "tried", "told", "summarized", "refused"]
    told_revision: int
    seen_revision: int
    told_at: datetime
    ended_at: datetime | None = None
    members: str | None = None
    memo: str | None = None

    @property
    def may_be_open_there(self) -> bool:
        return self.state in ("tried", "told")


def as_announced(incident: PricedIncident) -> PricedIncident:
    """Nobody is notified of a quiet return, so to the channels that incident is still over."""
    if not is_quiet_return(incident):
        return incident
    return replace(incident, resolved_at=incident.returned_at, resolution="recovered")


def is_unleased(now: datetime | ColumnElement[datetime]) -> ColumnElement[bool]:
    """Whether no sender is working on a delivery."""
    return or_(tables.deliveries.c.leased_until.is_(None), tables.deliveries.c.leased_until <= now)


def is_ungrouped() -> ColumnElement[bool]:
    """Whether a delivery is free to go, and not held in a group."""
    return or_(tables.deliveries.c.bundle.is_(None), tables.deliveries.c.bundle == RELEASED)


class AlertTransaction:
    def __init__(self, database: Database, connection: Connection) -> None:
        self.database = database
        self.connection = connection
        self.now = wall_clock()

    def log_entries(self, *conditions: ColumnElement[bool]) -> list[NotificationLogEntry]:
        return self._log_entries(select(tables.notification_log).where(*conditions))

    def _log_entries(self, query: Select[*tuple[Any, ...]], **parameters: Any) -> list[NotificationLogEntry]:
        return list(starmap(NotificationLogEntry, self.connection.execute(query, parameters).all()))

    def log_entries_on(self, keys: Iterable[str]) -> dict[tuple[str, str], NotificationLogEntry]:
        """By key and channel."""
        return {
            (each.key, each.channel): each
            for chunk in in_chunks(keys)
            for each in self._log_entries(_LOG_ENTRIES, keys=chunk)
        }

    def save(self, *entries: NotificationLogEntry) -> None:
        self.database.upsert(self.connection, tables.notification_log, list(map(vars, entries)))

    def incidents(self, ids: Iterable[str]) -> dict[str, PricedIncident]:
        return {id: each.shown for id, each in read_incidents(self.connection, ids).items()}

    def revision(self, incident_id: str, revision: int) -> PricedIncident | None:
        stored = self.connection.scalar(_STORED_EVENT, {"incident": incident_id, "revision": revision})
        return decode_event(stored).data if stored else None

    def delivery(self, channel: Channel | str, key: str, reason: Reason, **values: Any) -> dict[str, Any]:
        times = dict.fromkeys(("created_at", "happened_at", "not_before"), self.now)
        name = channel if isinstance(channel, str) else channel.name
        row = {
            "channel": name,
            "key": key,
            "reason": reason,
            "state": "pending",
            "attempts": 0,
            "bundle": None,
        }
        return row | times | values

    def enqueue(self, *rows: dict[str, Any]) -> None:
        if rows:
            self.connection.execute(insert(tables.deliveries), list(rows))

    def send_current(
        self, channel: Channel | str, incident: PricedIncident, reason: Reason, **values: Any
    ) -> None:
        """Send the incident as it stands, with today's figures, and so under an id of its own."""
        change: Literal["resolved", "changed"] = "resolved" if incident.resolved_at else "changed"
        event = as_event(change, incident, self.now, f"-{reason}-{self.now.timestamp() * 1000:.0f}")
        about = {"revision": incident.revision, "severity": incident.severity.value}
        self.enqueue(self.delivery(channel, incident.id, reason, body=_text(event), **about, **values))

    def send_summary(self, channel: Channel, event: SummaryEvent, reason: Reason) -> None:
        about = {"severity": event.data.severity.value, "bundle": RELEASED}
        self.enqueue(self.delivery(channel, event.subject, reason, body=_text(event), **about))

    def update_deliveries(self, *conditions: ColumnElement[bool], **values: Any) -> int:
        return self.connection.execute(update(tables.deliveries).where(*conditions).values(values)).rowcount

    def update_channel(self, name: str, **values: Any) -> None:
        self.connection.execute(update(tables.channels).where(tables.channels.c.name == name).values(values))


def _text(event: AnomalyEvent | SummaryEvent) -> str:
    return encode_json(event).decode()


@contextmanager
def alert_transaction(
    database: Database, write: bool = True, lock: int = ROUTING_LOCK
) -> Iterator[AlertTransaction]:
    """Writers take turns, so that any number of `notify` processes decide as one would."""
    with database.transaction(lock, write) as connection:
        yield AlertTransaction(database, connection)
