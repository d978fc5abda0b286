"""The one place where findings become incidents, and where those are classified, published and resolved.

Findings only change an incident's own part. Nothing is decided until `publish`, which takes all that has
changed in a fixed order, so the order in which detectors ran decides nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from detectors.arrays.state import Section, from_section, to_section
from detectors.base import Detector
from detectors.cluster import Cluster
from detectors.findings import Cleared, Finding, Firing
from detectors.registry import BY_KIND
from detectors.window import Window
from detectors.windowed import WindowDetector
from schemas.clock import to_datetime, to_ms
from schemas.incidents import Incident, Resolution, Severity
from stream_jobs.pipeline.fleet.node_status import NodeStatusTracker
from stream_jobs.pipeline.incidents import recurrence
from stream_jobs.pipeline.incidents.advice import without_futile_reset
from stream_jobs.pipeline.incidents.classifier import Classifier
from stream_jobs.pipeline.incidents.faults import is_hardware_fault, serious
from stream_jobs.pipeline.incidents.index import Index, causes_first
from stream_jobs.pipeline.incidents.lifecycle import Input, State, advance, state_of
from stream_jobs.pipeline.incidents.muting import wanted_severity, why_muted
from stream_jobs.pipeline.incidents.outages import Outages
from stream_jobs.pipeline.incidents.publisher import Publisher
from stream_jobs.pipeline.incidents.renaming import names_node, with_node_renamed
from stream_jobs.pipeline.incidents.rollup import own_part, with_ended
from stream_jobs.pipeline.incidents.unrepaired import Unrepaired, back_in_service
from stream_jobs.pipeline.incidents.updates import new_incident, summed, with_figures, with_trouble
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.timers import Timers


class _PendingUpdate(NamedTuple):
    at_ms: int
    # Its own part as it was last published. None for one that is new.
    before: Incident | None
    # The severity at which its trouble was seen just now, if it was.
    seen_as: Severity | None = None


class Tracker:
    def __init__(
        self,
        name: str,
        settings: DetectionSettings,
        index: Index,
        publisher: Publisher,
        cluster: Cluster,
        nodes: NodeStatusTracker,
    ) -> None:
        self._name = name
        self._index = index
        self._publisher = publisher
        self._cluster = cluster
        self._nodes = nodes
        self._classifier = Classifier(index, publisher, settings, cluster, nodes)
        self._outages = Outages(index, publisher, cluster)
        # By kind, the detector that declares it.
        self.detectors: dict[str, Detector] = {}
        self.load((), ())

    def load(self, open_incidents: Iterable[Incident], recent: Iterable[Incident]) -> None:
        self._pending: dict[str, _PendingUpdate] = {}
        # When each incident that ends by itself will have recovered, or have stayed away for long enough.
        self._timers = Timers()
        self._recent = recurrence.Recent(map(own_part, recent))
        self._index.clear()
        self._publisher.load(open_incidents)
        for incident in self._publisher.published.values():
            self._index.put(own := own_part(incident))
            self._set_timer(own)

    def open_anew(self, incidents: Iterable[Incident], at_ms: int) -> None:
        """Forgets all others, and classifies these as if nobody had been told of them."""
        self.load((), ())
        for each in incidents:
            own = replace(
                each, revision=0, alerted_at=None, caused_by=None, link=None, muted=None, symptoms=()
            )
            self._index.put(own)
            self._pending[own.id] = _PendingUpdate(at_ms, None, own.severity)

    def save(self) -> Section:
        return to_section((list(self._publisher.published.values()), self._recent.all()))

    def restore(self, saved: Section) -> bool:
        if found := from_section(saved, tuple[list[Incident], list[Incident]]):
            self.load(*found)
        return found is not None

    @property
    def has_pending(self) -> bool:
        return bool(self._pending) or self._publisher.has_due

    def take(self, detector: Detector, findings: Sequence[Finding], at_ms: int) -> None:
        at = to_datetime(at_ms)
        for finding in findings:
            known = own = self._index.firing(detector.kind).get(finding.subject)
            if isinstance(finding, Firing):
                own = known or new_incident(self._name, detector.kind, finding, at_ms)
                own = with_trouble(
                    with_figures(own, finding, at), finding, detector.section(), at, self._cluster
                )
                own = self._outages.begun(own)
            elif own is None or (
                (own := with_figures(own, finding, at)) == known and not isinstance(finding, Cleared)
            ):
                continue
            update = self._pending.get(own.id, _PendingUpdate(at_ms, known))._replace(at_ms=at_ms)
            self._index.put(own)
            if isinstance(finding, Firing) and finding.is_present:
                update = update._replace(seen_as=finding.severity)
            self._pending[own.id] = update
            if isinstance(finding, Cleared):
                self._clear(own, finding.resolution, finding.at_ms or at_ms)

    def follow_outages(self, window: Window, at_ms: int) -> None:
        """Call after every detector has seen the window."""
        for own in self._outages.follow(window):
            self._pending.setdefault(own.id, _PendingUpdate(at_ms, self._index.by_id[own.id]))
            self._index.put(own)

    def stopped_by_hardware(self) -> dict[str, int]:
        return self._outages.stopped_by_hardware()

    def raise_unrepaired(self, unrepaired: Unrepaired, window: Window | None, at_ms: int) -> None:
        """With a window, call after every detector has seen it."""
        seen = {id for id, update in self._pending.items() if update.seen_as}
        for id, node in unrepaired.take(seen, window, at_ms):
            own = self._index.by_id[id]
            update = self._pending.get(id, _PendingUpdate(at_ms, own))
            self._pending[id] = update._replace(at_ms=at_ms, seen_as=own.severity)
            self._index.put(back_in_service(own, node, to_datetime(at_ms)))

    def _clear(self, own: Incident, resolution: Resolution, at_ms: int) -> None:
        update = self._pending.get(own.id, _PendingUpdate(at_ms, own))
        if not own.revision:
            # The incident is over before it was ever published, and people must still be notified of it.
            own = self._publish_firing(own, update._replace(seen_as=own.severity))
        self._name_in_alert(own, at_ms)
        self._pending[own.id] = _PendingUpdate(at_ms, own)
        input = Input.RECOVERED if resolution == "recovered" else Input.FINISHED
        self._index.put(advance(own, input, to_datetime(at_ms), resolution))

    def _name_in_alert(self, member: Incident, at_ms: int) -> None:
        """A member that is about to end can't wait for its alert's next batch."""
        if shown := self._publisher.published.get(member.caused_by or ""):
            named = {each.raised_at for each in shown.faults if each.incident_id == member.id}
            raised_at = max((each.raised_at for each in serious(member) if each.raised_at), default=None)
            if raised_at and raised_at not in named and not member.muted:
                self._publisher.publish(self._index.by_id[shown.id], at_ms)

    def rename_node(self, old: str, new: str, at_ms: int) -> None:
        """Call only while no update is pending."""
        for own in [each for each in self._index.by_id.values() if names_node(each, old)]:
            moved = with_node_renamed(own, old, new)
            if moved.subject in self._index.firing(own.kind) or self._index.cleared(own.kind, moved.subject):
                moved = replace(moved, subject=own.subject)
            self._index.put(moved)
            shown = with_node_renamed(self._publisher.published[own.id], old, new)
            self._publisher.republish(replace(shown, subject=moved.subject), at_ms)
        for shown in [each for each in self._publisher.published.values() if names_node(each, old)]:
            self._publisher.republish(with_node_renamed(shown, old, new), at_ms)
        for own in [each for each in self._recent.all() if names_node(each, old)]:
            self._recent.forget(own)
            self._recent.remember(with_node_renamed(own, old, new))

    def seen(self) -> list[Incident]:
        """The incidents whose trouble was seen since the last `publish`, as detectors described them."""
        found = (self._index.by_id[id] for id, update in self._pending.items() if update.seen_as)
        return sorted(found, key=causes_first)

    def publish(self) -> list[Incident]:
        """Returns the incidents that have just turned out to be part of a fleet-wide fault."""
        index, pending = self._index, self._pending
        ordered = sorted((index.by_id[id] for id in pending), key=causes_first)
        # Members end before their alerts, and both before anything can take their subjects.
        for own in sorted(ordered, key=lambda each: each.caused_by is None):
            if state_of(own) is not State.FIRING:
                update = pending.pop(own.id)
                self._settle(own.id, update.at_ms)
        for own in ordered:
            if own.id in pending:
                self._publish_firing(index.by_id[own.id], pending[own.id])
        for id, at_ms in self._classifier.take_left_alerts():
            self._settle(id, at_ms)
        self._publisher.update_alerts()
        return self._classifier.take_fleet_wide()

    def _publish_firing(self, own: Incident, update: _PendingUpdate) -> Incident:
        del self._pending[own.id]
        at, seen_as, before = to_datetime(update.at_ms), update.seen_as, update.before
        if before is None:
            own, seen_as = self._as_return(own, update.at_ms), seen_as or own.severity
        own = without_futile_reset(own, self._index)
        if seen_as:
            own = self._classifier.classify(own, before, seen_as, at)
        self._set_timer(own := self._publisher.publish(own, update.at_ms))
        return own

    def _as_return(self, new: Incident, at_ms: int) -> Incident:
        """The earlier incident that `new` continues, or else `new` itself."""
        at = to_datetime(at_ms)
        if earlier := self._index.cleared(new.kind, new.subject):
            if not recurrence.is_same_trouble(earlier, new):
                self._index.put(advance(earlier, Input.FINISHED, at))
                self._settle(earlier.id, at_ms)
                return new
        else:
            earlier = self._recent.find(new, at)
            # What was once an alert can't become a member, so with a cause or a group it is other trouble.
            if earlier is None or (earlier.alerted_at and self._classifier.would_be_member(new, earlier, at)):
                return new
            self._recent.forget(earlier)
        self._index.remove(new.id)
        self._index.put(own := recurrence.returned(earlier, new, at, earlier.caused_by in self._index.by_id))
        return own

    def _settle(self, id: str, at_ms: int) -> None:
        """Resolves an incident whose own trouble is over, unless something keeps it open."""
        own, at = self._index.by_id.get(id), to_datetime(at_ms)
        if own is None or state_of(own) is State.FIRING or id in self._pending:
            return
        if own.link == "gathering":
            own = self._classifier.make_alert(own, at_ms)
        members = self._index.members(id)
        self._timers.cancel(id)
        if at_ms < (until_ms := self._stays_open_until_ms(own) or 0):
            self._timers.set(id, until_ms)
        if at_ms < until_ms or any(map(_keeps_open, members)):
            self._publisher.publish(own, at_ms)
            return
        members = list(map(self._with_latest_loss, members))
        own = self._publisher.publish(advance(own, Input.SETTLED, at), at_ms)
        self._recent.remember(own)
        for member in members:
            # Its loss so far went with its cause, and must not count again if it becomes an alert.
            self._index.put(member := replace(member, lost_gpu_hours={}))
            if member.id not in self._pending:
                self._publisher.publish(member, at_ms)
        if alert := self._index.by_id.get(own.caused_by or ""):
            self._index.put(with_ended(alert, own))
            self._publisher.update_soon(alert.id, at_ms)
            self._settle(alert.id, at_ms)

    def _with_latest_loss(self, symptom: Incident) -> Incident:
        """Losses are brought up to date only every few minutes, and its cause is ending now."""
        if isinstance(detector := self.detectors[symptom.kind], WindowDetector):
            lost = summed(symptom.lost_gpu_hours, detector.take_loss_of(symptom))
            self._index.put(symptom := replace(symptom, lost_gpu_hours=lost))
        return symptom

    def _stays_open_until_ms(self, own: Incident) -> int | None:
        shown = self._publisher.published.get(own.id)
        if own.cleared_at and shown and shown.is_alert and recurrence.stays_open(own):
            return to_ms(own.cleared_at + recurrence.STAYS_OPEN_FOR)
        return None

    def _set_timer(self, own: Incident) -> None:
        is_firing = state_of(own) is State.FIRING
        due_ms = self.detectors[own.kind].expires_ms(own) if is_firing else self._stays_open_until_ms(own)
        if due_ms is None:
            self._timers.cancel(own.id)
        else:
            self._timers.set(own.id, due_ms)

    def _pending_nodes(self, kind: str) -> set[str]:
        return self.detectors[kind].pending_nodes()

    def stop_gathering(self, at_ms: int) -> None:
        """At the end of a recording, nothing waits for a fault to spread."""
        self._classifier.release_gathered(at_ms, None)

    def pass_time(self, now_ms: int) -> None:
        self._classifier.release_gathered(now_ms, self._pending_nodes)
        for id, due_ms in self._timers.take_before(now_ms):
            if state_of(own := self._index.by_id[id]) is State.FIRING:
                self._clear(own, "recovered", due_ms)
            else:
                self._settle(id, due_ms)
        self._recent.expire(now_ms)

    def end_abandoned(self, at_ms: int, everywhere: bool = False) -> None:
        """Stops waiting for trouble to come back to a run or a node that is gone, or `everywhere`."""
        for own in self._index.all_cleared():
            if own.id not in self._pending and (everywhere or self.detectors[own.kind].has_lost_subject(own)):
                self._index.put(advance(own, Input.FINISHED, to_datetime(at_ms)))
                self._settle(own.id, at_ms)

    def lift_mutes(self, at_ms: int) -> dict[str, set[str]]:
        """By kind, returns the subjects that are no longer muted, but need a new sign of their trouble."""
        unmuted: dict[str, set[str]] = defaultdict(set)
        for own in self._index.muted_for_now():
            if why_muted(own, self._nodes, at_ms) is None and not self._nodes.returns.awaits(own, at_ms):
                if BY_KIND[own.kind].is_persistent:
                    update = self._pending.get(own.id, _PendingUpdate(at_ms, own))
                    self._pending[own.id] = update._replace(seen_as=own.severity)
                else:
                    unmuted[own.kind].add(own.subject)
        return unmuted


def _keeps_open(member: Incident) -> bool:
    """An alert is not over while a fault that it has named goes on. A workload's symptom alerts by itself."""
    return member.link != "symptom" or (
        is_hardware_fault(member) and wanted_severity(member) is not Severity.INFO
    )
