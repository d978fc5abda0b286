"""Works out who held which GPUs, for a recording that has no workload column.

A GPU is held while it works or has memory in use. GPUs of one host that take memory together and
work together are one run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from collectors.bindings.unnamed import HELD_MIB, LIKE_MEMORY, PAUSE_S, TOGETHER_S
from collectors.recordings.rows import FREE, Rows, RowStore
from schemas.clock import MINUTE_MS
from schemas.events import IDLE_UTILIZATION_PCT, Binding
from schemas.gpu_models import has_numa_memory

_TOGETHER_MS = TOGETHER_S * 1000
# A job with little memory shows only while it works, so a pause this short doesn't end its run.
_PAUSE_MS, _PAUSE_SHARE = PAUSE_S * 1000, 0.25
# How a run began says whose it is. A leak or a stall later on must not split it.
_OPENING_MS = 10 * MINUTE_MS
_LIKE_LOAD_PCT, _CORRELATED = 10, 0.7
_SAME_MEMORY, _SAME_LOAD_PCT = 0.03, 3
# What rank 0 may hold beyond the others.
_RANK_ZERO_MIB = 512


@dataclass
class _Hold:
    gpu: int
    model: str | None
    rows: NDArray[np.intp]
    time_ms: NDArray[np.int64]
    utilization_pct: NDArray[np.float64]
    memory_mib: NDArray[np.float64]
    start_seen: bool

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
        """Its usual memory and mean load at first."""
        early = self.time_ms <= self.start_ms + _OPENING_MS
        memory, load = (
            values[early & ~np.isnan(values)] for values in (self.memory_mib, self.utilization_pct)
        )
        return float(np.median(memory)) if len(memory) else np.nan, float(load.mean()) if len(
            load
        ) else np.nan


def infer_runs(store: RowStore, rows: Rows, node: str, by_gpu: dict[int, NDArray[np.intp]]) -> None:
    """Fill in the holder of one host's rows, which are given for each GPU in time order."""
    holds = []
    for gpu, own in by_gpu.items():
        utilization_pct, memory_mib = rows.metric("utilization_pct", own), rows.metric("memory_used_mib", own)
        if np.isnan(utilization_pct).all() and np.isnan(memory_mib).all():
            continue
        rows.holder[own] = FREE
        time_ms, model = rows.time_ms[own], store.gpus[gpu].info.model
        held_mib = np.zeros_like(memory_mib) if has_numa_memory(model) else memory_mib
        holds += [
            _Hold(
                gpu, model, own[span], time_ms[span], utilization_pct[span], memory_mib[span], span.start > 0
            )
            for span in _held_spans(time_ms, utilization_pct, held_mib)
        ]

    recent: list[tuple[int, list[_Hold]]] = []
    for hold in sorted(holds, key=lambda hold: (hold.start_ms, hold.gpu)):
        recent = [run for run in recent if hold.start_ms - run[1][0].start_ms <= _TOGETHER_MS]
        run = next((run for run in recent if _belongs(hold, run[1])), None)
        if run is None:
            name = f"{node}/{store.gpus[hold.gpu].info.id}@{hold.start_ms}"
            recent.append(run := (store.holder_number(Binding(name, ())), []))
        run[1].append(hold)
        rows.holder[hold.rows] = run[0]


def _held_spans(
    time_ms: NDArray[np.int64], utilization_pct: NDArray[np.float64], memory_mib: NDArray[np.float64]
) -> Iterator[slice]:
    loaded = _carry_forward(memory_mib) > HELD_MIB
    held = loaded | (_carry_forward(utilization_pct) > IDLE_UTILIZATION_PCT)
    edges = np.flatnonzero(np.diff(held, prepend=False, append=False)).reshape(-1, 2).tolist()
    if not edges:
        return
    start, stop = edges[0]
    for next_start, next_stop in edges[1:]:
        pause_ms = time_ms[next_start] - time_ms[stop]
        if loaded[stop - 1] or pause_ms > min(_PAUSE_MS, _PAUSE_SHARE * (time_ms[stop] - time_ms[start])):
            yield slice(start, stop)
            start = next_start
        stop = next_stop
    yield slice(start, stop)


def _carry_forward(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """A reading that failed doesn't mean that the GPU was given back."""
    return values[np.maximum.accumulate(np.where(np.isnan(values), 0, np.arange(len(values))))]


def _belongs(hold: _Hold, run: list[_Hold]) -> bool:
    first = run[0]
    if (
        hold.model != first.model
        or first.time_ms[-1] < hold.start_ms
        or any(hold.gpu == other.gpu for other in run)
    ):
        return False
    return hold.works == first.works and any(_alike(hold, other) for other in run)


def _alike(one: _Hold, other: _Hold) -> bool:
    (memory_mib, load_pct), (other_mib, other_pct) = one.opening, other.opening
    # Jobs that were already running when the recording began only seem to have started together.
    tolerance = LIKE_MEMORY if one.start_seen else _SAME_MEMORY
    if abs(memory_mib - other_mib) <= max(tolerance * max(memory_mib, other_mib), _RANK_ZERO_MIB):
        return True
    if (one.start_seen or np.isnan(memory_mib)) and abs(load_pct - other_pct) <= _LIKE_LOAD_PCT:
        return True
    ended_together = abs(one.time_ms[-1] - other.time_ms[-1]) <= MINUTE_MS
    if one.works and ended_together and abs(one.lifelong_pct - other.lifelong_pct) <= _SAME_LOAD_PCT:
        return True
    if not one.works or len(one.rows) < 20:
        return False
    own = np.nan_to_num(one.utilization_pct)
    theirs = np.interp(one.time_ms, other.time_ms, np.nan_to_num(other.utilization_pct))
    return bool(own.std() and theirs.std() and np.corrcoef(own, theirs)[0, 1] >= _CORRELATED)
