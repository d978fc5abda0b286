"""Power held at its limit for long. That is how a healthy GPU works flat out, so it is only noted."""

from functools import partial

import numpy as np

from detectors.baselines.table import Baselines
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.hardware.clock_limits import has_impossible_power, if_known
from detectors.settings import DetectorSettings, Seconds
from detectors.verdicts import (
    INFO,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from detectors.workload.ranks import Barriers
from schemas.text import duration

_AT_LIMIT = 0.96
_CAPPED_SHARE = 0.9


class PowerLimitSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 3600
    """How long power must be at its limit to be noted."""
    clear_s: Seconds = 1800
    """How long it must be below."""


class PowerLimit(WindowDetector):
    kind = "throttling"
    settings = PowerLimitSettings
    other_name = "power_limit"
    needs = (("utilization_pct",), ("power_limit_w", "clock_reasons"))
    also_reads = ("power_w",)
    info_can_be_raised = True
    refreshes_apart = 3

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now = window.readings
        share_of_limit = now.power_w / np.maximum(now.power_limit_w, 1)
        capped_share = now.power_cap_share * now.busy_share
        at_limit = np.where(
            np.isnan(share_of_limit), capped_share >= _CAPPED_SHARE, share_of_limit >= _AT_LIMIT
        )
        at_limit &= ~has_impossible_power(now, window.power_limit_w)
        if self.is_quiet(at_limit):
            return None
        evaluated = (
            ~np.isnan(np.fmax(share_of_limit, capped_share)) & window.allocated & ~window.of(Barriers).waiting
        )
        return Verdicts(
            verdict_levels(at_limit & evaluated, INFO, evaluated),
            now.covered_s,
            PendingPolicy(settings.hold_s, settings.clear_s, clear_weight=1),
            partial(_explain, window),
            figures={"power_w": now.power_w, "power_limit_w": now.power_limit_w},
        )


def _explain(window: Window, case: Case) -> Explanation:
    slot, gpu = case.longest()
    case, others = case.split(slot, ~(case.distances(case.means("power_limit_w"), slot) >= 1))
    power_w, limit_w = case.mean("power_w"), case.mean("power_limit_w")
    limit = if_known(" of {:.0f} W", limit_w)
    return Explanation(
        summary=f"{case.names} {case.verb('has', 'have')} worked at the power limit{limit} for "
        f"{duration(case.lasted_s)} under {case.job}{if_known(', drawing {:.0f} W on average', power_w)}"
        f"{case.also('at the limit', others)}.",
        action=case.advise(
            "Nothing to do. If the limit is below the card's highest "
            "(`{read_power_limits}`), raising it may speed the job up.",
            [gpu],
        ),
        blame="application",
        reference="its enforced power limit",
        cause="at power limit",
        facts={"power_w": power_w, "power_limit_w": limit_w},
        evidence=[window.series("Power", "W", window.history.power_w, case.slots)],
    )
