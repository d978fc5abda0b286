"""Gathers Xid lines into incidents, and ends those on evidence. All its state is in the incidents."""

from msgspec.structs import replace

from detectors.hardware import xid
from detectors.hardware.gpu_lost import GpuLost
from detectors.hardware.xid_catalog import Entry, Remedy
from detectors.settings import XidSettings
from detectors.window import Window
from schemas.clock import to_datetime, to_ms
from schemas.events import Xid
from schemas.incidents import SEVERITIES, GpuRef, Incident, Resolution, Severity, XidTally
from schemas.text import digest, printable
from stream_jobs.pipeline.drafts import held_by, new_incident, with_loss
from stream_jobs.pipeline.fleet import Fleet, Gpu, Node
from stream_jobs.pipeline.holders import Holder
from stream_jobs.pipeline.incidents.tracker import IncidentBook
from stream_jobs.pipeline.overrides import Tuning

# Past this many different lines, an incident takes only those that call for a stronger remedy.
_MAX_TALLIES = 128


class XidBursts:
    def __init__(self, fleet: Fleet, tuning: Tuning, book: IncidentBook) -> None:
        self._tuning = tuning
        self._fleet = fleet
        self._book = book

    def _open(self, node: Node | None = None) -> list[Incident]:
        wanted = self._book.on_node(xid.KIND, node.name) if node else self._book.of_kind(xid.KIND).values()
        return sorted(wanted, key=lambda incident: (incident.opened_at, incident.subject))

    def observe(
        self, node: Node, event: Xid, time_ms: int, clock_ms: int, seq: int, culprit: Holder | None
    ) -> None:
        """`culprit` is whom the line's process belonged to, where the collector knew."""
        gpu = _find(node, GpuRef(node.name, None, event.uuid, event.pci)) if event.kind == "xid" else None
        holder = _holder(node, gpu, time_ms) if event.dated else None
        # Only for its own fault: after any other, the process on the line is just whoever called next.
        if (
            culprit
            and (holder is None or not holder.workload)
            and xid.read_line(event.kind, event.code, event.text).blame == "application"
        ):
            holder = culprit
        model = gpu.model if gpu else next((each.model for each in node.gpus.values()), "")
        profile = self._tuning.profile_for(model, (holder,) if holder else ())
        settings = profile.settings.xid
        if xid.is_ignored(event.code, settings):
            return
        line = XidTally(
            event.kind,
            event.code,
            replace(gpu.ref, pci=event.pci) if gpu else GpuRef(node.name, None, event.uuid, event.pci),
            printable(event.text),
            event.pid,
            event.process and printable(event.process),
            event.count,
            to_datetime(time_ms),
            to_datetime(time_ms + event.span_ms),
            event.injected,
        )
        incident = self._burst_for(node, line, holder, settings, clock_ms)
        if incident is None:
            job = holder and digest(holder.qualified, None if holder.workload else holder.run)
            subject = "/".join(filter(None, (node.name, event.pci, job)))
            incident = new_incident(self._book.cluster, xid.KIND, subject, time_ms, clock_ms, seq)
        if holder and (incident.run is None or (holder.workload and holder.qualified == incident.job)):
            incident = held_by(incident, holder)
        lines = _tally(incident.xids, line)
        verdict = xid.judge(lines, incident.job)
        severity = SEVERITIES[max(incident.severity.rank, verdict.severity.rank) - 1]
        history = time_ms < node.first_seen_ms - settings.history_s * 1000 and incident.alerted_at is None
        if history:
            # It was in the log before we came: worth showing, but long since dealt with or lived with.
            severity = Severity.INFO
        incident = replace(
            incident,
            severity=severity,
            nodes=(node.name,),
            gpus=verdict.gpus,
            xids=lines,
            boot_id=node.boot_id,
            summary=verdict.summary,
            action=verdict.action,
            blame=verdict.blame,
            cause=verdict.cause,
            reference="NVIDIA's Xid catalog",
        )
        incident = profile.stamp(incident, xid.KIND, clock_ms)
        if not history and (ruled := xid.ruled_severity(lines, settings)):
            incident = replace(incident, set_severity=ruled)
        if holder and severity is Severity.CRITICAL:
            incident = replace(
                incident, blocked_gpus=self._fleet.run_size(holder.run) or incident.blocked_gpus
            )
        if severity is Severity.CRITICAL and not incident.lost_gpu_hours:
            incident = replace(
                incident, losing_gpus=_as_loss(self._affected(incident)[: len(incident.gpus) or None])
            )
        self._book.put(incident, clock_ms, affirmed=True)

    def would_be_news(self, node: Node, event: Xid) -> bool:
        """Whether it calls for more than any of the node's open incidents does. No flood may hide that."""
        lines = (line for each in self._book.on_node(xid.KIND, node.name) for line in each.xids)
        remedy = xid.read_line(event.kind, event.code, event.text).remedy
        return remedy > Remedy.INVESTIGATE and all(
            remedy > xid.read_line(line.kind, line.code, line.text).remedy for line in lines
        )

    def _burst_for(
        self, node: Node, line: XidTally, holder: Holder | None, settings: XidSettings, clock_ms: int
    ) -> Incident | None:
        entry = xid.read_line(line.kind, line.code, line.text)
        nearby = None
        for incident in self._open(node):
            silent_s = (to_ms(line.first_at) - _last_ms(incident)) / 1000
            critical = incident.severity is Severity.CRITICAL
            own = line.device.pci in {incident.xids[0].device.pci, *(gpu.pci for gpu in incident.gpus)}
            # A restarted job is the same job. Unnamed ones can be told apart only by their GPUs.
            other_job = (
                holder
                and incident.run not in (None, holder.run)
                and (holder.qualified != incident.job or not (holder.workload or own))
            )
            if not critical and silent_s > settings.quiet_s:
                self._book.resolve(incident, _last_ms(incident) + settings.quiet_s * 1000, "recovered")
            elif other_job and not critical and "application" in (entry.blame, incident.blame):
                continue
            elif not own:
                nearby = incident if silent_s <= settings.burst_s else nearby
            elif silent_s > settings.same_fault_s and _supersedes(entry, incident):
                self._book.resolve(incident, clock_ms, "superseded")
            else:
                return incident
        return nearby

    def expire(self, now_ms: int) -> None:
        """Silence ends a burst that called for no repair. It says nothing about one that did."""
        for incident in self._open():
            quiet_at_ms = _quiet_at_ms(incident)
            if incident.severity is not Severity.CRITICAL and quiet_at_ms < now_ms:
                self._book.resolve(incident, quiet_at_ms, "recovered")

    def step(self, window: Window, at_ms: int) -> None:
        """Count what broken GPUs cost, and notice when they work again."""
        for incident in self._open():
            if incident.severity is not Severity.CRITICAL or at_ms <= to_ms(incident.opened_at):
                continue
            node = self._fleet.nodes.get(incident.nodes[0])
            covered_s = (
                max((window.readings.covered_s[gpu.slot] for gpu in node.gpus.values()), default=0)
                if node
                else 0
            )
            if not node or not covered_s:
                continue
            working, gpus = window.readings.working, self._affected(incident)
            down = [gpu for gpu in gpus if not working[gpu.slot]][: len(incident.gpus) or None]
            # The job that hit the fault can spin at 100% on a dead GPU, so only a later one is proof.
            restarted = all(_taken_since(incident, gpu, node) for gpu in gpus)
            quiet = at_ms >= _quiet_at_ms(incident)
            if not down and restarted and quiet and _mends(incident):
                self._book.resolve(incident, at_ms, "recovered")
                continue
            # No reset can have mended it, so it must be told once whatever kept it quiet is over.
            unheard = incident.alerted_at is None and not _mends(incident)
            losing = _as_loss(down)
            hours = {model: gpus * float(covered_s) / 3600 for model, gpus in losing.items()}
            self._book.put(replace(with_loss(incident, hours), losing_gpus=losing), at_ms, affirmed=unheard)

    def rebooted(self, node: Node, time_ms: int) -> None:
        for incident in self._open(node):
            if incident.boot_id not in (None, node.boot_id) and _mends(incident):
                self._book.resolve(incident, time_ms, "rebooted")

    def inventory_changed(self, node: Node, at_ms: int) -> None:
        """A GPU that is merely missing is still broken. Another one at its address is a repair."""
        uuids = {gpu.info.pci: gpu.info.uuid for gpu in node.gpus.values() if gpu.info.uuid}
        for incident in self._open(node):
            if incident.gpus and all(
                gpu.uuid and uuids.get(gpu.pci, gpu.uuid) != gpu.uuid for gpu in incident.gpus
            ):
                self._book.resolve(incident, at_ms, "replaced")

    def end_all(self, node: Node, at_ms: int, reason: Resolution) -> None:
        for incident in self._open(node):
            self._book.resolve(incident, at_ms, reason)

    def broken_slots(self, node: Node) -> set[int]:
        return {
            gpu.slot
            for kind in (xid.KIND, GpuLost.kind)
            for incident in self._book.on_node(kind, node.name)
            if incident.severity is Severity.CRITICAL and incident.nodes[0] == node.name
            for gpu in self._blamed(incident)
        }

    def _blamed(self, incident: Incident) -> list[Gpu]:
        node = self._fleet.nodes.get(incident.nodes[0])
        return [gpu for ref in incident.gpus if node and (gpu := _find(node, ref))]

    def _affected(self, incident: Incident) -> list[Gpu]:
        """The blamed GPUs; the whole node for a switch, or where addresses can't be matched to samples."""
        node = self._fleet.nodes.get(incident.nodes[0])
        return self._blamed(incident) or (list(node.gpus.values()) if node else [])


def _find(node: Node, ref: GpuRef) -> Gpu | None:
    return next((gpu for gpu in node.gpus.values() if gpu.ref.is_same(ref)), None)


def _holder(node: Node, gpu: Gpu | None, time_ms: int) -> Holder | None:
    """Who held the device then. An unmatched device has a holder only if one run had the whole node."""
    holders = {
        each.holder if each.since_ms <= time_ms else None for each in ([gpu] if gpu else node.gpus.values())
    }
    return holders.pop() if len(holders) == 1 else None


def _tally(lines: tuple[XidTally, ...], line: XidTally) -> tuple[XidTally, ...]:
    remedy = xid.read_line(line.kind, line.code, line.text).remedy
    for position, old in enumerate(lines):
        if old.device.pci != line.device.pci:
            continue
        # One device keeps one name through a burst, even if the inventory arrives in the middle of it.
        line = replace(line, device=old.device)
        if (old.kind, old.code) == (line.kind, line.code) and xid.read_line(
            old.kind, old.code, old.text
        ).remedy == remedy:
            named = old if old.process or not line.process else line
            merged = replace(
                old,
                count=old.count + line.count,
                last_at=max(old.last_at, line.last_at),
                injected=old.injected and line.injected,
                pid=named.pid,
                process=named.process,
            )
            return (*lines[:position], merged, *lines[position + 1 :])
    if len(lines) >= _MAX_TALLIES and remedy <= xid.judge(lines, None).remedy:
        return lines
    return (*lines, line)


def _last_ms(incident: Incident) -> int:
    return to_ms(max(line.last_at for line in incident.xids))


def _quiet_at_ms(incident: Incident) -> int:
    return _last_ms(incident) + 1000 * int(incident.settings["quiet_s"])


def _mends(incident: Incident) -> bool:
    """Whether a reset or a reboot is a repair for it."""
    return xid.judge(incident.xids, None).remedy is not Remedy.CONTACT_VENDOR


def _supersedes(new: Entry, incident: Incident) -> bool:
    """Whether a line that comes hours later shows that the old fault was dealt with, or makes it moot."""
    old = xid.judge(incident.xids, None).remedy
    if old is Remedy.CONTACT_VENDOR:
        return new.remedy is old
    # A GPU that needed a reboot can't run an application, let alone fault in one.
    ran_again = old is Remedy.REBOOT_NODE and new.blame == "application" and bool(incident.gpus)
    return ran_again or xid.severity_of(new.remedy) is Severity.CRITICAL


def _taken_since(incident: Incident, gpu: Gpu, node: Node) -> bool:
    """After a cold start every run looks new, so then only its name can tell."""
    watched = node.first_seen_ms <= to_ms(incident.opened_at)
    another = incident.run is not None and gpu.holder is not None and gpu.holder.run != incident.run
    return gpu.since_ms > _last_ms(incident) and (watched or another)


def _as_loss(gpus: list[Gpu]) -> dict[str, float]:
    models = [gpu.model for gpu in gpus]
    return {model: float(models.count(model)) for model in models}
