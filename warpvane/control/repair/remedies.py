"""Which remedy each fault calls for."""

from collections.abc import Iterable, Iterator

from detectors.hardware.unseen_repairs import ends_with_work, xid_remedy
from detectors.hardware.xid.catalog import RESETS
from detectors.hardware.xid.catalog import Remedy as XidRemedy
from schemas.incidents import Fault, Incident, Severity
from sinks.database.repair_log import Remedy, RepairFault
from sinks.incidents.faults import is_drill, own_faults
from warpvane.control.hardware_faults import NodeFault

_STRENGTH: tuple[Remedy, ...] = ("reset", "reboot", "replace")
_BY_XID_REMEDY: dict[XidRemedy | None, Remedy] = {
    **dict.fromkeys(RESETS, "reset"),
    XidRemedy.REBOOT_NODE: "reboot",
    XidRemedy.DIAGNOSE: "replace",
    XidRemedy.CONTACT_VENDOR: "replace",
}
# By kind and cause. What isn't here, such as heat, a cable or a wrong version, is for a person to mend.
BY_CAUSE: dict[str, dict[str, Remedy]] = {
    "gpu_lost": {"no answer": "reboot", "driver hung": "reboot"},
    "needs_recovery": {
        "reset needed": "reset",
        "drain and reset needed": "reset",
        "marked unhealthy": "reset",
        "reboot needed": "reboot",
    },
    "memory_errors": {
        "uncorrectable ECC": "reset",
        "SRAM errors over the limit": "replace",
        "unrepairable memory": "replace",
        "row remap failed": "replace",
    },
    "fabric_errors": {"fabric unhealthy": "reset", "fabric route unhealthy": "reset"},
    "logged_fault": {
        "GPU failed to start": "reboot",
        "fatal PCIe error": "reboot",
        "too many bad memory pages": "replace",
        "uncorrectable hardware error": "reboot",
        "GPU lost from the bus": "reboot",
        "GPU reset failed": "reboot",
        "NVLink discovery failed": "reboot",
        "NVLink failed to train": "reboot",
        "NVSwitch missing or failed": "reboot",
        "NVLink multicast failed": "reboot",
    },
}
# The driver asks these of GPUs that still work, mostly because another has failed.
_REQUESTS = ("Xid 154", "reboot needed", "drain and reset needed")


def repairable(faults: Iterable[NodeFault]) -> tuple[RepairFault, ...]:
    """Those of one node's critical faults that a remedy mends."""
    real = (each for each in faults if not is_drill(each.incident))
    critical = {(each.incident.id, each.node): each for each in real if each.severity is Severity.CRITICAL}
    return strongest_first(found for each in critical.values() for found in _repairable(each))


def strongest_first(faults: Iterable[RepairFault]) -> tuple[RepairFault, ...]:
    """Of two reports of one fault, the later counts. An Xid says more than the loss that follows it."""
    distinct = {(each.incident_id, each.cause, each.gpus): each for each in faults}
    return tuple(
        sorted(
            distinct.values(),
            key=lambda each: (-_STRENGTH.index(each.remedy), not each.breaks_work, each.kind != "xid"),
        )
    )


def _repairable(found: NodeFault) -> Iterator[RepairFault]:
    incident = found.incident
    for fault in own_faults(incident):
        is_critical = (incident.set_severity or fault.severity) is Severity.CRITICAL
        if fault.node != found.node or not is_critical or (fault.resolved_at and not found.is_away):
            continue
        if remedy := _remedy(incident, fault):
            cause = fault.cause or incident.kind
            # A GPU that never gave a reading can't be named, and no work is on it.
            is_unlisted = cause == "no answer" and not fault.gpus
            yield RepairFault(
                incident_id=incident.id,
                kind=incident.kind,
                cause=cause,
                gpus=fault.gpus,
                summary=fault.summary or found.summary,
                remedy=remedy,
                ends_with_work=ends_with_work(incident, fault),
                breaks_work=not (cause in _REQUESTS or is_unlisted or incident.kind == "repeat_offender"),
            )


def _remedy(incident: Incident, fault: Fault) -> Remedy | None:
    if incident.kind == "repeat_offender":
        return "replace"
    if incident.kind != "xid":
        return BY_CAUSE.get(incident.kind, {}).get(fault.cause or "")
    return _BY_XID_REMEDY.get(xid_remedy(incident, fault))
