"""One incident in full: what `incidents explain` prints."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta

from msgspec import Struct
from rich.console import Console

from schemas.events import xid_name
from schemas.incidents import Handling, PricedIncident, Series, Undoing, XidTally, name_gpus
from schemas.text import counted, duration, listed
from sinks.alerts.channels.wording import handled, whose
from sinks.alerts.silenced import in_force, marked, silences_in
from sinks.alerts.silences import Silence
from sinks.clock import wall_clock
from sinks.incidents.fault_groups import describe, group_faults
from sinks.incidents.faults import is_symptom
from sinks.incidents.links import docs_url
from sinks.incidents.notable_changes import new_faults
from sinks.incidents.timeline import History, Revision
from warpvane.reports.terminal import (
    fault_place,
    figure,
    how_it_ended,
    moment,
    print_consequences,
    print_heading,
    print_link,
    say,
    several_faults,
    sparkline,
)

_SHOWN_SYMPTOMS = _SHOWN_XIDS = 12
_DELIVERY_PHRASES = {
    "sent": "sent to",
    "pending": "waiting for",
    "refused": "refused by",
    "folded": "put in a summary for",
}


class Step(Struct):
    at: datetime
    what: str
    deliveries: dict[str, str] = {}


class Explanation(Struct):
    incident: PricedIncident
    timeline: list[Step]
    cause: PricedIncident | None
    symptoms: list[PricedIncident]
    docs_url: str
    # The silences that covered the incident at some time, or are planned to.
    silences: list[Silence]
    # The active silences match only some of its faults, so it is sent all the same.
    partly_silenced: bool
    # Set while silences hide the whole of it.
    silenced_until: datetime | None = None
    # For a program that shows `wasted_usd` to people.
    loss_is_estimate: bool = True


def explain(
    history: History,
    page_url: str,
    silences: Sequence[Silence] = (),
    as_seen: Callable[[Silence], Silence] = lambda silence: silence,
) -> Explanation:
    """`as_seen` takes out of a silence what the reader may not know."""
    incident = history.incident
    covering = [as_seen(each) for each in silences_in(history, silences)]
    steps = [
        Step(incident.started_at, "the trouble began"),
        *_steps(history.revisions or [Revision(incident, {})]),
    ]
    steps += [
        Step(each.opened_at, f"{each.kind} opened, as {each.id}")
        for each in history.symptoms[:_SHOWN_SYMPTOMS]
    ]
    firsts: dict[str, datetime] = {}
    for xid in sorted(incident.xids, key=lambda xid: xid.first_at):
        firsts.setdefault(_xid_name(xid), xid.first_at)
    steps[1:1] = [Step(at, f"first {name}") for name, at in firsts.items()]
    steps += (step for each in covering for step in _silence_steps(each))
    steps.sort(key=lambda step: step.at)
    url, now = docs_url(page_url, incident.kind), marked(incident, in_force(silences))
    return Explanation(
        incident,
        steps,
        history.cause,
        history.symptoms,
        url,
        covering,
        now.partly_silenced,
        now.silenced_until,
    )


def _signed(what: str, by: str | None, note: str = "") -> str:
    return what + f" by {by}" * bool(by) + f": {note}" * bool(note)


def _silence_steps(silence: Silence) -> Iterator[Step]:
    now, name = wall_clock(), f"silence {silence.id}"
    if silence.starts_at <= now:
        yield Step(silence.starts_at, _signed(f"{name} started", silence.created_by, silence.reason))
    if silence.ends_at <= now:
        how = "ran out" if silence.ended_by is None else "ended early"
        yield Step(silence.ends_at, _signed(f"{name} {how}", silence.ended_by))


def _xid_name(xid: XidTally) -> str:
    return xid_name(xid.kind, xid.code)


def _steps(revisions: Sequence[Revision]) -> Iterator[Step]:
    before: PricedIncident | None = None
    for after, deliveries in revisions:
        if before is None:
            yield Step(
                after.opened_at, f"opened as {after.severity}", {} if after.resolved_at else deliveries
            )
        news = list(_news(before, after))
        if news or (before and deliveries):
            at = after.resolved_at or after.updated_at
            if before and (action := _new_action(before, after)):
                at = action.at
            elif after.quiet_ended:
                at = after.quiet_ended.at
            yield Step(at, ", ".join(news) or "updated", deliveries if before or after.resolved_at else {})
        before = after


def _new_action(before: PricedIncident, after: PricedIncident) -> Handling | Undoing | None:
    if after.false_positive_undone and not before.false_positive_undone:
        return after.false_positive_undone
    return after.handling if after.handling != before.handling else None


def _news(before: PricedIncident | None, after: PricedIncident) -> Iterator[str]:
    if before and (action := _new_action(before, after)):
        what = action.action.replace("_", " ") if isinstance(action, Handling) else "false positive undone"
        yield _signed(what, action.by, action.note)
        return
    if before and before.resolved_at and not after.resolved_at:
        yield "reopened"
    if before and after.occurrences > before.occurrences:
        yield f"came back ({counted(after.occurrences, 'time')} in all)"
    if before and after.cleared_at and not before.cleared_at:
        yield "went away"
    if before and (raised := [each for each in new_faults(after, before) if each.link != "symptom"]):
        yield f"a new fault: {listed([fault_place(each) for each in raised])}"
    if before and before.severity is not after.severity:
        yield f"became {after.severity}"
    if before and before.gpus != after.gpus and after.gpus:
        yield f"now blames {name_gpus(after.gpus)}"
    if before and before.cause != after.cause and after.cause:
        yield f"the cause is now {after.cause}"
    if after.caused_by != (before and before.caused_by):
        yield f"put under {after.caused_by}" if after.caused_by else "stands by itself"
    if after.muted and after.muted != (before and before.muted):
        yield f"muted: {after.muted}"
    if after.quiet_ended:
        yield f"no longer quiet: {after.quiet_ended.why}"
    if after.resolution:
        yield f"{how_it_ended(after)}: {after.resolution.replace('_', ' ')}"


def print_explanation(console: Console, explanation: Explanation) -> None:
    incident, now = explanation.incident, wall_clock()
    print_heading(
        console,
        incident,
        f" in {incident.cluster}, {how_it_ended(incident) if incident.resolved_at else 'still open'}",
    )
    say(console, incident.summary, indent=2)
    print_consequences(console, incident)
    blame = "" if incident.blame == "unknown" else f"the {incident.blame}'s fault"
    about = {
        "Workload": incident.job,
        **whose(incident),
        "Blames": name_gpus(incident.gpus) or listed(incident.nodes),
        "Cause": ", ".join(filter(None, [incident.cause, blame])),
        "Muted": incident.muted,
        "Silenced": "; ".join(
            f"from {moment(each.starts_at)} " * (each.starts_at > now)
            + f"until {moment(each.ends_at)} by {each.created_by} (silence {each.id})"
            for each in explanation.silences
            if each.ends_at > now and not incident.resolved_at
        )
        + ", but it is still sent for the faults that no silence matches" * explanation.partly_silenced,
        "Handled": handled(incident),
    }
    for label, text in about.items():
        if text:
            say(console, text, indent=2, label=label)
    print_link(console, explanation.docs_url)

    _print_faults(console, incident)
    _section(console, "Timeline (UTC)")
    for step in explanation.timeline:
        deliveries = [
            f"; {phrase} {listed(channels)}"
            for state, phrase in _DELIVERY_PHRASES.items()
            if (channels := [channel for channel, own in step.deliveries.items() if own == state])
        ]
        say(console, step.what, *deliveries, indent=2, label=f"{moment(step.at)} ")
    above = "Caused by" if is_symptom(incident) else "Grouped under"
    _print_related(console, above, [explanation.cause] if explanation.cause else [])
    _print_related(console, "Explains", [each for each in explanation.symptoms if is_symptom(each)])
    _print_related(
        console, "The same fault elsewhere", [o for o in explanation.symptoms if not is_symptom(o)]
    )
    _print_evidence(console, incident)
    if incident.reference:
        _section(console, "Compared with")
        say(console, incident.reference, indent=2)
    if incident.coverage:
        _section(console, "Data coverage: the share of recent windows that had each metric")
        _print_pairs(console, {name: f"{share:.0%}" for name, share in incident.coverage.items()})
    if incident.settings or incident.overrides or incident.exempt_until:
        _section(console, "Settings in force")
        _print_pairs(console, {name: _setting(value) for name, value in incident.settings.items()})
        for override in incident.overrides:
            say(console, override, indent=2, label="Override")
        if incident.exempt_until:
            say(console, f"until {moment(incident.exempt_until)}", indent=2, label="Exempt")


def _print_faults(console: Console, incident: PricedIncident) -> None:
    """Prints the incident's own faults with their figures, and its members' faults in groups."""
    if not (faults := several_faults(incident)):
        return
    _section(console, "Faults")
    for fault in (each for each in faults if each.link is None):
        period = f"since {moment(fault.started_at)}"
        period += f", recovered {moment(fault.resolved_at)}" if fault.resolved_at else ""
        about = ", ".join(filter(None, [fault.severity, fault.cause, period]))
        say(console, (fault_place(fault), "bold"), f": {about}", indent=2)
        figures = ", ".join(f"{name} {figure(value)}" for name, value in fault.facts.items())
        for label, text in {"What": fault.summary, "Do": fault.action, "Figures": figures}.items():
            if text:
                say(console, text, indent=4, label=label)
    for group in group_faults((incident.cluster, each) for each in faults if each.link):
        say(console, describe(group), indent=2)


def _setting(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.12g}"


def _section(console: Console, title: str) -> None:
    console.print()
    say(console, (title, "bold underline"))


def _print_pairs(console: Console, pairs: dict[str, str]) -> None:
    width = max(map(len, pairs), default=0)
    for name, value in sorted(pairs.items()):
        say(console, f"{name:<{width}}  {value}", indent=2)


def _print_related(console: Console, title: str, incidents: Sequence[PricedIncident]) -> None:
    if incidents:
        _section(console, title)
    for other in incidents[:_SHOWN_SYMPTOMS]:
        say(console, (other.kind, "bold"), (f" {other.id}", "dim"), f": {other.summary}", indent=2)
    if len(incidents) > _SHOWN_SYMPTOMS:
        say(console, f"and {len(incidents) - _SHOWN_SYMPTOMS:,} more, which --json lists", indent=2)


def _print_evidence(console: Console, incident: PricedIncident) -> None:
    if incident.evidence or incident.xids or incident.facts:
        _section(console, "Evidence")
    periods: dict[str, list[Series]] = {}
    for series in incident.evidence:
        length = timedelta(seconds=series.step_s * len(series.values))
        periods.setdefault(f"The {duration(length.total_seconds())} to {moment(series.until)}", []).append(
            series
        )
    for period, alike in periods.items():
        say(console, (period, "dim"), indent=2)
        for series in alike:
            _print_series(console, series, [other for other in alike if other.unit == series.unit])
    for xid in incident.xids[:_SHOWN_XIDS]:
        source = f" from {xid.process or xid.pid}" if xid.process or xid.pid else ""
        seen = f"{counted(xid.count, 'line')} on {name_gpus([xid.device])}{source}"
        say(
            console,
            f"{seen}, first at {moment(xid.first_at)}",
            xid.text and f": {xid.text}",
            indent=2,
            label=_xid_name(xid),
        )
    if len(incident.xids) > _SHOWN_XIDS:
        say(console, f"and {len(incident.xids) - _SHOWN_XIDS:,} more, which --json lists", indent=2)
    _print_pairs(console, {name: figure(value) for name, value in incident.facts.items()})


def _print_series(console: Console, series: Series, same_unit: Sequence[Series]) -> None:
    """Series in one unit share a scale, so that a GPU can be seen against its peers."""
    if not (own := [value for value in series.values if value is not None]):
        say(console, f"{series.name}: no readings", indent=2)
        return
    span = " to ".join(dict.fromkeys(map(figure, (min(own), max(own)))))
    say(console, f"{series.name}: {span} {series.unit}".rstrip(), f", last {figure(own[-1])}", indent=2)
    shared = [value for other in same_unit for value in other.values if value is not None]
    say(
        console,
        (sparkline(series.values, min(console.width - 4, 120), min(shared), max(shared)), "cyan"),
        indent=4,
    )
