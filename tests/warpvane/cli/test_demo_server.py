"""`warpvane demo` as it serves. One run, which takes a while, is shared by all of these."""

import json
import re
import shutil
import sqlite3
import time
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from schemas.clock import HOUR_MS
from sinks.database.connection import Database
from sinks.database.queries import Scope, find_objects
from sinks.history.usage import read_usage
from tests.support import receivers, walkthroughs
from tests.support.commands import alerts, run, run_json, service
from tests.support.promql import DEPLOYED, assert_answers, promtool, samples_in
from tests.support.services import wait_for
from warpvane.services.alerting import make_routes
from warpvane.settings.all import load_settings
from warpvane.simulator.demo_fleet.past import PAST_DAYS


def read_offsets(file):
    with closing(sqlite3.connect(file)) as connection:
        return connection.execute("SELECT sum(next_offset), max(last_time_ms) FROM clusters").fetchone()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    log, file = (tmp_path_factory.mktemp("demo") / name for name in ("log", "demo.db"))
    seen = SimpleNamespace(file=file, database=("--database", f"sqlite:///{file}"))
    with (
        pytest.MonkeyPatch.context() as patch,
        receivers.receiver() as webhook,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        with service(log, "demo", "--port", 0, "--output", file, "--webhook", webhook.url) as process:
            url = wait_for(lambda: re.search(r"dashboard is at (\S+)\n", log.read_text()), log.read_text)[1]

            def fresh_metrics():
                text = httpx.get(f"{url}/metrics", timeout=60).raise_for_status().text
                ages_s = [each.value for each in samples_in(text) if each.name.endswith("use_age_seconds")]
                return len(ages_s) == 3 and max(ages_s) < 120 and text

            # A reader that never ends must not hold the fleet up.
            with closing(sqlite3.connect(file, isolation_level=None)) as reader:
                reader.execute("BEGIN")
                (before,) = reader.execute("SELECT sum(next_offset) FROM clusters").fetchone()
                seen.metrics = wait_for(fresh_metrics, log.read_text)
                seen.session = httpx.get(f"{url}/api/v1/session", timeout=60).json()
                wait_for(lambda: read_offsets(file)[0] > before, "the fleet to move")
            seen.second = run("demo", "--output", file)
            wait_for(lambda: webhook.received, log.read_text)
            process.terminate()
            seen.status, seen.stopped_ms = process.wait(60), time.time_ns() // 10**6
        seen.output, seen.posted, seen.url = log.read_text(), webhook.received, url
    return seen


def test_it_says_where_it_is_keeps_the_time_of_day_and_stops_cleanly(served):
    lines = served.output.splitlines()
    assert (served.status, served.session["simulated"], "simulated" in lines[0]) == (0, True, True)
    assert served.url in lines[2]
    assert "Traceback" not in served.output
    assert read_offsets(served.file)[1] <= served.stopped_ms
    assert [each.name for each in served.file.parent.iterdir()] == ["demo.db"]
    assert all(served.url in json.dumps(each) for each in served.posted)
    assert f"Sent {len(served.posted)} message" in served.output
    assert (served.second.returncode, "is in use" in served.second.stderr) == (2, True)


def test_its_alerts_are_the_planted_faults_and_five_are_open(served):
    stored = run_json("incidents", *served.database)["incidents"]
    # Those of its past weeks are made up, and no detector has seen them.
    stored = [each for each in stored if each["last_seen_at"]]
    kinds = [
        sorted(
            kind for kind, _ in alerts({"incidents": [o for o in stored if bool(o["resolved_at"]) == ended]})
        )
        for ended in (False, True)
    ]
    assert kinds == [
        ["idle_holding", "memory_leak", "queue_stalled", "throttling", "xid"],
        ["hang", "imbalance", "xid"],
    ]


def test_it_has_every_kind_of_unit_and_of_work(served):
    with closing(Database(served.database[1])) as database:
        gpus = read_usage(database, "demo-kubernetes").gpus
        objects = find_objects(database, Scope("demo-kubernetes"))["demo-kubernetes"]
    domains = Counter(domain for domain, _ in {(gpu.nvlink_domain, gpu.node) for gpu in gpus} if domain)
    assert list(domains.values()) == [2, 2]
    assert all(len(allocation.instances) == 1 for gpu in gpus if gpu.slices for allocation in gpu.allocations)
    assert {each.exit_code for each in objects if each.KIND == "pod"} >= {None, 0, 1}
    assert {each.scheduler for each in objects if each.KIND == "queued"} == {"kueue", "volcano"}

    def values(name, *labels):
        own = (each for each in samples_in(served.metrics) if each.name == f"warpvane_{name}" and each.value)
        return {"/".join(each.labels[label] for label in labels) for each in own}

    assert values("pool_gpus", "project") == {"foundation", "products", "science"}
    assert values("pool_waiting", "cause") >= {"quota", "capacity", "autoscaler_max", "no_fitting_node"}
    assert values("pool_units", "kind", "state") >= {
        *(f"{kind}/{state}" for kind in ("full", "mig", "time_sliced") for state in ("busy", "free")),
        *("full/idle", "mig/idle"),
    }


def test_its_past_meets_its_history_and_is_enough_to_plan_by(served):
    with closing(sqlite3.connect(served.file)) as connection:
        hours = [
            ms for (ms,) in connection.execute("SELECT sum(gpu_ms) FROM ledger GROUP BY hour ORDER BY hour")
        ]
    # Each node's sampled time begins with its first sample. The last hours are still being booked.
    assert len(hours) > PAST_DAYS * 24 + 1
    # Even late on the 31st, the month before has time that can be closed.
    assert len(hours) > 32 * 24
    assert hours[: PAST_DAYS * 24 + 1] == pytest.approx([128 * HOUR_MS] * (PAST_DAYS * 24 + 1), rel=0.01)
    plan = run_json("capacity", *served.database)
    assert {each["verdict"] for each in plan["pools"]} <= {"full", "runs_out", "may_run_out", "enough"}
    assert [each["workload"] for each in plan["suggestions"]] == ["search/index-builder"]


def test_promtool_accepts_its_metrics_and_every_grafana_panel_has_data(served, tmp_path):
    promtool("check", "metrics", stdin=served.metrics)
    panels = json.loads((DEPLOYED / "grafana-dashboard.json").read_text())["panels"]
    queries = [re.sub(r"\$\w+", ".*", target["expr"]) for each in panels for target in each["targets"]]
    assert_answers(tmp_path, {"serve": served.metrics}, {f"count({each}) > bool 0": 1 for each in queries})


def test_one_node_is_part_of_the_way_round(served):
    by_state = (each for each in samples_in(served.metrics) if each.name == "warpvane_pool_nodes")
    assert sum(each.value for each in by_state if each.labels["state"] == "draining") == 1
    history = run_json("nodes", "h100-training-03", *served.database)["history"]
    assert " in_service failed failed draining" in " ".join(each["state"] for each in reversed(history))


def test_its_week_is_worth_reading(served):
    report = run_json("report", *served.database)
    (lemon,) = report["reliability"]["lemons"]
    assert (lemon["node"], lemon["gpu"]["label"], report["notes"]) == ("h100-training-03", "3", [])
    assert all(report["lost_usd_by_cause"].values())
    assert report["previous"]["goodput"] > 0
    assert report["reclaimed"]["placed"] == report["reclaimed"]["evictions"] > 0
    assert min(report["response"]["to_acknowledge"]["count"], report["repair"]["returned"]["count"]) >= 2


def test_the_manuals_walkthroughs_can_be_followed_on_it(served, tmp_path):
    shutil.copy(served.file, "warpvane-demo.db")
    printed = "".join(walkthroughs.follow())
    for words in (
        *("xid: Acknowledged", "replace GPU 3", "The cause was host memory", "It matches 1 open alert"),
        *("(lesson 1)", "adjustment rows", ",settled,"),
    ):
        assert words in printed
    saved = {each.stem: load_settings(each, {}, {}) for each in tmp_path.glob("*.toml")}
    assert [each.name for each in make_routes(saved["warpvane"].notify).channels] == ["platform", "pager"]
    assert (len(saved["quiet"].detection.overrides), len(saved["rule"].detection.rules)) == (1, 1)
