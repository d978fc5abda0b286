"""The open incidents, and the one place where they open, change and resolve."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from schemas.clock import to_datetime
from schemas.incidents import Change, ChangeType, Incident, Resolution, Severity
from schemas.store import Output
from schemas.text import digest
from stream_jobs.pipeline.holders import Holder


class IncidentBook:
    """What it holds is always what it has put out, so a new owner can take the stored copies instead."""

    def __init__(self, cluster: str) -> None:
        self.cluster = cluster
        self.output = Output()
        self._open: dict[str, dict[str, Incident]] = defaultdict(dict)

    def load(self, incidents: Iterable[Incident]) -> None:
        self._open.clear()
        for incident in incidents:
            self._open[incident.kind][incident.subject] = incident

    def of_kind(self, kind: str) -> Mapping[str, Incident]:
        """By subject."""
        return self._open[kind]

    def all_open(self) -> list[Incident]:
        return [incident for incidents in self._open.values() for incident in incidents.values()]

    def put(self, incident: Incident, at_ms: int) -> None:
        """Open or update an incident. Only a change that a reader would act on makes a new revision."""
        before = self._open[incident.kind].get(incident.subject)
        if incident == before:
            return
        if before and before.id != incident.id:
            # The database allows a subject one open incident.
            self.resolve(before, at_ms, "superseded")
            before = None
        if before is None:
            self._record(incident, at_ms, "opened")
        else:
            self._record(incident, at_ms, "changed" if _essence(before) != _essence(incident) else None)

    def resolve(self, incident: Incident, at_ms: int, resolution: Resolution) -> None:
        resolved_at = max(to_datetime(at_ms), incident.updated_at)
        closed = replace(incident, resolved_at=resolved_at, resolution=resolution, losing_gpus={})
        self._record(closed, at_ms, "resolved")
        del self._open[incident.kind][incident.subject]

    def _record(self, incident: Incident, at_ms: int, change: ChangeType | None) -> None:
        # A window is judged a little after its end, so a binding may have moved the incident later than that.
        at = max(to_datetime(at_ms), incident.updated_at)
        incident = replace(
            incident,
            updated_at=at,
            revision=incident.revision + (change is not None),
            alerted_at=incident.alerted_at or (at if incident.is_alert else None),
        )
        self._open[incident.kind][incident.subject] = self.output.incidents[incident.id] = incident
        if change:
            self.output.changes.append(Change(change, incident))


def _essence(incident: Incident) -> tuple[object, ...]:
    remedy = incident.action if incident.xids else None
    return incident.severity, incident.gpus, incident.caused_by, incident.cause, incident.run, remedy


def with_loss(incident: Incident, gpu_hours: Mapping[str, float]) -> Incident:
    total = dict(incident.lost_gpu_hours)
    for model, hours in gpu_hours.items():
        if hours > 0:
            total[model] = round(total.get(model, 0) + hours, 9)
    return replace(incident, lost_gpu_hours=total)


def new_incident(
    cluster: str, kind: str, subject: str, started_ms: int, at_ms: int, salt: int = 0
) -> Incident:
    """A blank incident whose id depends only on the log."""
    return Incident(
        id=digest(cluster, kind, subject, at_ms, salt),
        cluster=cluster,
        kind=kind,
        subject=subject,
        severity=Severity.INFO,
        started_at=to_datetime(started_ms),
        opened_at=to_datetime(at_ms),
        updated_at=to_datetime(at_ms),
        summary="",
        action="",
    )


def held_by(incident: Incident, holder: Holder) -> Incident:
    return replace(
        incident,
        run=holder.run,
        workload=holder.workload or None,
        namespace=holder.namespace or None,
        team=holder.team or None,
    )
