"""`warpvane status`, on what the pipeline has stored."""

import time
from contextlib import closing

import pytest

from schemas.clock import MINUTE_MS
from schemas.cluster import ClusterState, Pod, Problem, QueuedWork, Watcher
from schemas.events import Message, Record, Status
from schemas.wire import encode_message
from sinks.database.connection import Database
from sinks.database.queries import Scope, find_objects
from sinks.history.usage import read_usage
from tests.support import queues
from tests.support.commands import run, run_json
from tests.support.database_check import play
from tests.support.scenarios import IDLE, Scenario, records
from warpvane.settings.all import Settings
from warpvane.web.views.nodes import build_node_views

URL = "sqlite:///warpvane.db"


def status(log):
    with closing(Database(URL)) as database:
        database.migrate()
        play(database, log)
    return run("status").stdout


def ago_ms(minutes):
    return time.time_ns() // 10**6 - minutes * MINUTE_MS


def stated(minutes_ago, *objects):
    return [Record(ago_ms(minutes_ago), Message(1, "watcher", 1, 0, ClusterState(0, 1, objects)))]


def pod(name, workload, **fields):
    return Pod(name=name, namespace="ml", uid=name, state="waiting", workload=workload, run=name, **fields)


def test_a_queues_entry_stands_for_its_pods():
    shown = status(
        stated(
            0,
            QueuedWork(name="gang", namespace="ml", scheduler="volcano", state="waiting", workload="gang"),
            *(pod(f"rank-{rank}", "llm", pod_group="gang", reason="no room") for rank in range(4)),
            QueuedWork(name="job-1", namespace="ml", scheduler="kueue", state="waiting", workload="tune"),
            pod("tune-0", "tune"),
            pod("alone", "alone"),
        )
    )
    assert "3 waiting" in shown
    assert "(volcano gang) wants GPUs since T+0:00:00; unknown: it doesn't say" in shown
    assert '("no room")' in shown
    assert [name in shown for name in ("job-1", "alone", "rank-", "tune-0")] == [True, True, False, False]


def test_a_long_queue_is_summed_up_by_cause():
    asking = {"requests": {"nvidia.com/gpu": 1}}
    pods = [pod(f"job-{n}", "job", created_ms=ago_ms(n), **asking) for n in range(41)]
    shown = status(stated(0, *pods))
    assert "no_fitting_node: 41 waiting, for 20 min on average" in shown
    assert ("(pod job-40)" in shown, "(pod job-0)" in shown, "and 21 more" in shown) == (True, False, True)
    waiting = run_json("status")["waiting"]["test"]
    assert (len(waiting["items"]), waiting["by_kind"]["pod"]["count"]) == (41, 41)


def test_idle_allocations_are_named_and_waits_end_where_the_news_does():
    held = [queues.node("n1", 4), queues.pod("train-1", 4, "n1"), queues.pod("job")]
    shown = status(queues.stated(15, lambda _: held, Scenario(15, every_s=60).set(**IDLE)))
    assert "idle_gpus: ml/train holds 4 fitting GPUs idle" in shown
    waiting = run_json("status")["waiting"]["test"]
    assert (waiting["stale"], waiting["mean_wait_s"]) == (True, 900)


@pytest.mark.parametrize(
    ("reported_minutes_ago", "received_minutes_ago", "warning"),
    [(1, 0, None), (30, 0, "pods and nodes have not been read"), (30, 20, "nothing has been stored")],
)
def test_old_news_is_marked_stale(reported_minutes_ago, received_minutes_ago, warning):
    watcher = Watcher(name="collect-cluster", state="ok", stated_ms=ago_ms(reported_minutes_ago))
    received = Record(ago_ms(received_minutes_ago), Message(1, "node", 1, 0, Status("n1", ())))
    shown = status([*stated(reported_minutes_ago, watcher), received])
    assert [warning in line for line in shown.splitlines() if "Stale" in line] == [True] * bool(warning)


def test_a_collector_that_has_gone_silent_is_not_shown_as_well():
    quiet = Scenario(20, 1, 30).silent(5, 21).event(1, Status("n1", ()))
    assert "Silent   n1 and its 1 GPU" in status(records(quiet, Scenario(20, 1, 30, node="other")))
    assert run_json("status")["silent_nodes"] == {"test": ["n1"]}


def test_analyze_says_that_a_file_of_cluster_state_has_no_samples(write):
    ((time_ms, message),) = stated(0, pod("alone", "alone"))
    file = write(f'{{"time_ms":{time_ms},"message":{encode_message(message).decode()}}}\n', "cluster.jsonl")
    assert run("analyze", file).stdout.startswith("Read no GPU samples, over")


@pytest.mark.parametrize("limits", [("exporter", "no_kernel_log"), ()])
def test_an_exporters_missing_fields_are_named_and_its_limits_are_no_blindness(limits):
    scenario = Scenario(3)
    log = list(records(scenario))
    earlier = Problem("earlier_xid", "GPU 0 had Xid 13 before we came")
    log.append(Record(log[-1].time_ms, Message(1, "other", 1, 0, Status(scenario.node, (earlier,), limits))))
    shown = status(log)
    assert "Blind" not in shown
    line = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL, counter, Read by memory_errors."
    signs = line in shown.splitlines(), "memory_errors is off" in shown, "1 node with no kernel log" in shown
    assert set(signs) == {bool(limits)}
    assert "GPU_UTIL" not in shown
    assert (line in str(run_json("status")["missing_fields"])) == bool(limits)


@pytest.mark.parametrize(
    ("kind", "is_blind"), [("stopped", False), ("earlier_xid", False), ("exporter_unreachable", True)]
)
def test_status_and_the_dashboard_agree_on_what_is_blindness(kind, is_blind):
    scenario = Scenario(3)
    log = list(records(scenario))
    event = Status(scenario.node, (Problem(kind, "why"),), ("exporter", "no_kernel_log"))
    shown = status([*log, Record(log[-1].time_ms, Message(1, "other", 1, 0, event))])
    with closing(Database(URL)) as database:
        ((cluster, objects),) = find_objects(database, Scope()).items()
        (view,) = build_node_views(read_usage(database, cluster), objects, [], Settings().price_list())
    assert ("Blind" in shown, bool(view.node.problems)) == (is_blind, is_blind)
