"""The page that `analyze --html` writes."""

import re
from datetime import timedelta
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import Recording
from schemas.clock import to_datetime
from schemas.events import GpuInfo
from schemas.incidents import GpuRef, Series, Severity
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.browser import chromium
from tests.support.commands import run
from tests.support.html_report import parsed, part, text_of
from tests.support.scenarios import H100, IDLE, START_MS, Scenario, judge, records
from warpvane.finance.cost.statement import CostLine
from warpvane.reports.analysis import analyze
from warpvane.reports.html.charts import evidence_charts
from warpvane.reports.html.evidence_history import MAX_POINTS, FullEvidenceRun, SeriesHistory
from warpvane.reports.html.page import render_report
from warpvane.reports.html.rendering import TEMPLATES
from warpvane.settings.all import Settings

MARKUP = '<img src=x onerror="alert(1)"></style>&amp;'
LOG = """\
2026-03-02T09:31:00+0000 local kernel: NVRM: GPU at PCI:0000:3b:00: GPU-11111111-2222-3333-4444-555555555555
2026-03-02T09:32:00+0000 local kernel: NVRM: Xid (PCI:0000:3b:00): 48, pid=44, name=python3, <b>double bit</b>
2026-03-02T09:32:40+0000 local kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.
"""


def slow_gpu(minutes=40):
    return Scenario(minutes, every_s=30).set(10, gpus=[2], sm_clock_mhz=1400, power_w=500)


@pytest.fixture(scope="module")
def analyzed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "gpus.csv").write_text(slow_gpu().csv(workload=True))
    (folder / "kernel.log").write_text(LOG)
    recording = Recording(sorted(folder.iterdir()), ReadOptions(), print)
    return analyze(recording, recording.records(), "test", Settings())[0], recording.span_ms


@pytest.fixture(scope="module")
def throttling(analyzed):
    return next(each for each in analyzed[0].incidents if each.kind == "throttling")


def chart_of(incident, data_end):
    markup = TEMPLATES.get_template("charts.html").module.line_charts(evidence_charts(incident, (), data_end))
    return parsed(markup) if markup else None


def test_the_page_has_what_a_colleague_and_a_vendor_need(analyzed, throttling):
    page = parsed(render_report(*analyzed, ["gpus.csv", "kernel.log"], ["took `clk` for the SM clock"]))
    assert text_of(page.find(".//h1")).startswith("2 alerts, which cost an estimated $")
    lost, slow = part(page, "alerts").findall("article")
    for fact in ("GPU-11111111-2222", "Xid 48", "09:32:00", "python3, pid 44", "<b>double bit</b>"):
        assert fact in text_of(lost)
    for fact in (throttling.summary, f"local 2 {H100}", "Began 2026-03-02 09:", "SM clock (MHz)", "1,400"):
        assert fact in text_of(slow)
    assert "Xid 79 fallen off the bus local 0000:3b:00 GPU-11111111" in text_of(part(page, "xids"))
    assert "train Busy: $18.35 2.67 $18.35 $18.35" in text_of(part(page, "cost"))
    assert text_of(part(page, "gpus").find(".//tbody/tr")).startswith(f"local 2 {H100} Throttling")
    assert "Link errors pcie.link.width" in text_of(part(page, "unchecked"))
    assert "took clk for the SM clock" in text_of(part(page, "read"))
    assert {link.get("href")[1:] for link in page.iter("a")} <= {each.get("id") for each in page.iter()}


@pytest.mark.parametrize(
    ("content", "flags", "verdict", "sections"),
    [
        (Scenario(3).csv(), [], "No alerts.", ["goodput", "cost", "gpus"]),
        (Scenario(3).csv(), ["--price", 0], "No alerts.", ["goodput", "cost", "gpus"]),
        (LOG, [], "1 alert.", ["alerts", "xids"]),
        (
            "utilization.gpu,memory.used\n" + "0,9000\n" * 40,
            ["--interval", 60],
            "1 alert, which",
            ["alerts", "goodput", "cost", "gpus"],
        ),
    ],
    ids=["healthy", "free", "log alone", "no dates"],
)
def test_the_command_writes_only_the_sections_that_have_something(content, flags, verdict, sections, write):
    file = write("", "report.html")
    assert run("analyze", write(content), *flags, "--html", file).returncode == 0
    page = parsed(file.read_text("utf-8"))
    assert text_of(page.find(".//h1")).startswith(verdict)
    assert [each.get("id") for each in page.iter("section")][1:] == [*sections, "unchecked", "read"]
    assert "1970" not in text_of(page)


def test_the_page_names_the_card_and_the_prices_and_none_of_the_senders_folders(analyzed):
    gpu = analyzed[0].gpus[2]
    info = GpuInfo("2", gpu.index, gpu.uuid, serial="1650123", driver="580.105.08", vbios="96.00.74")
    notes = ["/home/acme corp/gpus.csv: read index", "took ../acme/logs/a.log for n1's, in MiB/s"]
    page = parsed(render_report(*analyzed, ["gpus.csv", "logs"], notes, [(gpu.node, info)]))
    assert "1650123 580.105.08 96.00.74" in text_of(part(page, "alerts"))
    assert "at $6.88 each." in text_of(part(page, "cost"))
    assert text_of(part(page, "read")).endswith("it gpus.csv: read index took logs/a.log for n1's, in MiB/s")


def test_an_incident_with_no_readings_has_its_course_drawn(analyzed, throttling):
    silent = replace(analyzed[0], incidents=[replace(throttling, evidence=())])
    drawn = parsed(render_report(silent, analyzed[1], [], [])).find(".//article//svg")
    assert text_of(drawn).startswith(f"From {throttling.started_at:%Y-%m-%d %H:%M:%S} to 2026-03-02 09:")


def test_a_chart_puts_readings_and_milestones_where_its_axes_say(throttling):
    start = to_datetime(START_MS)
    began, known, ended = (start + timedelta(minutes=each) for each in (1, 3, 4))
    series = Series("Load", "%", start + timedelta(minutes=4), 60, (100, 100, None, 25, 0))
    times = {"started_at": began, "alerted_at": known, "resolved_at": ended}
    chart = chart_of(replace(throttling, evidence=(series,), **times), ended)
    x = {each.text: each.get("x")[:-1] for each in chart.iter("text")}
    y = {each.text: f"{float(each.get('y')) - 4:g}" for each in chart.iter("text")}
    expected = (
        f"M{x['09:00']},{y['100']} {x['09:01']},{y['100']}h0M{x['09:03']},{y['25']} {x['09:04']},{y['0']}h0"
    )
    assert chart.find(".//path").get("d") == expected
    lines = {each.get("class"): each.get("x1") for each in chart.find(".//svg").iter("line")}
    assert (lines["began"], lines["known"]) == (f"{x['09:01']}%", f"{x['09:03']}%")
    assert lines["ended"] == f"{x['09:04']}%"
    assert "A blank stretch" in text_of(chart)
    unbroken = replace(series, values=(100, 100, 50, 25, 0))
    assert "A blank" not in text_of(chart_of(replace(throttling, evidence=(unbroken,), **times), ended))


@given(st.lists(st.none() | st.floats(width=32), min_size=1, max_size=8), st.sampled_from(["%", "MiB", ""]))
def test_any_readings_stay_inside_their_chart(throttling, values, unit):
    series = Series("Any", unit, throttling.opened_at, 30, tuple(values))
    chart = chart_of(replace(throttling, evidence=(series,)), throttling.opened_at)
    drawn = "" if chart is None else chart.find(".//path").get("d")
    points = re.findall(r"([^M ]+),([^h ]+)", drawn)
    assert len(points) == sum(each is not None and abs(each) < float("inf") for each in values)
    assert all(0 <= float(x) <= 100 and 0 <= float(y) <= 140 for x, y in points)


def test_a_large_fleets_page_is_bounded_and_says_what_it_leaves_out(analyzed, throttling):
    analysis, span_ms = analyzed
    gpus = [replace(analysis.gpus[0], node=f"n{n // 8}", index=n % 8) for n in range(4000)]
    blamed = tuple(GpuRef(gpu.node, gpu.index) for gpu in gpus[-20:])
    alerts = [replace(throttling, id=f"a{n}", wasted_usd=Decimal(n), gpus=blamed) for n in range(400)]
    symptoms = [replace(throttling, id=f"s{n}", caused_by="a399", link="symptom") for n in range(30)]
    notes = [replace(throttling, id=f"i{n}", severity=Severity.INFO) for n in range(2000)]
    large = replace(
        analysis,
        gpus=gpus,
        incidents=[*alerts, *symptoms, *notes],
        xids=[replace(analysis.xids[0], node=f"n{n}") for n in range(300)],
        cost_by_workload=[CostLine({"workload": f"w{n}"}, analysis.cost) for n in range(100)],
        cost=replace(analysis.cost, total_usd=analysis.cost.total_usd * 100),
    )
    text = render_report(large, span_ms, [f"{n}.csv" for n in range(500)], ["x" * 10**6])
    page = parsed(text)
    assert len(text) < 1_000_000
    assert text_of(page.find(".//h1")).startswith("400 alerts, which cost an estimated $79,800.00")
    dearest = page.find(".//article")
    assert dearest.get("id") == "incident-a399"
    assert part(dearest, "incident-s0") is not None
    assert re.findall(r"And (\d+) more", text_of(dearest)) == ["4", "20"]
    left_out = {"alerts": "150", "info": "1,790", "xids": "100", "cost": "75", "gpus": "3,872", "read": "400"}
    for id, count in left_out.items():
        assert f" {count} more" in text_of(part(page, id))


def test_in_a_browser_names_stay_text_and_the_page_fits_and_fetches_nothing(analyzed, write):
    analysis, span_ms = analyzed
    name = MARKUP + "w" * 200
    renamed = replace(
        analysis,
        incidents=[
            replace(each, workload=name, nodes=(name,), summary=f"{name} \ud800\u202e `")
            for each in analysis.incidents
        ],
        gpus=[replace(each, model=name) for each in analysis.gpus],
        cost_by_workload=[CostLine({"workload": name}, analysis.cost)],
        docs=dict.fromkeys(analysis.docs, "javascript:alert(1)"),
    )
    # Mail changes line endings, and the styles must still pass the content policy.
    file = write(render_report(renamed, span_ms, [name], [name]).replace("\n", "\r\n"), "report.html")
    with chromium() as browser:
        page, requests, complaints = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(file.as_uri())
        assert (requests, complaints) == ([file.as_uri()], [])
        assert name in page.title()
        assert f"{name} \ufffd\ufffd `" in page.locator("article").first.inner_text()
        assert page.locator("img, script, a:not([href^='#'])").count() == 0
        for width in (320, 830, 1400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
        inks = []
        for media, scheme in (("screen", "light"), ("screen", "dark"), ("print", "dark")):
            page.emulate_media(media=media, color_scheme=scheme)
            inks.append(page.evaluate("getComputedStyle(document.body).color"))
        assert inks[0] == inks[2] != inks[1]


def test_a_run_with_full_evidence_shows_the_onset_and_changes_nothing_else():
    scenario = slow_gpu(60).set(55, **IDLE)
    plain = judge(scenario)
    with_history = FullEvidenceRun("test", DetectionSettings()).run(records(scenario))
    assert list(with_history.ledger()) == list(plain.ledger())
    ((last,), (whole,)) = plain.incidents(), with_history.incidents()
    assert replace(whole, evidence=last.evidence) == last
    assert max(filter(None, last.evidence[0].values)) < 1500
    clocks = whole.evidence[0].values
    assert clocks[0] > 1800
    assert None not in clocks[:-1]
    assert clocks[-len(last.evidence[0].values) :][:5] == last.evidence[0].values[:5]


def test_a_long_evidence_history_is_averaged_and_keeps_its_gaps():
    def showing(until_min):
        minutes = range(until_min - 14, until_min + 1)
        values = tuple(None if 1000 < each <= 1200 else float(each) for each in minutes)
        return Series("Ramp", "", to_datetime(until_min * 60_000), 60, values)

    history = SeriesHistory(showing(15))
    for until_min in range(15, 2001, 5):
        history.slide(showing(until_min))
    whole = history.whole()
    assert len(whole.values) <= MAX_POINTS
    assert (whole.step_s, whole.until) == (480, showing(2000).until)
    assert whole.values == tuple(None if 1000 < end <= 1200 else end - 3.5 for end in range(8, 2001, 8))
