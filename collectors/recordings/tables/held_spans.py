"""Finds the spans of a GPU's rows in which it was allocated, from its load and its memory."""

from collections.abc import Iterator
from functools import reduce
from itertools import groupby
from math import isnan, nan
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectors.bindings.inferred_runs import DIP_S, PAUSE_S
from collectors.recordings.disk_array import DiskArray
from schemas.clock import MINUTE_MS
from schemas.events import CONTEXT_MIB, HELD_MIB, IDLE_UTILIZATION_PCT

# A job with little memory shows only while it works, so a pause this short doesn't end its run.
_PAUSE_MS, _PAUSE_SHARE = PAUSE_S * 1000, 0.25
# Memory that stays in use for this long with no job is a display's or a daemon's.
_BACKGROUND_MEMORY_MS = 30 * MINUTE_MS


class _Period(NamedTuple):
    """Consecutive rows that all show use, or none of which does. Memory is NaN until it is first read."""

    is_held: float
    start: float
    start_ms: float
    first_mib: float
    stop: float
    end_ms: float
    last_mib: float
    least_mib: float
    most_mib: float

    def followed_by(self, later: "_Period") -> "_Period":
        least_mib, most_mib = _known(self.least_mib, later.least_mib), _known(self.most_mib, later.most_mib)
        extremes = min(least_mib, default=nan), max(most_mib, default=nan)
        return _Period(*self[:4], later.stop, later.end_ms, later.last_mib, *extremes)


def _known(*values: float) -> list[float]:
    return [each for each in values if not isnan(each)]


class HeldSpans:
    """Takes one GPU's rows in order of time, a part at a time."""

    def __init__(self) -> None:
        self._rows = 0
        self._last_pct = self._last_mib = nan
        self._parts = DiskArray(np.float64, len(_Period._fields))
        self._part_count = 0

    def add(
        self, time_ms: NDArray[np.float64], load_pct: NDArray[np.float64], memory_mib: NDArray[np.float64]
    ) -> None:
        load_pct = _carry_forward(self._last_pct, load_pct)
        memory_mib = _carry_forward(self._last_mib, memory_mib)
        held = (memory_mib > HELD_MIB) | (load_pct > IDLE_UTILIZATION_PCT)
        starts = np.flatnonzero(np.diff(held, prepend=~held[0]))
        lasts = np.append(starts[1:], len(held)) - 1
        columns = [
            *(held[starts], self._rows + starts, time_ms[starts], memory_mib[starts]),
            *(self._rows + lasts + 1, time_ms[lasts], memory_mib[lasts]),
            *(np.fmin.reduceat(memory_mib, starts), np.fmax.reduceat(memory_mib, starts)),
        ]
        self._part_count = self._parts.append(np.column_stack(columns)).stop
        self._rows, self._last_pct, self._last_mib = self._rows + len(held), load_pct[-1], memory_mib[-1]

    def _periods(self) -> Iterator[_Period]:
        chunks = self._parts.chunks(range(self._part_count))
        parts = (_Period(*each) for chunk in chunks for each in chunk.tolist())
        return (reduce(_Period.followed_by, own) for _, own in groupby(parts, attrgetter("is_held")))

    def spans(self) -> Iterator[tuple[int, int, int, int]]:
        """Each one's first row, the row after its last, and the times of its first and last rows."""
        context_mib = self._unallocated_mib() + CONTEXT_MIB
        for run in self._runs(context_mib):
            yield int(run.start), int(run.stop), int(run.start_ms), int(run.end_ms)

    def _runs(self, context_mib: float) -> Iterator[_Period]:
        run = pause = None
        for period in self._periods():
            if not period.is_held:
                pause = period
            elif run and pause and _goes_on(run, pause, period.start_ms, context_mib):
                run = run.followed_by(pause).followed_by(period)
            else:
                yield from [run] if run else ()
                run = period
        yield from [run] if run else ()

    def _unallocated_mib(self) -> float:
        """The memory that the GPU has in use while unallocated, or 0 if the recording doesn't show that."""
        free = (each for each in self._periods() if not each.is_held)
        long = (each for each in free if each.end_ms - each.start_ms >= _BACKGROUND_MEMORY_MS)
        return min((0 if isnan(each.last_mib) else each.last_mib for each in long), default=0)


def _goes_on(run: _Period, pause: _Period, resumed_ms: float, context_mib: float) -> bool:
    pause_ms = resumed_ms - pause.start_ms
    if pause_ms <= 1000 * DIP_S and pause.first_mib >= context_mib and pause.least_mib >= context_mib:
        return True
    has_exited = run.most_mib >= context_mib and pause.least_mib < CONTEXT_MIB
    is_short = pause_ms <= min(_PAUSE_MS, _PAUSE_SHARE * (pause.start_ms - run.start_ms))
    return is_short and not (has_exited or run.last_mib > HELD_MIB)


def _carry_forward(before: float, values: NDArray[np.float64]) -> NDArray[np.float64]:
    """A reading that failed doesn't mean that the GPU was given back."""
    values = np.append(before, values)
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))[1:]]
