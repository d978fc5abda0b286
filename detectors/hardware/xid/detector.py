"""Gathers the driver's Xid lines into bursts, and ends a critical one only when its GPUs are seen healthy."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from detectors.arrays.state import Section, nest, unnest
from detectors.base import Detector
from detectors.causes import Pair, near_on_gpu, near_on_node
from detectors.cluster import Allocation, Cluster, Gpu, Node, find_gpu, is_replaced, model_on
from detectors.events import (
    BacklogArrived,
    Event,
    InventoryChanged,
    NodeEvent,
    NodeRemoved,
    NodeRenamed,
    Rebooted,
    WindowClosed,
    XidLogged,
)
from detectors.findings import Cleared, Finding, Firing, GpuFault, by_model, owner_of
from detectors.hardware.logged_fault import is_one_fault
from detectors.hardware.repeat_offender import RepeatOffenderSettings
from detectors.hardware.xid.bursts import adds_news, burst_for, present_lines, quiet_at_ms
from detectors.hardware.xid.findings import (
    STILL_MISSING,
    after_reboot,
    as_found,
    describe,
    explain,
    fault_on,
    faulty_lines,
    repaired_devices,
)
from detectors.hardware.xid.lines import (
    add_line,
    by_device,
    cause_of,
    device_of,
    diagnose,
    entry_of,
    is_fixed_by_reset,
    needs_action,
)
from detectors.hardware.xid.memory_failures import MemoryFailures
from detectors.hardware.xid.recovery import allocation_at, has_rebooted, is_readable, repair_of
from detectors.hardware.xid.resets import Resets
from detectors.settings import DetectorSettings, Positive, Profile, Seconds
from schemas.clock import MINUTE_MS, to_datetime, to_ms
from schemas.incidents import GpuRef, Incident, Resolution, Severity, XidTally
from schemas.text import digest, printable

_NVLINK_XIDS = {f"Xid {code}" for code in (74, *range(144, 151))}
# The GPU Operator can take this long to load the driver after a boot.
_DRIVER_UP_MS = 10 * MINUTE_MS


class XidRule(Struct, frozen=True, forbid_unknown_fields=True):
    """A code's severity, once `count` of its lines have come within `within_s`."""

    code: int
    severity: Literal["off", "info", "warning", "critical"]
    count: Positive = 1
    within_s: Seconds = 3600


class XidSettings(DetectorSettings, frozen=True):
    # NVIDIA ends a burst after three minutes of silence on a node.
    burst_s: Seconds = 180
    """Lines on one node this close together are one burst."""
    # Long enough that a job in a crash loop stays one incident.
    quiet_s: Seconds = 1800
    """The silence that ends a burst that needs no repair."""
    # A stuck GPU prints rarely, so within this its next line is still the same fault.
    same_fault_s: Seconds = 3 * 3600
    """A broken GPU's next line within this is the same fault. People are told of a later one."""
    history_s: Seconds = 600
    """Lines from this long before a node's collector first ran don't alert."""
    rules: tuple[XidRule, ...] = ()
    """[Your own severity](tuning.md#xid-severities) for a code."""


def _echoes_a_fatal_xid(pair: Pair) -> bool:
    """When one rank dies, those on other nodes log the errors of losing it."""
    is_echo = pair.symptom.severity is not Severity.CRITICAL or pair.symptom.cause in _NVLINK_XIDS
    return is_echo and pair.fatal() and pair.same_run() and pair.near()


def _echoes_a_failed_peer(pair: Pair) -> bool:
    """When one GPU fails, the others of its node log errors of their links to it, and of their programs."""
    is_echo = pair.symptom.blame == "application" or pair.symptom.cause in _NVLINK_XIDS
    return is_echo and bool(pair.cause.gpus) and near_on_node(pair)


class Xids(Detector):
    """An open incident has all of its lines. Only the count of memory failures outlasts it."""

    kind = "xid"
    settings = XidSettings
    listens_to = (
        XidLogged,
        WindowClosed,
        Rebooted,
        InventoryChanged,
        BacklogArrived,
        NodeRemoved,
        NodeRenamed,
    )
    noun = "Xid errors"
    first_command = "sudo dmesg -T | grep -i xid"
    causes = {
        "gpu_lost": near_on_gpu,
        "logged_fault": lambda pair: is_one_fault(pair) or _echoes_a_failed_peer(pair),
        "memory_errors": near_on_gpu,
        "needs_recovery": near_on_gpu,
        "link_errors": lambda pair: near_on_node(pair) and pair.symptom.cause in _NVLINK_XIDS,
        "fabric_errors": lambda pair: near_on_node(pair) and pair.symptom.cause in _NVLINK_XIDS,
        "xid": _echoes_a_fatal_xid,
        "crash_loop": Pair.same_workload,
    }
    precedence = 20
    finds_hardware_faults = breaks_gpus = is_persistent = True

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._memory_failures = MemoryFailures()
        self._resets = Resets()

    def save(self) -> Section:
        return {**self._memory_failures.save(), **nest("resets", self._resets.save())}

    def restore(self, saved: Section) -> bool:
        self._resets.restore(unnest("resets", saved))
        return self._memory_failures.restore(saved)

    def observe(self, event: Event) -> Sequence[Finding]:
        if isinstance(event, NodeRenamed):
            self._memory_failures.rename(event.old, event.new)
            return ()
        if isinstance(event, NodeRemoved):
            self._memory_failures.forget(event.node.name)
        if isinstance(event, XidLogged):
            return self._take_line(event)
        if isinstance(event, WindowClosed):
            incidents = sorted(self.cluster.incidents(self.kind).items())
            self._resets.keep_only({each.id for _, each in incidents})
            found = (self._watch(each, event) for _, each in incidents if each.severity is Severity.CRITICAL)
        else:
            assert isinstance(event, NodeEvent)
            found = (
                self._review(each, event) for each in self.cluster.incidents_on(self.kind, event.node.name)
            )
        return list(filter(None, found))

    def expires_ms(self, incident: Incident) -> int | None:
        """Silence ends a burst that called for no repair. It says nothing about one that did."""
        return None if incident.severity is Severity.CRITICAL else quiet_at_ms(incident)

    def _take_line(self, event: XidLogged) -> list[Finding]:
        node, logged, time_ms = event.node, event.line, event.logged_ms
        ref = GpuRef(node.name, None, logged.uuid, logged.pci)
        gpu = find_gpu(node, ref) if logged.kind == "xid" else None
        line = XidTally(
            logged.kind,
            logged.code,
            replace(gpu.ref, pci=logged.pci) if gpu else ref,
            printable(logged.text),
            logged.pid,
            logged.process and printable(logged.process),
            logged.count,
            to_datetime(time_ms),
            to_datetime(time_ms + logged.span_ms),
            logged.injected,
        )
        allocation = allocation_at(node, gpu, time_ms) if logged.dated else None
        # Only for its own fault: after any other, the process on the line is just whoever called next.
        if (
            event.culprit
            and not (allocation and allocation.workload)
            and entry_of(line).blame == "application"
        ):
            allocation = event.culprit
        profile = self._profile(node, gpu, allocation)
        settings = profile.of(XidSettings)
        if _is_ignored(logged.code, settings) or _is_ignored(cause_of(line), settings):
            return []
        ended, incident = burst_for(
            self.cluster.incidents_on(self.kind, node.name), node, line, allocation, settings, event.at_ms
        )
        before = present_lines(incident) if incident else ()
        pattern = profile.of(RepeatOffenderSettings)
        standing = () if incident and has_rebooted(incident, node) else before
        failures = self._memory_failures.count(line, standing, node.boot_id, pattern.within_s)
        if failures >= pattern.faults:
            line = replace(line, memory_failures=failures)
        owner = owner_of(allocation)
        keeps_owner = (
            incident
            and incident.run
            and not (allocation and allocation.workload and allocation.qualified == incident.job)
        )
        subject = incident.subject if incident else self._new_subject(node, line, allocation, ended)
        lines = add_line(before, line)
        device = next(
            (device_of(each) for each in lines if each.device.pci == line.device.pci), device_of(line)
        )
        # A line that needs no action changes no fault, and least of all one that is over.
        changed = [device] if needs_action(line) or not (incident and fault_on(incident, device)) else []
        firing = describe(
            subject,
            incident,
            lines,
            None if keeps_owner else owner,
            node,
            profile,
            profile.of(XidSettings),
            changed,
        )
        is_news = not incident or adds_news(line, incident, node, settings)
        faults = [each._replace(owner=owner, is_news=is_news) for each in firing.faults]
        boot_id = node.boot_id if needs_action(line) or not incident else None
        firing = dataclasses.replace(firing, faults=faults, salt=event.seq, boot_id=boot_id)
        if firing.severity is Severity.CRITICAL:
            blocked = self.cluster.run_size(allocation.run) if allocation else 0
            broken = _affected(node, firing.gpus or ())[: len(firing.gpus or ()) or None]
            losing = None if incident and incident.lost_gpu_hours else by_model(gpu.model for gpu in broken)
            firing = dataclasses.replace(firing, blocked_gpus=blocked or None, losing_gpus=losing)
        # Another run's error on a broken GPU is that run's own incident, and the GPU's next victim.
        others = (
            self.cluster.incidents_on(self.kind, node.name) if entry_of(line).blame == "application" else ()
        )
        over = {subject, *(each.subject for each in ended)}
        victims = (
            self._note_victim(each, line.device, allocation) for each in others if each.subject not in over
        )
        return [*ended, firing, *filter(None, victims)]

    def _note_victim(self, incident: Incident, gpu: GpuRef, allocation: Allocation | None) -> Firing | None:
        fault = fault_on(incident, gpu)
        if (
            not (fault and allocation and allocation.workload)
            or fault.resolved_at
            or fault.severity is not Severity.CRITICAL
        ):
            return None
        if allocation.qualified == fault.job:
            return None
        return self._update(incident, [as_found(fault)._replace(owner=owner_of(allocation))])

    def _update(self, incident: Incident, faults: Sequence[GpuFault] = ()) -> Firing:
        """Describes the incident again, with no new line."""
        node = self.cluster.node(incident.nodes[0])
        assert node
        names = (each or "" for each in (incident.run, incident.workload, incident.namespace, incident.team))
        run, workload, namespace, team = names
        profile = self._profile(
            node, None, Allocation(run, workload, namespace, team, "unknown") if run else None
        )
        lines = present_lines(incident)
        changed = list(by_device(lines)) if incident.severity is Severity.INFO else []
        firing = describe(
            incident.subject, incident, lines, None, node, profile, profile.of(XidSettings), changed
        )
        return dataclasses.replace(firing, faults=faults or firing.faults)

    def _profile(self, node: Node, gpu: Gpu | None, allocation: Allocation | None) -> Profile:
        model = gpu.model if gpu else model_on(node)
        return self.cluster.overrides.profile_for(model, (allocation,) if allocation else (), node.name)

    def _new_subject(
        self, node: Node, line: XidTally, allocation: Allocation | None, ended: list[Cleared]
    ) -> str:
        job = allocation and digest(allocation.qualified, None if allocation.workload else allocation.run)
        subject = "/".join(filter(None, (node.name, line.device.pci, job)))
        taken = {each.subject for each in self.cluster.incidents_on(self.kind, node.name)}
        taken -= {each.subject for each in ended}
        while subject in taken:
            subject += f"/{line.code}"
        return subject

    def _review(self, incident: Incident, event: NodeEvent) -> Finding | None:
        node = event.node
        resolution: Resolution | None = None
        match event:
            case BacklogArrived() if incident.severity is Severity.INFO:
                return self._update(incident)
            # After a cold start, a line may come before the node has said which boot it is in.
            case Rebooted() if incident.boot_id is None and not node.has_only_a_log:
                return dataclasses.replace(self._update(incident), boot_id=node.boot_id, is_present=False)
            # A saved log has no samples, so a boot is all the evidence that there will ever be.
            case Rebooted() if (
                node.has_only_a_log
                and has_rebooted(incident, node)
                and is_fixed_by_reset(present_lines(incident))
            ):
                resolution = "rebooted"
            case InventoryChanged() if incident.gpus and all(is_replaced(node, gpu) for gpu in incident.gpus):
                resolution = "replaced"
            # A node that only ever sent Xids is silent when all is well.
            case NodeRemoved() if node.gpus:
                resolution = "node_removed"
        return Cleared(subject=incident.subject, resolution=resolution) if resolution else None

    def _watch(self, incident: Incident, event: WindowClosed) -> Finding | None:
        """Counts what broken GPUs cost, and notices when each is healthy again."""
        now, node = event.window.readings, self.cluster.node(incident.nodes[0])
        if not node or event.at_ms <= to_ms(incident.opened_at):
            return None
        if not (covered_s := max((now.covered_s[gpu.slot] for gpu in node.gpus.values()), default=0)):
            return None
        repaired = repaired_devices(incident)
        repairs = {
            device: repair_of(device, lines, incident, node, event, self._resets)
            for device, lines in by_device(present_lines(incident)).items()
            if device not in repaired
            and (device in incident.gpus or diagnose(lines, None).severity is Severity.CRITICAL)
        }
        if all(repairs.values()):
            resolution = "replaced" if "replaced" in repairs.values() else next(iter(repairs.values()), None)
            return Cleared(subject=incident.subject, resolution=resolution or "recovered")
        faulty = [gpu for gpu in incident.faulty_gpus if not repairs.get(gpu)]
        down = [gpu for gpu in _affected(node, faulty) if not now.working[gpu.slot]]
        models = [gpu.model for gpu in down[: len(faulty) if incident.gpus else None]]
        figures = Finding(
            subject=incident.subject,
            lost_gpu_hours=by_model(models, float(covered_s) / 3600),
            losing_gpus=by_model(models),
            recovered=[device for device, repair in repairs.items() if repair],
        )
        news = self._note_missing(incident, faulty, node, event) or self._note_new_work(incident, node, event)
        return dataclasses.replace(news, **vars(figures)) if news else figures

    def _note_missing(
        self, incident: Incident, faulty: list[GpuRef], node: Node, event: WindowClosed
    ) -> Firing | None:
        """Notifies whoever rebooted the node that the GPU is still missing."""
        if (
            not has_rebooted(incident, node)
            or event.at_ms - (node.booted_ms or node.first_seen_ms) < _DRIVER_UP_MS
        ):
            return None
        missing = [gpu for gpu in faulty if not is_readable(gpu, node, event.window)]
        faults = [
            fault for gpu in missing if (fault := fault_on(incident, gpu)) and fault.action != STILL_MISSING
        ]
        if not faults:
            return None
        firing = self._update(incident)
        found = [
            each._replace(explanation=after_reboot(each.explanation, fault.gpus), is_news=True)
            for fault in faults
            for each in [as_found(fault)]
        ]
        whole = explain(diagnose(faulty_lines(incident, present_lines(incident), ()), incident.job))
        return dataclasses.replace(firing, explanation=after_reboot(whole, missing), faults=found)

    def _note_new_work(self, incident: Incident, node: Node, event: WindowClosed) -> Firing | None:
        """New work on a GPU that only the vendor can repair. Any other GPU may have been reset meanwhile."""
        for device, lines in by_device(present_lines(incident)).items():
            gpu = find_gpu(node, device) if device else None
            # What runs on a cordoned node is most likely a diagnosis.
            is_open = gpu and not event.window.node_status.closed[gpu.slot]
            if (
                gpu
                and is_open
                and not is_fixed_by_reset(lines)
                and (firing := self._note_victim(incident, gpu.ref, gpu.allocation))
            ):
                return firing
        return None


def _affected(node: Node, refs: Sequence[GpuRef]) -> list[Gpu]:
    """Those GPUs; the whole node for a switch, or where addresses can't be matched to samples."""
    return [gpu for ref in refs if (gpu := find_gpu(node, ref))] or list(node.gpus.values())


def _is_ignored(code: int, settings: XidSettings) -> bool:
    severities = {rule.severity for rule in settings.rules if rule.code == code}
    return severities == {"off"} if severities else settings.severity == "off"
