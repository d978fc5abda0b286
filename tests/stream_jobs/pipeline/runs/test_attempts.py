"""How pods, Slurm's jobs and bare bindings become attempts, and that restarts of the worker change none."""

import pytest
from msgspec.structs import replace

from schemas.events import Binding, Bindings, Timed, as_recording
from tests.support.database_check import assert_stored_as_in_memory, play, stored_attempts
from tests.support.queues import entry, pod
from tests.support.runs import attempts_of, ending, job_node, log_of
from tests.support.scenarios import START_MS, Scenario, at_minute, records
from tests.support.slurm_answers import START_S, job, node, running, slurm_log


def minutes(attempt):
    return tuple(at_ms and (at_ms - START_MS) / 60_000 for at_ms in (attempt.started_ms, attempt.ended_ms))


def rank(number, uid="", **fields):
    found = pod(f"train-{number}", 2, f"n{number}", run="gang", **fields)
    return replace(found, uid=found.uid + uid)


def failed(number, minute, code=1, reason="Error", **fields):
    exit = {"exit_code": code, "exit_reason": reason, "exited_ms": at_minute(minute)}
    return rank(number, **{"state": "finished"} | exit | fields)


def restarted(number, minute, times=1):
    return failed(number, minute, state="running", restarts=times)


GANG = {
    0: [rank(1), rank(2)],
    3: [restarted(1, 3), rank(2)],
    4: [restarted(1, 3), restarted(2, 4)],
    10: [failed(1, 9.9, restarts=1), restarted(2, 4)],
    10.5: [failed(1, 9.9, restarts=1), failed(2, 10, 137, "OOMKilled", restarts=1)],
    11: [rank(1, "b"), rank(2, "b")],
    13: [failed(1, 13, 0, "Completed", uid="b"), failed(2, 13, 0, "Completed", uid="b")],
}


def test_ranks_that_go_down_together_are_one_failure_and_the_first_is_named():
    found = attempts_of(log_of(GANG, nodes=("n1", "n2")))
    assert [(minutes(o), o.restarts, o.outcome, o.exit.reason, o.exit.pod) for o in found[:2]] == [
        ((0, 3), 0, "failed", "Error", "train-1"),
        ((3, 10), 1, "failed", "OOMKilled", "train-2"),
    ]
    assert [(minutes(o), o.restarts, o.outcome) for o in found[2:]] == [((11, 13), 2, "succeeded")]
    assert [(each.nodes, each.gpu_count) for each in found] == [(["n1", "n2"], 4)] * 3


def test_a_lost_node_explains_the_ranks_that_failed_before_kubernetes_noticed():
    lost = rank(2, exit_reason="DeletionByTaintManager", deleted=True)
    changes = {0: [rank(1), rank(2)], 2: [failed(1, 2), rank(2)], 8: [failed(1, 2), lost], 9: []}
    (found,) = attempts_of(log_of(changes))
    assert (found.exit.reason, found.exit.node) == ("DeletionByTaintManager", "n2")


def test_a_back_off_lies_between_attempts_and_a_deletion_is_no_failure():
    backing_off = replace(restarted(1, 2, 0), reason="CrashLoopBackOff")
    changes = {
        0: [rank(1)],
        2: [backing_off],
        9: [restarted(1, 2)],
        10: [replace(restarted(1, 2), deleted=True)],
    }
    found = attempts_of(log_of(changes | {11: []}))
    assert [(minutes(o), o.outcome, o.exit.code) for o in found] == [
        ((0, 2), "failed", 1),
        ((9, 11), "stopped", None),
    ]


def test_the_wait_in_a_queue_counts_though_no_pod_was_made_yet():
    admitted = entry("kueue", "train-a", state="running")
    changes = {0: [entry("kueue", "train-a")], 7: [admitted], 8: [admitted, rank(1, created_ms=at_minute(7))]}
    (found,) = attempts_of(log_of(changes))
    assert (found.queued_ms, found.started_ms) == (at_minute(0), at_minute(8))


def test_a_pod_that_its_node_reports_first_is_one_run():
    changes = ending(1)
    changes[1] = changes.pop(0)
    (found,) = attempts_of(
        log_of({at: [replace(o, run="uid") for o in own] for at, own in changes.items()}, job_node())
    )
    assert (found.run, found.source, [gpu.ref.index for gpu in found.held]) == ("uid", "kubernetes", [0, 1])


def test_unnamed_gpus_that_turn_out_to_be_ranks_are_one_run():
    stages = {
        0: (),
        5: (Binding("n/a", ("a",)), Binding("n/b", ("b",))),
        9: (Binding("n/a@1", ("a", "b")),),
        12: (),
    }
    events = [Timed(at_minute(minute), Bindings("n", own)) for minute, own in stages.items()]
    (found,) = attempts_of(as_recording(events, "test"))
    assert (found.run, minutes(found), found.gpu_count, found.outcome) == ("n/a@1", (5, 12), 2, "unknown")


def test_a_run_that_is_gone_after_its_nodes_silence_ended_with_the_silence():
    (found,) = attempts_of(records(Scenario(30, 1, 30).silent(5, 25).held_by(None, 25)))
    assert (minutes(found), found.was_under_way) == ((0, 4.5), True)


def slurm_job(minute):
    if 1 <= minute < 5:
        return [node("n1"), running(7, "n1", [0, 1])]
    again = {"restart_cnt": 1, "submit_time": START_S + 290, "start_time": START_S + 420}
    if 5 <= minute < 7:
        return [node("n1", state="down"), job(7, **again)]
    if 7 <= minute < 15:
        return [node("n1"), running(7, "n1", [0, 1], **again)]
    ended = job(7, "OUT_OF_MEMORY", 2, nodes="n1", exit_code=253, end_time=START_S + 840, **again)
    return [node("n1"), *[ended] * (15 <= minute < 19)]


def slurms_log():
    scenario = job_node().held_by("slurm/7", 0, 14, [0, 1]).held_by(None, 4.5, 7)
    return slurm_log(21, slurm_job, scenario)


def test_slurms_word_replaces_what_the_node_saw_first():
    found = attempts_of(slurms_log())
    assert [(o.source, o.exit.reason, o.exit.node, len(o.held), o.ended_ms - START_MS) for o in found] == [
        ("slurm", "NODE_FAIL", "n1", 2, 290_000),
        ("slurm", "OUT_OF_MEMORY", "", 2, 840_000),
    ]


@pytest.mark.parametrize("make", [slurms_log, lambda: log_of(GANG, job_node(), nodes=("n1", "n2"))])
def test_restarts_and_replays_change_nothing(make, one_database):
    log = make()
    for number, cut in enumerate(range(9, len(log), 17)):
        play(one_database, log[:cut], checkpoint=number % 3 == 1)
    play(one_database, log)
    assert_stored_as_in_memory(one_database, "test", log)
    assert len(stored_attempts(one_database)) >= 2


def test_a_pod_that_kubelet_still_lists_is_no_new_run():
    (found,) = attempts_of(log_of(ending(1), job_node(until=20)))
    assert (found.source, minutes(found)) == ("kubernetes", (0, 14))


def test_bindings_from_a_spool_keep_their_times():
    stages = {3: (Binding("job", ("a",), "train"),), 8: ()}
    late = [Timed(at_minute(30), Bindings("n", own), (30 - at) * 60_000) for at, own in stages.items()]
    (found,) = attempts_of(as_recording([Timed(at_minute(0), Bindings("n", ())), *late], "test"))
    assert minutes(found) == (3, 8)


def test_impossible_times_and_names_are_stored_all_the_same(database):
    name = "".join(chr(0x1F300 + 7 * number % 700) for number in range(1000))
    odd = pod(name, 1e308, name, created_ms=-(2**62), started_ms=2**62, exited_ms=-1, restarts=0)
    play(database, log_of({1: [odd], 2: [replace(odd, state="finished", exit_code=1, restarts=2**40)]}))
    (found,) = stored_attempts(database)
    assert (minutes(found.attempt), found.attempt.outcome) == ((1, 2), "failed")
