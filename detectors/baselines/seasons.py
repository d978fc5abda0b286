"""The range in which a workload's load is expected at this hour."""

from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints
from detectors.baselines.table import HOURS, SEASONAL, Baselines, Quantity, hour_of, is_weekend
from schemas.clock import DAY_MS, HOUR_MS

# Two days of that hour, less their gaps.
_TRUSTED_AFTER_S = 6000
# Traffic is lowest a few hours after midnight.
_TROUGH_H, _CLEAR_TROUGH = 3, 1.2
# Before its first weekend, a workload's low may be this much of a weekday's.
_UNSEEN_WEEKEND = 0.4


class Band(NamedTuple):
    """A row for each slot, and a column for each of `SEASONAL`. NaN where too little has been seen."""

    expected: Floats
    low: Floats
    high: Floats
    deviation: Floats


def hourly_band(baselines: Baselines, slots: Ints, time_ms: int) -> Band:
    """The band spans the adjacent hours, so that neither a late start nor a change of clocks is a shift."""
    mean, deviation, learned_s = (
        each[slots].reshape(-1, len(SEASONAL), HOURS).astype(np.float64)
        for each in (baselines.hourly.mean, baselines.hourly.deviation, baselines.hourly.learned_s)
    )
    hour = hour_of(time_ms)
    nearby_hours = [hour // 24 * 24 + (hour + step) % 24 for step in (-1, 0, 1)]
    # Hours are counted in UTC, so near the weekend's edges it may be the other kind of day where users are.
    seen = np.where(learned_s > 0, mean, np.nan)
    other = [(each + 24) % HOURS for each in nearby_hours]
    either = np.where(_may_be_other_day(seen[:, Quantity.utilization_pct, :24], time_ms), 1, np.nan)[
        :, None, None
    ]
    near = np.concatenate([seen[..., nearby_hours], seen[..., other] * either], axis=2)
    low, high = np.fmin.reduce(near, axis=2), np.fmax.reduce(near, axis=2)
    if hour < 24:
        low = np.where((learned_s[..., other[1]] == 0) & (either[..., 0] == 1), _UNSEEN_WEEKEND * low, low)
    # A few days understate how much one hour varies, so no hour counts as steadier than the average one.
    typical = (deviation * learned_s).sum(axis=2) / np.maximum(learned_s.sum(axis=2), 1)
    trusted = np.where(learned_s[..., hour] >= _TRUSTED_AFTER_S, 1.0, np.nan)
    return Band(
        mean[..., hour] * trusted, low * trusted, high * trusted, np.maximum(deviation[..., hour], typical)
    )


def _may_be_other_day(weekday_pct: Floats, time_ms: int) -> Bools:
    """The daily trough tells the users' time zone, roughly. With no trough it could be any."""
    rises = weekday_pct.max(axis=1) >= _CLEAR_TROUGH * weekday_pct.min(axis=1)
    midnight_h = (np.nan_to_num(weekday_pct).argmin(axis=1) - _TROUGH_H + 12) % 24 - 12
    local_ms, doubt_ms = time_ms - rises * midnight_h * HOUR_MS, np.where(rises, 6, 12) * HOUR_MS
    other: Bools = is_weekend(local_ms - doubt_ms) != is_weekend(time_ms)
    other |= is_weekend(local_ms + doubt_ms) != is_weekend(time_ms)
    return other


def all_day_band(baselines: Baselines, slots: Ints, after_s: float) -> Band:
    means, cells = baselines.all_day, np.s_[slots, : len(SEASONAL)]
    expected = np.where(means.learned_s[cells] >= after_s, means.mean[cells], np.nan)
    return Band(expected, expected, expected, means.deviation[cells])


def days_seen(baselines: Baselines) -> Floats:
    days: Floats = baselines.hourly.learned_s[:, :HOURS].sum(axis=1) * 1000 / DAY_MS
    return days
