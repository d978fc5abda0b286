"""Where demand stands and where it is heading, from one number a day.

A few weeks can't tell growth from a step, a drift or a long burst. So each is a Gaussian model of its own,
and the futures are drawn from all of them, as often as each explains the past.
"""

from functools import lru_cache
from itertools import product

import numpy as np

from detectors.arrays.columns import Floats

# Sizes are in units of the days' own scatter, which is estimated for each model.
# How much of a day's scatter is left the next day.
_CARRY_OVERS = (0.1, 0.5, 0.8)
# A day's random change of level, and a day's steady growth, each with how likely it is beforehand.
_DRIFTS = ((0.02, 0.7), (0.2, 0.15), (0.8, 0.15))
_GROWTHS = ((0.0, 0.5), (0.15, 0.35), (0.6, 0.15))
# Growth itself changes by its own size in about this long.
_GROWTH_LASTS_DAYS = 800
_STEP_SIZE, _STEP_EVERY_DAYS = 6.0, 150
# Steps to come, such as a team that arrives or leaves, as a part of the level.
_COMING_STEP_SHARE = 0.25
# A new pool's first weeks would otherwise compound without end.
_MOST_GROWTH = 4
_MODELS = list(product(_CARRY_OVERS, _DRIFTS, _GROWTHS))


@lru_cache(maxsize=4)
def _covariances(past_days: int, days: int) -> tuple[Floats, Floats]:
    """For each model, of the level over all days, and of the scatter around it over the past ones."""
    day = np.arange(days, dtype=float)
    early, late = np.minimum.outer(day, day), np.maximum.outer(day, day)
    growing = np.outer(day, day) + early**2 * (3 * late - early) / (6 * _GROWTH_LASTS_DAYS)
    apart = (late - early)[:past_days, :past_days]
    return (
        np.array([1e4 + drift**2 * early + growth**2 * growing for _, (drift, _), (growth, _) in _MODELS]),
        np.array([carry_over**apart for carry_over, _, _ in _MODELS]),
    )


class Level:
    """`daily` is NaN for a day that wasn't measured."""

    def __init__(self, daily: Floats, days_ahead: int) -> None:
        # Imported late, so that the dashboard starts without it.
        from scipy import linalg, special

        self._days, self._known = len(daily), np.flatnonzero(~np.isnan(daily))
        known, gpus = self._known, np.maximum(daily[self._known], 0)
        # Growth compounds, but a plain logarithm would make an empty day infinitely odd.
        self._mean = max(float(gpus.mean()), 1e-6)
        self._values = values = np.log((1 + gpus / self._mean) / 2)
        self._levels, scatter = _covariances(self._days, self._days + days_ahead)
        covariance = (self._levels[:, : self._days, : self._days] + scatter)[:, known][:, :, known]
        self._inverse = inverse = linalg.inv(covariance, assume_a="pos")
        # A column for each day on which the level may have stepped. The first is for no step.
        step_days = np.array([np.inf, *known[2:-1]])
        self._stepped = np.arange(self._days)[:, None] >= step_days
        steps = self._stepped[known].astype(float)
        self._pulls = pulls = inverse @ steps
        self._step_precision = (steps * pulls).sum(axis=1) + _STEP_SIZE**-2
        self._steps = values @ pulls / self._step_precision
        unexplained = (inverse @ values @ values)[:, None] - self._steps**2 * self._step_precision
        # Demand that never moves must still have some scatter.
        self._unexplained = np.maximum(unexplained, 1e-8 * len(known))
        log_weights = (
            np.log([drift * growth for _, (_, drift), (_, growth) in _MODELS])[:, None]
            - np.log(np.where(np.isinf(step_days), 1, _STEP_EVERY_DAYS))
            - np.linalg.slogdet(covariance)[1][:, None] / 2
            - np.log(self._step_precision) / 2
            - (len(known) - 1) / 2 * np.log(self._unexplained)
        )
        self._weights = special.softmax(log_weights)

    def past(self) -> Floats:
        """Each day's level, without its scatter."""
        steps = self._weights * self._steps
        pulled = self._weights.sum(axis=1)[:, None] * (self._inverse @ self._values)
        pulled -= np.einsum("mds,ms->md", self._pulls, steps)
        smooth = np.einsum("mdk,mk->d", self._levels[:, : self._days, self._known], pulled)
        return self._to_gpus(smooth + self._stepped @ steps.sum(axis=0))

    def _to_gpus(self, values: Floats) -> Floats:
        gpus: Floats = self._mean * np.maximum(2 * np.exp(values) - 1, 0)
        return gpus

    def futures(self, count: int, random: np.random.Generator) -> Floats:
        """A row for each, from the last past day on."""
        drawn = random.choice(self._weights.size, count, p=self._weights.ravel())
        models, step_days = np.divmod(drawn, self._weights.shape[1])
        scatter = np.sqrt(self._unexplained.flat[drawn] / random.chisquare(len(self._known) - 1, count))
        step_error = scatter * random.normal(size=count) / np.sqrt(self._step_precision.flat[drawn])
        steps = (self._steps.flat[drawn] + step_error) * (step_days > 0)
        rest = self._values - steps[:, None] * self._stepped[self._known].T[step_days]
        ahead = self._levels[:, self._days - 1 :]
        futures = random.normal(size=(count, ahead.shape[1]))
        for model in np.unique(models):
            own, links = models == model, ahead[model][:, self._known]
            gain = links @ self._inverse[model]
            sizes, shapes = np.linalg.eigh(ahead[model][:, self._days - 1 :] - gain @ links.T)
            spread = shapes * np.sqrt(np.maximum(sizes, 0)) @ shapes.T
            futures[own] = rest[own] @ gain.T + scatter[own, None] * (futures[own] @ spread)
        futures += steps[:, None]
        np.minimum(futures, self._values.max() + np.log(_MOST_GROWTH), out=futures)
        comes = random.random(futures.shape) < 1 / _STEP_EVERY_DAYS
        factors = np.exp(np.cumsum(comes * random.normal(0, _COMING_STEP_SHARE, futures.shape), axis=1))
        stepped: Floats = self._to_gpus(futures) * factors
        return stepped
