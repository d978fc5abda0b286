"""Allocated, with no meaningful compute."""

from functools import partial

import numpy as np

from detectors.base import LIST_PROCESSES
from detectors.baselines import Baselines
from detectors.causes import (
    BROKEN_RUN,
    Pair,
)
from detectors.cluster import Tuned
from detectors.columns import Bools, Column
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Seconds
from detectors.verdicts import (
    INFO,
    RESTARTS_WAIT,
    WARNING,
    Case,
    HoldPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.ranks import Barriers
from schemas.events import IDLE_UTILIZATION_PCT
from schemas.text import duration

# A keep-alive kernel can fill one sample, and so one window, or straddle two. More than that is work.
_WORK_STREAK_WINDOWS = 3
_WORK_BURST_WINDOWS = 1.15
# Blips are forgotten at this rate, so they add up to work only above a tenth of the GPU's time.
_BLIP_ALLOWANCE = 0.12
# A lone sample that comes like clockwork is a timer's kernel, and far shorter than the sample makes it look.
_TICK_WEIGHT = 0.3


class IdleHoldingSettings(DetectorSettings, frozen=True):
    info_after_s: Seconds = 600
    """Idle time until `info`."""
    warning_after_s: Seconds = 1800
    """Idle time until `warning`."""


class IdleHolding(WindowDetector):
    kind = "idle_holding"
    settings = IdleHoldingSettings
    noun = "idle GPUs"
    first_command = LIST_PROCESSES
    causes = BROKEN_RUN | {"hang": Pair.same_run, "imbalance": Pair.covers, "crash_loop": Pair.same_workload}
    precedence = 140
    needs = (("utilization_pct",),)
    also_reads = ("sm_activity_pct", "memory_used_mib")
    info_can_be_raised = True

    streak_windows = Column(np.int32)
    burst_windows = Column(np.float32)
    # What the last window was let off as a timer's kernel.
    forgiven_windows = Column(np.float32)
    undecided_s = Column(np.float32)
    # The idle windows since the last blip, and those before it.
    quiet_windows = Column(np.float32)
    last_quiet_windows = Column(np.float32, np.nan)
    # How often it has become busy. The first time is its start.
    wakings = Column(np.int32)

    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        now = window.readings
        held = window.placement.run >= 0
        idle, active = held & now.idle, held & now.working

        self.wakings[:] += active & (self.streak_windows == 0)
        self.streak_windows[idle] = 0
        self.streak_windows[:] += active
        weight = np.where(self._is_tick(window, idle, active), _TICK_WEIGHT, 1)
        # If the next window is busy too, it was no lone sample after all.
        self.burst_windows[active] += (weight * now.utilization_pct / 100 + self.forgiven_windows)[active]
        self.forgiven_windows[active] = ((1 - weight) * now.utilization_pct / 100)[active]
        self.forgiven_windows[idle] = 0
        working = active & (
            (self.streak_windows >= _WORK_STREAK_WINDOWS) | (self.burst_windows >= _WORK_BURST_WINDOWS)
        )
        self.burst_windows[working] = 0
        self.burst_windows[idle] = np.maximum(self.burst_windows[idle] - _BLIP_ALLOWANCE, 0)

        # A blip is unknown while it lasts. Once the GPU is quiet again, it counts towards the wait.
        covered_s = now.covered_s + self.undecided_s
        self.undecided_s[active] = covered_s[active]
        self.undecided_s[idle | working] = 0
        if self.is_quiet(idle):
            return None

        # Serving waits for traffic by design: it is priced, but it pages nobody.
        severity = np.where(window.placement.serving, INFO, WARNING)
        levels = verdict_levels(idle, severity, working)
        idle_share = window.placement.held_share * now.covered_s / np.maximum(covered_s, 1e-3)
        # Blips are forgiven above, so whatever counts as work restarts the wait.
        policy = HoldPolicy(
            tuned.warning_after_s,
            np.zeros(self.capacity),
            RESTARTS_WAIT,
            tuned.info_after_s,
            # Sparse samples can miss every burst, of work that has them. And a hang must be told first.
            needs_samples=(self.wakings > 1) | window.of(Barriers).waiting,
        )
        return Verdicts(levels, covered_s, policy, partial(_explain, window), idle_share)

    def _is_tick(self, window: Window, idle: Bools, active: Bools) -> Bools:
        now = window.readings
        self.quiet_windows[:] += idle
        lone = now.utilization_pct / 100 * now.covered_s <= 1.1 * window.site.interval_ms / 1000
        drift = np.abs(self.quiet_windows - self.last_quiet_windows)
        tick: Bools = lone & np.where(
            np.isnan(drift), self.quiet_windows >= 4, 4 * drift <= self.quiet_windows
        )
        self.last_quiet_windows[active] = np.where(self.quiet_windows > 0, self.quiet_windows, np.nan)[active]
        self.quiet_windows[active] = 0
        return tick


def _explain(window: Window, case: Case) -> Explanation:
    memory_gib = window.readings.memory_floor_mib[case.slots].sum() / 1024
    memory = f", with {memory_gib:,.1f} GiB in use" if memory_gib >= 0.1 else ""
    them = case.verb("it", "them")
    if window.placement.serving[case.slots[0]]:
        action = "If this much quiet is usual, run fewer replicas, scale to zero, or share the GPU."
    elif len(case.slots) < len(case.members):
        action = f"Ask the owner to put {them} to work or to request fewer GPUs."
    else:
        action = f"Ask the owner whether the job is stuck or forgotten, and stop it to free {them}."
    return Explanation(
        summary=f"{case.names} {case.verb('has', 'have')} been held by {case.job} for "
        f"{duration(case.held_s)} with no sustained compute{memory}.",
        action=action,
        blame="application",
        reference=f"an idle GPU's {IDLE_UTILIZATION_PCT:.0f}% utilisation",
        facts={"idle_s": case.held_s, "memory_used_mib": memory_gib * 1024},
        evidence=[window.utilization_series(case.slots)],
    )
