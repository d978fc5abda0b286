"""Scores the demand forecast and its run-out dates on simulated pools."""

import argparse
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.capacity.demand import SHAPES, WEEK, Played, simulate
from detectors.arrays.columns import Floats
from warpvane.finance.capacity.forecast import (
    FULL_SHARE,
    NEEDED_HOURS,
    QUANTILES,
    draw_futures,
    first_full_hours,
)
from warpvane.finance.capacity.weeks import hours_of_week

# The forecaster was developed on seeds below this.
HELD_OUT_SEED = 100_000
_WEEKS_AHEAD, _RUN_OUT_WEEKS = 4, 8
_RUN_OUT_SHAPES = ("Growth", "Growth that levels off", "Weekly cycle", "Bursts of large jobs", "Decline")


class Score(NamedTuple):
    """Each has a cell for every week ahead. Errors are a part of the true demand."""

    error: Floats
    last_week_error: Floats
    mean_week_error: Floats
    held: Floats
    peak_error: Floats
    last_week_peak_error: Floats
    peak_held: Floats


def futures_of(played: Played) -> Floats:
    pool = played.pool
    full = played.seen >= FULL_SHARE * played.size
    return draw_futures(played.seen, full, hours_of_week(pool.start_ms, pool.hours, pool.zone))


def _past_weeks(seen: Floats) -> Floats:
    """Newest first. An hour that is missing comes from the week before, or else is the mean."""
    weeks = seen[len(seen) % WEEK :].reshape(-1, WEEK).copy()
    for number, week in enumerate(weeks):
        np.copyto(week, weeks[number - 1] if number else np.nanmean(seen), where=np.isnan(week))
    return weeks[::-1]


def score(played: Played) -> Score:
    truth = played.demand[played.pool.now :].reshape(-1, WEEK)
    futures, past = futures_of(played).reshape(-1, *truth.shape), _past_weeks(played.seen)
    low, middle, high = np.quantile(futures, QUANTILES, axis=0)
    peak, (peak_low, peak_middle, peak_high) = (
        truth.max(axis=1),
        np.quantile(futures.max(axis=2), QUANTILES, 0),
    )
    error, last_week, mean_week = (
        np.abs(each - truth).mean(axis=1) / truth.mean() for each in (middle, past[0], past[:4].mean(axis=0))
    )
    return Score(
        error,
        last_week,
        mean_week,
        ((low <= truth) & (truth <= high)).mean(axis=1),
        np.abs(peak_middle - peak) / peak.mean(),
        np.abs(past[0].max() - peak) / peak.mean(),
        1.0 * ((peak_low <= peak) & (peak <= peak_high)),
    )


def _pools(shape: str, seeds: range, past_weeks: tuple[int, int], weeks_ahead: int) -> list[Played]:
    """Without those that gaps leave too short, of which the command would give no forecast."""
    pools = (simulate(shape, seed, past_weeks, weeks_ahead * WEEK) for seed in seeds)
    return [each for each in pools if np.count_nonzero(~np.isnan(each.seen)) >= NEEDED_HOURS]


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _heading(*titles: str) -> None:
    print()
    _row(*titles)
    print("|---" * len(titles) + "|")


def _score_row(name: str, scores: Sequence[Score], weeks: slice = slice(None)) -> None:
    each = Score(*np.array(scores)[:, :, weeks].mean(axis=2).T)
    error, last, mean, held, peak, last_peak, peak_held = (float(np.mean(own)) for own in each)
    wins = np.mean(each.error < each.last_week_error)
    cells = [f"{value:.1%}" for value in (error, last, mean)] + [f"{wins:.0%}", f"{held:.0%}"]
    _row(name, *cells, f"{peak:.1%}", f"{last_peak:.1%}", f"{peak_held:.0%}")


def print_errors(seeds: range) -> None:
    hourly = ("Error", "Last week's", "Four weeks' mean's", "Beats last week", "In interval")
    _heading("Demand", *hourly, "Peak's error", "Last week's", "Peak in interval")
    everything: list[Score] = []
    for shape in SHAPES:
        scores = [score(each) for each in _pools(shape, seeds, (4, 12), _WEEKS_AHEAD)]
        _score_row(shape, scores)
        everything += scores
    _score_row("**All**", everything)
    _score_row("All, first week ahead", everything, slice(1))
    _score_row("All, fourth week ahead", everything, slice(3, 4))
    young = [each for shape in SHAPES for each in _pools(shape, seeds[::2], (2, 3), _WEEKS_AHEAD)]
    _score_row("All, from 2 to 3 weeks of history", [score(each) for each in young])


def _by_straight_line(played: Played, full_gpus: float) -> float:
    """What one would do in a spreadsheet: a line through the weekly peaks."""
    peaks = _past_weeks(played.seen).max(axis=1)
    slope, now = np.polyfit(-WEEK * (np.arange(len(peaks)) + 0.5), peaks, 1)
    hour = max((full_gpus - now) / slope, 0) if slope > 0 else np.inf
    return float(hour if hour < _RUN_OUT_WEEKS * WEEK else np.inf)


def _timing(said: Floats, truth: Floats) -> list[str]:
    dated, happens = np.isfinite(said), np.isfinite(truth)
    late_days = (said[dated & happens] - truth[dated & happens]) / 24
    late = (
        "{1:+.0f} ({0:+.0f} to {2:+.0f})".format(*np.quantile(late_days, QUANTILES)) if len(late_days) else ""
    )
    return [str(np.count_nonzero(happens & ~dated)), str(np.count_nonzero(dated & ~happens)), late]


def print_run_out(seeds: range) -> None:
    """Each pool is full at 5 to 40% above its highest demand so far, so last week never foresees it."""
    timing = ("Missed", "False", "Days late")
    _heading(
        "Demand",
        "Ran out",
        *timing,
        "Unwarned",
        "Warned in vain",
        "In interval",
        *(f"Line: {each.lower()}" for each in timing),
    )
    for shape in _RUN_OUT_SHAPES:
        rows = []
        for played in _pools(shape, seeds, (6, 12), _RUN_OUT_WEEKS):
            full_gpus = float(np.nanmax(played.seen)) * played.pool.random.uniform(1.05, 1.4)
            (truth,) = first_full_hours(played.demand[None, played.pool.now :], full_gpus)
            said = np.quantile(first_full_hours(futures_of(played), full_gpus), QUANTILES, method="nearest")
            rows.append((truth, *said, _by_straight_line(played, full_gpus)))
        truths, early, likely, late, line = np.array(rows).T
        happens = np.isfinite(truths)
        held = np.count_nonzero((early <= truths) & (truths <= late) & happens)
        unwarned = np.count_nonzero(happens & np.isinf(early))
        in_vain = np.count_nonzero(~happens & np.isfinite(early))
        ran_out = f"{np.count_nonzero(happens)} of {len(rows)}"
        _row(shape, ran_out, *_timing(likely, truths), unwarned, in_vain, held, *_timing(line, truths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pools", type=int, default=50, help="of each shape; twice as many for run-out dates"
    )
    parser.add_argument("--first-seed", type=int, default=HELD_OUT_SEED)
    options = parser.parse_args()
    print_errors(range(options.first_seed, options.first_seed + options.pools))
    print_run_out(range(options.first_seed, options.first_seed + 2 * options.pools))
    print(f"\n{time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
