"""Writes incidents and their outbox rows, laying what people did over what the pipeline found.

People's actions never enter the pipeline. It goes on following an incident that someone has closed,
which keeps the same trouble from opening a second one, and its copy waits in `hidden_state`.
Once that copy has ended it moves to `recovered_state`, since the pipeline may yet reopen it, and a person
may undo a false positive. A lesson changes only `muted`, so the incident that it quiets needs no copy,
unless the pipeline had muted it too.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, func, select, update

from schemas.incidents import (
    CAME_BACK,
    NOTICE_KINDS,
    WATCHDOG_KINDS,
    AnomalyEvent,
    ChangeType,
    Incident,
    PricedIncident,
    encode_json,
)
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database, in_chunks
from sinks.database.outbox_listener import notify_listeners
from sinks.history.gpu_placements import write_blame
from sinks.incidents.lessons import Lessons
from sinks.incidents.names import write_names
from sinks.incidents.reopening import drops_acknowledgement, reopens

_REPEATED_FIELDS = [name for name in PricedIncident.__struct_fields__ if name in tables.incidents.c]
_IS_PIPELINES = tables.incidents.c.kind.not_in(WATCHDOG_KINDS + NOTICE_KINDS)
_IS_QUIET = tables.incidents.c.quieted_by.is_not(None) | tables.incidents.c.hidden_state.is_not(None)
_IS_OVERLAID = _IS_QUIET | (tables.incidents.c.extra_revisions > 0)

PricedChange = tuple[ChangeType, PricedIncident]


@dataclass
class Stored:
    """An incident as people see it."""

    shown: PricedIncident
    extra_revisions: int = 0
    # The pipeline's copy, where a person has closed the incident or a lesson has overruled its `muted`.
    hidden: PricedIncident | None = None

    @property
    def unhandled(self) -> PricedIncident:
        """The incident as the pipeline or the watchdog left it, without people's actions."""
        shown = self.shown
        return self.hidden or replace(
            shown,
            revision=shown.revision - self.extra_revisions,
            muted=None if shown.quieted_by else shown.muted,
            **dict.fromkeys(("handling", "false_positive_undone", "quieted_by", "quiet_ended")),
        )

    def follow(self, change: ChangeType | None, found: PricedIncident, lessons: Lessons) -> ChangeType | None:
        """Take in the pipeline's next state, and return the change that people see."""
        before, handling = self.shown, self.shown.handling
        pipelines = found
        if found.muted == CAME_BACK and _is_up_to_lessons(before, lessons):
            found = replace(found, muted=None)
        if before.resolved_at:
            self.hidden = pipelines
            if before.resolution == "false_positive":
                lessons.follow_marked(found)
            if found.resolved_at or not _reopens(found, before, lessons):
                return None
            self.extra_revisions += change is None
            handling, change = None, "changed"
        elif handling and drops_acknowledgement(found, self.shown):
            handling = None
        self.hidden = None if found is pipelines else pipelines
        found = _with_lessons(found, before, lessons)
        if found.quiet_ended:
            self.extra_revisions += change is None
            handling, change = None, "changed"
        self.shown = replace(found, revision=found.revision + self.extra_revisions, handling=handling)
        return change

    def row(self) -> dict[str, Any]:
        shown, own = self.shown, self.hidden or self.shown
        hidden = self.hidden and msgspec.json.encode(self.hidden).decode()
        return {name: getattr(shown, name) for name in _REPEATED_FIELDS} | {
            "severity": shown.severity.value,
            "state": msgspec.to_builtins(shown),
            "handled": shown.handling and shown.handling.action,
            "closed_at": shown.resolved_at and wall_clock(),
            "extra_revisions": self.extra_revisions,
            "hidden_state": None if own.resolved_at else hidden,
            "recovered_at": own.resolved_at if own.resolution == "recovered" else None,
            "recovered_state": hidden if own.resolved_at else None,
        }


def _is_up_to_lessons(before: PricedIncident, lessons: Lessons) -> bool:
    """A return is quiet for having been reported before. What a lesson kept quiet never was."""
    if before.resolution == "false_positive":
        return lessons.taught_by(before) is not None
    return bool(before.quieted_by) or (before.is_alert and not before.resolved_at)


def _reopens(found: PricedIncident, closed: PricedIncident, lessons: Lessons) -> bool:
    if closed.resolution == "false_positive" and found.is_alert:
        if lessons.covering(found):
            return False
        if lessons.taught_by(found):
            return True
    return reopens(found, closed)


def _with_lessons(found: PricedIncident, before: PricedIncident, lessons: Lessons) -> PricedIncident:
    # People who were alerted must be notified of the end, so an alert stays an alert.
    if not found.is_alert or (before.is_alert and not before.resolved_at):
        return found
    if found.resolved_at:
        return (
            replace(found, muted=before.muted, quieted_by=before.quieted_by) if before.quieted_by else found
        )
    if (quieted := lessons.quieted(found)).quieted_by or not before.quieted_by:
        return quieted
    return replace(found, quiet_ended=lessons.quiet_end(before.quieted_by, found))


def lock_clusters(connection: Connection, names: Iterable[str]) -> None:
    """A worker's commit holds its cluster's row, so neither it nor a person can overwrite the other."""
    name = tables.clusters.c.name
    connection.execute(select(name).where(name.in_(set(names))).order_by(name).with_for_update())


def read_stored(connection: Connection, *conditions: ColumnElement[bool]) -> list[Stored]:
    row = tables.incidents.c
    pipelines_copy = func.coalesce(row.hidden_state, row.recovered_state)
    rows = connection.execute(select(row.state, row.extra_revisions, pipelines_copy).where(*conditions))
    return [
        Stored(
            msgspec.convert(state, PricedIncident),
            extra,
            msgspec.json.decode(hidden, type=PricedIncident) if hidden else None,
        )
        for state, extra, hidden in rows
    ]


def read_incidents(
    connection: Connection, ids: Iterable[str], *conditions: ColumnElement[bool]
) -> dict[str, Stored]:
    return {
        each.shown.id: each
        for chunk in in_chunks(ids)
        for each in read_stored(connection, tables.incidents.c.id.in_(chunk), *conditions)
    }


def still_followed(connection: Connection, cluster: str) -> list[Incident]:
    """The cluster's open incidents, as the pipeline left them."""
    row = tables.incidents.c
    # By id, or SQLite would read all of the cluster's past incidents in search of these few.
    ids = [
        id
        for is_followed in (row.resolved_at.is_(None), row.hidden_state.is_not(None))
        for id, its_cluster in connection.execute(select(row.id, row.cluster).where(is_followed))
        if its_cluster == cluster
    ]
    return _unpriced(read_incidents(connection, ids, _IS_PIPELINES).values())


def recovered_since(connection: Connection, cluster: str, since: datetime) -> list[Incident]:
    """As the pipeline left them, in the order in which they ended."""
    row = tables.incidents.c
    stored = read_stored(connection, row.cluster == cluster, row.recovered_at >= since, _IS_PIPELINES)
    return sorted(_unpriced(stored), key=lambda each: (each.resolved_at, each.id))


def _unpriced(stored: Iterable[Stored]) -> list[Incident]:
    own = (each.unhandled for each in stored)
    return [Incident(**{name: getattr(each, name) for name in Incident.__struct_fields__}) for each in own]


def write_stored(database: Database, connection: Connection, stored: Sequence[Stored]) -> None:
    """The one way to write an incident's row, since its GPUs' rows and its names' repeat some of it."""
    database.upsert(connection, tables.incidents, [each.row() for each in stored])
    write_blame(database, connection, [each.shown for each in stored])
    write_names(database, connection, [each.shown for each in stored])


def write_incidents(
    database: Database,
    connection: Connection,
    incidents: Sequence[PricedIncident],
    changes: Sequence[PricedChange],
    live: bool,
) -> list[PricedIncident]:
    """Returns those that a person had closed, and that this has reopened.

    The caller holds a lock that keeps people's actions out: the cluster's row, or the routing lock.
    """
    if not (states := [*(each for _, each in changes), *incidents]):
        return []
    ids = {each.id for each in incidents}
    lessons = Lessons(connection, states)
    taught = {each.id for each in states if lessons.about(each)}
    handled = read_incidents(connection, ids - taught, _IS_OVERLAID)
    handled |= read_incidents(connection, taught)
    marked = [each for each in handled.values() if each.shown.resolution in ("manual", "false_positive")]
    # A member's figures can get worse with no change to its quiet alert.
    above = {each.caused_by for each in incidents if each.id in taught and each.caused_by} - ids
    alerts = read_incidents(connection, above, _IS_QUIET)
    handled |= alerts
    incidents = [*incidents, *(each.unhandled for each in alerts.values())]
    shown: list[PricedChange] = []
    steps: list[tuple[ChangeType | None, PricedIncident]] = [*changes, *((None, each) for each in incidents)]
    for change, incident in steps:
        if stored := handled.get(incident.id):
            change, incident = stored.follow(change, incident, lessons), stored.shown
        elif incident.id in taught:
            handled[incident.id] = Stored(incident := lessons.quieted(incident))
        if change:
            shown.append((change, incident))
    # Resolved ones go first, to make way for a new incident on the same subject.
    ordered = sorted(incidents, key=lambda each: each.resolved_at is None)
    write_stored(database, connection, [handled.get(each.id) or Stored(each) for each in ordered])
    now = wall_clock()
    events = [as_event(change, incident, incident.updated_at) for change, incident in shown]
    add_to_outbox(database, connection, [(event, min(event.time, now) if live else now) for event in events])
    return [each.shown for each in marked if not each.shown.resolved_at]


def write_past_incidents(database: Database, connection: Connection, ended: Sequence[PricedIncident]) -> None:
    """Nobody is notified of them, so none may be reopened: trouble that comes back could stay quiet."""
    write_incidents(database, connection, ended, [], live=False)
    for ids in in_chunks(each.id for each in ended):
        own = update(tables.incidents).where(tables.incidents.c.id.in_(ids))
        connection.execute(own.values(recovered_at=None))


def as_event(change: ChangeType, incident: PricedIncident, at: datetime, suffix: str = "") -> AnomalyEvent:
    return AnomalyEvent(
        id=f"{incident.id}-{incident.revision}{suffix}",
        source=f"/warpvane/{incident.cluster}",
        type=f"warpvane.incident.{change}",  # type: ignore[arg-type]
        subject=incident.id,
        time=at,
        data=incident,
    )


def action_behind(event: AnomalyEvent) -> str | None:
    """Later revisions carry a person's action on, but only the one that it made has its time."""
    handling, undoing = event.data.handling, event.data.false_positive_undone
    if undoing and undoing.at == event.time:
        return "false_positive_undone"
    return handling.action if handling and handling.at == event.time else None


def add_to_outbox(
    database: Database, connection: Connection, events: Sequence[tuple[AnomalyEvent, datetime]]
) -> None:
    rows = [
        {
            "incident_id": event.subject,
            "revision": event.data.revision,
            "event": encode_json(event).decode(),
            "happened_at": happened_at,
            "changed_at": event.time,
            "handled": action_behind(event),
        }
        for event, happened_at in events
    ]
    if rows:
        connection.execute(database.insert(tables.outbox).on_conflict_do_nothing(), rows)
        notify_listeners(database, connection)
