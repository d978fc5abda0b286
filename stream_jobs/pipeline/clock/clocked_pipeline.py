"""Feeds the pipeline records at the cluster's corrected time, and handles steps in that time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from detectors.arrays.state import from_section, to_section
from detectors.baselines.table import Baselines
from schemas.clock import DAY_MS, to_datetime
from schemas.cluster import FleetObject
from schemas.events import Binding, Message, Record, RecordingEnded, Sampled, SourceStatus
from schemas.goodput import WindowLosses
from schemas.incidents import Incident
from schemas.runs import Attempt
from schemas.store import Baseline, Output
from stream_jobs.pipeline.accounting.ledger import Accounts, ClusterGap
from stream_jobs.pipeline.clock.log_clock import LARGE_STEP_MS, LogClock
from stream_jobs.pipeline.fleet.coverage import Coverage
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.windows.unevaluated import Unevaluated

_END = Record(0, Message(1, "clock", 0, 0, RecordingEnded()))


class _Saved(Struct):
    clock: LogClock
    gap: ClusterGap | None


class ClockedPipeline:
    def __init__(
        self,
        cluster: str,
        settings: DetectionSettings,
        cursors: dict[str, int] | None = None,
        baselines: Iterable[Baseline] = (),
        for_store: bool = True,
    ) -> None:
        self.clock = LogClock()
        self.dropped: Counter[str] = Counter()
        self.unevaluated = Unevaluated()
        self._cluster, self._settings, self._for_store = cluster, settings, for_store
        self._pipeline = Pipeline(cluster, settings, cursors, baselines, for_store)
        # The pipeline's output from before the clock was set back, kept until it is taken.
        self._earlier: Output | None = None

    def feed(self, record: Record, by_broker: bool = False) -> int:
        """Returns how far the time stepped. A step moves the ledger's cursors, so it needs a snapshot."""
        clock, before_ms = self.clock, self.clock.now_ms
        record = clock.correct(record, by_broker)
        if step_ms := clock.step_ms:
            clock.step_ms = 0
            self._follow_step(step_ms, before_ms + step_ms)
        elif clock.now_ms - before_ms > LARGE_STEP_MS:
            self._note_gap(before_ms, clock.now_ms)
        pipeline = self._pipeline
        pipeline.feed(record)
        if pipeline.dropped or self.unevaluated.by_node:
            self._note_outcome(record)
        return step_ms

    def _note_outcome(self, record: Record) -> None:
        event, dropped = record.message.event, self._pipeline.dropped
        if isinstance(event, Sampled) and dropped:
            self.unevaluated.note_dropped(event.node, next(iter(dropped)), self.clock.now_ms)
        elif isinstance(event, Sampled):
            self.unevaluated.note_evaluated(event.node)
        self.dropped.update(dropped)
        dropped.clear()

    def _note_gap(self, from_ms: int, to_ms: int) -> None:
        """Of a day's gaps, the longest is the one that a wrong clock may have made."""
        ledger, gap = self._pipeline.ledger, self._pipeline.ledger.gap
        if from_ms and (not gap or from_ms - gap.to_ms > DAY_MS or to_ms - from_ms > gap.to_ms - gap.from_ms):
            ledger.gap = ClusterGap(from_ms, to_ms)

    def _follow_step(self, by_ms: int, now_ms: int) -> None:
        """To detectors a step forward is an outage. Their state can't go back, so a step back resets them."""
        before = self._pipeline
        before.ledger.follow_step(by_ms, now_ms)
        if by_ms > 0:
            return
        before.feed(_END)
        self._earlier = earlier = self.take_output()
        earlier.losses.append(WindowLosses(now_ms - 1, [], is_step_back=True))
        incidents, objects = before.open_state()
        incidents = [_no_later_than(each, to_datetime(now_ms)) for each in incidents]
        earlier.incidents |= {each.id: each for each in incidents}
        self._pipeline = Pipeline(
            self._cluster, self._settings, before.ledger.cursors, before.baselines.rows(), self._for_store
        )
        self.recall_hosts({name: uuids for name, uuids in before.gpus_by_node().items() if uuids})
        self._pipeline.resume(incidents, objects, attempts=before.runs.followed())

    def settle_cleared(self) -> None:
        self._pipeline.settle_cleared()

    def lasting_faults(self) -> list[Incident]:
        return self._pipeline.lasting_faults()

    def announce(self, faults: Iterable[Incident], objects: Iterable[FleetObject]) -> Output:
        return self._pipeline.announce(faults, objects)

    def recall_hosts(self, gpus_by_node: Mapping[str, Sequence[str]]) -> None:
        self._pipeline.recall_hosts(gpus_by_node)

    @property
    def baselines(self) -> Baselines:
        return self._pipeline.baselines

    @property
    def closed_until_ms(self) -> int:
        return self._pipeline.closed_until_ms

    def skip_new_nodes(self, skips: bool) -> None:
        self._pipeline.skips_new_nodes = skips

    @property
    def source(self) -> SourceStatus | None:
        return self._pipeline.source

    def bindings(self) -> list[Binding]:
        return self._pipeline.bindings()

    def coverage(self, now_ms: int) -> Coverage:
        return self._pipeline.coverage(now_ms)

    @property
    def has_changes(self) -> bool:
        return self._pipeline.has_changes

    def take_changes(self) -> Output:
        """Don't call after a step of the clock, whose output must go with a snapshot."""
        return self._pipeline.take_changes()

    def take_accounts(self) -> Accounts:
        """Like `take_changes`, this is not for the output of a step of the clock."""
        return self._pipeline.take_accounts()

    def take_output(self, with_usage: bool = True) -> Output:
        earlier, self._earlier, output = self._earlier, None, self._pipeline.take_output(with_usage)
        return output if earlier is None else earlier.then(output)

    def save(self) -> bytes:
        self._pipeline.log_clock = to_section(_Saved(self.clock, self._pipeline.ledger.gap))
        return self._pipeline.save()

    def restore(self, saved_bytes: bytes) -> list[str]:
        cold = self._pipeline.restore(saved_bytes)
        if saved := from_section(self._pipeline.log_clock, _Saved):
            self.clock, self._pipeline.ledger.gap = saved.clock, saved.gap
        return cold

    def resume(
        self,
        open_incidents: Iterable[Incident],
        objects: Iterable[FleetObject],
        recent: Iterable[Incident] = (),
        attempts: Iterable[Attempt] = (),
    ) -> None:
        pipeline = self._pipeline
        pipeline.resume(open_incidents, objects, recent, attempts)
        # If the snapshot had no clock, what is stored says how far time had come, rightly or not.
        booked_ms = max(pipeline.ledger.cursors.values(), default=0)
        if (reached_ms := max(pipeline.now_ms, booked_ms)) > self.clock.now_ms + LARGE_STEP_MS:
            self.clock = LogClock(reached_ms)
            if reached_ms > booked_ms + LARGE_STEP_MS:
                self._note_gap(booked_ms, reached_ms)


def _no_later_than(value: Any, latest: datetime) -> Any:
    """An incident that is dated in the future couldn't end until then."""
    if isinstance(value, datetime):
        return min(value, latest)
    if isinstance(value, Struct):
        return replace(value, **{name: _no_later_than(each, latest) for name, each in asdict(value).items()})
    return tuple(_no_later_than(each, latest) for each in value) if type(value) is tuple else value
