"""The page's charts, gaps and prices, compared with the file that it was made from."""

import re

import numpy as np
import pytest

from schemas.events import Samples, Timed, as_recording
from schemas.wire import encode_message
from tests.support.browser import chromium
from tests.support.commands import analyze, run
from tests.support.gpu_moves import card, lists
from tests.support.html_report import parsed, part, text_of
from tests.support.scenarios import IDLE, Scenario, at_minute, minute_of, records
from warpvane.reports.gaps import GapFinder


@pytest.fixture
def report(write):
    def report(*arguments):
        done = run("analyze", *arguments, "--html", file := write("", "report.html"))
        assert done.returncode == 0, done.stderr
        return parsed(file.read_text("utf-8"))

    return report


def lines_of(figure):
    """By the legend's names, runs of the minute after 09:00 and the value, as read off the axes."""
    labels = list(figure.iter("text"))
    times = [(float(o.get("x")[:-1]), *map(int, o.text.split(":"))) for o in labels if ":" in o.text]
    minute = np.poly1d(np.polyfit([x for x, *_ in times], [60 * (h - 9) + m for _, h, m in times], 1))
    ticks = [(float(o.get("y")) - 4, float(o.text.replace(",", ""))) for o in labels if ":" not in o.text]
    value = np.poly1d(np.polyfit(*zip(*ticks, strict=True), 1))
    paths = {each.get("class"): each.get("d") for each in figure.iter("path")}
    return {
        text_of(key): [
            [(minute(float(x)), value(float(y))) for x, y in re.findall(r"([\d.]+),([\d.]+)", run)]
            for run in paths[css_class].split("M")[1:]
        ]
        for key in figure.iter("li")
        if (css_class := key.find(".//line").get("class")) in paths
    }


@pytest.mark.parametrize(
    ("every_s", "caption"),
    [(5, "5 s, averaged over"), (45, "45 s;"), (60, "1 min;"), (90, "90 s;"), (300, "5 min;")],
)
def test_a_chart_is_one_line_of_the_files_readings_over_the_whole_incident(every_s, caption, report, write):
    scenario = Scenario(130, 1, every_s).set(20, 110, **IDLE)
    (figure,) = report(write(scenario.csv(workload=True))).iter("figure")
    assert f"Utilisation (%) read every {caption}" in text_of(figure)
    assert "A blank stretch" not in text_of(figure)
    ((minutes, values),) = (np.array(each).T for each in lines_of(figure)["GPU 0 on local"])
    assert (minutes[0] < 15, minutes[-1] > 115) == (True, True)
    assert np.diff(minutes).max() < max(every_s / 60, 0.6) + 0.1
    expected = np.where((minutes > 19.9) & (minutes < 109.9), 0, 99)
    # A mean may straddle either edge.
    assert np.count_nonzero(abs(values - expected) > 1) <= 2 * (every_s == 5)


def test_each_gpu_has_its_own_line_and_figures(report, write):
    scenario = Scenario(70, every_s=30).set(10, gpus=[0], steady=True, sm_clock_mhz=1400, power_w=500)
    scenario.set(30, gpus=[2], steady=True, sm_clock_mhz=700, power_w=300).silent(50, 55)
    (article,) = part(report(write(scenario.csv(workload=True))), "alerts").iter("article")
    lines = lines_of(article.find(".//figure"))
    assert list(lines) == ["GPU 0 on local", "GPU 2 on local", "Mean of GPUs 1 and 3 on local"]
    for (before, after), gpus in zip(lines.values(), ([0], [2], [1, 3]), strict=True):
        assert (before[-1][0], after[0][0]) == pytest.approx((49.5, 55), abs=0.05)
        for minute, mhz in before + after:
            assert mhz == pytest.approx(
                scenario.values["sm_clock_mhz"][round(2 * minute), gpus].mean(), abs=2
            )
    assert "A blank stretch" in text_of(article)
    first, second = map(text_of, article.findall(".//ul[@class='symptoms']/li"))
    assert ("Clock 1,400 MHz" in first, "Clock 700 MHz" in second) == (True, True)
    assert text_of(article).count("Clock 700 MHz") == 1


def test_json_lines_are_charted_too(report, write):
    log = records(Scenario(45, 1, 60).set(5, **IDLE))[:-1]
    lines = b"".join(b'{"time_ms":%d,"message":%b}\n' % (at_ms, encode_message(each)) for at_ms, each in log)
    (figure,) = report(write(lines, "node.jsonl")).iter("figure")
    assert [len(run) for run in lines_of(figure)["GPU 0 on n1"]] == [46]


def test_a_gap_is_shown_in_the_terminal_the_json_and_a_page_that_fits_a_phone(report, write, tmp_path):
    table = write(Scenario(900, 2, 60).silent(20.5, 860).csv())
    sentence = (
        "a gap of 14 h with no readings from local, between 2026-03-02 09:20:00 and 2026-03-02 23:20:00."
    )
    assert sentence in run("analyze", table).stdout
    result = analyze(table, "--price", 1)
    gap = {"node": "local", "gpus": [], "since": "2026-03-02T09:20:00Z", "until": "2026-03-02T23:20:00Z"}
    assert (result["gaps"], round(result["cost"]["unmeasured_usd"])) == ([gap], 2 * 14)
    assert "local 2026-03-02 09:20:00 2026-03-02 23:20:00 14 h" in text_of(part(report(table), "gaps"))
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto((tmp_path / "report.html").as_uri())
        assert sentence in page.locator(".verdict").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def gaps_in(log):
    finder = GapFinder()
    assert list(finder.watching(log)) == log
    return [(each.place, minute_of(each.since), minute_of(each.until)) for each in finder.gaps()]


def test_gaps_are_each_nodes_and_each_gpus_own():
    some = Scenario(30, node="a", every_s=30).without_row(5, 10, [1, 2]).without_row(20, 99, [3])
    one_missed = Scenario(30, node="b", every_s=300).silent(10, 11)
    whole = Scenario(30, node="c").silent(12, 15)
    assert gaps_in(records(some, one_missed, whole)) == [
        ("GPUs 1 and 2 on a", 4.5, 10),
        ("c", pytest.approx(12 - 1 / 6), 15),
        ("GPU 3 on a", 19.5, 30),
    ]


def test_a_card_that_was_replaced_leaves_no_gap():
    events = []
    for minute in range(20):
        there = card("old" if minute < 5 else "new")
        events += [
            lists(minute, "n", there),
            Timed(at_minute(minute), Samples("n", 60_000, (there.id,), (), [])),
        ]
    assert gaps_in(list(as_recording(events, "test"))) == []


def test_each_price_says_whose_it_is(report, write):
    files = []
    for node, model in {"a": "H100", "b": "L40S", "c": "Mystery"}.items():
        table = Scenario(30, 2, 60).csv().replace("NVIDIA H100 80GB HBM3", model)
        files.append(write(table, f"{node}.csv"))
    prices = text_of(part(report(*files, "--price", "H100=2.125"), "cost"))
    assert "H100 $2.125 1.00 The sender's own price" in prices
    assert "L40S $1.861 1.00 Warpvane's default: AWS on-demand, 2026-07-20" in prices
    assert "Mystery $1.00 1.00 Warpvane's fallback" in prices
    assert "at $2.125 each." in text_of(part(report(files[0], "--price", "H100=2.125"), "cost"))
    used = analyze(*files, "--price", "H100=2.125")
    total = sum(each["usd_per_hour"] * each["gpu_hours"] for each in used["prices"])
    assert total == pytest.approx(used["cost"]["total_usd"])
