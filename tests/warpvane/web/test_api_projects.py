"""Where projects meet: a job that spans two, work that fits both, and a node that moves between them."""

from contextlib import closing

import pytest

from schemas.clock import MINUTE_MS
from schemas.cluster import ClusterState
from schemas.events import Timed, Xid
from sinks.database.connection import Database
from tests.support.dashboard_fleet import (
    END_MS,
    GPU,
    a_pod,
    binding,
    listed_node,
    node_events,
    play,
    serving,
    steadily,
)
from warpvane.web.settings import Token, WebSettings

MOVED_MS = END_MS - 12 * MINUTE_MS
PODS = (
    a_pod("ml", "span", "a-1", {GPU: 1}, minutes_old=60),
    a_pod("ml", "span", "b-1", {GPU: 1}, minutes_old=60, name="span-secret"),
    a_pod("ml", "secret-done", "moved", {GPU: 1}, "finished", 60),
    a_pod("ml", "secret-waiter", "", {GPU: 1}, "waiting"),
)


def state(pool_of_moved, *pods):
    pools = {"a-1": "train", "b-1": "shared", "moved": pool_of_moved}
    return ClusterState(
        0, 1, (*(listed_node(name, pool, {GPU: 1}) for name, pool in pools.items()), *PODS, *pods)
    )


@pytest.fixture
def alpha(tmp_path, write):
    nodes = [
        node_events("a-1", "NVIDIA H100", [(90, 80)], [binding("ml", "span-0", "a-1", [0])]),
        node_events("b-1", "Tesla T4", [(90, 80)], [binding("ml", "span-secret", "b-1", [0])]),
        node_events("moved", "NVIDIA H100", [(0, 0)], []),
    ]
    events = [
        *steadily([state("shared")], nodes, minutes=24),
        Timed(MOVED_MS - 2 * MINUTE_MS, Xid("moved", "xid", 48, "0000:10:00", "")),
        Timed(MOVED_MS, state("train")),
        Timed(END_MS, state("train", a_pod("ml", "later", "moved", {GPU: 1}, "finished", 2))),
    ]
    url, token = f"sqlite:///{tmp_path}/projects.db", "alpha" * 5
    with closing(Database(url)) as database:
        database.migrate()
        play(database, "prod", sorted(events, key=lambda each: each.time_ms))
    with serving(
        url, web=WebSettings(tokens=(Token("a", str(write(token)), "operator", "alpha"),))
    ) as client:
        client.headers["authorization"] = f"Bearer {token}"
        yield client


def test_work_that_may_be_another_projects_is_not_ours(alpha):
    assert {each["name"] for each in alpha.items("/work")} == {"span-0", "later-0"}
    pod = {"cluster": "prod", "kind": "pod", "namespace": "ml"}
    for name in ("secret-done-0", "secret-waiter-0"):
        assert alpha.get("/api/v1/work/actions", params=pod | {"name": name}).status_code == 404
    offers = alpha.api("/work/actions", **pod, name="span-0")
    assert "secret" not in str(offers)
    assert "its gang spans projects" in [each["why_not"] for each in offers["items"]]
    baselines = alpha.api("/workload", cluster="prod", namespace="ml", workload="span")["baselines"]
    assert [each["model"] for each in baselines] == ["NVIDIA H100"]


def test_goodput_counts_only_the_projects_own_part_of_a_job(alpha):
    (line,) = alpha.api("/goodput", by="pool")["lines"]["items"]
    assert line["group"] == {"cluster": "prod", "pool": "train"}
    assert 0.3 < line["held_gpu_hours"] <= 24 / 60
    assert alpha.api("/goodput", project="beta")["goodput"] is None
    (series,) = (each for each in alpha.get("/metrics").text.splitlines() if 'use="useful"' in each)
    assert float(series.split()[-1]) == round(3600 * line["useful_gpu_hours"])


def test_a_node_that_arrives_with_a_fault_says_so_and_no_more(alpha):
    (node,) = alpha.items("/nodes", q="moved")
    mark = {"id": "", "kind": "xid", "severity": "critical", "is_symptom": False}
    card = {"cluster": "prod", "node": "moved", "id": 0}
    for marked in (node, *node["gpus"], *alpha.items("/gpus", q="moved"), alpha.api("/gpu", **card)["now"]):
        assert marked["incidents"] == [mark]
    assert alpha.items("/incidents", kind="xid") == []
    assert "Faults that involved others are left out" in alpha.get("/api/v1/gpu/report", params=card).text


def test_a_nodes_state_is_shown_without_its_time_in_another_project(alpha):
    assert [(o["node"], o["state"]) for o in alpha.items("/node-states")] == [
        ("moved", "failed"),
        ("a-1", "in_service"),
    ]
    assert sum(alpha.api("/node-states")["counts"].values()) == 2
    moved = alpha.api("/node", cluster="prod", node="moved")
    assert "Xid" not in str(moved)
    assert moved["faults"][0]["incident_id"] == ""
    assert 'pool="shared"' not in alpha.get("/metrics").text
    for path, node in (("node", "b-1"), ("node/report", "b-1"), ("node/report", "moved"), ("node", "")):
        assert alpha.get(f"/api/v1/{path}", params={"cluster": "prod", "node": node}).status_code == 404
