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
from schemas.events import GpuInfo
from schemas.incidents import SEVERITIES, PricedIncident
from schemas.text import counted, listed
from sinks.prices import money
from warpvane.analysis import Analysis
from warpvane.html_report.charts import TimeAxis, lanes_chart
from warpvane.html_report.cost import cost_section
from warpvane.html_report.hardware import Inventory, gpu_section, xid_section
from warpvane.html_report.incidents import anchor, incident_card, incident_table, lane, place
from warpvane.html_report.markup import GLYPHS, Part, left_out, prose, section, table, tag, title
from warpvane.reports import by_urgency, unchecked_by_need, verdict, what_was_read

# How many get a card with charts. The next ones get a row each.
MAX_ALERT_CARDS, MAX_INFO_CARDS, MAX_ROWS = 50, 10, 200
MAX_SOURCES = MAX_NOTES = 100


def render_report(
    analysis: Analysis,
    span_ms: tuple[int, int],
    sources: Sequence[str],
    notes: Sequence[str],
    infos: Iterable[tuple[str, GpuInfo]] = (),
) -> str:
    """`sources` name what was read, `notes` are the reader's warnings, and `infos` each node's cards."""
    causes = by_urgency(each for each in analysis.incidents if each.caused_by is None)
    alerts = [each for each in causes if each.is_alert]
    symptoms: dict[str | None, list[PricedIncident]] = defaultdict(list)
    for each in analysis.incidents:
        symptoms[each.caused_by].append(each)
    inventory, data_end = Inventory(analysis.gpus, infos), to_datetime(span_ms[1])

    def listing(heading: str, incidents: Sequence[PricedIncident], most_cards: int, id: str) -> Part:
        cards = [
            incident_card(each, symptoms[each.id], inventory, analysis.docs.get(each.kind, ""), data_end)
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
        listing("For information", [each for each in causes if not each.is_alert], MAX_INFO_CARDS, "info"),
        gpu_section(analysis, inventory, alerts),
        _unchecked_section(analysis),
        _reading_section(sources, notes),
    ]
    sections = [each for each in found if isinstance(each, Element)]
    links = (tag("a", each[0].text, href=f"#{each.get('id')}") for each in sections)
    read = listed(sources, 2)
    body = tag(
        "body",
        tag("header.top", tag("p", tag("b", "Warpvane"), read and f" report on {read}"), tag("nav", *links)),
        tag("main", _verdict(analysis, span_ms, alerts, len(causes) - len(alerts)), *sections),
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
        tag("p.tags", *tags),
        *_timeline(alerts, span_ms),
    )


def _timeline(alerts: Sequence[PricedIncident], span_ms: tuple[int, int]) -> list[Part]:
    if not alerts:
        return []
    first, last = map(to_datetime, span_ms)
    lanes = []
    for alert in alerts[:MAX_ALERT_CARDS]:
        glyph = tag(f"span.{alert.severity}", GLYPHS[alert.severity], title=alert.severity)
        label = tag(
            "a", glyph, f" {title(alert.kind)} ", tag("span.muted", place(alert)), href=f"#{anchor(alert)}"
        )
        lanes.append(lane(alert, label, last))
    axis = TimeAxis.around([first, last, *(at for each in lanes for at in (each.start, each.end))])
    key = "Each bar runs from when the trouble began to its end, and the dot is when it was known."
    shown = f" These are the {MAX_ALERT_CARDS} most pressing." * (len(alerts) > MAX_ALERT_CARDS)
    return [lanes_chart(lanes, axis), tag("p.muted", key, shown)]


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
