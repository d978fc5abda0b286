"""Turns each revision of an incident into the deliveries that it calls for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, bindparam, case, select, update

from schemas.incidents import Incident, PricedIncident, Severity
from sinks.alerts.channels.base import Channel, Reason
from sinks.alerts.grouping import urgent_wait
from sinks.alerts.routes import Routes
from sinks.alerts.silences import Silences
from sinks.alerts.transaction import (
    STORM,
    AlertTransaction,
    NotificationLogEntry,
    decode_event,
    is_ungrouped,
    is_unleased,
)
from sinks.database import tables
from sinks.database.connection import in_chunks
from sinks.incidents.faults import is_urgent
from sinks.incidents.notable_changes import needs_notification, new_faults
from sinks.incidents.rows import action_behind

# A new alert waits for the batch under way.
ROUTING_BATCH = 200
# How far back in a backlog the alerts are sought that go first.
_NEWEST_ROWS = 5_000
# One fault prints several Xids within moments, and only the last revision has the whole story.
_SAME_MOMENT = timedelta(seconds=5)

_outbox, _incident = tables.outbox.c, tables.incidents.c
_IS_UNROUTED = _outbox.announced.is_(None)
_OLDEST = (
    select(_outbox.id, _outbox.event, _outbox.happened_at)
    .where(_IS_UNROUTED)
    .order_by(_outbox.id)
    .limit(ROUTING_BATCH)
)
_NEWEST = (
    select(_outbox.incident_id).where(_IS_UNROUTED).order_by(_outbox.id.desc()).limit(_NEWEST_ROWS).subquery()
)
# A look-up for each row. A flood outdates the statistics, and a join would then compare every pair.
_OPEN_SEVERITY = (
    select(case((_incident.resolved_at.is_(None) & _incident.caused_by.is_(None), _incident.severity)))
    .where(_incident.id == _NEWEST.c.incident_id)
    .correlate(_NEWEST)
    .scalar_subquery()
)
_NEWEST_ALERTS = select(_OPEN_SEVERITY, _NEWEST.c.incident_id).where(
    _OPEN_SEVERITY.not_in([Severity.INFO.value])
)
_MARK = update(tables.outbox).where(_outbox.id.in_(bindparam("ids")))


def _next_batch(connection: Connection) -> tuple[Sequence[Row[*tuple[Any, ...]]], bool]:
    """And whether more may wait. In a backlog, the worst open alerts go first, each with all its rows."""
    oldest = connection.execute(_OLDEST).all()
    if len(oldest) < ROUTING_BATCH:
        return oldest, False
    alerts = connection.execute(_NEWEST_ALERTS).all()
    worst = {id for severity, id in alerts if severity == Severity.CRITICAL} or {id for _, id in alerts}
    if ids := next(in_chunks(worst), None):
        return connection.execute(_OLDEST.where(_outbox.incident_id.in_(ids))).all(), True
    return oldest, True


def route_outbox(transaction: AlertTransaction, routes: Routes, topic: Channel | None) -> bool:
    """Make the deliveries for a batch of new rows. Returns whether more may wait."""
    batch, more = _next_batch(transaction.connection)
    rows = [(id, decode_event(body), happened_at or transaction.now) for id, body, happened_at in batch]
    if not rows:
        return False
    waiting: dict[str, list[PricedIncident]] = defaultdict(list)
    for _, event, _ in rows:
        waiting[event.subject].append(event.data)
    dispatcher = Dispatcher(transaction, routes, waiting, min(happened_at for _, _, happened_at in rows))
    announced: dict[bool, list[int]] = defaultdict(list)
    for id, event, happened_at in rows:
        incident = waiting[event.subject].pop(0)
        by_hand = action_behind(event) is not None
        counts = by_hand or not _is_superseded(incident, waiting[event.subject])
        announced[counts and dispatcher.consider(incident, happened_at, by_hand)].append(id)
    dispatcher.flush()
    if topic:
        transaction.enqueue(
            *(
                transaction.delivery(topic, event.subject, "event", revision=event.data.revision)
                for _, event, _ in rows
            )
        )
    for outcome, ids in announced.items():
        transaction.connection.execute(_MARK, {"ids": ids, "announced": outcome})
    return more


def _is_superseded(incident: PricedIncident, later: Sequence[PricedIncident]) -> bool:
    return not incident.resolved_at and any(
        not newer.resolved_at
        and newer.handling == incident.handling
        and newer.updated_at - incident.updated_at <= _SAME_MOMENT
        and not new_faults(incident, newer)
        for newer in later
    )


def _pending(entry: NotificationLogEntry) -> tuple[ColumnElement[bool], ...]:
    row = tables.deliveries.c
    return row.key == entry.key, row.channel == entry.channel, row.state == "pending"


class Dispatcher:
    def __init__(
        self, transaction: AlertTransaction, routes: Routes, incident_ids: Iterable[str], since: datetime
    ) -> None:
        self._transaction = transaction
        self._routes = routes
        self._log_entries = transaction.log_entries_on(incident_ids)
        self._silences = Silences.unended(transaction.connection, since)
        self._unsaved: dict[tuple[str, str], NotificationLogEntry] = {}
        self._unqueued: list[dict[str, Any]] = []

    def flush(self) -> None:
        """Call after the last `consider`. A statement for each row would take most of a storm's time."""
        self._transaction.save(*self._unsaved.values())
        self._transaction.enqueue(*self._unqueued)
        self._unsaved, self._unqueued = {}, []

    def consider(self, incident: PricedIncident, happened_at: datetime | None, by_hand: bool = False) -> bool:
        """Queues what the incident calls for, and returns whether it queued any.

        With no `happened_at`, this is a review of the incident and not a new revision.
        """
        now = self._transaction.now
        silenced = self._silences.cover(incident, happened_at or now, now)
        # Channels were notified that a false positive had ended, so they must learn that it is open again.
        is_answered = incident.handling and not (by_hand and incident.false_positive_undone)
        wanted = incident.is_alert and not (silenced or incident.resolved_at or is_answered)
        routed, is_queued = self._routes.targets(incident) if wanted else {}, False
        for channel in self._routes.channels:
            entry = self._log_entries.get((incident.id, channel.name))
            reason: Reason | None = None
            if entry and not entry.ended_at:
                reason = self._follow_up(entry, incident, silenced, by_hand)
                self._unsaved[incident.id, channel.name] = entry
            elif channel in routed:
                reason = "alert"
                self._begin(channel, entry, incident)
            elif entry and entry.state == "told" and by_hand and incident.resolved_at and not incident.muted:
                reason = "edit"
            if reason and reason in channel.wanted_reasons:
                self._send(channel, incident, reason, happened_at, routed.get(channel, incident))
                is_queued = True
                if reason == "alert" and incident.handling and channel.resolves_blindly:
                    # A pager would go on escalating what somebody already has in hand.
                    self._send(channel, incident, "acknowledged", happened_at, incident)
        return is_queued

    def _begin(self, channel: Channel, before: NotificationLogEntry | None, incident: PricedIncident) -> None:
        revision = incident.revision
        begun = NotificationLogEntry(
            incident.id, channel.name, "waiting", revision, revision, self._transaction.now
        )
        if before and before.may_be_open_there:
            # The incident has reopened, and goes on in the same thread or under the same key.
            begun.state, begun.memo = before.state, before.memo
        self._log_entries[incident.id, channel.name] = self._unsaved[incident.id, channel.name] = begun

    def _follow_up(
        self, entry: NotificationLogEntry, incident: PricedIncident, silenced: bool, by_hand: bool
    ) -> Reason | None:
        channel_knows = entry.state == "waiting" or entry.may_be_open_there
        if incident.resolved_at:
            entry.ended_at = self._transaction.now
            return "resolved" if channel_knows else None
        if incident.revision <= entry.seen_revision or ((silenced or incident.muted) and not by_hand):
            return None
        entry.seen_revision = incident.revision
        notified = self._transaction.revision(incident.id, entry.told_revision)
        if by_hand:
            # An acknowledgement names no fault, so an unsent fault stays new for the next revision.
            if not (notified and new_faults(incident, notified)):
                entry.told_revision = incident.revision
            return "acknowledged" if channel_knows else None
        if notified is None or not needs_notification(incident, notified):
            return "edit" if channel_knows else None
        entry.told_revision = incident.revision
        if is_urgent(incident):
            self._hasten_storm(entry)
        if not channel_knows:
            entry.state = "waiting"
        overtakes = (
            incident.severity is not notified.severity and self._drop_held(entry) and entry.state == "waiting"
        )
        return "update" if channel_knows and not overtakes else "alert"

    def _hasten_storm(self, entry: NotificationLogEntry) -> None:
        """An update waits behind its own alert, which may be held for a storm's next summary."""
        self.flush()
        row, due = tables.deliveries.c, self._transaction.now + urgent_wait(self._routes.settings)
        self._transaction.update_deliveries(
            *_pending(entry), row.bundle == STORM, row.not_before > due, not_before=due
        )

    def _drop_held(self, entry: NotificationLogEntry) -> int:
        """Drops an incident's held deliveries, so that its more severe alert doesn't wait behind them."""
        self.flush()
        return self._transaction.update_deliveries(
            *_pending(entry), is_unleased(self._transaction.now), ~is_ungrouped(), state="dropped"
        )

    def _send(
        self,
        channel: Channel,
        incident: PricedIncident,
        reason: Reason,
        happened_at: datetime | None,
        routed_as: Incident,
    ) -> None:
        transaction = self._transaction
        held: dict[str, Any] = {}
        if reason == "alert" and channel.backlog == "summary" and (group := self._routes.group(routed_as)):
            held = {"bundle": group[0], "not_before": transaction.now + group[1]}
        if happened_at is None:
            transaction.send_current(channel, incident, reason, **held)
        else:
            about = {"revision": incident.revision, "severity": incident.severity.value}
            self._unqueued.append(
                transaction.delivery(channel, incident.id, reason, happened_at=happened_at, **about, **held)
            )
