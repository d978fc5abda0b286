"""Decides which open incident an Xid line belongs to, and whether it says anything new there."""

from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from detectors.cluster import Allocation, Node
from detectors.findings import Cleared
from detectors.hardware.xid.catalog import Entry, Remedy
from detectors.hardware.xid.lines import (
    MAX_TALLIES,
    diagnose,
    entry_of,
    needs_action,
    read_line,
    severity_of,
)
from detectors.hardware.xid.recovery import has_rebooted
from schemas.clock import to_ms
from schemas.events import Xid
from schemas.incidents import Incident, Severity, XidTally

if TYPE_CHECKING:
    from detectors.hardware.xid.detector import XidSettings


def burst_for(
    incidents: Sequence[Incident],
    node: Node,
    line: XidTally,
    allocation: Allocation | None,
    settings: "XidSettings",
    now_ms: int,
) -> tuple[list[Cleared], Incident | None]:
    """The incidents that the line shows to be over, and the one that it joins."""
    entry, ended = entry_of(line), []
    joined = nearby = None
    for incident in incidents:
        lines, critical = present_lines(incident), incident.severity is Severity.CRITICAL
        silent_s = (to_ms(line.first_at) - _last_ms(incident)) / 1000
        own = [each for each in lines if each.device.pci == line.device.pci]
        is_repeat = any(each.code == line.code for each in own)
        is_later = silent_s > settings.same_fault_s or has_rebooted(incident, node)
        if not critical and silent_s > settings.quiet_s:
            ended.append(
                Cleared(subject=incident.subject, resolution="recovered", at_ms=quiet_at_ms(incident))
            )
        elif own and is_later and node.has_only_a_log and _shows_repair(entry, incident):
            ended.append(Cleared(subject=incident.subject, resolution="superseded", at_ms=now_ms))
        elif not _may_join(line, allocation, incident, bool(own), silent_s <= settings.burst_s):
            continue
        elif is_repeat and not (is_later and entry.blame == "application"):
            return ended, incident
        elif own and (not is_later or entry.remedy is Remedy.NONE):
            joined = incident
        elif silent_s <= settings.burst_s and not is_later:
            nearby = incident
    return ended, joined or nearby


def _may_join(
    line: XidTally, allocation: Allocation | None, incident: Incident, on_its_gpu: bool, in_burst: bool
) -> bool:
    entry = entry_of(line)
    if line.injected != incident.xids[-1].injected:
        # Whatever people did about a drill must not cover a real fault.
        return False
    if incident.severity is Severity.CRITICAL:
        is_next_run = allocation and incident.run != allocation.run and not in_burst
        return not (is_next_run and entry.blame == "application" and needs_action(line))
    if incident.blame == "application" != entry.blame and entry.remedy > Remedy.NONE and not in_burst:
        return False
    # A restarted job is the same job. Unnamed ones can be told apart only by their GPUs.
    other_job = (
        allocation
        and incident.run not in (None, allocation.run)
        and (allocation.qualified != incident.job or not (allocation.workload or on_its_gpu))
    )
    return not (other_job and "application" in (entry.blame, incident.blame))


def _shows_repair(new: Entry, incident: Incident) -> bool:
    """Whether a line that comes hours later in a log shows that the old fault was dealt with."""
    old = diagnose(present_lines(incident), None).remedy
    if old >= Remedy.DIAGNOSE:
        return new.remedy is old
    # A GPU that needed a reboot can't run an application, let alone fault in one.
    ran_again = old is Remedy.REBOOT_NODE and new.blame == "application" and bool(incident.gpus)
    return ran_again or severity_of(new.remedy) is Severity.CRITICAL


def adds_news(line: XidTally, incident: Incident, node: Node, settings: "XidSettings") -> bool:
    """Whether the line says more of its GPU than that the same fault goes on."""
    entry = entry_of(line)
    if entry.remedy < Remedy.INVESTIGATE or entry.blame == "application":
        return False
    own = [each for each in present_lines(incident) if each.device.pci == line.device.pci]
    like = [each for each in own if each.code == line.code and entry_of(each).remedy >= entry.remedy]
    if not like or has_rebooted(incident, node):
        return True
    return (line.first_at - max(each.last_at for each in like)).total_seconds() > settings.same_fault_s


def calls_for_more(logged: Xid, incidents: Sequence[Incident]) -> bool:
    """Whether the line needs a stronger remedy than these incidents give. No flood may hide that."""
    remedy = read_line(logged.kind, logged.code, logged.text).remedy
    lines = [line for each in incidents for line in each.xids]
    if severity_of(remedy) is Severity.CRITICAL and len(lines) < MAX_TALLIES:
        lines = [line for line in lines if line.device.pci == logged.pci]
    return remedy > Remedy.INVESTIGATE and all(remedy > entry_of(line).remedy for line in lines)


def present_lines(incident: Incident) -> tuple[XidTally, ...]:
    """The incident's lines since its trouble last came back."""
    return incident.xids[len(earlier_lines(incident)) :]


def earlier_lines(incident: Incident) -> tuple[XidTally, ...]:
    returned_at = incident.returned_at
    return tuple(takewhile(lambda line: line.last_at < returned_at, incident.xids)) if returned_at else ()


def _last_ms(incident: Incident) -> int:
    return to_ms(max(line.last_at for line in incident.xids))


def quiet_at_ms(incident: Incident) -> int:
    return _last_ms(incident) + 1000 * int(incident.settings["quiet_s"])
