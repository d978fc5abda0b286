"""A workload keeps failing or restarting while it takes GPUs.

Kubernetes says when a pod fails. Elsewhere there is no exit code, so a failure is inferred from a
life that was short and did little, and it takes one more of those to count.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from detectors.arrays.columns import Column, where_true
from detectors.arrays.state import Section, from_section, nest, to_section, unnest
from detectors.base import Detector, quiet_after_ms
from detectors.causes import Pair, broke_gpu
from detectors.cluster import Allocation, Cluster, Gpu, allocation_of
from detectors.events import Event, GpusReleased, ObjectChanged, RunEnded, TimePassed, WindowClosed
from detectors.findings import MAX_GPUS_LISTED, Explanation, Finding, Firing, by_model, owner_of
from detectors.settings import DetectorSettings, Profile, Seconds
from schemas.clock import to_datetime, to_ms
from schemas.cluster import Pod
from schemas.events import CONTEXT_MIB, HELD_MIB, Binding
from schemas.gpu_models import is_superchip
from schemas.incidents import GpuRef, Incident, Series, Severity, name_gpus
from schemas.runs import GPU_OUT_OF_MEMORY, SIGKILL_CODE, SIGTERM_CODE, TAKEN_AWAY, overused
from schemas.text import duration

# The ranks of a job die together, which is one failure. Restarts of one pod are each their own.
_TOGETHER_MS = 60_000
_MAX_FAILURES = 64
_EVIDENCE_MINUTES = 30
_OUT_OF_MEMORY = "OUT_OF_MEMORY"
_EVICTED_FOR = "an eviction for its use of "
_SHORT_LIFE_S, _LITTLE_WORK = 600, 0.6
_OF_TYPICAL_DURATION = 0.2
# A program that is restarted fails at the same point each time. A sweep, or a person at work, varies.
_ALIKE_LIVES, _ALIKE_MEMORY = 3.5, 1.05
_LOADED_MIB = 1024


class CrashLoopSettings(DetectorSettings, frozen=True):
    failures: Annotated[int, Meta(ge=2, le=32)] = 3
    """How many make a loop."""
    within_s: Seconds = 1800
    """Within how long, which is also the quiet that ends it."""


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
    if after.slurm:
        return _job_failure(before, after)
    reason, code = after.exit_reason, after.exit_code
    has_ended = after.state == "finished" != before.state
    if has_ended and (resource := overused(reason, after.exit_detail)):
        return _EVICTED_FOR + resource
    failed = (
        has_ended
        and reason not in TAKEN_AWAY
        and (reason == "OOMKilled" or code not in (None, 0, SIGKILL_CODE, SIGTERM_CODE))
    )
    if not failed and after.restarts <= before.restarts:
        return None
    return reason if reason not in ("", "Error") else f"exit code {code}" if code is not None else "a restart"


def _job_failure(before: Pod, after: Pod) -> str | None:
    """Slurm also queues a job again when it is preempted, loses a node or asks for that itself."""
    code, has_ended = after.exit_code, after.state == "finished" != before.state
    # A shell ends with the code of whatever was typed last.
    if after.workload_class == "interactive" or not (has_ended or after.restarts > before.restarts):
        return None
    if after.exit_reason == _OUT_OF_MEMORY:
        return _OUT_OF_MEMORY
    return None if code in (None, 0, SIGKILL_CODE, SIGTERM_CODE) else f"exit code {code}"


# By workload, with the time after which each list is too old to matter.
_Failures = dict[str, tuple[int, list[Failure]]]


class CrashLoop(Detector):
    kind = "crash_loop"
    settings = CrashLoopSettings
    listens_to = (WindowClosed, ObjectChanged, RunEnded, GpusReleased, TimePassed)
    noun = "a crash loop"
    causes = {
        "xid": lambda pair: pair.same_workload() or broke_gpu(pair),
        "memory_leak": Pair.same_workload,
        **dict.fromkeys(("gpu_lost", "memory_errors", "needs_recovery", "fabric_errors"), broke_gpu),
    }
    precedence = 120

    # The life of the program on each GPU, from taking memory to giving it back. A run may have many.
    lived_s = Column(np.float32)
    worked_s = Column(np.float32)
    peak_mib = Column(np.float32)
    # The longest that a program has lived in this run.
    longest_s = Column(np.float32)

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._failures: _Failures = {}

    def save(self) -> Section:
        return {**super().save(), **nest("failures", to_section(self._failures))}

    def restore(self, saved: Section) -> bool:
        failures = from_section(unnest("failures", saved), _Failures)
        if failures is None or not super().restore(saved):
            return False
        self._failures = failures
        return True

    def expires_ms(self, incident: Incident) -> int:
        return quiet_after_ms(incident)

    def observe(self, event: Event) -> Sequence[Finding]:
        match event:
            case WindowClosed():
                return self._follow_lives(event)
            case ObjectChanged(before=Pod() as before, after=Pod() as after) if before.uid == after.uid:
                return self._note_pod(before, after, event.at_ms)
            case ObjectChanged(before=None, after=Pod() as job) if job.slurm and job.state == "finished":
                # A Slurm job may come and go between two readings of the queue.
                return self._note_pod(replace(job, state="waiting"), job, event.at_ms)
            case RunEnded():
                return self._end_life(event.gpus, event.at_ms, ended=True)
            case GpusReleased():
                self.reset(event.slots)
            case TimePassed():
                self._failures = {
                    subject: each for subject, each in self._failures.items() if each[0] >= event.at_ms
                }
        return ()

    def _note_pod(self, before: Pod, after: Pod, now_ms: int) -> list[Finding]:
        allocation = allocation_of(Binding(after.run or "?", ()), after)
        if reason := pod_failure(before, after):
            gpus, ended = self.cluster.run_members(allocation.run), after.state == "finished"
            lived_s = (now_ms - min(gpu.since_ms for gpu in gpus)) / 1000 if gpus else 0
            at_ms = now_ms
            if after.slurm and after.slurm.ended_ms:
                # One reading of the queue may list jobs that ended hours apart.
                at_ms = min(after.slurm.ended_ms, now_ms)
                lived_s = max(after.slurm.ended_ms - after.slurm.started_ms, 0) / 1000
            failure = replace(_failure(at_ms, allocation, ended, reason, lived_s, gpus), pod=after.name)
            times = min(max(after.restarts - before.restarts, 1), _MAX_FAILURES)
            return self._add(allocation, gpus, failure, now_ms, times)
        if after.state == "finished" != before.state and after.exit_code == 0:
            self._succeeded(allocation.qualified)
        return []

    def _follow_lives(self, event: WindowClosed) -> list[Finding]:
        now, allocated = event.window.readings, event.window.allocated
        # A program that only empties its cache keeps its context.
        gone = allocated & (self.peak_mib >= _LOADED_MIB) & (event.window.programs_memory_mib < CONTEXT_MIB)
        np.fmax(self.peak_mib, now.memory_peak_mib, out=self.peak_mib, where=allocated, casting="same_kind")
        self.lived_s[:] += (lived_s := now.covered_s * allocated)
        self.worked_s[:] += lived_s * np.fmin(now.busy_share, 1)
        if not np.count_nonzero(gone):
            return []
        by_run: dict[str, list[Gpu]] = defaultdict(list)
        for gpu in sorted(map(self.cluster.gpu, where_true(gone).tolist()), key=lambda gpu: gpu.order):
            if allocation := gpu.allocation:
                by_run[allocation.run].append(gpu)
        return [
            each for _, gpus in sorted(by_run.items()) for each in self._end_life(gpus, event.at_ms, False)
        ]

    def _end_life(self, gpus: Sequence[Gpu], at_ms: int, ended: bool) -> list[Finding]:
        """The program on these GPUs, all of one run, has given them or its memory back."""
        slots, allocation = [gpu.slot for gpu in gpus], gpus[0].allocation
        lived_s, worked_s, peak_mib = (
            float(each[slots].max()) for each in (self.lived_s, self.worked_s, self.peak_mib)
        )
        self.longest_s[slots] = np.maximum(self.longest_s[slots], self.lived_s[slots])
        self.lived_s[slots] = self.worked_s[slots] = self.peak_mib[slots] = 0
        if (
            allocation is None
            # Slurm says how a job ends, but not that its script restarts the program.
            or (allocation.exits_known and (ended or not _is_slurm(allocation)))
            or allocation.shared
            or allocation.workload_class == "interactive"
        ):
            return []
        if not allocation.workload and (peak_mib <= HELD_MIB or is_superchip(gpus[0].model)):
            # Only its work showed this run, so it may merely have paused.
            return []
        if lived_s > _SHORT_LIFE_S:
            self._succeeded(_subject(allocation, gpus))
        if lived_s > _SHORT_LIFE_S or not lived_s:
            return []
        past_s = np.sort(self.cluster.baselines.run_duration_s[self.cluster.baseline_of(slots[0])])
        typical_s = float(
            np.fmax(past_s[np.count_nonzero(~np.isnan(past_s)) // 2], self.longest_s[slots].max())
        )
        cut_short = worked_s <= _LITTLE_WORK * lived_s or lived_s <= _OF_TYPICAL_DURATION * typical_s
        failure = _failure(at_ms, allocation, ended, "", lived_s, gpus)
        return self._add(allocation, gpus, replace(failure, peak_mib=peak_mib, doubtful=not cut_short), at_ms)

    def _succeeded(self, subject: str) -> None:
        """Of a thousand tasks a few may fail, with no loop in it."""
        if subject in self._failures:
            until_ms, failures = self._failures[subject]
            self._failures[subject] = until_ms, [each for each in failures if each.reason and not each.ended]

    def _add(
        self, allocation: Allocation, gpus: Sequence[Gpu], failure: Failure, now_ms: int, times: int = 1
    ) -> list[Finding]:
        model, node = (gpus[0].model, gpus[0].node) if gpus else ("", "")
        profile = self.cluster.overrides.profile_for(model, (allocation,), node)
        settings, subject, at_ms = profile.of(CrashLoopSettings), _subject(allocation, gpus), failure.at_ms
        earlier = self._failures.get(subject, (0, []))[1]
        oldest_ms = now_ms - 1000 * settings.within_s
        if at_ms < oldest_ms:
            return []
        failures = [each for each in earlier if each.at_ms >= oldest_ms]
        if failure.reason and _is_slurm(allocation):
            # The node sees a job stop before the controller says why.
            failures = [each for each in failures if each.reason or each.run != failure.run]
        if settings.severity == "off" or any(_is_duplicate(failure, each) for each in failures):
            return []
        same_run = [each for each in earlier if each.run == failure.run and failure.reason]
        # Between its attempts, a Slurm job waits without GPUs.
        if same_run and not _is_slurm(allocation):
            failure = replace(failure, lived_s=(at_ms - same_run[-1].at_ms) / 1000)
        # Several restarts that are reported together share one life.
        new = [replace(failure, lived_s=failure.lived_s / times)] * times
        failures = sorted([*failures, *new], key=lambda each: each.at_ms)[-_MAX_FAILURES:]
        self._failures[subject] = now_ms + 1000 * settings.within_s, failures
        loop = _loop_in(failures, settings)
        return [self._report(subject, allocation, loop, new, profile)] if loop else []

    def _report(
        self, subject: str, allocation: Allocation, loop: list[Failure], new: list[Failure], profile: Profile
    ) -> Firing:
        settings, last = profile.of(CrashLoopSettings), loop[-1]
        incident = self.cluster.incidents(self.kind).get(subject)
        new, started_ms = (new, to_ms(incident.began_at)) if incident else (loop, loop[0].at_ms)
        lost: Counter[str] = Counter()
        for each in (each for each in new if not each.doubtful):
            # A run that had worked for long before it first failed didn't waste all of that.
            lost.update(
                by_model(each.models, min(each.lived_s, settings.within_s / settings.failures) / 3600)
            )
        count = len(new) + int(incident.facts.get("failures", 0) if incident else 0)
        certain = allocation.workload and sum(each.doubtful for each in loop[-settings.failures - 1 :]) <= 1
        return Firing(
            subject=subject,
            lost_gpu_hours=lost,
            losing_gpus=by_model(last.models) or None,
            explanation=_explain(loop, count, min(started_ms, loop[0].at_ms), allocation),
            severity=Severity.WARNING if certain else Severity.INFO,
            profile=profile,
            started_ms=started_ms,
            nodes=[gpu.node for gpu in last.gpus] or None,
            gpus=last.gpus[:MAX_GPUS_LISTED] or None,
            owner=owner_of(allocation),
        )


def _is_slurm(allocation: Allocation) -> bool:
    return allocation.run.startswith("slurm/")


def _subject(allocation: Allocation, gpus: Sequence[Gpu]) -> str:
    """Unnamed runs can be recognised as one program only by coming back to the same GPU."""
    return allocation.qualified or (f"{gpus[0].node}/{gpus[0].info.id}" if gpus else allocation.run)


def _failure(
    at_ms: int, allocation: Allocation, ended: bool, reason: str, lived_s: float, gpus: Sequence[Gpu]
) -> Failure:
    refs, models = tuple(gpu.ref for gpu in gpus), tuple(gpu.model for gpu in gpus)
    return Failure(at_ms, allocation.run, ended, reason, lived_s, refs, models)


def _is_duplicate(failure: Failure, earlier: Failure) -> bool:
    if failure.at_ms - earlier.at_ms >= _TOGETHER_MS:
        return False
    if failure.run == earlier.run:
        return not failure.pod or failure.pod != earlier.pod
    # Short tasks that run side by side are not one another's restarts.
    return not failure.reason and failure.at_ms - 1000 * failure.lived_s < earlier.at_ms - _TOGETHER_MS / 2


def _by_minute(loop: Sequence[Failure]) -> Series:
    ago = Counter((loop[-1].at_ms - each.at_ms) // 60_000 for each in loop)
    counts = tuple(float(ago[minute]) for minute in reversed(range(_EVIDENCE_MINUTES)))
    return Series("Failures", "a minute", to_datetime(loop[-1].at_ms), 60, counts)


def _loop_in(failures: Sequence[Failure], settings: CrashLoopSettings) -> list[Failure]:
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


def _explain(loop: Sequence[Failure], count: int, since_ms: int, allocation: Allocation) -> Explanation:
    last = loop[-1]
    span = duration((last.at_ms - since_ms) / 1000)
    job = "An unnamed job" if allocation.job == "an unnamed job" else allocation.job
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
    elif last.reason == GPU_OUT_OF_MEMORY:
        action = "Lower its batch size, or give it more GPU memory"
    elif last.reason.startswith(_EVICTED_FOR):
        action = f"Ask for as much {last.reason.removeprefix(_EVICTED_FOR)} as it uses, or have it use less"
    if allocation.workload_class == "inference":
        meanwhile = "roll back to the last version that worked"
    else:
        meanwhile = "suspend it until it is fixed so that its GPUs go to other work"
    exits = "its pods' exit codes"
    if last.reason and _is_slurm(allocation):
        exits, job_id = "its jobs' exit states", last.run.removeprefix("slurm/")
        action = f"Read the output of job {job_id}"
        if last.reason == _OUT_OF_MEMORY:
            action = f"Ask for more host memory than job {job_id} had (`--mem`), or lower what it loads"
        meanwhile = "hold its waiting jobs with `scontrol hold` until it is fixed"
    return Explanation(
        summary,
        f"{action}, and {meanwhile}.",
        blame="application",
        reference=exits if last.reason else "how long its runs last, and how much they work",
        cause=last.reason or "short runs",
        facts={"failures": count},
        evidence=[_by_minute(loop)],
    )
