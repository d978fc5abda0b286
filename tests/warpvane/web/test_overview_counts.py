"""Every card, list, board and series counts the same, in a fleet with all that makes counting hard.

cluster  pool    project  GPUs                                       in its line
prod     train   alpha    2 held at 80% SM, 2 cordoned, 1 silent     urgent, either (which also fits batch)
prod     batch   gamma    1 held at 40% SM                           patient
prod     shared  beta     1 as 4 time slices, 1 held, at 50% plain
prod     slices  beta     1 as MIG: 3/7 at 70% SM, 1/7 at 91%, 3/7 empty
prod     (none)                                                      misspelt
old      train   alpha    1 held idle, 1 vacant, three hours ago     forgotten
"""

import re
from collections import Counter
from contextlib import closing

import pytest
from playwright.sync_api import expect

from schemas.clock import MINUTE_MS
from schemas.cluster import ClusterState, Constraints, Requirement
from schemas.events import Samples, Slice
from sinks.database.connection import Database
from tests.support.commands import run_json
from tests.support.dashboard_fleet import (
    END_MS,
    GPU,
    a_pod,
    binding,
    gpu_id,
    listed_node,
    node_events,
    play,
    serving,
    steadily,
)
from tests.support.pages import visiting
from tests.support.promql import samples_in
from warpvane.web.settings import Token, WebSettings

H100 = "NVIDIA H100"
SLICES = [(3, "embed", 70), (1, "rank", 91), (3, None, 0)]
PROJECTS = ("alpha", "beta", "gamma")
FILTERS = [
    {name: value for name, value in (("cluster", cluster), ("project", project)) if value}
    for cluster in (None, "prod", "old")
    for project in (None, *PROJECTS)
]


def waiter(name, *pools, minutes_old=10, **more):
    constraints = Constraints(((Requirement("pool", "In", pools),),))
    return a_pod("queue", name, "", {GPU: 1}, "waiting", minutes_old, constraints=constraints, **more)


def sliced_node():
    """As the collector reports MIG: the GPU has its busiest slice's utilisation, and no SM activity."""
    slices, bindings = [], []
    for instance, (sevenths, allocation, pct) in enumerate(SLICES):
        metrics = {"sm_activity_pct": pct, "engine_activity_pct": pct}
        slices.append(Slice(gpu_id("mig", 0), instance, sevenths / 7, f"{sevenths}g", metrics=metrics))
        if allocation:
            place = {"shares": (sevenths / 7,), "instances": ((instance,),)}
            bindings.append(binding("web", f"{allocation}-0", "mig", [0], **place))
    return node_events("mig", "NVIDIA A100", [(91, None)], bindings, slices=tuple(slices))


def prod_events():
    objects = (
        listed_node("busy", "train", {GPU: 2}),
        listed_node("drained", "train", {GPU: 2}, "cordoned"),
        listed_node("mute", "train", {}),
        listed_node("other", "batch", {GPU: 1}),
        listed_node("timed", "shared", {GPU: 4}, sharing="time_slicing"),
        listed_node("mig", "slices", {"nvidia.com/mig-3g": 2, "nvidia.com/mig-1g": 1}, sharing="mig"),
        a_pod("ml", "big", "busy", {GPU: 2}),
        a_pod("lab", "small", "other", {GPU: 1}),
        a_pod("web", "scan", "timed", {GPU: 1}),
        *(a_pod("web", name, "mig", {f"nvidia.com/mig-{size}g": 1}) for size, name, _ in SLICES if name),
        waiter("either", "train", "batch", minutes_old=30),
        waiter("urgent", "train", priority=9),
        waiter("patient", "batch"),
        waiter("misspelt", "trian"),
    )
    nodes = [
        node_events("busy", H100, [(99, 80)] * 2, [binding("ml", "big-0", "busy", [0, 1])]),
        node_events("drained", H100, [(0, 0)] * 2, []),
        node_events("mute", H100, [(0, 0)], []),
        node_events("other", H100, [(99, 40)], [binding("lab", "small-0", "other", [0])]),
        node_events(
            "timed", "Tesla T4", [(50, None)], [binding("web", "scan-0", "timed", [0], shares=(0.25,))]
        ),
        sliced_node(),
    ]

    events = steadily([ClusterState(0, 1, objects)], nodes)
    late = (o for o in events if isinstance(o.event, Samples) and o.time_ms > END_MS - 6 * MINUTE_MS)
    unheard = [each for each in late if each.event.node == "mute"]
    return [each for each in events if each not in unheard]


def old_events():
    objects = (
        listed_node("relic", "train", {GPU: 2}),
        a_pod("ml", "asleep", "relic", {GPU: 1}, minutes_old=300),
        waiter("forgotten", "train", minutes_old=200),
    )
    node = node_events("relic", H100, [(0, 0)] * 2, [binding("ml", "asleep-0", "relic", [0])])
    return steadily([ClusterState(0, 1, objects)], [node], END_MS - 180 * MINUTE_MS)


@pytest.fixture(scope="module")
def url(migrated_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("counts") / "counts.db"
    path.write_bytes(migrated_file.read_bytes())
    with closing(Database(f"sqlite:///{path}")) as database:
        play(database, "prod", prod_events())
        play(database, "old", old_events())
    return f"sqlite:///{path}"


def token_of(project):
    return (project or "everything") * 8


@pytest.fixture(scope="module")
def server(url, tmp_path_factory):
    folder, tokens = tmp_path_factory.mktemp("tokens"), []
    for project in PROJECTS:
        (folder / project).write_text(token_of(project))
        tokens.append(Token(project, str(folder / project), "viewer", project))
    with serving(url, web=WebSettings(viewer_token=token_of(None), tokens=tuple(tokens))) as client:
        yield client


@pytest.fixture
def served(server):
    server.headers["authorization"] = f"Bearer {token_of(None)}"
    return server


@pytest.fixture(scope="module")
def visit(server):
    with visiting(server, extra_http_headers={"authorization": f"Bearer {token_of(None)}"}) as opened:
        yield opened


def series(client, name):
    return [each for each in samples_in(client.get("/metrics").text) if each.name == f"warpvane_{name}"]


def lines(client, **query):
    found = client.items("/work", state="waiting", **query)
    return {each["workload"]: (each["pool"], each["position"]) for each in found}


@pytest.mark.parametrize("confined_to", [None, *PROJECTS])
def test_the_cards_are_the_sums_of_their_lists_under_every_filter(served, confined_to):
    served.headers["authorization"] = f"Bearer {token_of(confined_to)}"
    for query in FILTERS:
        cards, pools = served.api("/overview", **query), served.items("/pools", **query)
        waiting = served.items("/work", state="waiting", **query)
        assert cards["waiting"]["count"] == len(waiting), query
        in_line = Counter((each["cluster"], each["pool"]) for each in waiting if each["pool"])
        assert +Counter({(each["cluster"], each["name"]): each["waiting"] for each in pools}) == in_line, (
            query
        )

        allocated, workloads = cards["allocated"], served.items("/workloads", **query)
        parts = allocated["units"], allocated["free_units"], *cards["not_free"].values()
        assert sum(parts) == allocated["total_units"] == sum(each["units"] for each in pools), query
        assert allocated["units"] == sum(each["units"] for each in workloads), query
        assert cards["idle"]["units"] == sum(each["idle_units"] for each in workloads), query
        assert allocated["free_units"] == sum(each["units"] for each in served.items("/free", **query)), query
        listed = [unit for gpu in served.items("/gpus", state="free", **query) for unit in gpu["units"]]
        assert allocated["free_units"] == sum(each["state"] == "free" for each in listed), query


@pytest.mark.parametrize("confined_to", [None, *PROJECTS])
def test_metrics_count_what_the_cards_do_of_fresh_clusters(served, confined_to):
    served.headers["authorization"] = f"Bearer {token_of(confined_to)}"
    waiting, units = series(served, "pool_waiting"), series(served, "pool_units")
    for project in PROJECTS:
        cards = served.api("/overview", cluster="prod", project=project)
        assert sum(o.value for o in waiting if o.labels["project"] == project) == cards["waiting"]["count"]
        free = [o.value for o in units if (o.labels["project"], o.labels["state"]) == (project, "free")]
        assert sum(free) == cards["allocated"]["free_units"]
    longest = series(served, "pool_longest_wait_seconds")
    assert len({each.labels["pool"] for each in longest}) == len(longest)


def test_work_that_fits_two_projects_stands_in_one_line_and_stays_hidden_from_both(served):
    assert lines(served, cluster="prod", project="alpha") == {"urgent": ("train", 1), "either": ("train", 2)}
    assert lines(served, cluster="prod", project="gamma") == {"patient": ("batch", 1)}
    served.headers["authorization"] = f"Bearer {token_of('alpha')}"
    assert lines(served, cluster="prod") == {"urgent": ("train", 1)}
    planned = served.items("/capacity", cluster="prod")
    assert [(each["pool"], each["waiting"]["count"]) for each in planned] == [("train", 1)]


def test_status_and_the_dashboard_give_the_same_causes(served, url):
    said = run_json("status", "--database", url)["waiting"]["prod"]["items"]
    shown = served.items("/work", state="waiting", cluster="prod")
    details = {each["workload"]: each["detail"] for each in shown}
    assert details == {each["workload"]: each["detail"] for each in said}
    # Three time slices are free, which are no GPUs.
    assert (
        details["either"] == "no fitting GPU is free, of 3 (2 more on nodes that are cordoned or not ready)"
    )
    assert details["patient"] == "no fitting GPU is free, of 1"


def test_a_mig_gpu_is_as_active_as_its_slices_together(served):
    pct = (3 * 70 + 91) / 7
    (gpu,), (pool,) = served.items("/gpus", kind="mig"), served.items("/pools", pool="slices")
    workloads = served.items("/workloads", pool="slices")
    assert (gpu["activity_pct"], pool["activity_pct"]) == (pct, pct)
    assert sum(each["activity_pct"] * each["gpus"] for each in workloads) == pytest.approx(pct, abs=0.05)
    assert {each["basis"] for each in (gpu, *workloads)} == {"sm_activity"}
    for name in ("pool_sm_activity_ratio", "pool_utilization_ratio"):
        assert [each.value for each in series(served, name) if each.labels["pool"] == "slices"] == [pct / 100]


def test_the_overview_accounts_for_every_unit(visit):
    page = visit("/", width=390)
    expect(page.locator(".card .value")).to_contain_text(
        ["7 of 15 units", "41% SM activity", "1 unit", "5 for"]
    )
    expect(page.locator(".card .note")).to_have_text(
        [
            re.compile(r"^4 free, .*; 3 unavailable; 1 vacant in a stale cluster; 1 allocated as last seen"),
            "Over 6 GPUs; 1 more at 50% plain utilisation; 3 with no reading",
            re.compile("; 1 as last seen in a stale cluster$"),
            re.compile("; 1 as last seen in a stale cluster$"),
        ]
    )
    expect(page.get_by_label("Pools", exact=True)).to_contain_text("1 more waiting in no pool's line")
    expect(page.get_by_label("Pool shared").locator(".resources li").first).to_have_text("Time slices1 / 4")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_card_its_table_the_pool_and_the_board_agree_under_a_project_filter(visit):
    page = visit("/?cluster=prod&project=alpha")
    expect(page.locator("#card-waiting .value")).to_have_text("2 for 20 min on average")
    expect(page.get_by_label("Pool train").locator(".figures")).to_contain_text("Waiting2")
    page.locator("#card-waiting").click()
    expect(page.get_by_role("dialog").locator("tbody tr")).to_have_text(
        [re.compile("^1queue/urgent.*10 min"), re.compile("^2queue/either.*Also fits batch.*30 min")]
    )
    page.get_by_role("dialog").get_by_role("link", name="train").last.click()
    page.get_by_label("Find work").fill("")
    expect(page.locator(".column h2").first).to_have_text("Waiting 2")
    expect(page.locator(".work .position")).to_have_text(["1", "2"])


def test_the_utilisation_card_and_its_table_use_one_metric_for_mig(visit):
    page = visit("/?project=beta&show=utilization")
    expect(page.locator("#card-utilization .value")).to_have_text("43% SM activity")
    expect(page.get_by_role("dialog")).to_contain_text("43% SM activity over 1 GPU and 50% plain utilisation")
    rows = page.get_by_role("dialog").locator("tbody tr").filter(has_text="slices")
    expect(rows).to_have_text([re.compile("0.43.*SM activity.*70$"), re.compile("0.14.*SM activity.*91$")])
