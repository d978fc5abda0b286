"""The memory floor keeps rising, fast enough to fill the card."""

from functools import partial

import numpy as np

from detectors.arrays.columns import read_ring
from detectors.baselines.table import Baselines
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Positive, Seconds
from detectors.verdicts import CRITICAL, INFO, WARNING, Case, PendingPolicy, Verdicts, verdict_levels
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.memory_trend import Floor, MemoryTrend
from schemas.text import duration

_ALIKE_GROWTH = 0.05
_JOB_ADVICE = (
    "Save the job's work now, since running out of memory loses it. Then look for tensors that are kept "
    "across steps, such as losses logged with their graph."
)
_SERVER_ADVICE = (
    "Restart the replica before it runs out of memory. Then look for a cache with no limit, or for tensors "
    "that are kept across requests."
)


class MemoryLeakSettings(DetectorSettings, frozen=True):
    min_growth_mib: Positive = 200
    """The least growth that counts."""
    horizon_s: Seconds = 24 * 3600
    """A leak counts if it fills the card within this."""
    critical_within_s: Seconds = 1800
    """It is critical within this."""
    hold_s: Seconds = 180
    """How long the trend must show."""
    clear_s: Seconds = 300
    """How long the floor must look flat."""


class MemoryLeak(WindowDetector):
    kind = "memory_leak"
    settings = MemoryLeakSettings
    noun = "a memory leak"
    first_command = "{list_processes}"
    precedence = 110
    needs = (("memory_used_mib",),)
    also_reads = ("memory_total_mib", "utilization_pct")

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        leaks = window.of(MemoryTrend)
        if self.is_quiet(leaks.leaking):
            return None
        urgent = leaks.left_s <= settings.critical_within_s
        severity = np.select([leaks.unproven, urgent, leaks.familiar], [INFO, CRITICAL, INFO], WARNING)
        return Verdicts(
            verdict_levels(leaks.leaking, severity, leaks.settled),
            window.readings.covered_s,
            PendingPolicy(settings.hold_s, settings.clear_s, needs_samples=True),
            partial(self._explain, window),
        )

    def _explain(self, window: Window, case: Case) -> Explanation:
        now, leaks = window.readings, window.of(MemoryTrend)
        rate_mib_per_s, left_s = leaks.rate_mib_per_s, leaks.left_s
        sized = not np.isnan(left_s[case.slots]).any()
        slot, _ = case.worst(-left_s[case.slots] if sized else rate_mib_per_s[case.slots])
        used_gib, rate_gib_per_h = now.memory_floor_mib[slot] / 1024, rate_mib_per_s[slot] * 3600 / 1024
        outlook = (
            f"{used_gib:.1f} of {window.memory_total_mib[slot] / 1024:.1f} GiB, and runs out in about "
            f"{duration(left_s[slot])}"
            if sized
            else f"{used_gib:.1f} GiB (record memory.total to get the time until it runs out)"
        )
        floor = leaks.floor_of(slot)
        onset_ms, from_mib = _onset(window, floor, slot)
        grown_gib, lasted = used_gib - from_mib / 1024, duration((window.end_ms - onset_ms) / 1000)
        alike_mib = _ALIKE_GROWTH * (now.memory_floor_mib[slot] - from_mib)
        case, others = case.split(slot, case.distances(now.memory_floor_mib, slot) <= alike_mib)
        return Explanation(
            summary=f"Memory on {case.names} has risen by {grown_gib:.1f} GiB in {lasted} under {case.job}; "
            f"it stands at {outlook}{case.also('rising', others)}.",
            action=_SERVER_ADVICE if window.placement.serving[slot] else _JOB_ADVICE,
            blame="application",
            reference=f"its own memory floor over the last {duration(floor.steps * floor.step_s)}",
            facts={
                "memory_used_mib": now.memory_floor_mib[slot],
                "memory_total_mib": window.memory_total_mib[slot],
                "growth_mib_per_hour": rate_gib_per_h * 1024,
                "time_to_oom_s": left_s[slot],
            },
            evidence=[window.series("Memory floor", "MiB", floor.ring, np.array([slot]), floor.step_s)],
            started_ms=onset_ms,
        )


def _onset(window: Window, floor: Floor, slot: int) -> tuple[int, float]:
    """When the floor was last at its lowest, within the span that showed the leak, and how low that was."""
    cells = read_ring(floor.ring, floor.step_s * 1000, window.end_ms, np.array([slot]))[0]
    ago = int(np.nanargmin(cells[::-1][: floor.steps]))
    return window.end_ms - ago * floor.step_s * 1000, float(cells[-1 - ago])
