"""A log shows a fault that has no Xid: in the driver, on a GPU's PCIe path, or in Fabric Manager."""

import dataclasses
from collections.abc import Hashable, Sequence

from detectors.base import Detector
from detectors.causes import Pair, may_be_same
from detectors.cluster import Allocation, Node, find_gpu, is_replaced, model_on
from detectors.events import (
    BacklogArrived,
    Event,
    FaultLogged,
    NodeEvent,
    NodeRemoved,
    Rebooted,
    WindowClosed,
)
from detectors.findings import Cleared, Explanation, Finding, Firing, GpuFault, by_model, owner_of
from detectors.hardware.logged_fault_catalog import (
    BY_CAUSE,
    LOGGED_FAULTS,
    RANKS,
    START,
    VERSIONS,
    Entry,
    Proof,
)
from detectors.hardware.xid.findings import as_found
from detectors.hardware.xid.lines import DRILL_NOTE
from detectors.hardware.xid.recovery import (
    allocation_at,
    has_rebooted,
    is_readable,
    is_reallocated,
    representative_gpus,
)
from detectors.settings import DetectorSettings, Profile, Seconds
from schemas.clock import to_ms
from schemas.events import LoggedFault
from schemas.incidents import DRILL_SUFFIX, Fault, GpuRef, Incident, Resolution, Severity, name_gpus
from schemas.text import printable
from schemas.vendors import VENDORS, Vendor, vendor_of

KIND = "logged_fault"
_VERSION_CAUSES = {entry.cause for entry in BY_CAUSE.values() if entry.group == VERSIONS}
_START_CAUSES = {entry.cause for entry in BY_CAUSE.values() if entry.group == START}
_LINK_FAILED = LOGGED_FAULTS["fabric_link_failed"].cause
_FABRIC_VERSION = LOGGED_FAULTS["fabric_manager_version"].cause


class LoggedFaultSettings(DetectorSettings, frozen=True):
    quiet_s: Seconds = 1800
    """How long the log must be quiet before readings or a later job show that the fault is over."""
    history_s: Seconds = 600
    """Lines from this long before a node's collector first ran don't alert."""


def subject_of(node: str, line: LoggedFault) -> str:
    # Whatever people did about a drill must not cover a real fault.
    return f"{KIND}:{node}/{LOGGED_FAULTS[line.kind].group}{DRILL_SUFFIX * line.injected}"


def is_logged_drill(incident: Incident) -> bool:
    return incident.kind == KIND and incident.subject.endswith(DRILL_SUFFIX)


def is_one_fault(pair: Pair) -> bool:
    """For two faults of a node, of which one has no Xid. Wrong versions have nothing to do with the rest."""
    symptom, cause = pair.symptom, pair.cause
    causes = {symptom.cause, cause.cause}
    if not pair.same_node() or (
        causes & _VERSION_CAUSES and not causes <= {*_VERSION_CAUSES, _FABRIC_VERSION}
    ):
        return False
    if symptom.gpus and cause.gpus:
        if symptom.cause in _START_CAUSES:
            # Each GPU fails to start by itself, and one alert's remedy is for its own GPUs only.
            return all(any(may_be_same(gpu, other) for other in cause.gpus) for gpu in symptom.gpus)
        return pair.same_gpu()
    return pair.near() or bool(causes & _VERSION_CAUSES)


class LoggedFaults(Detector):
    """The detector keeps no state: an open incident has each GPU's fault."""

    kind = KIND
    settings = LoggedFaultSettings
    listens_to = (FaultLogged, WindowClosed, Rebooted, BacklogArrived, NodeRemoved)
    noun = "further errors in the node's logs"
    first_command = "{read_fault_log}"
    causes = dict.fromkeys(
        ("xid", "gpu_lost", "link_errors", "fabric_errors", "needs_recovery", KIND), is_one_fault
    )
    precedence = 25
    finds_hardware_faults = breaks_gpus = is_persistent = True

    @classmethod
    def group_key(cls, incident: Incident) -> Hashable | None:
        return cls.kind, incident.cause, is_logged_drill(incident)

    def expires_ms(self, incident: Incident) -> int | None:
        return _quiet_at_ms(incident) if incident.severity is Severity.INFO else None

    def observe(self, event: Event) -> Sequence[Finding]:
        if isinstance(event, FaultLogged):
            found = [self._take_line(event)]
        elif isinstance(event, WindowClosed):
            found = [self._watch(each, event) for _, each in sorted(self.cluster.incidents(KIND).items())]
        else:
            assert isinstance(event, NodeEvent)
            found = [self._review(each, event) for each in self.cluster.incidents_on(KIND, event.node.name)]
        return list(filter(None, found))

    def _take_line(self, event: FaultLogged) -> Finding | None:
        node, line, entry = event.node, event.line, LOGGED_FAULTS[event.line.kind]
        subject = subject_of(node.name, line)
        incident = self.cluster.incidents(KIND).get(subject)
        if line.over:
            # Fabric Manager can be set to carry on without the GPU whose links have failed.
            is_degraded = incident and incident.cause == _LINK_FAILED and not has_rebooted(incident, node)
            return None if is_degraded else Cleared(subject=subject, resolution="recovered")
        if _is_of_an_unwatched_gpu(line, node):
            return None
        devices = [_device(node, pci) for pci in line.pci]
        gpu = find_gpu(node, devices[0]) if devices else None
        allocation = allocation_at(node, gpu, event.logged_ms) if line.dated else None
        profile = self._profile(node, allocation)
        if profile.of(LoggedFaultSettings).severity == "off":
            return None
        seen_ms = event.logged_ms + line.span_ms
        known = _open_faults(incident) if incident and incident.severity is not Severity.INFO else []
        severity = Severity.INFO if not known and _is_history(seen_ms, node, profile) else entry.severity
        # As when systemd reports the end of a Fabric Manager that has just said why it gives up.
        graver = [each for each in known if RANKS[each.cause or ""] < RANKS[entry.cause]]
        places: list[GpuRef | None] = [*devices] or [None]
        faults = [
            GpuFault(
                node.name,
                device,
                severity,
                _explain(entry, line, node, [device] if device else []),
                event.logged_ms,
                owner_of(allocation),
                is_news=bool(incident and has_rebooted(incident, node)),
            )
            for device in places
            if not any(device is None or each.is_on(node.name, device) for each in graver)
        ]
        alike = [gpu for each in known if each.cause == entry.cause for gpu in each.gpus]
        alike += [device for device in devices if not any(map(device.is_same, alike))]
        is_critical = severity is Severity.CRITICAL
        return Firing(
            subject=subject,
            explanation=_as_explained(incident)
            if incident and graver
            else _explain(entry, line, node, alike),
            severity=severity,
            profile=profile,
            started_ms=event.logged_ms,
            seen_ms=max(seen_ms, _last_ms(incident) if incident else 0),
            nodes=(node.name,),
            gpus=[each for each in devices if not (incident and any(map(each.is_same, incident.gpus)))],
            accumulates=True,
            faults=faults,
            owner=owner_of(allocation),
            blocked_gpus=self.cluster.run_size(allocation.run)
            if allocation and devices and is_critical
            else None,
            boot_id=node.boot_id,
            first_command=_vendor(line, node).fill(self.first_command),
            salt=event.seq,
        )

    def _profile(self, node: Node, allocation: Allocation | None) -> Profile:
        return self.cluster.overrides.profile_for(
            model_on(node), (allocation,) if allocation else (), node.name
        )

    def _review(self, incident: Incident, event: NodeEvent) -> Finding | None:
        node, profile = event.node, self._profile(event.node, None)
        unchanged = Firing(
            subject=incident.subject,
            explanation=_as_explained(incident),
            severity=incident.severity,
            profile=profile,
            started_ms=to_ms(incident.started_at),
            seen_ms=_last_ms(incident),
        )
        match event:
            case BacklogArrived() if incident.severity is Severity.INFO:
                if not _is_history(_last_ms(incident), node, profile):
                    faults = [
                        as_found(each)._replace(severity=BY_CAUSE[each.cause or ""].severity)
                        for each in _open_faults(incident)
                    ]
                    severity = BY_CAUSE[incident.cause or ""].severity
                    return dataclasses.replace(unchanged, severity=severity, faults=faults)
            # After a cold start, a line may come before the node has said which boot it is in.
            case Rebooted() if incident.boot_id is None and not node.has_only_a_log:
                return dataclasses.replace(unchanged, boot_id=node.boot_id, is_present=False)
            # A saved log has no samples, so a boot is all the evidence that there will ever be.
            case Rebooted() if node.has_only_a_log and has_rebooted(incident, node):
                return Cleared(subject=incident.subject, resolution="rebooted")
            case NodeRemoved() if not node.has_only_a_log:
                return Cleared(subject=incident.subject, resolution="node_removed")
        return None

    def _watch(self, incident: Incident, event: WindowClosed) -> Finding | None:
        """Counts what the fault costs, and notices when each GPU is healthy again."""
        now, node = event.window.readings, self.cluster.node(incident.nodes[0])
        if not node or incident.severity is Severity.INFO or event.at_ms <= to_ms(incident.opened_at):
            return None
        if not (covered_s := max((now.covered_s[gpu.slot] for gpu in node.gpus.values()), default=0)):
            return None
        faults = {next(iter(each.gpus), None): each for each in _open_faults(incident)}
        repairs = {device: _repair(device, each, incident, node, event) for device, each in faults.items()}
        if all(repairs.values()):
            resolution = next(iter(repairs.values()), None)
            return Cleared(subject=incident.subject, resolution=resolution or "recovered")
        # A GPU that the driver has never started is in no inventory, and is most likely like its neighbours.
        model = next(iter(node.gpus.values())).model
        down: dict[GpuRef | None, str] = {}
        for device, fault in faults.items():
            gpus = representative_gpus(node, device)
            if fault.severity is Severity.CRITICAL and not repairs[device]:
                idle = [gpu for gpu in gpus if not now.working[gpu.slot]][: 1 if device else None]
                down |= {gpu.ref: gpu.model for gpu in idle} if gpus else {device: model}
        return Finding(
            subject=incident.subject,
            lost_gpu_hours=by_model(down.values(), float(covered_s) / 3600),
            losing_gpus=by_model(down.values()),
            recovered=[device for device, repair in repairs.items() if repair],
        )


def _repair(
    device: GpuRef | None, fault: Fault, incident: Incident, node: Node, event: WindowClosed
) -> Resolution | None:
    """What shows the GPU, or else the node, to be healthy again, if anything does."""
    if device and is_replaced(node, device):
        return "replaced"
    entry, now, gpus = BY_CAUSE[fault.cause or ""], event.window.readings, representative_gpus(node, device)
    last_ms, rebooted = _last_ms(incident), has_rebooted(incident, node)
    since_ms = max(last_ms, node.booted_ms or 0)
    if not is_readable(device, node, event.window) or any(now.first_ms[gpu.slot] <= since_ms for gpu in gpus):
        return None
    if entry.proof is Proof.READABLE and device and find_gpu(node, device):
        return "rebooted" if rebooted else "recovered"
    if entry.proof in (Proof.REBOOT, Proof.QUIET) and rebooted:
        return "rebooted"
    if event.at_ms < _quiet_at_ms(incident):
        return None
    if entry.proof is Proof.READABLE:
        # The other GPUs' readings say nothing of a GPU that the driver doesn't list.
        return "rebooted" if rebooted else None
    works = [now.working[gpu.slot] and is_reallocated(gpu, last_ms, incident, node) for gpu in gpus]
    # One new program that starts shows that the versions match.
    is_proven = entry.proof is Proof.QUIET or (any(works) if entry.group == VERSIONS else all(works))
    return "recovered" if is_proven else None


def _vendor(line: LoggedFault, node: Node) -> Vendor:
    """A node that has only a log lists no GPU."""
    return VENDORS.get(line.vendor) or vendor_of(model_on(node))


def _is_of_an_unwatched_gpu(line: LoggedFault, node: Node) -> bool:
    """Such as a processor's own graphics, on a machine that works on another vendor's cards."""
    models = [gpu.model for gpu in node.gpus.values()]
    return bool(line.vendor and models) and all(
        each and vendor_of(each).name != line.vendor for each in models
    )


def _device(node: Node, pci: str) -> GpuRef:
    ref = GpuRef(node.name, pci=pci)
    return gpu.ref if (gpu := find_gpu(node, ref)) else ref


def _explain(entry: Entry, line: LoggedFault, node: Node, gpus: Sequence[GpuRef]) -> Explanation:
    summary = entry.summary.format(node=node.name, gpus=name_gpus(gpus) if gpus else f"a GPU on {node.name}")
    summary += f": {printable(line.detail)}" if line.detail else ""
    return Explanation(
        summary + (DRILL_NOTE if line.injected else "."),
        _vendor(line, node).advise(entry.action, gpus),
        # No hardware is taken out of service for a drill.
        "unknown" if line.injected else entry.blame,
        "the node's logs",
        entry.cause,
    )


def _as_explained(incident: Incident) -> Explanation:
    return Explanation(incident.summary, incident.action, incident.blame, incident.reference, incident.cause)


def _open_faults(incident: Incident) -> list[Fault]:
    return [each for each in incident.faults if not each.resolved_at]


def _is_history(seen_ms: int, node: Node, profile: Profile) -> bool:
    return seen_ms < node.watched_since_ms - 1000 * profile.of(LoggedFaultSettings).history_s


def _last_ms(incident: Incident) -> int:
    return to_ms(incident.last_seen_at or incident.updated_at)


def _quiet_at_ms(incident: Incident) -> int:
    return _last_ms(incident) + 1000 * int(incident.settings["quiet_s"])
