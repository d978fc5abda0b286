"""One incident in full, with the symptoms that it explains."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import filterfalse
from types import MappingProxyType
from xml.etree.ElementTree import Element

from schemas.incidents import PricedIncident
from schemas.text import duration, listed
from sinks.channels.wording import blocked, recurrence
from sinks.fault_groups import describe, group_faults
from sinks.faults import is_symptom, own_faults
from sinks.links import is_on_web
from sinks.prices import describe_loss, money
from warpvane.html_report.charts import Lane, TimeAxis, evidence_charts, lanes_chart, milestones
from warpvane.html_report.hardware import MAX_CULPRITS, Inventory, xids_of
from warpvane.html_report.markup import Part, left_out, pairs, prose, severity_tag, table, tag, title
from warpvane.html_report.readings import Panel
from warpvane.reports import by_urgency, fault_place, figure, moment, several_faults, why_quiet

MAX_SYMPTOMS = 10
_CHARTED_SYMPTOMS = 3
_UNITS = {"_mib_per_hour": " MiB/h", "_mib_s": " MiB/s", "_mib": " MiB", "_mhz": " MHz", "_pct": "%"}
_UNITS |= {"_w": " W", "_c": " °C", "_s": " s"}

# By incident's id.
Panels = Mapping[str, Sequence[Panel]]


def anchor(incident: PricedIncident) -> str:
    return f"incident-{incident.id}"


def place(incident: PricedIncident) -> str:
    return listed(incident.nodes, 1) or incident.job


def _fact(key: str, value: float) -> tuple[str, Part]:
    """A fact's key carries its unit."""
    suffix = next((each for each in _UNITS if key.endswith(each)), "")
    amount = duration(value) if suffix == "_s" else figure(value) + _UNITS.get(suffix, "")
    if suffix == "_mib" and value >= 1024:
        amount = f"{figure(value / 1024)} GiB"
    return title(key.removesuffix(suffix)), amount


def _has_several(incident: PricedIncident) -> bool:
    """Its own cause and figures are then its worst GPU's, and each GPU's are listed instead."""
    return len(own_faults(incident)) > 1


def _overview(incident: PricedIncident) -> Element | None:
    times: dict[str, Part] = {title(name): moment(at) for name, at in milestones(incident).items()}
    outcome = title(incident.resolution) if incident.resolution else "Still open when the data ends"
    about: dict[str, Part] = {
        "Outcome": outcome,
        "Seen": recurrence(incident, moment),
        "Cost": describe_loss(incident),
        **blocked(incident),
        "Workload": incident.job,
        "Team": incident.team,
        "Cause": title(incident.cause) if incident.cause and not _has_several(incident) else None,
        "Blame": title(incident.blame) if incident.blame != "unknown" else None,
    }
    return pairs("facts", times | about)


def _culprit(incident: PricedIncident, inventory: Inventory) -> list[Part]:
    if incident.gpus:
        return inventory.culprits(incident.gpus)
    return [tag("p", f"{listed(incident.nodes, MAX_CULPRITS)}; no single GPU is blamed.")] * bool(
        incident.nodes
    )


def _faults(incident: PricedIncident) -> list[Part]:
    """Its own with their figures, and its members' by cause and remedy."""
    faults = several_faults(incident)
    items = [
        tag(
            "li",
            tag(
                "p", severity_tag(each.severity), " ", tag("b", fault_place(each), ". "), *prose(each.summary)
            ),
            tag("p", *prose(each.action)),
            pairs(
                "facts",
                {
                    "Cause": each.cause and title(each.cause),
                    "Began": moment(each.started_at),
                    "Recovered": moment(each.resolved_at) if each.resolved_at else None,
                    **dict(_fact(key, value) for key, value in each.facts.items()),
                },
            ),
        )
        for each in faults
        if each.link is None
    ]
    groups = group_faults((incident.cluster, each) for each in faults if each.link)
    items += [tag("li", tag("p", *prose(describe(each)))) for each in groups]
    return [tag("ul.symptoms", *items)] if items else []


def lane(incident: PricedIncident, label: Part, data_end: datetime) -> Lane:
    known = milestones(incident)["known"]
    end = incident.resolved_at or max(data_end, known)
    return Lane(label, incident.severity, incident.started_at, known, end)


def _course(incidents: Sequence[PricedIncident], data_end: datetime) -> Element:
    lanes = [lane(each, f"{title(each.kind)} {place(each)}", data_end) for each in incidents]
    return lanes_chart(lanes, TimeAxis.around([at for each in lanes for at in (each.start, each.end)]))


def _evidence(
    incident: PricedIncident, symptoms: Sequence[PricedIncident], panels: Panels, data_end: datetime
) -> list[Part]:
    reference = incident.reference.removesuffix(".")
    charts = evidence_charts(incident, panels.get(incident.id, ()), data_end)
    facts = {} if _has_several(incident) else incident.facts
    if charts is None and not incident.xids:
        # With no readings to draw, its course in time is the chart.
        charts = _course([incident, *by_urgency(symptoms)[:MAX_SYMPTOMS]], data_end)
    return [
        tag("p.muted", f"Compared with {reference}.") if reference else None,
        charts,
        *xids_of(incident),
        pairs("facts", dict(_fact(key, value) for key, value in facts.items())),
    ]


def _symptom(symptom: PricedIncident, *evidence: Part) -> Element:
    times = ", ".join(f"{name} {moment(at)}" for name, at in milestones(symptom).items())
    loss = f" The cost above covers its {money(symptom.wasted_usd, symptom.currency)}." * bool(
        symptom.wasted_usd
    )
    return tag(
        "li",
        tag("p", tag("b", title(symptom.kind), ". "), *prose(symptom.summary)),
        tag("p.muted", f"It {times}.".replace(" known", " was known"), loss),
        *evidence,
        id=anchor(symptom),
    )


def _shown(symptoms: Sequence[PricedIncident]) -> list[PricedIncident]:
    return by_urgency(symptoms)[:MAX_SYMPTOMS]


def charted(symptoms: Sequence[PricedIncident]) -> list[PricedIncident]:
    """The same fault on another node would only repeat the cause's chart."""
    return by_urgency(filter(is_symptom, symptoms))[:_CHARTED_SYMPTOMS]


def _explained(symptoms: Sequence[PricedIncident], panels: Panels, data_end: datetime) -> list[Part]:
    evidence = {
        each.id: [evidence_charts(each, panels.get(each.id, ()), data_end), *xids_of(each)]
        for each in charted(symptoms)
    }
    items = [_symptom(each, *evidence.get(each.id, ())) for each in _shown(symptoms)]
    return [tag("ul.symptoms", *items), left_out(len(symptoms), MAX_SYMPTOMS)] if items else []


def incident_card(
    incident: PricedIncident,
    symptoms: Sequence[PricedIncident],
    inventory: Inventory,
    docs_url: str,
    data_end: datetime,
    panels: Panels = MappingProxyType({}),
) -> Element:
    # By default it is a file on the sender's machine, which leads nowhere from a colleague's inbox.
    runbook = tag("a", "Runbook", href=docs_url, rel="noreferrer") if is_on_web(docs_url) else None
    parts = {
        "Culprit": _culprit(incident, inventory),
        "Faults": _faults(incident),
        "Evidence": _evidence(incident, symptoms, panels, data_end),
        "It explains": _explained(list(filter(is_symptom, symptoms)), panels, data_end),
        "The same fault elsewhere": _explained(list(filterfalse(is_symptom, symptoms)), panels, data_end),
    }
    return tag(
        f"article.panel.{incident.severity}",
        tag(
            "header",
            severity_tag(incident.severity),
            tag("h3", title(incident.kind)),
            tag("code", incident.id),
        ),
        tag("p.statement", *prose(incident.summary), why_quiet(incident)),
        tag("p.action", tag("b", "What to do. "), *prose(incident.action), " ", runbook),
        _overview(incident),
        *(
            tag("div.part", tag("h4", heading), *own)
            for heading, own in parts.items()
            if any(each is not None for each in own)
        ),
        id=anchor(incident),
    )


def incident_table(incidents: Sequence[PricedIncident]) -> Element:
    rows = (
        [
            severity_tag(each.severity),
            tag("b.whole", title(each.kind)),
            tag("span", *prose(each.summary), why_quiet(each)),
            moment(each.started_at),
            money(each.wasted_usd, each.currency) if each.wasted_usd else None,
        ]
        for each in incidents
    )
    return table(["Severity", "Kind", "*Summary", ">Began", ">Est. loss"], rows)
