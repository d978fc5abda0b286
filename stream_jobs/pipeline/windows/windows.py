"""A cluster's windows: those that are still open to samples, and the last few that have closed."""

from collections.abc import Sequence

from detectors.window import EngineReading, History, NodeStatus, Placement, Window
from stream_jobs.pipeline.windows.aggregation import SampleCells, aggregate
from stream_jobs.pipeline.windows.buffer import WindowBuffer


class Windows:
    def __init__(self, length_s: int) -> None:
        self.length_s, self.length_ms = length_s, length_s * 1000
        self.buffer = WindowBuffer(self.length_ms)
        self.history = History()
        self._cells: SampleCells = []

    def close(
        self,
        end_ms: int,
        previous_end_ms: int,
        placement: Placement,
        status: NodeStatus,
        engines: Sequence[EngineReading],
    ) -> Window:
        readings, self._cells = aggregate(self.buffer.take(end_ms), placement.since_ms, status.model_limit_w)
        window = Window(
            end_ms, previous_end_ms, self.length_s, readings, placement, status, self.history, engines
        )
        self.history.add(window)
        return window

    def drop_samples(self) -> None:
        """Call once the last window has been evaluated. Detectors keep that window, but need no samples."""
        self._cells.clear()

    def forget(self, slots: list[int]) -> None:
        self.buffer.drop(slots)
        self.history.reset(slots)
