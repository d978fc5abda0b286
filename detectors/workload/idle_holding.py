"""A GPU is allocated, and does no meaningful compute."""

from functools import partial

import numpy as np

from detectors.arrays.columns import Column
from detectors.baselines.table import Baselines
from detectors.causes import (
    BROKEN_RUN,
    Pair,
)
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Seconds
from detectors.verdicts import (
    INFO,
    RESTARTS_WAIT,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.idle_periods import IdlePeriods
from detectors.workload.ranks import Barriers
from schemas.events import IDLE_UTILIZATION_PCT
from schemas.text import duration


class IdleHoldingSettings(DetectorSettings, frozen=True):
    info_after_s: Seconds = 600
    """Idle time until `info`."""
    warning_after_s: Seconds = 1800
    """Idle time until `warning`."""


class IdleHolding(WindowDetector):
    kind = "idle_holding"
    settings = IdleHoldingSettings
    noun = "idle GPUs"
    first_command = "{list_processes}"
    causes = BROKEN_RUN | {"hang": Pair.same_run, "imbalance": Pair.covers, "crash_loop": Pair.same_workload}
    precedence = 140
    needs = (("utilization_pct",),)
    also_reads = ("sm_activity_pct", "memory_used_mib")
    info_can_be_raised = True

    # How often the GPU has become busy. The first time is the run's start.
    busy_periods = Column(np.int32)
    was_working = Column(np.bool_)

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, idleness = window.readings, window.of(IdlePeriods)
        self.busy_periods[:] += now.working & ~self.was_working
        self.was_working[:] = now.working | (self.was_working & ~now.idle)
        if self.is_quiet(idleness.idle):
            return None

        # Serving waits for traffic by design: it is priced, but it pages nobody.
        severity = np.where(window.placement.serving, INFO, WARNING)
        # An idle period allows for blips, so whatever ends one restarts the wait.
        policy = PendingPolicy(
            settings.warning_after_s,
            np.zeros(self.capacity),
            RESTARTS_WAIT,
            settings.info_after_s,
            # Sparse samples can miss every burst, of work that has them. And a hang must alert first.
            needs_samples=(self.busy_periods > 1) | window.of(Barriers).waiting,
        )
        return Verdicts(
            verdict_levels(idleness.idle, severity, idleness.working),
            idleness.confirmed_s,
            policy,
            partial(_explain, window),
            window.placement.held_share,
        )


def _explain(window: Window, case: Case) -> Explanation:
    all_slots = case.slots
    case, others = case.split(case.longest()[0])
    memory_gib = window.readings.memory_floor_mib[case.slots].sum() / 1024
    memory = f", with {memory_gib:,.1f} GiB in use" if memory_gib >= 0.1 else ""
    them = "it" if len(all_slots) == 1 else "them"
    if window.placement.serving[case.slots[0]]:
        action = "If this much quiet is usual, run fewer replicas, scale to zero, or share the GPU."
    elif len(all_slots) < len(case.members):
        action = f"Put {them} to work, or request fewer GPUs."
    else:
        action = f"If the job is stuck or forgotten, stop it to free {them}."
    return Explanation(
        summary=f"{case.names} {case.verb('has', 'have')} been held by {case.job} for "
        f"{duration(case.lasted_s)} with no sustained compute{memory}{case.also('idle', others)}.",
        action=action,
        blame="application",
        reference=f"an idle GPU's {IDLE_UTILIZATION_PCT:.0f}% utilisation",
        facts={"idle_s": case.lasted_s, "memory_used_mib": memory_gib * 1024},
        evidence=[window.utilization_series(case.slots)],
    )
