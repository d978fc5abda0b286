"""Work stays piled on some GPUs of a pool, which are contended or hot while others are free."""

from functools import partial

import numpy as np

from detectors.arrays.columns import Bools
from detectors.arrays.groups import group_count
from detectors.baselines.table import Baselines
from detectors.causes import (
    Pair,
)
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Percent, Seconds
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
from schemas.text import counted, duration

_HOT_WITHIN_C = 5
# A shared GPU with no more than this given out, and nothing running, has room for a neighbour's work.
_ROOMY_SHARE = 0.5


class HotspotSettings(DetectorSettings, frozen=True):
    contended_pct: Percent = 90.0
    """The utilisation from which sharers queue."""
    hold_s: Seconds = 1800
    """How long it must last."""
    clear_s: Seconds = 600
    """How long it must be gone."""


class Hotspot(WindowDetector):
    kind = "hotspot"
    settings = HotspotSettings
    noun = "a hotspot"
    first_command = "{sample_processes}"
    causes = dict.fromkeys(("overheating", "throttling"), Pair.same_gpu)
    precedence = 200
    is_side_effect = True
    scope = "pool"
    needs = (("utilization_pct",),)
    also_reads = ("temperature_c",)
    info_can_be_raised = True

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, placed, node_status = window.readings, window.placement, window.node_status
        # MIG slices have their own SMs, so a full card slows none of them.
        contended = (
            (placed.sharers > 1) & ~node_status.sliced & (now.utilization_pct >= settings.contended_pct)
        )
        hot = window.allocated & now.working & (window.temperature_margin_c <= _HOT_WITHIN_C)
        if self.is_quiet(contended | hot):
            return None
        open_for_work = now.idle & node_status.bindings_known & ~node_status.closed
        free = group_count(open_for_work & (placed.run < 0), node_status.pool)
        roomy = group_count(open_for_work & (placed.held_share <= _ROOMY_SHARE), node_status.pool)
        suspect = (contended & (roomy > 0)) | (hot & (free > 0))
        spare = np.where(contended, roomy, free)
        return Verdicts(
            verdict_levels(suspect, np.where(contended, WARNING, INFO), ~np.isnan(now.utilization_pct)),
            now.covered_s,
            PendingPolicy(settings.hold_s, settings.clear_s),
            partial(_explain, window, contended),
            # What the free GPUs could be doing for those who queue on these.
            1.0
            * contended
            * np.minimum(placed.sharers - 1, roomy / np.maximum(group_count(contended, node_status.pool), 1)),
            figures={
                "utilization_pct": now.utilization_pct,
                "temperature_c": now.temperature_c,
                "sharers": placed.sharers.astype(np.float64),
                "free_gpus": spare,
            },
        )


def _explain(window: Window, contended: Bools, case: Case) -> Explanation:
    slot, _ = case.worst(contended[case.slots] * window.placement.sharers[case.slots])
    case, others = case.split(slot, contended[case.slots] == contended[slot])
    facts = {name: case.mean(name) for name in ("sharers", "free_gpus", "utilization_pct", "temperature_c")}
    pool = f"pool {case.notes.pool}" if case.notes.pool else "the cluster"
    if contended[slot]:
        state = f"{facts['utilization_pct']:.0f}% under {counted(round(facts['sharers']), 'workload')}"
    else:
        state = f"{facts['temperature_c']:.0f} °C"
    return Explanation(
        summary=f"{case.names} {case.verb('has', 'have')} averaged {state} for {duration(case.lasted_s)}, "
        f"while {pool} had about {counted(round(facts['free_gpus']), 'like GPU')} to spare"
        f"{case.also('overworked', others)}.",
        action="Move some of this work to the free GPUs, and have the scheduler spread it in future.",
        blame="unknown",
        reference="the pool's other GPUs of that model",
        cause="contended" if contended[slot] else "hot",
        facts=facts,
        evidence=[window.utilization_series(case.slots)],
    )
