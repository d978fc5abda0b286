"""A cluster whose log is Prometheus: its runner is fed whole steps, and resumes by time, not by offset."""

from collections.abc import Iterable

from msgspec.structs import replace

from schemas.clock import MINUTE_MS
from schemas.events import RELAY_RUN_PREFIX, Event, Message, Record
from schemas.incidents import Change
from schemas.store import Store
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner

# The most that a restart has to read again.
_SNAPSHOT_EVERY_MS = 10 * MINUTE_MS


class SteppedCluster:
    def __init__(self, name: str, store: Store, settings: DetectionSettings) -> None:
        # No sample of a step can come after the step.
        self.runner = runner = ClusterRunner(name, store, replace(settings, lateness_s=0))
        self.is_new = runner.last_time_ms is None
        self._stored_ms = runner.last_time_ms or 0
        # Events before this time are already in the pipeline's state.
        self.next_ms = self._snapshot_ms = runner.pipeline.clock.now_ms or self._stored_ms
        self._run, self._seq = f"{RELAY_RUN_PREFIX}{runner.epoch}", 0
        self._is_warm = False

    def feed(self, events: Iterable[tuple[int, Event]], until_ms: int, last: Event) -> None:
        """`events` are all that there are before `until_ms`. `last` takes the pipeline to that time."""
        for time_ms, event in events:
            self._feed(time_ms, event, is_stored=time_ms < self._stored_ms)
        self._feed(until_ms, last, is_stored=until_ms <= self._stored_ms)
        self.next_ms = until_ms

    def _feed(self, time_ms: int, event: Event, is_stored: bool) -> None:
        runner = self.runner
        self._seq += 1
        record = Record(max(time_ms, self.next_ms), Message(1, self._run, self._seq, 0, event))
        if is_stored:
            # This only warms the detectors, and brings back what the ledger hadn't flushed.
            runner.pipeline.feed(record, by_broker=True)
            return
        if not self._is_warm:
            self._is_warm = True
            runner.skip_warming()
        runner.feed_record(record, by_broker=True)

    def commit(self, is_latest: bool, is_last: bool = False) -> list[Change]:
        """A new cluster waits for the present, when it is known which of its incidents are over."""
        if not self._is_warm or (self.is_new and not is_latest):
            return []
        due = is_last or self.is_new or self.next_ms - self._snapshot_ms >= _SNAPSHOT_EVERY_MS
        if self.is_new:
            self.runner.pipeline.settle_cleared()
        changes = self.runner.commit(checkpoint=due, past="over" if self.is_new else "dated")
        self.is_new, self._snapshot_ms = False, self.next_ms if due else self._snapshot_ms
        return changes
