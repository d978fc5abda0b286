"""Works out which GPUs are in an idle period: a time over which their mean utilisation is 2% or less.

One idle window proves nothing, since a job that waits for its data may work in one sample of twenty.
Nor does one busy sample, since a forgotten session may have a keep-alive kernel. The mean tells them apart.
"""

from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats
from detectors.base import Stage
from detectors.cluster import Cluster
from detectors.window import Window
from schemas.events import IDLE_UTILIZATION_PCT

_IDLE_SHARE = IDLE_UTILIZATION_PCT / 100
# A keep-alive kernel can fill one window, or straddle two. More than that is work, however light.
_WORK_STREAK_WINDOWS = 3
# Two screens that were saved hours apart don't show what happened in between.
_FEWEST_WINDOWS, _LONGEST_SAMPLE_S = 3, 300
_ROUNDING_S = 1e-6


class Idleness(NamedTuple):
    # A GPU that is neither has had a blip, and the time to come will show what that was.
    idle: Bools
    working: Bools
    # How long the idle period has lasted, and how much of it this window has confirmed as idle.
    period_s: Floats
    confirmed_s: Floats


class IdlePeriods(Stage[Idleness]):
    name = "idle_periods"

    period_s = Column(np.float64)
    # The period's blips, as seconds at full load.
    work_s = Column(np.float64)
    unconfirmed_s = Column(np.float64)
    period_windows = Column(np.int32)
    streak_windows = Column(np.int32)

    def run(self, window: Window, cluster: Cluster, refresh: bool) -> Idleness:
        now, allocated = window.readings, window.allocated
        quiet, active = allocated & now.idle, allocated & now.working
        self.streak_windows[quiet] = 0
        self.streak_windows[:] += active
        in_period = quiet | (active & (self.period_s > 0))
        if not np.count_nonzero(in_period):
            return Idleness(quiet, active, self.period_s, now.covered_s)

        # The mean must hold over the time that makes a warning. Past that, old blips are forgotten.
        span_s = cluster.overrides.settings_by_gpu("idle_holding").warning_after_s
        covered_s = now.covered_s * in_period
        self.period_s[:] += covered_s
        self.period_windows[:] += in_period
        forgotten_s = _IDLE_SHARE * np.clip(self.period_s - span_s, 0, covered_s)
        added_s = np.where(
            in_period, covered_s * np.fmax(now.utilization_pct / 100, now.unmeasured_work_share), 0
        )
        self.work_s[:] = np.maximum(self.work_s + added_s - forgotten_s, 0)
        working = active & (~in_period | (self.streak_windows >= _WORK_STREAK_WINDOWS))
        working |= self.work_s > _IDLE_SHARE * span_s + _ROUNDING_S
        idle = quiet & (self.work_s <= _IDLE_SHARE * self.period_s + _ROUNDING_S) & ~working
        idle &= (self.period_windows >= _FEWEST_WINDOWS) | (covered_s <= _LONGEST_SAMPLE_S)
        confirmed_s = self.unconfirmed_s + now.covered_s
        self.unconfirmed_s[:] = np.where(idle | working, 0, self.unconfirmed_s + covered_s)
        self.period_s[working] = self.work_s[working] = self.period_windows[working] = 0
        return Idleness(idle, working, self.period_s, confirmed_s)
