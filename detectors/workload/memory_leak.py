"""The memory floor keeps rising, fast enough to fill the card."""

from functools import partial

import numpy as np

from detectors.base import LIST_PROCESSES
from detectors.baselines import Baselines
from detectors.cluster import Tuned
from detectors.columns import read_ring
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Positive, Seconds
from detectors.verdicts import CRITICAL, INFO, WARNING, Case, HoldPolicy, Verdicts, verdict_levels
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.memory_trend import Floor, MemoryTrend
from schemas.text import duration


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
    first_command = LIST_PROCESSES
    precedence = 110
    needs = (("memory_used_mib",),)
    also_reads = ("memory_total_mib", "utilization_pct")

    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        leaks = window.of(MemoryTrend)
        if self.is_quiet(leaks.leaking):
            return None
        urgent = leaks.left_s <= tuned.critical_within_s
        severity = np.select([leaks.young, urgent, leaks.familiar], [INFO, CRITICAL, INFO], WARNING)
        return Verdicts(
            verdict_levels(leaks.leaking, severity, leaks.settled),
            window.readings.covered_s,
            HoldPolicy(tuned.hold_s, tuned.clear_s, needs_samples=True),
            partial(self._explain, window),
        )

    def _explain(self, window: Window, case: Case) -> Explanation:
        now, leaks = window.readings, window.of(MemoryTrend)
        rate_mib_per_s, left_s = leaks.rate_mib_per_s, leaks.left_s
        sized = not np.isnan(left_s[case.slots]).any()
        slot, _ = case.worst(-left_s if sized else rate_mib_per_s)
        used_gib, rate_gib_per_h = now.memory_floor_mib[slot] / 1024, rate_mib_per_s[slot] * 3600 / 1024
        outlook = (
            f"{used_gib:.1f} of {window.memory_total_mib[slot] / 1024:.1f} GiB, and runs out in about "
            f"{duration(left_s[slot])}"
            if sized
            else f"{used_gib:.1f} GiB (record memory.total to get the time until it runs out)"
        )
        floor = leaks.floor_of(slot)
        return Explanation(
            summary=f"Memory on {case.names} is rising by {rate_gib_per_h:.1f} GiB an hour under {case.job}; "
            f"it stands at {outlook}.",
            action="Checkpoint now, since running out of memory loses all work since the last one; then look "
            "for tensors that are kept across steps, such as losses logged with their graph.",
            blame="application",
            reference=f"its own memory floor over the last {duration(floor.steps * floor.step_s)}",
            facts={
                "memory_used_mib": now.memory_floor_mib[slot],
                "memory_total_mib": window.memory_total_mib[slot],
                "growth_mib_per_hour": rate_gib_per_h * 1024,
                "time_to_oom_s": left_s[slot],
            },
            evidence=[window.series("Memory floor", "MiB", floor.ring, np.array([slot]), floor.step_s)],
            started_ms=_onset_ms(window, floor, slot),
        )


def _onset_ms(window: Window, floor: Floor, slot: int) -> int:
    """The last moment at which the floor was at its lowest, within the span that showed the leak."""
    cells = read_ring(floor.ring, floor.step_s * 1000, window.end_ms, np.array([slot]))[0]
    return window.end_ms - int(np.nanargmin(cells[::-1][: floor.steps])) * floor.step_s * 1000
