"""Memory jumps far above the most that this workload has been seen to use."""

from functools import partial

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats, where_true
from detectors.baselines.table import Baselines, Quantity
from detectors.causes import (
    Pair,
)
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Positive, Ratio, Seconds
from detectors.verdicts import (
    INFO,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.memory_trend import MemoryTrend
from schemas.incidents import Incident

# Healthy jobs take memory in steps as they start, and later phases jump by tens of GiB.
_WARM_AFTER_S, _NOTED_AFTER_S = 600, 1800
# So it alerts only where every phase has been seen: in earlier runs, or over a day.
_KNOWN_AFTER_RUNS, _KNOWN_AFTER_S = 2, 24 * 3600
# A rise slower than this is a leak's or a cache's.
_RECENT_MEMORY_S = 300
_PEAK_MEMORY_S = 14 * 86_400
# From this share of the highest peak, one sentence holds for another GPU too.
_SAME_PEAK = 0.98


class MemorySpikeSettings(DetectorSettings, frozen=True):
    min_ratio: Ratio = 1.25
    """How many times the usual peak."""
    min_jump_mib: Positive = 2048
    """And by how much at least."""
    hold_s: Seconds = 30
    """How long it must last."""
    clear_s: Seconds = 600
    """How long it must be gone."""
    adopt_after_s: Seconds = 3600
    """When it is simply the new size."""


class MemorySpike(WindowDetector):
    kind = "memory_spike"
    settings = MemorySpikeSettings
    noun = "a memory spike"
    first_command = "{list_processes}"
    causes = dict.fromkeys(("memory_leak", "outlier_run"), Pair.same_run)
    precedence = 160
    is_side_effect = True
    needs = (("memory_used_mib",),)
    also_reads = ("memory_total_mib",)
    info_can_be_raised = learns = True

    recent_mib = Column(np.float32, np.nan)
    # The baseline peak from before the present spike, which is itself learned as a new peak.
    exceeded_mib = Column(np.float32, np.nan)
    spiking_s = Column(np.float32)
    # The most in use since the present spike began.
    highest_mib = Column(np.float32, np.nan)

    def recall(self, slots: list[int], incident: Incident) -> None:
        self.spiking_s[slots], self.exceeded_mib[slots] = 1, incident.facts.get("usual_peak_mib", np.nan)
        self.highest_mib[slots] = incident.facts.get("memory_used_mib", np.nan)

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, placed = window.readings, window.placement
        owners, peak_mib = placed.baseline, now.memory_peak_mib
        # What people do in a notebook, or side by side on a shared GPU, has no typical size.
        evaluated = (owners >= 0) & ~np.isnan(peak_mib) & ~placed.interactive & (placed.sharers == 1)
        baseline_mib = np.fmin(
            self.exceeded_mib, baselines.expected(Quantity.peak_memory_mib, owners, _NOTED_AFTER_S)
        )
        above = evaluated & (
            peak_mib >= np.maximum(settings.min_ratio * baseline_mib, baseline_mib + settings.min_jump_mib)
        )
        if self.is_quiet(above) and not np.count_nonzero(self.spiking_s):
            self.exceeded_mib[evaluated] = np.nan
            self._learn(window, baselines, evaluated)
            return None
        warm = window.end_ms - placed.since_ms >= 1000 * _WARM_AFTER_S
        jumped = (
            warm
            & (self.recent_mib > baseline_mib / 2)
            & (peak_mib - self.recent_mib >= (peak_mib - baseline_mib) / 2)
        )
        spiking = above & (jumped | (self.spiking_s > 0))
        self.spiking_s[evaluated] = np.where(spiking, self.spiking_s + now.covered_s, 0)[evaluated]
        adopted = self.spiking_s >= settings.adopt_after_s
        spiking &= ~adopted
        self.spiking_s[adopted] = 0
        self.exceeded_mib[evaluated] = np.where(spiking, baseline_mib, np.nan)[evaluated]

        severity = np.full(self.capacity, INFO)
        if len(slots := where_true(spiking)):
            seen_s = baselines.all_day.learned_s[owners[slots], Quantity.peak_memory_mib]
            known = (baselines.past_runs(owners[slots]) >= _KNOWN_AFTER_RUNS) | (seen_s >= _KNOWN_AFTER_S)
            severity[slots[known]] = WARNING
        self._learn(window, baselines, evaluated)
        if self.is_quiet(spiking):
            return None
        self.highest_mib[:] = np.where(self.is_suspected(), np.fmax(self.highest_mib, peak_mib), peak_mib)
        return Verdicts(
            verdict_levels(spiking, severity, evaluated),
            now.covered_s,
            PendingPolicy(settings.hold_s, np.where(adopted, 0, settings.clear_s)),
            partial(_explain, window, baseline_mib, self.highest_mib),
            adopted=adopted,
        )

    def _learn(self, window: Window, baselines: Baselines, evaluated: Bools) -> None:
        """A spike teaches too, so that a phase which comes back is reported once."""
        now = window.readings
        recent_mib = np.where(np.isnan(self.recent_mib), now.memory_peak_mib, self.recent_mib)
        weight = np.minimum(now.covered_s / _RECENT_MEMORY_S, 1)
        np.copyto(self.recent_mib, recent_mib + weight * (now.memory_peak_mib - recent_mib), where=evaluated)
        if len(slots := where_true(evaluated & ~window.of(MemoryTrend).leaked)):
            seconds = max(window.length_s, float(np.minimum.reduce(now.covered_s[evaluated])))
            owners, peak_mib = window.placement.baseline[slots], now.memory_peak_mib[slots]
            baselines.learn_highest(
                Quantity.peak_memory_mib, owners, peak_mib, seconds, seconds / _PEAK_MEMORY_S
            )


def _explain(window: Window, baseline_mib: Floats, highest_mib: Floats, case: Case) -> Explanation:
    slot, _ = case.worst(highest_mib[case.slots])
    peak_mib, total_mib = highest_mib[slot], window.readings.memory_total_mib[slot]
    case, others = case.split(slot, highest_mib[case.slots] >= _SAME_PEAK * peak_mib)
    of_card = "" if np.isnan(total_mib) else f" of {total_mib / 1024:.1f}"
    return Explanation(
        summary=f"Memory on {case.names} has jumped to {peak_mib / 1024:.1f}{of_card} GiB under {case.job}, "
        f"whose usual peak is {baseline_mib[slot] / 1024:.1f} GiB{case.also('far above it', others)}.",
        action=case.advise(
            "Look for an unusually large batch or request, or a second process (`{list_memory_users}`), "
            "and cap it before the card runs out."
        ),
        blame="application",
        reference="the most memory that this workload has used",
        facts={
            "memory_used_mib": peak_mib,
            "usual_peak_mib": baseline_mib[slot],
            "memory_total_mib": total_mib,
        },
        evidence=[window.series("Memory", "MiB", window.history.memory_peak_mib, np.array([slot]))],
    )
