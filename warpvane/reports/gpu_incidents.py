"""An incident as it concerns one of its GPUs. The incident's own fields are those of its worst GPU."""

from typing import Any

from msgspec.structs import asdict

from detectors.hardware.xid.lines import diagnose
from schemas.incidents import Fault, GpuRef, Incident, XidTally, name_gpus
from schemas.vendors import Vendor, vendor_of
from sinks.alerts.silenced import ListedIncident
from sinks.incidents.faults import own_faults

_FAULT_FIELDS = ("severity", "blame", "cause", "action", "facts", "started_at")


class GpuIncident(ListedIncident, frozen=True, kw_only=True):
    """Its severity, blame, cause, sentences, figures, start and end are those of `gpu`.

    Where `is_shared`, only the whole incident's were stored. The cause and figures are then left out, and
    the rest may be another GPU's.
    """

    gpu: GpuRef
    is_shared: bool = False


def on_gpu(incident: ListedIncident, gpu: GpuRef, model: str | None = None) -> GpuIncident:
    own = incident.own or incident
    fault = next((each for each in own_faults(incident) if each.is_on(gpu.node, gpu)), None)
    lines = [line for line in incident.xids if line.device.is_same(gpu)]
    others = [each for each in own.gpus if not each.is_same(gpu)]
    fields: dict[str, Any] = asdict(incident) | {"gpu": gpu, "evidence": (), "xids": tuple(lines)}
    if incident.own:
        fields |= {"severity": incident.set_severity or own.severity, "summary": own.summary}
        if incident.own.resolution and incident.own.cleared_at:
            fields |= {"resolved_at": incident.own.cleared_at, "resolution": incident.own.resolution}
        if incident.own_blame != "application":
            fields |= {"action": own.action}
    # A workload's incident has one entry for all its GPUs, which leaves out the figures.
    if fault and len(fault.gpus) == 1 and (fault.facts or others or not incident.facts):
        fields |= _from_fault(fault, fields)
    elif lines and len(lines) < len(incident.xids):
        fields |= _from_xids(lines, incident)
    elif others:
        fields |= _shared(incident, gpu, others, vendor_of(model))
    return GpuIncident(**fields)


def _from_fault(fault: Fault, whole: dict[str, Any]) -> dict[str, Any]:
    job = {name: getattr(fault, name) for name in ("workload", "namespace", "team")}
    ended = {"resolved_at": fault.resolved_at, "resolution": whole["resolution"] or "recovered"}
    return {name: getattr(fault, name) for name in _FAULT_FIELDS} | {
        "summary": fault.summary or whole["summary"],
        **(job if fault.workload else {}),
        **(ended if fault.resolved_at else {}),
    }


def _from_xids(lines: list[XidTally], incident: Incident) -> dict[str, Any]:
    alone, whole = diagnose(lines, None), incident.set_severity or (incident.own or incident).severity
    return {name: getattr(alone, name) for name in ("blame", "cause", "summary", "action")} | {
        "severity": min(alone.severity, whole, key=lambda each: each.rank),
        "started_at": min(line.first_at for line in lines),
    }


def _shared(incident: Incident, gpu: GpuRef, others: list[GpuRef], vendor: Vendor) -> dict[str, Any]:
    fields: dict[str, Any] = {"is_shared": True, "cause": None, "facts": {}}
    if incident.own_blame == "application":
        # Its sentences are about the job, and hold for none of the cards.
        return fields
    return fields | {
        "summary": f"It blamed {name_gpus([gpu])} together with {name_gpus(others)}. "
        "This card's own cause, figures and start were not recorded.",
        "action": vendor.advise("Test this card by itself, with `{diagnose}`, before you return it.", [gpu]),
    }
