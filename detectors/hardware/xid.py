"""Gathers the driver's Xid lines into bursts, and ends a critical one only when its GPUs are seen healthy."""

import dataclasses
from collections.abc import Sequence
from itertools import takewhile
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from detectors.base import Detector
from detectors.causes import Pair, near_on_gpu, near_on_node
from detectors.cluster import Gpu, Holder, Node, find_gpu, is_replaced
from detectors.events import (
    BacklogArrived,
    Event,
    InventoryChanged,
    NodeEvent,
    NodeRemoved,
    Rebooted,
    WindowClosed,
    XidLogged,
)
from detectors.findings import Cleared, Explanation, Finding, Firing, GpuFault, Owner, by_model, owner_of
from detectors.hardware.xid_catalog import Entry, Remedy
from detectors.hardware.xid_lines import (
    MAX_TALLIES,
    Judgement,
    add_line,
    by_device,
    device_of,
    entry_of,
    judge,
    mends,
    needs_action,
    read_line,
    severity_of,
)
from detectors.hardware.xid_repair import has_rebooted, is_readable, repair_of
from detectors.settings import DetectorSettings, Positive, Profile, Seconds
from schemas.clock import MINUTE_MS, to_datetime, to_ms
from schemas.events import Xid
from schemas.incidents import Fault, GpuRef, Incident, Resolution, Severity, XidTally, name_gpus
from schemas.text import digest, printable, qualified

_NVLINK_XIDS = {f"Xid {code}" for code in (74, *range(144, 151))}
# The GPU Operator can take this long to load the driver after a boot.
_DRIVER_UP_MS = 10 * MINUTE_MS
_STILL_MISSING = (
    "The reboot didn't bring it back. Keep the node drained, power-cycle it, and contact the vendor."
)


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


class Xids(Detector):
    """It keeps no state: an open incident has all of its lines."""

    kind = "xid"
    settings = XidSettings
    listens_to = (XidLogged, WindowClosed, Rebooted, InventoryChanged, BacklogArrived, NodeRemoved)
    noun = "Xid errors"
    first_command = "sudo dmesg -T | grep -i xid"
    causes = {
        "gpu_lost": near_on_gpu,
        "memory_errors": near_on_gpu,
        "link_errors": lambda pair: near_on_node(pair) and pair.symptom.cause in _NVLINK_XIDS,
        "xid": _echoes_a_fatal_xid,
        "crash_loop": Pair.same_workload,
    }
    precedence = 20
    finds_hardware_faults = breaks_gpus = is_persistent = True

    def observe(self, event: Event) -> Sequence[Finding]:
        if isinstance(event, XidLogged):
            return self._take_line(event)
        if isinstance(event, WindowClosed):
            incidents = sorted(self.cluster.incidents(self.kind).items())
            found = (self._watch(each, event) for _, each in incidents if each.severity is Severity.CRITICAL)
        else:
            assert isinstance(event, NodeEvent)
            found = (
                self._review(each, event) for each in self.cluster.incidents_on(self.kind, event.node.name)
            )
        return list(filter(None, found))

    def expires_ms(self, incident: Incident) -> int | None:
        """Silence ends a burst that called for no repair. It says nothing about one that did."""
        return None if incident.severity is Severity.CRITICAL else _quiet_at_ms(incident)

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
        holder = _holder(node, gpu, time_ms) if logged.dated else None
        # Only for its own fault: after any other, the process on the line is just whoever called next.
        if event.culprit and not (holder and holder.workload) and entry_of(line).blame == "application":
            holder = event.culprit
        profile = self._profile(node, gpu, holder)
        settings = profile.of(XidSettings)
        if _is_ignored(logged.code, settings):
            return []
        ended, incident = self._burst_for(node, line, holder, settings, event.at_ms)
        before = _lines(incident) if incident else ()
        owner = owner_of(holder)
        keeps_owner = (
            incident
            and incident.run
            and not (holder and holder.workload and holder.qualified == incident.job)
        )
        subject = incident.subject if incident else self._new_subject(node, line, holder, ended)
        lines = add_line(before, line)
        device = next(
            (device_of(each) for each in lines if each.device.pci == line.device.pci), device_of(line)
        )
        # A line that needs no action changes no fault, and least of all one that is over.
        changed = [device] if needs_action(line) or not (incident and _fault_on(incident, device)) else []
        firing = _describe(subject, incident, lines, None if keeps_owner else owner, node, profile, changed)
        is_news = not incident or _is_news(line, incident, node, settings)
        faults = [each._replace(owner=owner, is_news=is_news) for each in firing.faults]
        boot_id = node.boot_id if needs_action(line) or not incident else None
        firing = dataclasses.replace(firing, faults=faults, salt=event.seq, boot_id=boot_id)
        if firing.severity is Severity.CRITICAL:
            blocked = self.cluster.run_size(holder.run) if holder else 0
            broken = _affected(node, firing.gpus or ())[: len(firing.gpus or ()) or None]
            losing = None if incident and incident.lost_gpu_hours else by_model(gpu.model for gpu in broken)
            firing = dataclasses.replace(firing, blocked_gpus=blocked or None, losing_gpus=losing)
        # Another run's error on a broken GPU is that run's own incident, and the GPU's next victim.
        others = (
            self.cluster.incidents_on(self.kind, node.name) if entry_of(line).blame == "application" else ()
        )
        over = {subject, *(each.subject for each in ended)}
        victims = (
            self._note_victim(each, line.device, holder) for each in others if each.subject not in over
        )
        return [*ended, firing, *filter(None, victims)]

    def _note_victim(self, incident: Incident, gpu: GpuRef, holder: Holder | None) -> Firing | None:
        fault = _fault_on(incident, gpu)
        if (
            not (fault and holder and holder.workload)
            or fault.resolved_at
            or fault.severity is not Severity.CRITICAL
        ):
            return None
        if holder.qualified == fault.job:
            return None
        return self._restate(incident, [_as_found(fault)._replace(owner=owner_of(holder))])

    def _restate(self, incident: Incident, faults: Sequence[GpuFault] = ()) -> Firing:
        """With no new line."""
        node = self.cluster.node(incident.nodes[0])
        assert node
        names = (each or "" for each in (incident.run, incident.workload, incident.namespace, incident.team))
        run, workload, namespace, team = names
        profile = self._profile(
            node, None, Holder(run, workload, namespace, team, "unknown") if run else None
        )
        lines = _lines(incident)
        changed = list(by_device(lines)) if incident.severity is Severity.INFO else []
        firing = _describe(incident.subject, incident, lines, None, node, profile, changed)
        return dataclasses.replace(firing, faults=faults or firing.faults)

    def _profile(self, node: Node, gpu: Gpu | None, holder: Holder | None) -> Profile:
        model = gpu.model if gpu else next((each.model for each in node.gpus.values()), "")
        return self.cluster.overrides.profile_for(model, (holder,) if holder else ())

    def _new_subject(self, node: Node, line: XidTally, holder: Holder | None, ended: list[Cleared]) -> str:
        job = holder and digest(holder.qualified, None if holder.workload else holder.run)
        subject = "/".join(filter(None, (node.name, line.device.pci, job)))
        taken = {each.subject for each in self.cluster.incidents_on(self.kind, node.name)}
        taken -= {each.subject for each in ended}
        while subject in taken:
            subject += f"/{line.code}"
        return subject

    def _burst_for(
        self, node: Node, line: XidTally, holder: Holder | None, settings: XidSettings, now_ms: int
    ) -> tuple[list[Cleared], Incident | None]:
        """The incidents that the line shows to be over, and the one that it joins."""
        entry, ended = entry_of(line), []
        joined = nearby = None
        for incident in self.cluster.incidents_on(self.kind, node.name):
            lines, critical = _lines(incident), incident.severity is Severity.CRITICAL
            silent_s = (to_ms(line.first_at) - _last_ms(incident)) / 1000
            own = [each for each in lines if each.device.pci == line.device.pci]
            is_repeat = any(each.code == line.code for each in own)
            is_later = silent_s > settings.same_fault_s or has_rebooted(incident, node)
            if not critical and silent_s > settings.quiet_s:
                ended.append(
                    Cleared(subject=incident.subject, resolution="recovered", at_ms=_quiet_at_ms(incident))
                )
            elif own and is_later and node.has_only_a_log and _shows_repair(entry, incident):
                ended.append(Cleared(subject=incident.subject, resolution="superseded", at_ms=now_ms))
            elif not _may_join(line, holder, incident, bool(own), silent_s <= settings.burst_s):
                continue
            elif is_repeat and not (is_later and entry.blame == "application"):
                return ended, incident
            elif own and (not is_later or entry.remedy is Remedy.NONE):
                joined = incident
            elif silent_s <= settings.burst_s and not is_later:
                nearby = incident
        return ended, joined or nearby

    def _review(self, incident: Incident, event: NodeEvent) -> Finding | None:
        node = event.node
        resolution: Resolution | None = None
        match event:
            case BacklogArrived() if incident.severity is Severity.INFO:
                return self._restate(incident)
            # After a cold start, a line may come before the node has said which boot it is in.
            case Rebooted() if incident.boot_id is None and not node.has_only_a_log:
                return dataclasses.replace(self._restate(incident), boot_id=node.boot_id, is_present=False)
            # A saved log has no samples, so a boot is all the evidence that there will ever be.
            case Rebooted() if (
                node.has_only_a_log and has_rebooted(incident, node) and mends(_lines(incident))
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
        mended = _mended(incident)
        repairs = {
            device: repair_of(device, lines, incident, node, event)
            for device, lines in by_device(_lines(incident)).items()
            if device not in mended
            and (device in incident.gpus or judge(lines, None).severity is Severity.CRITICAL)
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
        news = self._note_missing(incident, faulty, node, event) or self._note_landing(incident, node, event)
        return dataclasses.replace(news, **vars(figures)) if news else figures

    def _note_missing(
        self, incident: Incident, faulty: list[GpuRef], node: Node, event: WindowClosed
    ) -> Firing | None:
        """Whoever rebooted the node must hear that it didn't help."""
        if (
            not has_rebooted(incident, node)
            or event.at_ms - (node.booted_ms or node.first_seen_ms) < _DRIVER_UP_MS
        ):
            return None
        missing = [gpu for gpu in faulty if not is_readable(gpu, node, event.window)]
        faults = [
            fault for gpu in missing if (fault := _fault_on(incident, gpu)) and fault.action != _STILL_MISSING
        ]
        if not faults:
            return None
        firing = self._restate(incident)
        found = [
            each._replace(explanation=_after_reboot(each.explanation, fault.gpus), is_news=True)
            for fault in faults
            for each in [_as_found(fault)]
        ]
        whole = _explain(judge(_faulty_lines(incident, _lines(incident), ()), incident.job))
        return dataclasses.replace(firing, explanation=_after_reboot(whole, missing), faults=found)

    def _note_landing(self, incident: Incident, node: Node, event: WindowClosed) -> Firing | None:
        """New work on a GPU that only the vendor can mend. Any other may have been reset meanwhile."""
        for device, lines in by_device(_lines(incident)).items():
            gpu = find_gpu(node, device) if device else None
            # What runs on a cordoned node is most likely a diagnosis.
            is_open = gpu and not event.window.site.closed[gpu.slot]
            if (
                gpu
                and is_open
                and not mends(lines)
                and (firing := self._note_victim(incident, gpu.ref, gpu.holder))
            ):
                return firing
        return None


def _after_reboot(explanation: Explanation, gpus: Sequence[GpuRef]) -> Explanation:
    summary = f"{explanation.summary} The node has rebooted, with no readings since from {name_gpus(gpus)}."
    return dataclasses.replace(explanation, summary=summary, action=_STILL_MISSING)


def _fault_on(incident: Incident, device: GpuRef | None) -> Fault | None:
    return next((each for each in incident.faults if each.is_on(incident.nodes[0], device)), None)


def _as_found(fault: Fault) -> GpuFault:
    explanation = Explanation(fault.summary, fault.action, fault.blame, "", fault.cause)
    return GpuFault(
        fault.node or "", next(iter(fault.gpus), None), fault.severity, explanation, to_ms(fault.started_at)
    )


def _mended(incident: Incident) -> set[GpuRef | None]:
    return {gpu for each in incident.faults if each.resolved_at for gpu in each.gpus or [None]}


def _faulty_lines(
    incident: Incident | None, lines: Sequence[XidTally], changed: Sequence[GpuRef | None]
) -> Sequence[XidTally]:
    mended = _mended(incident).difference(changed) if incident else set()
    return [line for line in lines if device_of(line) not in mended] or lines


def _describe(
    subject: str,
    incident: Incident | None,
    lines: tuple[XidTally, ...],
    owner: Owner | None,
    node: Node,
    profile: Profile,
    changed: Sequence[GpuRef | None],
) -> Firing:
    """Its faults are those of the `changed` devices. The others stay as the incident has them."""
    settings = profile.of(XidSettings)
    job = qualified(owner.namespace, owner.workload) if owner else incident.job if incident else None
    verdict, last_ms = (
        judge(_faulty_lines(incident, lines, changed), job),
        to_ms(max(line.last_at for line in lines)),
    )
    explanation = _explain(verdict)
    still_missing = (each for each in (incident.faults if incident else ()) if each.action == _STILL_MISSING)
    if missing := [
        gpu for each in still_missing if not each.resolved_at for gpu in each.gpus if gpu not in changed
    ]:
        explanation = _after_reboot(explanation, missing)
    # It was in the log before the collector came: worth showing, but long since dealt with or lived with.
    is_history = last_ms < node.watched_since_ms - 1000 * settings.history_s
    is_history &= not (incident and incident.severity is not Severity.INFO)
    faults = []
    for device, own in by_device(lines).items():
        if device not in changed:
            continue
        alone = judge(own, None)
        if alone.blame != "application" and alone.remedy is not Remedy.NONE:
            severity = Severity.INFO if is_history else alone.severity
            faults.append(GpuFault(node.name, device, severity, _explain(alone), to_ms(own[0].first_at)))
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
        xids=(*(_earlier_lines(incident)[-MAX_TALLIES:] if incident else ()), *lines),
        set_severity=None if is_history else _ruled_severity(lines, settings),
    )


def _explain(verdict: Judgement) -> Explanation:
    return Explanation(verdict.summary, verdict.action, verdict.blame, "NVIDIA's Xid catalog", verdict.cause)


def _lines(incident: Incident) -> tuple[XidTally, ...]:
    """Those since it last came back."""
    return incident.xids[len(_earlier_lines(incident)) :]


def _earlier_lines(incident: Incident) -> tuple[XidTally, ...]:
    returned_at = incident.returned_at
    return tuple(takewhile(lambda line: line.last_at < returned_at, incident.xids)) if returned_at else ()


def _may_join(
    line: XidTally, holder: Holder | None, incident: Incident, on_its_gpu: bool, in_burst: bool
) -> bool:
    entry = entry_of(line)
    if line.injected != incident.xids[-1].injected:
        # Whatever people did about a drill must not cover a real fault.
        return False
    if incident.severity is Severity.CRITICAL:
        is_next_run = holder and incident.run != holder.run and not in_burst
        return not (is_next_run and entry.blame == "application" and needs_action(line))
    if incident.blame == "application" != entry.blame and entry.remedy > Remedy.NONE and not in_burst:
        return False
    # A restarted job is the same job. Unnamed ones can be told apart only by their GPUs.
    other_job = (
        holder
        and incident.run not in (None, holder.run)
        and (holder.qualified != incident.job or not (holder.workload or on_its_gpu))
    )
    return not (other_job and "application" in (entry.blame, incident.blame))


def _is_news(line: XidTally, incident: Incident, node: Node, settings: XidSettings) -> bool:
    """Whether the line says more of its GPU than that the same fault goes on."""
    entry = entry_of(line)
    if entry.remedy < Remedy.INVESTIGATE or entry.blame == "application":
        return False
    own = [each for each in _lines(incident) if each.device.pci == line.device.pci]
    like = [each for each in own if each.code == line.code and entry_of(each).remedy >= entry.remedy]
    if not like or has_rebooted(incident, node):
        return True
    return (line.first_at - max(each.last_at for each in like)).total_seconds() > settings.same_fault_s


def calls_for_more(logged: Xid, incidents: Sequence[Incident]) -> bool:
    """Whether it calls for more than these incidents do for its device. No flood may hide that."""
    remedy = read_line(logged.kind, logged.code, logged.text).remedy
    lines = [line for each in incidents for line in each.xids]
    if severity_of(remedy) is Severity.CRITICAL and len(lines) < MAX_TALLIES:
        lines = [line for line in lines if line.device.pci == logged.pci]
    return remedy > Remedy.INVESTIGATE and all(remedy > entry_of(line).remedy for line in lines)


def _holder(node: Node, gpu: Gpu | None, time_ms: int) -> Holder | None:
    """Who held the device then. An unmatched device has a holder only if one run had the whole node."""
    holders = {
        each.holder if each.since_ms <= time_ms else None for each in ([gpu] if gpu else node.gpus.values())
    }
    return holders.pop() if len(holders) == 1 else None


def _last_ms(incident: Incident) -> int:
    return to_ms(max(line.last_at for line in incident.xids))


def _quiet_at_ms(incident: Incident) -> int:
    return _last_ms(incident) + 1000 * int(incident.settings["quiet_s"])


def _shows_repair(new: Entry, incident: Incident) -> bool:
    """Whether a line that comes hours later in a log shows that the old fault was dealt with."""
    old = judge(_lines(incident), None).remedy
    if old is Remedy.CONTACT_VENDOR:
        return new.remedy is old
    # A GPU that needed a reboot can't run an application, let alone fault in one.
    ran_again = old is Remedy.REBOOT_NODE and new.blame == "application" and bool(incident.gpus)
    return ran_again or severity_of(new.remedy) is Severity.CRITICAL


def _affected(node: Node, refs: Sequence[GpuRef]) -> list[Gpu]:
    """Those GPUs; the whole node for a switch, or where addresses can't be matched to samples."""
    return [gpu for ref in refs if (gpu := find_gpu(node, ref))] or list(node.gpus.values())


def _is_ignored(code: int, settings: XidSettings) -> bool:
    severities = {rule.severity for rule in settings.rules if rule.code == code}
    return severities == {"off"} if severities else settings.severity == "off"


def _ruled_severity(lines: Sequence[XidTally], settings: XidSettings) -> Severity | None:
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
        [*ruled.values(), *([judge(others, None).severity] if others else [])], key=lambda each: each.rank
    )


def _meets(lines: Sequence[XidTally], rule: XidRule) -> bool:
    """Only the first and last times are kept, so it goes by the lines' mean rate."""
    count = sum(line.count for line in lines)
    if count < rule.count:
        return False
    span_s = (max(line.last_at for line in lines) - min(line.first_at for line in lines)).total_seconds()
    return span_s * (rule.count - 1) <= rule.within_s * (count - 1)
