"""Holds back deliveries that are too many or too late, and sends one message in their place."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import ColumnElement, bindparam, exists, func, or_, select, update

from schemas.clock import to_ms
from schemas.incidents import PricedIncident, Severity
from schemas.summaries import Occasion
from schemas.text import digest
from sinks.alerts.channels.base import SCHEDULED, Channel, Reason
from sinks.alerts.silences import Silences
from sinks.alerts.summaries import Stage, summary_event
from sinks.alerts.transaction import (
    BACKLOG,
    RELEASED,
    REMINDERS,
    STORM,
    AlertTransaction,
    NotificationLogEntry,
    as_announced,
    is_ungrouped,
    is_unleased,
)
from sinks.database import tables
from sinks.database.connection import in_chunks
from sinks.incidents.faults import is_urgent
from sinks.incidents.notable_changes import new_faults
from sinks.settings import NotifySettings

# A backlog that keeps growing is reported after this long all the same.
_LONGEST_BACKLOG_WAIT = timedelta(minutes=5)
# A critical fault must reach people within 30 s, and in a large group it may already have waited 20.
_LONGEST_URGENT_WAIT_S = 8
_PAGES = {"alert", "reminder", "update"}

_delivery = tables.deliveries.c


class _Waiting(NamedTuple):
    id: int
    key: str
    reason: Reason
    revision: int | None
    group: str | None
    idle: bool


_Rows = Sequence[_Waiting]


def stale_before(settings: NotifySettings, now: datetime) -> datetime:
    return now - timedelta(seconds=settings.stale_after_s)


def is_stale(before: datetime | ColumnElement[datetime]) -> ColumnElement[bool]:
    return (_delivery.happened_at < before) & _delivery.reason.not_in(SCHEDULED)


def urgent_wait(settings: NotifySettings) -> timedelta:
    return timedelta(seconds=min(settings.summary_wait_s, _LONGEST_URGENT_WAIT_S))


class Grouper:
    def __init__(self, transaction: AlertTransaction, channel: Channel, settings: NotifySettings) -> None:
        self._transaction = transaction
        self._channel = channel
        self._settings = settings
        self._own = _delivery.channel == channel.name
        self._waiting = self._own, _delivery.state == "pending", is_unleased(transaction.now)
        self._wait = timedelta(seconds=settings.summary_wait_s)

    def hold(self) -> None:
        transaction, settings = self._transaction, self._settings
        late = *self._waiting, is_ungrouped(), is_stale(stale_before(settings, transaction.now))
        transaction.update_deliveries(*late, bundle=BACKLOG, not_before=transaction.now + self._wait)
        if self._channel.backlog == "summary" and settings.storm_alerts:
            self._hold_storm("alert", STORM)
            self._hold_storm("reminder", REMINDERS)

    def _hold_storm(self, reason: Reason, group: str) -> None:
        """Each severity counts alone, so that a flood of warnings holds up no critical alert."""
        transaction, within = self._transaction, timedelta(seconds=self._settings.storm_within_s)
        pages = _delivery.reason == reason, _delivery.revision.is_not(None)
        recent = self._own, _delivery.created_at > transaction.now - within
        single = or_(_delivery.bundle.is_(None), _delivery.bundle == group)
        too_many = (
            select(_delivery.severity)
            .where(*recent, *pages, single)
            .group_by(_delivery.severity)
            .having(func.count() > self._settings.storm_alerts)
        )
        if not (severities := transaction.connection.scalars(too_many).all()):
            return
        folded = select(func.max(_delivery.not_before)).where(
            self._own,
            _delivery.created_at > transaction.now - 2 * within - self._wait,
            _delivery.bundle == group,
            _delivery.state == "folded",
        )
        later = tables.deliveries.alias().c
        has_worsened = exists().where(
            later.key == _delivery.key,
            later.channel == _delivery.channel,
            later.id > _delivery.id,
            later.severity != _delivery.severity,
        )
        for severity in severities:
            last = transaction.connection.scalar(folded.where(_delivery.severity == severity))
            due = max(transaction.now + self._wait, last + within if last else transaction.now)
            new = _delivery.bundle.is_(None), _delivery.attempts == 0, _delivery.severity == severity
            held = *self._waiting, *pages, *new, ~has_worsened
            if group == STORM and severity == Severity.CRITICAL:
                ids = transaction.connection.scalars(select(_delivery.key).where(*held)).all()
                if any(map(is_urgent, transaction.incidents(ids).values())):
                    due = transaction.now + urgent_wait(self._settings)
            transaction.update_deliveries(*held, bundle=group, not_before=due)

    def release(self, at_once: bool) -> None:
        transaction = self._transaction
        held = (
            select(_delivery.bundle, func.min(_delivery.not_before), func.max(_delivery.not_before))
            .where(*self._waiting, ~is_ungrouped())
            .group_by(_delivery.bundle)
        )
        for group, first, last in transaction.connection.execute(held).all():
            due = first <= transaction.now
            if group == BACKLOG and transaction.now < first + _LONGEST_BACKLOG_WAIT:
                due = last <= transaction.now and not self._a_worker_is_catching_up()
            if due or at_once:
                self._fold(group)

    def _a_worker_is_catching_up(self) -> bool:
        cluster, now = tables.clusters.c, self._transaction.now
        behind = select(cluster.name).where(
            cluster.live,
            cluster.lag_records > 0,
            cluster.last_time_ms < to_ms(now) - self._settings.stale_after_s * 1000,
            cluster.polled_at > now - timedelta(minutes=1),
        )
        return self._transaction.connection.scalar(behind.limit(1)) is not None

    def _fold(self, group: str) -> None:
        transaction, by_key = self._transaction, self._take(group)
        if not by_key:
            return
        rows = [row for own in by_key.values() for row in own]
        self._mark(rows, state="folded", not_before=transaction.now)
        logged = self._log_entries(list(by_key))
        ids = {key for key, own in by_key.items() if own[0].revision is not None}
        unsent = [
            logged[key]
            for key in by_key.keys() - ids
            if self._is_unsent_summary(logged.get(key), by_key[key])
        ]
        ids.update(id for each in unsent for id in (each.members or "").split())
        logged |= self._log_entries(list(ids - logged.keys()))
        silences, listed = Silences.unended(transaction.connection, transaction.now), []
        unsent_revisions = self._unsent_revisions(
            rows, [id for each in unsent for id in (each.members or "").split()]
        )
        for id, stored in sorted(transaction.incidents(ids & logged.keys()).items()):
            reasons = {row.reason for row in by_key.get(id, ())}
            incident = self._with_ended_faults(
                as_announced(stored) if logged[id].ended_at else stored, unsent_revisions[id]
            )
            if self._settle(
                logged[id], incident, reasons, silences.cover(incident, transaction.now, transaction.now)
            ):
                listed.append(incident)
        reminders = all(row.reason == "reminder" for row in rows)
        occasions: dict[str, Occasion] = {STORM: "storm", BACKLOG: "backlog"}
        spare = sorted((each for each in unsent if not each.ended_at), key=lambda each: each.key)
        self._announce(listed, logged, "reminder" if reminders else occasions.get(group, "group"), spare)
        for each in spare:
            self._withdraw(each)

    def _unsent_revisions(self, rows: _Rows, unsent_ids: list[str]) -> dict[str, set[int]]:
        """By incident, the revisions that are folded now, or went into a summary that was never sent."""
        found = [(row.key, row.revision) for row in rows if row.reason in _PAGES]
        folded = select(_delivery.key, _delivery.revision).where(
            self._own, _delivery.state == "folded", _delivery.reason.in_(_PAGES)
        )
        for chunk in in_chunks(unsent_ids):
            found += self._transaction.connection.execute(folded.where(_delivery.key.in_(chunk)))
        by_id: dict[str, set[int]] = defaultdict(set)
        for id, revision in found:
            if revision is not None:
                by_id[id].add(revision)
        return by_id

    def _with_ended_faults(self, incident: PricedIncident, revisions: set[int]) -> PricedIncident:
        """A member's entry goes when it ends, but one that came and went meanwhile must still be named."""
        for revision in sorted(revisions - {incident.revision}, reverse=True):
            if earlier := self._transaction.revision(incident.id, revision):
                gone = (each for each in new_faults(earlier, incident) if each.link)
                ended = (replace(each, resolved_at=incident.updated_at) for each in gone)
                incident = replace(incident, faults=(*incident.faults, *ended))
        return incident

    def _take(self, group: str) -> dict[str, list[_Waiting]]:
        """The group's deliveries, and any others that wait for its keys.

        After an outage, earlier summaries too.
        """
        columns = _delivery.id, _delivery.key, _delivery.reason, _delivery.revision, _delivery.bundle
        query = select(*columns, is_unleased(self._transaction.now).label("idle")).where(
            self._own, _delivery.state == "pending", _delivery.reason.not_in(SCHEDULED)
        )
        by_key: dict[str, list[_Waiting]] = defaultdict(list)
        for row in self._transaction.connection.execute(query.order_by(_delivery.id)):
            by_key[row.key].append(_Waiting(*row))
        wanted = (BACKLOG, RELEASED) if group == BACKLOG else (group,)
        return {
            key: own
            for key, own in by_key.items()
            if any(row.group in wanted for row in own) and all(row.idle for row in own)
        }

    def _mark(self, rows: _Rows, **values: Any) -> None:
        statement = update(tables.deliveries).where(_delivery.id == bindparam("marked")).values(values)
        self._transaction.connection.execute(statement, [{"marked": row.id} for row in rows])

    def _log_entries(self, keys: list[str]) -> dict[str, NotificationLogEntry]:
        found = self._transaction.log_entries_on(keys).values()
        return {each.key: each for each in found if each.channel == self._channel.name}

    def _is_unsent_summary(self, logged: NotificationLogEntry | None, rows: _Rows) -> bool:
        """An unsent summary gives its incidents to the next.

        If it may have arrived, its end is still sent.
        """
        if logged and logged.may_be_open_there and rows[-1].reason in ("resolved", "acknowledged"):
            self._mark(rows[-1:], state="pending", bundle=RELEASED, happened_at=self._transaction.now)
        return logged is not None and rows[0].reason == "alert"

    def _withdraw(self, summary: NotificationLogEntry) -> None:
        transaction, summary.ended_at = self._transaction, self._transaction.now
        transaction.save(summary)
        if summary.may_be_open_there:
            ended = summary_event("resolved", "backlog", summary.key, [], self._settings, transaction.now)
            transaction.send_summary(self._channel, ended, "resolved")

    def _settle(
        self, logged: NotificationLogEntry, incident: PricedIncident, reasons: set[Reason], silenced: bool
    ) -> bool:
        """Send what a summary can't stand for. Returns whether the summary should list it."""
        transaction, channel, there = self._transaction, self._channel, logged.may_be_open_there
        if incident.resolved_at:
            was_open, logged.ended_at = not logged.ended_at, logged.ended_at or transaction.now
            logged.state = logged.state if there else "summarized"
            transaction.save(logged)
            if there and channel.keeps_state:
                if was_open or reasons:
                    self._send_current(incident, "resolved" if was_open or "resolved" in reasons else "edit")
                return False
            return channel.backlog == "summary"
        if channel.backlog == "latest":
            self._send_current(incident, "update" if there else "alert")
            return False
        pages = not (silenced or incident.handling) and (not reasons or bool(reasons & _PAGES))
        if logged.state == "told" and channel.resolves_blindly and "update" in reasons:
            # Under its own key it adds to the alert that is there, where a summary would page again.
            self._send_current(incident, "update")
            pages = False
        if there and incident.handling and reasons:
            self._send_current(
                incident, "acknowledged" if "acknowledged" in reasons or channel.resolves_blindly else "edit"
            )
        elif there:
            self._send_current(incident, "edit")
        elif not pages:
            # With its log entry ended, the review alerts anew if the incident outlasts the silence.
            logged.state, logged.ended_at = "summarized", transaction.now if silenced else None
            transaction.save(logged)
        return pages

    def _send_current(self, incident: PricedIncident, reason: Reason) -> None:
        if reason in self._channel.wanted_reasons:
            self._transaction.send_current(self._channel, incident, reason, bundle=RELEASED)

    def _announce(
        self,
        listed: list[PricedIncident],
        logged: dict[str, NotificationLogEntry],
        occasion: Occasion,
        spare: list[NotificationLogEntry],
    ) -> None:
        """Queues the summary.

        It reuses a `spare` summary's key, in case a send that seemed to fail opened that.
        """
        transaction, channel, is_reminder = self._transaction, self._channel, occasion == "reminder"
        still_open = [logged[each.id] for each in listed if not each.resolved_at]
        if len(listed) == len(still_open) == 1:
            (only,) = still_open
            again: Reason = "reminder" if is_reminder else "update"
            self._send_current(listed[0], again if only.state == "told" else "alert")
            only.state = only.state if only.may_be_open_there else "waiting"
            transaction.save(only)
            return
        # A pager has no use for news of what is over.
        if not listed or (not still_open and channel.resolves_blindly):
            return
        for each in still_open:
            each.state = each.state if each.may_be_open_there else "summarized"
        ids = [each.id for each in listed]
        summary = NotificationLogEntry(
            digest(channel.name, transaction.now, ids), channel.name, "waiting", 0, 0, transaction.now
        )
        if not still_open or is_reminder:
            # Incidents that were announced one by one end one by one too.
            summary.ended_at = transaction.now
        elif spare:
            summary = spare.pop()
        summary.members = " ".join(ids)
        transaction.save(*still_open, summary)
        stage: Stage = "reminder" if is_reminder else "opened"
        event = summary_event(stage, occasion, summary.key, listed, self._settings, transaction.now)
        transaction.send_summary(channel, event, "reminder" if is_reminder else "alert")
