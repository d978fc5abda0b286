"""A node's readings as one array, which is cut into events only when it is played."""

from collections.abc import Iterator
from math import isnan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.events import MAX_READINGS_PER_BLOCK, NodeEvent, SampleBlock, Samples, Timed


class Blocking(NamedTuple):
    """A block is played at its last reading's time, so it must end before anything that may alter the ledger.

    That is the end of a window, the moment at which a window is evaluated, and a line of a log.
    """

    window_ms: int
    lateness_ms: int
    log_lines_ms: NDArray[np.int64]


class SampleColumns(NamedTuple):
    """Consecutive readings of the same GPUs and metrics."""

    node: str
    interval_ms: int
    gpus: tuple[str, ...]
    metrics: tuple[str, ...]
    times_ms: NDArray[np.int64]
    # By reading, GPU and metric. NaN is missing.
    values: NDArray[np.float64]
    # By the number of a reading, the state snapshots that are repeated before it.
    repeats: dict[int, list[NodeEvent]]

    def reading(self, number: int) -> Samples:
        values = self.values[number].ravel().tolist()
        if isnan(sum(values)):
            values = [None if isnan(each) else each for each in values]
        return Samples(self.node, self.interval_ms, self.gpus, self.metrics, values)

    def events(self, blocking: Blocking | None = None) -> Iterator[Timed]:
        """Without `blocking`, each reading is an event of its own."""
        node, interval_ms, gpus, metrics, _, _, repeats = self
        times_ms = self.times_ms.tolist()
        values, size = (self.values.tobytes() if blocking else b""), self.values[0].nbytes
        start = 0
        for stop in self._block_ends(blocking) if blocking else range(1, len(times_ms) + 1):
            if start in repeats:
                for snapshot in repeats[start]:
                    yield Timed(times_ms[start], snapshot)
            last_ms = times_ms[stop - 1]
            if blocking:
                ages_ms = (
                    tuple([last_ms - each for each in times_ms[start:stop]]) if stop - start > 1 else (0,)
                )
                own = values[start * size : stop * size]
                yield Timed(last_ms, SampleBlock(node, interval_ms, gpus, metrics, own, ages_ms))
            else:
                yield Timed(last_ms, self.reading(start))
            start = stop

    def _block_ends(self, blocking: Blocking) -> list[int]:
        if len(times_ms := self.times_ms) == 1:
            return [1]
        window_ms, lateness_ms, log_lines_ms = blocking
        periods = times_ms // window_ms + (times_ms - lateness_ms) // window_ms
        periods += np.searchsorted(log_lines_ms, times_ms)
        begins = np.ones(len(times_ms) + 1, np.bool_)
        begins[1:-1] = (periods[1:] != periods[:-1]) | (times_ms[1:] == times_ms[:-1])
        begins[list(self.repeats)] = begins[::MAX_READINGS_PER_BLOCK] = True
        ends: list[int] = np.flatnonzero(begins)[1:].tolist()
        return ends
