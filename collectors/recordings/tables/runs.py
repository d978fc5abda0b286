"""Infers which run each GPU was allocated to, for a recording that has no workload column.

A GPU is allocated while it works or has memory in use. GPUs of one host that take memory together and
work together are one run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from collectors.bindings.inferred_runs import (
    DIP_S,
    LIKE_LOAD_PCT,
    PAUSE_S,
    TOGETHER_S,
    is_like_memory,
    is_same_memory,
)
from collectors.recordings.tables.rows import FREE, Rows, RowStore
from schemas.clock import MINUTE_MS
from schemas.cross_check import CHECKED_METRICS, cross_check
from schemas.events import CONTEXT_MIB, HELD_MIB, IDLE_UTILIZATION_PCT, Binding
from schemas.gpu_models import is_superchip, power_limit_w

_TOGETHER_MS = TOGETHER_S * 1000
# A job with little memory shows only while it works, so a pause this short doesn't end its run.
_PAUSE_MS, _PAUSE_SHARE = PAUSE_S * 1000, 0.25
# Memory that stays in use for this long with no job is a display's or a daemon's.
_BACKGROUND_MEMORY_MS = 30 * MINUTE_MS
# How a run began says whose it is. A leak or a stall later on must not split it.
_OPENING_MS = 10 * MINUTE_MS
_CORRELATED, _CORRELATED_POWER = 0.7, 0.9
_SAME_LOAD_PCT = 3
# Rank 0 has been seen to use over 10 GB more than the others.
_LEAST_OF_RANK_ZERO = 0.75
_READ = ("utilization_pct", "memory_used_mib", "power_w")


@dataclass
class _Usage:
    gpu: int
    model: str | None
    rows: NDArray[np.intp]
    time_ms: NDArray[np.int64]
    utilization_pct: NDArray[np.float64]
    memory_mib: NDArray[np.float64]
    power_w: NDArray[np.float64]
    start_seen: bool
    end_seen: bool

    @property
    def start_ms(self) -> int:
        return int(self.time_ms[0])

    @cached_property
    def works(self) -> bool:
        share = np.mean(self.utilization_pct > IDLE_UTILIZATION_PCT)
        return bool(share >= 0.5 or share * (self.time_ms[-1] - self.time_ms[0]) >= MINUTE_MS)

    @cached_property
    def lifelong_pct(self) -> float:
        return float(np.nan_to_num(self.utilization_pct).mean())

    @cached_property
    def opening(self) -> tuple[float, float]:
        """The typical memory and the mean load at the start."""
        early = self.time_ms <= self.start_ms + _OPENING_MS
        memory, load = (
            values[early & ~np.isnan(values)] for values in (self.memory_mib, self.utilization_pct)
        )
        return float(np.median(memory)) if len(memory) else np.nan, float(load.mean()) if len(
            load
        ) else np.nan


def infer_runs(store: RowStore, rows: Rows, node: str, by_gpu: dict[int, NDArray[np.intp]]) -> None:
    """Fills in the allocation of one host's rows, which are given for each GPU in time order."""
    usages = []
    for gpu, own in by_gpu.items():
        time_ms, model = rows.time_ms[own], store.gpus[gpu].info.model
        cells = np.array([rows.metric(name, own) for name in CHECKED_METRICS])
        works_unmeasured = cross_check(CHECKED_METRICS, cells, power_limit_w(model))
        utilization_pct, memory_mib, _ = read = cells[[CHECKED_METRICS.index(name) for name in _READ]]
        if np.isnan(utilization_pct).all() and np.isnan(memory_mib).all():
            continue
        rows.allocation[own] = FREE
        held_mib = np.full_like(memory_mib, np.nan) if is_superchip(model) else memory_mib
        for span in _held_spans(time_ms, np.where(works_unmeasured, 100, utilization_pct), held_mib):
            load_pct, used_mib, power_w = read[:, span]
            seen = span.start > 0, span.stop < len(own)
            usages.append(_Usage(gpu, model, own[span], time_ms[span], load_pct, used_mib, power_w, *seen))

    recent: list[tuple[int, list[_Usage]]] = []
    for usage in sorted(usages, key=lambda usage: (usage.start_ms, usage.gpu)):
        recent = [run for run in recent if usage.start_ms - run[1][0].start_ms <= _TOGETHER_MS]
        run = next((run for run in recent if _belongs(usage, run[1])), None)
        if run is None:
            name = f"{node}/{store.gpus[usage.gpu].info.id}@{usage.start_ms}"
            recent.append(run := (store.allocation_number(Binding(name, ())), []))
        run[1].append(usage)
        rows.allocation[usage.rows] = run[0]


def _held_spans(
    time_ms: NDArray[np.int64], utilization_pct: NDArray[np.float64], memory_mib: NDArray[np.float64]
) -> Iterator[slice]:
    memory_mib = _carry_forward(memory_mib)
    loaded = memory_mib > HELD_MIB
    held = loaded | (_carry_forward(utilization_pct) > IDLE_UTILIZATION_PCT)
    edges = np.flatnonzero(np.diff(held, prepend=False, append=False)).reshape(-1, 2).tolist()
    if not edges:
        return
    has_context = memory_mib >= _unallocated_mib(time_ms, memory_mib, held) + CONTEXT_MIB
    start, stop = edges[0]
    for next_start, next_stop in edges[1:]:
        pause_ms = time_ms[next_start] - time_ms[stop]
        is_dip = pause_ms <= 1000 * DIP_S and has_context[stop:next_start].all()
        is_pause = pause_ms <= min(_PAUSE_MS, _PAUSE_SHARE * (time_ms[stop] - time_ms[start]))
        has_exited = has_context[start:stop].any() and (memory_mib[stop:next_start] < CONTEXT_MIB).any()
        if not is_dip and (has_exited or loaded[stop - 1] or not is_pause):
            yield slice(start, stop)
            start = next_start
        stop = next_stop
    yield slice(start, stop)


def _unallocated_mib(
    time_ms: NDArray[np.int64], memory_mib: NDArray[np.float64], held: NDArray[np.bool_]
) -> float:
    """The memory that the GPU has in use while unallocated, or 0 if the recording doesn't show that."""
    starts, stops = np.flatnonzero(np.diff(~held, prepend=False, append=False)).reshape(-1, 2).T
    lasts = (stops - 1)[time_ms[stops - 1] - time_ms[starts] >= _BACKGROUND_MEMORY_MS]
    return float(np.nan_to_num(memory_mib[lasts]).min()) if len(lasts) else 0


def _carry_forward(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """A reading that failed doesn't mean that the GPU was given back."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]


def _belongs(usage: _Usage, run: list[_Usage]) -> bool:
    first = run[0]
    if (
        usage.model != first.model
        or first.time_ms[-1] < usage.start_ms
        or any(usage.gpu == other.gpu for other in run)
    ):
        return False
    return usage.works == first.works and any(_alike(usage, other) for other in run)


def _alike(one: _Usage, other: _Usage) -> bool:
    (memory_mib, load_pct), (other_mib, other_pct) = one.opening, other.opening
    ended_together = abs(one.time_ms[-1] - other.time_ms[-1]) <= _TOGETHER_MS / 2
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
    return len(one.rows) >= 20 and (
        _correlation(one, other, one.utilization_pct, other.utilization_pct) >= _CORRELATED
        or _correlation(one, other, one.power_w, other.power_w) >= _CORRELATED_POWER
    )


def _correlation(one: _Usage, other: _Usage, own: NDArray[np.float64], theirs: NDArray[np.float64]) -> float:
    own, theirs = np.nan_to_num(own), np.interp(one.time_ms, other.time_ms, np.nan_to_num(theirs))
    return float(np.corrcoef(own, theirs)[0, 1]) if own.std() and theirs.std() else 0
