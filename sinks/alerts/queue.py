"""Hands out deliveries in order, each to one sender at a time, and records what became of them."""

import json
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Row, case, exists, func, literal, or_, select, update

from schemas.incidents import LinkedEvent, PricedIncident, Severity, encode_json
from schemas.summaries import SummaryEvent
from sinks.alerts.channels.base import Channel, Notice, Reason, RefusedError, TryLaterError
from sinks.alerts.channels.pagerduty import REQUEST_PREFIX
from sinks.alerts.grouping import is_stale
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
from sinks.database.connection import Database
from sinks.incidents.links import incident_url, linked
from sinks.incidents.notable_changes import faults_raised_since
from sinks.incidents.rows import as_event

_MAX_BACKOFF_S = 60
# One message that always fails may hold up its channel's others for no longer than this.
_MAX_CHANNEL_BACKOFF_S = 10
# Alertmanager asks that an end be repeated for this long.
_REPEAT_ENDS_FOR = timedelta(minutes=5)
_NEWS = ("alert", "update")
_ANNOUNCING = (*_NEWS, "reminder")

_delivery, _log_entry, _channel = tables.deliveries.c, tables.notification_log.c, tables.channels.c

Failure = TryLaterError | RefusedError


class Delivery(NamedTuple):
    id: int
    key: str
    notice: Notice


class DeliveryQueue:
    def __init__(self, database: Database, routes: Routes, channel: Channel) -> None:
        self.channel = channel
        # Failures in a row, as this process has seen them.
        self.failures = 0
        self._database = database
        self._routes = routes
        self._pending = _delivery.channel == channel.name, _delivery.state == "pending"

    def _due(self, transaction: AlertTransaction) -> list[Row[Any]]:
        channel, earlier = self.channel, tables.deliveries.alias().c
        behind_another = exists().where(
            earlier.key == _delivery.key,
            earlier.channel == channel.name,
            earlier.state == "pending",
            earlier.id < _delivery.id,
        )
        paused = exists().where(_channel.name == channel.name, _channel.not_before > transaction.now)
        query = select(tables.deliveries).where(
            *self._pending,
            _delivery.not_before <= transaction.now,
            is_unleased(transaction.now),
            ~behind_another,
            ~paused,
        )
        if channel.backlog != "all":
            query = query.where(is_ungrouped(), ~is_stale(self._routes.settings, transaction.now))
        # Untried ones first, or one that always fails would be the only one ever tried.
        query = query.order_by(_delivery.attempts)
        if channel.gap_s:
            # At one message a second, a critical alert can't wait its turn behind a hundred others.
            is_pressing = (_delivery.severity == Severity.CRITICAL.value) & _delivery.reason.in_(_NEWS)
            query = query.order_by(case((is_pressing, 0), else_=1))
        query = query.order_by(_delivery.id).limit(1 if self.failures else channel.batch)
        return list(transaction.connection.execute(query))

    def take(self, lease_s: float) -> list[Delivery]:
        """Deliveries that are due and first for their keys. They are due again when the lease ends."""
        with alert_transaction(self._database, write=False) as transaction:
            if not self._due(transaction):
                return []
        taken: list[Delivery] = []
        with alert_transaction(self._database) as transaction:
            while not taken and (rows := self._due(transaction)):
                taken = [each for row in rows if (each := self._prepare(transaction, row))]
            ours = _delivery.id.in_([each.id for each in taken])
            lease_end = transaction.now + timedelta(seconds=lease_s)
            transaction.update_deliveries(ours, attempts=_delivery.attempts + 1, leased_until=lease_end)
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
        body = row.body or transaction.stored_event(row.key, row.revision)
        if body is None or (entry and entry.state == "refused" and row.reason not in _ANNOUNCING):
            transaction.update_deliveries(_delivery.id == row.id, state="dropped")
            return None
        if entry and entry.state == "waiting" and self.channel.resolves_blindly:
            entry.state = "tried"
            transaction.save(entry)
        notice = self._notice(row.reason, body.encode(), row.revision is None, entry)
        event = notice.event
        if isinstance(event, LinkedEvent) and event.data.faults and row.reason in (*_NEWS, "resolved"):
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
            _delivery.key == incident_id, *sent, _delivery.reason.in_(_ANNOUNCING)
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
        with alert_transaction(self._database) as transaction:
            sent = [delivery for delivery, failure in outcomes if failure is None]
            transaction.update_deliveries(
                _delivery.id.in_([each.id for each in sent]),
                state="sent",
                last_error=None,
                not_before=transaction.now,
            )
            for delivery in sent:
                announced = delivery.notice.reason in _ANNOUNCING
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
            if delivery.notice.reason in _ANNOUNCING:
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
