"""Which changes to an incident are worth a person's attention."""

from collections import defaultdict
from datetime import datetime

from schemas.incidents import Fault, Incident, Severity


def faults_raised_since(incident: Incident, notified: Incident | None) -> list[Fault]:
    """The faults raised since the `notified` revision, even if they have ended."""
    known: dict[tuple[str, str | None], list[tuple[datetime, Fault]]] = defaultdict(list)
    for each in notified.faults if notified else ():
        if each.raised_at:
            known[_key(each)].append((each.raised_at, each))

    def is_notified(fault: Fault, raised_at: datetime) -> bool:
        # GPU by GPU, since a member's entry shrinks when one of its GPUs recovers, which is no news.
        since = [each for at, each in known[_key(fault)] if at >= raised_at]
        if _is_grouped_work(fault):
            return bool(since)
        if not fault.gpus:
            return any(not each.gpus for each in since)
        return all(any(each.is_on(gpu.node, gpu) for each in since) for gpu in fault.gpus)

    return [
        each
        for each in incident.faults
        if each.raised_at and each.severity is not Severity.INFO and not is_notified(each, each.raised_at)
    ]


def _is_grouped_work(fault: Fault) -> bool:
    """Such an entry stands for a whole run, whose nodes and GPUs may change."""
    return fault.link is not None and fault.is_in_work


def _key(fault: Fault) -> tuple[str, str | None]:
    return fault.incident_id, None if _is_grouped_work(fault) else fault.node


def new_faults(incident: Incident, notified: Incident) -> list[Fault]:
    return [each for each in faults_raised_since(incident, notified) if not each.resolved_at]


def needs_notification(incident: Incident, notified: Incident) -> bool:
    """Whether the incident needs a new notification, for someone who last saw it as `notified`."""
    if incident.severity.rank > notified.severity.rank or new_faults(incident, notified):
        return True
    if "hang" in incident.symptoms and "hang" not in notified.symptoms:
        return True
    own, notified_own = incident.own or incident, notified.own or notified
    if incident.xids and (own.action, own.gpus) != (notified_own.action, notified_own.gpus):
        return True
    if incident.blocked_gpus >= 2 * notified.blocked_gpus > 0:
        return True
    # Work whose trouble spreads GPU by GPU, or node by node, is worth an update, but not one for each.
    return len(incident.gpus) >= max(2 * len(notified.gpus), 1) or len(incident.nodes) >= max(
        2 * len(notified.nodes), 1
    )
