"""The steps of a run's story, in order: its attempts' starts and exits, and the incidents that touched it."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Literal

from msgspec import Struct

from schemas.clock import to_datetime, to_ms
from schemas.incidents import SLOWING_KINDS, GpuRef, Incident, Severity, name_gpus
from schemas.runs import REQUEUED, Attempt, FailureCause, StoredAttempt, Verdict
from schemas.text import counted, duration, listed
from sinks.incidents.faults import is_symptom
from sinks.runs.exit_words import exit_words
from sinks.runs.signs import bearing_of, faults_on_hardware

StepKind = Literal["queued", "started", "restarted", "slowed", "hung", "fault", "trouble", "ended", "more"]
_CAUSE_NAMES: dict[FailureCause, str] = {
    "hardware": "hardware",
    "driver": "the driver",
    "gpu_memory": "GPU memory",
    "host_memory": "host memory",
    "preemption": "preemption",
    "time_limit": "the time limit",
    "application": "the application",
}
# Of a crash loop, the first attempt and these last ones say it all.
_LAST_ATTEMPTS = 4
_MOST_INCIDENTS = 30


class Step(Struct, frozen=True):
    at: datetime
    # `fault` is an incident on its hardware, and `trouble` any other in its own work. `more` sums up the
    # attempts in the middle of a crash loop.
    kind: StepKind
    text: str
    incident_id: str | None = None
    # The GPUs that slowed it or broke.
    gpus: tuple[GpuRef, ...] = ()


def cause_words(verdict: Verdict) -> str:
    if verdict.cause in (None, "unknown"):
        return "The evidence doesn't settle the cause." if verdict.cause else ""
    name = _CAUSE_NAMES[verdict.cause or "unknown"]
    if verdict.is_settled:
        return f"The cause was {name}."
    return f"The likeliest cause is {name}, but the evidence doesn't settle it."


def tell(found: Sequence[StoredAttempt], incidents: Iterable[Incident], now_ms: int) -> list[Step]:
    steps: list[Step] = []
    skipped = found[1:-_LAST_ATTEMPTS] if len(found) > _LAST_ATTEMPTS + 2 else []
    for number, each in enumerate(found):
        if not 1 <= number <= len(skipped):
            steps += _of_attempt(each, is_first=not number, is_last=number == len(found) - 1)
        elif number == 1:
            steps.append(_skipped(skipped))
    told = {each.id: (each, step) for each in incidents if (step := _of_incident(each, found, now_ms))}
    kinds = {id: step.kind for id, (_, step) in told.items()}
    # A symptom that only says again what its cause does, as an ECC counter does of its Xid, is left out.
    touched = (
        step
        for each, step in told.values()
        if not (is_symptom(each) and kinds.get(each.caused_by or "") == step.kind)
    )
    steps += sorted(touched, key=lambda step: (step.at, step.incident_id))[-_MOST_INCIDENTS:]
    return sorted(steps, key=lambda step: step.at)


def _skipped(found: Sequence[StoredAttempt]) -> Step:
    exits = dict.fromkeys(exit_words(each.attempt.exit) for each in found if each.attempt.exit)
    text = f"{counted(len(found), 'more attempt')} followed, in which it {listed(list(exits), 3)}."
    return Step(to_datetime(found[0].attempt.started_ms), "more", text)


def _place(attempt: Attempt) -> str:
    if attempt.held and all(attempt.gpus.values()) and all(gpu.ref.is_named for gpu in attempt.held):
        return "part of " * any(gpu.share < 1 for gpu in attempt.held) + name_gpus(
            o.ref for o in attempt.held
        )
    gpus = f"{counted(round(attempt.gpu_count), 'GPU')} of " if attempt.gpu_count >= 1 else ""
    return gpus + (listed(attempt.nodes, 3) or "an unknown node")


def _of_attempt(found: StoredAttempt, is_first: bool, is_last: bool) -> Iterator[Step]:
    attempt, started_at = found.attempt, to_datetime(found.attempt.started_ms)
    if attempt.queued_ms and (waited_s := (attempt.started_ms - attempt.queued_ms) / 1000) >= 1:
        yield Step(to_datetime(attempt.queued_ms), "queued", f"It waited {duration(waited_s)} for GPUs.")
    if attempt.was_under_way:
        yield Step(started_at, "started", f"It was already running when first seen, on {_place(attempt)}.")
    elif is_first and not attempt.restarts:
        yield Step(started_at, "started", f"It started on {_place(attempt)}.")
    else:
        earlier = f", after {counted(attempt.restarts, 'earlier attempt')}" * is_first
        yield Step(started_at, "restarted", f"It started again on {_place(attempt)}{earlier}.")
    if (exit := attempt.exit) is None:
        return
    after = f"After {duration((exit.at_ms - attempt.started_ms) / 1000)}"
    if len(attempt.pods) > 1 and exit.pod and exit.outcome == "failed":
        text = f"{after}, its pod {exit.pod} on {exit.node} went first: it {exit_words(exit)}."
    else:
        text = f"{after} it {exit_words(exit)}."
        text += f" The node was {exit.node}." if exit.node and not attempt.pods else ""
    if exit.detail:
        text += f' Kubernetes said: "{exit.detail}"'
    if attempt.ended_ms is None:
        text += " Its other pods still hold their GPUs."
    elif (lingered_s := (attempt.ended_ms - exit.at_ms) / 1000) >= 60:
        text += f" Its other pods held their GPUs for {duration(lingered_s)} more."
    if not is_last and not (exit.reason == REQUEUED and found.verdict.cause == "unknown"):
        text = f"{text} {cause_words(found.verdict)}".rstrip()
    yield Step(to_datetime(exit.at_ms), "ended", text)


def _of_incident(incident: Incident, found: Sequence[StoredAttempt], now_ms: int) -> Step | None:
    own, attempts = incident.own or incident, [each.attempt for each in found]
    signs = (o for each in found for o in each.verdict.signs if o.bearing != "nearby")
    is_evidence = any(each.incident_id == incident.id for each in signs)
    if incident.resolution == "false_positive" or (own.severity is Severity.INFO and not is_evidence):
        return None
    until_ms = to_ms(incident.resolved_at) if incident.resolved_at else now_ms
    during = [
        each
        for each in attempts
        if each.started_ms < until_ms and to_ms(incident.started_at) < (each.ended_ms or now_ms)
    ]
    bearings = ("own", "possible") if is_evidence else ("own",)
    faults = [
        fault
        for fault in faults_on_hardware(incident)
        for each in (attempts if is_evidence else during)
        if fault.node in each.gpus
        and bearing_of(each, fault.node or "", fault.gpus) in bearings
        and (is_evidence or to_ms(fault.started_at) < (each.ended_ms or now_ms))
    ]
    if not (faults or is_evidence or (during and incident.run == attempts[0].run)):
        return None
    began_at = min((each.started_at for each in faults), default=incident.started_at)
    began_ms = max(to_ms(began_at), (during or attempts)[0].started_ms)
    lasted = duration(max(min(until_ms, (during or attempts)[-1].ended_ms or now_ms) - began_ms, 0) / 1000)
    gpus = tuple(dict.fromkeys(gpu for each in faults for gpu in each.gpus)) if faults else own.gpus
    summary = (faults[0].summary if len(set(map(id, faults))) == 1 else "") or own.summary
    kind: StepKind = "fault" if faults else "trouble"
    if incident.kind == "hang":
        kind, summary = "hung", f"It hung for {lasted}. {summary}"
    elif incident.kind in SLOWING_KINDS:
        kind, summary = (
            "slowed",
            f"It was slowed{f' by {name_gpus(gpus)}' * bool(gpus)} for {lasted}. {summary}",
        )
    return Step(to_datetime(began_ms), kind, summary, incident.id, gpus)
