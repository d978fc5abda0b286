"""Holds back deliveries that are too many or too late, and sends one message in their place."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, bindparam, func, or_, select, update

from schemas.clock import to_ms
from schemas.incidents import PricedIncident
from schemas.summaries import Occasion
from schemas.text import digest
from sinks import tables
from sinks.alerts.desk import BACKLOG, RELEASED, STORM, Conversation, Desk
from sinks.alerts.silences import silences_after
from sinks.alerts.summaries import summary_event
from sinks.channels.base import Channel, Reason
from sinks.settings import NotifySettings

# A backlog that keeps growing is reported after this long all the same.
_LONGEST_BACKLOG_WAIT = timedelta(minutes=5)
_PAGES = ("alert", "reminder")

_delivery = tables.deliveries.c


class _Waiting(NamedTuple):
    id: int
    key: str
    reason: Reason
    revision: int | None
    bundle: str | None
    idle: bool


_Rows = Sequence[_Waiting]


def is_stale(settings: NotifySettings, now: datetime) -> ColumnElement[bool]:
    return (_delivery.happened_at < now - timedelta(seconds=settings.stale_after_s)) & (
        _delivery.reason != "digest"
    )


def is_idle(now: datetime) -> ColumnElement[bool]:
    return or_(_delivery.leased_until.is_(None), _delivery.leased_until <= now)


def is_loose() -> ColumnElement[bool]:
    return or_(_delivery.bundle.is_(None), _delivery.bundle == RELEASED)


class Bundler:
    def __init__(self, desk: Desk, channel: Channel, settings: NotifySettings) -> None:
        self._desk = desk
        self._channel = channel
        self._settings = settings
        self._own = _delivery.channel == channel.name
        self._waiting = self._own, _delivery.state == "pending", is_idle(desk.now)
        self._wait = timedelta(seconds=settings.summary_wait_s)

    def hold(self) -> None:
        desk, settings = self._desk, self._settings
        late = *self._waiting, is_loose(), is_stale(settings, desk.now)
        desk.update_deliveries(*late, bundle=BACKLOG, not_before=desk.now + self._wait)
        if self._channel.backlog == "summary" and settings.storm_alerts:
            self._hold_storm()

    def _hold_storm(self) -> None:
        """Each severity counts alone, so that a flood of warnings holds up no critical alert."""
        desk, within = self._desk, timedelta(seconds=self._settings.storm_within_s)
        pages = _delivery.reason.in_(_PAGES), _delivery.revision.is_not(None)
        recent = self._own, _delivery.created_at > desk.now - within
        single = or_(_delivery.bundle.is_(None), _delivery.bundle == STORM)
        too_many = (
            select(_delivery.severity)
            .where(*recent, *pages, single)
            .group_by(_delivery.severity)
            .having(func.count() > self._settings.storm_alerts)
        )
        if not (severities := desk.connection.scalars(too_many).all()):
            return
        folded = select(func.max(_delivery.not_before)).where(
            self._own,
            _delivery.created_at > desk.now - 2 * within - self._wait,
            _delivery.bundle == STORM,
            _delivery.state == "folded",
        )
        for severity in severities:
            last = desk.connection.scalar(folded.where(_delivery.severity == severity))
            due = max(desk.now + self._wait, last + within if last else desk.now)
            new = _delivery.bundle.is_(None), _delivery.attempts == 0, _delivery.severity == severity
            desk.update_deliveries(*self._waiting, *pages, *new, bundle=STORM, not_before=due)

    def release(self, at_once: bool) -> None:
        desk = self._desk
        held = (
            select(_delivery.bundle, func.min(_delivery.not_before), func.max(_delivery.not_before))
            .where(*self._waiting, ~is_loose())
            .group_by(_delivery.bundle)
        )
        for bundle, first, last in desk.connection.execute(held).all():
            due = first <= desk.now
            if bundle == BACKLOG and desk.now < first + _LONGEST_BACKLOG_WAIT:
                due = last <= desk.now and not self._a_worker_is_catching_up()
            if due or at_once:
                self._fold(bundle)

    def _a_worker_is_catching_up(self) -> bool:
        cluster, now = tables.clusters.c, self._desk.now
        behind = select(cluster.name).where(
            cluster.live,
            cluster.lag_records > 0,
            cluster.last_time_ms < to_ms(now) - self._settings.stale_after_s * 1000,
            cluster.polled_at > now - timedelta(minutes=1),
        )
        return self._desk.connection.scalar(behind.limit(1)) is not None

    def _fold(self, bundle: str) -> None:
        desk, by_key = self._desk, self._take(bundle)
        if not by_key:
            return
        rows = [row for own in by_key.values() for row in own]
        if bundle != BACKLOG and len(by_key) == 1:
            self._mark(rows, bundle=RELEASED, not_before=desk.now, happened_at=desk.now)
            return
        self._mark(rows, state="folded", not_before=desk.now)
        known = self._conversations(list(by_key))
        ids = {key for key, own in by_key.items() if own[0].revision is not None}
        for key in by_key.keys() - ids:
            ids.update(self._reopen_summary(known.get(key), by_key[key]))
        known |= self._conversations(list(ids - known.keys()))
        silences = silences_after(desk.connection, desk.now)
        listed = []
        for id, incident in sorted(desk.incidents(ids & known.keys()).items()):
            reasons = {row.reason for row in by_key.get(id, ())}
            silenced = any(each.covers(incident, desk.now, desk.now) for each in silences)
            if self._settle(known[id], incident, reasons, silenced):
                listed.append(incident)
        reminders = all(row.reason == "reminder" for row in rows)
        occasions: dict[str, Occasion] = {STORM: "storm", BACKLOG: "backlog"}
        self._announce(listed, known, "reminder" if reminders else occasions.get(bundle, "group"))

    def _take(self, bundle: str) -> dict[str, list[_Waiting]]:
        """The bundle, with whatever else waits for its keys. In an outage, earlier summaries too."""
        columns = _delivery.id, _delivery.key, _delivery.reason, _delivery.revision, _delivery.bundle
        query = select(*columns, is_idle(self._desk.now).label("idle")).where(
            self._own, _delivery.state == "pending", _delivery.reason != "digest"
        )
        by_key: dict[str, list[_Waiting]] = defaultdict(list)
        for row in self._desk.connection.execute(query.order_by(_delivery.id)):
            by_key[row.key].append(_Waiting(*row))
        wanted = (BACKLOG, RELEASED) if bundle == BACKLOG else (bundle,)
        return {
            key: own
            for key, own in by_key.items()
            if any(row.bundle in wanted for row in own) and all(row.idle for row in own)
        }

    def _mark(self, rows: _Rows, **values: Any) -> None:
        statement = update(tables.deliveries).where(_delivery.id == bindparam("marked")).values(values)
        self._desk.connection.execute(statement, [{"marked": row.id} for row in rows])

    def _conversations(self, keys: list[str]) -> dict[str, Conversation]:
        found = self._desk.conversations_on(keys).values()
        return {each.key: each for each in found if each.channel == self._channel.name}

    def _reopen_summary(self, known: Conversation | None, rows: _Rows) -> list[str]:
        """A summary that never went out gives its incidents to the next one."""
        desk, unsent = self._desk, rows[0].reason == "alert"
        if known is None or not known.members:
            return []
        if known.state == "told" and rows[-1].reason == "resolved":
            self._mark(rows[-1:], state="pending", bundle=RELEASED, happened_at=desk.now)
        elif unsent and not known.ended_at:
            known.ended_at = desk.now
            desk.save(known)
            if known.state == "told":
                ended = summary_event("resolved", "backlog", known.key, [], self._settings, desk.now)
                desk.send_summary(self._channel, ended, "resolved")
        return known.members.split() if unsent else []

    def _settle(
        self, known: Conversation, incident: PricedIncident, reasons: set[Reason], silenced: bool
    ) -> bool:
        """Send what a summary can't stand for. Returns whether the summary should list it."""
        desk, channel = self._desk, self._channel
        told = known.state == "told"
        if incident.resolved_at:
            was_open, known.ended_at = not known.ended_at, known.ended_at or desk.now
            known.state = "told" if told else "summarized"
            desk.save(known)
            if told and channel.keeps_state:
                if was_open or reasons:
                    self._restate(incident, "resolved" if was_open or "resolved" in reasons else "edit")
                return False
            return channel.backlog == "summary"
        if channel.backlog == "latest":
            self._restate(incident, "update" if told else "alert")
            return False
        # An end that was folded away has been overtaken by a reopening.
        pages = not silenced and (not reasons or bool(reasons & {*_PAGES, "update"}))
        if told and "acknowledged" in reasons:
            self._restate(incident, "acknowledged")
        elif told and "edit" in channel.hears:
            self._restate(incident, "edit")
        if not told and silenced:
            # The review begins it anew if it outlasts the silence.
            known.state, known.ended_at = "summarized", desk.now
            desk.save(known)
        return pages

    def _restate(self, incident: PricedIncident, reason: Reason) -> None:
        if reason in self._channel.hears:
            self._desk.restate(self._channel, incident, reason, bundle=RELEASED)

    def _announce(
        self, listed: list[PricedIncident], known: dict[str, Conversation], occasion: Occasion
    ) -> None:
        desk, channel = self._desk, self._channel
        still_open = [known[each.id] for each in listed if not each.resolved_at]
        if len(listed) == len(still_open) == 1:
            (only,) = still_open
            told: Reason = "reminder" if occasion == "reminder" else "update"
            self._restate(listed[0], told if only.state == "told" else "alert")
            only.state = "told" if only.state == "told" else "waiting"
            desk.save(only)
            return
        # A pager has no use for news of what is over.
        if not listed or (not still_open and channel.resolves_blindly):
            return
        for each in still_open:
            each.state = "told" if each.state == "told" else "summarized"
        key = digest(channel.name, desk.now, [each.id for each in listed])
        members = " ".join(each.id for each in listed)
        # Incidents that were announced one by one end one by one too.
        ended_at = None if still_open and occasion != "reminder" else desk.now
        desk.save(*still_open, Conversation(key, channel.name, "waiting", 0, 0, desk.now, ended_at, members))
        event = summary_event(
            "reminder" if occasion == "reminder" else "opened",
            occasion,
            key,
            listed,
            self._settings,
            desk.now,
        )
        desk.send_summary(channel, event, "reminder" if occasion == "reminder" else "alert")
