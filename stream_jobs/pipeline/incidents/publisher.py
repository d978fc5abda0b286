"""Publishes incidents as people see them. Its only state is those, so stored copies can restore it."""

from collections.abc import Iterable

from msgspec.structs import replace

from detectors.cluster import model_on
from detectors.registry import BY_KIND
from schemas.clock import to_datetime
from schemas.incidents import Change, ChangeType, Fault, Incident, Severity
from schemas.store import Output
from schemas.vendors import vendor_of
from stream_jobs.pipeline.fleet.state import Fleet
from stream_jobs.pipeline.incidents.index import Index
from stream_jobs.pipeline.incidents.rollup import own_part, rolled_up

# An alert with more members than this is brought up to date at these intervals, and not for each member.
# The log's next record ends an interval, and may come 20 s later where collectors send batches.
_LARGE_GROUP, BATCH_MS = 4, 20_000


class Publisher:
    def __init__(self, index: Index, fleet: Fleet) -> None:
        self.output = Output()
        self._index = index
        self._fleet = fleet
        self.load(())

    def load(self, incidents: Iterable[Incident]) -> None:
        self.published = {each.id: each for each in incidents}
        # Alerts whose members have changed: those due now, with the time, and those in the next batch.
        self._due: dict[str, int] = {}
        self._batched = {id for each in self.published.values() for id in _alerts_named_by(each)}

    def publish(self, own: Incident, at_ms: int, also_on: Iterable[str] = ()) -> Incident:
        """Returns the incident's own part as published.

        Only a change that a reader would act on is a revision.
        """
        before = self.published.pop(own.id, None)
        if not own.capacity and own.nodes and (node := self._fleet.nodes.get(own.nodes[0])):
            own = replace(own, pool=node.info.pool, capacity=node.info.capacity)
        if any(not each.pool and self._pool_of(each) for each in own.faults):
            own = replace(own, faults=tuple(replace(o, pool=o.pool or self._pool_of(o)) for o in own.faults))
        if not own.first_command and (template := BY_KIND[own.kind].first_command):
            vendor = vendor_of(model_on(self._fleet.nodes.get(own.nodes[0]) if own.nodes else None))
            own = replace(own, first_command=vendor.fill(template))
        alert = self._index.by_id.get(own.caused_by or "")
        incident = rolled_up(own, self._index.members(own.id), alert, before, also_on)
        if incident != before:
            change: ChangeType | None = None
            if (
                before is None
                or own.resolved_at
                or _significant_fields(before) != _significant_fields(incident)
                or _has_newly_raised_fault(incident, before)
            ):
                change = "opened" if not own.revision else "resolved" if own.resolved_at else "changed"
            # A window is evaluated a little after its end, so a binding may have updated the incident since.
            at = max(to_datetime(at_ms), incident.updated_at)
            incident = replace(
                incident,
                updated_at=at,
                revision=incident.revision + (change is not None),
                alerted_at=incident.alerted_at or (at if incident.is_alert else None),
            )
            if own.resolved_at:
                incident = replace(incident, resolved_at=at, losing_gpus={})
            self.output.incidents[incident.id] = incident
            self.output.changes += [Change(change, incident)] if change else []
            for id in {each.caused_by for each in (before, incident) if each and each.caused_by}:
                if self._index.member_count(id) <= _LARGE_GROUP:
                    self._due[id] = at_ms
                else:
                    self._batched.add(id)
        if not incident.resolved_at:
            self.published[incident.id] = incident
        self._index.put(own := own_part(incident))
        return own

    def _pool_of(self, fault: Fault) -> str:
        node = self._fleet.nodes.get(fault.node or "")
        return node.pool if node else ""

    def republish(self, incident: Incident, at_ms: int) -> None:
        """Publishes an open incident that has changed only in how it names things."""
        at = max(to_datetime(at_ms), incident.updated_at)
        incident = replace(incident, updated_at=at, revision=incident.revision + 1)
        self.published[incident.id] = self.output.incidents[incident.id] = incident
        self.output.changes.append(Change("changed", incident))
        self._index.put(replace(self._index.by_id[incident.id], updated_at=at, revision=incident.revision))

    def update_soon(self, alert_id: str, at_ms: int) -> None:
        """Updates the alert by the end of this `Tracker.publish`, however many members it has."""
        self._due[alert_id] = at_ms

    def close_batch(self, at_ms: int) -> None:
        self._due |= dict.fromkeys(self._batched, at_ms)
        self._batched.clear()

    @property
    def has_due(self) -> bool:
        return bool(self._due)

    def update_alerts(self) -> None:
        while self._due:
            due, self._due = sorted(self._due.items()), {}
            for id, at_ms in due:
                if own := self._index.by_id.get(id):
                    self.publish(own, at_ms)


def _alerts_named_by(incident: Incident) -> list[str]:
    """The alert that it is a member of, and itself if it shows members, which may have left since."""
    shows_members = incident.own or any(each.link for each in incident.faults)
    return [*filter(None, [incident.caused_by]), *([incident.id] if shows_members else [])]


def _significant_fields(incident: Incident) -> tuple[object, ...]:
    remedy = incident.action if incident.xids else None
    # Past a handful, only a doubling or a halving makes a revision.
    places = (
        incident.gpus,
        incident.nodes,
        [(each.incident_id, each.job, each.resolved_at) for each in incident.faults],
    )
    named = [each if len(each) <= 8 else len(each).bit_length() for each in places]
    whom = incident.run, incident.user, named, incident.blocked_gpus.bit_length()
    status = incident.is_alert, incident.caused_by, incident.occurrences, incident.cleared_at
    return incident.severity, incident.cause, incident.symptoms, remedy, whom, status


def _has_newly_raised_fault(incident: Incident, before: Incident) -> bool:
    def raised(each: Incident) -> set[object]:
        calling = (fault for fault in each.faults if fault.raised_at and fault.severity is not Severity.INFO)
        return {(fault.incident_id, fault.node, fault.gpus, fault.raised_at) for fault in calling}

    return incident.faults != before.faults and not raised(incident) <= raised(before)
