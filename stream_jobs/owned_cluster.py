"""A cluster that a worker owns: feeds Kafka's records to its runner, and decides when to commit."""

import logging
import time
import zlib
from collections import Counter, deque
from concurrent.futures import Executor, Future

from aiokafka import ConsumerRecord

from schemas.ledger import SLICE_MS
from schemas.wire import may_be_log_line
from stream_jobs.runner import ClusterRunner
from stream_jobs.settings import WorkerSettings

logger = logging.getLogger(__name__)

_LOG_APPEND_TIME = 1
# On a topic that keeps the senders' times, a record this young is no replay.
_RECENT_S = 60
# A log line goes before clusters that have waited less than this longer. So a flood of them starves none.
_HEAD_START_S = 2


class RecordCounts:
    """What became of the records, for monitoring. The counts outlast a cluster's ownership."""

    def __init__(self) -> None:
        self.read: Counter[str] = Counter()
        # By cluster and reason.
        self.dropped: Counter[tuple[str, str]] = Counter()


class OwnedCluster:
    """The event loop calls `add` at any time, and `seek` between turns. Another thread takes turns."""

    def __init__(
        self, runner: ClusterRunner, settings: WorkerSettings, counts: RecordCounts, writer: Executor
    ) -> None:
        self.runner = runner
        # Fetched, and yet to be fed.
        self.waiting: deque[ConsumerRecord[bytes, bytes]] = deque()
        # Set when the runner didn't take a record, and wants another offset.
        self.must_seek = False
        # Set when a periodic commit has stored something, and all of it.
        self.has_stored = False
        # As of the last report. None until a fetch has shown where the topic ends.
        self.lag_records: int | None = None
        self._settings = settings
        self._counts = counts
        self._writer = writer
        self._writing: Future[None] | None = None
        # Of the last log line that was fetched.
        self._log_line_offset = -1
        # The last turn, periodic commit and snapshot, by the monotonic clock.
        self._turn_at_s = self._committed_at_s = self._snapshot_at_s = time.monotonic()
        self._periodic_offset = runner.committed_offset
        self._snapshot_period = self._period() if runner.pipeline.closed_until_ms else None

    def add(self, records: list[ConsumerRecord[bytes, bytes]]) -> None:
        self.waiting += records
        lines = (each.offset for each in reversed(records) if each.value and may_be_log_line(each.value))
        self._log_line_offset = next(lines, self._log_line_offset)

    def seek(self) -> int:
        """Drops what was fetched, and returns the offset from which to fetch again."""
        self.waiting.clear()
        self.must_seek, self._log_line_offset = False, -1
        return self.runner.read_from

    @property
    def is_writing(self) -> bool:
        return self._writing is not None

    def is_ready(self) -> bool:
        """Whether a turn would have anything to do."""
        wrote = self._writing is not None and self._writing.done()
        return not self.must_seek and (bool(self.waiting) or wrote or self._is_due())

    def place_in_line(self) -> float:
        """The lowest has the next turn."""
        return self._turn_at_s - _HEAD_START_S * self._has_log_line()

    def _has_log_line(self) -> bool:
        return bool(self.waiting) and self.waiting[0].offset <= self._log_line_offset

    def _is_due(self) -> bool:
        return not self._writing and time.monotonic() >= self._committed_at_s + self._settings.commit_every_s

    def _may_put_off(self) -> bool:
        return time.monotonic() < self._committed_at_s + self._settings.commit_every_s + _HEAD_START_S

    def take_turn(self, until_s: float) -> None:
        """Does one thing, so that a log line which arrives meanwhile waits for no more than that."""
        try:
            if self._writing and self._writing.done():
                self._wait_for_writer()
                self._note_stored()
            elif self._is_due() and not (self._has_log_line() and self._may_put_off()):
                self._commit_periodically()
            else:
                self._feed(until_s)
        finally:
            self._turn_at_s = time.monotonic()

    def commit_all(self) -> None:
        """For a clean stop."""
        self._wait_for_writer()
        self.runner.commit(checkpoint=True)

    def _wait_for_writer(self) -> None:
        """Raises the writer's error, after which this cluster must be thrown away."""
        if self._writing:
            self._writing.result()
            self._writing = None

    def _feed(self, until_s: float) -> None:
        """Changes to incidents are committed at once. The rest waits for a periodic commit."""
        runner, waiting, count = self.runner, self.waiting, 0
        while waiting:
            each = waiting.popleft()
            if not runner.feed(
                each.offset, each.timestamp, each.value, each.timestamp_type == _LOG_APPEND_TIME
            ):
                self.must_seek = True
                break
            count += 1
            if not waiting or time.monotonic() >= until_s:
                runner.live = self._is_live(each) or runner.live
                break
        self._counts.read[runner.cluster] += count
        # Pods come and go all the time in a large cluster, and a transaction for each would cost too much.
        if runner.pipeline.has_changes or runner.checkpoint_offset is None:
            self._commit_changes()

    def _commit_changes(self) -> None:
        if self.runner.checkpoint_offset is None:
            # After a step of the clock or a gap in the log, all goes into one transaction with a snapshot.
            self._wait_for_writer()
        for change in self.runner.commit(changes_only=True):
            incident = change.incident
            what = incident.id, change.type, incident.severity, incident.kind, incident.summary
            logger.info("%s %s %s %s: %s", *what)

    def _commit_periodically(self) -> None:
        runner, self._committed_at_s = self.runner, time.monotonic()
        self._count_drops()
        if not runner.can_commit:
            return
        self._commit_changes()
        if self._snapshot_period is None and runner.pipeline.closed_until_ms:
            self._snapshot_period = self._period()
        if checkpoint := self._is_snapshot_due():
            self._snapshot_at_s, self._snapshot_period = time.monotonic(), self._period()
        if write := runner.take_accounts(checkpoint):
            self._writing = self._writer.submit(write)
        elif runner.committed_offset != self._periodic_offset:
            self._note_stored()
        self._periodic_offset = runner.committed_offset

    def _note_stored(self) -> None:
        self.runner.report_health()
        self.has_stored = True

    def _period(self) -> int:
        """Snapshots go by the log's time, so each follows a closed window and shares the ledger's flush.

        Each cluster's name picks which of the flushes, so that they seldom all come together.
        """
        shift_ms = zlib.crc32(self.runner.cluster.encode()) * SLICE_MS
        return (self.runner.pipeline.closed_until_ms + shift_ms) // (self._settings.snapshot_every_s * 1000)

    def _is_snapshot_due(self) -> bool:
        settings = self._settings
        # This is for a log that has stopped.
        overdue_s = self._snapshot_at_s + settings.snapshot_every_s + settings.commit_every_s
        has_turned = self._snapshot_period not in (None, self._period())
        return self.runner.is_cold or has_turned or time.monotonic() >= overdue_s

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
