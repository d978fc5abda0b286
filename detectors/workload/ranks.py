"""Tells a GPU that spins in a collective from one that works, by what it has drawn at work before."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from detectors.base import Stage
from detectors.baselines import Baselines, Usual
from detectors.cluster import Cluster
from detectors.columns import Bools, Column, Floats
from detectors.groups import group_count
from detectors.window import Window

SIGNS_OF_WORK = ("power_w", "memory_activity_pct", "dram_activity_pct")
_PINNED_PCT, _NEVER_PINNED_PCT = 95, 85
# A rank that has left the collective reads 0 to 2%, and a little more while it copies a checkpoint out.
_STOPPED_PCT = 10
_STILL_MEMORY_PCT, _BUSY_MEMORY_PCT = 5, 15
_STILL_LINK_MIB_S = 1000
# A waiting H100 draws up to 154 W, under 0.4 of its lightest training, and larger cards a little more.
_WAITING_W, _WAITING_SHARE, _LOW_POWER = 175, 0.27, 0.45
# Small cards and light jobs draw more of their working power, so something else must bear them out.
_LOW_POWER_IF_BORNE_OUT = 0.75
_LOW_POWER_OVER_IDLE = 0.3
# Above a waiting card's power it may be light work, which is never as steady as spinning is.
_FLAT_POWER, _DEAD_FLAT_POWER = 0.25, 0.04
# Power that fell with the clock is throttling.
_FULL_CLOCK = 0.9
_WORKING_PCT, _WORKING_MEMORY_S, _WORKED_S = 50, 300, 60
_POWER, _CLOCK, _UTILIZATION, _ACTIVITY = range(4)


@dataclass(frozen=True)
class Ranks:
    """A GPU that is read is at most one of spinning, stopped and working."""

    read: Bools
    spinning: Bools
    stopped: Bools
    working: Bools
    has_worked: Bools
    working_power_w: Floats


class Waits(NamedTuple):
    # The GPUs of runs that stand still at a barrier.
    waiting: Bools
    # None where the samples have no sign of work but utilisation.
    ranks: Ranks | None = None


class Barriers(Stage[Waits]):
    name = "barriers"

    at_work = Column(np.float32, np.nan, 4)
    worked_s = Column(np.float32)
    idle_power_w = Column(np.float32, np.nan)
    last_power_w = Column(np.float32, np.nan)
    has_waited = Column(np.bool_)

    def run(self, window: Window, cluster: Cluster, refresh: bool) -> Waits:
        waiting = np.zeros(self.capacity, bool)
        if not window.has(*SIGNS_OF_WORK):
            return Waits(waiting)
        if refresh:
            self._recall_hangs(cluster)
        ranks = self._read_ranks(window, cluster.baselines)
        if np.count_nonzero(ranks.spinning):
            reporting, spinning, working = (
                group_count(each, window.placement.run)
                for each in (ranks.read, ranks.spinning, ranks.working)
            )
            # The others also wait while one rank, or one node, saves or evaluates.
            few = (working == 0) | ((2 * spinning >= reporting) & (working <= np.maximum(reporting // 8, 1)))
            waiting = (spinning > 0) & (4 * spinning >= reporting) & few
            self.has_waited[waiting] = True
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
        has_worked, activity_pct = self.worked_s >= _WORKED_S, _activity_pct(window)
        # A lone GPU may just be running something lighter under an old name, so it needs its own past.
        several = window.run_sizes > 1
        usual_w = np.where(several, baselines.usual(Usual.busy_power_w, placed.baseline), np.nan)
        working_w = np.where(has_worked, self.at_work[:, _POWER], usual_w)

        stopped, still = now.utilization_pct <= _STOPPED_PCT, activity_pct < _STILL_MEMORY_PCT
        one_stopped = group_count(stopped, placed.run) > 0
        quiet = self._draws_little(window, working_w, still, one_stopped)
        # With no power to compare, memory must have gone still, or be still while a rank is missing.
        gone_still = has_worked & (self.at_work[:, _ACTIVITY] >= _BUSY_MEMORY_PCT)
        quiet |= np.isnan(now.power_w + working_w) & still & (gone_still | one_stopped)
        spinning = quiet
        if np.count_nonzero(quiet):
            quiet = quiet & ~self._has_other_cause(window, activity_pct)
            flat = ~(now.highest_power_w - now.lowest_power_w > _FLAT_POWER * now.power_w)
            spinning = quiet & flat & (now.lowest_utilization_pct >= _PINNED_PCT) & ~now.idle
        # Memory activity stands in for power only on a GPU that has never given its power.
        sensed = np.where(np.isnan(self.last_power_w), np.fmax(now.power_w, activity_pct), now.power_w)
        read = ~np.isnan(now.utilization_pct + sensed)
        np.copyto(self.last_power_w, now.power_w, where=~np.isnan(now.power_w), casting="same_kind")
        return Ranks(
            read=read,
            spinning=read & spinning,
            stopped=stopped,
            working=read & ~stopped & ~quiet,
            has_worked=has_worked,
            working_power_w=working_w,
        )

    def _has_other_cause(self, window: Window, activity_pct: Floats) -> Bools:
        now = window.readings
        explained: Bools = (
            (activity_pct >= _STILL_MEMORY_PCT)
            | (np.fmax(now.pcie_traffic_mib_s, now.nvlink_traffic_mib_s) >= _STILL_LINK_MIB_S)
            | (now.busy_clock_mhz < _FULL_CLOCK * self.at_work[:, _CLOCK])
            | (np.fmax(now.thermal_share, now.hardware_slowdown_share) >= 0.5)
        )
        return explained

    def _draws_little(self, window: Window, working_w: Floats, still: Bools, one_stopped: Bools) -> Bools:
        now, most_w = window.readings, _LOW_POWER_IF_BORNE_OUT * working_w
        if not np.count_nonzero(under_most := now.power_w <= most_w):
            return under_most
        borne_out = still | one_stopped | (self.at_work[:, _UTILIZATION] < _NEVER_PINNED_PCT)
        over_idle_w = self.idle_power_w + _LOW_POWER_OVER_IDLE * (working_w - self.idle_power_w)
        ceiling_w = np.where(
            borne_out, most_w, np.fmax(_LOW_POWER * working_w, np.minimum(over_idle_w, most_w))
        )
        swing_w = np.fmax(
            np.abs(now.power_w - self.last_power_w), (now.highest_power_w - now.lowest_power_w) / 2
        )
        plain = still | one_stopped | (now.power_w <= np.maximum(_WAITING_W, _WAITING_SHARE * working_w))
        low: Bools = (now.power_w <= ceiling_w) & (plain | (swing_w <= _DEAD_FLAT_POWER * now.power_w))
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
        seen = np.array([now.power_w, now.busy_clock_mhz, now.utilization_pct, _activity_pct(window)]).T
        moved = before + weight * (seen - before)
        np.copyto(
            before, np.where(np.isnan(moved), np.fmax(seen, before), moved), "same_kind", learns[:, None]
        )


def _activity_pct(window: Window) -> Floats:
    now = window.readings
    return np.fmax(now.memory_activity_pct, np.fmax(now.dram_activity_pct, now.tensor_activity_pct))
