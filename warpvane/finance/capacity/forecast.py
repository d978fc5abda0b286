"""Possible futures of one pool's hourly demand: a level, a weekly cycle, and surprises like its past ones."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from detectors.arrays.columns import Bools, Floats, Ints
from warpvane.finance.capacity.level import Level
from warpvane.finance.capacity.weeks import WEEK_HOURS, weekly_cycle

# A weekly cycle can be told from chance only once it has come twice.
NEEDED_HOURS = 2 * WEEK_HOURS
HISTORY_HOURS = 12 * WEEK_HOURS
MAX_HORIZON_DAYS = 91
# The interval holds eight outcomes in ten.
QUANTILES = (0.1, 0.5, 0.9)
# An hour is a mean, and the last GPUs are scattered, so work waits before every GPU is allocated.
FULL_SHARE = 0.95

_FUTURES = 500
_CYCLE_HALF_LIFE_HOURS = 4 * WEEK_HOURS
_MEASURED_HOURS_A_DAY = 6
# Whether the cycle keeps its size when the level moves, as beside a steady job, or grows with it.
_CYCLE_POWERS = (1.0, 0.5, 0.0)
# In robust standard deviations: an hour that counts for less, and a day that is a holiday or a burst.
_ODD_HOUR, _ODD_DAY = 1.5, 3.5
_NEVER_ODD_SHARE = 0.02
# How often the last days, if they are odd, turn out to be the new level.
_ODD_END_LASTS = 0.25
_BLOCK_DAYS = 3


class _Fit(NamedTuple):
    power: float
    cycle: Floats
    # For each past hour: the cycle's size, and the cycle as the other weeks have it.
    scale: Floats
    unseen: Floats


def draw_futures(demand: Floats, full: Bools, hour_of_week: Ints, hours: int | None = None) -> Floats:
    """A row for each future, with a cell for each hour of `hour_of_week` past the end of `demand`.

    `demand` is NaN where it wasn't measured, and only a lower bound where the pool was `full`.
    The same history always gives the same futures, of which only the first `hours` need be worked out.
    """
    past, ahead = hour_of_week[: len(demand)], hour_of_week[len(demand) :]
    mean = max(float(np.nanmean(demand)), 1e-6)
    days_ahead, random = len(ahead) // 24 + 1, np.random.default_rng(0)
    level, surprise, wanted = _running_mean(demand), np.zeros(len(demand)), demand
    for _ in range(2):
        fit = _fit_cycle(wanted, level, mean, past, surprise)
        daily = _by_day(wanted - fit.scale * fit.unseen)
        model = Level(smoothed := _without_odd_days(daily), days_ahead)
        level = _by_hour(model.past(), len(demand))
        expected = level + fit.scale * fit.unseen
        wanted = np.where(full, np.maximum(demand, expected), demand)
        surprise = wanted - expected

    levels = model.futures(_FUTURES, random)
    lasts = random.random((_FUTURES, 1)) < _ODD_END_LASTS
    odd_end = float(np.nan_to_num(daily[-1] - smoothed[-1]))
    levels = np.maximum(levels + lasts * odd_end, 0)
    if hours is not None:
        # In whole blocks, or the last would draw other random numbers.
        ahead = ahead[: hours + -hours % (24 * _BLOCK_DAYS)]
    # A day's level is that of its middle.
    day, part = np.divmod((np.arange(len(ahead)) + 12.5) / 24, 1)
    day = day.astype(np.intp)
    levels = levels[:, day] * (1 - part) + levels[:, np.minimum(day + 1, days_ahead)] * part
    futures = levels + _scale(levels, mean, fit.power) * fit.cycle[ahead]
    # A larger pool has larger surprises, though not in proportion.
    relative = surprise / _scale(level, mean, 0.5)
    fading = _fading(relative, len(ahead))
    futures += _scale(levels, mean, 0.5) * np.sqrt(1 - fading**2) * _replayed(relative, past, ahead, random)
    futures += fading * (np.nan_to_num(surprise[-1]) - lasts * odd_end)
    bounded: Floats = np.maximum(futures[:, :hours], 0)
    return bounded


def _scale(level: Floats, mean: float, power: float) -> Floats:
    scale: Floats = np.maximum(level / mean, 0.05) ** power
    return scale


def _running_mean(demand: Floats) -> Floats:
    """Over a whole week, also at either end, so that the cycle drops out."""
    known = ~np.isnan(demand)
    sums, counts = (
        np.convolve(each, np.ones(WEEK_HOURS), "valid") for each in (np.nan_to_num(demand), known)
    )
    middles = np.flatnonzero(counts >= counts.max() / 2)
    return np.interp(np.arange(len(demand)), middles + WEEK_HOURS / 2, sums[middles] / counts[middles])


def _deviation(values: Floats) -> float:
    return 1.48 * float(np.nanmedian(np.abs(values))) + 1e-6


def _fit_cycle(demand: Floats, level: Floats, mean: float, hour_of_week: Ints, surprise: Floats) -> _Fit:
    recent = 0.5 ** (np.arange(len(demand))[::-1] / _CYCLE_HALF_LIFE_HOURS) * ~np.isnan(demand)
    odd = max(_ODD_HOUR * _deviation(surprise), _NEVER_ODD_SHARE * mean)
    weights = recent / np.fmax(np.abs(surprise) / odd, 1)
    fits = []
    for power in _CYCLE_POWERS:
        scale = _scale(level, mean, power)
        cycle, unseen = weekly_cycle((demand - level) / scale, weights * scale**2, hour_of_week)
        fits.append(_Fit(power, cycle, scale, unseen))
    return min(fits, key=lambda fit: np.nansum(recent * np.abs(demand - level - fit.scale * fit.unseen)))


def _by_day(hourly: Floats) -> Floats:
    """Means of 24 hours, counted back from the last."""
    days = np.pad(hourly, (-len(hourly) % 24, 0), constant_values=np.nan).reshape(-1, 24)
    counts = np.count_nonzero(~np.isnan(days), axis=1)
    enough = counts >= min(_MEASURED_HOURS_A_DAY, np.median(counts[counts > 0]))
    means: Floats = np.nansum(days, axis=1) / np.where(enough, counts, np.nan)
    return means


def _by_hour(daily: Floats, hours: int) -> Floats:
    return np.interp(np.arange(hours), hours - 12.5 - 24 * np.arange(len(daily))[::-1], daily)


def _without_odd_days(daily: Floats) -> Floats:
    """A median keeps a step, and drops what lasts three days or less."""
    known = np.flatnonzero(~np.isnan(daily))
    values, smoothed = daily[known], daily.copy()
    # The three days at either end take the nearest whole week's median, so that odd last days stand out.
    medians = np.pad(np.median(sliding_window_view(values, 7), axis=1), 3, "edge")
    # Two days apart, since a day is much like its neighbour.
    odd = np.abs(values - medians) > _ODD_DAY * _deviation(values[2:] - values[:-2]) / np.sqrt(2)
    smoothed[known[odd]] = medians[odd]
    return smoothed


def _fading(surprise: Floats, hours: int) -> Floats:
    """How much of the present surprise is left after each hour, going by those of the past."""
    fading, lags = np.zeros(hours), min(hours, WEEK_HOURS)
    if not np.isnan(surprise[-1]):
        centred = np.nan_to_num(surprise - np.nanmean(surprise))
        alike = np.correlate(np.pad(centred, (0, lags)), centred, "valid")
        fading[:lags] = np.minimum.accumulate(np.clip(alike[1:] / max(alike[0], 1e-12), 0, 1))
    return fading


def _replayed(surprise: Floats, past: Ints, ahead: Ints, random: np.random.Generator) -> Floats:
    """Stretches of past surprises, each from the same time of day, and mostly from the same kind of day."""
    known = np.flatnonzero(~np.isnan(surprise))
    replayed, hours = np.empty((_FUTURES, len(ahead))), 24 * _BLOCK_DAYS
    weeks = len(known) / WEEK_HOURS
    for start in range(0, len(ahead), hours):
        apart = (past[known] - ahead[start]) % WEEK_HOURS
        # The same weekday suits best, but a few weeks have too few of them.
        chances = (apart % 24 == 0) * np.where(apart == 0, weeks, 1) + 1e-9
        firsts = random.choice(known, (_FUTURES, 1), p=chances / chances.sum())
        places = firsts + np.arange(min(hours, len(ahead) - start))
        block = surprise[np.where(places < len(surprise), places, places - len(surprise) // 24 * 24)]
        gaps = np.isnan(block)
        block[gaps] = surprise[random.choice(known, np.count_nonzero(gaps))]
        replayed[:, start : start + hours] = block
    return replayed


def first_full_hours(futures: Floats, full_gpus: float) -> Floats:
    """For each future, the first hour with that much demand; infinite where there is none."""
    full = futures >= full_gpus
    return np.where(full.any(axis=1), full.argmax(axis=1), np.inf)
