"""Describes an incident from its Xid lines: the burst as a whole, and each device's own fault."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from detectors.cluster import Node
from detectors.findings import Explanation, Firing, GpuFault, Owner
from detectors.hardware.xid.bursts import earlier_lines
from detectors.hardware.xid.catalog import Remedy
from detectors.hardware.xid.lines import (
    MAX_TALLIES,
    Diagnosis,
    by_device,
    device_of,
    diagnose,
    needs_action,
)
from detectors.settings import Profile
from schemas.clock import to_ms
from schemas.incidents import Fault, GpuRef, Incident, Severity, XidTally, name_gpus
from schemas.text import qualified

if TYPE_CHECKING:
    from detectors.hardware.xid.detector import XidRule, XidSettings


STILL_MISSING = (
    "The reboot didn't bring it back. Keep the node drained, power-cycle it, and contact the vendor."
)


def describe(
    subject: str,
    incident: Incident | None,
    lines: tuple[XidTally, ...],
    owner: Owner | None,
    node: Node,
    profile: Profile,
    settings: "XidSettings",
    changed: Sequence[GpuRef | None],
) -> Firing:
    """Its faults are those of the `changed` devices. The others stay as the incident has them."""
    job = qualified(owner.namespace, owner.workload) if owner else incident.job if incident else None
    verdict, last_ms = (
        diagnose(faulty_lines(incident, lines, changed), job),
        to_ms(max(line.last_at for line in lines)),
    )
    explanation = explain(verdict)
    still_missing = (each for each in (incident.faults if incident else ()) if each.action == STILL_MISSING)
    if missing := [
        gpu for each in still_missing if not each.resolved_at for gpu in each.gpus if gpu not in changed
    ]:
        explanation = after_reboot(explanation, missing)
    # It was in the log before the collector came: worth showing, but long since dealt with or lived with.
    is_history = last_ms < node.watched_since_ms - 1000 * settings.history_s
    is_history &= not (incident and incident.severity is not Severity.INFO)
    faults = []
    for device, own in by_device(lines).items():
        if device not in changed:
            continue
        alone = diagnose(own, None)
        if alone.blame != "application" and alone.remedy is not Remedy.NONE:
            severity = Severity.INFO if is_history else alone.severity
            faults.append(GpuFault(node.name, device, severity, explain(alone), to_ms(own[0].first_at)))
    signs = [line.last_at for line in lines if needs_action(line)]
    return Firing(
        subject=subject,
        explanation=explanation,
        severity=Severity.INFO if is_history else verdict.severity,
        profile=profile,
        started_ms=to_ms(lines[0].first_at),
        seen_ms=to_ms(max(signs)) if signs else last_ms,
        nodes=(node.name,),
        gpus=verdict.gpus,
        faults=faults,
        owner=owner,
        xids=(*(earlier_lines(incident)[-MAX_TALLIES:] if incident else ()), *lines),
        set_severity=None if is_history else _ruled_severity(lines, settings),
    )


def explain(verdict: Diagnosis) -> Explanation:
    return Explanation(verdict.summary, verdict.action, verdict.blame, "NVIDIA's Xid catalog", verdict.cause)


def after_reboot(explanation: Explanation, gpus: Sequence[GpuRef]) -> Explanation:
    summary = f"{explanation.summary} The node has rebooted, with no readings since from {name_gpus(gpus)}."
    return dataclasses.replace(explanation, summary=summary, action=STILL_MISSING)


def fault_on(incident: Incident, device: GpuRef | None) -> Fault | None:
    return next((each for each in incident.faults if each.is_on(incident.nodes[0], device)), None)


def as_found(fault: Fault) -> GpuFault:
    explanation = Explanation(fault.summary, fault.action, fault.blame, "", fault.cause)
    return GpuFault(
        fault.node or "", next(iter(fault.gpus), None), fault.severity, explanation, to_ms(fault.started_at)
    )


def repaired_devices(incident: Incident) -> set[GpuRef | None]:
    return {gpu for each in incident.faults if each.resolved_at for gpu in each.gpus or [None]}


def faulty_lines(
    incident: Incident | None, lines: Sequence[XidTally], changed: Sequence[GpuRef | None]
) -> Sequence[XidTally]:
    repaired = repaired_devices(incident).difference(changed) if incident else set()
    return [line for line in lines if device_of(line) not in repaired] or lines


def _ruled_severity(lines: Sequence[XidTally], settings: "XidSettings") -> Severity | None:
    """The burst's severity under the user's rules, of which the last that is met wins. None if none is."""
    ruled = {
        rule.code: Severity.INFO if rule.severity == "off" else Severity(rule.severity)
        for rule in settings.rules
        if _meets([line for line in lines if line.code == rule.code], rule)
    }
    if not ruled:
        return None
    others = [line for line in lines if line.code not in ruled]
    return max(
        [*ruled.values(), *([diagnose(others, None).severity] if others else [])], key=lambda each: each.rank
    )


def _meets(lines: Sequence[XidTally], rule: "XidRule") -> bool:
    """Only the first and last times are kept, so it goes by the lines' mean rate."""
    count = sum(line.count for line in lines)
    if count < rule.count:
        return False
    span_s = (max(line.last_at for line in lines) - min(line.first_at for line in lines)).total_seconds()
    return span_s * (rule.count - 1) <= rule.within_s * (count - 1)
