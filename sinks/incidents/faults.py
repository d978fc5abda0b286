"""Takes an alert apart into its faults, so that each can be routed, silenced and shown by itself."""

from msgspec.structs import replace

from schemas.incidents import DRILL_SUFFIX, Fault, Incident, Severity

# They blame no application, and yet nothing is broken.
_SCHEDULING_KINDS = ("hotspot", "queue_stalled")


def open_faults(incident: Incident) -> list[Fault]:
    """Its own and its members', above `info`."""
    return [each for each in incident.faults if not each.resolved_at and each.severity is not Severity.INFO]


def own_faults(incident: Incident) -> list[Fault]:
    """The incident's faults without its members', including those that have ended."""
    return [each for each in incident.faults if each.link is None]


def is_symptom(incident: Incident) -> bool:
    """Whether its alert explains it. The others under an alert have the same fault in another place."""
    return incident.caused_by is not None and incident.link in (None, "symptom")


def is_drill(incident: Incident) -> bool:
    """Whether it rests only on lines that were written from user space, as in a drill or a forgery."""
    return incident.subject.endswith(DRILL_SUFFIX) or {line.injected for line in incident.xids} == {True}


def is_quiet_return(incident: Incident) -> bool:
    return bool(incident.muted and incident.returned_at and not incident.resolved_at)


def is_on_hardware(trouble: Incident | Fault) -> bool:
    """Whether it is a fault of a GPU, a driver or a node, and not the trouble of some work."""
    is_in_work = trouble.is_in_work if isinstance(trouble, Fault) else trouble.own_blame == "application"
    return not is_in_work and trouble.kind not in _SCHEDULING_KINDS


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
        own=None,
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
