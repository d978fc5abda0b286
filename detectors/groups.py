"""Statistics over groups of GPUs, handed back to each member. Group -1 is no group."""

from typing import NamedTuple

import numpy as np

from detectors.columns import Bools, Floats, Ints


class GroupStats(NamedTuple):
    """For each GPU, over the members of its group that have a value. NaN where none has."""

    size: Floats
    lower_median: Floats
    upper_median: Floats
    highest: Floats

    @property
    def median(self) -> Floats:
        return (self.lower_median + self.upper_median) / 2


def group_stats(values: Floats, groups: Ints) -> GroupStats:
    members = np.flatnonzero((groups >= 0) & ~np.isnan(values))
    if not len(members):
        nothing = np.full(len(groups), np.nan)
        return GroupStats(np.zeros(len(groups)), nothing, nothing, nothing)
    member_groups, member_values = groups[members], values[members]
    # The NaN at the end is what empty groups, and group -1, look up.
    ordered = np.append(member_values[np.lexsort((member_values, member_groups))], np.nan)
    sizes = np.bincount(member_groups, minlength=groups.max(initial=-1) + 2)
    size, first = sizes[groups], (np.cumsum(sizes) - sizes)[groups]
    positions = np.where(size > 0, first + np.array([(size - 1) // 2, size // 2, size - 1]), -1)
    return GroupStats(size.astype(np.float64), *ordered[positions])


def group_count(mask: Bools, groups: Ints) -> Ints:
    counts = np.bincount(groups[mask & (groups >= 0)], minlength=groups.max(initial=-1) + 2)
    return counts[groups]


def group_mean(values: Floats, groups: Ints) -> Floats:
    known = (groups >= 0) & ~np.isnan(values)
    counts = group_count(known, groups)
    sums = np.bincount(groups[known], values[known], groups.max(initial=-1) + 2)[groups]
    return sums / np.where(counts > 0, counts, np.nan)


def group_highest(values: Floats, groups: Ints) -> Floats:
    highest = np.full(groups.max(initial=-1) + 2, np.nan)
    np.fmax.at(highest, groups[groups >= 0], values[groups >= 0])
    return highest[groups]


def share_of_job_loss(slowdown: Floats, suspect: Bools, groups: Ints) -> Floats:
    """Ranks move at the pace of the slowest, so the whole group loses its slowdown, once.

    The loss is in GPUs, and is divided among the suspects so that summing them gives the job's.
    """
    if not suspect.any():
        return np.zeros(len(groups))
    worst = group_stats(np.where(suspect, slowdown, np.nan), groups)
    ranks = group_count(groups >= 0, groups)
    return np.where(suspect & (worst.size > 0), ranks * worst.highest / np.maximum(worst.size, 1), 0.0)
