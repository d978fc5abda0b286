"""A GPU is allocated and working, but at a small part of what the GPU can do."""

from functools import partial

import numpy as np

from detectors.arrays.columns import Column
from detectors.baselines.table import Baselines
from detectors.causes import (
    TROUBLED_RUN,
    Pair,
)
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Percent, Seconds
from detectors.verdicts import (
    INFO,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.idle_periods import IdlePeriods
from detectors.workload.ranks import Barriers
from schemas.gpu_models import has_mig
from schemas.text import duration

_MEMORY_S = 300
# A shorter rest is a part of the work. A longer one is idle-holding's to report, unless work follows soon.
_REST_S, _STOPPED_S = 600, 1800
_RECOVERED, _ALIKE_PCT = 1.2, 3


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
    first_command = "{sample_processes}"
    causes = TROUBLED_RUN | {"baseline_shift": Pair.same_run}
    precedence = 190
    is_side_effect = True
    needs = (("utilization_pct",),)
    also_reads = ("sm_activity_pct", "memory_used_mib")
    info_can_be_raised = True
    refreshes_apart = 3

    load_pct = Column(np.float32)
    has_worked = Column(np.bool_)
    seen_s = Column(np.float32)

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, placed = window.readings, window.placement
        # Utilisation reads 100% while any kernel runs, however little of the GPU it fills.
        load_pct = np.where(np.isnan(now.sm_activity_pct), now.utilization_pct, now.sm_activity_pct)
        # A dead counter gives only its true zeros, which alone would make any job look light.
        if np.count_nonzero(is_dead := now.unmeasured_work_share > 0):
            np.fmax(load_pct, 100 * now.unmeasured_work_share, out=load_pct, where=is_dead)
        evaluated = window.allocated & (now.idle | now.working) & ~window.of(Barriers).waiting
        covered_s = now.covered_s * evaluated
        self.seen_s[:] = np.minimum(self.seen_s + covered_s, _MEMORY_S)
        weight = np.minimum(covered_s / np.maximum(self.seen_s, 1e-3), 1)
        self.load_pct[:] += weight * np.where(np.isnan(load_pct), 0, load_pct - self.load_pct)
        idleness = window.of(IdlePeriods)
        self.has_worked[:] = idleness.working | (self.has_worked & (idleness.period_s < _STOPPED_S))

        # A run that is allocated a seventh of a GPU can't be asked to use more than that.
        below_pct = settings.below_pct * placed.held_share
        if self.is_quiet(low := evaluated & self.has_worked & (self.load_pct < below_pct)):
            return None
        low &= ~(idleness.idle & (idleness.period_s >= _REST_S))
        return Verdicts(
            verdict_levels(
                low,
                INFO,
                evaluated & (~self.has_worked | (self.load_pct >= _RECOVERED * below_pct)),
            ),
            now.covered_s,
            PendingPolicy(settings.hold_s, settings.clear_s),
            partial(self._explain, window, settings),
            np.maximum(placed.held_share - self.load_pct / 100, 0),
            figures={"utilization_pct": now.utilization_pct, "sm_activity_pct": now.sm_activity_pct},
        )

    def _explain(self, window: Window, settings: GpuSettings, case: Case) -> Explanation:
        now, history = window.readings, window.history
        slot, _ = case.longest()
        by_sm = not np.isnan(case.mean("sm_activity_pct", slot))
        figure = "sm_activity_pct" if by_sm else "utilization_pct"
        case, others = case.split(slot, case.distances(case.means(figure), slot) <= _ALIKE_PCT)
        load_pct = case.mean(figure)
        name, ring = (
            ("SM activity", history.sm_activity_pct) if by_sm else ("utilisation", history.utilization_pct)
        )
        memory_gib = now.memory_peak_mib[case.slots].sum() / 1024
        memory = "" if np.isnan(memory_gib) else f", with {memory_gib:,.1f} GiB in use"
        cause = (
            "too few requests" if window.placement.serving[slot] else "a slow data loader or a small batch"
        )
        smaller = "a MIG slice, a shared GPU" if has_mig(self.cluster.gpu(slot).model) else "a shared GPU"
        return Explanation(
            summary=f"{case.names} {case.verb('has', 'have')} averaged {load_pct:.0f}% {name} for "
            f"{duration(case.lasted_s)} under {case.job}{memory}{case.also('low', others)}.",
            action=f"Look for {cause}. If this is all that it needs, give it {smaller} or a smaller card.",
            blame="application",
            reference=f"{settings.below_pct[case.slots[0]]:.0f}% of what it holds",
            facts={figure: load_pct},
            evidence=[window.series(name[0].upper() + name[1:], "%", ring, case.slots)],
        )
