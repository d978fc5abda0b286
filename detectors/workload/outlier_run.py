"""A run lasts far longer, or holds far more memory, than its workload's earlier runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from msgspec import Meta

from detectors.arrays.columns import Bools, Column, Floats, Ints
from detectors.baselines.table import Baselines
from detectors.causes import (
    TROUBLED_RUN,
    Pair,
)
from detectors.cluster import GpuSettings
from detectors.events import Event, RunMeasured
from detectors.findings import Explanation, Finding
from detectors.settings import DetectorSettings, Ratio, Seconds
from detectors.verdicts import (
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from schemas.incidents import Incident
from schemas.text import counted, duration

# A shorter run is as likely a crash or a try-out as the job itself.
_SHORTEST_RUN_S = 300
_MIN_EXTRA_S, _MIN_EXTRA_MIB = 900, 2048
# Runs that differ among themselves must be beaten by as much again, twice over.
_SPREAD_POWER = 2


@dataclass(frozen=True)
class _PastRuns:
    runs: Ints
    age_s: Floats
    duration_s: Floats
    memory_mib: Floats
    too_long: Bools


class OutlierRunSettings(DetectorSettings, frozen=True):
    min_runs: Annotated[int, Meta(ge=2, le=16)] = 5
    """The runs that it needs to compare with."""
    duration_ratio: Ratio = 2.0
    """How many times the usual duration."""
    memory_ratio: Ratio = 1.5
    """How many times the usual memory."""
    hold_s: Seconds = 300
    """How long it must be past that; clearing takes six times as long."""


class OutlierRun(WindowDetector):
    kind = "outlier_run"
    settings = OutlierRunSettings
    listens_to = (*WindowDetector.listens_to, RunMeasured)
    noun = "an unusual run"
    causes = TROUBLED_RUN | dict.fromkeys(("memory_leak", "memory_spike", "baseline_shift"), Pair.same_run)
    precedence = 180
    is_side_effect = learns = True
    also_reads = ("memory_used_mib",)

    peak_mib = Column(np.float32, np.nan)
    # How long it had run before it seemed to begin.
    unseen_s = Column(np.float32)

    def recall(self, slots: list[int], incident: Incident) -> None:
        self.unseen_s[slots] = incident.facts.get("duration_s", 0)
        self.peak_mib[slots] = np.fmax(self.peak_mib[slots], incident.facts.get("memory_used_mib", np.nan))

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, placed = window.readings, window.placement
        np.fmax(self.peak_mib, now.memory_peak_mib, out=self.peak_mib, casting="same_kind")
        owners = placed.baseline
        if not np.count_nonzero(evaluated := baselines.run_duration_s[:, -2].take(owners) >= 0):
            return None
        # A service or a notebook runs for as long as it is wanted.
        evaluated &= now.was_read & ~placed.serving & ~placed.interactive
        if not np.count_nonzero(evaluated):
            return None
        runs = baselines.past_runs(np.arange(baselines.capacity))[owners]
        evaluated &= runs >= settings.min_runs
        median_s, limit_s = _median_and_limit(baselines.run_duration_s, owners, settings.duration_ratio)
        median_mib, limit_mib = _median_and_limit(baselines.run_memory_mib, owners, settings.memory_ratio)
        age_s = (window.end_ms - placed.since_ms) / 1000 + self.unseen_s
        too_long = age_s > np.maximum(limit_s, median_s + _MIN_EXTRA_S)
        too_large = now.memory_floor_mib > np.maximum(limit_mib, median_mib + _MIN_EXTRA_MIB)
        return Verdicts(
            verdict_levels(
                evaluated & (too_long | too_large), WARNING, evaluated & ~np.isnan(now.memory_floor_mib)
            ),
            now.covered_s,
            PendingPolicy(settings.hold_s, 6 * settings.hold_s),
            partial(_explain, window, _PastRuns(runs, age_s, median_s, median_mib, too_long), self.peak_mib),
            placed.held_share * too_long,
        )

    def observe(self, event: Event) -> Sequence[Finding]:
        if isinstance(event, RunMeasured) and event.duration_s >= _SHORTEST_RUN_S:
            peak_mib = float(np.fmax.reduce(self.peak_mib[[gpu.slot for gpu in event.gpus]]))
            self.cluster.baselines.add_run(
                self.cluster.baseline_of(event.gpus[0].slot), event.duration_s, peak_mib
            )
        return super().observe(event)


def _median_and_limit(past: Floats, owners: Ints, ratio: Floats) -> tuple[Floats, Floats]:
    ordered = np.sort(past, axis=1)
    last = np.maximum(np.count_nonzero(~np.isnan(past), axis=1) - 1, 0)
    # The extremes are left out once there are runs enough, so that one outlier can't hide the next.
    low, median, high = (
        np.maximum(ordered[np.arange(len(past)), position][owners], 1)
        for position in (last // 5, last // 2, last - last // 5)
    )
    spread = np.maximum(high / median, median / low)
    return median, np.maximum(median * ratio, high * spread**_SPREAD_POWER)


def _explain(window: Window, past: _PastRuns, peak_mib: Floats, case: Case) -> Explanation:
    slot, _ = case.worst(peak_mib[case.slots])
    earlier, age_s = (
        counted(int(past.runs[slot]), "run"),
        past.age_s[slot],
    )
    if too_long := past.too_long[slot]:
        what = f"lasted {duration(age_s)}, against {duration(past.duration_s[slot])}"
        action = "Read its log to see whether it is still making progress."
    else:
        taken_gib, median_gib = peak_mib[slot] / 1024, past.memory_mib[slot] / 1024
        what = f"taken up to {taken_gib:.1f} GiB of a GPU, against {median_gib:.1f} GiB"
        action = "Compare its input, batch size and code with the last run's, before it runs out of memory."
    return Explanation(
        summary=f"This run of {case.job}, on {case.names}, has {what} in its last {earlier}.",
        action=action,
        blame="application",
        reference=f"the median of this workload's last {earlier}",
        cause="long run" if too_long else "large run",
        facts={
            "duration_s": age_s,
            "usual_duration_s": past.duration_s[slot],
            "memory_used_mib": peak_mib[slot],
            "usual_memory_mib": past.memory_mib[slot],
        },
        evidence=[
            window.utilization_series(case.slots),
            window.series("Memory", "MiB", window.history.memory_peak_mib, case.slots),
        ],
        started_ms=int(window.placement.since_ms[slot] + 1000 * past.duration_s[slot]) if too_long else None,
    )
