"""When a node last sent samples, and what they said besides each GPU's metrics."""

from msgspec import Struct, field

from schemas.clock import MINUTE_MS
from schemas.events import Process, SampleBlock, Slice
from stream_jobs.pipeline.fleet.ports import Ports

# A sample covers the time since the last one, unless the gap is longer than both of these.
_MAX_GAP_INTERVALS, _MAX_GAP_MS = 2.5, MINUTE_MS


def is_unbroken(gap_ms: float, interval_ms: int) -> bool:
    return gap_ms <= _MAX_GAP_MS or gap_ms <= _MAX_GAP_INTERVALS * interval_ms


class LastSamples(Struct):
    # When the newest were taken, and when the last arrived, however old those were.
    taken_ms: int | None = None
    arrived_ms: int | None = None
    gpu_count: int = 0
    interval_ms: int = 0
    processes: tuple[Process, ...] = ()
    slices: tuple[Slice, ...] = ()
    ports: Ports = field(default_factory=Ports)
    metrics: tuple[str, ...] = ()
    batch_ms: int = 0

    @property
    def apart_ms(self) -> int:
        """How far apart the node's samples arrive."""
        return max(self.interval_ms, self.batch_ms)

    def update(self, event: SampleBlock, now_ms: int, time_ms: int) -> bool:
        """Returns whether the node's status has changed."""
        changed = self.interval_ms != event.interval_ms or bool(self.slices) != bool(event.slices)
        self.arrived_ms, self.gpu_count, self.interval_ms = now_ms, len(event.gpus), event.interval_ms
        self.processes, self.slices, self.batch_ms = event.processes, event.slices, event.batch_ms
        # Samples that an old spool sends late would take the counters backwards.
        if event.ports and time_ms >= (self.taken_ms or 0):
            changed |= self.ports.update(event.ports, time_ms)
        return changed

    def advance(self, first_ms: int, last_ms: int) -> int:
        """Returns the milliseconds that the first of some readings covers. One out of order covers none."""
        if self.taken_ms is not None and first_ms <= self.taken_ms:
            return 0
        gap_ms, self.taken_ms = 0 if self.taken_ms is None else first_ms - self.taken_ms, last_ms
        return gap_ms if is_unbroken(gap_ms, self.interval_ms) else self.interval_ms
