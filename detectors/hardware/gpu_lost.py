"""A GPU is gone or unreadable while its node still reports."""

from functools import partial

import numpy as np

from detectors.base import (
    CRITICAL,
    RESTARTS_WAIT,
    Case,
    Detector,
    Finding,
    HoldPolicy,
    Tuned,
    Verdicts,
    verdict_levels,
)
from detectors.baselines import Baselines
from detectors.columns import Column
from detectors.groups import group_count
from detectors.window import Window
from schemas.cluster import DRIVER_PROBLEMS, GPU_PROBLEMS, Problem
from schemas.incidents import Incident
from schemas.text import duration

_MISSED_SAMPLES = 2.5
_REBOOT = "Drain and reboot the node; contact the vendor if the GPU doesn't return, or goes again."
_DRIVER_ACTIONS = {
    "driver_mismatch": "Reboot the node: its kernel module is not the version of its driver libraries.",
    "driver_hung": "Drain and reboot the node; run `nvidia-bug-report.sh` first if it still answers.",
}


class GpuLost(Detector):
    kind = "gpu_lost"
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


def _explain(window: Window, case: Case) -> Finding:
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
    return Finding(
        summary,
        action,
        blame="driver" if driver else "hardware",
        reference="the node's inventory",
        cause=driver.kind.replace("_", " ") if driver else "no answer",
        facts={"lost_gpus": len(case.slots)},
        evidence=[window.utilization_series(case.slots)],
        blocks_job=True,
    )


def explain_unlisted(node: str, problem: Problem) -> Finding:
    driver = problem.kind in DRIVER_PROBLEMS
    return Finding(
        f"{'No GPU' if driver else 'A GPU'} on {node} has {'ever' if driver else 'never'} given readings: "
        f"{problem.detail.rstrip('.')}.",
        _DRIVER_ACTIONS.get(problem.kind, _REBOOT),
        blame="driver" if driver else "hardware",
        reference="what the node's collector says",
        cause=problem.kind.replace("_", " ") if driver else "no answer",
    )
