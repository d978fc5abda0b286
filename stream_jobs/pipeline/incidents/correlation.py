"""Finds the open incident that explains another. Each detector declares what could explain its own."""

from datetime import datetime

from detectors.causes import Pair
from detectors.cluster import Cluster
from detectors.hardware.logged_fault import LoggedFaults, is_logged_drill
from detectors.registry import BY_KIND
from schemas.incidents import Incident, Severity
from stream_jobs.pipeline.incidents.faults import is_hardware_fault
from stream_jobs.pipeline.incidents.index import Index
from stream_jobs.pipeline.incidents.muting import wanted_severity
from stream_jobs.pipeline.incidents.recurrence import QUIET_RETURNS

# An alert names every member, and must still fit in a Kafka record of 1 MB. The next starts another alert.
MAX_MEMBERS = 1024


def explaining_alert(own: Incident, onset: datetime, index: Index, cluster: Cluster) -> Incident | None:
    """The incident that caused `own`, or the alert which that cause is grouped under."""
    tests = {kind: each.explains for kind, each in BY_KIND.items() if each.explains} | dict(
        BY_KIND[own.kind].causes
    )
    if "xid" in tests:
        # Whatever an Xid could explain, so could a fault that has none.
        tests.setdefault(LoggedFaults.kind, tests["xid"])
    # Hardware anywhere under a run can explain the run's trouble, but a node's needs its own.
    in_run = cluster.run_members(own.run) if own.run and own.blame == "application" else ()
    for cause in index.beside(own, {*own.nodes, *(gpu.node for gpu in in_run)}, tests):
        alert, pair = index.alert_for(cause), Pair(own, cause, onset, cluster)
        if (
            alert
            and alert.id != own.id
            and _can_be_a_cause(cause, own)
            and may_inhibit(alert, own)
            and has_room(alert, own, index)
            and pair.fresh()
            and tests[cause.kind](pair)
        ):
            return alert
    return None


def _can_be_a_cause(cause: Incident, symptom: Incident) -> bool:
    # An incident with no revision has yet to be classified itself, and a drill breaks nothing.
    if not cause.revision or cause.severity is Severity.INFO or is_drill(cause):
        return False
    return is_hardware_fault(cause) or not is_hardware_fault(symptom)


def is_drill(own: Incident) -> bool:
    return own.xids[-1].injected if own.xids else is_logged_drill(own)


def has_room(alert: Incident, own: Incident, index: Index) -> bool:
    return (
        own.caused_by == alert.id or index.member_count(alert.id) + index.member_count(own.id) < MAX_MEMBERS
    )


def may_inhibit(alert: Incident, own: Incident) -> bool:
    if is_hardware_fault(own) and not is_hardware_fault(alert):
        return False
    if not alert.muted:
        return True
    # A muted incident notifies nobody, so it may inhibit only what is muted too, or is its side effect.
    is_known = alert.muted in QUIET_RETURNS and own.occurrences > 1 and own.severity is not Severity.CRITICAL
    return (
        wanted_severity(own) is Severity.INFO
        or BY_KIND[own.kind].is_side_effect
        or (is_known and not is_hardware_fault(own))
    )
