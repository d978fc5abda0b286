"""A GPU is gone or unreadable while its node still reports."""

from functools import partial

import numpy as np

from detectors.arrays.columns import Column
from detectors.arrays.groups import group_count
from detectors.baselines.table import Baselines
from detectors.causes import (
    Pair,
    broke_node,
    near_on_gpu,
)
from detectors.cluster import GpuSettings, Node, model_on
from detectors.findings import Explanation
from detectors.hardware.logged_fault import is_one_fault
from detectors.hardware.logged_fault_catalog import REBOOT_FOR_MISMATCH
from detectors.hardware.unlisted import UnlistedDetector
from detectors.settings import DetectorSettings, Profile, Seconds
from detectors.verdicts import (
    CRITICAL,
    RESTARTS_WAIT,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from schemas.cluster import DRIVER_PROBLEMS, GPU_PROBLEMS, Problem
from schemas.incidents import Incident, Severity
from schemas.text import duration
from schemas.vendors import vendor_of

_MISSED_SAMPLES = 2.5
_REBOOT = "Drain and reboot the node. Contact the vendor if the GPU doesn't return, or goes again."
_DRIVER_ACTIONS = {
    "driver_mismatch": REBOOT_FOR_MISMATCH,
    "driver_hung": "Drain and reboot the node; run `{bug_report}` first if it still answers.",
}


class GpuLostSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 60
    """How long it must be unreadable, and at least three samples unless the collector says why."""
    clear_s: Seconds = 120
    """How long it must be back."""


def _shown_in_log(pair: Pair) -> bool:
    """A fault of the whole node, such as Fabric Manager's, takes no single GPU away."""
    is_of_its_extent = pair.cause.gpus or pair.cause.blame == "hardware" or pair.symptom.blame == "driver"
    return pair.fatal() and bool(is_of_its_extent) and is_one_fault(pair)


class GpuLost(WindowDetector):
    kind = "gpu_lost"
    settings = GpuLostSettings
    noun = "a lost GPU"
    first_command = "{list_gpus}"
    causes = {
        "xid": broke_node,
        "logged_fault": _shown_in_log,
        "needs_recovery": broke_node,
        "memory_errors": lambda pair: pair.fatal() and near_on_gpu(pair),
    }
    precedence = 40
    finds_hardware_faults = True
    breaks_gpus = True
    faults_by = "gpu"
    scope = "node"
    also_reads = ("utilization_pct",)

    was_read = Column(np.bool_)

    def recall(self, slots: list[int], incident: Incident) -> None:
        self.was_read[slots] = True

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, node_status = window.readings, window.node_status
        read = now.was_read
        self.was_read[read] = True
        ended_gone = node_status.ended_gone & (node_status.heard_ms < window.end_ms)
        unread = ((now.covered_s > 0) & ~read & ~node_status.paused) | ended_gone
        if self.is_quiet(unread):
            return None
        # When no GPU of a node has readings, only the collector can say whether the GPUs are to blame.
        alone = self.was_read & (group_count(read, node_status.node) > 0)
        is_reported = node_status.gone | node_status.driver_down
        # An alert can't be muted, so a planned reboot must not add the node's other GPUs to it.
        unread &= ~(node_status.cordoned & ~alone & (group_count(self.is_firing(), node_status.node) > 0))
        # A row or two may simply have been dropped, unless the collector says why.
        hold_s = np.where(
            is_reported,
            settings.hold_s,
            np.fmax(settings.hold_s, _MISSED_SAMPLES * node_status.interval_ms / 1000),
        )
        return Verdicts(
            verdict_levels(unread & (alone | is_reported), CRITICAL, read),
            np.minimum(now.covered_s, hold_s / 2),
            PendingPolicy(
                np.where(ended_gone, 0, hold_s), settings.clear_s, RESTARTS_WAIT, critical_after_s=0
            ),
            partial(_explain, window),
            np.ones(self.capacity),
        )


def _explain(window: Window, case: Case) -> Explanation:
    problems, lasted = case.notes.problems, duration(case.lasted_s)
    if driver := next((each for each in problems if each.kind in DRIVER_PROBLEMS), None):
        summary = f"No GPU on {case.node} has been usable for {lasted}: {driver.detail.rstrip('.')}."
        action = _DRIVER_ACTIONS.get(
            driver.kind,
            "See why the driver isn't up (`{show_status}`, `{read_driver_log}`), and reinstall it.",
        )
    else:
        said = next((f": {each.detail.rstrip('.')}" for each in problems if each.kind in GPU_PROBLEMS), "")
        is_brief = (
            window.node_status.ended_gone[case.slots].all() and case.suspected_s < GpuLostSettings().hold_s
        )
        when = "at the end of the recording" if is_brief else f"for {lasted} on a live node"
        summary = f"{case.names} {case.verb('has', 'have')} given no readings {when}{said}."
        action = _REBOOT
    return Explanation(
        summary,
        case.advise(action),
        blame="driver" if driver else "hardware",
        reference="the node's inventory",
        cause=driver.kind.replace("_", " ") if driver else "no answer",
        facts={"lost_gpus": len(case.slots)},
        evidence=[window.utilization_series(case.slots)],
        blocks_job=True,
    )


class UnlistedGpu(UnlistedDetector):
    """GPUs that were already broken when their node first reported."""

    kind = GpuLost.kind
    other_name = "unlisted_gpu"
    settings = GpuLostSettings
    severity = Severity.CRITICAL

    def hold_s(self, profile: Profile) -> int:
        return profile.of(GpuLostSettings).hold_s

    def explain(self, node: Node, problem: Problem) -> Explanation | None:
        # A driver that is merely missing is left out, since that is how a node with no GPUs looks.
        if driver := problem.kind in ("driver_mismatch", "driver_hung", "driver_not_loaded"):
            is_unlisted = not node.gpus
        else:
            # A GPU that has dropped out of the inventory is the likelier subject, and has its own incident.
            known = problem.gpu or any(gpu.dropped_ms for gpu in node.gpus.values())
            is_unlisted = problem.kind in GPU_PROBLEMS and not known
        if not is_unlisted:
            return None
        return Explanation(
            f"{'No GPU' if driver else 'A GPU'} on {node.name} has {'ever' if driver else 'never'} given "
            f"readings: {problem.detail.rstrip('.')}.",
            vendor_of(model_on(node)).advise(_DRIVER_ACTIONS.get(problem.kind, _REBOOT)),
            blame="driver" if driver else "hardware",
            reference="what the node's collector says",
            cause=problem.kind.replace("_", " ") if driver else "no answer",
        )
