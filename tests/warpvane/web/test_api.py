"""What /api/v1 says of a fleet that can be counted by hand, on both databases."""

import csv
import io
from contextlib import closing

import pytest

from schemas.clock import MINUTE_MS
from sinks.database.connection import Database
from tests.support import dashboard_fleet, services
from tests.support.commands import run_json
from tests.support.dashboard_fleet import END_MS, SCRIPT, gpu_id, serving

HOT = {"cluster": "prod", "node": "hot-1", "id": gpu_id("hot-1", 1)}


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def url(request, dashboard_db_file):
    if request.param == "sqlite":
        return f"sqlite:///{dashboard_db_file}"
    url = services.new_database(request.getfixturevalue("postgres").port)
    with closing(Database(url)) as opened:
        dashboard_fleet.fill(opened)
    return url


@pytest.fixture(scope="module")
def served(url):
    with serving(url) as client:
        yield client


def test_the_cards(served):
    cards = served.api("/overview")
    free_usd = pytest.approx(2 * 4 + 2 / 7 + 0.5 / 2 + 2, abs=1e-3)
    assert cards["allocated"] == {
        "units": 12,
        "total_units": 19,
        "free_units": 6,
        "free_usd_per_hour": free_usd,
    }
    assert cards["utilization"] == {
        "sm_activity_pct": (4 * 80 + 60) / 10,
        "sm_activity_gpus": 10,
        "utilization_pct": (50 + 70 + 0) / 3,
        "utilization_gpus": 3,
        "unmeasured_gpus": 0,
    }
    assert cards["idle"] == {
        "units": 3,
        "usd_per_hour": pytest.approx(2 * 4 + 2 / 7, abs=1e-3),
        "workloads": 2,
    }
    assert cards["waiting"] == {"count": 2, "mean_wait_s": 15 * 60, "causes": {"idle_gpus": 1, "capacity": 1}}
    assert cards["gpus"] == {"full": 11, "mig": 1, "time_sliced": 1}


@pytest.mark.parametrize(
    ("query", "units", "waiting"),
    [
        ({"cluster": "hpc"}, 2, 0),
        ({"project": "alpha"}, 9, 1),
        ({"project": "beta"}, 8, 1),
        ({"project": "beta", "cluster": "hpc"}, 0, 0),
        ({"cluster": "nowhere"}, 0, 0),
    ],
)
def test_filters_narrow_the_cards(served, query, units, waiting):
    cards = served.api("/overview", **query)
    assert (cards["allocated"]["total_units"], cards["waiting"]["count"]) == (units, waiting)


def test_each_unit_has_its_state_and_its_occupant(served):
    def units(node):
        (found,) = served.items("/nodes", q=node)
        own = [unit for gpu in found["gpus"] for unit in gpu["units"]]
        return [(each["state"], *(who["workload"] for who in each["occupants"])) for each in own]

    assert units("sliced-1") == [("warm", "embed"), ("contended", "rank"), ("idle", "canary"), ("free",)]
    assert units("timed-1") == [("running", "scanner")] * 2 + [("free",)] * 2
    assert units("hot-2") == [("idle", SCRIPT)] * 2 + [("free",)] * 2
    assert units("hot-3") == [("unavailable",)]
    assert [each["name"] for each in served.items("/nodes", kind="mig")] == ["sliced-1"]
    assert {each["name"] for each in served.items("/nodes", troubled=True)} == {"hot-1", "hot-3", "timed-1"}


def test_what_is_free_adds_up_under_every_grouping(served):
    total = served.api("/overview")["allocated"]["free_usd_per_hour"]
    by_project = {each["name"]: each["usd_per_hour"] for each in served.items("/losses", by="project")}
    assert by_project == pytest.approx({"alpha": 8, "beta": 2 / 7 + 0.25, "gamma": 2}, abs=1e-3)
    for rows in (served.items("/losses", by="model"), served.items("/free")):
        assert sum(each["usd_per_hour"] for each in rows) == pytest.approx(total, abs=1e-3)
    prices = {(each["pool"], each["gpus"], each["usd_per_hour"]) for each in served.items("/prices")}
    assert prices == {("train", 9, 4), ("slices", 1, 2), ("shared", 1, 0.5), ("batch", 2, 2)}


def test_a_pool_has_its_work_its_resources_and_its_ledger(served):
    (pool,) = served.items("/pools", pool="train")
    assert (pool["running"], pool["waiting"], pool["allocated_units"], pool["units"]) == (2, 1, 6, 9)
    assert pool["resources"][0] == {"name": "nvidia.com/gpu", "used": 6, "total": 9}
    assert pool["warnings"] == ["1 critical incident", "1 node cordoned"]
    assert pool["cost"] == {
        "currency": "USD",
        "other_currencies": {},
        "total_usd": pytest.approx(9 * 4 * 16 / 60, abs=0.01),
        "source": "ledger estimate",
    }
    assert served.items("/pool/ledger", cluster="prod", pool="train")[-1]["event"] == "Allocated"
    board = [(each["state"], each["name"]) for each in served.items("/work", pool="train")]
    assert (board[0], board[-1], len(board)) == (("waiting", "bigger-0"), ("done", "earlier-0"), 4)
    assert [each["name"] for each in served.items("/work", workload_class="training")] == ["pretrain-0"]
    (job,) = served.items("/work", cluster="hpc")
    assert (job["kind"], job["name"], job["activity_pct"]) == ("run", "slurm/7", 70)
    assert {each["name"]: each["platform"] for each in served.items("/clusters")} == {
        "hpc": "slurm",
        "prod": "kubernetes",
    }


def test_the_least_active_workloads_come_first(served):
    found = served.items("/workloads", sort="activity")
    assert [each["minutes"] for each in found] == [[pct] * 10 for pct in (0, 0, 50, 70, 80, 90, 99)]
    assert [each["workload"] for each in served.items("/workloads", state="idle", sort="idle_cost")] == [
        SCRIPT,
        "canary",
    ]


def test_a_workload_has_its_cost_its_baseline_and_its_history(served):
    target = {"cluster": "prod", "namespace": "mlops", "workload": "pretrain"}
    detail = served.api("/workload", **target)
    assert detail["cost_30_days"]["busy_usd"] == pytest.approx(4 * 4 * 16 / 60, abs=0.01)
    (baseline,) = detail["baselines"]
    assert {each["metric"]: each["mean"] for each in baseline["usual"]}["power_w"] == pytest.approx(595)
    series = served.api("/workload/history", **target)["series"]
    assert (set(series["gpus"]) - {None}, set(series["sm_activity_pct"]) - {None}) == ({4}, {80})


def test_a_gpu_has_its_record_and_a_report_for_its_vendor(served):
    (found,) = served.items("/gpus", q="SNhot-11")
    assert (found["id"], found["incidents"][0]["kind"]) == (HOT["id"], "xid")
    detail = served.api("/gpu", **HOT)
    assert detail == served.api("/gpu", **HOT | {"id": 1})
    assert ([each["code"] for each in detail["xids"]], detail["processes"][0]["program"]) == (
        [48],
        "torchrun",
    )
    report = served.get("/api/v1/gpu/report", params=HOT)
    assert report.headers["content-disposition"] == 'attachment; filename="gpu-SNhot-11.txt"'
    assert all(
        each in report.text for each in ("SNhot-11", "Xid 48", "critical xid", "power_w: from 595 to 595")
    )
    assert not any(each in report.text for each in ("pretrain", "mlops", "$"))
    rows = csv.DictReader(io.StringIO(served.get("/api/v1/gpu/history/export", params=HOT).text))
    assert {each["power_w"] for each in rows} == {"", "595.0"}


def test_cost_is_what_the_command_says(served, url):
    total = run_json("cost", "--database", url)["cost"]["total_usd"]
    assert total == pytest.approx((9 * 4 + 2 + 0.5 + 2 * 2) * 16 / 60, abs=0.01)
    for by in ("team", "pool", "workload", "user", "cost-centre"):
        statement = served.api("/cost", by=by)
        assert statement["cost"]["total_usd"] == pytest.approx(total, abs=0.005)
        assert sum(each["cost"]["total_usd"] for each in statement["lines"]["items"]) == pytest.approx(
            total, abs=0.005
        )
    for days in (1, 30):
        assert sum(
            sum(each["usd"].values()) for each in served.items("/cost/history", days=days)
        ) == pytest.approx(total, abs=1e-3)
    rows = csv.DictReader(io.StringIO(served.get("/api/v1/cost/export?by=project&project=gamma").text))
    assert [(each["project"], each["total"]) for each in rows] == [("gamma", "1.07")]
    assert {each["verdict"] for each in served.items("/capacity")} <= {"too_little_history", "no_gpus"}


@pytest.mark.parametrize("path", ["/incidents", "/gpus", "/nodes", "/work", "/pools"])
def test_pages_hold_everything_once(served, path):
    paged, cursor = [], ""
    while cursor is not None:
        page = served.api(path, limit=1, cursor=cursor)
        paged, cursor = paged + page["items"], page["next"]
    assert paged == served.items(path)
    assert len(paged) > 2


@pytest.mark.parametrize(
    ("query", "kinds"),
    [
        ({"severity": "warning"}, ["xid", "xid"]),
        ({"project": "beta", "kind": "xid"}, ["xid"]),
        ({"workload": SCRIPT}, ["idle_holding"]),
        ({"q": "HOT-1 xid"}, ["xid"]),
        ({"q": "%"}, []),
        ({"state": "resolved"}, []),
    ],
)
def test_incidents_are_filtered(served, query, kinds):
    assert [
        each["kind"] for each in served.items("/incidents", **query) if each["kind"] != "queue_stalled"
    ] == kinds


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/incidents?limit=1001", 422, "limit: Input should be less than or equal to 1000"),
        ("/incidents?cursor=7", 400, "cursor must be"),
        ("/gpus?cursor=x", 400, "cursor must be"),
        ("/cost?month=2026-13", 400, "is not a month"),
        ("/incidents/abc", 404, "no such incident"),
        ("/gpu?cluster=prod&node=hot-1&id=9", 404, "no such GPU"),
        ("/gpus?q=%00", 400, "NUL"),
        (f"/gpus?q={'a' * 9000}", 414, "8,192 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(served, path, status, cause):
    answer = served.get(f"/api/v1{path}")
    assert answer.status_code == status
    assert cause in answer.json()["detail"]


def test_old_data_is_called_stale_and_its_waits_stop_growing(served, monkeypatch):
    assert not any(each["stale"] for each in served.items("/clusters"))
    monkeypatch.setattr(served, "now_ms", END_MS + 5 * MINUTE_MS)
    assert all(each["stale"] for each in served.items("/clusters"))
    assert served.api("/overview")["waiting"]["mean_wait_s"] == 15 * 60
