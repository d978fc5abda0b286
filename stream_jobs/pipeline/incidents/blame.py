"""Gives a workload's incident the blame and advice of the hardware or driver fault that caused it."""

from msgspec.structs import replace

from detectors.registry import BY_KIND
from schemas.incidents import KINDS_OF_MANY_FAULTS, Blame, Fault, Incident
from schemas.text import listed
from stream_jobs.pipeline.incidents.faults import is_hardware_fault


def with_cause(whole: Incident, alert: Incident | None, before: Incident | None) -> Incident:
    """`alert` is the open alert that `whole` is grouped under. `before` is `whole` as last published."""
    if not _is_symptom_in_work(whole):
        return whole
    if alert and is_hardware_fault(alert):
        blame, action = alert.blame, _advice(alert)
    elif not alert and before and before.caused_by == whole.caused_by and before.blame != "application":
        blame, action = before.blame, before.action
    else:
        return whole
    faults = tuple(_inheriting(each, blame, action) for each in whole.faults)
    return replace(whole, blame=blame, action=action, faults=faults)


def entry_with_cause(entry: Fault, alert: Incident) -> Fault:
    """The same, for a member's entry in its alert's list of faults."""
    if _is_symptom_in_work(entry) and is_hardware_fault(alert):
        return _inheriting(entry, alert.blame, _advice(alert))
    return entry


def as_found(fault: Fault) -> Fault:
    if fault.own_action is None:
        return fault
    return replace(fault, blame="application", action=fault.own_action, own_action=None)


def _is_symptom_in_work(part: Incident | Fault) -> bool:
    return part.link == "symptom" and part.blame == "application"


def _inheriting(fault: Fault, blame: Blame, action: str) -> Fault:
    if fault.blame != "application":
        return fault
    return replace(fault, blame=blame, action=action, own_action=fault.action)


def _advice(alert: Incident) -> str:
    cause = f"{BY_KIND[alert.kind].noun} on {listed(alert.nodes)}"
    if alert.kind in KINDS_OF_MANY_FAULTS and alert.cause:
        cause = f"a fault on {listed(alert.nodes)} ({alert.cause})"
    return (
        f"The job is not at fault: the cause is {cause}. "
        "Deal with the cause first, and then restart the job if it has stopped."
    )
