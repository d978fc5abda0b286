"""What one pool's futures come to: demand with its interval, and when the pool runs out."""

from datetime import UTC, datetime, time, tzinfo
from itertools import groupby
from math import ceil, isfinite
from typing import Literal, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from detectors.arrays.columns import Floats
from schemas.clock import HOUR_MS, to_datetime
from warpvane.finance.capacity.forecast import (
    FULL_SHARE,
    MAX_HORIZON_DAYS,
    NEEDED_HOURS,
    QUANTILES,
    draw_futures,
    first_full_hours,
)
from warpvane.finance.capacity.history import PoolHistory
from warpvane.finance.capacity.weeks import WEEK_HOURS, hours_of_week

Verdict = Literal[
    "full", "runs_out", "may_run_out", "enough", "autoscaled", "unmeasured", "too_little_history", "no_gpus"
]

# A pool that was full for a working day of the last week has run out already.
_FULL_HOURS = 8
# Without this much of the last week, the past says too little of the present.
_RECENT_HOURS = 24
# A forecast reaches no further ahead than this many times the history's length.
_REACH = 2


class Range(Struct, frozen=True):
    """One outcome in ten is below `low`, and one above `high`."""

    low: float
    likely: float
    high: float


class Week(Struct, frozen=True):
    starts_at: datetime
    ends_at: datetime
    mean_gpus: Range
    # Of its busiest hour.
    peak_gpus: Range


class Hour(Struct, frozen=True):
    starts_at: datetime
    gpus: Range


class Day(Struct, frozen=True):
    """A day by the local clock. The first and the last may be cut short."""

    starts_at: datetime
    # In its busiest hour: what was held, or what will be. None where too little of the day is known.
    held_gpus: float | None = None
    peak_gpus: Range | None = None
    # In the busiest hour from `as_of` to this day's end. It reaches `full_gpus` on the dates of `run_out`.
    highest_gpus: Range | None = None


class RunOut(Struct, frozen=True):
    """When the pool is first full. A time is None if it is past the horizon."""

    chance: float
    earliest_at: datetime | None
    likely_at: datetime | None
    latest_at: datetime | None


class Outlook(Struct, frozen=True, kw_only=True):
    # `full`: it was full for 8 hours of the last week, at today's size. `runs_out`: half of the futures fill
    # it. `may_run_out`: a tenth do. `enough`: fewer do. `autoscaled`: its size follows its demand, and its
    # maximum is unknown. `too_little_history`: it has under 336 measured hours. `unmeasured`: under 24 hours
    # of the last week were measured. `no_gpus`: it has had no usable GPU for a day.
    verdict: Verdict
    # The ledger's last whole hour ends here, and the forecast begins.
    as_of: datetime
    # Its largest size in the last day, less the GPUs that were usually broken or drained.
    gpus: float
    autoscaled: bool
    # The size at which the pool runs out. None for an autoscaled pool whose maximum is unknown.
    limit_gpus: float | None
    # The pool is full in an hour in which this many GPUs are allocated.
    full_gpus: float | None
    measured_hours: int
    unmeasured_hours: int
    # How many more measured hours a forecast needs.
    lacking_hours: int
    last_week_mean_gpus: float | None
    last_week_peak_gpus: float | None
    # In these hours demand was hidden, so the forecast is a lower bound.
    last_week_full_hours: int
    run_out: RunOut | None = None
    # The size at which it is never full in nine futures out of ten.
    needed_gpus: int | None = None
    weeks: tuple[Week, ...] = ()
    hours: tuple[Hour, ...] = ()
    # The history, and then the forecast.
    days: tuple[Day, ...] = ()

    @property
    def urgency(self) -> tuple[int, datetime]:
        return get_args(Verdict).index(self.verdict), (self.run_out and self.run_out.likely_at) or self.as_of


def look_ahead(
    history: PoolHistory, zone: tzinfo, horizon_days: int, limit_gpus: float | None = None
) -> Outlook:
    """`limit_gpus` is an autoscaler's maximum, or a size to try in place of the pool's own."""
    demand, autoscaled = history.demand, history.follows_demand
    if autoscaled:
        # Its nodes come only when they are wanted, so they are always nearly full.
        was_limit = max(limit_gpus, float(np.nanmax(history.usable))) if limit_gpus else np.inf
        full = demand >= FULL_SHARE * was_limit
    else:
        full = (demand >= FULL_SHARE * history.usable) & (history.usable + history.unavailable > 0)
        limit_gpus = limit_gpus or history.gpus
    recent = demand[-WEEK_HOURS:][~np.isnan(demand[-WEEK_HOURS:])]
    lacking = max(NEEDED_HOURS - history.measured_hours, _RECENT_HOURS - len(recent), 0)
    known = Outlook(
        verdict="too_little_history" if history.measured_hours < NEEDED_HOURS else "unmeasured",
        as_of=to_datetime(history.end_ms),
        gpus=round(history.gpus, 1),
        autoscaled=autoscaled,
        limit_gpus=None if limit_gpus is None else round(limit_gpus, 1),
        full_gpus=None if limit_gpus is None else round(FULL_SHARE * limit_gpus, 2),
        measured_hours=history.measured_hours,
        unmeasured_hours=len(demand) - history.measured_hours,
        lacking_hours=lacking,
        last_week_mean_gpus=round(float(recent.mean()), 1) if len(recent) else None,
        last_week_peak_gpus=round(float(recent.max()), 1) if len(recent) else None,
        last_week_full_hours=int(np.count_nonzero(full[-WEEK_HOURS:])),
        days=_days(history, zone, np.empty((0, 0))),
    )
    if limit_gpus == 0 and history.measured_hours:
        return replace(known, verdict="no_gpus")
    if lacking:
        return known
    reach_hours = 24 * min(MAX_HORIZON_DAYS, _REACH * history.measured_hours // 24)
    hours = min(24 * horizon_days, reach_hours)
    # Every horizon is cut from the same futures, or a date would move with the horizon.
    labels = hours_of_week(history.start_ms, len(demand) + reach_hours, zone)
    futures = draw_futures(demand, full, labels, hours)
    starts = [to_datetime(history.end_ms + hour * HOUR_MS) for hour in range(hours + 1)]
    run_out = None if limit_gpus is None else _run_out(futures, limit_gpus, starts)
    # Against today's limit, since a pool that has just been added to is full no longer.
    full_hours = np.count_nonzero((recent > 0) & (recent >= FULL_SHARE * (limit_gpus or 0)))
    return replace(
        known,
        verdict=_verdict(run_out, int(full_hours)),
        run_out=run_out,
        needed_gpus=ceil(round(np.quantile(futures.max(axis=1), QUANTILES[-1]) / FULL_SHARE, 2)),
        weeks=tuple(_week(futures, starts, first) for first in range(0, hours, WEEK_HOURS)),
        hours=tuple(map(Hour, starts, _ranges(futures))),
        days=_days(history, zone, futures),
    )


def _verdict(run_out: RunOut | None, full_hours: int) -> Verdict:
    if run_out is None:
        return "autoscaled"
    if full_hours >= _FULL_HOURS:
        return "full"
    return "runs_out" if run_out.likely_at else "may_run_out" if run_out.earliest_at else "enough"


def _ranges(futures: Floats) -> list[Range]:
    return [Range(*each) for each in np.quantile(futures, QUANTILES, axis=0).T.round(1).tolist()]


def _week(futures: Floats, starts: list[datetime], first: int) -> Week:
    own = futures[:, first : first + WEEK_HOURS]
    mean, peak = _ranges(np.stack([own.mean(axis=1), own.max(axis=1)], axis=1))
    return Week(starts[first], starts[first + own.shape[1]], mean, peak)


def _days(history: PoolHistory, zone: tzinfo, futures: Floats) -> tuple[Day, ...]:
    def local(hour: int) -> datetime:
        return to_datetime(history.start_ms + hour * HOUR_MS).astimezone(zone)

    past, end = len(history.demand), len(history.demand) + futures.shape[1]
    found, highest = [], np.zeros(len(futures))
    for date, run in groupby(range(end), lambda hour: local(hour).date()):
        hours = list(run)
        first, last = hours[0], hours[-1]
        starts_at = datetime.combine(date, time(), zone).astimezone(UTC)
        held = float(np.fmax.reduce(history.demand[first : last + 1], initial=np.nan))
        if last < past:
            found.append(Day(starts_at, round(held, 1) if isfinite(held) else None))
            continue
        peaks = futures[:, max(first - past, 0) : last + 1 - past].max(axis=1)
        highest = np.maximum(highest, peaks)
        # The futures are ranked as they are for the dates, the first to fill first.
        high, likely, low = (-np.quantile(-highest, QUANTILES, method="nearest")).round(2).tolist()
        is_whole = local(last + 1).date() != date
        peak = _ranges(np.fmax(peaks, held)[:, None])[0] if is_whole else None
        found.append(Day(starts_at, None, peak, Range(low, likely, high)))
    return tuple(found)


def _run_out(futures: Floats, limit_gpus: float, starts: list[datetime]) -> RunOut:
    firsts = first_full_hours(futures, FULL_SHARE * limit_gpus)
    hours = np.quantile(firsts, QUANTILES, method="nearest")
    times = (starts[int(hour)] if isfinite(hour) else None for hour in hours)
    return RunOut(round(float(np.isfinite(firsts).mean()), 2), *times)
