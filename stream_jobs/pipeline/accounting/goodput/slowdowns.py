"""The share of its pace that each GPU's run is losing, from the detectors that measure one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats
from detectors.arrays.groups import group_count, group_mean
from detectors.verdicts import INFO, UNKNOWN
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.baseline_shift import BaselineShift
from detectors.workload.imbalance import Imbalance


class Pace(NamedTuple):
    """Where several detectors see one slowdown, the largest figure counts and not their sum."""

    # The share that is lost by the detectors that fire, and by those that only suspect so far too.
    lost: Floats
    suspected: Floats
    is_suspected: Bools
    # How many detectors fire for its run.
    firing: Floats


def pace_in(window: Window, detectors: Sequence[WindowDetector], last_shares: Floats) -> Pace | None:
    """None if nothing is slow. `last_shares` keeps each detector's figure until its next verdict."""
    runs, found = window.placement.run, None
    for detector, last in zip(detectors, last_shares.T, strict=True):
        if detector.is_calm() or not np.count_nonzero(is_serious := detector.is_seriously_suspected()):
            last[:] = 0
            continue
        if (verdicts := detector.verdicts) and verdicts.losing_gpus is not None:
            counts = (verdicts.levels > INFO) & ~window.readings.idle & ~_follows_traffic(detector, window)
            share = group_mean(np.where(counts, np.nan_to_num(verdicts.losing_gpus), 0), runs)
            is_known = group_count(verdicts.levels != UNKNOWN, runs) > 0
            np.copyto(last, np.clip(share, 0, 1), "same_kind", is_known)
        last *= (is_suspected := group_count(is_serious, runs) > 0)
        fires = group_count(detector.is_alerting(), runs) > 0
        zeros = np.zeros(len(runs))
        found = found or Pace(zeros, zeros, zeros > 0, zeros)
        found = Pace(
            np.maximum(found.lost, last * fires),
            np.maximum(found.suspected, last),
            found.is_suspected | is_suspected,
            found.firing + fires,
        )
    return found


def _follows_traffic(detector: WindowDetector, window: Window) -> Bools:
    """A server that gets fewer requests than its peers or than usual answers them no slower."""
    serving = window.placement.serving
    if isinstance(detector, Imbalance):
        return np.where(window.run_sizes == 1, True, serving)
    return serving & isinstance(detector, BaselineShift)
