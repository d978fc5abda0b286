"""A GPU is gone or unreadable while its node still reports."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from detectors.base import Detector
from detectors.baselines import Baselines
from detectors.causes import (
    broke_node,
    near_on_gpu,
)
from detectors.cluster import Cluster, Node, Tuned
from detectors.columns import Column
from detectors.events import Event, NodeEvent, NodeRemoved, StatusReported
from detectors.findings import Cleared, Explanation, Finding, Firing, GpuFault
from detectors.groups import group_count
from detectors.settings import DetectorSettings, Seconds
from detectors.state import Section, from_section, to_section
from detectors.verdicts import (
    CRITICAL,
    RESTARTS_WAIT,
    Case,
    HoldPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import Window
from detectors.windowed import WindowDetector
from schemas.cluster import DRIVER_PROBLEMS, GPU_PROBLEMS, Problem
from schemas.incidents import Incident, Severity
from schemas.text import duration

_MISSED_SAMPLES = 2.5
_REBOOT = "Drain and reboot the node; contact the vendor if the GPU doesn't return, or goes again."
_DRIVER_ACTIONS = {
    "driver_mismatch": "Reboot the node: its kernel module is not the version of its driver libraries.",
    "driver_hung": "Drain and reboot the node; run `nvidia-bug-report.sh` first if it still answers.",
}


class GpuLostSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 60
    """How long it must be unreadable, and at least three samples unless the collector says why."""
    clear_s: Seconds = 120
    """How long it must be back."""


class GpuLost(WindowDetector):
    kind = "gpu_lost"
    settings = GpuLostSettings
    noun = "a lost GPU"
    first_command = "nvidia-smi -L"
    causes = {"xid": broke_node, "memory_errors": lambda pair: pair.fatal() and near_on_gpu(pair)}
    precedence = 40
    finds_hardware_faults = True
    breaks_gpus = True
    faults_by = "gpu"
    scope = "node"
    also_reads = ("utilization_pct",)

    was_read = Column(np.bool_)

    def recall(self, slots: list[int], incident: Incident) -> None:
        self.was_read[slots] = True

    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        now, site = window.readings, window.site
        read = now.metric_bits > 0
        self.was_read[read] = True
        unread = (now.covered_s > 0) & ~read & ~site.paused
        if self.is_quiet(unread):
            return None
        # When no GPU of a node has readings, only the collector can say whether the GPUs are to blame.
        alone = self.was_read & (group_count(read, site.node) > 0)
        told = site.gone | site.driver_down
        # A row or two may simply have been dropped, unless the collector says why.
        hold_s = np.where(
            told, tuned.hold_s, np.fmax(tuned.hold_s, _MISSED_SAMPLES * site.interval_ms / 1000)
        )
        return Verdicts(
            verdict_levels(unread & (alone | told), CRITICAL, read),
            np.minimum(now.covered_s, hold_s / 2),
            HoldPolicy(hold_s, tuned.clear_s, RESTARTS_WAIT, critical_after_s=0),
            partial(_explain, window),
            np.ones(self.capacity),
        )


def _explain(window: Window, case: Case) -> Explanation:
    problems, lasted = case.notes.problems, duration(case.held_s)
    if driver := next((each for each in problems if each.kind in DRIVER_PROBLEMS), None):
        summary = f"No GPU on {case.node} has been usable for {lasted}: {driver.detail.rstrip('.')}."
        action = _DRIVER_ACTIONS.get(
            driver.kind, "See why the driver isn't up (`nvidia-smi`, `dmesg | grep NVRM`), and reinstall it."
        )
    else:
        said = next((f": {each.detail.rstrip('.')}" for each in problems if each.kind in GPU_PROBLEMS), "")
        summary = (
            f"{case.names} {case.verb('has', 'have')} given no readings for {lasted} on a live node{said}."
        )
        action = _REBOOT
    return Explanation(
        summary,
        action,
        blame="driver" if driver else "hardware",
        reference="the node's inventory",
        cause=driver.kind.replace("_", " ") if driver else "no answer",
        facts={"lost_gpus": len(case.slots)},
        evidence=[window.utilization_series(case.slots)],
        blocks_job=True,
    )


class UnlistedGpu(Detector):
    """GPUs that were already broken when their node was first heard from, and so are in no inventory."""

    kind = GpuLost.kind
    other_name = "unlisted"
    settings = GpuLostSettings
    listens_to = (StatusReported, NodeRemoved)

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._broken_since_ms: dict[str, int] = {}

    @classmethod
    def section(cls) -> str:
        return cls.kind

    def save(self) -> Section:
        return to_section(self._broken_since_ms)

    def restore(self, saved: Section) -> bool:
        self._broken_since_ms = (found := from_section(saved, dict[str, int])) or {}
        return found is not None

    def observe(self, event: Event) -> Sequence[Finding]:
        assert isinstance(event, NodeEvent)
        node, problems = event.node, self.cluster.problems(event.node.name)
        subject, broken = (
            f"{self.name()}:{node.name}",
            [each for each in problems if _is_unlisted(each, node)],
        )
        if isinstance(event, NodeRemoved) or not broken:
            self._broken_since_ms.pop(node.name, None)
            if isinstance(event, NodeRemoved):
                return [Cleared(subject=subject, resolution="node_removed")]
            is_watched = node.gpus and not any(
                each.kind in ("stopped", "driver_released") for each in problems
            )
            return [Cleared(subject=subject, resolution="recovered")] if is_watched else []
        since_ms = self._broken_since_ms.setdefault(node.name, event.at_ms)
        profile, incidents = self.cluster.overrides.profile_for("", ()), self.cluster.incidents(self.kind)
        settings = profile.of(GpuLostSettings)
        is_named = f"{GpuLost.name()}:{node.name}" in incidents and subject not in incidents
        if is_named or settings.severity == "off" or event.at_ms - since_ms < 1000 * settings.hold_s:
            return []
        explanation = _explain_unlisted(node.name, broken[0])
        firing = Firing(
            subject=subject,
            explanation=explanation,
            severity=Severity.CRITICAL,
            profile=profile,
            started_ms=since_ms,
            nodes=(node.name,),
            faults=[GpuFault(node.name, None, Severity.CRITICAL, explanation, since_ms)],
            boot_id=node.boot_id,
        )
        return [firing]


def _is_unlisted(problem: Problem, node: Node) -> bool:
    # A driver that is merely missing is left out, since that is how a node with no GPUs looks.
    if problem.kind in ("driver_mismatch", "driver_hung"):
        return not node.gpus
    # A GPU that has dropped out of the inventory is the likelier subject, and has an incident of its own.
    known = problem.gpu or any(gpu.dropped_ms for gpu in node.gpus.values())
    return problem.kind in GPU_PROBLEMS and not known


def _explain_unlisted(node: str, problem: Problem) -> Explanation:
    driver = problem.kind in DRIVER_PROBLEMS
    return Explanation(
        f"{'No GPU' if driver else 'A GPU'} on {node} has {'ever' if driver else 'never'} given readings: "
        f"{problem.detail.rstrip('.')}.",
        _DRIVER_ACTIONS.get(problem.kind, _REBOOT),
        blame="driver" if driver else "hardware",
        reference="what the node's collector says",
        cause=problem.kind.replace("_", " ") if driver else "no answer",
    )
