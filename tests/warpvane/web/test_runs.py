"""A run's story in `warpvane why`, the API and the workload's page."""

import json
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from unittest import mock

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from schemas.clock import HOUR_MS
from schemas.goodput import RunTime
from schemas.ledger import Account
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.retention import sweeper
from sinks.database.retention.settings import RetentionSettings
from sinks.goodput.writing import write_run_times
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.commands import refusal, run, run_json
from tests.support.dashboard_fleet import SCRIPT, serving
from tests.support.database_check import play, rows
from tests.support.pages import visiting
from tests.support.queues import pod
from tests.support.runs import ending, job_node, log_of
from tests.support.scenarios import H100, IDLE, WAITING, at_minute
from warpvane.web.settings import Token, WebSettings

TRAIN = {"cluster": "test", "namespace": "ml", "workload": "train"}


def troubled_log():
    """It is slowed by a GPU, hangs, is restarted, and is then killed for host memory."""
    scenario = job_node(62, until=55).set(12, 26, [1], sm_clock_mhz=1200, power_w=450, temperature_c=80)
    scenario.set(32, 45, [0], **WAITING).set(32, 45, [1], **IDLE)
    changes = ending(137, "OOMKilled", 55, restarts=1, exit_detail=SCRIPT)
    changes[45] = [replace(changes[0][0], restarts=1, exit_code=1, started_ms=at_minute(45))]
    changes[58] = [pod("waiter-1", 64, reason="0/1 nodes are available")]
    return log_of(changes, scenario)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('runs')}/runs.db"
    other = {
        at: [replace(o, workload="eval", namespace=n, run=n) for o in own for n in "ab"]
        for at, own in ending(1).items()
    }
    with closing(Database(url)) as database:
        database.migrate()
        play(database, troubled_log())
        play(database, log_of(other, pool="shared"), cluster="other")
    return url


def test_why_tells_the_story_of_a_pod_that_is_gone(url):
    (story,) = run_json("why", "ml/train-1", "--database", url)["runs"]
    kinds = [each["kind"] for each in story["steps"]]
    assert kinds == ["queued", "started", "slowed", "hung", "ended", "restarted", "ended"]
    assert "slowed by GPU 1 on n1" in story["steps"][2]["text"]
    assert (story["queued_s"], story["restarts"], story["cause"], story["hardware"]) == (
        60,
        1,
        "host_memory",
        "fine",
    )
    assert story["cost"]["gpu_hours"] == pytest.approx(2 * 55 / 60)
    said = " ".join(run("why", "train", "--database", url).stdout.split())
    assert "After 10 min it was killed for lack of host memory (OOMKilled)." in said
    assert "The hardware was fine" in said
    assert "waiter-1: waiting" in run("why", "waiter", "--database", url).stdout


def test_a_pod_that_runs_again_is_told_why_it_had_failed(one_database):
    changes = ending(1, state="running", restarts=1)
    play(one_database, log_of({at: changes[at] for at in (0, 14)}, job_node(until=21)))
    (story,) = run_json("why", "train", "--database", one_database.url)["runs"]
    assert (story["outcome"], story["cause"]) == ("running", None)
    assert "last attempt that failed. The cause was the application." in story["explanation"]
    assert "The hardware was fine" in story["explanation"]


def test_the_latest_of_the_nearest_workloads_is_suggested_first(one_database):
    (first,) = ending(1)[0]
    changes = {
        at: [replace(first, uid=name, name=name, workload=name, run=name, started_ms=at_minute(at))]
        for at, name in enumerate(("sweep-2", "sweep-3", "sweep-1"))
    }
    play(one_database, log_of(changes))
    line = refusal("why", "sweep", "--database", one_database.url)
    assert "are ml/sweep-1, ml/sweep-3 and ml/sweep-2" in line


def test_a_name_that_fits_none_or_several(url):
    assert "the nearest workloads are ml/train" in refusal("why", "trian", "--database", url)
    assert "fits a/eval and b/eval; give one's full name" in refusal("why", "eval", "--database", url)
    assert "ml/train in test; give one's full name, and --cluster" in refusal(
        "why", "train-1", "--database", url
    )
    assert run_json("why", "train-1", "--cluster", "test", "--database", url)["workload"] == "train"


def test_a_project_sees_only_its_own_runs(url, write):
    token = "alpha" * 5
    with serving(url, web=WebSettings(tokens=(Token("a", str(write(token)), "viewer", "alpha"),))) as served:
        served.headers["authorization"] = f"Bearer {token}"
        (own,) = served.items("/runs", **TRAIN, failed=True)
        assert served.api("/run", cluster="test", run=own["run"])["cause"] == "host_memory"
        assert served.get("/api/v1/run", params={"cluster": "other", "run": "a"}).status_code == 404
        hidden = served.get("/api/v1/runs", params={"cluster": "other", "namespace": "a", "workload": "eval"})
        assert hidden.status_code == 404 or hidden.json()["total"] == 0


def test_the_page_of_a_job_that_was_killed(url):
    with serving(url) as served, visiting(served) as visit:
        page = visit("/workload?in=test&namespace=ml&name=train")
        story = page.get_by_label("Latest run")
        expect(story).to_contain_text("The cause was host memory.")
        expect(story).to_contain_text(SCRIPT)
        expect(story.get_by_role("listitem")).to_have_count(7)
        expect(story.get_by_role("link", name="Open the incident")).to_have_count(2)
        page = visit("/workload?in=other&namespace=a&name=eval")
        expect(page.get_by_label("Latest run")).to_contain_text("exited with code 1")
        expect(page.locator("body")).not_to_contain_text("It has had no incident")


def test_the_views_and_retention(database):
    changes = ending(1, restarts=1)
    changes[5] = [replace(changes[0][0], restarts=1, exit_code=137, exit_reason="OOMKilled", started_ms=0)]
    changes[16] = [pod("serve-1", 1, "n1")]
    play(database, log_of(changes, job_node().xid(13, 79, 1)))
    columns = (
        "restarts, failed_attempts, exit_code, cause, is_settled, hardware, nodes, gpu_uuids, blamed_nodes"
    )
    with database.transaction(write=False) as connection:
        (row,) = connection.exec_driver_sql(f"SELECT {columns} FROM report_runs WHERE workload = 'train'")
    lists = [json.loads(each) if isinstance(each, str) else each for each in row[6:]]
    assert [*row[:6], *lists] == [
        1,
        2,
        1,
        "hardware",
        True,
        "faulty",
        ["n1"],
        ["GPU-n1-0", "GPU-n1-1"],
        ["n1"],
    ]

    with mock.patch.object(sweeper, "wall_clock", return_value=wall_clock() + timedelta(days=181)):
        sweeper.prune_tables(database, RetentionSettings(), None)
    assert [each.workload for each in rows(database, tables.run_attempts)] == ["serve"]
    assert [each.name for each in rows(database, tables.attempt_names)] == ["serve-1"]


def test_the_cost_says_what_was_lost_and_to_what(one_database):

    account, prices = Account(H100, "ml", "train"), Prices(PriceSettings({"H100": Decimal(4)}))
    hours = {("train-2", "busy"): 3, ("train-2", "idle"): 1, ("other", "idle"): 9}
    times = [RunTime(at_minute(0), 60, account, run, of, n * HOUR_MS) for (run, of), n in hours.items()]
    play(one_database, log_of({0: [pod("train-2", 4, "n1")], 1: []}), cluster="booked")
    with one_database.transaction() as connection:
        write_run_times(one_database, connection, prices, "booked", times)
    (story,) = run_json("why", "train-2", "--database", one_database.url)["runs"]
    assert story["cost"]["summary"].endswith("Its goodput is 75%. It lost $4.00: idleness $4.00.")
