"""The test of a count against a node's peers, the correction for many tests, and intervals for rates.

They import `scipy.special` only when called, which keeps every command's start quick. `scipy.stats` gives the
same figures, and takes most of a second more to import.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Sound nodes differ, by their cooling and their work. Their rates follow a gamma distribution, whose
# variance over its squared mean is the spread. It is fitted as one of these multiples of the least spread.
_MULTIPLES = 1.25 ** np.arange(16)
# In a small fleet two lemons would pass for a wide spread, so a wide one takes evidence.
_LOG_PRIOR = -0.5 * (np.log(_MULTIPLES / 2) / 0.6) ** 2
# Lemons must not widen the spread that they are tested against, so the fit allows for a few.
_LEMON_SHARE, _LEMON_RATE, _LEMON_SPREAD = 0.02, 20, 1
# The fit starts without the nodes that have this many times their share, or they would vouch for each other.
_SUSPECT_RATE = 4
# Jeffreys' prior, by which peers that never failed still have a rate.
_PRIOR_COUNT = 0.5
_FITS = 4


class Comparison(NamedTuple):
    expected: Floats
    # The spread of each count around what is expected, with the doubt about its peers' rate.
    spread: Floats


def chance_of(count: Floats, expected: Floats, spread: Floats) -> Floats:
    """That a negative binomial variable is at least `count`, which need not be whole."""
    from scipy.special import betainc

    chance = betainc(np.maximum(count, 1e-9), 1 / spread, expected / (expected + 1 / spread))
    return np.where(count > expected, chance, 1.0)


def chance_among(count: Floats, tries: Floats, expected: Floats, spread: Floats) -> Floats:
    """That at least `count` of `tries` fail, by a binomial test of as many fewer as the spread calls for."""
    from scipy.special import betainc

    rate = np.minimum(expected / np.maximum(tries, 1e-9), 0.999)
    design_effect = 1 + spread * expected / (1 - rate)
    chance = betainc(np.maximum(count, 1e-9) / design_effect, (tries - count) / design_effect + 1, rate)
    return np.where(count > expected, chance, 1.0)


def _log_likelihood(count: Floats, mean: Floats, spread: float) -> Floats:
    """Of a negative binomial variable, less a term that depends only on the count."""
    from scipy.special import gammaln

    shape = 1 / spread
    odds = shape * np.log(shape / (shape + mean)) + count * np.log(mean / (shape + mean))
    return np.asarray(gammaln(count + shape) - gammaln(shape) + odds)


def compare(
    count: Floats, exposures: list[Floats], group: NDArray[np.intp], least_spread: float
) -> Comparison:
    """What the other nodes of each one's group lead one to expect of it.

    Of several kinds of exposure, each node gets the one that expects most of it. So it does no harm that
    nobody knows whether a fault comes with time or with work.
    """

    def of_peers(values: Floats) -> Floats:
        return np.asarray(np.maximum(np.bincount(group, values)[group] - values, 0))

    def from_peers(is_sound: Floats) -> tuple[Floats, Floats]:
        peers_count = of_peers(is_sound * count) + _PRIOR_COUNT
        shares = [each / np.maximum(of_peers(is_sound * each), 1e-9) for each in exposures]
        return peers_count, np.maximum(peers_count * np.max(shares, axis=0), 1e-9)

    is_suspect = count > np.maximum(_SUSPECT_RATE * from_peers(np.ones(len(count)))[1], 2)
    is_sound, spreads = np.where(is_suspect, 0.0, 1.0), least_spread * _MULTIPLES
    for _ in range(_FITS):
        peers_count, expected = from_peers(is_sound)
        as_lemon = np.log(_LEMON_SHARE) + _log_likelihood(count, _LEMON_RATE * expected, _LEMON_SPREAD)
        as_sound = [np.log(1 - _LEMON_SHARE) + _log_likelihood(count, expected, each) for each in spreads]
        as_either = np.logaddexp(as_sound, as_lemon)
        best = int(np.argmax(as_either.sum(axis=1) + _LOG_PRIOR))
        is_sound, spread = np.exp(as_sound[best] - as_either[best]), spreads[best]
    return Comparison(expected, spread + (1 + spread) / peers_count)


def adjusted(chances: Floats, tests: int) -> Floats:
    """Benjamini and Hochberg's q-values. Any further `tests` had a chance of 1."""
    order = np.argsort(chances)
    scaled = chances[order] * tests / np.arange(1, len(chances) + 1)
    found = np.empty(len(chances))
    found[order] = np.minimum.accumulate(np.minimum(scaled, 1)[::-1])[::-1]
    return found


def time_between(failures: int, hours: float) -> tuple[float | None, float, float | None]:
    """The mean, and its exact 95% interval for a steady rate. With no failure there is only a lower bound."""
    from scipy.special import gammaincinv

    if not failures:
        return None, hours / float(gammaincinv(1, 0.95)), None
    most, fewest = float(gammaincinv(failures + 1, 0.975)), float(gammaincinv(failures, 0.025))
    return hours / failures, hours / most, hours / fewest
