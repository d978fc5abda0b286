"""Incidents and cost for a terminal. Everything is printed as `Text`, so a name is never read as markup."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import pairwise
from math import isfinite
from statistics import fmean
from typing import TYPE_CHECKING

from msgspec.structs import replace
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.text import Text

from schemas.clock import to_datetime
from schemas.endings import is_recovery
from schemas.gpu_models import UNNAMED_AMD_MODEL
from schemas.incidents import Change, Fault, PricedIncident, Severity, name_gpus
from schemas.text import counted, duration, listed, printable
from sinks.alerts.channels.wording import blocked, recurrence
from sinks.incidents.fault_groups import describe, group_faults
from sinks.incidents.faults import is_quiet_return, is_symptom
from sinks.incidents.notable_changes import new_faults
from sinks.ledger.prices import Prices, describe_loss, money
from warpvane.finance.cost.printing import print_cost
from warpvane.terminal import harmless, unfiltered

if TYPE_CHECKING:
    # These bring in the pipeline and every reader of files, which most commands that print have no use for.
    from warpvane.reports.analysis import Analysis
    from warpvane.reports.gaps import Gap

SEVERITY_STYLES = {Severity.INFO: "cyan", Severity.WARNING: "bold yellow", Severity.CRITICAL: "bold red"}
# Data with no dates is counted from 1970, and no GPU is that old.
_FIRST_REAL_YEAR = 1990
_SHOWN_NOTES, _SHOWN_WORKLOADS = 10, 15
_BARS, _NO_READING = "▁▂▃▄▅▆▇█", "·"
# Stands for a space at which a line must not break. No printable text has this character.
_GLUE = "\ud800"
_COMMAND = re.compile("`[^`]*`")


class _Console(Console):
    """It writes colours past the output's filter, so it filters the text between them itself."""

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterator[Segment]:
        for each in super().render(renderable, options):
            yield each if each.control or each.text.isprintable() else each._replace(text=harmless(each.text))


def new_console(stderr: bool = False) -> Console:
    stream = unfiltered(sys.stderr if stderr else sys.stdout)
    console = _Console(file=stream, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        # A pipe has no width, and a line that is wrapped can't be grepped.
        console.width = 10_000
    return console


def is_dated(at: datetime) -> bool:
    return at.year >= _FIRST_REAL_YEAR


def moment(at: datetime) -> str:
    if not is_dated(at):
        minutes, seconds = divmod(int(at.timestamp()), 60)
        return f"T+{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return f"{at:%Y-%m-%d %H:%M:%S}"


def say(console: Console, *parts: str | tuple[str, str], indent: int = 0, label: str = "") -> None:
    """Wrapped lines hang under the first, to the right of its label."""
    margin = Text(" " * indent).append(label and f"{label:<8} ", "bold")
    text = Text.assemble(
        *(printable(each) if isinstance(each, str) else (printable(each[0]), each[1]) for each in parts)
    )
    for line in _wrapped(console, text, max(console.width - len(margin), 20)):
        line.rstrip()
        console.print(margin + line, soft_wrap=True)
        margin = Text(" " * len(margin))


def _wrapped(console: Console, text: Text, width: int) -> Iterator[Text]:
    """A command in backticks stays on one line. Pasted, half of one GPU's reset would reset them all."""
    if text.cell_len <= width:
        yield text
        return
    text.plain = _COMMAND.sub(lambda command: command[0].replace(" ", _GLUE), text.plain)
    backticks_left, line = 2 * len(_COMMAND.findall(text.plain)), Text()
    for piece in text.wrap(console, width):
        line += piece
        backticks_left -= piece.plain.count("`")
        if backticks_left <= 0 or backticks_left % 2 == 0:
            line.plain = line.plain.replace(_GLUE, " ")
            yield line
            line = Text()


def figure(value: float) -> str:
    """Three significant digits, or all of a number's whole part."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def sparkline(values: Sequence[float | None], width: int, low: float, high: float) -> str:
    """A range under a tenth of its top is stretched to that, so that noise looks flat."""
    low = min(low, high - abs(high) / 10)
    count = min(len(values), max(width, 1))
    bars = []
    for start, stop in pairwise(len(values) * edge // count for edge in range(count + 1)):
        known = [value for value in values[start:stop] if value is not None and isfinite(value)]
        height = (fmean(known) - low) / (high - low) if known and high > low else 0
        bars.append(_BARS[round(height * (len(_BARS) - 1))] if known else _NO_READING)
    return "".join(bars)


def print_heading(console: Console, incident: PricedIncident, more: str = "") -> None:
    heading = f"{incident.severity.upper()} {incident.title}"
    say(console, (heading, SEVERITY_STYLES[incident.severity]), (f"  {incident.id}{more}", "dim"))


def print_consequences(console: Console, incident: PricedIncident) -> None:
    say(console, incident.action, indent=2, label="Do")
    if seen := recurrence(incident, moment):
        say(console, seen, indent=2, label="Seen")
    for label, gpus in blocked(incident).items():
        say(console, gpus, indent=2, label=label)
    if loss := describe_loss(incident):
        say(console, loss, indent=2, label="Cost")


def several_faults(incident: PricedIncident) -> Sequence[Fault]:
    """Empty if the incident's own fields say everything. A symptom is shown with its own incident."""
    faults = [each for each in incident.faults if each.link != "symptom"]
    return faults if len(faults) > 1 else ()


def fault_place(fault: Fault) -> str:
    return name_gpus(fault.gpus) or fault.node or fault.job


def print_link(console: Console, url: str) -> None:
    """A link that is wrapped can't be clicked."""
    console.print(Text.assemble(("  About    ", "bold"), url), soft_wrap=True)


def print_incident(
    console: Console, incident: PricedIncident, symptoms: Sequence[PricedIncident] = (), docs_url: str = ""
) -> None:
    print_heading(console, incident)
    say(console, incident.summary, indent=2)
    print_consequences(console, incident)
    for group in group_faults((incident.cluster, each) for each in several_faults(incident)):
        say(console, describe(group), indent=2, label="Fault")
    if incident.muted:
        say(console, why_quiet(incident).strip(), indent=2, label="Muted")
    began, known = moment(incident.started_at), moment(incident.alerted_at or incident.opened_at)
    say(console, f"began {began}, known {known}, {ending(incident)}", indent=2, label="When")
    for symptom in symptoms[:_SHOWN_NOTES]:
        label = "Explains" if is_symptom(symptom) else "Also"
        say(console, f"{symptom.kind}: {symptom.summary}{_about(symptom)}", indent=2, label=label)
    if len(symptoms) > _SHOWN_NOTES:
        say(console, f"{len(symptoms) - _SHOWN_NOTES:,} more, which --json lists", indent=2, label="Also")
    if docs_url:
        print_link(console, docs_url)
    console.print()


class IncidentFeed:
    """Prints incidents as they open, get worse and end. A symptom shows only in its cause."""

    def __init__(
        self, console: Console, prices: Prices, lesson_on: Callable[[str], str | None] = lambda id: None
    ) -> None:
        """`lesson_on` says why a lesson keeps an incident quiet, which the pipeline's changes don't."""
        self._console = console
        self._lesson_on = lesson_on
        self._prices = prices
        self._shown: dict[str, PricedIncident] = {}

    def show(self, change: Change) -> None:
        incident, before = self._prices.apply(change.incident), self._shown.get(change.incident.id)
        if change.type == "resolved":
            if self._shown.pop(incident.id, None):
                _print_resolved(self._console, incident)
        elif incident.caused_by is None and _is_worth_printing(incident, before):
            self._shown[incident.id] = incident
            print_incident(
                self._console, replace(incident, muted=incident.muted or self._lesson_on(incident.id))
            )


def _is_worth_printing(incident: PricedIncident, shown: PricedIncident | None) -> bool:
    if shown is None:
        return not is_quiet_return(incident)
    states = [(each.severity, "hang" in each.symptoms) for each in (incident, shown)]
    return states[0] != states[1] or any(each.link != "symptom" for each in new_faults(incident, shown))


def how_it_ended(incident: PricedIncident) -> str:
    """Trouble that merely went out of sight, as with its run or its node, is not resolved."""
    return "resolved" if is_recovery(incident.resolution) or incident.resolution == "manual" else "closed"


def _print_resolved(console: Console, incident: PricedIncident) -> None:
    word = how_it_ended(incident)
    say(
        console,
        (f"{word.upper()} {incident.title}", "bold green" if word == "resolved" else "bold"),
        (f"  {incident.id}", "dim"),
    )
    loss = describe_loss(incident)
    say(console, f"{ending(incident).capitalize()}.", f" It cost {loss}." if loss else "", indent=2)
    console.print()


def _about(incident: PricedIncident) -> str:
    return f" About {money(incident.wasted_usd, incident.currency)}." if incident.wasted_usd else ""


def why_quiet(incident: PricedIncident) -> str:
    return f" It pages nobody, as {incident.muted}." if incident.muted else ""


def ending(incident: PricedIncident) -> str:
    if incident.resolved_at and incident.resolution:
        return f"{incident.resolution.replace('_', ' ')} {moment(incident.resolved_at)}"
    return "still open"


def by_urgency(incidents: Iterable[PricedIncident]) -> list[PricedIncident]:
    return sorted(incidents, key=lambda each: (-each.severity.rank, -each.wasted_usd))


def verdict(alerts: Sequence[PricedIncident], currency: str) -> str:
    lost = sum((alert.wasted_usd for alert in alerts), Decimal(0))
    cost = f", which cost an estimated {money(lost, currency)}" if lost else ""
    return f"{counted(len(alerts), 'alert')}{cost}." if alerts else "No alerts."


def unchecked_by_need(analysis: "Analysis") -> dict[str, list[str]]:
    kinds: dict[str, list[str]] = {}
    for kind, need in analysis.not_checked.items():
        kinds.setdefault(need, []).append(kind)
    return kinds


def print_analysis(console: Console, analysis: "Analysis", span_ms: tuple[int, int]) -> None:
    say(console, what_was_read(analysis, span_ms))
    if analysis.gaps:
        say(console, (describe_gaps(analysis.gaps), "yellow"))
    console.print()
    alerts = [incident for incident in analysis.incidents if incident.is_alert]
    for alert in by_urgency(alerts):
        print_incident(
            console,
            alert,
            [other for other in analysis.incidents if other.caused_by == alert.id],
            analysis.docs[alert.kind],
        )
    notes = [each for each in analysis.incidents if not each.is_alert and each.caused_by is None]
    if notes:
        say(console, ("For information", "bold"))
        for note in sorted(notes, key=lambda note: -note.wasted_usd)[:_SHOWN_NOTES]:
            text = f"{note.summary}{_about(note)}{why_quiet(note)} {note.action}"
            say(console, (f"{note.kind}: ", "cyan"), text, indent=2)
        if len(notes) > _SHOWN_NOTES:
            say(console, f"and {len(notes) - _SHOWN_NOTES:,} more, which --json lists", indent=2)
        for kind in sorted({note.kind for note in notes}):
            print_link(console, analysis.docs[kind])
        console.print()
    if analysis.cost.gpu_hours:
        goodput = analysis.goodput_details, analysis.goodput_details.by_workload
        print_cost(
            console, analysis.cost, analysis.cost_by_workload, "Workload", _SHOWN_WORKLOADS, goodput=goodput
        )
        models = {gpu.model or "" for gpu in analysis.gpus}
        if analysis.cost.unpriced_gpu_hours and models <= {"", UNNAMED_AMD_MODEL}:
            example = "MI300X" if any(models) else "H100"
            say(console, f"The recording names no GPU model; pass one, as in --gpu-model {example}.")
        console.print()
    for need, kinds in unchecked_by_need(analysis).items():
        say(console, (f"Not checked, for lack of {need}: {listed(kinds, len(kinds))}.", "dim"))
    say(console, (verdict(alerts, analysis.cost.currency), "bold" if alerts else "bold green"))


def what_was_read(analysis: "Analysis", span_ms: tuple[int, int]) -> str:
    parts = []
    if analysis.samples:
        nodes = counted(len({gpu.node for gpu in analysis.gpus}), "node")
        parts.append(
            f"{counted(analysis.samples, 'sample')} of {counted(len(analysis.gpus), 'GPU')} on {nodes}"
        )
    if not any(vendor.has_xids for vendor in analysis.vendors):
        parts += ["the kernel's log"] * ("logged_fault" not in analysis.not_checked)
    elif "xid" not in analysis.not_checked:
        parts.append(counted(sum(xid.count for xid in analysis.xids), "Xid line"))
    first_ms, last_ms = span_ms
    period = (
        f", over {duration((last_ms - first_ms) / 1000)} from {moment(to_datetime(first_ms))}"
        if last_ms
        else ""
    )
    skipped = f" Skipped {counted(analysis.skipped_lines, 'line')}." if analysis.skipped_lines else ""
    zone = " Times are UTC." if is_dated(to_datetime(last_ms)) else ""
    return f"Read {' and '.join(parts) or 'no GPU samples'}{period}.{skipped}{zone}"


def describe_gaps(gaps: Sequence["Gap"]) -> str:
    longest = max(gaps, key=lambda gap: gap.seconds)
    gap_text = f"{duration(longest.seconds)} with no readings from {longest.place}"
    lead = "The data has a gap of" if len(gaps) == 1 else f"The data has {len(gaps):,} gaps. The longest is"
    return f"{lead} {gap_text}, between {moment(longest.since)} and {moment(longest.until)}."


def print_incident_table(
    console: Console, incidents: Sequence[PricedIncident], remarks: Mapping[str, str] | None = None
) -> None:
    """Two rows an incident, so that its summary stays whole on a narrow terminal. `remarks` are by id."""
    kind_width = max(len(incident.kind) for incident in incidents)
    heading = f"{'Id':<16}  {'Opened (UTC)':<16}  {'Severity':<8}  {'Kind':<{kind_width}}  {'Est. loss':>10}"
    say(console, (heading, "bold"))
    for incident in incidents:
        say(
            console,
            (f"{incident.id:<16}", "dim"),
            f"  {moment(incident.opened_at)[:16]:<16}  ",
            (f"{incident.severity:<8}", SEVERITY_STYLES[incident.severity]),
            f"  {incident.kind:<{kind_width}}  {money(incident.wasted_usd, incident.currency):>10}",
        )
        state = (incident.resolution or "open").replace("_", " ")
        if incident.handling and (incident.resolution or "manual") in ("manual", "false_positive"):
            state = f"{incident.handling.action.replace('_', ' ')} by {incident.handling.by}"
        state = ", ".join(filter(None, [state, (remarks or {}).get(incident.id)]))
        relation = "A symptom of" if is_symptom(incident) else "The same fault as"
        why = f" {relation} {incident.caused_by}." if incident.caused_by else why_quiet(incident)
        say(console, (f"[{incident.cluster}, {state}] ", "dim"), incident.summary, why, indent=2)
        if incident.is_alert and not incident.resolved_at:
            say(console, ("Do: ", "bold"), incident.action, indent=2)
