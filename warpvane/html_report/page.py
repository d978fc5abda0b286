"""The whole page: the verdict first, then what supports it."""

import base64
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from schemas.clock import to_datetime
from schemas.events import GpuInfo, Record
from schemas.incidents import SEVERITIES, PricedIncident
from schemas.text import counted, duration, listed
from sinks.prices import money
from warpvane.analysis import Analysis
from warpvane.gaps import Gap
from warpvane.html_report.charts import Lane, TimeAxis, lanes_chart
from warpvane.html_report.cost import cost_section
from warpvane.html_report.hardware import Inventory, gpu_section, xid_section
from warpvane.html_report.incidents import anchor, charted, incident_card, incident_table, lane, place
from warpvane.html_report.markup import GLYPHS, Part, left_out, prose, section, table, tag, title
from warpvane.html_report.readings import read_panels
from warpvane.reports import by_urgency, describe_gaps, moment, unchecked_by_need, verdict, what_was_read

# How many get a card with charts. The next ones get a row each.
MAX_ALERT_CARDS, MAX_INFO_CARDS, MAX_ROWS = 50, 10, 200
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

    def listing(heading: str, incidents: Sequence[PricedIncident], most_cards: int, id: str) -> Part:
        cards = [
            incident_card(
                each, symptoms[each.id], inventory, analysis.docs.get(each.kind, ""), data_end, panels
            )
            for each in incidents[:most_cards]
        ]
        if rest := incidents[most_cards:]:
            rows = incident_table(rest[:MAX_ROWS])
            cards.append(tag("div.panel", tag("h3", "The rest"), rows, left_out(len(rest), MAX_ROWS)))
        return section(heading, *cards, id=id) if cards else None

    found = [
        listing("Alerts", alerts, MAX_ALERT_CARDS, "alerts"),
        xid_section(analysis),
        cost_section(analysis),
        listing("For information", noted, MAX_INFO_CARDS, "info"),
        gpu_section(analysis, inventory, [o for each in alerts for o in (each, *symptoms[each.id])]),
        _gap_section(analysis.gaps),
        _unchecked_section(analysis),
        _reading_section(sources, notes),
    ]
    sections = [each for each in found if isinstance(each, Element)]
    links = (tag("a", each[0].text, href=f"#{each.get('id')}") for each in sections)
    read = listed(sources, 2)
    body = tag(
        "body",
        tag("header.top", tag("p", tag("b", "Warpvane"), read and f" report on {read}"), tag("nav", *links)),
        tag("main", _verdict(analysis, span_ms, alerts, len(noted)), *sections),
        tag("footer.muted", f"Written by Warpvane {version('warpvane')}."),
    )
    head = _head(f"{verdict(alerts, analysis.cost.currency)} Warpvane report{read and f' on {read}'}")
    return f"<!doctype html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}\n"


def _head(page_title: str) -> Element:
    sheets = ("web/static/css/theme.css", "html_report/report.css")
    css = "".join(files("warpvane").joinpath(each).read_text("utf-8") for each in sheets)
    style = tag("style")
    # On one line, so that its hash still holds after mail or git has changed the line endings.
    style.text = " ".join(re.sub(r"(?s)/\*.*?\*/", "", css).split())
    digest = base64.b64encode(hashlib.sha256(style.text.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", page_title),
        style,
    )


def _verdict(
    analysis: Analysis, span_ms: tuple[int, int], alerts: Sequence[PricedIncident], info_count: int
) -> Element:
    tone = alerts[0].severity if alerts else "good"
    counts = Counter(alert.severity for alert in alerts)
    tags = [
        tag(f"a.tag.{each}", f"{GLYPHS[each]} {counts[each]:,} {each}", href="#alerts")
        for each in reversed(SEVERITIES)
        if counts[each]
    ]
    if info_count:
        tags.append(tag("a.tag", f"{info_count:,} for information", href="#info"))
    if analysis.cost.gpu_hours:
        total = money(analysis.cost.total_usd, analysis.cost.currency)
        fallback = ", with the fallback price" * bool(analysis.cost.unpriced_gpu_hours)
        tags.append(tag("a.tag", f"{total} of GPU time{fallback}", href="#cost"))
    if analysis.gaps:
        tags.append(tag("a.tag", counted(len(analysis.gaps), "gap"), href="#gaps"))
    if analysis.not_checked:
        tags.append(
            tag("a.tag", f"{counted(len(analysis.not_checked), 'kind')} not checked", href="#unchecked")
        )
    return tag(
        f"section.panel.verdict.{tone}",
        tag("h1", verdict(alerts, analysis.cost.currency)),
        tag("p.statement", "The most pressing: " * (len(alerts) > 1), *prose(alerts[0].summary))
        if alerts
        else None,
        tag("p.muted", what_was_read(analysis, span_ms)),
        tag("p.caution", describe_gaps(analysis.gaps)) if analysis.gaps else None,
        tag("p.tags", *tags),
        *_timeline(alerts, analysis.gaps, span_ms),
    )


def _timeline(alerts: Sequence[PricedIncident], gaps: Sequence[Gap], span_ms: tuple[int, int]) -> list[Part]:
    if not (alerts or gaps):
        return []
    first, last = map(to_datetime, span_ms)
    lanes = []
    for alert in alerts[:MAX_ALERT_CARDS]:
        glyph = tag(f"span.{alert.severity}", GLYPHS[alert.severity], title=alert.severity)
        label = tag(
            "a", glyph, f" {title(alert.kind)} ", tag("span.muted", place(alert)), href=f"#{anchor(alert)}"
        )
        lanes.append(lane(alert, label, last))
    for gap in _longest(gaps, _GAP_LANES):
        label = tag("a", "No readings ", tag("span.muted", gap.place), href="#gaps")
        lanes.append(Lane(label, "info", gap.since, None, gap.until))
    axis = TimeAxis.around([first, last, *(at for each in lanes for at in (each.start, each.end))])
    key = "Each bar runs from when the trouble began to its end, and the dot is when it was known."
    shown = f" These are the {MAX_ALERT_CARDS} most pressing." * (len(alerts) > MAX_ALERT_CARDS)
    return [lanes_chart(lanes, axis), tag("p.muted", key, shown) if alerts else None]


def _longest(gaps: Sequence[Gap], most: int) -> list[Gap]:
    """In order of time."""
    return sorted(sorted(gaps, key=lambda gap: -gap.seconds)[:most], key=lambda gap: gap.since)


def _gap_section(gaps: Sequence[Gap]) -> Element | None:
    if not gaps:
        return None
    rows = [
        [gap.place, moment(gap.since), moment(gap.until), duration(gap.seconds)]
        for gap in _longest(gaps, MAX_GAPS)
    ]
    lead = tag("p", "Nothing was read in these times, so the absence of an alert there doesn't mean health.")
    body = tag("div.narrow", table(["Where", ">From", ">Until", ">Length"], rows))
    rest = left_out(len(gaps), MAX_GAPS, "no longer than these, which `warpvane analyze --json` lists")
    return section("Gaps", tag("div.panel", lead, body, rest), id="gaps")


def _unchecked_section(analysis: Analysis) -> Element | None:
    if not analysis.not_checked:
        return None
    rows = [[", ".join(map(title, kinds)), need] for need, kinds in unchecked_by_need(analysis).items()]
    lead = tag("p", "The data can't show these, so their absence above doesn't mean health.")
    return section(
        "Not checked", tag("div.panel", lead, table(["Kind", "For lack of"], rows)), id="unchecked"
    )


def _without_folders(note: str, sources: Sequence[str]) -> str:
    """The page is sent on, and a path may name its sender or a customer."""
    names = "|".join(re.escape(each) for each in sources if f"/{each}" in note)
    return re.sub(rf"(^/[^:]*|(?<!\S)\S*)/(?=({names})(?![\w-]))", "", note) if names else note


def _reading_section(sources: Sequence[str], notes: Sequence[str]) -> Element | None:
    parts: list[Part] = []
    if sources:
        parts.append(tag("ul.bullets", *(tag("li", tag("code", each)) for each in sources[:MAX_SOURCES])))
        parts.append(left_out(len(sources), MAX_SOURCES, "also read"))
    if notes := list(dict.fromkeys(notes)):
        parts.append(tag("h3", "Notes on reading it"))
        shown = (_without_folders(each, sources) for each in notes[:MAX_NOTES])
        parts.append(tag("ul.bullets", *(tag("li", *prose(each)) for each in shown)))
        parts.append(left_out(len(notes), MAX_NOTES, "which `warpvane analyze` prints"))
    return section("What was read", tag("div.panel", *parts), id="read") if parts else None
