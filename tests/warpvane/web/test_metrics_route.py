"""`/metrics`, and the rules, dashboard and scaler in deploy/ that read it."""

import json
import re
import shutil
from collections import defaultdict
from contextlib import closing
from itertools import takewhile
from statistics import fmean
from unittest.mock import MagicMock

import pytest
import yaml
from msgspec.structs import replace

from schemas.clock import MINUTE_MS
from schemas.events import Samples
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from stream_jobs.runner import ClusterRunner
from tests.support.promql import DEPLOYED, assert_answers, promtool, samples_in
from warpvane.services.demo import with_projects
from warpvane.services.monitoring.collectors import AgentProbe
from warpvane.services.monitoring.services import NotifyProbe, WorkerProbe
from warpvane.settings.all import Settings
from warpvane.simulator.collector import records
from warpvane.simulator.demo_fleet.build import build_world
from warpvane.simulator.demo_fleet.plan import KUBERNETES
from warpvane.simulator.spec import DEFAULT_START_MS
from warpvane.web import metrics
from warpvane.web.views.cluster_view import read_cluster_view
from warpvane.web.views.fleet import FleetView
from warpvane.web.views.goodput import GoodputCache

LAST_MINUTE_MS = DEFAULT_START_MS + 11 * MINUTE_MS
NOW_MS = LAST_MINUTE_MS + 90_000
PRICES = with_projects(Settings()).price_list()
RULES = [
    each
    for group in yaml.safe_load((DEPLOYED / "prometheus-rules.yaml").read_text())["groups"]
    for each in group["rules"]
]
GRAFANA = json.loads((DEPLOYED / "grafana-dashboard.json").read_text())
(KEDA,) = yaml.safe_load((DEPLOYED / "keda-scaledobject.yaml").read_text())["spec"]["triggers"]
CHAT = "chat-assistant"


@pytest.fixture(scope="module")
def stored(migrated_file, tmp_path_factory):
    """The view of the demo's Kubernetes cluster in its first minutes, its log and its database."""
    log = list(
        takewhile(lambda each: each.time_ms < NOW_MS, records(build_world(KUBERNETES, 1, DEFAULT_START_MS)))
    )
    with closing(
        Database(f"sqlite:///{shutil.copy(migrated_file, tmp_path_factory.mktemp('metrics'))}")
    ) as database:
        runner = ClusterRunner(KUBERNETES.cluster, SqlStore(database, PRICES), Settings().detection)
        for record in log:
            runner.feed_record(record)
        runner.commit()
        yield read_cluster_view(database, PRICES, KUBERNETES.cluster), log, database


@pytest.fixture(scope="module")
def scrape(stored):
    def render(cluster_view, now_ms=NOW_MS, scope=None):
        view = FleetView(stored[2], PRICES, [cluster_view], now_ms, scope)
        return metrics.render(view, GoodputCache()).decode()

    return render


def values(page, name, **labels):
    own = (each for each in samples_in(page) if each.name == f"warpvane_{name}")
    return [each.value for each in own if labels.items() <= each.labels.items()]


def with_workloads(cluster_view, change):
    pools = [
        pool._replace(workloads=[new for old in pool.workloads for new in change(old)])
        for pool in cluster_view.pools
    ]
    return cluster_view._replace(pools=pools)


def test_the_series_agree_with_the_samples_and_the_plan(stored, scrape):
    cluster_view, log, _ = stored
    page, readings_pct = scrape(cluster_view), defaultdict(list)
    for time_ms, message in log:
        event = message.event
        is_chat = isinstance(event, Samples) and event.node in ("l40s-serving-01", "l40s-serving-02")
        if is_chat and LAST_MINUTE_MS <= time_ms < LAST_MINUTE_MS + MINUTE_MS:
            column = event.values[event.metrics.index("utilization_pct") :: len(event.metrics)]
            for gpu, pct in zip(event.gpus, column, strict=True):
                readings_pct[gpu].append(pct)
    mean = fmean(map(fmean, readings_pct.values())) / 100
    assert values(page, "workload_utilization_ratio", workload=CHAT) == [pytest.approx(mean, abs=0.002)]
    assert values(page, "workload_hourly_cost", workload=CHAT) == [pytest.approx(8 * 1.861)]
    assert values(page, "workload_memory_used_bytes", workload=CHAT) == [8 * int(0.898 * 46_068) * 2**20]
    # An L40S has no SM activity to report.
    assert values(page, "workload_sm_activity_ratio", workload=CHAT) == []
    assert values(page, "workload_hourly_loss", workload="ocr-canary") == [
        pytest.approx(3 / 7 * 6.88, abs=0.001)
    ]
    units = {
        state: values(page, "pool_units", pool="t4-shared", state=state) for state in ("busy", "free", "idle")
    }
    assert units == {"busy": [15], "free": [17], "idle": [0]}
    assert (sum(values(page, "pool_gpus")), values(page, "cluster_stale")) == (88, [0])


def test_a_stale_cluster_has_no_use_rather_than_none(stored, scrape):
    page = scrape(stored[0], NOW_MS + 5 * MINUTE_MS)
    lasting = {"cluster_stale", "cluster_use_age_seconds", "open_incidents", "pool_booked_cost"}
    assert {each.name.removeprefix("warpvane_") for each in samples_in(page)} <= lasting
    assert values(page, "cluster_stale") == [1]
    assert values(page, "cluster_use_age_seconds") == [pytest.approx(300, abs=5)]


def test_a_project_sees_only_its_own(stored, scrape):
    found = samples_in(scrape(stored[0], scope=frozenset(["products"])))
    assert {each.labels["pool"] for each in found if "pool" in each.labels} == {
        "l40s-serving",
        "h100-mig",
        "t4-shared",
    }


def test_workloads_past_the_limit_are_summed_and_services_keep_their_names(stored, scrape):
    def crowd(each):
        copies = range(metrics.MAX_WORKLOADS) if each.workload.startswith("pretrain") else [""]
        return [replace(each, workload=f"{each.workload}{number}") for number in copies]

    crowded = with_workloads(stored[0], crowd)
    page, everything = scrape(crowded), [each for pool in crowded.pools for each in pool.workloads]
    found = [each for each in samples_in(page) if each.name == "warpvane_workload_gpus"]
    names = {each.labels["workload"] for each in found}
    assert (len(names - {metrics.OTHER}), CHAT in names) == (metrics.MAX_WORKLOADS, True)
    assert sum(each.value for each in found) == pytest.approx(sum(each.gpus for each in everything))
    assert sum(values(page, "pool_folded_workloads")) == len(everything) - metrics.MAX_WORKLOADS
    assert not re.search(r"_ratio\{.*\(other\)", page)


def test_any_name_stays_one_label(stored, scrape):
    name = 'a"} 1\nwarpvane_forged{b="\\ <script>é'
    page = scrape(
        with_workloads(
            stored[0], lambda each: [replace(each, workload=name) if each.workload == CHAT else each]
        )
    )
    promtool("check", "metrics", stdin=page)
    assert values(page, "workload_units", workload=name) == [8]


def test_the_scalers_query_is_never_lowered_by_missing_readings(stored, scrape, tmp_path):
    def scraped(*others):
        def change(each):
            own = replace(each, utilization_pct=50)
            return [own, *(replace(own, **other) for other in others)] if each.workload == CHAT else [each]

        return scrape(with_workloads(stored[0], change))

    query = KEDA["metadata"]["query"]
    for pages, wanted in (
        ({"one": scraped()}, 4),
        ({"one": scraped(), "two": scraped()}, 4),
        ({"one": scraped({"pool": "spare", "units": 8, "utilization_pct": 100})}, 12),
        ({"one": scraped({"pool": "silent", "units": 2, "utilization_pct": None})}, 5),
        ({"one": scrape(stored[0], NOW_MS + 5 * MINUTE_MS)}, None),
    ):
        assert_answers(tmp_path, pages, {query: wanted})
    assert KEDA["metadata"]["ignoreNullValues"] == "false"


def test_the_rules_pass_their_own_tests_which_fire_every_one():
    promtool("check", "rules", DEPLOYED / "prometheus-rules.yaml")
    promtool("test", "rules", tests := DEPLOYED / "prometheus-rules.test.yaml")
    assert set(re.findall(r'alertname="(\w+)"', tests.read_text())) == {each["alert"] for each in RULES}


def offered_labels(database):
    """By series, from the services' own probes."""
    notifier, worker = MagicMock(problem=None, senders=[]), MagicMock(records=MagicMock(read={}, dropped={}))
    probes = WorkerProbe(worker), NotifyProbe(notifier, database), AgentProbe(MagicMock(), MagicMock(), 1)
    found = {each.name: each.labels for probe in probes for each in probe.metrics()}
    found |= {"ready": ()} | {name: each.labels for name, each in metrics.SERIES.items()}
    return {"up": ()} | {f"warpvane_{name}": labels for name, labels in found.items()}


def test_what_is_deployed_names_only_series_and_labels_that_exist(one_database):
    offered = offered_labels(one_database)
    uses = [(each["expr"], each["annotations"]["summary"]) for each in RULES]
    uses += [(each["expr"], each["legendFormat"]) for panel in GRAFANA["panels"] for each in panel["targets"]]
    uses += [(each["query"], "") for each in GRAFANA["templating"]["list"] if each["type"] == "query"]
    for query, text in [*uses, (KEDA["metadata"]["query"], "")]:
        bare = re.sub(r'"[^"]*"', "", query)
        series = dict.fromkeys(re.findall(r"\b(up|warpvane_\w+)\b(?:\{(.*?)\})?", bare))
        assert series, query
        known = {"job", "instance"}
        for name, matchers in series:
            assert set(re.findall(r"\w+", matchers)) <= {"job", *offered[name]}, query
            known |= set(offered[name])
        grouped = " ".join(
            re.findall(r"\bby \((.*?)\)", bare) + re.findall(r"^label_values.*, (\w+)\)$", bare)
        )
        shown = re.findall(r"\{\{(?: \$labels\.)?(\w+)", text)
        assert {*re.findall(r"\w+", grouped), *shown} <= known, query


def test_every_rule_says_what_is_wrong():
    assert [each["alert"] for each in RULES if not each["annotations"].get("summary")] == []
