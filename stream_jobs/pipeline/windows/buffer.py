"""Samples wait here until their window closes."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectors.arrays.columns import Floats, Ints
from schemas.metrics import BLANKS, METRICS

_ALL = tuple(METRICS)
_stamp = struct.Struct("2q").pack


class Rows(NamedTuple):
    """A row for each sample. `values` has a column for each of `metrics`."""

    time_ms: Ints
    covered_ms: Ints
    slots: Ints
    metrics: tuple[str, ...]
    values: Floats


class _Batch:
    """Samples that have the same metrics. Adding to bytes costs far less than any call of numpy."""

    def __init__(self) -> None:
        self.stamps, self.slots, self.values = bytearray(), bytearray(), bytearray()

    def arrays(self) -> tuple[Ints, Ints, Floats]:
        """A row for each sample: its time and the time that it covers, its slot, and its values."""
        slots = np.frombuffer(self.slots, np.int64)
        stamps = np.frombuffer(self.stamps, np.int64).reshape(-1, 2)
        return stamps, slots, np.frombuffer(self.values).reshape(len(slots), -1)

    def put(self, *arrays: NDArray[Any]) -> None:
        self.stamps, self.slots, self.values = (bytearray(each.tobytes()) for each in arrays)


class WindowBuffer:
    def __init__(self, window_ms: int) -> None:
        self._window_ms = window_ms
        self._windows: dict[int, dict[tuple[str, ...], _Batch]] = defaultdict(lambda: defaultdict(_Batch))

    def add(
        self, metrics: tuple[str, ...], from_ms: int, times_ms: list[int], slots: bytes, values: bytes
    ) -> None:
        """A node's readings in one window, each covering the time since the one before, or `from_ms`.

        `slots` are int64, and `values` are as in a `SampleBlock`.
        """
        if gpus := len(slots) // 8:
            batch = self._windows[times_ms[0] // self._window_ms][metrics]
            for time_ms in times_ms:
                batch.stamps += _stamp(time_ms, time_ms - from_ms) * gpus
                from_ms = time_ms
            batch.slots += slots * len(times_ms)
            batch.values += values

    def drop(self, slots: list[int]) -> None:
        """Drops the samples of removed GPUs, whose slots may be reused."""
        for number, batches in list(self._windows.items()):
            for metrics, batch in list(batches.items()):
                keep = np.isin(batch.arrays()[1], slots, invert=True)
                if not keep.any():
                    del batches[metrics]
                elif not keep.all():
                    batch.put(*(each[keep] for each in batch.arrays()))
            if not batches:
                del self._windows[number]

    def ends_ms(self) -> list[int]:
        return [(number + 1) * self._window_ms for number in sorted(self._windows)]

    def take(self, end_ms: int) -> Rows:
        batches = self._windows.pop(end_ms // self._window_ms - 1)
        rows = _gather(batches.items(), _known(tuple(batches)))
        # A counter's range takes in the 32-bit blanks, which a collector may have sent as they were.
        if (large := rows.values >= BLANKS[0]).any():
            rows.values[large] = np.where(np.isin(rows.values[large], BLANKS), np.nan, rows.values[large])
        return rows

    def save(self) -> dict[str, NDArray[Any]]:
        batches = [entry for window in self._windows.values() for entry in window.items()]
        time_ms, covered_ms, slots, _, values = _gather(batches, _ALL)
        return {"time_ms": time_ms, "covered_ms": covered_ms, "slots": slots, "values": values}

    def restore(self, saved: Mapping[str, NDArray[Any]]) -> bool:
        if saved.keys() != {"time_ms", "covered_ms", "slots", "values"}:
            return False
        stamps, windows = (
            np.stack([saved["time_ms"], saved["covered_ms"]], axis=1),
            saved["time_ms"] // self._window_ms,
        )
        for number in np.unique(windows).tolist():
            own = windows == number
            self._windows[number][_ALL].put(stamps[own], saved["slots"][own], saved["values"][own])
        return True


@lru_cache(maxsize=256)
def _known(sent: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """The known metrics in the order in which they came, which spares most windows any rearranging."""
    return tuple(dict.fromkeys(name for metrics in sent for name in metrics if name in METRICS))


@lru_cache(maxsize=256)
def _columns(metrics: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[Ints, Ints]:
    """Where the wanted metrics are in a message, and where they go."""
    found = [name for name in wanted if name in metrics]
    source, target = (np.array([each.index(name) for name in found], np.intp) for each in (metrics, wanted))
    return source, target


def _gather(batches: Iterable[tuple[tuple[str, ...], _Batch]], wanted: tuple[str, ...]) -> Rows:
    parts = [(metrics, *batch.arrays()) for metrics, batch in batches]
    stamps = np.concatenate([np.empty((0, 2), np.int64), *(part[1] for part in parts)])
    slots = np.concatenate([np.empty(0, np.int64), *(part[2] for part in parts)])
    values, first = np.empty((len(slots), len(wanted))), 0
    for metrics, _, _, sent in parts:
        own, first = values[first : first + len(sent)], first + len(sent)
        if metrics == wanted:
            own[:] = sent
        else:
            source, target = _columns(metrics, wanted)
            own[:] = np.nan
            own[:, target] = sent[:, source]
    return Rows(stamps[:, 0], stamps[:, 1], slots, wanted, values)
