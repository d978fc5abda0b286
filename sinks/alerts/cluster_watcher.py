"""Warns when a cluster's samples go on, but its Kubernetes or Slurm watcher has stopped reporting."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

import msgspec
from sqlalchemy import select

from schemas.clock import to_datetime
from schemas.cluster import RESTATE_CLUSTER_MS, STALE_CLUSTER_MS, WATCHER_NAME, Watcher
from schemas.incidents import PricedIncident, Severity
from schemas.text import digest, duration
from sinks.alerts.transaction import AlertTransaction
from sinks.database import tables
from sinks.incidents.rows import read_stored
from sinks.incidents.wall_clock import new_incident, read_open, reopened_or_new, resolved, write

_KIND = "source_failing"
_KEY = digest(Watcher(name=WATCHER_NAME, state="ok", stated_ms=0).key)
# Longer than the time between two full reports and the lag that is allowed below, together.
_PATIENCE = timedelta(milliseconds=3 * RESTATE_CLUSTER_MS)
_LONGEST_LAG = timedelta(milliseconds=STALE_CLUSTER_MS)
# The fact by which an incident knows its outage from a later one.
_LAST_REPORT = "last_report_ms"
_SCHEDULERS = {
    "slurm": ("jobs", "Slurm", "`collect-cluster --slurm`"),
    "kubernetes": ("pods", "Kubernetes", "`collect-cluster` or `watch --kubernetes`"),
}


@dataclass
class _Wait:
    """The watcher's clock may be wrong, so its time only tells one report from the next."""

    stated_ms: int
    since: datetime
    is_dismissed: bool = False


class WatcherCheck:
    def __init__(self) -> None:
        self._waits: dict[str, _Wait] = {}

    def forget(self) -> None:
        self._waits.clear()

    def run(self, transaction: AlertTransaction, last_record_at: Mapping[str, datetime]) -> None:
        """`last_record_at` has the live clusters. The others, such as `watch`'s, go by their log's time."""
        now, row = transaction.now, tables.incidents.c
        alerts = {
            each.cluster: each
            for each in read_open(transaction, row.kind == _KIND, row.subject == WATCHER_NAME)
        }
        clusters, objects = tables.clusters.c, tables.fleet_objects.c
        stored = select(clusters.name, clusters.last_time_ms, objects.detail).where(
            objects.cluster == clusters.name, objects.key == _KEY
        )
        revisions, waits = [], {}
        for cluster, last_time_ms, detail in transaction.connection.execute(stored).all():
            watcher = msgspec.convert(detail, Watcher)
            if (alert := alerts.get(cluster)) and alert.facts[_LAST_REPORT] == watcher.stated_ms:
                del alerts[cluster]
                continue
            # A cluster that is quiet or unread has its own alert, and a replay's times are old.
            if abs(now - last_record_at.get(cluster, to_datetime(last_time_ms or 0))) > _LONGEST_LAG:
                continue
            wait = self._waits.get(cluster)
            if not wait or wait.stated_ms != watcher.stated_ms or wait.since > now:
                wait = _Wait(watcher.stated_ms, now)
            waits[cluster] = wait
            if now - wait.since >= _PATIENCE and not wait.is_dismissed:
                wait.is_dismissed = _was_closed(transaction, cluster, watcher)
                if not wait.is_dismissed:
                    new = _incident(cluster, watcher, wait.since, now)
                    revisions.append(reopened_or_new(transaction, new))
        self._waits = waits
        write(transaction, [*(resolved(each, now) for each in alerts.values()), *revisions])


def _was_closed(transaction: AlertTransaction, cluster: str, watcher: Watcher) -> bool:
    """Whether a person has ended this outage's incident, as when the watcher is gone for good."""
    row = tables.incidents.c
    same = row.cluster == cluster, row.kind == _KIND, row.subject == WATCHER_NAME
    earlier = read_stored(transaction.connection, *same)
    return any(each.shown.facts[_LAST_REPORT] == watcher.stated_ms for each in earlier)


def _incident(cluster: str, watcher: Watcher, since: datetime, now: datetime) -> PricedIncident:
    work, api, command = _SCHEDULERS[watcher.scheduler]
    if "slurm" in watcher.unread:
        cause = "`collect-cluster` can't read Slurm's controller"
        check = "Run `scontrol ping`, and read the cause in `collect-cluster`'s log."
    else:
        cause = f"the watcher has stopped, can't read {api}, or can't send"
        check = f"Check that {command} is running, and read the cause in its log."
    return new_incident(
        now,
        id=digest(_KIND, WATCHER_NAME, cluster, now),
        cluster=cluster,
        kind=_KIND,
        subject=WATCHER_NAME,
        severity=Severity.WARNING,
        started_at=since,
        summary=(
            f"The {work} and nodes of {cluster} have not been read for over "
            f"{duration(_PATIENCE.total_seconds())}: {cause}. "
            "Its GPUs are still watched, but stalled queues, crash loops and drains go unseen."
        ),
        action=f"{check} If the watcher is gone for good, resolve this incident.",
        facts={_LAST_REPORT: watcher.stated_ms},
    )
