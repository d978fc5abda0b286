"""Error counters, which only rise until a reset takes them back to zero."""

import numpy as np

from detectors.columns import Floats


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
