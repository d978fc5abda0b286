"""A cluster that a worker owns: feeds Kafka's records to its runner, and decides when to commit."""

import logging
import time
from collections import Counter

from aiokafka import ConsumerRecord

from stream_jobs.runner import ClusterRunner
from stream_jobs.settings import WorkerSettings

logger = logging.getLogger(__name__)

_LOG_APPEND_TIME = 1
# On a topic that keeps the senders' times, a record this young is no replay.
_RECENT_S = 60


class RecordCounts:
    """What became of the records, for monitoring. The counts outlast a cluster's ownership."""

    def __init__(self) -> None:
        self.read: Counter[str] = Counter()
        # By cluster and reason.
        self.dropped: Counter[tuple[str, str]] = Counter()


class OwnedCluster:
    def __init__(self, runner: ClusterRunner, settings: WorkerSettings, counts: RecordCounts) -> None:
        self.runner = runner
        # The last periodic commit and the last snapshot, by the monotonic clock.
        self.committed_at_s = self._snapshot_at_s = time.monotonic()
        # As of the last report. None until a fetch has shown where the topic ends.
        self.lag_records: int | None = None
        self._settings = settings
        self._counts = counts

    def is_due(self) -> bool:
        """Whether it is time for a periodic commit or a snapshot."""
        settings = self._settings
        return time.monotonic() >= min(
            self.committed_at_s + settings.commit_every_s, self._snapshot_at_s + settings.snapshot_every_s
        )

    def process(self, records: list[ConsumerRecord[bytes, bytes]], has_time: bool) -> bool:
        """Returns whether the runner took every record. If not, the consumer must seek.

        Changes to incidents are committed at once. The rest waits for a periodic commit, which is put off
        unless the worker `has_time` in this round.
        """
        runner, now_s = self.runner, time.monotonic()
        took_all = all(
            runner.feed(each.offset, each.timestamp, each.value, each.timestamp_type == _LOG_APPEND_TIME)
            for each in records
        )
        if records and took_all and self._is_live(records[-1]):
            runner.live = True
        due = has_time and now_s - self.committed_at_s >= self._settings.commit_every_s
        checkpoint = has_time and now_s - self._snapshot_at_s >= self._settings.snapshot_every_s
        # Pods come and go all the time in a large cluster, and a transaction for each would cost too much.
        wanted = due or checkpoint or runner.pipeline.has_changes or runner.checkpoint_offset is None
        for change in runner.commit(checkpoint, changes_only=not due) if wanted else ():
            incident = change.incident
            what = incident.id, change.type, incident.severity, incident.kind, incident.summary
            logger.info("%s %s %s %s: %s", *what)
        self.committed_at_s = now_s if due else self.committed_at_s
        self._snapshot_at_s = now_s if checkpoint else self._snapshot_at_s
        self._counts.read[runner.cluster] += len(records) * took_all
        if due:
            self._count_drops()
        return took_all

    def _is_live(self, record: ConsumerRecord[bytes, bytes]) -> bool:
        """Whether the topic is in real time, and not a replay."""
        times_ms = record.timestamp, self.runner.pipeline.clock.now_ms
        recent = any(abs(time.time() - time_ms / 1000) < _RECENT_S for time_ms in times_ms)
        return bool(record.timestamp_type == _LOG_APPEND_TIME or recent)

    def _count_drops(self) -> None:
        runner = self.runner
        if dropped := runner.pipeline.dropped:
            logger.warning("cluster %s: dropped messages: %s", runner.cluster, dict(dropped))
        for reason, count in [*dropped.items(), ("undecodable", runner.undecodable)]:
            self._counts.dropped[runner.cluster, reason] += count
        dropped.clear()
        runner.undecodable = 0
