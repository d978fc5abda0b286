"""A second pipeline for one cluster, over the time before its owner's first sample.

A hardware fault may show only as a change, such as an Xid or a GPU that leaves its node's page, so the owner
can't find one that began earlier. A copy of the pipeline therefore reads on to the present. The faults that
it still has there, and that the owner lacks, are alerted on and left to the owner.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from msgspec.structs import replace

from detectors.registry import BY_KIND
from schemas.clock import MINUTE_MS, to_datetime
from schemas.cluster import FleetObject
from schemas.events import RELAY_RUN_PREFIX, Event, Message, Record, RecordingEnded, Timed
from schemas.incidents import Incident
from schemas.store import Output
from schemas.text import digest
from sinks.database.backfills import BackfillStore
from stream_jobs.pipeline.clock.clocked_pipeline import ClockedPipeline
from stream_jobs.pipeline.incidents.lifecycle import Input, State, advance, state_of
from stream_jobs.pipeline.incidents.rollup import own_part
from stream_jobs.pipeline.settings import DetectionSettings

# A large fleet is read a few minutes at a time, and a snapshot for each would cost more than the reading.
_STORE_EVERY_MS = 30 * MINUTE_MS


class PastCluster:
    def __init__(self, store: BackfillStore, settings: DetectionSettings) -> None:
        self._store, self._settings = store, settings
        self._carried = carried = store.carried()
        self.name, _, self._until_ms, self._resumed_ms = store.backfill
        self._pipeline = ClockedPipeline(self.name, settings, carried.cursors, carried.baselines)
        if carried.snapshot:
            self._pipeline.restore(carried.snapshot)
        self._read_on: ClockedPipeline | None = None
        self._seq = 0

    def take(self, events: Iterable[Timed], reached_ms: int) -> None:
        """`events` are all that there are up to `reached_ms`. Those that it has had are passed over."""
        for time_ms, event, age_ms in events:
            if time_ms > self._resumed_ms:
                pipeline = self._pipeline if time_ms <= self._until_ms else self._copy()
                pipeline.feed(self._record(time_ms, event, age_ms))
        if self._store.backfill.reached_ms + _STORE_EVERY_MS <= reached_ms < self._until_ms:
            self._carried.snapshot = self._pipeline.save()
            self._store.store_stretch(reached_ms, self._take_output(), self._carried)

    def finish(self) -> None:
        read_on = self._copy()
        lasting = read_on.lasting_faults()

        def announce(found: Sequence[Incident], objects: Sequence[FleetObject]) -> Output:
            return read_on.announce(_not_among(found, lasting), objects)

        self._pipeline.feed(self._record(self._pipeline.clock.now_ms or self._until_ms, RecordingEnded()))
        output, at = self._take_output(), to_datetime(self._until_ms)
        still_open = [each for each in self._carried.open_incidents.values() if each.opened_at < at]
        output.incidents |= {each.id: _ended(each, at) for each in still_open}
        self._store.finish(output, self._carried, announce)

    def _copy(self) -> ClockedPipeline:
        if self._read_on is None:
            past = self._pipeline
            self._read_on = ClockedPipeline(self.name, self._settings, baselines=past.baselines.rows())
            self._read_on.restore(past.save())
        return self._read_on

    def _record(self, time_ms: int, event: Event, age_ms: int = 0) -> Record:
        self._seq += 1
        run = f"{RELAY_RUN_PREFIX}past-{self._resumed_ms}"
        return Record(time_ms, Message(1, run, self._seq, age_ms, event))

    def _take_output(self) -> Output:
        output = self._pipeline.take_output()
        self._carried.take_in(output)
        self._carried.baselines = self._pipeline.baselines.rows()
        return output


def _not_among(found: Sequence[Incident], faults: Iterable[Incident]) -> Iterator[Incident]:
    """The faults that the owner's incidents don't cover, such as another GPU's on the same node."""
    for fault in faults:
        alike = [own_part(each) for each in found if each.kind == fault.kind]
        is_taken = any(each.subject == fault.subject for each in alike)
        if BY_KIND[fault.kind].breaks_gpus and fault.faulty_gpus:
            named = [gpu for each in alike if each.severity.rank >= fault.severity.rank for gpu in each.gpus]
            if not all(any(map(gpu.is_same, named)) for gpu in fault.faulty_gpus):
                yield _set_apart(fault, found) if is_taken else fault
        elif not is_taken:
            yield fault


def _set_apart(fault: Incident, found: Sequence[Incident]) -> Incident:
    """A subject has one open incident, and two that opened on it at the same time have the same id."""
    id = digest(fault.id) if any(each.id == fault.id for each in found) else fault.id
    faults = tuple(replace(each, incident_id=id) for each in fault.faults)
    return replace(fault, id=id, subject=f"{fault.subject}/earlier", faults=faults)


def _ended(incident: Incident, at: datetime) -> Incident:
    """Trouble that goes on is found again by the owner, or else announced in place of this."""
    if state_of(incident) is State.FIRING:
        incident = advance(incident, Input.FINISHED, at, "superseded")
    return advance(incident, Input.SETTLED, at)
