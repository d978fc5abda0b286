"""New uncorrectable ECC errors, a storm of corrected ones, or a row remap that is pending or has failed."""

from functools import partial

import numpy as np

from detectors.baselines import Baselines
from detectors.causes import (
    near_on_gpu,
)
from detectors.cluster import Tuned
from detectors.columns import Column, Ints
from detectors.counters import fade_in, rise
from detectors.findings import Explanation
from detectors.settings import DetectorSettings, Positive, Seconds
from detectors.verdicts import (
    CRITICAL,
    WARNING,
    Case,
    HoldPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import HISTORY_WINDOWS, Window
from detectors.windowed import WindowDetector
from schemas.incidents import Incident
from schemas.text import counted, duration

_METRICS = ("ecc_uncorrected", "ecc_corrected", "remap_pending", "remap_failed")
_RATE_MEMORY_S = 120
# In rising order of urgency.
_NONE, _STORM, _PENDING, _UNCORRECTED, _FAILED = range(5)
_CAUSES = ("", "corrected ECC storm", "row remap pending", "uncorrectable ECC", "row remap failed")
_RESET = "reset it (`nvidia-smi -r -i {gpu}`)"


class MemoryErrorsSettings(DetectorSettings, frozen=True):
    corrected_per_min: Positive = 20
    """The rate of corrected errors that is a storm."""
    hold_s: Seconds = 180
    """How long a storm must last."""
    clear_s: Seconds = 1800
    """How long it must be over."""


class MemoryErrors(WindowDetector):
    kind = "memory_errors"
    settings = MemoryErrorsSettings
    noun = "memory errors"
    first_command = "nvidia-smi{gpus} -q -d ECC,ROW_REMAPPER"
    causes = {"xid": near_on_gpu}
    precedence = 30
    finds_hardware_faults = True
    faults_by = "gpu"
    scope = "node"
    needs = (_METRICS,)

    last_uncorrected = Column(np.float64, np.nan)
    last_corrected = Column(np.float64, np.nan)
    # Since the counter was last reset, which is when the GPU was.
    new_uncorrected = Column(np.float64)
    recent_corrected = Column(np.float64)
    new_errors = Column(np.float32, np.nan, HISTORY_WINDOWS)
    worst = Column(np.int8)

    def recall(self, slots: list[int], incident: Incident) -> None:
        self.new_uncorrected[slots] = incident.facts.get("new_uncorrected_errors", 0)
        self.worst[slots] = _CAUSES.index(incident.cause) if incident.cause in _CAUSES else _NONE

    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        if not window.has(*_METRICS):
            return None
        now = window.readings
        # After a cold start there is no last reading, but a counter below our own count was reset too.
        self.new_uncorrected[now.ecc_uncorrected < np.fmax(self.last_uncorrected, self.new_uncorrected)] = 0
        uncorrected = rise(now.ecc_uncorrected, self.last_uncorrected)
        self.new_uncorrected[:] += np.fmax(uncorrected, 0)
        corrected = rise(now.ecc_corrected, self.last_corrected)
        fade_in(self.recent_corrected, corrected, now.covered_s, _RATE_MEMORY_S)
        window.write(self.new_errors, np.fmax(corrected, uncorrected))

        # One burst, however large, is over before the hold is.
        storm = (self.recent_corrected * 60 / _RATE_MEMORY_S >= tuned.corrected_per_min) & (corrected > 0)
        signs = np.array([now.ecc_corrected, now.remap_pending, now.ecc_uncorrected, now.remap_failed])
        shown = [storm, now.remap_pending > 0, (self.new_uncorrected > 0) & ~np.isnan(signs[2]), signs[3] > 0]
        if self.is_quiet(shown[0] | shown[1] | shown[2] | shown[3]):
            return None
        fault = np.select(shown[::-1], [_FAILED, _UNCORRECTED, _PENDING, _STORM], _NONE)
        np.copyto(self.worst, fault, where=fault > _NONE, casting="unsafe")
        # Only the metric that showed a fault can show that it is over.
        readable = ~np.isnan(signs[np.maximum(self.worst - 1, 0), np.arange(self.capacity)])
        return Verdicts(
            verdict_levels(fault > _NONE, np.where(fault >= _UNCORRECTED, CRITICAL, WARNING), readable),
            now.covered_s,
            HoldPolicy(
                np.where(fault == _STORM, tuned.hold_s, 0),
                np.where(self.worst == _STORM, tuned.clear_s, 0),
                clear_weight=1,
                critical_after_s=0,
            ),
            partial(self._explain, window, fault),
            causes=fault,
        )

    def _explain(self, window: Window, fault: Ints, case: Case) -> Explanation:
        slot, gpu = case.worst(fault)
        new, per_min = int(self.new_uncorrected[slot]), self.recent_corrected[slot] * 60 / _RATE_MEMORY_S
        what, action = {
            _FAILED: (
                "failed to replace a faulty memory row, so the memory can no longer mend itself",
                "Drain the node, run `nvidia-bug-report.sh`, and contact the vendor.",
            ),
            _UNCORRECTED: (
                f"had {counted(new, 'new uncorrectable memory error')}, so what ran there may be corrupt",
                f"Stop the work on this GPU and {_RESET}; restart the job from an earlier checkpoint.",
            ),
            _PENDING: (
                "a faulty memory row that stays in use until the next reset",
                f"Let the work on this GPU finish, then {_RESET}.",
            ),
            _STORM: (
                f"corrected about {per_min:,.0f} memory errors a minute for {duration(case.held_s)}",
                "Run `dcgmi diag -r 3` when the GPU is free: such a storm often comes before a failure.",
            ),
        }[int(fault[slot])]
        return Explanation(
            summary=f"{case.names} {case.verb('has', 'have')} {what}.",
            action=action.format(gpu=gpu.argument),
            blame="hardware",
            reference="its own counters when they were last read",
            cause=_CAUSES[fault[slot]],
            facts={"new_uncorrected_errors": new, "corrected_errors_per_min": per_min},
            evidence=[window.series("New ECC errors", "errors", self.new_errors, np.array([slot]))],
        )
