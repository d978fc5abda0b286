"""Decides whether a repaired node is healthy. Not knowing is never healthy."""

from schemas.clock import to_ms
from schemas.incidents import Incident, Severity
from schemas.text import counted
from sinks.database.repair_log import Repair
from warpvane.control.repair.scheduler import ScheduledNode
from warpvane.control.repair.snapshot import RepairSnapshot

# A warning of another kind may need work to clear, which a node that is out doesn't get.
_READ_WITHOUT_WORK = ("memory_errors", "needs_recovery", "fabric_errors")


def why_unhealthy(snapshot: RepairSnapshot, repair: Repair, node: ScheduledNode) -> str:
    """What is wrong with it at present, as a sentence."""
    since_ms = to_ms(repair.remedy_ended_at or snapshot.now)
    readable = sum(
        snapshot.is_fresh(gpu.measured_ms) and (gpu.measured_ms or 0) > since_ms
        for gpu in snapshot.gpus_by_node[repair.node]
    )
    if readable < repair.gpu_count:
        return f"Of its {counted(repair.gpu_count, 'GPU')}, {readable} gave readings."
    proved = awaiting_work(snapshot, repair)
    for fault in snapshot.found_faults.get(repair.node, ()):
        counts = fault.severity is Severity.CRITICAL or fault.incident.kind in _READ_WITHOUT_WORK
        if counts and not fault.is_away and fault.incident.id not in proved:
            return f"A fault is still there: {fault.summary}"
    if node.unfitness:
        return f"Its GPUs are back, but {node.unfitness}."
    if node.offered_gpus is not None and node.offered_gpus < repair.gpu_count:
        return f"Of its {counted(repair.gpu_count, 'GPU')}, it offers {node.offered_gpus:g} to Kubernetes."
    return ""


def fault_since_clean(snapshot: RepairSnapshot, repair: Repair) -> str:
    """One that came and went between two passes counts too."""
    for stored in snapshot.recent:
        incident = stored.unhandled
        own = incident.own or incident
        if (
            repair.clean_since
            and stored.shown.resolution != "false_positive"
            and repair.node in own.nodes
            and incident.own_blame in ("hardware", "driver")
            and own.severity is not Severity.INFO
            and (incident.returned_at or incident.opened_at) > repair.clean_since
        ):
            return f"It had a fault during its check: {own.summary}"
    return ""


def awaiting_work(snapshot: RepairSnapshot, repair: Repair) -> list[str]:
    """The open incidents that only new work would end. A remedy that succeeded, and quiet since, must do."""
    if not (repair.handed_over_at and repair.remedy_ended_at) or repair.remedy_doubt:
        return []
    ids = {each.incident_id for each in repair.faults}
    ids -= {each.incident_id for each in repair.faults if not each.ends_with_work}
    found = {each.incident.id: each.incident for each in snapshot.found_faults.get(repair.node, ())}
    return sorted(
        id for id in ids & found.keys() if _last_sign_ms(found[id]) <= to_ms(repair.remedy_ended_at)
    )


def _last_sign_ms(incident: Incident) -> int:
    signs = [each.last_at for each in incident.xids] or [incident.last_seen_at or incident.opened_at]
    return to_ms(max(signs))
