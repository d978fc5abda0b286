"""`incidents explain`, and what alerts and reports say beside the summary."""

import io
import json

import msgspec
import pytest
from msgspec.structs import replace
from rich.console import Console

from schemas.clock import to_datetime
from schemas.incidents import Change, GpuRef, Incident, Series, Severity
from schemas.store import Commit, Output
from sinks.database.store import SqlStore
from sinks.incidents.timeline import find_history
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.commands import analyze, refusal, run, run_json
from tests.support.database_check import play
from tests.support.scenarios import H100, Scenario, at_minute, records
from warpvane.reports import explanation, terminal

PAGE = "https://wiki.example/gpus/detectors"


def at(minute):
    return to_datetime(at_minute(minute))


OPENED = Incident(
    id="abc1230000000000",
    cluster="test",
    kind="memory_left_behind",
    subject="n1/0",
    severity=Severity.WARNING,
    namespace="ml",
    workload="[bold]train",
    gpus=(GpuRef("n1", 0),),
    started_at=at(0),
    opened_at=at(5),
    alerted_at=at(5),
    updated_at=at(5),
    summary="GPU 0 on n1 is in trouble. " * 4,
    action="Look at it.",
    evidence=(
        Series("its clock", "MHz", at(5), 30, (1900, 1900, None, 1200)),
        Series("its peers' clock", "MHz", at(5), 30, (1900, 1890, 1900, 1900)),
        Series("power", "W", at(5), 30, (600.0,) * 240),
        Series("heat", "°C", at(5), 30, (None,)),
    ),
    reference="the job's 7 other GPUs",
    coverage={"sm_clock_mhz": 1.0, "power_w": 0.25},
    settings={"hold_s": 300.0, "min_shortfall": 0.1, "severity": "critical"},
    overrides=("namespace ml: hold_s = 300",),
    blocked_gpus=8,
    lost_gpu_hours={H100: 2.0},
    losing_gpus={H100: 1.0},
)
WORSE = replace(OPENED, revision=1, severity=Severity.CRITICAL, updated_at=at(20))
SYMPTOM = replace(
    OPENED, id="abc9990000000000", kind="imbalance", caused_by=OPENED.id, opened_at=at(8), updated_at=at(8)
)


@pytest.fixture
def stored(database, database_url, monkeypatch):
    monkeypatch.setenv("WARPVANE_DATABASE_URL", database_url)
    monkeypatch.setenv("WARPVANE_NOTIFY_PUBLISH_ANOMALIES", "false")
    store = SqlStore(database, Prices(PriceSettings()))
    changes = [Change("opened", OPENED), Change("opened", SYMPTOM), Change("changed", WORSE)]
    output = Output(changes, {change.incident.id: change.incident for change in changes})
    store.commit(Commit("test", store.claim("test").epoch, 0, 1, None, output, [], None))
    return store


def deliver(*flags):
    assert run("notify", "--drain", *flags).returncode == 0


def test_every_field_comes_back(stored):
    assert sorted(stored.claim("test").open_incidents, key=lambda each: each.id) == [WORSE, SYMPTOM]
    result = run_json("incidents", "explain", "ABC1")
    assert msgspec.convert(result["incident"], Incident) == WORSE
    assert [each["id"] for each in result["symptoms"]] == [SYMPTOM.id]
    assert run_json("incidents", "explain", "abc9")["cause"]["id"] == OPENED.id


def test_the_page_says_it_all(stored, webhook):
    deliver("--webhook", webhook.url)
    page = run("incidents", "explain", "abc1").stdout
    for expected in (
        "CRITICAL memory_left_behind  abc1230000000000 in test, still open",
        "Do       Look at it.",
        "Blocks   8 GPUs",
        "about $13.76 so far, and $6.88 an hour while it lasts (an estimate)",
        "ml/[bold]train",
        "docs/detectors.md#memory_left_behind",
        "09:00:00  the trouble began",
        "09:05:00  opened as warning; sent to webhook",
        "09:08:00  imbalance opened",
        "09:20:00  became critical; sent to webhook",
        "its clock: 1,200 to 1,900 MHz, last 1,200\n    ██·▁\n",
        "its peers' clock: 1,890 to 1,900 MHz, last 1,900\n    ████\n",
        "heat: no readings",
        "the job's 7 other GPUs",
        "power_w       25%",
        "hold_s         300\n",
        "Override namespace ml: hold_s = 300",
    ):
        assert expected in page


def test_it_fits_eighty_columns(stored, database):
    console, history = Console(file=io.StringIO(), width=80), find_history(database, "abc1")
    explanation.print_explanation(console, explanation.explain(history, PAGE))
    terminal.print_incident_table(console, [history.incident])
    lines = console.file.getvalue().splitlines()
    assert max(map(len, lines)) <= 80
    assert any(line.startswith(OPENED.id) and line.endswith("$13.76") for line in lines)


def test_an_id_must_name_one_incident(stored, database_url, monkeypatch):
    assert f"{OPENED.id} (memory_left_behind) and {SYMPTOM.id}" in refusal("incidents", "explain", "abc")
    for prefix in ("fff", "%", "abc_", ""):
        assert "no incident's id" in refusal("incidents", "explain", prefix)
    assert len(run_json("incidents")["incidents"]) == 2
    monkeypatch.delenv("WARPVANE_DATABASE_URL")
    assert run_json("incidents", "--database", database_url, "explain", "abc1")["loss_is_estimate"]


def test_what_the_pipeline_stored_is_explained(database, database_url):
    play(
        database,
        records(Scenario(40, every_s=30).set(5, 20, [1], sm_clock_mhz=1500, power_w=520).xid(35, 79, 2)),
    )
    pages = {
        each["kind"]: run("incidents", "explain", each["id"][:10], "--database", database_url).stdout
        for each in run_json("incidents", "--database", database_url)["incidents"]
    }
    assert all(text in pages["throttling"] for text in ("GPU 1 on n1", "█", "resolved: recovered"))
    assert "09:35:00  first Xid 79" in pages["xid"]
    assert "Xid 79   1 line on GPU 2 on n1" in pages["xid"]


@pytest.mark.parametrize("page", [PAGE, "docs/detectors.md"])
def test_alerts_link_to_their_kind_and_show_what_is_blocked(stored, webhook, slack, page, monkeypatch):
    monkeypatch.setenv("WARPVANE_NOTIFY_DETECTORS_URL", page)
    deliver("--webhook", webhook.url, "--slack", slack.url)
    link = f"{page if page == PAGE else 'http://127.0.0.1:8470/docs/detectors'}#memory_left_behind"
    assert [(event["docsurl"], event["data"]["blocked_gpus"]) for event in webhook.received] == [
        (link, 8)
    ] * 2
    blocks = json.dumps(slack.received[0]["blocks"])
    assert f"<{link}|Runbook>" in blocks
    assert all(text in blocks for text in ("Blocks: 8 GPUs", "(an estimate)", f"explain {OPENED.id}"))


def test_the_report_links_by_the_setting(write, monkeypatch):
    table = write(Scenario(15, every_s=30).set(gpus=[1], sm_clock_mhz=1500, power_w=520).csv())
    monkeypatch.setenv("WARPVANE_NOTIFY_DETECTORS_URL", PAGE)
    assert analyze(table)["docs"]["throttling"] == f"{PAGE}#throttling"
    assert all(text in run("analyze", table).stdout for text in (f"{PAGE}#throttling", "(an estimate)"))
    for wrong in ("wiki", f"{PAGE}#top", f"{PAGE}|x>"):
        monkeypatch.setenv("WARPVANE_NOTIFY_DETECTORS_URL", wrong)
        assert "detectors_url" in refusal("analyze", table)
