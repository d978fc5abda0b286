"""Raises incidents about Warpvane itself. A log that has stopped can't say so, so this goes by the clock."""

from collections.abc import Collection, Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Row, select, update

from schemas.clock import to_datetime
from schemas.events import SourceStatus
from schemas.incidents import ALL_CLUSTERS, WATCHDOG_KINDS, PricedIncident, Severity
from schemas.store import Blindness
from schemas.text import counted, digest, duration, listed
from sinks.alerts.cluster_watcher import WatcherCheck
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.database import tables
from sinks.database.connection import Database
from sinks.incidents.wall_clock import new_incident, read_open, reopened_or_new, resolved, revised, write
from sinks.settings import TOPIC, NotifySettings

# After an outage of everything, workers and collectors get this long to come back.
_LONGEST_PENDING_S = 60
_REFRESH = timedelta(minutes=5)
# Whoever knows the cause raises and resolves these kinds.
_BLIND, _SOURCE = "evaluation_failing", "source_failing"
_REFUSED = "refused a message for good"
# Two right clocks, and a record's way between them, differ by less.
_CLOCK_ERROR = timedelta(minutes=1)
# A worker that is alive reports many times within this.
_ALIVE_WITHIN = timedelta(minutes=1)


class _Trouble(NamedTuple):
    cluster: str
    kind: str
    subject: str
    severity: Severity
    since: datetime
    summary: str
    action: str
    # For each cluster that it concerns, the seconds since its data.
    facts: dict[str, float] = {}  # noqa: RUF012


class _Cluster(NamedTuple):
    """A live cluster's row, with times that a wrong clock can't have put in the future."""

    name: str
    last_record_at: datetime
    polled_at: datetime | None
    lag_records: int | None


class Watchdog:
    def __init__(self, settings: NotifySettings, channel_names: Collection[str]) -> None:
        self._settings = settings
        self._channel_names = channel_names
        self._first_seen: dict[tuple[str, str], datetime] = {}
        # By cluster, its stored offset and since when we have seen it stand there.
        self._offsets: dict[str, tuple[int, datetime]] = {}
        # And when we last saw it move with no records waiting.
        self._caught_up_at: dict[str, datetime] = {}
        self._watchers = WatcherCheck()

    def forget(self) -> None:
        """While the database was away no worker could write, which is no fault of theirs."""
        self._first_seen.clear()
        self._watchers.forget()

    def run(self, transaction: AlertTransaction) -> set[str]:
        """Returns the channels that are failing."""
        row, now = tables.incidents.c, transaction.now
        ours = read_open(transaction, row.kind.in_(WATCHDOG_KINDS), row.kind.not_in((_BLIND, _SOURCE)))
        known = {(each.kind, each.subject): each for each in ours}
        live = transaction.connection.execute(select(tables.clusters).where(tables.clusters.c.live))
        clusters = [self._cluster(each, now) for each in live]
        troubles = [*self._workers(clusters, now), *self._quiet(clusters, now)]
        # Without Kafka neither works, and one alert will do.
        watched = set(self._channel_names) - {TOPIC for each in troubles if each.kind == "worker_behind"}
        troubles += self._channels(transaction, watched)
        seen = {(each.kind, each.subject): each for each in troubles}
        self._first_seen = {key: min(self._first_seen.get(key, now), now) for key in seen}

        revisions = []
        refreshed = []
        for key, trouble in seen.items():
            if (before := known.get(key)) is None:
                has_lasted = (now - self._first_seen[key]).total_seconds() >= self._pending_s(trouble.kind)
                if has_lasted and not self._was_just_resolved(transaction, trouble):
                    revisions.append(reopened_or_new(transaction, _incident(trouble, now)))
            elif now - before.updated_at >= _REFRESH:
                refreshed.append(
                    replace(before, updated_at=now, summary=trouble.summary, facts=trouble.facts)
                )
        for key, before in known.items():
            if key not in seen and self._has_recovered(before, clusters, watched, now):
                is_removed = before.kind == "channel_failing" and before.subject not in self._channel_names
                revisions.append(resolved(before, now, "unwatched" if is_removed else "recovered"))
        write(transaction, revisions, refreshed)
        self._watchers.run(transaction, {each.name: each.last_record_at for each in clusters})
        return {subject for kind, subject in seen if kind == "channel_failing"}

    def _cluster(self, row: Row[Any], now: datetime) -> _Cluster:
        offset, moved_at = self._offsets.get(row.name, (None, now))
        moved_at = min(moved_at, now) if offset == row.next_offset else now
        self._offsets[row.name] = row.next_offset, moved_at
        stamped_at = to_datetime(row.last_time_ms or 0)
        polled_at = row.polled_at if row.polled_at and row.polled_at < now + _CLOCK_ERROR else None
        # A worker that has read all there is has just had that record, whatever its timestamp says.
        caught_up = row.lag_records == 0 and offset is not None and offset != row.next_offset
        if caught_up:
            self._caught_up_at[row.name] = now
        received_at = max(stamped_at, self._caught_up_at.get(row.name, stamped_at))
        return _Cluster(row.name, min(received_at, moved_at), polled_at, row.lag_records)

    def _pending_s(self, kind: str) -> float:
        after_s = {
            "cluster_quiet": self._settings.quiet_after_s,
            "worker_behind": self._settings.behind_after_s,
        }
        return min(after_s.get(kind, 0) / 2, _LONGEST_PENDING_S)

    def _was_just_resolved(self, transaction: AlertTransaction, trouble: _Trouble) -> bool:
        """Whoever has restarted a worker may resolve its alert before it has caught up."""
        if trouble.kind != "worker_behind":
            return False
        row, since = tables.incidents.c, transaction.now - timedelta(seconds=self._settings.behind_after_s)
        lately = row.kind == trouble.kind, row.resolution == "manual", row.resolved_at > since
        return transaction.connection.scalar(select(row.id).where(*lately).limit(1)) is not None

    def _has_recovered(
        self, incident: PricedIncident, clusters: Collection[_Cluster], watched: set[str], now: datetime
    ) -> bool:
        """A trouble that can't be evaluated just now stays open."""
        if incident.kind == "channel_failing":
            return incident.subject in watched or incident.subject not in self._channel_names
        after_s = self._settings.quiet_after_s
        return incident.kind != "cluster_quiet" or not any(
            each.name == incident.cluster and _age_s(each, now) > after_s > 0 for each in clusters
        )

    def _is_unread(self, cluster: _Cluster, now: datetime) -> bool:
        after_s = self._settings.behind_after_s or self._settings.quiet_after_s
        polled_s = (now - cluster.polled_at).total_seconds() if cluster.polled_at else _age_s(cluster, now)
        return min(polled_s, _age_s(cluster, now)) > after_s

    def _workers(self, clusters: Collection[_Cluster], now: datetime) -> Iterator[_Trouble]:
        """One incident for all clusters, since they share their workers."""
        after_s = self._settings.behind_after_s
        unread = [each for each in clusters if self._is_unread(each, now)]
        slow = [each for each in clusters if each.lag_records and _age_s(each, now) > after_s]
        if not after_s or not (ages_s := {each.name: _age_s(each, now) for each in unread + slow}):
            return
        names, age_s = listed(sorted(ages_s)), max(ages_s.values())
        if unread:
            summary = f"No worker is reading {names}, so nothing there has been judged for {duration(age_s)}."
            action = "Check that `warpvane process` is running, and that its log shows it reaching Kafka."
        else:
            waiting = counted(sum(each.lag_records or 0 for each in slow), "record")
            summary = f"The worker is {duration(age_s)} behind on {names}, with {waiting} waiting."
            action = "Look at its CPU and log, and at the database. If it has several clusters, add a worker."
        cluster = next(iter(ages_s)) if len(ages_s) == 1 else ALL_CLUSTERS
        since = now - timedelta(seconds=age_s)
        yield _Trouble(cluster, "worker_behind", "workers", Severity.CRITICAL, since, summary, action, ages_s)

    def _quiet(self, clusters: Collection[_Cluster], now: datetime) -> Iterator[_Trouble]:
        for each in clusters:
            age_s, since = _age_s(each, now), each.last_record_at
            after = timedelta(seconds=self._settings.quiet_after_s)
            # Only a worker that has polled since, and found nothing, can confirm the silence.
            if after and each.lag_records == 0 and each.polled_at and each.polled_at - since > after:
                summary = (
                    f"Nothing has come from {each.name} for {duration(age_s)}, so its GPUs are unwatched."
                )
                action = (
                    "Look at a collector's log for its reason: the network, its Kafka login or an ACL. "
                    f"`warpvane status --cluster {each.name}` shows what was last known. "
                    "If the cluster is gone for good, resolve this incident."
                )
                facts = {each.name: age_s}
                yield _Trouble(
                    each.name, "cluster_quiet", each.name, Severity.CRITICAL, since, summary, action, facts
                )

    def _channels(self, transaction: AlertTransaction, names: set[str]) -> Iterator[_Trouble]:
        row, long_ago = tables.channels.c, transaction.now - timedelta(seconds=self._settings.stale_after_s)
        failing = select(tables.channels).where(
            row.name.in_(names), row.refused | (row.failing_since < long_ago)
        )
        for each in transaction.connection.execute(failing).all():
            age = duration((transaction.now - each.failing_since).total_seconds())
            what = _REFUSED if each.refused else f"has failed for {age}"
            summary = f"Channel {each.name} {what} ({each.last_error}), so alerts aren't reaching it."
            action = "Check its URL or token with `warpvane notify --test`, and then resolve this incident."
            yield _Trouble(
                ALL_CLUSTERS,
                "channel_failing",
                each.name,
                Severity.WARNING,
                each.failing_since,
                summary,
                action,
            )


def stop_watching(transaction: AlertTransaction, incident: PricedIncident) -> None:
    """Call with an incident that a person has just closed.

    Lasts until the cluster's next record or the channel's next failure.
    """
    if incident.kind == "channel_failing":
        transaction.update_channel(incident.subject, failing_since=None, refused=False)
        return
    cluster, retired = tables.clusters.c, set(incident.facts)
    if incident.kind == "worker_behind" and incident.resolution == "manual":
        # With no worker there would never be a next record, and so never another alert. A worker that lives
        # takes over every topic, so a cluster that it leaves unread has had its topic deleted.
        polled = select(cluster.name).where(cluster.polled_at > transaction.now - _ALIVE_WITHIN)
        being_read = set(transaction.connection.scalars(polled))
        retired = retired - being_read if being_read else set()
    transaction.connection.execute(update(tables.clusters).where(cluster.name.in_(retired)).values(live=None))


def resume_watching(transaction: AlertTransaction, incident: PricedIncident) -> None:
    """Undoes `stop_watching`, unless the channel has had a message or the cluster a record since."""
    channel, cluster = tables.channels.c, tables.clusters.c
    if incident.kind == "channel_failing":
        none_sent_since = channel.sent_at.is_(None) | (channel.sent_at < incident.resolved_at)
        failing = update(tables.channels).where(channel.name == incident.subject, none_sent_since)
        transaction.connection.execute(
            failing.values(failing_since=incident.began_at, refused=_REFUSED in incident.summary)
        )
    else:
        retired = cluster.name.in_(incident.facts), cluster.live.is_(None)
        transaction.connection.execute(update(tables.clusters).where(*retired).values(live=True))


def write_source_status(database: Database, status: SourceStatus, cluster: str | None) -> None:
    blindness = Blindness(
        Severity.CRITICAL,
        f"The GPUs{f' of {cluster}' if cluster else ''} are unwatched: {status.problem}.",
        "Check that Prometheus runs and scrapes the GPU exporters; `warpvane doctor` tests the connection. "
        "What it has stored meanwhile is evaluated once it answers. "
        "If the GPUs are gone on purpose, resolve this incident.",
    )
    write_blindness(
        database, cluster or ALL_CLUSTERS, blindness if status.problem else None, _SOURCE, status.source
    )


def write_blindness(
    database: Database, cluster: str, blindness: Blindness | None, kind: str = _BLIND, source: str = ""
) -> None:
    row, subject = tables.incidents.c, source or cluster
    own = row.cluster == cluster, row.kind == kind, row.subject == subject
    # Nearly always there is nothing to resolve, and a worker shouldn't wait for the routing lock to learn so.
    with alert_transaction(database, write=False) as transaction:
        if not (blindness or read_open(transaction, *own)):
            return
    with alert_transaction(database) as transaction:
        before = next(iter(read_open(transaction, *own)), None)
        if before and blindness is None:
            write(transaction, [resolved(before, transaction.now)])
        elif before and blindness:
            severity = max(before.severity, blindness.severity, key=lambda each: each.rank)
            found = blindness._replace(severity=severity)._asdict()
            if replace(before, **found) != before:
                write(transaction, [revised(before, transaction.now, **found)])
        elif blindness:
            new = blindness_incident(cluster, blindness, transaction.now, kind, subject)
            write(transaction, [reopened_or_new(transaction, new)])


def blindness_incident(
    cluster: str, blindness: Blindness, now: datetime, kind: str = _BLIND, subject: str = ""
) -> PricedIncident:
    severity, summary, action, nodes = blindness
    trouble = _Trouble(cluster, kind, subject or cluster, severity, now, summary, action)
    return replace(_incident(trouble, now), nodes=nodes)


def _age_s(cluster: _Cluster, now: datetime) -> float:
    return round((now - cluster.last_record_at).total_seconds(), 1)


def _incident(trouble: _Trouble, now: datetime) -> PricedIncident:
    found = trouble._asdict()
    return new_incident(
        now, id=digest(trouble.kind, trouble.subject, now), started_at=found.pop("since"), **found
    )
