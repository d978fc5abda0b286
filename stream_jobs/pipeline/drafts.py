"""Making and filling in an incident, before the book takes it."""

from collections.abc import Mapping
from math import isfinite

from msgspec.structs import replace

from detectors.base import Finding
from schemas.clock import to_datetime
from schemas.incidents import Incident, Severity
from schemas.text import digest, printable
from stream_jobs.pipeline.holders import Holder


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


def with_finding(incident: Incident, finding: Finding) -> Incident:
    return replace(
        incident,
        summary=printable(finding.summary),
        action=printable(finding.action),
        blame=finding.blame,
        cause=finding.cause,
        reference=finding.reference,
        facts={name: round(float(value), 1) for name, value in finding.facts.items() if isfinite(value)},
        evidence=tuple(finding.evidence),
    )
