"""The driver says that a GPU must be reset, or its node rebooted. That needs no kernel log to be seen."""

from functools import partial

import numpy as np

from detectors.arrays.columns import Bools, Column, Floats, Ints
from detectors.arrays.groups import group_count
from detectors.baselines.table import Baselines
from detectors.causes import Pair, broke_node, near_on_gpu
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
from detectors.hardware.xid.catalog import RECOVERY_ACTIONS, Remedy
from detectors.hardware.xid.lines import ACTIONS
from detectors.settings import DetectorSettings, Seconds
from detectors.verdicts import CRITICAL, RESTARTS_WAIT, WARNING, Case, PendingPolicy, Verdicts, verdict_levels
from detectors.window import Window
from schemas.health import MARKED_UNHEALTHY

# Each remedy's cause, and what the driver asks for.
_REQUESTS = {
    Remedy.INVESTIGATE: ("unknown recovery action", "an action that Warpvane doesn't know"),
    Remedy.STOP_PEER_TRAFFIC: ("peer traffic must stop", "peer-to-peer traffic to stop"),
    Remedy.RECOVER_IMEX: ("IMEX recovery needed", "the IMEX domain to be recovered"),
    Remedy.RESET_GPU: ("reset needed", "a reset"),
    Remedy.DRAIN_AND_RESET: ("drain and reset needed", "a reset once the work has drained"),
    Remedy.REBOOT_NODE: ("reboot needed", "a reboot of the node"),
}
_ACTIONS = ACTIONS | {Remedy.INVESTIGATE: "Read the recovery action (`{read_details}`), and follow it."}
_UNHEALTHY = Description(
    "a fault for which the exporter reports the GPU as unhealthy",
    "Read its error counts (`{read_memory_errors}`), then drain the node and reset the GPU (`{reset_gpu}`). "
    "If it stays unhealthy, run `{bug_report}`, and contact the vendor.",
)
# By default, a missing GPU has its own alert within this time and this many samples more.
_LOST_WITHIN_S, _LOST_WITHIN_SAMPLES = 90, 4
# By NVML's code.
_REMEDIES = np.array([RECOVERY_ACTIONS.get(code, Remedy.INVESTIGATE) for code in range(256)])
_REMEDIES[MARKED_UNHEALTHY] = Remedy.DRAIN_AND_RESET


class NeedsRecoverySettings(DetectorSettings, frozen=True):
    clear_s: Seconds = 60
    """How long the driver must ask for nothing."""


def _comes_with(pair: Pair) -> bool:
    """After one GPU's fatal fault, the driver asks for the node's reboot on all of them."""
    return near_on_gpu(pair) or broke_node(pair)


class NeedsRecovery(CutShortDetector):
    kind = "needs_recovery"
    settings = NeedsRecoverySettings
    noun = "a request for recovery"
    first_command = "{read_recovery_action}"
    causes = dict.fromkeys((*LOGGED_KINDS, "gpu_lost"), _comes_with) | dict.fromkeys(
        ("memory_errors", "fabric_errors"), near_on_gpu
    )
    precedence = 45
    finds_hardware_faults = breaks_gpus = True
    faults_by = "gpu"
    scope = "node"
    needs = (("recovery_action",),)

    was_sound = Column(np.bool_)
    is_waiting = Column(np.bool_)

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now = window.readings
        suspect, sound = now.recovery_action > 0, now.recovery_action == 0
        self.was_sound[sound] = True
        if self.is_quiet(suspect):
            return None
        remedies = _REMEDIES[np.nan_to_num(now.recovery_action).astype(np.intp)]
        # As in DCGM: once peer traffic has stopped, the GPU may turn out to need nothing.
        is_broken = remedies > Remedy.STOP_PEER_TRAFFIC
        return Verdicts(
            verdict_levels(suspect, np.where(is_broken, CRITICAL, WARNING), sound),
            now.covered_s * (not self._has_ended),
            PendingPolicy(
                self._hold_s(window, remedies), settings.clear_s, RESTARTS_WAIT, critical_after_s=0
            ),
            partial(self._explain, window, remedies),
            losing_gpus=(is_broken & ~now.working).astype(np.float64),
            causes=remedies,
        )

    def _cut_short(self) -> Bools:
        return self.is_waiting

    def _hold_s(self, window: Window, remedies: Ints) -> Floats:
        """Beside a GPU that has just gone, a request for a reboot waits for that GPU's alert to lead."""
        now, node_status = window.readings, window.node_status
        missing = node_status.gone | (self.was_sound & (now.covered_s > 0) & ~now.was_read)
        waits = (remedies == Remedy.REBOOT_NODE) & (group_count(missing, node_status.node) > 0)
        np.copyto(self.is_waiting, waits & (not self._has_ended), where=(now.covered_s > 0) | waits)
        interval_s = np.nan_to_num(node_status.interval_ms) / 1000
        return np.where(self.is_waiting, _LOST_WITHIN_S + _LOST_WITHIN_SAMPLES * interval_s, 0)

    def _explain(self, window: Window, remedies: Ints, case: Case) -> Explanation:
        unhealthy = window.readings.recovery_action == MARKED_UNHEALTHY

        def describe(slot: int) -> Description:
            if unhealthy[slot]:
                return _UNHEALTHY
            remedy = Remedy(remedies[slot])
            return Description(
                f"a fault for which the driver asks for {_REQUESTS[remedy][1]}", _ACTIONS[remedy]
            )

        slots = gravest_first(case, remedies)
        return Explanation(
            *describe_each(case, slots, remedies, describe),
            blame="driver",
            reference="the driver's own recovery action",
            cause="marked unhealthy" if unhealthy[slots[0]] else _REQUESTS[Remedy(remedies[slots[0]])][0],
            facts={"recovery_action": window.readings.recovery_action[slots[0]]},
            evidence=[window.utilization_series(case.slots)],
            started_ms=earlier_start_ms(self.cluster, case, self.was_sound),
            blocks_job=bool(remedies[slots[0]] in (Remedy.RESET_GPU, Remedy.REBOOT_NODE)),
        )
