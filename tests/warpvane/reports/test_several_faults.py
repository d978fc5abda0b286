"""Whoever reads an incident sees each GPU's own fault, and nothing of another project's."""

import io
import re
from contextlib import closing
from datetime import timedelta

import pytest
from msgspec.structs import replace
from rich.console import Console

from schemas.incidents import Change, Incident
from schemas.usage import FleetUsage
from sinks.database import tables
from sinks.database.connection import Database
from sinks.ledger.prices import Prices
from tests.support.commands import run
from tests.support.dashboard_fleet import END_MS, PRICES, gpu_id, serving
from tests.support.multi_fault_alert import (
    ALERT,
    BEGAN,
    BRAKED,
    LOCKED,
    OURS,
    SECRET,
    alert,
    incident,
    store_faults,
)
from warpvane.control.extender.scores import CRITICAL, NEUTRAL, WARNING, GpuRequest, Scores
from warpvane.reports.html.hardware import Inventory
from warpvane.reports.html.incidents import incident_card
from warpvane.reports.html.rendering import TEMPLATES
from warpvane.reports.terminal import IncidentFeed, print_incident
from warpvane.web.settings import Token, WebSettings

TOKEN = "alpha" * 5


@pytest.fixture
def as_alpha(write):
    return WebSettings(tokens=(Token("a", str(write(TOKEN)), "operator", "alpha"),))


def test_explain_and_both_reports_give_each_remedy_and_the_count(dashboard_db_url):
    console = Console(file=io.StringIO(), width=500)
    print_incident(console, alert())
    explained = run("incidents", "explain", ALERT, "--database", store_faults(dashboard_db_url)).stdout
    macros = TEMPLATES.get_template("incidents.html").module
    card = macros.incident_card(incident_card(alert(), [], Inventory([], []), "", BEGAN))
    for text in console.file.getvalue(), explained, card:
        for expected in "GPU 1 on hot-1", "Check the power supplies.", "Check its fans.", "5 times since":
            assert expected in text
    assert "sm_clock_mhz 600" in explained
    assert "a new fault: GPU 1 on hot-1" in explained


def test_the_terminal_prints_a_later_fault_and_no_quiet_return():
    console = Console(file=io.StringIO(), width=500)
    feed = IncidentFeed(console, Prices(PRICES))
    quiet = incident(LOCKED, muted="it has only just come back", returned_at=BEGAN)
    for each in quiet, incident(LOCKED), incident(LOCKED), incident(LOCKED, BRAKED):
        fields = {name: getattr(each, name) for name in Incident.__struct_fields__}
        feed.show(Change("changed", Incident(**fields)))
    assert console.file.getvalue().count("WARNING throttling") == 2


def test_the_terminal_calls_only_a_recovery_resolved():
    console = Console(file=io.StringIO(), width=500)
    feed = IncidentFeed(console, Prices(PRICES))
    fields = {name: getattr(incident(LOCKED), name) for name in Incident.__struct_fields__}
    for resolution in "recovered", "run_ended", "unwatched":
        feed.show(Change("opened", Incident(**fields)))
        feed.show(Change("resolved", Incident(**fields | {"resolved_at": BEGAN, "resolution": resolution})))
    assert re.findall("(?m)^(RESOLVED|CLOSED) ", console.file.getvalue()) == ["RESOLVED", "CLOSED", "CLOSED"]


def test_a_cards_page_and_export_have_its_own_fault(dashboard_db_url):
    card = {"cluster": "prod", "node": "hot-1", "id": gpu_id("hot-1", 1)}
    with serving(store_faults(dashboard_db_url)) as client:
        (own,) = [each for each in client.api("/gpu", **card)["incidents"] if each["id"] == ALERT]
        report = client.get("/api/v1/gpu/report", params=card).text
    assert (own["summary"], own["action"]) == (BRAKED.summary, BRAKED.action)
    assert "14:17:00 to now: critical throttling, cause power brake; sm_clock_mhz 600" in report
    assert "locked clock" not in report


def test_a_project_learns_nothing_of_another_through_faults(dashboard_db_url, as_alpha):
    with serving(store_faults(dashboard_db_url), web=as_alpha) as client:
        client.headers["authorization"] = f"Bearer {TOKEN}"
        answers = [
            client.api("/incidents"),
            client.api(f"/incidents/{ALERT}"),
            client.api(f"/incidents/{OURS}"),
            client.api("/gpu", cluster="prod", node="hot-1", id=0),
            client.post(f"/api/v1/incidents/{ALERT}/handling", json={"action": "acknowledged"}).json(),
        ]
    for answer in map(str, answers):
        assert "Unlock its clocks." in answer
        assert "secret" not in answer
        assert "sliced-1" not in answer


def test_work_that_a_fault_hit_before_its_node_changed_project_is_hidden(dashboard_db_url, as_alpha):
    store_faults(dashboard_db_url, faults=(replace(LOCKED, **SECRET), replace(BRAKED, workload="ours")))
    with closing(Database(dashboard_db_url)) as database, database.transaction() as connection:
        connection.execute(tables.pool_changes.delete())
        for minutes, pool in (-1, "shared"), (2, "train"):
            move = {"changed_at": BEGAN + timedelta(minutes=minutes), "holdings": [[pool, "", "H100", 2]]}
            place = {"cluster": "prod", "node": "hot-1", "stored_at": BEGAN}
            connection.execute(tables.pool_changes.insert().values(move | place))
    with serving(dashboard_db_url, web=as_alpha) as client:
        client.headers["authorization"] = f"Bearer {TOKEN}"
        assert [each["workload"] for each in client.api(f"/incidents/{ALERT}")["incident"]["faults"]] == [
            "ours"
        ]


@pytest.mark.parametrize(
    ("changes", "marked"),
    [
        ({}, [0, 1]),
        ({"faults": (replace(LOCKED, resolved_at=BEGAN), BRAKED)}, [1]),
        ({"cleared_at": BEGAN}, []),
    ],
)
def test_only_a_gpu_that_is_faulty_now_is_marked(dashboard_db_url, changes, marked):
    with serving(store_faults(dashboard_db_url, **changes)) as client:
        gpus = client.items("/gpus", q="hot-1")
    assert sorted(o["index"] for o in gpus if ALERT in [mark["id"] for mark in o["incidents"]]) == marked


def test_the_scheduler_is_steered_by_the_faults_that_are_there_now():
    def score(**changes):
        return Scores(FleetUsage("prod", END_MS, END_MS, END_MS, ()), [alert(**changes)], 300).of(
            "hot-1", GpuRequest(1)
        )

    locked, braked = (replace(each, resolved_at=BEGAN) for each in (LOCKED, BRAKED))
    assert (score(), score(faults=(LOCKED, braked)), score(faults=(locked, braked))) == (
        CRITICAL,
        WARNING,
        NEUTRAL,
    )
    assert score(faults=(locked, braked), cleared_at=BEGAN) == WARNING
