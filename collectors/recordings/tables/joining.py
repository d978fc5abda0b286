"""Joins files that each have some of a GPU's metrics, such as an export with a file for each."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.tables.gpu_rows import ALLOCATION, FAULT_AT, METRICS, TIME, Rows
from collectors.recordings.tables.rows import NOT_RECORDED

_STAND_INS = {"engine_activity_pct", "sm_activity_pct"}


def files_to_join(rows: Rows, files: Iterable[int]) -> list[list[int]]:
    """One GPU's files by their metrics, first those that have the load. Empty if there is nothing to join."""
    by_metrics: dict[frozenset[str], list[int]] = {}
    for file in sorted(files):
        by_metrics.setdefault(rows.files[file].metrics, []).append(file)
    main = max(by_metrics, key=lambda has: ("utilization_pct" in has, not has & _STAND_INS, len(has)))
    takers = by_metrics.pop(main)
    return [takers, *by_metrics.values()] if by_metrics and "utilization_pct" in main else []


def joined(rows: Rows, own: NDArray[np.float64], groups: list[list[int]]) -> NDArray[np.float64]:
    """A clock or a power says little without the load beside it, so rows are moved to those that have it."""
    file_of, kept = rows.file_of(own), np.ones(len(own), np.bool_)
    takers = np.flatnonzero(np.isin(file_of, groups[0]))
    for files in groups[1:]:
        givers = np.flatnonzero(np.isin(file_of, files) & np.isnan(own[:, FAULT_AT]))
        if len(givers):
            kept[givers] = ~_move(own, givers, takers)
    return own[kept]


def _move(own: NDArray[np.float64], givers: NDArray[np.intp], takers: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Fills each taking row from the nearest giving row. Returns the giving rows that were near enough."""
    time_ms, allocation, values = own[:, TIME].astype(np.int64), own[:, ALLOCATION], own[:, METRICS]
    gaps_ms = [np.median(np.diff(time_ms[each])) for each in (givers, takers) if len(each) > 1]
    near_ms = 0.6 * max(gaps_ms, default=0)
    at, apart_ms = nearest(time_ms[takers], time_ms[givers])
    into, source = takers[apart_ms <= near_ms], givers[at[apart_ms <= near_ms]]
    values[into] = np.where(np.isnan(values[into]), values[source], values[into])
    allocation[into] = np.where(allocation[into] == NOT_RECORDED, allocation[source], allocation[into])
    moved: NDArray[np.bool_] = nearest(time_ms[givers], time_ms[takers])[1] <= near_ms
    return moved


def nearest(
    times_ms: NDArray[np.int64], among_ms: NDArray[np.int64]
) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """For each time, the position of the nearest of some sorted times, and its distance."""
    at = np.searchsorted((among_ms[1:] + among_ms[:-1]) / 2, times_ms)
    return at, np.abs(among_ms[at] - times_ms)
