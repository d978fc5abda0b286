"""What makes a lemon, and the look-alikes that don't."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.lemons import month
from schemas.clock import to_datetime
from schemas.incidents import DRILL_SUFFIX
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.commands import refusal, run, run_json
from tests.support.dashboard_fleet import END_MS, SCRIPT, serving
from tests.support.failing_fleet import PERIOD, START_MS, FailingFleet
from warpvane.reliability.lemons import as_rank, find_ranking, lemon_report
from warpvane.reliability.statistics import adjusted, chance_among, chance_of, time_between
from warpvane.web.settings import Token, WebSettings

DAYS = (2, 7, 12, 17, 22)


@pytest.fixture
def failing(one_database):
    return FailingFleet(one_database)


def ranked(failing):
    failing.store()
    ranking = find_ranking(failing.database, to_datetime(START_MS), to_datetime(END_MS), DetectionSettings())
    return {each.key[1]: as_rank(each) for each in ranking.records}


def lemons(ranks):
    return {name for name, each in ranks.items() if each.is_lemon}


def test_the_statistics_are_scipys():
    count, mean, spread = np.array([6.0]), np.array([0.4]), np.array([0.5])
    assert chance_of(count, mean, spread) == pytest.approx(stats.nbinom.sf(5, 2, 2 / 2.4))
    assert chance_among(count, np.array([10.0]), mean, 0 * spread) == pytest.approx(
        stats.binom.sf(5, 10, 0.04)
    )
    chances = np.array([0.04, 0.001, 0.3, 0.002])
    assert adjusted(chances, 9) == pytest.approx(stats.false_discovery_control([*chances, *[1] * 5])[:4])
    low, high = 200 / stats.chi2.ppf(0.975, 10), 200 / stats.chi2.ppf(0.025, 8)
    assert time_between(4, 100) == pytest.approx((25, low, high))
    assert time_between(0, 100) == (None, pytest.approx(100 / -np.log(0.05)), None)


def test_a_lemon_comes_with_its_evidence_its_culprit_and_the_fleets_times(database, database_url):
    failing = FailingFleet(database)
    failing.add_node("other", "A100")
    for number, day in enumerate(DAYS):
        failing.fault("n1", day, hours=2.1, is_taken_out=True)
        failing.fault("n2", day + 1, index=number % 2, hours=4.1, is_taken_out=True)
    failing.run(["n1", "n3"], 2 - 1 / 24, "ada", fails=True)
    failing.fault("n4", 5)
    failing.maintain("n5", 3, hours=100)
    failing.store()
    found = run_json("lemons", *PERIOD, "--database", database_url)
    node, card = found["lemons"]
    assert (node["node"], node["gpu"], node["out_of_service_hours"]) == ("n2", None, 20)
    assert (card["gpu"]["uuid"], card["failures"], card["jobs_killed"]) == ("GPU-n1-0", 5, 1)
    assert "replace GPU 0" in card["action"]
    assert "baseboard" in node["action"]
    assert [each["node"] for each in found["others"]] == ["n4"]
    assert found["repair"]["returned"] == {"count": 10, "median_s": 3 * 3600, "p90_s": 4 * 3600}
    a100, h100 = found["models"]
    assert (h100["failures"], h100["gpu_hours"]) == (11, 2 * (20 * 720 - 130))
    assert h100["low_gpu_hours"] < h100["mtbf_gpu_hours"] < h100["high_gpu_hours"]
    assert (a100["mtbf_gpu_hours"], a100["high_gpu_hours"], round(a100["low_gpu_hours"])) == (None, None, 481)
    text = run("lemons", *PERIOD, "--database", database_url).stdout
    for said in ("2 lemons among 20 nodes", "(5 of Xid 79)", "No failure in 1,440", "1 node could not be"):
        assert said in text


def test_each_fault_counts_once_and_some_never(failing):
    for number in range(8):
        failing.fault("n0", 3 + number * 0.4)
        failing.fault("n1", 3.5 + number / 1440, index=number % 2, cause=("Xid 48", "Xid 74")[number // 4])
    for day in DAYS:
        failing.fault("n2", day, subject=f"n2{DRILL_SUFFIX}", is_taken_out=True)
        wrong = failing.fault("n3", day + 0.1, resolution="false_positive", is_taken_out=True)
        failing.fault("n4", day + 0.1, caused_by=wrong.id, link="same_fault")
        failing.maintain("n5", day, hours=8)
        failing.fault("n5", day + 0.2, cause="Xid 119")
        failing.fault("n6", day + 0.3, cause="hang")
        failing.go_down("n7", day, minutes=3)
        for number in range(15, 20):
            failing.fault(f"n{number}", day + 1 + number / 1440, cause="power brake")
            failing.go_down(f"n{number}", day + 2, minutes=60)
    dead = failing.fault("n8", 9)
    failing.go_down("n8", 9 - 1 / 1440, minutes=90)
    failing.fault("n9", 9, cause="Xid 74", caused_by=dead.id, link="symptom")
    failing.go_down("n10", 20, minutes=30)
    pattern = failing.fault("n11", 25, kind="repeat_offender")
    failing.fault("n11", 25.1, caused_by=pattern.id, link="symptom")
    ranks = ranked(failing)
    once = dict.fromkeys(("n0", "n1", "n8", "n10", "n11"), 1)
    assert {name: each.failures for name, each in ranks.items() if each.failures} == once
    assert {o: own.out_of_service_hours for o, own in ranks.items() if own.out_of_service_hours} == {
        "n8": 1.5,
        "n10": 0.5,
    }


def test_a_gpu_that_fails_again_within_a_day_of_each_repair_is_a_lemon(failing):
    for number in range(8):
        failing.fault("n0", 3 + number * 0.8, is_taken_out=True)
        failing.fault("n1", 3 + number * 0.8)
    ranks = ranked(failing)
    assert (ranks["n0"].failures, ranks["n1"].failures, lemons(ranks)) == (8, 1, {"n0"})


@pytest.mark.parametrize(
    ("nodes", "peers_failures", "said"),
    [
        (1, 0, "to show that they are lemons: n0 (5 times)"),
        (2, 0, "to show that they are lemons: n0 (5 times)"),
        (3, 0, "1 lemon among 3 nodes"),
        (2, 3, "No lemon among 2 nodes"),
    ],
)
def test_a_small_fleet_hears_of_the_node_that_keeps_failing(one_database, nodes, peers_failures, said):
    failing = FailingFleet(one_database, nodes)
    for day in DAYS:
        failing.fault("n0", day)
    for day in DAYS[:peers_failures]:
        failing.fault("n1", day + 1, index=day % 2)
    failing.store()
    for command in ("lemons", "report"):
        assert said in run(command, *PERIOD, "--database", one_database.url).stdout


def test_a_node_that_is_long_out_of_service_is_listed_though_it_failed_only_once_or_earlier(failing):
    failing.fault("n0", -0.5, hours=40 * 24, is_taken_out=True)
    failing.output.nodes = [each for each in failing.output.nodes if each.at_ms < END_MS]
    failing.fault("n1", 3, hours=20 * 24, is_taken_out=True)
    for number in range(2, 16):
        for day in DAYS[:2]:
            failing.fault(f"n{number}", day + number / 10, hours=1.1, is_taken_out=True)
    failing.store()
    earlier, once, *_ = run_json("lemons", *PERIOD, "--database", failing.database.url)["others"]
    assert (earlier["node"], earlier["out_of_service_hours"], earlier["failures"]) == ("n0", 720, 0)
    assert (once["node"], round(once["out_of_service_hours"])) == ("n1", 480)


def test_a_model_that_fails_more_and_a_busy_node_make_no_lemon(failing):
    for number in range(6):
        failing.add_node(f"b{number}", "B200")
        for day in DAYS:
            failing.fault(f"b{number}", day + number / 10, index=day % 2)
    failing.run(["n0"], 0, "ada", hours=719)
    for number in range(1, 20):
        failing.run([f"n{number}"], number - 1, "ada", hours=12)
    for day in DAYS:
        failing.fault("n0", day + 1, index=day % 2)
    failing.fault("n1", 0.2)
    ranks = ranked(failing)
    assert (lemons(ranks), ranks["n0"].failures, ranks["b0"].failures) == (set(), 5, 5)
    assert ranks["n0"].expected_failures > 10 * ranks["n2"].expected_failures


def test_failures_go_with_a_card_unless_its_successor_fails_too(failing):
    for day in DAYS:
        failing.fault("n0", day)
        failing.fault("n1", day + 1)
    failing.install("n0", 24, "GPU-new")
    failing.install("n2", 25, "GPU-n0-0")
    failing.install("n1", 14, "GPU-second")
    ranks = ranked(failing)
    assert lemons(ranks) == {"n1", "n2"}
    assert (ranks["n1"].gpu, ranks["n1"].failures, ranks["n2"].gpu.uuid) == (None, 5, "GPU-n0-0")
    assert "5 more failures went with a card that has been replaced." in ranks["n0"].evidence


def test_failed_jobs_make_a_lemon_only_when_many_peoples_fail_there(failing):
    for day in range(16):
        for number in range(20):
            fails = number == 0 or (day + number) % 20 == 0
            failing.run([f"n{number}"], day, f"user-{day % 8}", fails)
        failing.run(["n1"], day + 0.1, "buggy", fails=True, workload=f"sweep-{day}")
        failing.run(["n1"], day + 0.2, "buggy", fails=True, workload=f"sweep-{day}")
        failing.run(
            [f"n{number}" for number in range(12, 20)], day + 0.5, f"user-{day % 8}", True, 1, "large"
        )
    ranks = ranked(failing)
    assert (lemons(ranks), ranks["n0"].findings) == ({"n0"}, ("failed_jobs",))
    assert (ranks["n1"].failed_jobs, ranks["n19"].failed_jobs) == (16, 1 + 16 / 8)
    assert "Runs of 8 users or namespaces failed there" in ranks["n0"].evidence[0]


def test_a_simulated_month_has_its_lemons_named_and_no_innocent(one_database):
    simulated = month.Month(seed=3, node_count=120)
    simulated.store(one_database)
    period = to_datetime(month.START_MS), to_datetime(month.END_MS)
    named = lemon_report(find_ranking(one_database, *period, DetectionSettings()), lambda *_: True).lemons
    roles = {node.name: node.role for node in simulated.nodes}
    assert len(named) >= 2
    assert {roles[each.node] for each in named} <= set(month.LEMONS)


def test_a_project_sees_only_its_own_nodes_and_their_own_time(failing, write):
    failing.add_node(SCRIPT, pool="shared")
    failing.add_node("moved", pool="shared")
    failing.move("moved", 28, "train")
    for day in DAYS:
        failing.fault("n0", day)
        failing.fault(SCRIPT, day + 1, pool="shared", lost_gpu_hours={"H100": 1})
        failing.fault("moved", day + 2, cause="Xid 48", pool="shared")
    failing.store()
    tokens = (
        Token("a", str(write("alpha" * 5)), "viewer", "alpha"),
        Token("b", str(write("every" * 5, "every")), "viewer"),
    )
    with serving(failing.database.url, web=WebSettings(tokens=tokens)) as client:
        client.headers["authorization"] = f"Bearer {'every' * 5}"
        assert len(client.api("/lemons")["lemons"]) == 3
        page = client.get("/api/v1/report/export", params={"days": 30}).text
        assert "&lt;script&gt;" in page
        assert "<script" not in page
        client.headers["authorization"] = f"Bearer {'alpha' * 5}"
        report = client.api("/report", days=30)
        assert [each["node"] for each in client.api("/lemons")["lemons"]] == ["n0"]
        assert (report["response"]["alerts"], report["incidents"]) == (5, [])
        assert [each["failures"] for each in report["reliability"]["models"]] == [5]
        assert "script" not in str(report)
        assert client.api("/node/reliability", cluster="prod", node="n0")["is_lemon"]
        for node in (SCRIPT, "moved", "missing"):
            answer = client.get("/api/v1/node/reliability", params={"cluster": "prod", "node": node})
            assert answer.status_code == 404


def test_an_empty_database_and_an_impossible_period(one_database):
    url = one_database.url
    assert run("lemons", "--database", url).stdout == "No node has reported in this period.\n"
    assert "is in the future" in refusal("lemons", "--since", "2999-01-01", "--database", url)
    assert "before anything" in refusal("report", "--until", "0001-01-02", "--database", url)
    assert run_json("report", "--since", "0001-01-02", "--database", url)["goodput"] is None
