"""A GPU has not joined its NVLink fabric, or says that the fabric is unhealthy."""

from functools import partial
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Column, Ints, where_true
from detectors.baselines.table import Baselines
from detectors.causes import near_on_node
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.hardware.cut_short import CutShortDetector
from detectors.hardware.per_gpu import (
    LOGGED_KINDS,
    Description,
    describe_each,
    earlier_start_ms,
    gravest_first,
)
from detectors.settings import DetectorSettings, Seconds
from detectors.verdicts import (
    CRITICAL,
    RESTARTS_WAIT,
    UNKNOWN,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from schemas.gpu_models import is_superchip
from schemas.health import FabricField, FabricState, FabricSummary
from schemas.incidents import Blame, Incident
from schemas.text import duration

_METRICS = ("fabric_state", "fabric_health_summary", "fabric_health_mask")
# Utilisation reads high for a moment while the driver scrubs the memory, which is no work.
_REAL_WORK_S = 90

_MANAGER = (
    "Read Fabric Manager's log (`journalctl -u nvidia-fabricmanager`), check that its version is the "
    "driver's, and restart it; in an NVL rack, check the switch trays instead. If that fails, drain and "
    "reboot the node."
)
_SWITCHES = "Read the fabric's health (`{read_details}`), and check the NVLink switches and their cables"
_DRAIN = f"Keep jobs that span GPUs off this node. {_SWITCHES}; then reset its GPUs together."


class _Cause(NamedTuple):
    name: str
    level: int
    blame: Blame
    what: str
    action: str
    # A sound GPU passes through it, so it is a fault only once it has lasted.
    passes: bool = False


# In rising order of urgency. A GPU's cause is its place here, and 0 is none.
_CAUSES = (
    _Cause("", WARNING, "unknown", "", ""),
    _Cause(
        "fabric degraded",
        WARNING,
        "hardware",
        "less than full bandwidth on the NVLink fabric",
        f"{_SWITCHES}. Jobs that span GPUs run slower meanwhile.",
    ),
    _Cause("fabric unhealthy", CRITICAL, "hardware", "reported that the NVLink fabric is unhealthy", _DRAIN),
    _Cause(
        "fabric recovering",
        WARNING,
        "hardware",
        "been waiting for the NVLink fabric to recover",
        _DRAIN,
        True,
    ),
    _Cause("fabric route unhealthy", CRITICAL, "hardware", "an unhealthy route in the NVLink fabric", _DRAIN),
    _Cause(
        "fabric misconfigured",
        CRITICAL,
        "unknown",
        "reported that the NVLink fabric is wrongly configured",
        "Read which setting is wrong (`{read_details}`), and correct it in the fabric's manager. "
        "Keep jobs that span GPUs off this node meanwhile.",
    ),
    _Cause("fabric not joined", CRITICAL, "driver", "been waiting to join the NVLink fabric", _MANAGER, True),
    _Cause("fabric registration failed", CRITICAL, "driver", "failed to join the NVLink fabric", _MANAGER),
)
_NAMES = [cause.name for cause in _CAUSES]
_LEVELS, _PASSES = np.array([each.level for each in _CAUSES]), np.array([each.passes for each in _CAUSES])
_NOT_JOINED = _NAMES.index("fabric not joined")


class FabricErrorsSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 300
    """How long a GPU may take to join the fabric, or the fabric to recover."""
    clear_s: Seconds = 120
    """How long it must be healthy again."""


class FabricErrors(CutShortDetector):
    kind = "fabric_errors"
    settings = FabricErrorsSettings
    noun = "fabric errors"
    first_command = "{read_details}"
    causes = dict.fromkeys((*LOGGED_KINDS, "gpu_lost"), near_on_node)
    precedence = 42
    finds_hardware_faults = True
    faults_by = "gpu"
    scope = "node"
    needs = (_METRICS,)

    # The cause that it last showed, whether it still does, and for how long it has without a break.
    cause = Column(np.int8)
    is_shown = Column(np.bool_)
    shown_s = Column(np.float64)
    shown_since_ms = Column(np.float64, np.nan)
    is_superchip = Column(np.bool_)
    worked_outside_s = Column(np.float64)
    was_sound = Column(np.bool_)

    def recall(self, slots: list[int], incident: Incident) -> None:
        self.cause[slots] = _NAMES.index(incident.cause) if incident.cause in _NAMES else 0

    def _cut_short(self) -> Bools:
        """A snapshot ends within the pending period. A GPU that it never shows healthy is reported anyway."""
        cut_short: Bools = self.is_shown & _PASSES[self.cause] & ~self.was_sound
        return cut_short

    def has_inputs(self, window: Window) -> bool:
        return self._has_ended or super().has_inputs(window)

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        if self._has_ended:
            return self._verdicts_at_end(window, settings)
        now = window.readings
        causes = self._read_causes(window)
        suspect = causes > 0
        # Only the metric that showed a fault can show that it is over.
        has_health = (now.fabric_health_summary > 0) | (now.fabric_health_mask > 0)
        has_state = now.fabric_state > 0
        sound = ~suspect & np.where(self.cause >= _NOT_JOINED, has_state, has_health)
        sound |= ~suspect & has_state & (self.cause == 0)
        self.was_sound[sound] = True
        goes_on = self.is_shown & (causes == self.cause)
        np.copyto(self.shown_s, goes_on * (self.shown_s + now.covered_s), where=suspect)
        np.copyto(self.shown_since_ms, now.first_ms, where=suspect & ~goes_on)
        np.copyto(self.is_shown, suspect, where=suspect | sound)
        np.copyto(self.cause, causes, where=suspect, casting="unsafe")
        if self.is_quiet(suspect):
            return None
        is_unusable = (causes >= _NOT_JOINED) & ~self._works_anyway(window)
        levels = np.where((causes >= _NOT_JOINED) & ~is_unusable, WARNING, _LEVELS[causes])
        return Verdicts(
            verdict_levels(suspect, levels, sound),
            now.covered_s,
            PendingPolicy(
                _PASSES[causes] * settings.hold_s, settings.clear_s, RESTARTS_WAIT, critical_after_s=0
            ),
            partial(self._explain, window, settings),
            losing_gpus=is_unusable.astype(np.float64),
            causes=causes,
        )

    def _verdicts_at_end(self, window: Window, settings: GpuSettings) -> Verdicts:
        """They add no time, and can't lower what has already been said."""
        no_time = np.zeros(self.capacity)
        return Verdicts(
            np.where(self._cut_short() | (self.is_shown & ~_PASSES[self.cause]), WARNING, UNKNOWN),
            no_time,
            PendingPolicy(no_time, settings.clear_s),
            partial(self._explain, window, settings),
            causes=self.cause,
        )

    def _works_anyway(self, window: Window) -> Bools:
        return window.readings.working | (self.worked_outside_s >= _REAL_WORK_S)

    def _read_causes(self, window: Window) -> Ints:
        now = window.readings
        state, summary = now.fabric_state, now.fabric_health_summary
        mask = np.fmax(now.fabric_health_mask, 0).astype(np.int64)

        def is_set(field: FabricField) -> Bools:
            found: Bools = mask >> field & 0b11 == 1
            return found

        is_outside = (state < FabricState.JOINED) | (state == FabricState.FAILED)
        worked_s = (self.worked_outside_s + now.working * now.covered_s) * is_outside
        np.copyto(self.worked_outside_s, worked_s, where=state > 0)
        # Where no Fabric Manager is needed none ever starts, and the GPU works all the same.
        not_started = (state == FabricState.NOT_STARTED) & ~self._works_anyway(window)
        for slot in where_true(not_started & ~self.is_superchip).tolist():
            self.is_superchip[slot] = is_superchip(self.cluster.gpu(slot).model)
        shown = np.array(
            [
                is_set(FabricField.DEGRADED_BANDWIDTH) | (summary == FabricSummary.LIMITED),
                summary == FabricSummary.UNHEALTHY,
                is_set(FabricField.ROUTE_RECOVERY) | is_set(FabricField.ACCESS_TIMEOUT_RECOVERY),
                is_set(FabricField.UNHEALTHY_ROUTE),
                mask >> FabricField.MISCONFIGURATION & 0b1111 > 1,
                (not_started & ~self.is_superchip) | (state == FabricState.IN_PROGRESS),
                state == FabricState.FAILED,
            ]
        )
        # A GPU's health means nothing until it has joined.
        shown[: _NOT_JOINED - 1] &= ~is_outside
        return np.where(np.logical_or.reduce(shown), len(shown) - shown[::-1].argmax(axis=0), 0)

    def _explain(self, window: Window, settings: GpuSettings, case: Case) -> Explanation:
        works = self._works_anyway(window)

        def describe(slot: int) -> Description:
            cause = _CAUSES[self.cause[slot]]
            what, lasted_s = cause.what, self.shown_s[slot]
            if cause.passes and lasted_s:
                what += f" for {duration(lasted_s)}"
            if self.cause[slot] >= _NOT_JOINED and not works[slot]:
                what += ", and CUDA can't start without it"
            if cause.passes and self._has_ended and lasted_s < settings.hold_s[slot]:
                return Description(
                    what, f"Look again in a few minutes, as this may pass by itself. {cause.action}"
                )
            return Description(what, cause.action)

        slots = gravest_first(case, self.cause)
        lead = _CAUSES[self.cause[slots[0]]]
        return Explanation(
            *describe_each(case, slots, self.cause, describe),
            blame=lead.blame,
            reference="the GPU's own account of its fabric",
            cause=lead.name,
            facts={name: getattr(window.readings, name)[slots[0]] for name in _METRICS},
            evidence=[window.utilization_series(case.slots)],
            started_ms=earlier_start_ms(self.cluster, case, self.was_sound, or_on_node=True)
            or int(self.shown_since_ms[case.slots].min()),
            blocks_job=True,
        )
