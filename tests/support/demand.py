"""Made-up hourly demand, for tests of the forecast."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np

from schemas.clock import to_ms
from warpvane.finance.capacity.history import PoolHistory
from warpvane.finance.capacity.weeks import hours_of_week

WEEK = 168
# A Monday. New York's clocks go forward 34 days later.
START = datetime(2026, 2, 2, tzinfo=UTC)
NEW_YORK = ZoneInfo("America/New_York")


def history(demand, size=100.0, unavailable=0.0):
    demand = np.asarray(demand, float)
    usable = np.broadcast_to(size, demand.shape) - unavailable
    return PoolHistory("p", "H100", to_ms(START), demand, usable - demand, usable, 0 * usable + unavailable)


def office(hours, zone=UTC, busy=60.0, quiet=20.0):
    day, hour = np.divmod(hours_of_week(to_ms(START), hours, zone), 24)
    return np.where((day < 5) & (hour >= 9) & (hour < 18), busy, quiet)


def noisy(demand, share=0.03):
    return demand * np.random.default_rng(1).normal(1, share, len(demand))
