"""Compares the open alerts with the notification log, and sends the difference and the reminders.

So an alert goes out when its silence ends, when shadow mode does, or when a route first leads somewhere.
"""

from datetime import datetime
from typing import NamedTuple

from sqlalchemy import select

from schemas.incidents import Incident, PricedIncident
from sinks.alerts.channels.base import Channel, Reason
from sinks.alerts.dispatch import Dispatcher
from sinks.alerts.refusals import Refusals
from sinks.alerts.routes import Routes
from sinks.alerts.silences import Silences
from sinks.alerts.summaries import summary_event
from sinks.alerts.transaction import AlertTransaction, NotificationLogEntry, as_announced
from sinks.database import tables


class _Routed(NamedTuple):
    incident: PricedIncident
    targets: dict[Channel, Incident]


def _wants_reminder(incident: PricedIncident) -> bool:
    return incident.is_alert and not (incident.handling or incident.cleared_at or incident.resolved_at)


class Review:
    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._channels = {channel.name: channel for channel in routes.channels}
        # Used only for decisions. What is sent is read afresh, since figures move without a new revision.
        self._read: dict[str, _Routed] = {}
        self._open: dict[str, PricedIncident] = {}
        # Whether each incident is silenced, by id and revision, while the same silences are in force.
        self._is_silenced: dict[tuple[str, int], bool] = {}
        self._in_force: list[int] = []
        self._refusals = Refusals()

    def run(self, transaction: AlertTransaction) -> None:
        if not self._channels:
            return
        self._read_open_alerts(transaction)
        row, outbox, delivery = tables.notification_log.c, tables.outbox.c, tables.deliveries.c
        open_entries = transaction.log_entries(row.channel.in_(self._channels), row.ended_at.is_(None))
        # Read last, so that it has every incident whose newest revision is still on its way.
        unrouted = set(
            transaction.connection.scalars(select(outbox.incident_id).where(outbox.announced.is_(None)))
        )
        silenced = self._silenced(transaction)
        unsilenced = {
            id: each
            for id, each in self._open.items()
            if id not in unrouted and not silenced[id, each.revision]
        }
        self._catch_up(transaction, open_entries, unsilenced, unrouted)
        pending = select(delivery.key, delivery.channel).where(
            delivery.state == "pending", delivery.channel.in_(self._channels)
        )
        busy = {(key, channel) for key, channel in transaction.connection.execute(pending)}
        summarized = {(each.key, each.channel) for each in open_entries if each.state == "summarized"}
        refused = self._refusals.due_again(transaction)
        for entry in open_entries:
            channel, is_owed = self._channels[entry.channel], (entry.key, entry.channel) in refused
            members = entry.members.split() if entry.members else [entry.key]
            if entry.members and not any(id in self._open for id in members):
                self._end_summary(transaction, channel, entry, members)
            elif entry.members and channel.resolves_blindly and entry.state != "refused":
                self._acknowledge_summary(
                    transaction, channel, entry, [self._open[id] for id in members if id in self._open]
                )
            elif (
                is_owed
                or entry.state == "refused"
                or ("reminder" in channel.wanted_reasons and entry.state != "summarized")
            ):
                # A member that has since had a notification of its own has its own reminders too.
                own = (id for id in members if id == entry.key or (id, entry.channel) in summarized)
                unanswered = [id for id in own if id in unsilenced and _wants_reminder(unsilenced[id])]
                if (entry.key, entry.channel) not in busy and (
                    is_owed or self._is_due(channel, entry, unanswered, transaction.now)
                ):
                    self._remind(transaction, channel, entry, unanswered, "update" if is_owed else "reminder")

    def _silenced(self, transaction: AlertTransaction) -> dict[tuple[str, int], bool]:
        silences = Silences.unended(transaction.connection, transaction.now)
        in_force = [each.id for each in silences.all if each.starts_at <= transaction.now]
        cached = self._is_silenced if in_force == self._in_force else {}
        self._in_force, self._is_silenced = in_force, {}
        for incident in self._open.values():
            key = incident.id, incident.revision
            self._is_silenced[key] = (
                cached[key] if key in cached else silences.cover(incident, transaction.now, transaction.now)
            )
        return self._is_silenced

    def _read_open_alerts(self, transaction: AlertTransaction) -> None:
        row = tables.incidents.c
        query = select(row.id, row.revision).where(
            row.resolved_at.is_(None), row.caused_by.is_(None), row.severity != "info"
        )
        revisions = {each.id: each.revision for each in transaction.connection.execute(query)}
        self._read = {
            id: each for id, each in self._read.items() if revisions.get(id) == each.incident.revision
        }
        for id, incident in transaction.incidents(revisions.keys() - self._read.keys()).items():
            self._read[id] = _Routed(incident, self._routes.targets(incident))
        # A quiet return keeps its severity, so the query can't tell it from an alert.
        self._open = {id: each.incident for id, each in self._read.items() if each.incident.is_alert}

    def _catch_up(
        self,
        transaction: AlertTransaction,
        open_entries: list[NotificationLogEntry],
        unsilenced: dict[str, PricedIncident],
        unrouted: set[str],
    ) -> None:
        logged = {(each.key, each.channel) for each in open_entries}
        due = {
            id
            for id, incident in unsilenced.items()
            if not incident.handling
            and any((id, channel.name) not in logged for channel in self._read[id].targets)
        }
        for each in open_entries:
            ended_unseen = not each.members and each.key not in self._open and each.key not in unrouted
            if ended_unseen or (
                each.key in unsilenced and unsilenced[each.key].revision > each.seen_revision
            ):
                due.add(each.key)
        if not due:
            return
        dispatcher, incidents = (
            Dispatcher(transaction, self._routes, due, transaction.now),
            transaction.incidents(due),
        )
        for id, incident in sorted(incidents.items(), key=lambda pair: pair[1].opened_at):
            # One that has moved on since we looked is left to its outbox row.
            if incident.revision == self._open[id].revision if id in self._open else incident.resolved_at:
                dispatcher.consider(incident, None)
        dispatcher.flush()
        open_entries[:] = [each for each in open_entries if each.key not in due]

    def _is_due(
        self, channel: Channel, entry: NotificationLogEntry, unanswered: list[str], now: datetime
    ) -> bool:
        routed_as = (self._read[id].targets.get(channel, self._open[id]) for id in unanswered)
        periods = filter(None, map(self._routes.remind_every, routed_as))
        return any(now - entry.told_at >= period for period in periods)

    def _remind(
        self,
        transaction: AlertTransaction,
        channel: Channel,
        entry: NotificationLogEntry,
        ids: list[str],
        reason: Reason,
    ) -> None:
        incidents = {id: each for id, each in transaction.incidents(ids).items() if _wants_reminder(each)}
        if not incidents:
            return
        entry.told_at = transaction.now
        # A channel that refused the alert may have been put right since.
        anew = entry.state == "refused"
        if entry.members:
            listed, settings = list(incidents.values()), self._routes.settings
            event = summary_event(
                "opened" if anew else "reminder", "reminder", entry.key, listed, settings, transaction.now
            )
            transaction.send_summary(channel, event, "alert" if anew else "reminder")
        else:
            transaction.send_current(channel, incidents[entry.key], "alert" if anew else reason)
        entry.state = "waiting" if anew else entry.state
        transaction.save(entry)

    def _acknowledge_summary(
        self,
        transaction: AlertTransaction,
        channel: Channel,
        entry: NotificationLogEntry,
        still_open: list[PricedIncident],
    ) -> None:
        """A pager escalates until it is acknowledged.

        A summary has no revisions, so 1 marks that this was sent.
        """
        if not entry.told_revision and all(each.handling for each in still_open):
            entry.told_revision = 1
            transaction.save(entry)
            event = summary_event(
                "reminder", "group", entry.key, still_open, self._routes.settings, transaction.now
            )
            transaction.send_summary(channel, event, "acknowledged")

    def _end_summary(
        self, transaction: AlertTransaction, channel: Channel, entry: NotificationLogEntry, members: list[str]
    ) -> None:
        entry.ended_at = transaction.now
        transaction.save(entry)
        incidents = [as_announced(each) for each in transaction.incidents(members).values()]
        event = summary_event(
            "resolved", "group", entry.key, incidents, self._routes.settings, transaction.now
        )
        transaction.send_summary(channel, event, "resolved")
