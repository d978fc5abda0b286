"""The probes of `process` and `notify`."""

import time
from collections.abc import Iterator

from schemas.store import StoreUnavailableError
from schemas.text import listed
from sinks.alerts.health import ChannelHealth, channel_health, oldest_unrouted_at
from sinks.alerts.notifier import Notifier
from sinks.clock import wall_clock
from sinks.database.connection import Database
from stream_jobs.worker import Worker
from warpvane.services.monitoring.probe import Metric, Values, coverage_metrics

# Longer than the slowest claim or snapshot of the largest cluster.
_STUCK_S = 600
_CLUSTER, _CHANNEL = ("cluster",), ("channel",)


def _stuck(turned_at_s: float) -> str | None:
    still_s = time.monotonic() - turned_at_s
    return f"one step has taken {still_s:.0f} s" if still_s > _STUCK_S else None


class WorkerProbe:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def stuck(self) -> str | None:
        return _stuck(self._worker.turned_at_s)

    def unready(self) -> str | None:
        failing = self._worker.failing_topics()
        return self._worker.problem or (f"it keeps failing on {listed(failing)}" if failing else None)

    def metrics(self) -> Iterator[Metric]:
        worker, now_ms = self._worker, time.time_ns() // 10**6
        columns: list[Values] = [{} for _ in range(5)]
        lag, late_s, age_s, expected, reporting = columns
        for runner, lag_records in worker.progress():
            key, read_ms = (runner.cluster,), runner.pipeline.clock.now_ms or now_ms
            lag[key], age_s[key] = lag_records, max(now_ms - read_ms, 0) / 1000
            late_s[key] = age_s[key] if lag_records else 0
            # With nothing left to read, the log's clock has stopped, so the wall clock says which GPUs are
            # silent.
            expected[key], reporting[key] = runner.pipeline.coverage(0 if lag_records else now_ms)
        yield Metric("worker_lag_records", "Records in the topic that are yet to be read.", _CLUSTER, lag)
        yield Metric("worker_lag_seconds", "The last record's age, while more wait.", _CLUSTER, late_s)
        yield from coverage_metrics(age_s, expected, reporting)
        read: Values = {(cluster,): float(count) for cluster, count in dict(worker.records.read).items()}
        yield Metric("worker_records_total", "Records read, replays included.", _CLUSTER, read)
        dropped: Values = {key: float(n) for key, n in dict(worker.records.dropped).items()}
        yield Metric(
            "worker_dropped_total", "Records dropped, or not judged.", ("cluster", "reason"), dropped
        )
        yield Metric("worker_reloads_total", "Commits that failed or were fenced.", (), {(): worker.reloads})


class NotifyProbe:
    def __init__(self, notifier: Notifier, database: Database) -> None:
        self._notifier = notifier
        self._database = database

    def stuck(self) -> str | None:
        return _stuck(self._notifier.turned_at_s)

    def unready(self) -> str | None:
        return self._notifier.problem

    def metrics(self) -> Iterator[Metric]:
        senders = self._notifier.senders
        yield Metric(
            "notify_sent_total", "Messages sent.", _CHANNEL, {(each.name,): each.sent for each in senders}
        )
        refused: Values = {(each.name,): each.refused for each in senders}
        yield Metric("notify_refused_total", "Messages refused for good.", _CHANNEL, refused)
        if self.unready():
            return
        try:
            channels, unrouted_at = channel_health(self._database), oldest_unrouted_at(self._database)
        except StoreUnavailableError:
            return
        now, names = wall_clock(), {each.name for each in senders}
        own: dict[tuple[str, ...], ChannelHealth] = {
            (each.name,): each for each in channels if each.name in names
        }
        unrouted_s = max((now - (unrouted_at or now)).total_seconds(), 0)
        yield Metric(
            "outbox_age_seconds", "The age of the oldest event not yet routed.", (), {(): unrouted_s}
        )
        yield Metric(
            "notify_waiting",
            "Messages that wait.",
            _CHANNEL,
            {key: each.waiting for key, each in own.items()},
        )
        ages_s = {key: (now - (each.oldest_waiting_at or now)).total_seconds() for key, each in own.items()}
        yield Metric("notify_waiting_age_seconds", "The age of the oldest of those.", _CHANNEL, ages_s)
        failing = {key: float(each.failing_since is not None) for key, each in own.items()}
        yield Metric("notify_failing", "1 if the last try failed.", _CHANNEL, failing)
