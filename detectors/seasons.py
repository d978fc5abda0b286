"""The range in which a workload's load is expected at this hour."""

from typing import NamedTuple

import numpy as np

from detectors.baselines import HOURS, SEASONAL, Baselines, hour_of
from detectors.columns import Floats
from schemas.clock import DAY_MS, HOUR_MS

# Two days of that hour, less their gaps.
_TRUSTED_AFTER_S = 6000
# Anywhere on Earth, local midnight is within this of UTC's.
_ZONE_MS = 12 * HOUR_MS
# Before its first weekend, a workload's low may be this much of a weekday's.
_UNSEEN_WEEKEND = 0.4


class Band(NamedTuple):
    """A row for each baseline, and a column for each of `SEASONAL`. NaN where too little has been seen."""

    usual: Floats
    low: Floats
    high: Floats
    deviation: Floats


def hourly_band(baselines: Baselines, time_ms: int) -> Band:
    """It spans the hours on either side, so that neither a late start nor a change of clocks is a shift."""
    mean, deviation, learned_s = (
        each.reshape(-1, len(SEASONAL), HOURS).astype(np.float64)
        for each in (baselines.hourly.mean, baselines.hourly.deviation, baselines.hourly.learned_s)
    )
    hour = hour_of(time_ms)
    around = [hour // 24 * 24 + (hour + step) % 24 for step in (-1, 0, 1)]
    # Hours are counted in UTC, so near the weekend's edges it may be the other kind of day where users are.
    other = []
    if any(hour_of(time_ms + step) // 24 != hour // 24 for step in (-_ZONE_MS, _ZONE_MS)):
        other = [(each + 24) % HOURS for each in around]
    seen = np.where(learned_s > 0, mean, np.nan)
    low, high = (
        np.fmin.reduce(seen[..., around + other], axis=2),
        np.fmax.reduce(seen[..., around + other], axis=2),
    )
    if other and hour < 24:
        low = np.where(learned_s[..., other[1]] > 0, low, _UNSEEN_WEEKEND * low)
    # A few days understate how much one hour varies, so no hour counts as steadier than the average one.
    typical = (deviation * learned_s).sum(axis=2) / np.maximum(learned_s.sum(axis=2), 1)
    trusted = np.where(learned_s[..., hour] >= _TRUSTED_AFTER_S, 1.0, np.nan)
    return Band(
        mean[..., hour] * trusted, low * trusted, high * trusted, np.maximum(deviation[..., hour], typical)
    )


def all_day_band(baselines: Baselines, after_s: float) -> Band:
    levels = baselines.all_day
    usual = np.where(levels.learned_s >= after_s, levels.mean, np.nan)[:, : len(SEASONAL)]
    return Band(usual, usual, usual, levels.deviation[:, : len(SEASONAL)])


def days_seen(baselines: Baselines) -> Floats:
    days: Floats = baselines.hourly.learned_s[:, :HOURS].sum(axis=1) * 1000 / DAY_MS
    return days
