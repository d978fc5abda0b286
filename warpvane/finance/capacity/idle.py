"""The hours of the week in which most of a pool usually does no work."""

from datetime import tzinfo
from itertools import groupby

import numpy as np
from msgspec import Struct

from warpvane.finance.capacity.history import PoolHistory
from warpvane.finance.capacity.weeks import WEEK_HOURS, hours_of_week

DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_WEEKS, _LEAST_TIMES = 4, 2
_IDLE_SHARE = 0.5


class IdleSpan(Struct, frozen=True):
    """Hours of one day by the local clock, up to but not including `until_hour`."""

    day: str
    from_hour: int
    until_hour: int
    # In the span's fullest hour: the GPUs that usually do no work, and how many of them are unallocated.
    idle_gpus: float
    free_gpus: float
    idle_gpu_hours: float
    # The part of those hours in which the GPU is unallocated.
    free_gpu_hours: float


def _typical(values: list[float]) -> float:
    """The value that is reached in three weeks out of four, or in every week if there are fewer."""
    return sorted(values)[len(values) // _WEEKS] if len(values) >= _LEAST_TIMES else 0.0


def idle_spans(history: PoolHistory, zone: tzinfo) -> tuple[IdleSpan, ...]:
    labels = hours_of_week(history.start_ms, len(history.demand), zone)
    recent = np.arange(len(labels))[::-1] < _WEEKS * WEEK_HOURS
    counted = recent & ~np.isnan(history.demand)
    shares = history.resting / np.maximum(history.usable, 1e-9)
    free = np.clip(history.usable - history.demand, 0, history.resting)
    share, idle_gpus, free_gpus = (
        [_typical(each[counted & (labels == hour)].tolist()) for hour in range(WEEK_HOURS)]
        for each in (shares, history.resting, free)
    )
    spans = []
    for (day, idle), run in groupby(range(WEEK_HOURS), lambda hour: (hour // 24, share[hour] >= _IDLE_SHARE)):
        if idle:
            hours = list(run)
            own = slice(hours[0], hours[-1] + 1)
            figures = min(idle_gpus[own]), min(free_gpus[own]), sum(idle_gpus[own]), sum(free_gpus[own])
            clock = hours[0] % 24, hours[-1] % 24 + 1
            spans.append(IdleSpan(DAYS[day], *clock, *(round(each, 1) for each in figures)))
    return tuple(spans)
