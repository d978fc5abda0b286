"""What every channel says of an incident or a summary, as plain text."""

from collections.abc import Callable
from datetime import datetime

from schemas.endings import ENDINGS
from schemas.incidents import (
    ALL_CLUSTERS,
    NO_ACTION,
    NOTICE_KINDS,
    SLOWING_KINDS,
    AffectedWork,
    Incident,
    PricedIncident,
)
from schemas.summaries import Brief, Summary
from schemas.text import counted, listed, qualified
from sinks.incidents.trouble_names import OF_WORK, trouble_name
from sinks.ledger.prices import describe_loss, money

_PODS_SHOWN = 3
# The label of such an ending says it all.
CARRIED_OUT = ("cordoned", "evicted")
# By a repair notice's cause, while it is open and once it has ended.
_REPAIRS = {
    "taken out": ("{} is out for repair", "repair of {}"),
    "drain blocked": ("{} can't be drained for repair", "blocked drain of {}"),
    "kept out": ("{} is kept out of service", "repair of {}"),
}
_OCCASIONS = {
    "group": "Grouped alerts",
    "storm": "Alert storm",
    "backlog": "Delayed alerts",
    "reminder": "Still open",
    "digest": "GPU waste in the last day",
    "report": "Weekly GPU report",
}


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


def topic(incident: PricedIncident | Brief) -> str:
    """What broke and where, as in "Xid 79 on gpu-7 (prod)" or "hang in ml/train (prod)"."""
    kind, job = incident.kind, qualified(incident.namespace, incident.workload)
    nodes = list(filter(None, [incident.node])) if isinstance(incident, Brief) else incident.nodes
    if incident.resolution in CARRIED_OUT:
        return f"{job or listed(nodes)} ({incident.cluster})"
    if kind == "repair" and (titles := _REPAIRS.get(incident.cause or "")):
        return f"{titles[bool(incident.resolution)].format(listed(nodes))} ({incident.cluster})"
    what = trouble(incident)
    if job and (kind in OF_WORK or not nodes):
        return f"{what} in {job} ({incident.cluster})"
    if nodes and kind != "queue_stalled":
        place = listed(nodes) if len(nodes) < 3 else counted(len(nodes), "node")
        return f"{what} on {place} ({incident.cluster})"
    return what if incident.cluster == ALL_CLUSTERS else f"{what} in {incident.cluster}"


def trouble(incident: PricedIncident | Brief) -> str:
    return trouble_name(incident.kind, incident.cause)


def state(incident: PricedIncident | Brief) -> str:
    """Its severity, or how it ended."""
    return ENDINGS[incident.resolution].label if incident.resolution else incident.severity.capitalize()


def story(incident: PricedIncident) -> str:
    """Its summary. That is in the present tense, so once it has ended the ending comes first."""
    if not incident.resolution:
        return incident.summary
    if incident.kind in NOTICE_KINDS and not incident.handling:
        # A repair that is called off can leave its node out of service.
        return incident.summary if incident.action == NO_ACTION else f"{incident.summary} {incident.action}"
    ending = ENDINGS[incident.resolution].sentence
    return f"{ending} Last report: {incident.summary}".lstrip()


def occasion(summary: Summary) -> str:
    return _OCCASIONS[summary.occasion]


def _minute(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M} UTC"


def recurrence(incident: Incident, moment: Callable[[datetime], str] = _minute) -> str:
    """As in "5 times since 2026-03-01 09:00 UTC". Empty for trouble that came once and has stayed."""
    if incident.occurrences == 1 and not incident.cleared_at:
        return ""
    text = f"{counted(incident.occurrences, 'time')} since {moment(incident.started_at)}"
    if incident.cleared_at and not incident.resolved_at:
        return f"{text}; away since {moment(incident.cleared_at)}"
    return text + (f"; came back {moment(incident.returned_at)}" if incident.returned_at else "")


def handled(incident: PricedIncident) -> str | None:
    if (handling := incident.handling) is None:
        return None
    verb = "Marked a false positive" if handling.action == "false_positive" else handling.action.capitalize()
    return f"{verb} by {handling.by} at {_minute(handling.at)}" + (
        f": {handling.note}" if handling.note else ""
    )


def blocked(incident: Incident) -> dict[str, str]:
    """A label and the GPUs that its cost is for, as in "Slows" and "8 GPUs, by 20%". Empty for none."""
    if not incident.blocked_gpus:
        return {}
    gpus = counted(incident.blocked_gpus, "GPU")
    share = sum(incident.losing_gpus.values()) / incident.blocked_gpus
    if incident.kind not in SLOWING_KINDS or "hang" in incident.symptoms or share >= 1:
        return {"Blocked" if incident.resolved_at else "Blocks": gpus}
    return {"Slowed" if incident.resolved_at else "Slows": f"{gpus}, by {share:.0%}" if share else gpus}


def whose(incident: Incident) -> dict[str, str]:
    """Labels for the incident's pods or Slurm job, its owner, and any other work that it hit."""
    shown, others = incident.pods[:_PODS_SHOWN], [o for o in incident.affected if o.run != incident.run]
    more = [f"{incident.pod_count - len(shown):,} more"] * (incident.pod_count > len(shown))
    team = incident.team and (f"team {incident.team}" if incident.user else incident.team)
    known = {
        "Pod" + "s" * (incident.pod_count > 1): listed([*shown, *more]),
        "Slurm job": incident.slurm_job,
        "Owner": ", of ".join(filter(None, [incident.user, team]))
        or (incident.namespace and f"namespace {incident.namespace}"),
        "Also hit" if incident.job else "Work hit": listed([_work(each) for each in others], _PODS_SHOWN),
    }
    return {name: value for name, value in known.items() if value}


def _work(work: AffectedWork) -> str:
    """As in "ml/train (ada, pod train-0)"."""
    pods = work.pods and f"pod{'s' * (len(work.pods) > 1)} {listed(work.pods, 1)}"
    about = ", ".join(
        filter(None, [work.user or work.team, f"job {work.slurm_job}" if work.slurm_job else pods or ""])
    )
    return f"{work.job or 'unnamed work'} ({about})" if about else work.job


def facts(incident: PricedIncident) -> dict[str, str]:
    several_nodes = len({gpu.node for gpu in incident.gpus}) > 1
    gpus = [f"{gpu.label} on {gpu.node}" if several_nodes else gpu.label for gpu in incident.gpus]
    if len(incident.gpus) == 1 and incident.gpus[0].uuid not in (None, gpus[0]):
        gpus[0] += f" ({incident.gpus[0].uuid})"
    known = {
        "Cluster": incident.cluster != ALL_CLUSTERS and incident.cluster,
        "Node" + "s" * (len(incident.nodes) > 1): listed(incident.nodes),
        "GPU" + "s" * (len(gpus) > 1): listed(gpus, 4 if several_nodes else 8),
        "Workload": incident.job,
        **whose(incident),
        **blocked(incident),
        "Cost": incident.resolution != "false_positive" and describe_loss(incident),
        "Cause": incident.cause,
        **({"Seen": seen} if (seen := recurrence(incident)) else {"Since": _minute(incident.started_at)}),
    }
    return {name: value for name, value in known.items() if value}


def brief_heading(brief: Brief, in_digest: bool = False) -> str:
    """As in "Critical: hang in ml/train (prod), ada of team vision, $55.04 an hour"."""
    job = qualified(brief.namespace, brief.workload)
    team = brief.team and f"team {brief.team}"
    owner = " of ".join(filter(None, [brief.user, team]))
    under = f"under {job}" if job not in topic(brief) else ""
    cost = ""
    if brief.usd_per_hour and not in_digest:
        cost = f"{money(brief.usd_per_hour, brief.currency)} an hour"
    elif brief.wasted_usd:
        cost = f"about {money(brief.wasted_usd, brief.currency)}"
    return ", ".join(filter(None, [f"{state(brief)}: {topic(brief)}", under, owner, cost]))
