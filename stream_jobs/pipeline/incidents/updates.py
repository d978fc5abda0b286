"""Writes what a detector has found into the detector's own part of an incident."""

from collections.abc import Mapping
from datetime import datetime

from msgspec.structs import asdict, replace

from detectors.cluster import Cluster
from detectors.findings import MAX_GPUS_LISTED, Finding, Firing
from schemas.clock import to_datetime, to_ms
from schemas.incidents import Incident, Severity
from schemas.text import digest, printable
from stream_jobs.pipeline.incidents.faults import rounded, with_faults, with_recovered
from stream_jobs.pipeline.incidents.ownership import with_work


def new_incident(cluster: str, kind: str, firing: Firing, at_ms: int) -> Incident:
    """A blank incident whose id depends only on the log."""
    return Incident(
        id=digest(cluster, kind, firing.subject, at_ms, firing.salt),
        cluster=cluster,
        kind=kind,
        subject=firing.subject,
        severity=Severity.INFO,
        started_at=to_datetime(min(firing.started_ms, at_ms)),
        opened_at=to_datetime(at_ms),
        updated_at=to_datetime(at_ms),
        summary="",
        action="",
    )


def with_figures(own: Incident, finding: Finding, at: datetime) -> Incident:
    losing = own.losing_gpus if finding.losing_gpus is None else dict(finding.losing_gpus)
    own = replace(own, lost_gpu_hours=summed(own.lost_gpu_hours, finding.lost_gpu_hours), losing_gpus=losing)
    return with_recovered(own, finding.recovered, at) if finding.recovered and own.faults else own


def summed(before: Mapping[str, float], more: Mapping[str, float]) -> dict[str, float]:
    total = dict(before)
    for model, hours in more.items():
        if hours > 0:
            total[model] = round(total.get(model, 0) + hours, 9)
    return total


def with_trouble(before: Incident, firing: Firing, section: str, at: datetime, cluster: Cluster) -> Incident:
    explanation = firing.explanation
    nodes = before.nodes if firing.nodes is None else firing.nodes
    gpus = before.gpus if firing.gpus is None else firing.gpus
    # An alert is about the GPUs that earned it, and not about those that were merely noted before.
    if firing.accumulates and (before.severity is not Severity.INFO or firing.severity is Severity.INFO):
        nodes, gpus = [*before.nodes, *nodes], [*before.gpus, *gpus]
    own = replace(
        before,
        severity=max(before.severity, firing.severity, key=lambda each: each.rank),
        nodes=tuple(sorted(set(nodes))),
        gpus=tuple(dict.fromkeys(gpus))[:MAX_GPUS_LISTED],
        last_seen_at=at if firing.seen_ms is None else to_datetime(firing.seen_ms),
        summary=printable(explanation.summary),
        action=printable(explanation.action),
        blame=explanation.blame,
        cause=explanation.cause,
        reference=explanation.reference,
        facts=rounded(explanation.facts),
        evidence=tuple(explanation.evidence),
        coverage=dict(firing.coverage),
        xids=firing.xids,
        boot_id=firing.boot_id or before.boot_id,
        first_command=firing.first_command or before.first_command,
        blocked_gpus=before.blocked_gpus if firing.blocked_gpus is None else firing.blocked_gpus,
    )
    own = with_work(own, firing.owner, cluster, has_moved=own.gpus != before.gpus)
    return with_faults(_with_settings(own, firing, section, at), before, firing.faults, at)


def _with_settings(own: Incident, firing: Firing, section: str, at: datetime) -> Incident:
    """Records the settings under which it was evaluated."""
    profile = firing.profile
    settings, exemptions = profile.sections[section], profile.exemptions_from(section, to_ms(at))
    applied = [f"override for {each.description}" for each in profile.overrides if section in each.set]
    for each in exemptions:
        applied.append(f"exemption for {each.description}" + (f": {each.reason}" if each.reason else ""))
    is_set = settings.severity not in ("auto", "off") and own.severity is not Severity.INFO
    return replace(
        own,
        settings={key: each for key, each in asdict(settings).items() if isinstance(each, int | float | str)},
        overrides=tuple(applied),
        set_severity=firing.set_severity or (Severity(settings.severity) if is_set else None),
        exempt_until=max((each.end() for each in exemptions), default=None),
    )
