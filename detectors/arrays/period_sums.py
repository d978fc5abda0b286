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
        # Worked out once for all the incidents that are described before the sums change.
        self._means: dict[str, Floats] = {}

    def grow(self, capacity: int) -> None:
        if (added := capacity - self._capacity) > 0:
            self._sums = {name: np.pad(sums, ((0, added), (0, 0))) for name, sums in self._sums.items()}
            self._capacity, self._means = capacity, {}

    def reset(self, slots: Ints | list[int] | slice) -> None:
        self._means.clear()
        for sums in self._sums.values():
            sums[slots] = 0

    def save(self) -> Section:
        return self._sums

    def restore(self, saved: Section) -> None:
        self._sums, self._means = dict(saved), {}

    def add(self, slots: Ints, figures: Figures, covered_s: Floats) -> None:
        seconds = covered_s[slots]
        for name, figure in figures.items():
            if isinstance(figure, Weighted):
                self._add(name, slots, figure.values[slots], seconds * figure.shares[slots])
            else:
                self._add(name, slots, figure[slots], seconds)

    def recall(self, slots: list[int], means: Mapping[str, float], lasted_s: float) -> None:
        """Starts from the means that an open incident reports."""
        self.reset(slots)
        for name, mean in means.items():
            self._add(name, np.array(slots, np.intp), np.full(len(slots), mean), lasted_s)

    def mean(self, name: str, slots: Ints) -> float:
        total, seconds = np.add.reduce(self._sums[name].take(slots, axis=0)).tolist()
        return float(total / seconds) if seconds else np.nan

    def means(self, name: str) -> Floats:
        if name not in self._means:
            totals, seconds = self._sums[name].T
            self._means[name] = totals / np.where(seconds, seconds, np.nan)
        return self._means[name]

    def _add(self, name: str, slots: Ints, values: Floats, seconds: Floats | float) -> None:
        if name not in self._sums:
            self._sums[name] = np.zeros((self._capacity, 2))
        sums, weighted = self._sums[name], values * seconds
        known = np.isfinite(weighted)
        self._means.pop(name, None)
        sums[:, 0][slots] += np.where(known, weighted, 0)
        sums[:, 1][slots] += np.where(known, seconds, 0)
