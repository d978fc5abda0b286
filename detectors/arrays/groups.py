"""Statistics over groups of GPUs, handed back to each member. Group -1 is no group."""

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints, where_true

# From about here, two of numpy's vectorised sorts beat its one sort by two keys.
_MANY_GPUS = 400


class GroupStats:
    """For each GPU, over the members of its group that have a value. NaN where none has."""

    def __init__(self, values: Floats, groups: Ints) -> None:
        bins = _bins(groups)
        totals, sizes = np.bincount(bins), np.bincount(bins, values == values).astype(np.intp)
        # A group's missing values come last, so one that has no others finds NaN at its start.
        self._ordered: Floats = values[_by_bin_and_value(bins, values)]
        self._ordered[: totals[0]], sizes[0] = np.nan, 0
        self._first: Ints = (totals.cumsum() - totals)[bins]
        self.size: Ints = sizes[bins]

    @property
    def lower_median(self) -> Floats:
        return self._ordered.take(self._first + (np.maximum(self.size - 1, 0) >> 1))

    @property
    def upper_median(self) -> Floats:
        return self._ordered.take(self._first + (self.size >> 1))

    @property
    def median(self) -> Floats:
        return (self.lower_median + self.upper_median) / 2

    def median_of_others(self, values: Floats) -> Floats:
        """Leaves out each GPU's own value. `values` are those that were given."""
        others = self.size - ~np.isnan(values)
        middles = []
        for rank in (np.maximum(others - 1, 0) >> 1, np.maximum(others, 0) >> 1):
            # From a GPU's own place on, the others are one further along.
            is_past = self._ordered.take(self._first + rank, mode="clip") >= values
            middles.append(self._ordered.take(self._first + rank + is_past, mode="clip"))
        return np.where(others > 0, (middles[0] + middles[1]) / 2, np.nan)

    @property
    def highest(self) -> Floats:
        return self._ordered.take(self._first + np.maximum(self.size - 1, 0))


def _bins(groups: Ints) -> Ints:
    """Bin 0 is for GPUs in no group."""
    bins: Ints = np.add(groups, 1, dtype=np.intp)
    return bins


def _by_bin_and_value(bins: Ints, values: Floats) -> Ints:
    if len(values) < _MANY_GPUS:
        return np.lexsort((values, bins))
    # A single NaN would make the first sort take its slow path.
    by_value = np.fmin(values, np.inf).argsort()
    keys = bins[by_value] << 32 | np.arange(len(values))
    keys.sort()
    return by_value.take(keys & 0xFFFFFFFF)


def group_count(mask: Bools, groups: Ints) -> Floats:
    counts = np.bincount(bins := _bins(groups), mask).astype(np.float64, copy=False)
    counts[0] = 0
    return counts[bins]


def group_mean(values: Floats, groups: Ints) -> Floats:
    known, bins = values == values, _bins(groups)
    counts = group_count(known, groups)
    return np.bincount(bins, np.where(known, values, 0))[bins] / np.where(counts, counts, np.nan)


def group_highest(values: Floats, groups: Ints) -> Floats:
    """Of values that are not below zero; 0 for a GPU in no group."""
    bins = _bins(groups)
    highest = np.zeros(np.maximum.reduce(bins) + 1)
    np.maximum.at(highest, bins, values)
    highest[0] = 0
    return highest[bins]


def in_groups_with(mask: Bools, groups: Ints) -> Ints:
    """The slots of the groups that have any such GPU. Sorting only those costs a large cluster far less."""
    return where_true(group_count(mask, groups) > 0 if np.count_nonzero(mask) else mask)


def is_below_highest(values: Floats, groups: Ints, share: float = 1) -> Bools:
    """Only such a GPU can be under that share of its group's median."""
    return values < share * group_highest(np.fmax(values, 0), groups)


def upper_median_in(slots: Ints, values: Floats, groups: Ints) -> Floats:
    """For slots that make up whole groups; NaN for all others."""
    medians = np.full(len(values), np.nan)
    if len(slots):
        medians[slots] = GroupStats(values[slots], groups[slots]).upper_median
    return medians


def share_of_job_loss(slowdown: Floats, suspect: Bools, groups: Ints) -> Floats:
    """Ranks move at the pace of the slowest, so the whole group loses its slowdown, once.

    The loss is in GPUs, and is divided among the suspects so that summing them gives the job's.
    """
    if not np.count_nonzero(suspect):
        return np.zeros(len(groups))
    worst = GroupStats(np.where(suspect, slowdown, np.nan), groups)
    ranks = group_count(groups >= 0, groups)
    return np.where(suspect & (worst.size > 0), ranks * worst.highest / np.maximum(worst.size, 1), 0.0)
