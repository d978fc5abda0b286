"""One incident in full, with the symptoms that it explains."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import filterfalse
from types import MappingProxyType
from typing import NamedTuple

from schemas.incidents import Fault, PricedIncident
from schemas.text import duration, listed
from sinks.alerts.channels.wording import blocked, recurrence
from sinks.incidents.fault_groups import describe, group_faults
from sinks.incidents.faults import is_symptom, own_faults
from sinks.incidents.links import is_on_web
from sinks.ledger.prices import describe_loss, money
from warpvane.reports.html.charts import Figure, Lane, LanesChart, evidence_charts, milestones
from warpvane.reports.html.hardware import MAX_CULPRITS, IncidentXids, Inventory, xids_of
from warpvane.reports.html.readings import Panel
from warpvane.reports.html.tables import Row, Table
from warpvane.reports.html.wording import in_words
from warpvane.reports.terminal import by_urgency, fault_place, figure, moment, several_faults
from warpvane.reports.units import split_unit

MAX_SYMPTOMS, MAX_ROWS = 10, 200
_CHARTED_SYMPTOMS = 3

# By incident's id.
Panels = Mapping[str, Sequence[Panel]]


class OwnFault(NamedTuple):
    fault: Fault
    place: str
    facts: Row


class Symptom(NamedTuple):
    incident: PricedIncident
    milestones: dict[str, datetime]
    charts: list[Figure]
    xids: IncidentXids | None


class Symptoms(NamedTuple):
    shown: list[Symptom]
    left_out: int


class Card(NamedTuple):
    incident: PricedIncident
    runbook_url: str | None
    overview: Row
    culprit_gpus: Table
    culprit_nodes: str
    own_faults: list[OwnFault]
    # Its members' faults, in a sentence for each cause and remedy.
    member_faults: list[str]
    charts: list[Figure]
    xids: IncidentXids | None
    # With no readings or Xids to draw, its course in time is the chart.
    course: LanesChart | None
    facts: Row
    symptoms: Symptoms
    elsewhere: Symptoms


def place(incident: PricedIncident) -> str:
    return listed(incident.nodes, 1) or incident.job


def _fact(key: str, value: float) -> tuple[str, str]:
    """A fact's key carries its unit."""
    name, unit = split_unit(key)
    if unit == "s":
        return in_words(name), duration(value)
    if unit == "MiB" and value >= 1024:
        value, unit = value / 1024, "GiB"
    return in_words(name), figure(value) + (unit if unit in ("", "%") else f" {unit}")


def _facts(facts: Mapping[str, float]) -> dict[str, str]:
    return dict(_fact(key, value) for key, value in facts.items())


def _has_several(incident: PricedIncident) -> bool:
    """Its own cause and figures are then its worst GPU's, and each GPU's are listed instead."""
    return len(own_faults(incident)) > 1


def _overview(incident: PricedIncident) -> Row:
    times = {in_words(name): moment(at) for name, at in milestones(incident).items()}
    outcome = in_words(incident.resolution) if incident.resolution else "Still open when the data ends"
    return {
        **times,
        "Outcome": outcome,
        "Seen": recurrence(incident, moment),
        "Cost": describe_loss(incident),
        **blocked(incident),
        "Workload": incident.job,
        "Team": incident.team,
        "Cause": in_words(incident.cause) if incident.cause and not _has_several(incident) else None,
        "Blame": in_words(incident.blame) if incident.blame != "unknown" else None,
    }


def _own_fault(fault: Fault) -> OwnFault:
    facts = {
        "Cause": fault.cause and in_words(fault.cause),
        "Began": moment(fault.started_at),
        "Recovered": moment(fault.resolved_at) if fault.resolved_at else None,
        **_facts(fault.facts),
    }
    return OwnFault(fault, fault_place(fault), facts)


def lane(incident: PricedIncident, label: str, data_end: datetime) -> Lane:
    known = milestones(incident)["known"]
    end = incident.resolved_at or max(data_end, known)
    return Lane(label, incident.severity, incident.started_at, known, end)


def _course(incidents: Sequence[PricedIncident], data_end: datetime) -> LanesChart:
    return LanesChart.of([lane(each, f"{in_words(each.kind)} {place(each)}", data_end) for each in incidents])


def _shown(symptoms: Sequence[PricedIncident]) -> list[PricedIncident]:
    return by_urgency(symptoms)[:MAX_SYMPTOMS]


def charted(symptoms: Sequence[PricedIncident]) -> list[PricedIncident]:
    """The same fault on another node would only repeat the cause's chart."""
    return by_urgency(filter(is_symptom, symptoms))[:_CHARTED_SYMPTOMS]


def _symptoms(symptoms: Sequence[PricedIncident], panels: Panels, data_end: datetime) -> Symptoms:
    with_evidence = {each.id for each in charted(symptoms)}
    shown = [
        Symptom(
            each, milestones(each), evidence_charts(each, panels.get(each.id, ()), data_end), xids_of(each)
        )
        if each.id in with_evidence
        else Symptom(each, milestones(each), [], None)
        for each in _shown(symptoms)
    ]
    return Symptoms(shown, len(symptoms) - len(shown))


def incident_card(
    incident: PricedIncident,
    symptoms: Sequence[PricedIncident],
    inventory: Inventory,
    docs_url: str,
    data_end: datetime,
    panels: Panels = MappingProxyType({}),
) -> Card:
    faults = several_faults(incident)
    groups = group_faults((incident.cluster, each) for each in faults if each.link)
    charts = evidence_charts(incident, panels.get(incident.id, ()), data_end)
    return Card(
        incident=incident,
        # By default it is a file on the sender's machine, which leads nowhere from a colleague's inbox.
        runbook_url=docs_url if is_on_web(docs_url) else None,
        overview=_overview(incident),
        culprit_gpus=inventory.culprits(incident.gpus),
        culprit_nodes=listed(incident.nodes, MAX_CULPRITS),
        own_faults=[_own_fault(each) for each in faults if each.link is None],
        member_faults=list(map(describe, groups)),
        charts=charts,
        xids=xids_of(incident),
        course=None if charts or incident.xids else _course([incident, *_shown(symptoms)], data_end),
        facts={} if _has_several(incident) else _facts(incident.facts),
        symptoms=_symptoms(list(filter(is_symptom, symptoms)), panels, data_end),
        elsewhere=_symptoms(list(filterfalse(is_symptom, symptoms)), panels, data_end),
    )


def incident_table(incidents: Sequence[PricedIncident]) -> Table:
    rows = [
        {
            "Severity": each.severity,
            "Kind": in_words(each.kind),
            "Summary": each,
            "Began": moment(each.started_at),
            "Est. loss": money(each.wasted_usd, each.currency) if each.wasted_usd else None,
        }
        for each in incidents[:MAX_ROWS]
    ]
    return Table(rows, len(incidents[MAX_ROWS:]))
