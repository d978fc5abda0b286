"""Why an incident that is serious enough alerts nobody."""

from schemas.clock import to_ms
from schemas.incidents import Incident, Severity
from stream_jobs.pipeline.fleet.node_status import BOOTING, NodeStatusTracker

BY_SETTINGS = "the settings make it info"


def wanted_severity(own: Incident) -> Severity:
    return Severity.INFO if own.muted else own.set_severity or own.severity


def why_muted(own: Incident, nodes: NodeStatusTracker, at_ms: int) -> str | None:
    if (own.set_severity or own.severity) is Severity.INFO:
        return BY_SETTINGS if own.severity is not Severity.INFO else None
    if own.exempt_until and to_ms(own.exempt_until) > at_ms:
        return f"it is exempt until {own.exempt_until:%Y-%m-%d %H:%M %Z}"
    if own.blame == "application":
        return None
    reasons = [nodes.mute_reason(node, own, at_ms) for node in own.nodes]
    if any(each.back_in_service_at and to_ms(each.back_in_service_at) == at_ms for each in own.faults):
        reasons = [None if each == BOOTING else each for each in reasons]
    return reasons[0] if reasons and all(reasons) else None
