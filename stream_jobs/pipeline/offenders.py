"""Remembers each node's hardware faults, and opens an incident when they make a pattern."""

from collections import Counter

from msgspec.structs import replace

from detectors.hardware import repeat_offender
from detectors.hardware.repeat_offender import Ending, Fault, Offence
from detectors.workload.crash_loop import pod_failure
from schemas.clock import DAY_MS, MINUTE_MS, to_datetime, to_ms
from schemas.cluster import Pod
from schemas.incidents import Incident, Resolution, Series, Severity
from schemas.text import qualified
from stream_jobs.pipeline.drafts import new_incident, with_finding
from stream_jobs.pipeline.fleet import Fleet, Node
from stream_jobs.pipeline.incidents.tracker import IncidentBook
from stream_jobs.pipeline.overrides import Profile, Tuning

# One fault shows as several incidents, which open within minutes of each other.
_ONE_FAULT_MS = 15 * MINUTE_MS
_MAX_FAULTS, _MAX_ENDINGS = 32, 16


class Offenders:
    def __init__(self, fleet: Fleet, tuning: Tuning, book: IncidentBook) -> None:
        self._fleet = fleet
        self._tuning = tuning
        self._book = book

    def note(self, incident: Incident, at_ms: int) -> None:
        if not repeat_offender.is_fault(incident) or incident.caused_by or len(incident.nodes) != 1:
            return
        node = self._fleet.nodes.get(incident.nodes[0])
        if node is None or any(each.incident_id == incident.id for each in node.faults):
            return
        fault = repeat_offender.as_fault(incident, node.name, to_ms(incident.opened_at))
        if any(_is_echo(fault, each) for each in node.faults):
            return
        profile = self._profile(node)
        settings = profile.settings.repeat_offender
        recent = [each for each in node.faults if at_ms - each.at_ms <= 1000 * settings.within_s]
        node.faults = [*recent, fault][-_MAX_FAULTS:]
        self._open(node, repeat_offender.offence_in(node.faults, settings), profile, at_ms)

    def pardon(self, incident: Incident) -> None:
        """A fault on many nodes at once is no mark against any one of them."""
        for node in filter(None, map(self._fleet.nodes.get, incident.nodes)):
            node.faults = [each for each in node.faults if each.incident_id != incident.id]

    def pod_changed(self, before: Pod, after: Pod, at_ms: int) -> None:
        node, failed = self._fleet.nodes.get(after.node), pod_failure(before, after) is not None
        if not (node and after.state == "finished" != before.state and (failed or after.exit_code == 0)):
            return
        profile, ending = (
            self._profile(node),
            Ending(at_ms, qualified(after.namespace, after.workload), failed),
        )
        settings = profile.settings.repeat_offender
        recent = [each for each in node.endings if at_ms - each.at_ms <= 1000 * settings.within_s]
        node.endings = [*recent, ending][-_MAX_ENDINGS:]
        # Where the node's faults already show what is wrong, the pods that they kill add nothing.
        explained = any(at_ms - each.at_ms < _ONE_FAULT_MS for each in node.faults)
        if failed and explained:
            node.endings.pop()
        elif failed and repeat_offender.unlucky_streak(node.endings, settings):
            others = [
                each.failed
                for other in self._fleet.nodes.values()
                if other is not node
                for each in other.endings
            ]
            share = (sum(others) + 1) / (len(others) + 4)
            self._open(node, repeat_offender.offence_in_streak(node.endings, share, settings), profile, at_ms)

    def _profile(self, node: Node) -> Profile:
        return self._tuning.profile_for(next((gpu.model for gpu in node.gpus.values()), ""), ())

    def _open(self, node: Node, offence: Offence | None, profile: Profile, at_ms: int) -> None:
        if offence is None or profile.settings.repeat_offender.severity == "off":
            return
        subject = f"{node.name}/{offence.gpu.label}" if offence.gpu else node.name
        # A node that has been named needs no second alert for one of its GPUs, nor the reverse.
        known = [
            each for each in self._on(node) if subject == each.subject or not (each.gpus and offence.gpu)
        ]
        own = (
            known[0]
            if known
            else new_incident(
                self._book.cluster, repeat_offender.KIND, subject, offence.faults[0].at_ms, at_ms
            )
        )
        own = replace(
            with_finding(own, repeat_offender.explain(offence, node.name)),
            severity=Severity.WARNING,
            nodes=(node.name,),
            gpus=(offence.gpu,) if offence.gpu else (),
            evidence=(_by_day(offence.faults),),
        )
        self._book.put(profile.stamp(own, repeat_offender.KIND, at_ms), at_ms, affirmed=True)

    def _on(self, node: Node) -> list[Incident]:
        return self._book.on_node(repeat_offender.KIND, node.name)

    def expire(self, now_ms: int) -> None:
        for _, incident in sorted(self._book.of_kind(repeat_offender.KIND).items()):
            if to_ms(incident.evidence[0].until) + 1000 * int(incident.settings["within_s"]) < now_ms:
                self._book.resolve(incident, now_ms, "recovered")

    def inventory_changed(self, node: Node, at_ms: int) -> None:
        """A new card starts with a clean record."""
        uuids = {gpu.info.uuid for gpu in node.gpus.values()}
        node.faults = [
            each for each in node.faults if all(gpu.uuid is None or gpu.uuid in uuids for gpu in each.gpus)
        ]
        for incident in self._on(node):
            if any(gpu.uuid and gpu.uuid not in uuids for gpu in incident.gpus) and any(uuids):
                self._book.resolve(incident, at_ms, "replaced")

    def end(self, node: Node, at_ms: int, reason: Resolution) -> None:
        for incident in self._on(node):
            self._book.resolve(incident, at_ms, reason)


def _is_echo(fault: Fault, earlier: Fault) -> bool:
    other_job = fault.workload and earlier.workload and fault.workload != earlier.workload
    again = other_job and fault.label == earlier.label and fault.gpus == earlier.gpus
    return abs(fault.at_ms - earlier.at_ms) < _ONE_FAULT_MS and not again


def _by_day(faults: list[Fault]) -> Series:
    ago = Counter((faults[-1].at_ms - each.at_ms) // DAY_MS for each in faults)
    counts = tuple(float(ago[day]) for day in reversed(range(max(7, max(ago) + 1))))
    return Series("Faults", "a day", to_datetime(faults[-1].at_ms), DAY_MS // 1000, counts)
