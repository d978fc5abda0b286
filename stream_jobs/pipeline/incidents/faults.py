"""Keeps each GPU's own fault on an incident, and decides when one calls for a message."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from math import isfinite

from msgspec.structs import replace

from detectors.findings import MAX_FAULTS, GpuFault
from detectors.registry import BY_KIND
from schemas.clock import to_datetime
from schemas.incidents import Fault, GpuRef, Incident, Severity
from schemas.text import printable

# A fault that comes back sooner, with no reboot between, is one that people already know to come and go.
_NEWS_AFTER = timedelta(hours=1)
_MAX_EARLIER = 16


def is_hardware_fault(own: Incident) -> bool:
    return own.blame != "application" and BY_KIND[own.kind].finds_hardware_faults


def rounded(facts: Mapping[str, float]) -> dict[str, float]:
    return {name: round(float(value), 1) for name, value in facts.items() if isfinite(value)}


def serious(own: Incident) -> list[Fault]:
    """The incident's open faults above `info`."""
    return [each for each in own.faults if not each.resolved_at and each.severity is not Severity.INFO]


def serious_on(own: Incident, node: str) -> list[Fault]:
    """Those on one of its nodes. An incident that lists no faults stands for one."""
    faults = serious(own if own.faults else replace(own, faults=(as_fault(own, None),)))
    return [each for each in faults if each.node in (node, None)]


def with_recovered(own: Incident, gpus: Sequence[GpuRef | None], at: datetime) -> Incident:
    if not BY_KIND[own.kind].lists_faults(own):
        return own

    def is_over(fault: Fault) -> bool:
        return any(fault.is_on(fault.node, gpu) for gpu in gpus)

    faults = (
        replace(each, resolved_at=each.resolved_at or at) if is_over(each) else each for each in own.faults
    )
    return replace(own, faults=tuple(faults))


def with_faults(own: Incident, before: Incident, found: Sequence[GpuFault], at: datetime) -> Incident:
    if own.faults and not BY_KIND[own.kind].lists_faults(own):
        old = own.faults[0]
        return replace(
            own, faults=(replace(as_fault(own, old.raised_at), back_in_service_at=old.back_in_service_at),)
        )
    updates = [(_as_entry(own, each), each.is_news) for each in found]
    return replace(own, faults=merged(before, updates, own.boot_id, at))


def merged(
    before: Incident, updates: Iterable[tuple[Fault, bool]], boot_id: str | None, at: datetime
) -> tuple[Fault, ...]:
    """Each update is a fault as it is now, and whether its detector says that it needs a notification."""
    faults, rebooted = list(before.faults), before.boot_id not in (None, boot_id)
    for new, is_news in updates:
        gpu = next(iter(new.gpus), None)
        position = next((n for n, old in enumerate(faults) if old.is_on(new.node, gpu)), None)
        if position is not None:
            faults[position] = _continued(faults[position], new, is_news, rebooted, at)
        elif len(faults) < MAX_FAULTS:
            is_news |= new.severity is not Severity.INFO and not _was_named(new, before)
            faults.append(
                replace(new, raised_at=at if is_news and new.severity is not Severity.INFO else None)
            )
    return tuple(faults)


def _as_entry(own: Incident, found: GpuFault) -> Fault:
    explanation, owner = found.explanation, found.owner
    return Fault(
        incident_id=own.id,
        kind=own.kind,
        node=found.node,
        gpus=(found.gpu,) if found.gpu else (),
        severity=own.set_severity
        if own.set_severity and found.severity is not Severity.INFO
        else found.severity,
        blame=explanation.blame,
        cause=explanation.cause,
        summary=printable(explanation.summary),
        action=printable(explanation.action),
        facts=rounded(explanation.facts),
        workload=owner and owner.workload,
        namespace=owner and owner.namespace,
        team=owner and owner.team,
        user=owner and owner.user,
        started_at=to_datetime(found.started_ms),
    )


def _was_named(fault: Fault, before: Incident) -> bool:
    """A stored incident may name a GPU that has no fault entry. Its notification still named that GPU."""
    if (
        fault.severity.rank > (before.set_severity or before.severity).rank
        or before.blame == "application" != fault.blame
    ):
        return False
    if not fault.gpus:
        return not before.faults
    return any(map(fault.gpus[0].is_same, [*before.gpus, *(line.device for line in before.xids)]))


def _continued(old: Fault, new: Fault, is_news: bool, rebooted: bool, at: datetime) -> Fault:
    if not (new.workload or old.resolved_at):
        new = replace(new, workload=old.workload, namespace=old.namespace, team=old.team, user=old.user)
    causes, jobs = (*old.earlier_causes, old.cause or ""), (*old.earlier_workloads, old.job)
    is_news |= new.severity.rank > old.severity.rank or (new.cause or "") not in causes
    # Only a GPU that is broken harms each job that lands on it.
    is_news |= new.severity is Severity.CRITICAL and new.job not in ("", *jobs)
    if old.resolved_at:
        is_news |= rebooted or (new.blame != "unknown" and new.started_at - old.resolved_at >= _NEWS_AFTER)
    is_news &= new.severity is not Severity.INFO
    return replace(
        new,
        severity=max(old.severity, new.severity, key=lambda each: each.rank)
        if not old.resolved_at
        else new.severity,
        started_at=new.started_at if old.resolved_at else min(old.started_at, new.started_at),
        raised_at=at if is_news else old.raised_at,
        back_in_service_at=None if old.resolved_at else old.back_in_service_at,
        may_be_repaired=old.may_be_repaired and not (old.resolved_at or is_news),
        # A cause that was only `info` has never been in a notification.
        earlier_causes=() if old.severity is Severity.INFO else _others(causes, new.cause or ""),
        earlier_workloads=_others(jobs, new.job),
    )


def _others(names: Iterable[str], present: str) -> tuple[str, ...]:
    return tuple(name for name in dict.fromkeys(names) if name and name != present)[-_MAX_EARLIER:]


def as_fault(own: Incident, raised_at: datetime | None) -> Fault:
    """The whole incident as one entry, where its detector gives none."""
    node = own.nodes[0] if len(own.nodes) == 1 else None
    return Fault(
        incident_id=own.id,
        kind=own.kind,
        node=node,
        gpus=own.gpus if node else (),
        severity=own.set_severity or own.severity,
        blame=own.blame,
        cause=own.cause,
        summary=own.summary,
        action=own.action,
        workload=own.workload,
        namespace=own.namespace,
        team=own.team,
        user=own.user,
        pool=own.pool,
        started_at=own.began_at,
        raised_at=raised_at,
    )


def raised(own: Incident, at: datetime) -> Incident:
    """The incident with every open fault marked as needing a notification now."""
    going_on = serious(own)
    faults = tuple(replace(each, raised_at=at) if each in going_on else each for each in own.faults)
    return replace(own, faults=faults or (as_fault(own, at),))
