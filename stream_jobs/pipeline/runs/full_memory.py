"""Remembers when each GPU's memory was last full, since no exit code says that a program ran out of it."""

from collections.abc import Iterable, Iterator

from detectors.arrays.columns import Ints, where_true
from detectors.window import Window
from schemas.clock import MINUTE_MS
from schemas.incidents import GpuRef
from schemas.runs import Attempt
from stream_jobs.pipeline.fleet.state import Fleet

# Above what servers set aside for themselves by default, which is 90% for vLLM and 75% for JAX.
_FULL_SHARE = 0.97
_LATELY_MS = 3 * MINUTE_MS


class FullMemory:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        # By run, the end of the last window in which one of its GPUs was full, and that GPU.
        self.by_run: dict[str, tuple[int, GpuRef]] = {}

    def add(self, window: Window) -> Ints:
        """Returns the slots that are full."""
        # A rank that dies first is followed by the others only when they time out.
        oldest_ms = window.end_ms - 10 * _LATELY_MS
        self.by_run = {run: each for run, each in self.by_run.items() if each[0] >= oldest_ms}
        if not len(
            slots := where_true(window.readings.memory_peak_mib >= _FULL_SHARE * window.memory_total_mib)
        ):
            return slots
        # In a run's first window, the memory may be that of the run before.
        is_own = window.placement.since_ms[slots] <= window.end_ms - 1000 * window.length_s
        for gpu in filter(None, map(self._fleet.by_slot.get, slots[is_own].tolist())):
            for share in gpu.shares:
                self.by_run[share.allocation.run] = window.end_ms, gpu.ref
        return slots

    def filled_at_exit(
        self, window: Window, slots: Ints, attempts: Iterable[Attempt]
    ) -> Iterator[tuple[Attempt, GpuRef]]:
        """The window in which a program dies closes after its exit, when it may have lost its GPUs."""
        from_ms = window.end_ms - 1000 * window.length_s
        for attempt in attempts:
            if attempt.full_gpu or not (attempt.exit and attempt.started_ms <= from_ms <= attempt.exit.at_ms):
                continue
            gpus = filter(None, map(self._fleet.by_slot.get, slots.tolist()))
            full = (
                gpu.ref for gpu in gpus if any(gpu.ref.is_same(o.ref) for o in attempt.gpus.get(gpu.node, ()))
            )
            if ref := next(full, None):
                yield attempt, ref

    def full_gpu(self, attempt: Attempt) -> GpuRef | None:
        full_ms, gpu = self.by_run.get(attempt.run, (0, None))
        exit_ms = attempt.exit.at_ms if attempt.exit else 0
        return gpu if full_ms >= max(exit_ms - _LATELY_MS, attempt.started_ms) else None
