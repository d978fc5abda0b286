"""Each suspect GPU's figures, summed over the whole of its trouble, so that a sentence can give means."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Floats, Ints
from detectors.arrays.state import Section


class Weighted(NamedTuple):
    """A figure that covers only a share of its window, such as a mean over the busy samples."""

    values: Floats
    shares: Floats


Figures = Mapping[str, Floats | Weighted]


class PeriodSums:
    def __init__(self) -> None:
        self._capacity = 0
        # By figure, a row for each slot: its time-weighted sum, and the seconds in that.
        self._sums: dict[str, Floats] = {}

    def grow(self, capacity: int) -> None:
        if (added := capacity - self._capacity) > 0:
            self._sums = {name: np.pad(sums, ((0, added), (0, 0))) for name, sums in self._sums.items()}
            self._capacity = capacity

    def reset(self, slots: Ints | list[int] | slice) -> None:
        for sums in self._sums.values():
            sums[slots] = 0

    def save(self) -> Section:
        return self._sums

    def restore(self, saved: Section) -> None:
        self._sums = dict(saved)

    def add(self, slots: Ints, figures: Figures, covered_s: Floats) -> None:
        for name, figure in figures.items():
            if isinstance(figure, Weighted):
                self._add(name, slots, figure.values[slots], covered_s[slots] * figure.shares[slots])
            else:
                self._add(name, slots, figure[slots], covered_s[slots])

    def recall(self, slots: list[int], means: Mapping[str, float], lasted_s: float) -> None:
        """Starts from the means that an open incident reports."""
        self.reset(slots)
        for name, mean in means.items():
            self._add(name, np.array(slots, np.intp), np.full(len(slots), mean), lasted_s)

    def mean(self, name: str, slots: Ints) -> float:
        total, seconds = self._sums[name][slots].sum(axis=0).tolist()
        return float(total / seconds) if seconds else np.nan

    def means(self, name: str) -> Floats:
        totals, seconds = self._sums[name].T
        means: Floats = totals / np.where(seconds, seconds, np.nan)
        return means

    def _add(self, name: str, slots: Ints, values: Floats, seconds: Floats | float) -> None:
        if name not in self._sums:
            self._sums[name] = np.zeros((self._capacity, 2))
        sums, weighted = self._sums[name], values * seconds
        known = np.isfinite(weighted)
        sums[slots, 0] += np.where(known, weighted, 0)
        sums[slots, 1] += np.where(known, seconds, 0)
