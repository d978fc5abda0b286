"""Joins files that each have some of a GPU's metrics, such as an export with a file for each."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.tables.rows import NOT_RECORDED, Rows

_ROWS_FOR_COLUMNS = 2000
_STAND_INS = {"engine_activity_pct", "sm_activity_pct"}


class Joiner:
    """A clock or a power says little without the load beside it, so rows are moved to those that have it."""

    def __init__(self, rows: Rows, files: list[range]) -> None:
        self._rows = rows
        self._files = files
        self._starts = np.array([span.start for span in files])

    @cached_property
    def _metrics_by_file(self) -> list[frozenset[str]]:
        names, found = np.array(self._rows.names[:-1]), []
        for span in self._files:
            some = self._rows.values[np.linspace(span[0], span[-1], _ROWS_FOR_COLUMNS, dtype=np.intp), :-1]
            found.append(frozenset(names[~np.isnan(some).all(axis=0)].tolist()))
        return found

    def join(self, own: NDArray[np.intp]) -> NDArray[np.intp]:
        """Of one GPU's rows by time, returns those that are left."""
        if len(self._files) < 2:
            return own
        file_of = np.searchsorted(self._starts, own, side="right") - 1
        by_metrics: dict[frozenset[str], list[int]] = {}
        for file in np.unique(file_of).tolist():
            by_metrics.setdefault(self._metrics_by_file[file], []).append(file)
        main = max(by_metrics, key=lambda has: ("utilization_pct" in has, not has & _STAND_INS, len(has)))
        takers, kept = own[np.isin(file_of, by_metrics.pop(main))], np.ones(len(own), np.bool_)
        for files in by_metrics.values() if "utilization_pct" in main else ():
            givers = np.isin(file_of, files) & np.isnan(self._rows.values[own, -1])
            kept[givers] = ~self._move(own[givers], takers)
        return own[kept]

    def _move(self, givers: NDArray[np.intp], takers: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Fills each taking row from the nearest giving row.

        Returns the giving rows that were near enough.
        """
        time_ms, _, allocation, values, _ = self._rows
        if not len(givers):
            return np.zeros(0, np.bool_)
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
