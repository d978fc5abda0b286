"""Merges an alert's members into its own part to make the published incident, and splits them out again."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from typing import Any

from msgspec.structs import asdict, replace

from detectors.findings import MAX_GPUS_LISTED
from detectors.registry import BY_KIND
from schemas.incidents import SLOWING_KINDS, Fault, GpuRef, Incident, OwnPart, Severity
from schemas.text import counted, listed
from schemas.vendors import with_other_gpus
from stream_jobs.pipeline.incidents.advice import overrules
from stream_jobs.pipeline.incidents.blame import as_found, entry_with_cause, with_cause
from stream_jobs.pipeline.incidents.faults import as_fault, serious
from stream_jobs.pipeline.incidents.grouping import nodes_of
from stream_jobs.pipeline.incidents.index import group_key
from stream_jobs.pipeline.incidents.lifecycle import State, state_of
from stream_jobs.pipeline.incidents.muting import wanted_severity

_MAX_NODES_LISTED, _MAX_ENDED_RUNS = 2048, 256


def own_part(incident: Incident) -> Incident:
    faults = tuple(as_found(each) for each in incident.faults if each.incident_id == incident.id)
    kept = asdict(incident.own) | {"blame": incident.own_blame} if incident.own else {}
    return replace(incident, **kept, own=None, faults=faults)


def _as_own_part(own: Incident) -> OwnPart:
    return OwnPart(*(getattr(own, name) for name in OwnPart.__struct_fields__))


def with_ended(own: Incident, member: Incident) -> Incident:
    """The alert keeps what a member had lost when it ended."""
    kept, key = dict(own.ended_gpu_hours), f"{member.kind} {_as_counted(member, [own]).run or ''}"
    key = key if key in kept or len(kept) < _MAX_ENDED_RUNS else "others others"
    if hours := Counter(kept.get(key, {})) + Counter(member.lost_gpu_hours):
        kept[key] = dict(hours)
    return replace(own, ended_gpu_hours=kept)


def rolled_up(
    own: Incident,
    members: Sequence[Incident],
    alert: Incident | None,
    before: Incident | None,
    also_on: Iterable[str],
) -> Incident:
    """The incident as people see it. `before` is how they saw it last.

    `alert` is what it is grouped under. `also_on` are nodes with the same fault that are no members.
    """
    severities = [wanted_severity(each) for each in (own, *members)] + ([before.severity] if before else [])
    if own.alerted_at:
        severities.append(own.set_severity or own.severity)
    is_only_noted = own.muted and not (own.caused_by or own.alerted_at)
    whole = replace(
        own, severity=Severity.INFO if is_only_noted else max(severities, key=lambda each: each.rank)
    )
    if not own.resolved_at:
        whole = replace(whole, resolution=None)
    if also_on and before:
        # An alert goes on listing the nodes that it has listed.
        before = replace(before, nodes=(*before.nodes, *also_on))
    if members or also_on or own.ended_gpu_hours or own.outage or (before and before.own):
        whole = _with_members(whole, own, members, before)
    whole = _with_return(with_cause(whole, alert, before))
    kept = _as_own_part(own)
    return whole if _as_own_part(whole) == kept else replace(whole, own=kept)


def _with_return(whole: Incident) -> Incident:
    faults = [each for each in serious(whole) if each.back_in_service_at]
    certain = sorted({each.node for each in faults if each.node and not each.may_be_repaired})
    if not (back := certain or sorted({each.node for each in faults if each.node})):
        return whole
    verb, whose = ("were", "their") if back[1:] else ("was", "its")
    lead = f"{listed(back, 12)} {verb} returned to service"
    if certain:
        return replace(whole, summary=f"{lead} with {whose} fault. {whole.summary}")
    return replace(
        whole,
        summary=f"{lead}, and no repair has been seen. {whole.summary}",
        action=f"{whole.action} If that has been done, resolve this incident.",
    )


def _with_members(
    whole: Incident, own: Incident, members: Sequence[Incident], before: Incident | None
) -> Incident:
    above_info = [each for each in members if wanted_severity(each) is not Severity.INFO]
    # A gathering member may yet become an alert of its own, so it is named but not counted.
    joined = [each for each in members if each.link != "gathering"]
    alike = [each for each in joined if each.link == "same_fault"]
    symptoms = [each for each in above_info if each.link == "symptom"]
    is_over = state_of(own) is not State.FIRING
    going_on = [*alike, *(each for each in symptoms if each.blame != "application")]
    lead = going_on[0] if going_on and is_over else own
    gravest = max([lead, *joined], key=lambda each: wanted_severity(each).rank)
    # What is broken comes first: a stalled job can't be restarted on a GPU that is gone.
    advisers = [lead] if gravest.blame == "application" else [gravest, lead]
    if overrules(gravest, lead):
        advisers = [gravest]
    if BY_KIND[lead.kind].explains:
        advisers = [*(each for each in symptoms[:1] if each.blame != "application"), lead]
    lost = [each for each in symptoms if each.kind == "gpu_lost"]
    named = [own, *alike, *([before] if before and before.alerted_at else [])]
    ended = [(*key.split(" ", 1), hours) for key, hours in own.ended_gpu_hours.items()]
    group = [own, *(_as_counted(each, [own, *alike]) for each in joined)]
    lost_gpu_hours = _once_per_run([*ended, *((each.kind, each.run, each.lost_gpu_hours) for each in group)])
    losing_gpus = _once_per_run(
        [*((each.kind, each.run, each.losing_gpus) for each in group), *_stalls(group)]
    )
    blocked_gpus = _blocked_gpus(group[1:] if is_over and going_on else group)
    if own.outage:
        lost_gpu_hours = dict(Counter(lost_gpu_hours) | Counter(own.outage.gpu_hours))
        blocked_gpus = own.outage.most_gpus if own.resolved_at else _priced(group, losing_gpus)
    whole = replace(
        whole,
        nodes=tuple(sorted(nodes_of(named)))[:_MAX_NODES_LISTED],
        gpus=_gpus_of(named, lost),
        symptoms=tuple(dict.fromkeys([*own.symptoms, *(each.kind for each in symptoms)])),
        faults=(
            *whole.faults,
            *(entry_with_cause(entry, own) for each in above_info for entry in _entries(each)),
        ),
        action=" ".join(dict.fromkeys(each.action for each in advisers)),
        cleared_at=None if above_info else own.cleared_at,
        blocked_gpus=blocked_gpus,
        lost_gpu_hours=lost_gpu_hours,
        losing_gpus=losing_gpus,
    )
    return replace(whole, summary=_summary(whole, lead, alike))


def _as_counted(member: Incident, causes: Sequence[Incident]) -> Incident:
    """A hardware symptom is on its cause's GPUs, whichever run has them by now."""
    if member.link != "symptom" or member.blame == "application":
        return member
    cause = next((each for each in causes if each.nodes == member.nodes), None)
    return replace(member, run=cause.run) if cause and cause.run and member.run else member


def _gpus_of(named: Sequence[Incident], lost: Sequence[Incident]) -> tuple[GpuRef, ...]:
    gpus, found = [gpu for each in [*named, *lost] for gpu in each.gpus], nodes_of(lost)
    # A kernel log's address that matched no sample is better given by the GPU that was then lost.
    gpus = [gpu for gpu in gpus if gpu.index is not None or gpu.uuid or gpu.node not in found] or gpus
    return tuple({(gpu.node, gpu.label): gpu for gpu in gpus}.values())[:MAX_GPUS_LISTED]


def _entries(member: Incident) -> Iterator[Fault]:
    """A member's faults in short, since an alert may have hundreds of members."""
    alike: dict[tuple[object, ...], list[Fault]] = defaultdict(list)
    for fault in serious(member) or [as_fault(member, None)]:
        alike[fault.node, fault.cause, _for_gpus(fault, "*"), fault.severity, fault.job, fault.user].append(
            fault
        )
    for faults in alike.values():
        gpus = [gpu for each in faults for gpu in each.gpus]
        yield replace(
            faults[0],
            link=member.link,
            gpus=tuple(gpu if gpu.index is None else GpuRef(gpu.node, gpu.index) for gpu in gpus),
            action=_for_gpus(faults[0], ",".join(gpu.argument for gpu in gpus)),
            summary="",
            facts={},
            raised_at=max((each.raised_at for each in faults if each.raised_at), default=None),
            earlier_causes=(),
            earlier_workloads=(),
        )


def _for_gpus(fault: Fault, argument: str) -> str:
    """The fault's action, with its commands pointed at other GPUs."""
    if len(fault.gpus) != 1:
        return fault.action
    return with_other_gpus(fault.action, fault.gpus[0].argument, argument)


def _stalls(group: Iterable[Incident]) -> list[tuple[str, str | None, dict[str, float]]]:
    firing = (each for each in group if state_of(each) is State.FIRING)
    by_run = {
        each.run: each.outage.stalled_gpus for each in firing if each.outage and each.outage.stalled_gpus
    }
    return [("stall", run, gpus) for run, gpus in by_run.items()]


def _priced(group: Iterable[Incident], losing_gpus: dict[str, float]) -> int:
    """The GPUs whose time is being lost: wholly, or in part where a run is slowed."""
    slowed = _blocked_gpus(each for each in group if each.kind in SLOWING_KINDS and each.losing_gpus)
    return max(slowed, ceil(round(sum(losing_gpus.values()), 3)))


def _blocked_gpus(group: Iterable[Incident]) -> int:
    most: dict[object, int] = defaultdict(int)
    for each in group:
        most[each.run or each.nodes] = max(most[each.run or each.nodes], each.blocked_gpus)
    # An incident on a node with several runs has already counted each of them.
    by_run = sum(count for key, count in most.items() if isinstance(key, str))
    return max(by_run, sum(most.values()) - by_run)


def _once_per_run(parts: Sequence[tuple[Any, ...]]) -> dict[str, float]:
    """A hang and the idle rank inside it are the same GPUs' time, so a run's dearest kind stands for it.

    Each part is a kind, a run and amounts by model. One with no run is a cause of those that have one.
    """
    some_run = min((run for _, run, _ in parts if run), default="")
    by_kind: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for kind, run, amounts in parts:
        by_kind[run or some_run, kind].update(amounts)
    by_run: dict[str, Counter[str]] = defaultdict(Counter)
    for (run, _), amounts in sorted(by_kind.items()):
        by_run[run] |= amounts
    return {model: round(amount, 9) for model, amount in sum(by_run.values(), Counter()).items()}


def _summary(whole: Incident, lead: Incident, alike: Sequence[Incident]) -> str:
    sentences = [lead.summary]
    others = [each for each in alike if each.id != lead.id]
    if others and group_key(others[0]) != group_key(lead):
        sentences.append(
            f"{others[0].cause or 'The earlier trouble'} goes on, on {listed(sorted(nodes_of(others)), 12)}."
        )
    elif lead.blame != "application" and len(whole.nodes) > len(lead.nodes):
        sentences[0] = (
            f"The same fault is on {len(whole.nodes)} nodes ({listed(whole.nodes, 12)}): {lead.summary}"
        )
    elif others:
        sentences.append(f"The same goes for {counted(len(others), 'more run')}.")
    if nouns := [BY_KIND[kind].noun for kind in whole.symptoms if kind != lead.kind or lead.id == whole.id]:
        sentences.append(f"It has led to {listed(nouns)}.")
    if whole.blocked_gpus > lead.blocked_gpus or ("hang" in whole.symptoms and whole.blocked_gpus):
        sentences.append(
            f"In all it {'held' if whole.resolved_at else 'holds'} up {counted(whole.blocked_gpus, 'GPU')}."
        )
    return " ".join(sentences)
