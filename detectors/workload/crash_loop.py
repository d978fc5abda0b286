"""A workload keeps failing or restarting while it takes GPUs.

Kubernetes says when a pod fails. Elsewhere there is no exit code, so a failure is inferred from a
life that was short and did little, and it takes one more of those to count.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from detectors.base import Finding
from detectors.columns import Column, Columns, Ints, where_true
from detectors.settings import CrashLoopSettings
from detectors.window import Window
from schemas.cluster import Pod
from schemas.incidents import GpuRef, name_gpus
from schemas.text import duration

KIND = "crash_loop"

# The platform ended these, and not the workload.
_TAKEN_AWAY = {
    "Evicted",
    "Preempting",
    "Terminated",
    "NodeShutdown",
    "Shutdown",
    "NodeLost",
    "DeadlineExceeded",
}
_SIGKILL, _SIGTERM = 137, 143
SHORT_LIFE_S, _LITTLE_WORK = 600, 0.6
_OF_USUAL_DURATION = 0.2
# A program that is restarted fails at the same point each time. A sweep, or a person at work, varies.
_ALIKE_LIVES, _ALIKE_MEMORY = 3.5, 1.05
_LOADED_MIB, _UNLOADED = 1024, 0.1


class Failure(Struct, frozen=True):
    at_ms: int
    run: str
    # Whether the run is over, or has only been restarted.
    ended: bool
    # Empty where it is only inferred.
    reason: str
    lived_s: float
    gpus: tuple[GpuRef, ...]
    models: tuple[str, ...]
    peak_mib: float = 0
    # A short life that was spent at work may as well be a short task.
    doubtful: bool = False
    pod: str = ""


def pod_failure(before: Pod, after: Pod) -> str | None:
    """Why the pod has just failed or restarted, if it has."""
    reason, code = after.exit_reason, after.exit_code
    failed = (
        after.state == "finished" != before.state
        and reason not in _TAKEN_AWAY
        and (reason == "OOMKilled" or code not in (None, 0, _SIGKILL, _SIGTERM))
    )
    if not failed and after.restarts <= before.restarts:
        return None
    return reason if reason not in ("", "Error") else f"exit code {code}" if code is not None else "a restart"


def was_cut_short(lived_s: float, worked_s: float, usual_s: float) -> bool:
    return worked_s <= _LITTLE_WORK * lived_s or lived_s <= _OF_USUAL_DURATION * usual_s


class Lives(Columns):
    """Follows the program on each GPU from taking memory to giving it back, which a run may do many times."""

    lived_s = Column(np.float32)
    worked_s = Column(np.float32)
    peak_mib = Column(np.float32)
    # The longest that a program has lived in this run.
    longest_s = Column(np.float32)

    def end(self, slots: list[int]) -> None:
        self.longest_s[slots] = np.maximum(self.longest_s[slots], self.lived_s[slots])
        self.lived_s[slots] = self.worked_s[slots] = self.peak_mib[slots] = 0

    def follow(self, window: Window) -> Ints:
        """Returns the GPUs whose program has just gone. The caller ends their lives."""
        now = window.readings
        held = window.placement.run >= 0
        gone = held & (self.peak_mib >= _LOADED_MIB) & (now.memory_floor_mib <= _UNLOADED * self.peak_mib)
        np.fmax(self.peak_mib, now.memory_peak_mib, out=self.peak_mib, where=held, casting="same_kind")
        self.lived_s[:] += now.covered_s * held
        self.worked_s[:] += now.covered_s * held * np.fmin(now.busy_share, 1)
        return where_true(gone)


def loop_in(failures: Sequence[Failure], settings: CrashLoopSettings) -> list[Failure]:
    """The failures that make a loop with the last one. Replicas that each restart once make none."""
    last = failures[-1]
    alike = [
        each
        for each in failures
        if (each.run == last.run or (each.ended and last.ended)) and bool(each.reason) == bool(last.reason)
    ]
    if last.reason:
        return alike if len(alike) >= settings.failures else []
    latest = alike[-settings.failures - 1 :]
    lives_s, peaks_mib = [each.lived_s for each in latest], sorted(each.peak_mib for each in latest)
    # The smallest is left out, since the samples may have missed a short life's peak.
    regular = (
        max(lives_s) <= _ALIKE_LIVES * max(min(lives_s), 60)
        and peaks_mib[-1] <= _ALIKE_MEMORY * peaks_mib[len(latest) // 2 - 1]
    )
    return alike if len(alike) > settings.failures and regular else []


def explain(loop: Sequence[Failure], count: int, since_ms: int, job: str) -> Finding:
    last = loop[-1]
    span = duration((last.at_ms - since_ms) / 1000)
    job = "An unnamed job" if job == "an unnamed job" else job
    where = f" on {name_gpus(last.gpus)}" if last.gpus else ""
    if last.reason:
        summary = f"{job} has failed {count} times in {span}, last with {last.reason}{where}."
        action = "Read the last attempt's log (`kubectl logs --previous`)"
    else:
        lived = duration(last.lived_s)
        summary = f"{job} has started and stopped {count} times in {span}, last{where} after {lived}."
        action = "Read the last attempt's log"
    if last.reason == "OOMKilled":
        action = "Raise its limit on host memory, or lower what it loads"
    return Finding(
        summary,
        f"{action}, and suspend it until it is fixed so that its GPUs go to other work.",
        blame="application",
        reference="its pods' exit codes" if last.reason else "how long its runs last, and how much they work",
        cause=last.reason or "short runs",
        facts={"failures": count},
    )
