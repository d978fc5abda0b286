"""Hours of the week by the local clock, and the part of demand that repeats with them."""

from datetime import tzinfo
from functools import lru_cache

import numpy as np

from detectors.arrays.columns import Floats, Ints
from schemas.clock import HOUR_MS, to_datetime

WEEK_HOURS = 168
_HOURS = np.arange(WEEK_HOURS)
# From coarse to fine: the hour of the day, that on weekdays and at weekends, the day, and each hour alone.
_GROUPINGS = (_HOURS % 24, _HOURS % 24 + 24 * (_HOURS >= 120), _HOURS // 24, _HOURS)


@lru_cache(maxsize=8192)
def _hour_of_week(at_ms: int, zone: tzinfo) -> int:
    local = to_datetime(at_ms).astimezone(zone)
    return 24 * local.weekday() + local.hour


def hours_of_week(start_ms: int, hours: int, zone: tzinfo) -> Ints:
    """Monday's first hour is 0. Where the clocks change, one is left out or comes twice."""
    return np.array([_hour_of_week(start_ms + hour * HOUR_MS, zone) for hour in range(hours)], np.intp)


def weekly_cycle(values: Floats, weights: Floats, hour_of_week: Ints) -> tuple[Floats, Floats]:
    """The 168 hours' pattern, and for each value what the other weeks would have predicted.

    Each grouping counts only as far as it predicts weeks that it hasn't seen, so noise makes no pattern.
    """
    week = np.arange(len(values))[::-1] // WEEK_HOURS
    weeks = int(week[0]) + 1
    # A row for each week that is left out, and a last one that has them all.
    cells, size = week * WEEK_HOURS + hour_of_week, (weeks + 1) * WEEK_HOURS
    values = np.where(weights > 0, values, 0)
    own = (np.bincount(cells, each, size).reshape(-1, WEEK_HOURS) for each in (weights * values, weights))
    sums, counts = (each.sum(axis=0) - each for each in own)
    cycles = np.zeros((weeks + 1, WEEK_HOURS))
    for grouping in _GROUPINGS:
        members = (grouping[:, None] == grouping).astype(float)
        means = (sums - counts * cycles) @ members / np.maximum(counts @ members, 1e-6)
        left, offered = values - cycles.flat[cells], means.flat[cells]
        cycles += means * np.clip(
            (weights * left) @ offered / max((weights * offered) @ offered, 1e-12), 0, 1
        )
    return cycles[-1], cycles.flat[cells]
