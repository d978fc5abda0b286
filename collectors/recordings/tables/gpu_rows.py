"""The rows of every table, sorted by GPU and time in a temporary file, and read back a part at a time."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.disk_array import DiskArray

# A row's columns: its time, its number in the order of reading, its allocation, each metric, and its fault.
TIME, NUMBER, ALLOCATION, METRICS, FAULT_AT = 0, 1, 2, slice(3, -1), -1


class TableFile(NamedTuple):
    path: Path
    # The numbers of its rows.
    rows: range
    end_ms: int
    metrics: frozenset[str]


@dataclass
class GpuRows:
    """Where one GPU's rows are, and what one pass over them has shown."""

    span: range
    first_ms: int
    last_ms: int
    # Indexes into `Rows.files`.
    files: set[int] = field(default_factory=set)
    # How often each number of milliseconds lies between two rows.
    gaps_ms: Counter[int] = field(default_factory=Counter)


class Rows:
    def __init__(self, metrics: tuple[str, ...], files: Sequence[TableFile]) -> None:
        self.metrics = metrics
        self.files = files
        self.array = DiskArray(np.float64, METRICS.start + len(metrics) + 1)
        self.by_gpu: dict[int, GpuRows] = {}
        self._file_starts = np.array([each.rows.start for each in files])

    def file_of(self, rows: NDArray[np.float64]) -> NDArray[np.intp]:
        return np.searchsorted(self._file_starts, rows[:, NUMBER], side="right") - 1

    def survey(self, span: range) -> GpuRows:
        """Rows that are out of order are sorted, for which all of this one GPU's are in memory."""
        first_ms = int(self.array[span[0]][TIME])
        own = GpuRows(span, first_ms, first_ms)
        for number, rows in enumerate(self.array.chunks(span)):
            gaps_ms = np.diff(rows[:, TIME], prepend=own.last_ms)[number == 0 :].astype(np.int64)
            if (gaps_ms < 0).any():
                self.array.write(span.start, in_order(self.array.read(span)))
                return self.survey(span)
            sizes_ms, counts = np.unique(gaps_ms, return_counts=True)
            own.gaps_ms.update(dict(zip(sizes_ms.tolist(), counts.tolist(), strict=True)))
            own.files.update(np.flatnonzero(np.bincount(self.file_of(rows))).tolist())
            own.last_ms = int(rows[-1, TIME])
        return own

    def times_ms(self, own: GpuRows) -> NDArray[np.int64]:
        return np.concatenate([rows[:, TIME].astype(np.int64) for rows in self.array.chunks(own.span)])


def in_order(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    return rows[np.lexsort((rows[:, NUMBER], rows[:, TIME]))]


def count_until(array: DiskArray, span: range, time_ms: float) -> int:
    """How many of these rows, which are in order of time, are no later than `time_ms`."""
    return bisect_right(span, time_ms, key=lambda row: float(array[row][TIME]))
