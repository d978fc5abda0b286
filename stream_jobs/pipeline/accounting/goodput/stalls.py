"""What one window says of each GPU: how long it worked, and whether its run stood still and why."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats
from detectors.arrays.groups import group_count
from detectors.verdicts import CLEAR, UNKNOWN
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.progress import WorkloadProgress
from detectors.workload.ranks import Barriers


class Activity(NamedTuple):
    """Of allocated GPUs. The ledger books `working_ms` and `waiting_ms` alike, as busy."""

    is_read: Bools
    from_ms: Floats
    to_ms: Floats
    working_ms: Floats
    waiting_ms: Floats
    idle_ms: Floats
    # Whether its run stands still, or waits for a few of its ranks.
    is_paused: Bools
    # Whether no rank of its run works, as in a checkpoint. One that does is more likely evaluating.
    may_save: Bools
    # Whether its run's counters stand still, which may yet turn out to be a hang.
    is_stalled: Bools


def _by_counters(window: Window) -> tuple[Bools, Bools]:
    """The GPUs whose workload moves, and those whose workload has work and stands still."""
    moves, is_stalled = np.zeros(size := len(window.allocated), bool), np.zeros(size, bool)
    for each in window.of(WorkloadProgress).replicas:
        moves[each.slots], is_stalled[each.slots] = each.is_current and each.is_moving, bool(each.stalls)
    return moves, is_stalled


def activity_in(window: Window, is_broken: Bools) -> Activity:
    now, runs, waits = window.readings, window.placement.run, window.of(Barriers)
    is_read = (now.working_share >= 0) & window.allocated & (now.covered_s > 0)
    covered_ms = 1000 * now.covered_s * is_read
    working_ms = np.where(is_read, covered_ms * now.working_share, 0)
    # A broken GPU's idle time is booked to its pool.
    idle_ms = (covered_ms - working_ms) * ~is_broken
    moves, is_stalled = _by_counters(window)
    works = is_busy = working_ms > 0
    if np.count_nonzero(is_broken):
        # A broken GPU's readings prove no work, unless it is its run's only GPU.
        works = is_busy & (~is_broken | (window.run_sizes == 1))
    waiting_ms, is_vouched = np.zeros(len(runs)), np.zeros(len(runs), bool)
    if waits.ranks and np.count_nonzero(waits.waiting):
        spins = is_busy & waits.waiting & ~waits.ranks.working
        works, waiting_ms = works & ~spins, working_ms * (spins & ~moves)
        # A counter may have moved just before a fault stopped its run, so it vouches only for GPUs that spin.
        is_vouched = moves & (group_count(spins, runs) > 0) & (group_count(is_broken, runs) == 0)
    if np.count_nonzero(may_save := is_read & ~works):
        may_save &= group_count(works, runs) == 0
    return Activity(
        is_read,
        from_ms=now.last_ms - covered_ms,
        to_ms=now.last_ms,
        working_ms=working_ms - waiting_ms,
        waiting_ms=waiting_ms,
        idle_ms=idle_ms,
        is_paused=is_read & (may_save | waits.waiting) & ~is_vouched,
        may_save=may_save,
        is_stalled=is_read & is_stalled,
    )


class Hangs(NamedTuple):
    is_suspected: Bools
    # Since when each GPU that is found to be hung has been so. NaN for the others.
    since_ms: Floats


def hangs_in(detectors: Iterable[WindowDetector], capacity: int) -> Hangs | None:
    """From the detectors' own state, which no mute, silence or grouping touches. None if there are none."""
    found = None
    for detector in detectors:
        if detector.is_calm():
            continue
        is_suspected = detector.is_suspected()
        # An incident stays open for a while after its run is back at work.
        goes_on = is_suspected & ((detector.verdicts.levels if detector.verdicts else UNKNOWN) != CLEAR)
        since_ms = np.where(goes_on & detector.is_firing(), detector.suspected_since_ms(), np.nan)
        found = found or Hangs(np.zeros(capacity, bool), np.full(capacity, np.nan))
        found = Hangs(found.is_suspected | goes_on, np.fmin(found.since_ms, since_ms))
    return found
