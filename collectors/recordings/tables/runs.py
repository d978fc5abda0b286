"""Infers which run each GPU was allocated to, for a recording that has no workload column.

A GPU is allocated while it works or has memory in use. GPUs of one host that take memory together and
work together are one run.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from collectors.bindings.inferred_runs import (
    LIKE_LOAD_PCT,
    TOGETHER_S,
    is_like_memory,
    is_same_memory,
)
from collectors.recordings.disk_array import DiskArray
from collectors.recordings.tables.gpu_rows import ALLOCATION, METRICS, TIME, Rows, count_until
from collectors.recordings.tables.held_spans import HeldSpans
from collectors.recordings.tables.rows import FREE, NOT_RECORDED, RowStore
from schemas.clock import MINUTE_MS
from schemas.cross_check import CHECKED_METRICS, cross_check
from schemas.events import IDLE_UTILIZATION_PCT, Binding
from schemas.gpu_models import is_superchip, power_limit_w

_TOGETHER_MS = TOGETHER_S * 1000
# How a run began says whose it is. A leak or a stall later on must not split it.
_OPENING_MS = 10 * MINUTE_MS
_CORRELATED, _CORRELATED_POWER = 0.7, 0.9
_SAME_LOAD_PCT = 3
# Rank 0 has been seen to use over 10 GB more than the others.
_LEAST_OF_RANK_ZERO = 0.75
_READ = [CHECKED_METRICS.index(name) for name in ("utilization_pct", "memory_used_mib", "power_w")]
# The columns of the checked readings that follow `TIME`.
_LOAD, _MEMORY, _POWER = 1, 2, 3


@dataclass
class _Usage:
    """One GPU's time in one run. `rows` are its rows of `checked`."""

    gpu: int
    model: str | None
    checked: DiskArray
    rows: range
    start_ms: int
    end_ms: int
    start_seen: bool
    end_seen: bool
    allocation: int = FREE

    def until(self, time_ms: float) -> int:
        return count_until(self.checked, self.rows, time_ms)

    @cached_property
    def _load(self) -> tuple[float, float]:
        """The share of the rows in which it works, and its mean load."""
        loads_pct = (rows[:, _LOAD] for rows in self.checked.chunks(self.rows))
        sums = [(np.count_nonzero(each > IDLE_UTILIZATION_PCT), np.nansum(each)) for each in loads_pct]
        share, mean_pct = (np.sum(sums, axis=0) / len(self.rows)).tolist()
        return share, mean_pct

    @property
    def works(self) -> bool:
        return self._load[0] >= 0.5 or self._load[0] * (self.end_ms - self.start_ms) >= MINUTE_MS

    @property
    def lifelong_pct(self) -> float:
        return self._load[1]

    @cached_property
    def opening(self) -> tuple[float, float]:
        """The typical memory and the mean load at the start."""
        early = self.checked.read(self.rows[: self.until(self.start_ms + _OPENING_MS)])
        memory, load = (early[~np.isnan(early[:, at]), at] for at in (_MEMORY, _LOAD))
        return (
            float(np.median(memory)) if len(memory) else np.nan,
            float(load.mean()) if len(load) else np.nan,
        )


def infer_runs(store: RowStore, rows: Rows, node: str, spans: Mapping[int, range]) -> None:
    """Fills in the allocation of those rows of one host that have none. `spans` has each GPU's rows."""
    checked = DiskArray(np.float64, 1 + len(_READ))
    found = {
        gpu: _usages(rows, span, gpu, store.gpus[gpu].info.model, checked) for gpu, span in spans.items()
    }
    usages = [usage for own in found.values() if own for usage in own.usages]
    recent: list[tuple[int, list[_Usage]]] = []
    for usage in sorted(usages, key=lambda usage: (usage.start_ms, usage.gpu)):
        recent = [run for run in recent if usage.start_ms - run[1][0].start_ms <= _TOGETHER_MS]
        run = next((run for run in recent if _belongs(usage, run[1])), None)
        if run is None:
            name = f"{node}/{store.gpus[usage.gpu].info.id}@{usage.start_ms}"
            recent.append(run := (store.allocation_number(Binding(name, ())), []))
        run[1].append(usage)
        usage.allocation = run[0]
    for gpu, own in found.items():
        if own:
            _fill_in(rows.array, spans[gpu], own)


class _Usages(NamedTuple):
    # The GPU's first row of the checked readings.
    first: int
    usages: list[_Usage]


def _usages(rows: Rows, span: range, gpu: int, model: str | None, checked: DiskArray) -> _Usages | None:
    """Adds the GPU's readings to `checked`. None where they can't tell whether it was in use."""
    held, parts, can_tell = HeldSpans(), [], False
    places = {at: rows.metrics.index(name) for at, name in enumerate(CHECKED_METRICS) if name in rows.metrics}
    for chunk in rows.array.chunks(span):
        is_unowned = chunk[:, ALLOCATION] == NOT_RECORDED
        if not len(own := chunk if is_unowned.all() else chunk[is_unowned]):
            continue
        cells = np.full((len(CHECKED_METRICS), len(own)), np.nan)
        for at, column in places.items():
            cells[at] = own[:, METRICS.start + column]
        works_unmeasured = cross_check(CHECKED_METRICS, cells, power_limit_w(model))
        utilization_pct, memory_mib, _ = read = cells[_READ]
        can_tell = can_tell or not np.isnan(read[:2]).all()
        held_mib = np.full_like(memory_mib, np.nan) if is_superchip(model) else memory_mib
        held.add(own[:, TIME], np.where(works_unmeasured, 100, utilization_pct), held_mib)
        parts.append(checked.append(np.column_stack([own[:, TIME], *read])))
    if not can_tell:
        return None
    every = range(parts[0].start, parts[-1].stop)
    usages = [
        _Usage(gpu, model, checked, every[start:stop], start_ms, end_ms, start > 0, stop < len(every))
        for start, stop, start_ms, end_ms in held.spans()
    ]
    return _Usages(every.start, usages)


def _fill_in(array: DiskArray, span: range, own: _Usages) -> None:
    edges = [edge for usage in own.usages for edge in (usage.rows.start, usage.rows.stop)]
    allocations = np.full(len(edges) + 1, FREE)
    allocations[1::2] = [usage.allocation for usage in own.usages]
    start, first = span.start, own.first
    for chunk in array.chunks(span):
        unowned = np.flatnonzero(chunk[:, ALLOCATION] == NOT_RECORDED)
        places = np.searchsorted(edges, np.arange(first, first + len(unowned)), side="right")
        chunk[unowned, ALLOCATION] = allocations[places]
        array.write(start, chunk)
        start, first = start + len(chunk), first + len(unowned)


def _belongs(usage: _Usage, run: list[_Usage]) -> bool:
    first = run[0]
    if (
        usage.model != first.model
        or first.end_ms < usage.start_ms
        or any(usage.gpu == other.gpu for other in run)
    ):
        return False
    return usage.works == first.works and any(_alike(usage, other) for other in run)


def _alike(one: _Usage, other: _Usage) -> bool:
    (memory_mib, load_pct), (other_mib, other_pct) = one.opening, other.opening
    ended_together = abs(one.end_ms - other.end_ms) <= _TOGETHER_MS / 2
    # Jobs that were already running when the recording began only seem to have started together.
    came_and_went = one.start_seen and ended_together
    if is_same_memory(memory_mib, other_mib) or (came_and_went and is_like_memory(memory_mib, other_mib)):
        return True
    if (came_and_went or np.isnan(memory_mib)) and abs(load_pct - other_pct) <= LIKE_LOAD_PCT:
        return True
    if not one.works:
        return False
    has_same_load = abs(one.lifelong_pct - other.lifelong_pct) <= _SAME_LOAD_PCT
    could_be_ranks = min(memory_mib, other_mib) >= _LEAST_OF_RANK_ZERO * max(memory_mib, other_mib)
    if ended_together and has_same_load and (one.end_seen or could_be_ranks):
        return True
    if len(one.rows) < 20:
        return False
    of_load, of_power = _correlations(one, other)
    return of_load >= _CORRELATED or of_power >= _CORRELATED_POWER


def _correlations(one: _Usage, other: _Usage) -> list[float]:
    """Of the load and of the power, at the times of the first one's rows."""
    sums, products, origin = np.zeros(4), np.zeros((4, 4)), None
    for own in map(np.nan_to_num, one.checked.chunks(one.rows)):
        times_ms = own[:, TIME]
        around = other.rows[max(other.until(times_ms[0]) - 1, 0) : other.until(times_ms[-1]) + 1]
        theirs = np.nan_to_num(other.checked.read(around))
        beside = [np.interp(times_ms, theirs[:, TIME], theirs[:, at]) for at in (_LOAD, _POWER)]
        columns = np.array([own[:, _LOAD], own[:, _POWER], *beside])
        # Measured from its first value, a column that never moves has a variance of exactly 0.
        origin = columns[:, :1].copy() if origin is None else origin
        columns -= origin
        sums += columns.sum(axis=1)
        products += np.einsum("ik,jk->ij", columns, columns)
    covariance = products - np.outer(sums, sums) / len(one.rows)
    spreads = [(covariance[at, at + 2], covariance[at, at] * covariance[at + 2, at + 2]) for at in (0, 1)]
    return [float(shared / own**0.5) if own > 0 else 0 for shared, own in spreads]
