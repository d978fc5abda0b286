"""Error counters, which only rise until a reset takes them back to zero."""

import numpy as np

from detectors.arrays.columns import Bools, Floats
from detectors.window import Window


def rise(count: Floats, last: Floats) -> Floats:
    """How far each counter has risen, noting it in `last`. What it held when first seen is not new."""
    risen = np.where(count >= last, count - last, np.where(count < last, 0, np.nan))
    np.copyto(last, count, where=~np.isnan(count))
    return risen


def fade_in(total: Floats, risen: Floats, covered_s: Floats, memory_s: float) -> None:
    """Keep a count of recent events, which settles at their rate times `memory_s`."""
    np.copyto(total, total * np.exp(-covered_s / memory_s) + risen, where=~np.isnan(risen))


def total_of(*counts: Floats) -> Floats:
    """The sum of those that are known; NaN where none is."""
    stacked = np.array(counts)
    total: Floats = np.add.reduce(np.fmax(stacked, 0)) + 0 * np.fmax.reduce(stacked)
    return total


def rise_took_s(count: Floats, read_ms: Floats, covered_s: Floats, window: Window) -> Floats:
    """The time since each counter was last read, noting this reading in `read_ms`.

    After a gap that is more than the window covers.
    """
    took_s: Floats = np.fmax(covered_s, (window.end_ms - read_ms) / 1000 - window.length_s)
    np.copyto(read_ms, window.end_ms, where=count == count)
    return took_s


def add_to_streak(errors: Floats, lasted_s: Floats, risen: Floats, took_s: Floats, goes_on: Bools) -> None:
    """Keep the exact count and length of each counter's present streak of errors, for the summary."""
    is_read = risen == risen
    np.copyto(errors, (errors + risen) * goes_on, where=is_read)
    np.copyto(lasted_s, (lasted_s + took_s) * goes_on, where=is_read)
