"""Classifies a firing incident: as an alert, as a member of another alert, or as muted."""

from collections.abc import Callable
from datetime import datetime

from msgspec.structs import replace

from detectors.cluster import Cluster
from detectors.registry import BY_KIND
from schemas.clock import to_datetime, to_ms
from schemas.incidents import Incident, Link, Severity
from stream_jobs.pipeline.fleet.node_status import NodeStatusTracker
from stream_jobs.pipeline.incidents import faults, recurrence
from stream_jobs.pipeline.incidents.correlation import explaining_alert, has_room, may_inhibit
from stream_jobs.pipeline.incidents.grouping import Grouping, GroupMatch, nodes_of
from stream_jobs.pipeline.incidents.index import Index, group_key
from stream_jobs.pipeline.incidents.muting import wanted_severity, why_muted
from stream_jobs.pipeline.incidents.publisher import Publisher
from stream_jobs.pipeline.settings import DetectionSettings

_HABITUAL_OCCURRENCES = 3


class Classifier:
    def __init__(
        self,
        index: Index,
        publisher: Publisher,
        settings: DetectionSettings,
        cluster: Cluster,
        nodes: NodeStatusTracker,
    ) -> None:
        self._index = index
        self._publisher = publisher
        self._cluster = cluster
        self._nodes = nodes
        self._grouping = Grouping(index, settings)
        self._fleet_wide: list[Incident] = []
        self._left_alerts: dict[str, int] = {}

    def take_fleet_wide(self) -> list[Incident]:
        found, self._fleet_wide = self._fleet_wide, []
        return found

    def take_left_alerts(self) -> list[tuple[str, int]]:
        """The alerts that a member has left, and when. That member may have been all that kept one open."""
        found, self._left_alerts = sorted(self._left_alerts.items()), {}
        return found

    def would_be_member(self, new: Incident, earlier: Incident, at: datetime) -> bool:
        """Whether new trouble that looks like an earlier incident's return belongs under another alert."""
        if explaining_alert(new, _onset(new), self._index, self._cluster):
            return True
        # A node that keeps having this trouble by itself will now and then have it together with others.
        if earlier.occurrences >= _HABITUAL_OCCURRENCES:
            return False
        is_serious = faults.is_hardware_fault(new) and new.severity is not Severity.INFO
        return is_serious and self._group_for(replace(new, raised_at=at), at) is not None

    def _group_for(self, own: Incident, at: datetime) -> GroupMatch | None:
        """A fleet-wide fault that comes and goes returns to its alert, whichever node is first this time."""
        for alert in self._index.all_cleared() if faults.is_hardware_fault(own) else ():
            shown = self._publisher.published[alert.id]
            is_same = shown.is_alert and group_key(own) and group_key(alert) == group_key(own)
            if (
                is_same
                and set(own.nodes) <= set(shown.nodes) - set(alert.nodes)
                and has_room(alert, own, self._index)
            ):
                return GroupMatch(alert, "same_fault")
        return self._grouping.match_for(own, at)

    def classify(self, own: Incident, before: Incident | None, seen_as: Severity, at: datetime) -> Incident:
        """Call when the trouble has just been seen. `before` is the incident's own part as last published."""
        shown = self._publisher.published.get(own.id)
        if shown and shown.is_alert:
            # People who were alerted must be notified of the end, so an alert stays an alert.
            is_back = recurrence.is_back_for_good(own, seen_as, at)
            return faults.raised(own, at) if is_back else own
        alert = self._index.by_id.get(own.caused_by or "")
        was_serious = before is not None and wanted_severity(before) is not Severity.INFO
        if not (alert and not alert.muted and was_serious):
            own = self._muted(own, seen_as, at)
        onset = _onset(own)
        if alert and before:
            # A symptom that spreads or gets worse must be explained anew. A new cause is only an update.
            has_grown = faults.is_hardware_fault(own) and _has_grown(own, before)
            has_moved = has_grown if own.link == "symptom" else group_key(own) != group_key(before)
            if may_inhibit(alert, own) and not has_moved:
                return own if was_serious else self._named_in(alert, own, at)
            onset = at if has_moved and was_serious else onset
            self._left_alerts[alert.id] = to_ms(at)
        return self._classify_anew(own, onset, at)

    def _muted(self, own: Incident, seen_as: Severity, at: datetime) -> Incident:
        if own.muted in recurrence.QUIET_RETURNS and recurrence.stays_quiet(own, seen_as, at):
            return own
        was_muted, own = own.muted, replace(own, muted=why_muted(own, self._nodes, to_ms(at)))
        return (
            faults.raised(own, at) if was_muted and not own.muted and (own.faults or own.alerted_at) else own
        )

    def _classify_anew(self, own: Incident, onset: datetime, at: datetime) -> Incident:
        alert = None if own.alerted_at else explaining_alert(own, onset, self._index, self._cluster)
        if alert:
            return self._join(alert, own, "symptom", at)
        own = replace(own, caused_by=None, link=None)
        if wanted_severity(own) is Severity.INFO:
            return own
        own = replace(own, raised_at=at)
        if own.alerted_at or (group := self._group_for(own, at)) is None:
            return own
        self._fleet_wide += group.fleet_wide
        for each in self._index.members(group.alert.id) if group.fleet_wide else ():
            if each.link == "gathering":
                self._publisher.publish(replace(each, link="same_fault"), to_ms(at))
        # Nodes that have paged by themselves keep their alerts, and the first says how far the fault reaches.
        if others := nodes_of(each for each in group.fleet_wide[1:] if each.alerted_at) - set(
            group.alert.nodes
        ):
            self._publisher.publish(self._index.by_id[group.alert.id], to_ms(at), also_on=others)
        return self._join(group.alert, own, group.link, at)

    def _join(self, alert: Incident, own: Incident, link: Link, at: datetime) -> Incident:
        for member in self._index.members(own.id):
            self._publisher.publish(replace(member, caused_by=alert.id), to_ms(at))
        return self._named_in(alert, replace(own, caused_by=alert.id, link=link), at)

    def _named_in(self, alert: Incident, own: Incident, at: datetime) -> Incident:
        """Marks a member for a notification if it is urgent or in another workload.

        Hardware faults already are.
        """
        if wanted_severity(own) is Severity.INFO or (BY_KIND[own.kind].lists_faults(own) and own.faults):
            return own
        shown = self._publisher.published.get(alert.id, alert)
        named = {alert.job, *(name for each in shown.faults for name in (each.job, *each.earlier_workloads))}
        is_urgent = own.link == "same_fault" and own.severity is Severity.CRITICAL
        return faults.raised(own, at) if is_urgent or (own.job and own.job not in named) else own

    def release_gathered(self, now_ms: int, pending_nodes: Callable[[str], set[str]] | None) -> None:
        for own, at in list(self._grouping.done_gathering(to_datetime(now_ms), pending_nodes)):
            self.make_alert(own, to_ms(at))

    def make_alert(self, own: Incident, at_ms: int) -> Incident:
        """Makes a gathering incident an alert of its own, and moves its symptoms under it."""
        first_id, own = own.caused_by or "", replace(own, caused_by=None, link=None)
        self._left_alerts[first_id] = at_ms
        own = self._publisher.publish(own, at_ms)
        for member in self._index.members(first_id):
            if member.link == "symptom" or (
                member.link == "same_fault" and set(member.nodes) & set(own.nodes)
            ):
                alert = explaining_alert(member, _onset(member), self._index, self._cluster)
                if member.link == "same_fault" or (alert and alert.id == own.id):
                    self._publisher.publish(replace(member, caused_by=own.id), at_ms)
        return self._index.by_id[own.id]


def _onset(own: Incident) -> datetime:
    return max([own.began_at, *(each.started_at for each in faults.serious(own))])


def _has_grown(own: Incident, before: Incident) -> bool:
    known = [gpu for each in faults.serious(before) for gpu in each.gpus]
    raised = [gpu for each in faults.serious(own) if each.raised_at for gpu in each.gpus]
    return own.severity.rank > before.severity.rank or not all(any(map(gpu.is_same, known)) for gpu in raised)
