"""Makes up what the pipeline would have stored about faults and runs, for times too long to sample."""

from collections.abc import Iterator, Mapping
from typing import Any

from schemas.clock import to_datetime, to_ms
from schemas.incidents import Fault, GpuRef, Incident, Severity, name_gpus
from schemas.nodes import NodeObserved, Observation, ObservedFault
from schemas.runs import Attempt, Exit, Outcome, RunGpu
from schemas.text import digest

# The kind of incident for each cause, and what it says of its GPUs.
FAULTS = {
    "Xid 79": ("xid", "fell off the bus (Xid 79)"),
    "Xid 48": ("xid", "had an uncorrectable memory error (Xid 48)"),
    "Xid 74": ("xid", "had a fatal NVLink error (Xid 74)"),
    "Xid 119": ("xid", "stopped answering its driver (Xid 119)"),
    "power brake": ("throttling", "was slowed by a power brake"),
    "hang": ("hang", "stopped working, and the job's other ranks waited for it"),
}
_EXITS = {"failed": ("Error", 1), "succeeded": ("Completed", 0)}
_ACTIONS = {
    "xid": "Drain the node and reboot it. If the fault comes back, have the card inspected.",
    "throttling": "Check the node's power supplies and their cables.",
    "hang": "Take a stack trace of that rank, and restart the job from its last checkpoint.",
}


def past_fault(cluster: str, gpu: GpuRef, cause: str, at_ms: int, end_ms: int, **fields: Any) -> Incident:
    """An incident that has ended. `fields` replace the incident's own."""
    (kind, what), id = FAULTS[cause], digest(cluster, gpu, cause, at_ms)
    began, known, ended = to_datetime(at_ms), to_datetime(at_ms + 5_000), to_datetime(end_ms)
    shared: dict[str, Any] = {
        "kind": kind,
        "gpus": (gpu,),
        "severity": Severity.WARNING if kind == "throttling" else Severity.CRITICAL,
        "blame": "application" if kind == "hang" else "hardware",
        "cause": None if kind == "hang" else cause,
        "summary": f"{name_gpus([gpu])} {what}.",
        "action": _ACTIONS[kind],
        "started_at": began,
        "raised_at": known,
        "resolved_at": ended,
        "pool": fields.get("pool", ""),
    }
    usual: dict[str, Any] = {
        "id": id,
        "cluster": cluster,
        "subject": gpu.node,
        "revision": 2,
        "nodes": (gpu.node,),
        "opened_at": known,
        "alerted_at": known,
        "updated_at": ended,
        "resolution": "rebooted" if kind == "xid" else "recovered",
        "faults": (Fault(incident_id=id, node=gpu.node, **shared),),
    }
    return Incident(**shared | usual | fields)


def past_outage(
    node: str, healthy: Observation, start_ms: int, end_ms: int, incident: Incident | None = None
) -> Iterator[NodeObserved]:
    """With no incident it is planned maintenance."""
    faults = (ObservedFault(incident.id, incident.kind, True, incident.summary),) if incident else ()
    same: dict[str, Any] = {"scheduler": healthy.scheduler, "pool": healthy.pool, "faults": faults}
    if incident:
        yield NodeObserved(node, to_ms(incident.opened_at), Observation(**same))
    reason = "It was closed to new work."
    yield NodeObserved(
        node, start_ms, Observation(**same, is_closed=True, closed_by="on-call", reason=reason)
    )
    yield NodeObserved(node, end_ms, healthy)


def past_attempt(
    cluster: str,
    run: str,
    gpus: Mapping[str, tuple[RunGpu, ...]],
    span_ms: tuple[int, int],
    outcome: Outcome,
    **fields: Any,
) -> Attempt:
    """One that has ended, and was watched throughout."""
    exit = Exit(span_ms[1], outcome, *_EXITS.get(outcome, ("", None)))
    usual: dict[str, Any] = {"source": "kubernetes", "exit": exit, "unwatched": "", "is_followed": False}
    return Attempt(
        id=digest(cluster, run, span_ms),
        cluster=cluster,
        run=run,
        gpus=dict(gpus),
        started_ms=span_ms[0],
        ended_ms=span_ms[1],
        **usual | fields,
    )
