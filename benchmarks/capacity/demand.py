"""Made-up hourly demand for a pool: services that scale with traffic, and jobs that arrive and end.

It knows nothing of the forecaster. Jobs are simulated one by one, so its noise is lumpy and lasts.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from detectors.arrays.columns import Floats
from schemas.clock import HOUR_MS, to_datetime, to_ms

WEEK = 168
_ZONES = ("America/New_York", "Europe/Berlin", "Asia/Kolkata", "Australia/Sydney", "UTC")
_YEAR_START_MS = to_ms(datetime(2026, 1, 1, tzinfo=UTC))


class Pool:
    """The forecast is made at hour `now`. Shapes change the fields, and `play` then works out the demand."""

    def __init__(self, random: np.random.Generator, past_hours: int, hours_ahead: int) -> None:
        self.random, self.now, self.hours = random, past_hours, past_hours + hours_ahead
        self.zone = ZoneInfo(_ZONES[random.integers(len(_ZONES))])
        self.start_ms = _YEAR_START_MS + int(random.integers(365 * 24)) * HOUR_MS
        self.hour = np.arange(self.hours)
        self.gpus = float(np.exp(random.uniform(np.log(32), np.log(1024))))
        self.serving_share = random.uniform(0.3, 0.9)
        self.night, self.weekend = random.uniform(0.25, 0.7), random.uniform(0.3, 0.8)
        self.clock = self.zone
        self.factor: Floats = np.ones(self.hours)
        self.added: Floats = np.zeros(self.hours)
        self.days_off = np.zeros(self.hours, bool)
        self.measured = np.ones(self.hours, bool)
        self.noise = 1.0
        # The part of the last weeks' hours in which it is full.
        self.full_share = 0.0

    def _wander(self, size: float, lasts_hours: float) -> Floats:
        memory = np.exp(-np.arange(int(5 * lasts_hours)) / lasts_hours)
        shocks = self.random.normal(0, size / np.linalg.norm(memory), self.hours + len(memory) - 1)
        return np.exp(self.noise * np.convolve(shocks, memory, "valid"))

    def jobs(self, gpus: Floats, sizes: Floats, median_hours: float) -> Floats:
        """Arrivals that would hold `gpus` on average. They begin early, so that the start isn't empty."""
        early, mean_hours = 4 * WEEK, median_hours * np.exp(0.5)
        rates = np.concatenate([np.full(early, gpus[:WEEK].mean()), gpus]) / (sizes.mean() * mean_hours)
        starts = np.repeat(np.arange(len(rates)), self.random.poisson(rates))
        ends = starts + np.ceil(self.random.lognormal(np.log(median_hours), 1, len(starts))).astype(int)
        held = self.random.choice(sizes, len(starts))
        changes = np.bincount(starts, held, len(rates)) - np.bincount(ends, held, len(rates))[: len(rates)]
        return np.cumsum(changes)[early:]

    def play(self) -> Floats:
        local = [
            to_datetime(self.start_ms + hour * HOUR_MS).astimezone(self.clock) for hour in range(self.hours)
        ]
        hour, day = np.array([(each.hour, each.weekday()) for each in local]).T
        awake = np.exp(
            self.random.uniform(1, 3) * (np.cos((hour - self.random.uniform(11, 17)) * np.pi / 12) - 1)
        )
        rhythm = (self.night + (1 - self.night) * awake) * np.where(
            (day >= 5) | self.days_off, self.weekend, 1
        )
        wanted = self.gpus * self.factor * rhythm / rhythm.mean()
        serving = self.serving_share * wanted * self._wander(0.05, 4) * self._wander(0.04, 72)
        sizes = np.array([1.0, 1, 1, 2, 4, 8])
        jobs = self.jobs((1 - self.serving_share) * wanted, sizes, self.random.uniform(2, 12))
        demand: Floats = np.maximum(np.ceil(serving) + jobs + self.added, 0)
        return demand


class Played(NamedTuple):
    pool: Pool
    # What was wanted, whether or not it fitted, and what the ledger saw of the past.
    demand: Floats
    seen: Floats
    size: float


def _daily(pool: Pool) -> None:
    pool.weekend = 1


def _weekly(pool: Pool) -> None:
    """Office hours, and one large job each week."""
    start, hours = pool.random.integers(WEEK), pool.random.integers(3, 12)
    pool.added = np.round(0.3 * pool.gpus) * ((pool.hour - start) % WEEK < hours)


def _clockwork(pool: Pool) -> None:
    """Every week is like the last, which is the best case for copying it."""
    _weekly(pool)
    pool.serving_share, pool.noise = 1, 0.1


def _other_clock(pool: Pool) -> None:
    """Its users change their clocks on other days than the billing time zone does."""
    pool.clock = ZoneInfo(_ZONES[(_ZONES.index(pool.zone.key) + 1) % len(_ZONES)])


def _growth(pool: Pool) -> None:
    pool.factor = (1 + pool.random.uniform(0.015, 0.06)) ** ((pool.hour - pool.now) / WEEK)


def _decline(pool: Pool) -> None:
    pool.factor = (1 - pool.random.uniform(0.015, 0.06)) ** ((pool.hour - pool.now) / WEEK)


def _levelling_off(pool: Pool) -> None:
    middle = pool.now + pool.random.uniform(-4, 1) * WEEK
    pool.factor = 0.6 + 0.8 / (1 + np.exp((middle - pool.hour) / (1.5 * WEEK)))


def _shift(pool: Pool, at: float) -> None:
    """More or less of everything, or one steady job that comes or goes."""
    size, later = pool.random.uniform(0.2, 0.6), pool.hour >= at
    raised = later if pool.random.random() < 0.5 else ~later
    if pool.random.random() < 0.5:
        pool.factor = 1 + size * raised
    else:
        pool.added = np.round(size * pool.gpus) * raised


def _past_shift(pool: Pool) -> None:
    _shift(pool, pool.now - pool.random.uniform(1, 21) * 24)


def _coming_shift(pool: Pool) -> None:
    _shift(pool, pool.now + pool.random.uniform(0, 21) * 24)


def _bursts(pool: Pool) -> None:
    sizes = np.round(pool.gpus * np.array([0.2, 0.4, 0.6]))
    pool.added = pool.jobs(np.full(pool.hours, 0.15 * pool.gpus), sizes, 20)


def _long_jobs(pool: Pool) -> None:
    """Training runs of days to weeks, and hardly a cycle."""
    sizes, pool.gpus = np.round(pool.gpus * np.array([0.06, 0.12, 0.25])), 0.1 * pool.gpus
    pool.added = pool.jobs(np.full(pool.hours, 9 * pool.gpus), sizes, 120)


def _holidays(pool: Pool) -> None:
    for _ in range(max(pool.hours // (4 * WEEK), 1)):
        start = pool.random.integers(pool.hours)
        pool.days_off[start : start + 24 * pool.random.choice([1, 1, 2, 4, 9])] = True


def _gaps(pool: Pool) -> None:
    for start in pool.random.integers(pool.now, size=pool.now // WEEK):
        pool.measured[start : start + pool.random.choice([2, 6, 24, 72])] = False


def _saturation(pool: Pool) -> None:
    pool.factor = 1.02 ** ((pool.hour - pool.now) / WEEK)
    pool.full_share = pool.random.uniform(0.1, 0.4)


SHAPES: dict[str, Callable[[Pool], None]] = {
    "Daily cycle": _daily,
    "Weekly cycle": _weekly,
    "Clockwork": _clockwork,
    "Users in another zone": _other_clock,
    "Growth": _growth,
    "Decline": _decline,
    "Growth that levels off": _levelling_off,
    "Recent level shift": _past_shift,
    "Coming level shift": _coming_shift,
    "Bursts of large jobs": _bursts,
    "Long training runs": _long_jobs,
    "Holidays": _holidays,
    "Gaps": _gaps,
    "Saturation": _saturation,
}


def simulate(shape: str, seed: int, past_weeks: tuple[int, int], hours_ahead: int) -> Played:
    random = np.random.default_rng([seed, *shape.encode()])
    pool = Pool(random, int(random.integers(past_weeks[0] * WEEK, past_weeks[1] * WEEK + 1)), hours_ahead)
    SHAPES[shape](pool)
    demand = pool.play()
    past = demand[: pool.now]
    size = float(np.quantile(past[-2 * WEEK :], 1 - pool.full_share)) if pool.full_share else np.inf
    return Played(pool, demand, np.where(pool.measured[: pool.now], np.minimum(past, size), np.nan), size)
