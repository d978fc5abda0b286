"""Allocated and working, but at a small part of what the GPU can do."""

from functools import partial

import numpy as np

from detectors.baselines import Baselines
from detectors.causes import (
    TROUBLED_RUN,
    Pair,
)
from detectors.cluster import Tuned
from detectors.columns import Column
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Percent, Seconds
from detectors.verdicts import (
    INFO,
    Case,
    HoldPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.ranks import Barriers
from schemas.text import duration

_MEMORY_S = 300
# A shorter burst is a heartbeat, and a longer rest is idleness: both are idle-holding's to report.
_WORK_WINDOWS, _REST_S = 3, 600
_RECOVERED = 1.2


class UnderutilizedSettings(DetectorSettings, frozen=True):
    below_pct: Percent = 20.0
    """The load that is too low, of the part that is held."""
    hold_s: Seconds = 1800
    """How long it must last."""
    clear_s: Seconds = 900
    """How long it must be gone."""


class Underutilized(WindowDetector):
    kind = "underutilized"
    settings = UnderutilizedSettings
    noun = "low utilisation"
    first_command = "nvidia-smi pmon -c 5"
    causes = TROUBLED_RUN | {"baseline_shift": Pair.same_run}
    precedence = 190
    is_side_effect = True
    needs = (("utilization_pct",),)
    also_reads = ("sm_activity_pct", "memory_used_mib")
    info_can_be_raised = True

    load_pct = Column(np.float32)
    streak_windows = Column(np.int32)
    rested_s = Column(np.float32, np.inf)
    seen_s = Column(np.float32)

    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        now, placed = window.readings, window.placement
        # Utilisation reads 100% while any kernel runs, however little of the GPU it fills.
        load_pct = np.where(now.sm_activity_pct > 0, now.sm_activity_pct, now.utilization_pct)
        judged = (placed.run >= 0) & ~np.isnan(now.utilization_pct) & ~window.of(Barriers).waiting
        covered_s = np.where(judged, now.covered_s, 0)
        self.seen_s[:] = np.minimum(self.seen_s + covered_s, _MEMORY_S)
        weight = np.minimum(covered_s / np.maximum(self.seen_s, 1e-3), 1)
        self.load_pct[:] += weight * np.where(np.isnan(load_pct), 0, load_pct - self.load_pct)
        self.streak_windows[:] = np.where(now.idle, 0, self.streak_windows + now.working)
        self.rested_s[:] = np.where(self.streak_windows >= _WORK_WINDOWS, 0, self.rested_s + covered_s)

        # Whoever holds a seventh of a GPU can't be asked to use more than that.
        below_pct, at_work = tuned.below_pct * placed.held_share, self.rested_s < _REST_S
        if self.is_quiet(low := judged & at_work & (self.load_pct < below_pct)):
            return None
        return Verdicts(
            verdict_levels(
                low,
                INFO,
                judged & (~at_work | (self.load_pct >= _RECOVERED * below_pct)),
            ),
            now.covered_s,
            HoldPolicy(tuned.hold_s, tuned.clear_s),
            partial(self._explain, window, tuned),
            np.maximum(placed.held_share - self.load_pct / 100, 0),
        )

    def _explain(self, window: Window, tuned: Tuned, case: Case) -> Explanation:
        now, history = window.readings, window.history
        load_pct = float(self.load_pct[case.slots].mean())
        by_sm = bool((now.sm_activity_pct[case.slots] > 0).all())
        name, ring = (
            ("SM activity", history.sm_activity_pct) if by_sm else ("utilisation", history.utilization_pct)
        )
        memory_gib = now.memory_peak_mib[case.slots].max() / 1024
        memory = "" if np.isnan(memory_gib) else f", in {memory_gib:.1f} GiB"
        return Explanation(
            summary=f"{case.names} {case.verb('has', 'have')} averaged {load_pct:.0f}% {name} for "
            f"{duration(case.held_s)} under {case.job}{memory}.",
            action="Look for a slow data loader or a small batch; if this is all that the job needs, "
            "give it a MIG slice, a shared GPU or a smaller model of card.",
            blame="application",
            reference=f"{tuned.below_pct[case.slots[0]]:.0f}% of what it holds",
            facts={"sm_activity_pct" if by_sm else "utilization_pct": load_pct},
            evidence=[window.series(name[0].upper() + name[1:], "%", ring, case.slots)],
        )
