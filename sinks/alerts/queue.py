"""Hands out deliveries in order, each to one sender at a time, and records what became of them."""

import json
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Integer, Row, Select, bindparam, case, exists, func, literal, or_, select, update

from schemas.incidents import LinkedEvent, PricedIncident, Severity, encode_json
from schemas.summaries import SummaryEvent
from sinks.alerts.channels.base import ANNOUNCING, NEWS, Channel, Notice, Reason, RefusedError, TryLaterError
from sinks.alerts.channels.pagerduty import REQUEST_PREFIX
from sinks.alerts.grouping import is_stale, stale_before
from sinks.alerts.operators import is_for_operators
from sinks.alerts.routes import Routes
from sinks.alerts.transaction import (
    AlertTransaction,
    NotificationLogEntry,
    alert_transaction,
    decode_event,
    is_ungrouped,
    is_unleased,
)
from sinks.database import tables
from sinks.database.action_log import last_done, last_from
from sinks.database.column_types import Instant
from sinks.database.connection import ROUTING_LOCK, TOPIC_LOCK, Database
from sinks.incidents.links import incident_url, linked
from sinks.incidents.notable_changes import faults_raised_since
from sinks.incidents.rows import as_event

_MAX_BACKOFF_S = 60
# One message that always fails may hold up its channel's others for no longer than this.
_MAX_CHANNEL_BACKOFF_S = 10
# Alertmanager asks that an end be repeated for this long.
_REPEAT_ENDS_FOR = timedelta(minutes=5)
# So few go out within a moment, and read better in the order in which they happened.
_SHORT_QUEUE = 5

_delivery, _log_entry, _channel = tables.deliveries.c, tables.notification_log.c, tables.channels.c
_IS_PRESSING = (_delivery.severity == Severity.CRITICAL.value) & _delivery.reason.in_(NEWS)
_EVENT = (
    select(tables.outbox.c.event)
    .where(tables.outbox.c.incident_id == _delivery.key, tables.outbox.c.revision == _delivery.revision)
    .label("event")
)
_UPDATE = update(tables.deliveries).where(_delivery.id.in_(bindparam("ids")))
_LEASE = _UPDATE.values(attempts=_delivery.attempts + 1)
_MARK_SENT = _UPDATE.values(state="sent", last_error=None)

Failure = TryLaterError | RefusedError


class Delivery(NamedTuple):
    id: int
    key: str
    notice: Notice


def _due_query(channel: Channel) -> Select[*tuple[Any, ...]]:
    earlier, now = tables.deliveries.alias().c, bindparam("now", type_=Instant)
    # Only the key is in the condition. When statistics say that nothing waits, Postgres would otherwise
    # use the index of all that waits, and compare every pair in a backlog.
    is_waiting = (earlier.channel == channel.name) & (earlier.state == "pending")
    first_of_key = select(func.min(case((is_waiting, earlier.id)))).where(earlier.key == _delivery.key)
    paused = exists().where(_channel.name == channel.name, _channel.not_before > now)
    query = select(tables.deliveries).where(
        _delivery.channel == channel.name,
        _delivery.state == "pending",
        _delivery.not_before <= now,
        is_unleased(now),
        _delivery.id == first_of_key.scalar_subquery(),
        ~paused,
    )
    if channel.backlog != "all":
        query = query.where(is_ungrouped(), ~is_stale(bindparam("stale_before", type_=Instant)))
    # Untried ones first, or one that always fails would be the only one ever tried.
    return query.order_by(_delivery.attempts, _delivery.id)


class DeliveryQueue:
    def __init__(self, database: Database, routes: Routes, channel: Channel) -> None:
        self.channel = channel
        # Failures in a row, as this process has seen them.
        self.failures = 0
        self._database = database
        self._routes = routes
        self._pending = _delivery.channel == channel.name, _delivery.state == "pending"
        # What goes to the topic is never grouped or logged, so no alert need wait while it is handed out.
        self._is_topic = channel.wanted_reasons == {"event"}
        self._lock = TOPIC_LOCK if self._is_topic else ROUTING_LOCK
        due = _due_query(channel)
        self._first_due = due.with_only_columns(_delivery.id).limit(_SHORT_QUEUE + 1)
        self._due_in_order = due.add_columns(_EVENT).limit(bindparam("most", type_=Integer))
        self._pressing = self._due_in_order.where(_delivery.attempts == 0, _IS_PRESSING)
        if channel.gap_s:
            # At one message a second, a critical alert can't wait its turn among retries either.
            pressing_first = _delivery.attempts, case((_IS_PRESSING, 0), else_=1), _delivery.id
            self._due_in_order = self._due_in_order.order_by(None).order_by(*pressing_first)

    def _times(self, transaction: AlertTransaction) -> dict[str, datetime]:
        return {"now": transaction.now, "stale_before": stale_before(self._routes.settings, transaction.now)}

    def _due(self, transaction: AlertTransaction, is_long: bool) -> Sequence[Row[Any]]:
        """A critical alert doesn't wait its turn in a long queue."""
        given = {**self._times(transaction), "most": 1 if self.failures else self.channel.batch}
        execute = transaction.connection.execute
        pressing = execute(self._pressing, given).all() if is_long and not self._is_topic else ()
        return pressing or execute(self._due_in_order, given).all()

    def take(self, lease_s: float) -> list[Delivery]:
        """Deliveries that are due and first for their keys. They are due again when the lease ends."""
        with alert_transaction(self._database, write=False) as transaction:
            if not (first := transaction.connection.execute(self._first_due, self._times(transaction)).all()):
                return []
        taken: list[Delivery] = []
        with alert_transaction(self._database, lock=self._lock) as transaction:
            while not taken and (rows := self._due(transaction, len(first) > _SHORT_QUEUE)):
                taken = [each for row in rows if (each := self._prepare(transaction, row))]
            lease_end = transaction.now + timedelta(seconds=lease_s)
            transaction.connection.execute(_LEASE, {"ids": [o.id for o in taken], "leased_until": lease_end})
            if taken and self.channel.gap_s:
                transaction.update_channel(
                    self.channel.name, not_before=transaction.now + timedelta(seconds=self.channel.gap_s)
                )
        return taken

    def _prepare(self, transaction: AlertTransaction, row: Row[Any]) -> Delivery | None:
        entry = (
            None
            if row.reason == "event"
            else transaction.log_entries_on([row.key]).get((row.key, row.channel))
        )
        body = row.body or row.event
        if body is None or (entry and entry.state == "refused" and row.reason not in ANNOUNCING):
            transaction.update_deliveries(_delivery.id == row.id, state="dropped")
            return None
        if entry and entry.state == "waiting" and self.channel.resolves_blindly:
            entry.state = "tried"
            transaction.save(entry)
        notice = self._notice(row.reason, body.encode(), row.revision is None, entry)
        event = notice.event
        if isinstance(event, LinkedEvent) and event.data.faults and row.reason in (*NEWS, "resolved"):
            notice.unsent_faults = faults_raised_since(event.data, self._last_named(transaction, row.key))
        if self.channel.has_buttons:
            notice.is_for_operators = is_for_operators(self._routes.settings, self.channel.name)
            # An incident shows its other actions by itself, and a summary shows none.
            actions = ["snoozed"] if isinstance(event, LinkedEvent) else ["snoozed", "acknowledged"]
            notice.remark = last_done(transaction.connection, row.key, actions)
        if self.channel.takes_acknowledgements:
            notice.last_acknowledgement = last_from(transaction.connection, row.key, REQUEST_PREFIX)
        return Delivery(row.id, row.key, notice)

    def _last_named(self, transaction: AlertTransaction, incident_id: str) -> PricedIncident | None:
        """The incident as it was in the last message that arrived and named its faults."""
        sent = _delivery.channel == self.channel.name, _delivery.state == "sent"
        last = select(func.max(_delivery.revision)).where(
            _delivery.key == incident_id, *sent, _delivery.reason.in_(ANNOUNCING)
        )
        revision = transaction.connection.scalar(last)
        return None if revision is None else transaction.revision(incident_id, revision)

    def _notice(
        self, reason: Reason, body: bytes, is_summary: bool, entry: NotificationLogEntry | None
    ) -> Notice:
        memo = json.loads(entry.memo) if entry and entry.memo else {}
        if is_summary:
            return Notice(reason, msgspec.json.decode(body, type=SummaryEvent), body, memo)
        event, routes = decode_event(body), self._routes
        links = {
            "docsurl": routes.runbook_url(event.data),
            "incidenturl": incident_url(routes.settings, event.subject),
        }
        return Notice(
            reason,
            *linked(event, **links, reminder=reason == "reminder"),
            memo,
            direct=routes.direct(event.data, self.channel),
        )

    def remember(self, delivery: Delivery) -> None:
        with alert_transaction(self._database) as transaction:
            self._note(transaction, delivery)

    def _note(
        self, transaction: AlertTransaction, delivery: Delivery, *conditions: Any, **values: Any
    ) -> None:
        if delivery.notice.memo:
            values["memo"] = json.dumps(delivery.notice.memo)
        if values and delivery.notice.reason != "event":
            own = _log_entry.key == delivery.key, _log_entry.channel == self.channel.name
            transaction.connection.execute(
                update(tables.notification_log).where(*own, *conditions).values(values)
            )

    def finish(self, outcomes: list[tuple[Delivery, Failure | None]]) -> None:
        failures = [failure for _, failure in outcomes if failure]
        self.failures = self.failures + 1 if any(isinstance(each, TryLaterError) for each in failures) else 0
        with alert_transaction(self._database, lock=self._lock) as transaction:
            sent = [delivery for delivery, failure in outcomes if failure is None]
            transaction.connection.execute(
                _MARK_SENT, {"ids": [each.id for each in sent], "not_before": transaction.now}
            )
            for delivery in sent:
                announced = delivery.notice.reason in ANNOUNCING
                self._note(
                    transaction,
                    delivery,
                    **{"state": "told", "told_at": transaction.now} if announced else {},
                )
            for delivery, failure in outcomes:
                if failure:
                    self._fail(transaction, delivery, failure)
            if not failures:
                self._note_health(transaction, None)

    def note_resent(self, failure: Failure | None) -> None:
        with alert_transaction(self._database) as transaction:
            self._note_health(transaction, failure)

    def _note_health(self, transaction: AlertTransaction, failure: Failure | None) -> None:
        values: dict[str, Any] = {
            "sent_at": transaction.now,
            "failing_since": None,
            "refused": False,
            "last_error": None,
        }
        if failure:
            since = func.coalesce(
                _channel.failing_since, literal(transaction.now, _channel.failing_since.type)
            )
            values = {"failing_since": since, "last_error": str(failure)}
        transaction.update_channel(self.channel.name, **values)

    def _fail(self, transaction: AlertTransaction, delivery: Delivery, failure: Failure) -> None:
        own, name = (_delivery.id == delivery.id, _delivery.state == "pending"), self.channel.name
        self._note_health(transaction, failure)
        self._note(transaction, delivery)
        if isinstance(failure, RefusedError):
            transaction.update_deliveries(*own, state="refused", last_error=str(failure))
            transaction.update_channel(name, refused=True)
            if delivery.notice.reason in ANNOUNCING:
                self._note(
                    transaction,
                    delivery,
                    _log_entry.state.in_(("waiting", "tried")),
                    state="refused",
                    told_at=transaction.now,
                )
            return
        attempts = transaction.connection.scalar(select(_delivery.attempts).where(own[0])) or 0
        again = transaction.now + timedelta(seconds=max(failure.wait_s, _backoff_s(attempts, _MAX_BACKOFF_S)))
        transaction.update_deliveries(*own, not_before=again, leased_until=None, last_error=str(failure))
        # Retry-After applies to the whole channel, and to every process.
        pause_s = max(failure.wait_s, _backoff_s(self.failures, _MAX_CHANNEL_BACKOFF_S), self.channel.gap_s)
        transaction.update_channel(name, not_before=transaction.now + timedelta(seconds=pause_s))

    def waiting(self) -> tuple[int, float]:
        """How many deliveries wait, and the seconds until the channel may be tried again."""
        with alert_transaction(self._database, write=False) as transaction:
            count = transaction.connection.scalar(
                select(func.count()).select_from(tables.deliveries).where(*self._pending)
            )
            due = transaction.connection.scalar(
                select(_channel.not_before).where(_channel.name == self.channel.name)
            )
        return count or 0, (due - transaction.now).total_seconds() if due else 0

    def notices_to_resend(self) -> list[Notice]:
        """Notices to resend: the incidents sent to the channel that are open, or have only just ended."""
        with alert_transaction(self._database, write=False) as transaction:
            lately = or_(
                _log_entry.ended_at.is_(None), _log_entry.ended_at > transaction.now - _REPEAT_ENDS_FOR
            )
            busy = exists().where(*self._pending, _delivery.key == _log_entry.key)
            notified = transaction.log_entries(
                _log_entry.channel == self.channel.name,
                _log_entry.state.in_(("tried", "told")),
                lately,
                ~busy,
            )
            incidents = transaction.incidents(each.key for each in notified)
        return [
            self._notice(
                "resolved" if each.ended_at else "edit",
                encode_json(as_event("changed", incidents[each.key], transaction.now)),
                False,
                each,
            )
            for each in notified
            if each.key in incidents
        ]


def _backoff_s(failures: int, most_s: float) -> float:
    return min(0.25 * 2.0 ** min(failures, 16), most_s)
