"""Takes an alert apart into its faults, so that each can be routed, silenced and shown by itself."""

from msgspec.structs import replace

from schemas.incidents import Fault, Incident, Severity


def open_faults(incident: Incident) -> list[Fault]:
    """Its own and its members', above `info`."""
    return [each for each in incident.faults if not each.resolved_at and each.severity is not Severity.INFO]


def own_faults(incident: Incident) -> list[Fault]:
    """The incident's faults without its members', including those that have ended."""
    return [each for each in incident.faults if each.link is None]


def is_symptom(incident: Incident) -> bool:
    """Whether its alert explains it. The others under an alert have the same fault in another place."""
    return incident.caused_by is not None and incident.link in (None, "symptom")


def is_quiet_return(incident: Incident) -> bool:
    return bool(incident.muted and incident.returned_at and not incident.resolved_at)


def is_urgent(incident: Incident) -> bool:
    """Whether it has a critical fault that is no application's, which must reach people within 30 s."""
    if incident.severity is Severity.CRITICAL and incident.own_blame != "application":
        return True
    return any(each.severity is Severity.CRITICAL and not each.is_in_work for each in open_faults(incident))


def as_incident(fault: Fault, alert: Incident) -> Incident:
    """The fault as a route or a silence would see it if it stood alone."""
    return replace(
        alert,
        id=fault.incident_id,
        kind=fault.kind,
        cause=fault.cause,
        severity=fault.severity,
        blame=fault.blame,
        nodes=(fault.node,) if fault.node else (),
        workload=fault.workload,
        namespace=fault.namespace,
        team=fault.team,
        user=fault.user,
        pool=fault.pool if fault.node or fault.link else alert.pool,
    )
