"""One pool's past, hour by hour, in GPUs. An hour that wasn't measured is NaN, never 0."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Floats
from schemas.clock import HOUR_MS
from sinks.ledger.pool_hours import PoolHour
from warpvane.finance.capacity.weeks import WEEK_HOURS

# GPUs whose allocation is unknown are taken to be like the rest, as long as they are no more than this.
_MOST_UNKNOWN_SHARE = 0.25
# An autoscaled pool shrinks on this many days in two weeks, and is often well below its largest.
_SHRINKING_DAYS, _SMALLER_SHARE, _FOLLOWS = 3, 0.25, 0.6
# Nodes that really have no pool book this much, in this part of their hours. New ones book only seconds.
_REAL_GPUS, _REAL_SHARE = 0.5, 0.1


class PoolHistory(NamedTuple):
    pool: str
    model: str
    start_ms: int
    # Allocated GPUs, whether or not they worked.
    demand: Floats
    # GPUs that are known to have done no work, allocated or free.
    resting: Floats
    usable: Floats
    unavailable: Floats

    @property
    def end_ms(self) -> int:
        return self.start_ms + len(self.demand) * HOUR_MS

    @property
    def measured_hours(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.demand)))

    @property
    def gpus(self) -> float:
        """The pool's largest size in the last day, less what was usually drained or broken."""
        if not len(day := np.flatnonzero(~np.isnan(self.usable))[-24:]):
            return 0.0
        return float((self.usable + self.unavailable)[day].max() - np.median(self.unavailable[day]))

    def without_trailing_gap(self) -> "PoolHistory":
        """A node that is silent now is booked only when it returns, so the last hours can lack their GPUs."""
        if self.follows_demand:
            return self
        short = self.usable + self.unavailable < (1 - _MOST_UNKNOWN_SHARE) * self.gpus
        trailing = np.logical_and.accumulate(short[::-1])[::-1]
        return self._replace(demand=np.where(trailing, np.nan, self.demand))

    @property
    def follows_demand(self) -> bool:
        """Whether the pool is autoscaled. Losing a spot node now and then, or only growing, doesn't count."""
        sizes, demand = (self.usable + self.unavailable)[-2 * WEEK_HOURS :], self.demand[-2 * WEEK_HOURS :]
        shrinking_days = len(np.unique(np.flatnonzero(np.diff(sizes) <= -0.5) // 24))
        known = ~np.isnan(demand)
        sizes, demand = sizes[known], demand[known]
        if shrinking_days < _SHRINKING_DAYS or not (len(demand) and demand.std() and sizes.std()):
            return False
        often_smaller = np.mean(sizes < 0.95 * np.quantile(sizes, 0.95)) >= _SMALLER_SHARE
        return bool(often_smaller and np.corrcoef(sizes, demand)[0, 1] >= _FOLLOWS)


def _without_unnamed_pools(grids: Mapping[tuple[str, str], Floats]) -> dict[tuple[str, str], Floats]:
    """Time is booked to no pool until a node's pool is known. A model's only pool inherits that time."""
    kept = dict(grids)
    if not (named := [key for key in grids if key[0]]):
        return kept
    for model in [model for pool, model in grids if not pool]:
        successors = [key for key in named if key[1] == model]
        # The last row is a part of another.
        gpus = grids["", model][:-1].sum(axis=0)
        if successors:
            named_hours = len(gpus) - min(int(grids[key].any(axis=0).argmax()) for key in successors)
            # Nodes may get their names one by one, so only the later half of that time tells.
            is_real = np.mean(gpus[-min(named_hours // 2 or 1, WEEK_HOURS) :] >= _REAL_GPUS) >= _REAL_SHARE
        else:
            is_real = gpus.max() >= _REAL_GPUS
        if not is_real:
            unnamed = kept.pop(("", model))
            if len(successors) == 1:
                kept[successors[0]] = kept[successors[0]] + unnamed
    return kept


def histories(
    pools: Mapping[tuple[str, str], Sequence[PoolHour]],
    empty_spans_ms: Iterable[tuple[int, int]],
    since_ms: int,
    last_hour_ms: int,
) -> Iterator[PoolHistory]:
    """Of one cluster's pools, without those that have had no GPU for a week.

    `last_hour_ms` is still being booked, so they end where it begins. In `empty_spans_ms` the cluster had no
    GPU node.
    """
    hours = (last_hour_ms - since_ms) // HOUR_MS + 1
    grids = {}
    for key, rows in sorted(pools.items()):
        cells = np.array(rows, np.int64)
        grids[key] = np.zeros((cells.shape[1] - 1, hours))
        grids[key][:, (cells[:, 0] - since_ms) // HOUR_MS] = np.maximum(cells[:, 1:].T, 0) / HOUR_MS
    # A pool with no rows has scaled to zero only if the rest of its cluster reported, or had no nodes either.
    reported = np.any([np.zeros(hours), *(grid.any(axis=0) for grid in grids.values())], axis=0)
    starts_ms = since_ms + np.arange(hours) * HOUR_MS
    for from_ms, until_ms in empty_spans_ms:
        # Nodes also leave after a week of silence, which says nothing of demand.
        if until_ms - from_ms < WEEK_HOURS * HOUR_MS:
            reported |= (starts_ms >= from_ms) & (starts_ms + HOUR_MS <= until_ms)
    reported = np.pad(reported, 1)
    # An hour beside a gap in the data, the first hour included, was booked only in part.
    whole = np.where(reported[:-2] & reported[1:-1] & reported[2:], 1, np.nan)
    for (pool, model), grid in _without_unnamed_pools(grids).items():
        if not grid[:, -WEEK_HOURS:].any():
            continue
        first = min(int(grid.any(axis=0).argmax()) + 1, hours - 1)
        busy, idle, unmeasured, free, unavailable, held_unmeasured = (grid * whole)[:, first:-1]
        held_unmeasured = np.minimum(held_unmeasured, unmeasured)
        held, unknown = busy + idle + held_unmeasured, unmeasured - held_unmeasured
        usable = held + free + unknown
        measured = np.where(unknown <= _MOST_UNKNOWN_SHARE * usable, 1, np.nan)
        demand = measured * held * (1 + unknown / np.maximum(held + free, 1e-9))
        start_ms = since_ms + first * HOUR_MS
        resting = measured * (idle + free)
        yield PoolHistory(pool, model, start_ms, demand, resting, usable, unavailable).without_trailing_gap()
