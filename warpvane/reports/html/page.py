"""The whole page: the verdict first, then what supports it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from schemas.clock import to_datetime
from schemas.events import GpuInfo, Record
from schemas.incidents import SEVERITIES, PricedIncident
from schemas.text import duration
from schemas.vendors import NVIDIA
from warpvane.reports.analysis import Analysis
from warpvane.reports.gaps import Gap
from warpvane.reports.html.charts import Lane, LanesChart
from warpvane.reports.html.cost import cost_section
from warpvane.reports.html.goodput import goodput_section
from warpvane.reports.html.hardware import Inventory, gpu_section, xid_table
from warpvane.reports.html.incidents import Card, charted, incident_card, incident_table, lane, place
from warpvane.reports.html.readings import read_panels
from warpvane.reports.html.rendering import TEMPLATES, page_frame
from warpvane.reports.html.tables import Table
from warpvane.reports.html.wording import anchor, in_words
from warpvane.reports.terminal import (
    by_urgency,
    describe_gaps,
    moment,
    unchecked_by_need,
    verdict,
    what_was_read,
)
from warpvane.web.views.vendor_report import also_wanted

# How many get a card with charts. The next ones get a row each.
MAX_ALERT_CARDS, MAX_INFO_CARDS = 50, 10
MAX_SOURCES = MAX_NOTES = 100
MAX_GAPS, _GAP_LANES = 50, 3


def render_report(
    analysis: Analysis,
    span_ms: tuple[int, int],
    sources: Sequence[str],
    notes: Sequence[str],
    infos: Iterable[tuple[str, GpuInfo]] = (),
    records: Iterable[Record] = (),
) -> str:
    """`sources` name what was read, `notes` are the reader's warnings, and `infos` each node's cards.

    `records` are the recording once more, for the charts.
    """
    causes = by_urgency(each for each in analysis.incidents if each.caused_by is None)
    alerts = [each for each in causes if each.is_alert]
    symptoms: dict[str | None, list[PricedIncident]] = defaultdict(list)
    for each in analysis.incidents:
        symptoms[each.caused_by].append(each)
    inventory, data_end = Inventory(analysis.gpus, infos), to_datetime(span_ms[1])
    noted = [each for each in causes if not each.is_alert]
    carded = [*alerts[:MAX_ALERT_CARDS], *noted[:MAX_INFO_CARDS]]
    panels = read_panels(
        [o for each in carded for o in (each, *charted(symptoms[each.id]))], records, span_ms
    )

    def card(incident: PricedIncident) -> Card:
        docs_url = analysis.docs.get(incident.kind, "")
        return incident_card(incident, symptoms[incident.id], inventory, docs_url, data_end, panels)

    counts = Counter(alert.severity for alert in alerts)
    notes = list(dict.fromkeys(notes))
    page = TEMPLATES.get_template("page.html").render(
        analysis=analysis,
        verdict=verdict(alerts, analysis.cost.currency),
        alerts=alerts,
        alert_counts={each: counts[each] for each in reversed(SEVERITIES) if counts[each]},
        info_count=len(noted),
        what_was_read=what_was_read(analysis, span_ms),
        gap_warning=describe_gaps(analysis.gaps) if analysis.gaps else None,
        timeline=_timeline(alerts[:MAX_ALERT_CARDS], analysis.gaps, span_ms),
        alert_cards=list(map(card, alerts[:MAX_ALERT_CARDS])),
        other_alerts=incident_table(alerts[MAX_ALERT_CARDS:]),
        info_cards=list(map(card, noted[:MAX_INFO_CARDS])),
        other_info=incident_table(noted[MAX_INFO_CARDS:]),
        xids=xid_table(analysis),
        also_wanted=also_wanted(NVIDIA),
        goodput=goodput_section(analysis.goodput_details),
        cost=cost_section(analysis),
        gpus=gpu_section(analysis, inventory, [o for each in alerts for o in (each, *symptoms[each.id])]),
        gaps=_gap_table(analysis.gaps),
        unchecked=_unchecked_table(analysis),
        sources=sources,
        max_sources=MAX_SOURCES,
        notes=[_without_folders(each, sources) for each in notes[:MAX_NOTES]],
        notes_left_out=len(notes[MAX_NOTES:]),
        **page_frame(),
    )
    return f"{page}\n"


def _timeline(alerts: Sequence[PricedIncident], gaps: Sequence[Gap], span_ms: tuple[int, int]) -> LanesChart:
    first, last = map(to_datetime, span_ms)
    lanes = [
        lane(alert, in_words(alert.title), last)._replace(place=place(alert), anchor=anchor(alert))
        for alert in alerts
    ]
    lanes += (
        Lane("No readings", "info", gap.since, None, gap.until, gap.place, anchor="gaps")
        for gap in _longest(gaps, _GAP_LANES)
    )
    return LanesChart.of(lanes, first, last)


def _longest(gaps: Sequence[Gap], most: int) -> list[Gap]:
    """In order of time."""
    return sorted(sorted(gaps, key=lambda gap: -gap.seconds)[:most], key=lambda gap: gap.since)


def _gap_table(gaps: Sequence[Gap]) -> Table:
    rows = [
        {
            "Where": gap.place,
            "From": moment(gap.since),
            "Until": moment(gap.until),
            "Length": duration(gap.seconds),
        }
        for gap in _longest(gaps, MAX_GAPS)
    ]
    return Table(rows, len(gaps) - len(rows))


def _unchecked_table(analysis: Analysis) -> Table:
    needs = unchecked_by_need(analysis).items()
    return Table([{"Kind": ", ".join(map(in_words, kinds)), "For lack of": need} for need, kinds in needs])


def _without_folders(note: str, sources: Sequence[str]) -> str:
    """The page is sent on, and a path may name its sender or a customer."""
    names = "|".join(re.escape(each) for each in sources if f"/{each}" in note)
    return re.sub(rf"(^/[^:]*|(?<!\S)\S*)/(?=({names})(?![\w-]))", "", note) if names else note
