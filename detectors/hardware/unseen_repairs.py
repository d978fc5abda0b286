"""Which logged faults can be repaired with no sign of it, so that an open incident proves nothing."""

from functools import lru_cache

from detectors.hardware.logged_fault_catalog import BY_CAUSE, Proof
from detectors.hardware.xid.catalog import RESETS, Remedy
from detectors.hardware.xid.lines import diagnose
from schemas.incidents import Fault, Incident, Severity, XidTally


def xid_remedy(incident: Incident, fault: Fault) -> Remedy | None:
    """What the real lines on the fault's GPU call for."""
    real = [line for line in incident.xids if not line.injected]
    lines = [line for line in real if not fault.gpus or any(map(line.device.is_same, fault.gpus))]
    return _remedy(tuple(lines)) if lines else None


@lru_cache(maxsize=1024)
def _remedy(lines: tuple[XidTally, ...]) -> Remedy:
    """Each change on a node asks this again of all its open incidents."""
    return diagnose(lines, None).remedy


def ends_with_work(incident: Incident, fault: Fault) -> bool:
    """Whether its remedy, such as a GPU reset, may show only when a later job works."""
    if incident.kind == "xid":
        return xid_remedy(incident, fault) in RESETS
    return _proof(incident, fault) is Proof.NEW_WORK


def ends_with_time(incident: Incident, fault: Fault) -> bool:
    """Whether it is a lesser fault, which stays open until the log has been quiet for a while."""
    if incident.kind == "xid":
        return incident.severity is not Severity.CRITICAL
    return _proof(incident, fault) is Proof.QUIET


def _proof(incident: Incident, fault: Fault) -> Proof | None:
    entry = BY_CAUSE.get(fault.cause or "") if incident.kind == "logged_fault" else None
    return entry.proof if entry else None
