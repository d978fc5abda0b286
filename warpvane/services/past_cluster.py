"""A second pipeline for one cluster, over the time before its owner's first sample."""

import logging
from collections.abc import Iterable
from datetime import datetime

from schemas.clock import MINUTE_MS, to_datetime
from schemas.events import Event, Message, Record, RecordingEnded, Timed
from schemas.incidents import Incident
from schemas.store import Output
from sinks.database.backfills import BackfillStore
from stream_jobs.pipeline.clock.clocked_pipeline import ClockedPipeline
from stream_jobs.pipeline.incidents.lifecycle import Input, State, advance, state_of
from stream_jobs.pipeline.settings import DetectionSettings

logger = logging.getLogger(__name__)

# A large fleet is read a few minutes at a time, and a snapshot for each would cost more than the reading.
_STORE_EVERY_MS = 30 * MINUTE_MS


class PastCluster:
    def __init__(self, store: BackfillStore, settings: DetectionSettings) -> None:
        self._store = store
        self._carried = carried = store.carried()
        self.name, _, self._until_ms, self._resumed_ms = store.backfill
        self._pipeline = ClockedPipeline(self.name, settings, carried.cursors, carried.baselines)
        if carried.snapshot:
            self._pipeline.restore(carried.snapshot)
        self._seq = 0

    def take(self, events: Iterable[Timed], reached_ms: int) -> None:
        """`events` are all that there are up to `reached_ms`. Those outside its period are passed over."""
        for time_ms, event, age_ms in events:
            if self._resumed_ms < time_ms <= self._until_ms:
                self._feed(time_ms, event, age_ms)
        if self._store.backfill.reached_ms + _STORE_EVERY_MS <= reached_ms < self._until_ms:
            self._carried.snapshot = self._pipeline.save()
            self._store.store_stretch(reached_ms, self._take_output(), self._carried)

    def finish(self) -> None:
        self._feed(self._pipeline.clock.now_ms or self._until_ms, RecordingEnded())
        output, at = self._take_output(), to_datetime(self._until_ms)
        still_open = [each for each in self._carried.open_incidents.values() if each.opened_at < at]
        output.incidents |= {each.id: _ended(each, at) for each in still_open}
        self._store.finish(output, self._carried)
        firing = [each for each in still_open if each.is_alert and state_of(each) is State.FIRING]
        for each in self._store.unseen_since(firing):
            logger.warning(
                "cluster %s: %s was still open where its past ends, and is not seen now: %s (incident %s)",
                *(self.name, each.title, each.summary, each.id),
            )

    def _feed(self, time_ms: int, event: Event, age_ms: int = 0) -> None:
        self._seq += 1
        self._pipeline.feed(Record(time_ms, Message(1, f"past-{self._resumed_ms}", self._seq, age_ms, event)))

    def _take_output(self) -> Output:
        output = self._pipeline.take_output()
        self._carried.take_in(output)
        self._carried.baselines = self._pipeline.baselines.rows()
        return output


def _ended(incident: Incident, at: datetime) -> Incident:
    """Trouble that goes on is the owner's to find, and to alert on."""
    if state_of(incident) is State.FIRING:
        incident = advance(incident, Input.FINISHED, at, "superseded")
    return advance(incident, Input.SETTLED, at)
