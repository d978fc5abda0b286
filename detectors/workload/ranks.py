"""Tells a GPU that spins in a collective from one that works.

A GPU that reads 100% and moves no memory is direct evidence, on any model. Power is weaker: it has to be
compared with what the GPU drew at work, and how far it falls depends on the card and the job.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats
from detectors.arrays.groups import GroupStats, group_count
from detectors.base import Stage
from detectors.baselines.table import Baselines, Quantity
from detectors.cluster import Cluster
from detectors.pending import JITTER_S
from detectors.window import Window
from schemas.cross_check import LOW_POWER, WORKING_POWER
from schemas.events import CONTEXT_MIB, HELD_MIB, IDLE_UTILIZATION_PCT

SIGNS_OF_WORK = ("power_w", "memory_activity_pct", "dram_activity_pct")
_PINNED_PCT, _PINNED_MEAN_PCT, _EXACTLY_FULL_PCT, _NEVER_PINNED_PCT = 95, 98, 99.5, 85
# A rank that has left the collective reads 0 to 2%, and a little more while it copies a checkpoint out.
_STOPPED_PCT = 10
_STILL_MEMORY_PCT, _NO_TRAFFIC_PCT = 5, 0.5
# Memory activity can stick at 0, as a GB10's does. It is believed once it has read this much at work.
_LIVE_TRAFFIC_PCT = 3
# Traffic that stops while the power stays as it was is a counter that has died.
_SAME_POWER = 0.97
# Spinning takes a full clock and little else: from a sixth of an H100's limit to half of an RTX 3090's.
_LEAST_SPIN_POWER, _MOST_SPIN_POWER, _MOST_SPIN_EXTRA_W, _UNKNOWN_LIMIT_W = 0.12, 0.3, 90, 700
_LIKE_CONTEXT, _LOADING_MIB = 0.15, 32
_STILL_LINK_MIB_S = 1000
# A waiting H100 draws up to 154 W, under 0.4 of its lightest training, and larger cards a little more.
_WAITING_W, _WAITING_SHARE, _WAITING_POWER = 175, 0.27, 0.45
# Small cards and light jobs draw more of their working power, so another sign must corroborate it.
_LOW_POWER_IF_CORROBORATED = 0.75
_LOW_POWER_OVER_IDLE = 0.3
# Above a waiting card's power it may be light work, which is never as steady as spinning is.
_FLAT_POWER, _DEAD_FLAT_POWER, _SWING_WEIGHT = 0.25, 0.04, 0.15
# A real H100 was 20 °C cooler within 20 s of hanging.
FROZEN_AFTER_S, _COOLED_C = 120, 5
# Power that fell with the clock is throttling.
_FULL_CLOCK = 0.9
_WORKING_PCT, _WORKING_MEMORY_S, _WORKED_S = 50, 300, 60
_POWER, _CLOCK, _UTILIZATION, _ACTIVITY, _TEMPERATURE = range(5)


@dataclass(frozen=True)
class Ranks:
    """A GPU that is read is at most one of spinning, stopped and working."""

    read: Bools
    spinning: Bools
    stopped: Bools
    working: Bools
    # GPUs that spin by the direct evidence of their memory traffic.
    without_traffic: Bools
    # GPUs that show progress, however little: they work, copy a checkpoint out, or load a model.
    progressing: Bools
    has_worked: Bools
    working_power_w: Floats


class Waits(NamedTuple):
    # The GPUs of runs that stand still at a barrier.
    waiting: Bools
    # None where the samples have no sign of work but utilisation.
    ranks: Ranks | None = None


class Barriers(Stage[Waits]):
    name = "barriers"

    at_work = Column(np.float32, np.nan, 5)
    # The same without the last window, in which a wait may already have begun.
    at_work_before = Column(np.float32, np.nan, 5)
    worked_s = Column(np.float32)
    idle_power_w = Column(np.float32, np.nan)
    last_power_w = Column(np.float32, np.nan)
    last_memory_mib = Column(np.float32, np.nan)
    had_no_traffic = Column(np.bool_)
    mean_swing_w = Column(np.float32, np.nan)
    has_waited = Column(np.bool_)

    def run(self, window: Window, cluster: Cluster, refresh: bool) -> Waits:
        waiting = np.zeros(self.capacity, bool)
        if not window.has(*SIGNS_OF_WORK):
            return Waits(waiting)
        if refresh:
            self._recall_hangs(cluster)
        ranks = self._read_ranks(window, cluster.baselines)
        if np.count_nonzero(ranks.spinning):
            reporting, spinning, working, without_traffic = (
                group_count(each, window.placement.run)
                for each in (ranks.read, ranks.spinning, ranks.working, ranks.without_traffic)
            )
            # The others also wait while one rank, or one node, saves or evaluates.
            few = (working == 0) | ((2 * spinning >= reporting) & (working <= np.maximum(reporting // 8, 1)))
            waiting = (spinning > 0) & ((4 * spinning >= reporting) | (without_traffic > 0)) & few
            self.has_waited[waiting] = True
            known = waiting[:, None] & ~np.isnan(self.at_work_before)
            np.copyto(self.at_work, self.at_work_before, where=known)
        self._learn_work(window, ranks.working & ~waiting)
        return Waits(waiting, ranks)

    def _recall_hangs(self, cluster: Cluster) -> None:
        """After a cold start, a run that was already hung must not have its spinning learned as work."""
        for hang in cluster.incidents("hang").values():
            slots = [gpu.slot for gpu in cluster.run_members(hang.run or "") if not self.has_waited[gpu.slot]]
            self.at_work[slots, _POWER] = hang.facts.get("working_power_w", np.nan)
            self.at_work[slots, _ACTIVITY], self.worked_s[slots] = 100, _WORKING_MEMORY_S
            self.has_waited[slots] = True

    def _read_ranks(self, window: Window, baselines: Baselines) -> Ranks:
        now, placed = window.readings, window.placement
        has_worked, activity_pct = self.worked_s >= _WORKED_S - JITTER_S, now.activity_pct
        working_w = self.at_work[:, _POWER].astype(np.float64)
        if np.count_nonzero(is_new := ~has_worked):
            # A lone GPU may just be running something lighter under an old name, so it needs its own past.
            baseline_w = baselines.expected(Quantity.busy_power_w, placed.baseline)
            np.copyto(working_w, np.where(window.run_sizes > 1, baseline_w, np.nan), where=is_new)

        stopped = now.utilization_pct <= _STOPPED_PCT
        pinned = (now.lowest_utilization_pct >= _PINNED_PCT) & (now.utilization_pct >= _PINNED_MEAN_PCT)
        had_traffic = has_worked & (self.at_work[:, _ACTIVITY] >= _LIVE_TRAFFIC_PCT)
        still = (activity_pct < _STILL_MEMORY_PCT) & (had_traffic | is_new)
        quiet = spinning = self._draws_little(window, working_w, still, stopped)
        if np.count_nonzero(quiet):
            quiet = quiet & ~self._has_other_cause(window, activity_pct)
            spinning = (
                quiet & pinned & ~(now.highest_power_w - now.lowest_power_w > _FLAT_POWER * now.power_w)
            )
        without_traffic = self._spin_without_traffic(window, pinned, had_traffic, spinning)
        quiet = quiet | without_traffic

        # Memory activity stands in for power only on a GPU that has never given its power.
        sensed = np.where(np.isnan(self.last_power_w), np.fmax(now.power_w, activity_pct), now.power_w)
        read = ~np.isnan(now.utilization_pct + sensed)
        working = read & ~stopped & ~quiet
        progressing = (working & ~(pinned & still)) | (
            stopped & (now.highest_utilization_pct > IDLE_UTILIZATION_PCT)
        )
        progressing |= is_new & (now.memory_peak_mib - self.last_memory_mib > _LOADING_MIB)
        for last, value in ((self.last_power_w, now.power_w), (self.last_memory_mib, now.memory_peak_mib)):
            np.copyto(last, value, where=~np.isnan(value), casting="same_kind")
        return Ranks(
            read=read,
            spinning=read & (spinning | without_traffic),
            stopped=stopped,
            working=working,
            without_traffic=read & without_traffic,
            progressing=progressing,
            has_worked=has_worked,
            working_power_w=working_w,
        )

    def _spin_without_traffic(
        self, window: Window, pinned: Bools, had_traffic: Bools, by_power: Bools
    ) -> Bools:
        now, activity_pct = window.readings, window.readings.activity_pct
        # nvidia-smi's screen has no memory activity, but no real work runs at 100% on so little.
        is_bare = (now.memory_peak_mib <= HELD_MIB) & (now.power_w < LOW_POWER * window.power_limit_w)
        spins: Bools = pinned & np.where(np.isnan(activity_pct), is_bare, activity_pct < _NO_TRAFFIC_PCT)
        is_settled = self.had_no_traffic.copy()
        np.copyto(self.had_no_traffic, spins, where=~np.isnan(now.utilization_pct))
        if not np.count_nonzero(spins):
            return spins
        spins &= ~_uses_links(window) & np.where(
            had_traffic, self._has_stopped_work(window), _has_never_begun(window)
        )
        spins &= self._has_flat_power(window, is_settled) | by_power
        return spins

    def _has_flat_power(self, window: Window, is_settled: Bools) -> Bools:
        """Spinning draws the same from one second to the next, and work with a dead counter doesn't."""
        now = window.readings
        # A GPU with no model in memory is unlikely to be working, so its power may vary twice as much.
        flat_w = np.where(now.memory_peak_mib <= HELD_MIB, 2, 1) * _DEAD_FLAT_POWER * now.power_w
        swing_w = np.where(is_settled, self._swing_w(window), (now.highest_power_w - now.lowest_power_w) / 2)
        # A stray reading must neither restart the wait nor end a hang, so it only nudges a running mean.
        swing_w = np.minimum(swing_w, 2 * flat_w)
        mean_w = self.mean_swing_w + _SWING_WEIGHT * (swing_w - self.mean_swing_w)
        mean_w = np.where(is_settled & ~np.isnan(self.mean_swing_w), mean_w, swing_w)
        np.copyto(self.mean_swing_w, mean_w, where=~np.isnan(swing_w), casting="same_kind")
        is_flat: Bools = ~(mean_w > flat_w)
        return is_flat

    def _has_stopped_work(self, window: Window) -> Bools:
        """Of GPUs whose memory traffic has stopped, those whose power doesn't say that the work goes on."""
        power_w, was_pinned = window.readings.power_w, self.at_work[:, _UTILIZATION] >= _NEVER_PINNED_PCT
        unchanged = was_pinned & (power_w >= _SAME_POWER * self.at_work[:, _POWER])
        stopped: Bools = ~unchanged & ~(power_w >= WORKING_POWER * window.power_limit_w)
        return stopped

    def _has_other_cause(self, window: Window, activity_pct: Floats) -> Bools:
        now = window.readings
        # A reading in whole watts may stand still by itself.
        is_frozen = window.has_steady_power(FROZEN_AFTER_S) & (now.power_w % 1 > 0)
        explained: Bools = (
            (is_frozen & (now.temperature_c > self.at_work[:, _TEMPERATURE] - _COOLED_C))
            | (activity_pct >= _STILL_MEMORY_PCT)
            | _uses_links(window)
            | (now.busy_clock_mhz < _FULL_CLOCK * self.at_work[:, _CLOCK])
            | (np.fmax(now.thermal_share, now.hardware_slowdown_share) >= 0.5)
        )
        return explained

    def _swing_w(self, window: Window) -> Floats:
        now = window.readings
        within_w = (now.highest_power_w - now.lowest_power_w) / 2
        swing_w: Floats = np.fmax(np.abs(now.power_w - self.last_power_w), within_w)
        return swing_w

    def _draws_little(self, window: Window, working_w: Floats, still: Bools, stopped: Bools) -> Bools:
        now, most_w = window.readings, _LOW_POWER_IF_CORROBORATED * working_w
        if not np.count_nonzero(under_most := now.power_w <= most_w):
            return under_most
        has_other_sign = still | (group_count(stopped, window.placement.run) > 0)
        corroborated = has_other_sign | (self.at_work[:, _UTILIZATION] < _NEVER_PINNED_PCT)
        over_idle_w = self.idle_power_w + _LOW_POWER_OVER_IDLE * (working_w - self.idle_power_w)
        ceiling_w = np.where(
            corroborated, most_w, np.fmax(_WAITING_POWER * working_w, np.minimum(over_idle_w, most_w))
        )
        plain = has_other_sign | (now.power_w <= np.maximum(_WAITING_W, _WAITING_SHARE * working_w))
        dead_flat = self._swing_w(window) <= _DEAD_FLAT_POWER * now.power_w
        low: Bools = (now.power_w <= ceiling_w) & (plain | dead_flat)
        return low

    def _learn_work(self, window: Window, working: Bools) -> None:
        now = window.readings
        np.copyto(
            self.idle_power_w, now.power_w, where=now.idle & ~np.isnan(now.power_w), casting="same_kind"
        )
        learns, before = working & (now.utilization_pct >= _WORKING_PCT), self.at_work
        np.copyto(
            self.worked_s, np.minimum(self.worked_s + now.covered_s, _WORKING_MEMORY_S), "same_kind", learns
        )
        weight = np.minimum(now.covered_s / np.maximum(self.worked_s, 1e-3), 1)[:, None]
        seen = np.array(
            [
                now.busy_power_w,
                now.busy_clock_mhz,
                now.utilization_pct,
                now.activity_pct,
                now.temperature_c,
            ]
        ).T
        np.copyto(self.at_work_before, before, where=learns[:, None])
        moved = before + weight * (seen - before)
        np.copyto(moved, np.fmax(seen, before), where=np.isnan(moved))
        np.copyto(before, moved, "same_kind", learns[:, None])


def _uses_links(window: Window) -> Bools:
    now = window.readings
    busy: Bools = np.fmax(now.pcie_traffic_mib_s, now.nvlink_traffic_mib_s) >= _STILL_LINK_MIB_S
    return busy


def _has_never_begun(window: Window) -> Bools:
    """Of GPUs that have never moved memory, those that wait for another. A lone one may be a small kernel."""
    now, placed, limit_w = window.readings, window.placement, window.power_limit_w
    has_context = window.programs_memory_mib >= CONTEXT_MIB
    has_company = group_count(has_context, placed.run) > 1
    # Where allocations are guessed, a GPU with a bare context counts as free. Its size shows whose it is.
    bare = has_context & now.idle & (placed.run < 0) & (now.memory_floor_mib <= HELD_MIB)
    bare_mib = GroupStats(np.where(bare, now.memory_floor_mib, np.nan), window.node_status.node).median
    has_company |= ~placed.named & (np.abs(now.memory_floor_mib - bare_mib) <= _LIKE_CONTEXT * bare_mib)
    most_w = np.fmin(
        _MOST_SPIN_POWER * np.nan_to_num(limit_w, nan=_UNKNOWN_LIMIT_W) + _MOST_SPIN_EXTRA_W,
        WORKING_POWER * limit_w,
    )
    could_spin = ~(now.power_w < _LEAST_SPIN_POWER * limit_w) & ~(now.power_w > most_w)
    waits: Bools = has_context & has_company & could_spin & (now.utilization_pct >= _EXACTLY_FULL_PCT)
    return waits
