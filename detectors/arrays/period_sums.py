"""Each suspect GPU's figures, summed over the whole of its trouble, so that a sentence can give means."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints
from detectors.arrays.state import Section


class Weighted(NamedTuple):
    """A figure that covers only a share of its window, such as a mean over the busy samples."""

    values: Floats
    shares: Floats


Figures = Mapping[str, Floats | Weighted]
# Saved beside the figures.
_SLOTS = "(slots)"


class PeriodSums:
    """Few GPUs are suspect at once, so only those have a row."""

    def __init__(self) -> None:
        self._capacity = 0
        # In rising order.
        self._slots: Ints = np.empty(0, np.intp)
        # By figure, a row for each of those slots: its time-weighted sum, and the seconds in that.
        self._sums: dict[str, Floats] = {}
        # Worked out once for all the incidents that are described before the sums change.
        self._means: dict[str, Floats] = {}

    def grow(self, capacity: int) -> None:
        self._capacity, self._means = max(capacity, self._capacity), {}

    def reset(self, slots: Ints | list[int] | slice) -> None:
        if len(self._slots):
            wanted = (
                np.arange(*slots.indices(self._capacity)) if isinstance(slots, slice) else np.array(slots)
            )
            rows, _ = self._find(wanted)
            for sums in self._sums.values() if len(rows) else ():
                sums[rows] = 0
            self._means.clear()

    def save(self) -> Section:
        return {**self._sums, _SLOTS: self._slots}

    def restore(self, saved: Section) -> None:
        self._sums, self._means = {name: sums for name, sums in saved.items() if name != _SLOTS}, {}
        self._slots = saved[_SLOTS]

    def add(self, slots: Ints, figures: Figures, covered_s: Floats) -> None:
        """`slots` are all that are in trouble, in rising order. The others are forgotten."""
        self._keep_rows_for(slots)
        for name, figure in figures.items():
            seconds: Floats = covered_s[slots]
            if isinstance(figure, Weighted):
                values, seconds = figure.values, seconds * figure.shares[slots]
            else:
                values = figure
            totals, total_s = self._of(name).T
            known = np.isfinite(weighted := values[slots] * seconds)
            np.add(totals, weighted, out=totals, where=known)
            np.add(total_s, seconds, out=total_s, where=known)

    def recall(self, slots: list[int], means: Mapping[str, float], lasted_s: float) -> None:
        """Starts from the means that an open incident reports."""
        self._keep_rows_for(np.union1d(self._slots, own := np.array(slots, np.intp)))
        self.reset(own)
        rows, _ = self._find(own)
        for name, mean in means.items():
            self._of(name)[rows] = (mean * lasted_s, lasted_s) if np.isfinite(mean) else 0

    def mean(self, name: str, slots: Ints) -> float:
        total, seconds = np.add.reduce(self._sums[name].take(self._find(slots)[0], axis=0)).tolist()
        return float(total / seconds) if seconds else np.nan

    def means(self, name: str) -> Floats:
        """By slot."""
        if name not in self._means:
            totals, seconds = self._sums[name].T
            self._means[name] = np.full(self._capacity, np.nan)
            self._means[name][self._slots] = totals / np.where(seconds, seconds, np.nan)
        return self._means[name]

    def _of(self, name: str) -> Floats:
        if name not in self._sums:
            self._sums[name] = np.zeros((len(self._slots), 2))
        return self._sums[name]

    def _find(self, slots: Ints) -> tuple[Ints, Bools]:
        """The rows of those slots that have one, and which slots those are."""
        if not len(self._slots):
            return self._slots, np.zeros(len(slots), bool)
        rows = self._slots.searchsorted(slots)
        found = self._slots.take(rows, mode="clip") == slots
        return rows[found], found

    def _keep_rows_for(self, slots: Ints) -> None:
        self._means.clear()
        if slots.tobytes() != self._slots.tobytes():
            rows, found = self._find(slots)
            before, self._sums, self._slots = self._sums, {}, slots
            for name, sums in before.items():
                self._of(name)[found] = sums[rows]
