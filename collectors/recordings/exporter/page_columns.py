"""A node's metrics over many pages at once, and the pages on which more than their values may change."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from collectors.bindings.inferred_runs import shows_use
from collectors.gpus.dcgm_staleness import FROZEN_AFTER_S
from collectors.gpus.elementwise import Value
from collectors.recordings.exporter.histories import Pages, Span


class PageColumns:
    """It may name a page on which nothing changes, since the rules themselves then decide."""

    def __init__(self, pages: Pages, after_breaks: NDArray[np.intp]) -> None:
        """`after_breaks` are the pages that follow a failed scrape or a gap."""
        self._times_ms = pages.times_ms
        self._is_change = np.zeros(len(pages.times_ms) + 1, np.bool_)
        self._is_change[after_breaks] = self._is_change[-1] = True
        self._gpus = {gpu: at for at, gpu in enumerate(pages.spans)}
        found = [(at, span, self._read(span)) for at, own in enumerate(pages.spans.values()) for span in own]
        names = dict.fromkeys(["utilization_pct", *(name for _, _, metrics in found for name in metrics)])
        self._metrics = {name: at for at, name in enumerate(names)}
        self._values = np.full((len(self._gpus), len(names), len(pages.times_ms)), np.nan)
        for gpu, span, metrics in found:
            own = self._values[gpu, :, span.start : span.stop]
            for name, column in metrics.items():
                own[self._metrics[name]] = column
        missing = np.isnan(self._values)
        self._is_change[1:-1] |= (missing[..., 1:] != missing[..., :-1]).any(axis=(0, 1))
        self._changes: list[int] = np.flatnonzero(self._is_change).tolist()

    def next_change(self, after: int) -> int:
        """The number of pages, if there is none."""
        return self._changes[bisect_right(self._changes, after)]

    def values(self, pages: slice, gpus: Sequence[str], metrics: Sequence[str]) -> NDArray[np.float64]:
        """By page, GPU and metric."""
        rows = np.array([self._gpus[gpu] for gpu in gpus], np.intp)[:, None]
        columns = np.array([self._metrics[name] for name in metrics], np.intp)
        return np.ascontiguousarray(self._values[rows, columns, pages].transpose(2, 0, 1))

    def utilization_pct(self, pages: slice, gpu: str) -> NDArray[np.float64]:
        return self._values[self._gpus[gpu], 0, pages] if gpu in self._gpus else np.empty(0)

    def _read(self, span: Span) -> dict[str, Value]:
        """Notes the span's changes, and returns its metrics."""
        is_change = self._is_change[span.start : span.stop + 1]
        is_change[0] = is_change[-1] = True
        first = span.card.device(span.readings[:, 0].tolist())
        if first.slices:
            # Each slice's metrics go with every sample, as objects.
            is_change[:] = True
            return {}
        metrics, steady = span.card.columns(list(span.readings))
        if not first.consumers:
            # The memory of a GPU that isn't in use tells a pause from the end of its run.
            in_use = shows_use(metrics, first.info.model)
            steady += [in_use, np.where(in_use, 0, metrics.get("memory_used_mib", 0))]
        for column in steady:
            if np.ndim(column):
                differs = column[1:] != column[:-1]
                is_change[1:-1] |= differs & ~(np.isnan(column[1:]) & np.isnan(column[:-1]))
        if "energy_j" in metrics:
            is_change[_energy_changes(self._times_ms[span.start : span.stop], metrics["energy_j"])] = True
        return metrics


def _energy_changes(times_ms: NDArray[np.int64], energy_j: NDArray[np.float64]) -> list[int]:
    """Where the counter falls, and where a standstill that may be long begins, becomes long and ends."""
    steps_j = np.diff(np.nan_to_num(energy_j))
    # The first page may be the last of an earlier standstill.
    changes: list[int] = [1, *(np.flatnonzero(steps_j < 0) + 1).tolist()]
    edges = np.flatnonzero(np.diff(steps_j == 0, prepend=False, append=False))
    firsts, lasts = edges[::2], edges[1::2]
    is_long = times_ms[lasts] - times_ms[firsts] >= 1000 * FROZEN_AFTER_S
    # One at either end may go on beyond it.
    matters = is_long | (firsts == 0) | (lasts == len(times_ms) - 1)
    for first, last in zip(firsts[matters].tolist(), lasts[matters].tolist(), strict=True):
        frozen = int(np.searchsorted(times_ms, times_ms[first] + 1000 * FROZEN_AFTER_S, side="right"))
        changes += [*range(first, min(frozen, last) + 1), last + 1]
    return changes
