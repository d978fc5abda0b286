"""Counts each workload's failures, and keeps one incident open while they make a loop."""

from collections import Counter, defaultdict

import numpy as np
from msgspec.structs import replace

from detectors.window import Window
from detectors.workload import crash_loop
from detectors.workload.crash_loop import Failure, Lives
from schemas.clock import to_datetime, to_ms
from schemas.cluster import Pod
from schemas.events import Binding
from schemas.incidents import Series, Severity
from stream_jobs.pipeline.drafts import held_by, new_incident, with_finding, with_loss
from stream_jobs.pipeline.fleet import Fleet, Gpu
from stream_jobs.pipeline.holders import Holder, holder_of
from stream_jobs.pipeline.incidents.grouping import MAX_GPUS_LISTED
from stream_jobs.pipeline.incidents.tracker import IncidentBook
from stream_jobs.pipeline.overrides import Tuning

# The ranks of a job die together, which is one failure. Restarts of one pod are each their own.
_TOGETHER_MS = 60_000
_MAX_FAILURES = 64
_EVIDENCE_MINUTES = 30


class CrashLoops:
    def __init__(self, fleet: Fleet, tuning: Tuning, book: IncidentBook) -> None:
        self.lives = Lives()
        # By workload, with the time after which each list is too old to matter.
        self.failures: dict[str, tuple[int, list[Failure]]] = {}
        self._fleet = fleet
        self._tuning = tuning
        self._book = book

    def pod_changed(self, before: Pod, after: Pod, now_ms: int) -> None:
        holder = holder_of(Binding(after.run or "?", ()), after)
        if reason := crash_loop.pod_failure(before, after):
            gpus, ended = self._fleet.members(holder.run), after.state == "finished"
            lived_s = (now_ms - min(gpu.since_ms for gpu in gpus)) / 1000 if gpus else 0
            for _ in range(min(max(after.restarts - before.restarts, 1), _MAX_FAILURES)):
                self._add(holder, gpus, _failure(now_ms, holder, ended, reason, lived_s, gpus), after.name)
        elif after.state == "finished" != before.state and after.exit_code == 0:
            self._succeeded(holder.qualified)

    def step(self, window: Window, at_ms: int) -> None:
        gone: dict[str, list[Gpu]] = defaultdict(list)
        for slot in self.lives.follow(window).tolist():
            if holder := (gpu := self._fleet.by_slot[slot]).holder:
                gone[holder.run].append(gpu)
        for _, gpus in sorted(gone.items()):
            self.life_ended(sorted(gpus, key=lambda gpu: gpu.order), at_ms, ended=False)

    def life_ended(self, gpus: list[Gpu], at_ms: int, ended: bool) -> None:
        """The program on these GPUs, all of one run, has given them or its memory back."""
        slots, holder = [gpu.slot for gpu in gpus], gpus[0].holder
        lived_s, worked_s, peak_mib = (
            float(each[slots].max())
            for each in (self.lives.lived_s, self.lives.worked_s, self.lives.peak_mib)
        )
        self.lives.end(slots)
        if holder is None or holder.exits_known or holder.shared or holder.workload_class == "interactive":
            return
        past_s = np.sort(self._fleet.baselines.run_duration_s[self._fleet.placement.baseline[slots[0]]])
        usual_s = float(
            np.fmax(past_s[np.count_nonzero(~np.isnan(past_s)) // 2], self.lives.longest_s[slots].max())
        )
        if lived_s > crash_loop.SHORT_LIFE_S:
            self._succeeded(_subject(holder, gpus))
        elif lived_s:
            doubtful = not crash_loop.was_cut_short(lived_s, worked_s, usual_s)
            failure = _failure(at_ms, holder, ended, "", lived_s, gpus)
            self._add(holder, gpus, replace(failure, peak_mib=peak_mib, doubtful=doubtful), "")

    def _succeeded(self, subject: str) -> None:
        """Of a thousand tasks a few may fail, with no loop in it."""
        if subject in self.failures:
            until_ms, failures = self.failures[subject]
            self.failures[subject] = until_ms, [each for each in failures if each.reason and not each.ended]

    def _add(self, holder: Holder, gpus: list[Gpu], failure: Failure, pod: str) -> None:
        profile = self._tuning.profile_for(gpus[0].model if gpus else "", (holder,))
        settings, subject, at_ms = profile.settings.crash_loop, _subject(holder, gpus), failure.at_ms
        failure = replace(failure, pod=pod)
        earlier = self.failures.get(subject, (0, []))[1]
        failures = [each for each in earlier if at_ms - each.at_ms <= 1000 * settings.within_s]
        if settings.severity == "off" or any(_is_echo(failure, each) for each in failures):
            return
        if same_run := [each for each in earlier if each.run == failure.run and failure.reason]:
            failure = replace(failure, lived_s=(at_ms - same_run[-1].at_ms) / 1000)
        failures = [*failures, failure][-_MAX_FAILURES:]
        self.failures[subject] = at_ms + 1000 * settings.within_s, failures
        if not (loop := crash_loop.loop_in(failures, settings)):
            return
        incident = self._book.of_kind(crash_loop.KIND).get(subject)
        new = [failure] if incident else loop
        incident = incident or new_incident(
            self._book.cluster, crash_loop.KIND, subject, loop[0].at_ms, at_ms
        )
        count = int(incident.facts.get("failures", 0)) + len(new)
        for each in (each for each in new if not each.doubtful):
            # A run that had worked for long before it first failed didn't waste all of that.
            hours = min(each.lived_s, settings.within_s / settings.failures) / 3600
            incident = with_loss(incident, {model: n * hours for model, n in Counter(each.models).items()})
        certain = holder.workload and sum(each.doubtful for each in loop[-settings.failures - 1 :]) <= 1
        finding = crash_loop.explain(loop, count, to_ms(incident.started_at), holder.job)
        incident = replace(
            with_finding(held_by(incident, holder), finding),
            severity=Severity.WARNING if certain else incident.severity,
            nodes=tuple(sorted({gpu.node for gpu in failure.gpus})) or incident.nodes,
            gpus=failure.gpus[:MAX_GPUS_LISTED] or incident.gpus,
            losing_gpus={model: float(n) for model, n in Counter(failure.models).items()}
            or incident.losing_gpus,
            evidence=(_by_minute(loop),),
        )
        self._book.put(profile.stamp(incident, crash_loop.KIND, at_ms), at_ms, affirmed=True)

    def expire(self, now_ms: int) -> None:
        self.failures = {subject: each for subject, each in self.failures.items() if each[0] >= now_ms}
        for _, incident in sorted(self._book.of_kind(crash_loop.KIND).items()):
            quiet_ms = to_ms(incident.evidence[0].until) + 1000 * int(incident.settings["within_s"])
            if quiet_ms < now_ms:
                self._book.resolve(incident, quiet_ms, "recovered")


def _subject(holder: Holder, gpus: list[Gpu]) -> str:
    """Unnamed runs can be told to be one program only by coming back to the same GPU."""
    return holder.qualified or (f"{gpus[0].node}/{gpus[0].info.id}" if gpus else holder.run)


def _failure(
    at_ms: int, holder: Holder, ended: bool, reason: str, lived_s: float, gpus: list[Gpu]
) -> Failure:
    refs, models = tuple(gpu.ref for gpu in gpus), tuple(gpu.model for gpu in gpus)
    return Failure(at_ms, holder.run, ended, reason, lived_s, refs, models)


def _is_echo(failure: Failure, earlier: Failure) -> bool:
    if failure.at_ms - earlier.at_ms >= _TOGETHER_MS:
        return False
    if failure.run == earlier.run:
        return not failure.pod or failure.pod != earlier.pod
    # Short tasks that run side by side are not one another's restarts.
    return not failure.reason and failure.at_ms - 1000 * failure.lived_s < earlier.at_ms - _TOGETHER_MS / 2


def _by_minute(loop: list[Failure]) -> Series:
    ago = Counter((loop[-1].at_ms - each.at_ms) // 60_000 for each in loop)
    counts = tuple(float(ago[minute]) for minute in reversed(range(_EVIDENCE_MINUTES)))
    return Series("Failures", "a minute", to_datetime(loop[-1].at_ms), 60, counts)
