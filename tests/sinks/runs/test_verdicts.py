"""What a failure is put down to, from a log through the pipeline and the store."""

from datetime import timedelta

import pytest

from schemas.clock import to_datetime
from schemas.cluster import Problem
from schemas.events import Status, Timed, Xid
from sinks.incidents.handling import handle
from sinks.runs.reading import failed_attempts
from tests.support.database_check import play, stored_attempts, stored_incidents
from tests.support.runs import EXIT_MINUTE, ending, job_node, log_of
from tests.support.scenarios import START_MS, WAITING, at_minute, pci, records
from tests.support.slurm_answers import START_S, job, node, running, slurm_log

NO_LOG = Status("n1", (), ("no_kernel_log",))
LOG_BROKE = Status("n1", (Problem("kernel_log_unreadable", "denied"),))
LOW = "The node was low on resource: memory."
DISK = "The node was low on resource: ephemeral-storage. Container main was using 90Gi, request is 0."

CASES = {
    "a bug": (ending(1), job_node(), "application", True, "fine"),
    "no kernel log": (ending(1), job_node(status=NO_LOG), "application", False, "unknown"),
    "log lost later": (ending(1), job_node().event(16, LOG_BROKE), "application", False, "unknown"),
    "gap in readings": (ending(1), job_node().silent(9, 11), "application", False, "unknown"),
    "too soon to say": (ending(1), job_node(16), "application", False, "unknown"),
    "host memory": (ending(137, "OOMKilled"), job_node(), "host_memory", True, "fine"),
    "short node": (ending(137, "Evicted", exit_detail=LOW), job_node(), "host_memory", True, "fine"),
    "drained": (ending(143, "EvictionByEvictionAPI"), job_node(), "preemption", True, "fine"),
    "preempted cleanly": (ending(0, "PreemptionByScheduler"), job_node(), "preemption", True, "fine"),
    "deadline": (ending(143, "DeadlineExceeded"), job_node(), "time_limit", True, "fine"),
    "killed": (ending(137), job_node(), "unknown", False, "fine"),
    "deleted": (ending(143, deleted=True), job_node(), None, True, "fine"),
    "node gone": (ending(None, "DeletionByPodGC"), job_node(), "hardware", False, "unknown"),
    "full card": (
        ending(1),
        job_node().set(13, gpus=[1], memory_used_mib=81_000),
        "gpu_memory",
        False,
        "fine",
    ),
    "filled as it died": (
        ending(1, at=13.9),
        job_node(until=13.9).set(13.4, 14, gpus=[1], memory_used_mib=81_000),
        "gpu_memory",
        False,
        "fine",
    ),
    "said so itself": (ending(1, "GpuOutOfMemory"), job_node(), "gpu_memory", True, "fine"),
    "filled the disk": (ending(137, "Evicted", exit_detail=DISK), job_node(), "application", True, "fine"),
    "its Xid, watched": (ending(134), job_node().xid(13.9, 31), "application", True, "unknown"),
    "its Xid, early": (ending(1), job_node().xid(1, 31), "application", False, "unknown"),
    "a row, early": (ending(1), job_node().xid(1, 63, 1), "application", False, "faulty"),
    "early gap in the log": (
        ending(1),
        job_node().event(2, LOG_BROKE).event(3, Status("n1", ())),
        "application",
        False,
        "unknown",
    ),
    "full long ago": (ending(1), job_node().set(3, 5, memory_used_mib=81_000), "application", True, "fine"),
    "Xid before": (ending(1), job_node().xid(13.5, 79, 1), "hardware", True, "faulty"),
    "Xid after": (ending(1), job_node().xid(17, 48, 1), "hardware", True, "faulty"),
    "Xid much later": (ending(1), job_node().xid(20, 48, 1), "application", True, "fine"),
    "contained error": (ending(1), job_node().xid(13.9, 94, 1), "hardware", True, "faulty"),
    "a row to remap": (ending(1), job_node().xid(13, 63, 1), "application", False, "faulty"),
    "firmware": (ending(1), job_node().xid(13, 119), "driver", True, "faulty"),
    "its own Xid": (ending(134), job_node(status=NO_LOG).xid(13.9, 31), "application", True, "unknown"),
    "a drill": (ending(1), job_node().xid(13, 79, injected=True), "application", True, "fine"),
    "another GPU": (ending(1), job_node().xid(13, 48, 2), "application", False, "unknown"),
    "old, elsewhere": (ending(1), job_node().xid(1, 48, 2), "application", True, "fine"),
    "old, its own": (ending(1), job_node().xid(-3, 48, 1), "unknown", False, "faulty"),
    "Xid and OOM": (ending(137, "OOMKilled"), job_node().xid(17, 48), "host_memory", True, "faulty"),
    "deleted as broken": (ending(143, deleted=True), job_node().xid(12, 79), "hardware", False, "faulty"),
}


@pytest.mark.parametrize("case", CASES)
def test_causes(case, one_database):
    changes, scenario, *expected = CASES[case]
    play(one_database, log_of(changes, scenario))
    (verdict,) = (each.verdict for each in stored_attempts(one_database))
    assert [verdict.cause, verdict.is_settled, verdict.hardware] == expected, verdict
    assert ("The hardware was fine" in verdict.hardware_note) == (verdict.hardware == "fine")


def test_a_job_that_hangs_on_a_broken_gpu_until_its_deadline_is_the_hardwares(one_database):
    scenario = job_node(57, until=50).xid(10, 48, 1).set(10, 50, [0, 1], **WAITING)
    play(one_database, log_of(ending(143, "DeadlineExceeded", 50), scenario))
    ((_, verdict),) = ((each.attempt, each.verdict) for each in stored_attempts(one_database))
    assert (verdict.cause, verdict.is_settled) == ("hardware", True)


def test_a_leak_that_fills_the_card_settles_it(one_database):
    scenario = job_node(51, until=45).set(
        0, 45, [0, 1], memory_used_mib=lambda minute: 30_000 + 1140 * minute
    )
    play(one_database, log_of(ending(1, at=45), scenario))
    (found,) = stored_attempts(one_database)
    assert (found.verdict.cause, found.verdict.is_settled) == ("gpu_memory", True)


def test_a_fault_from_a_spool_comes_late_and_a_false_positive_takes_it_back(database):
    def verdict():
        return stored_attempts(database)[0].verdict

    scenario = job_node(30)
    scenario.extra.append(Timed(at_minute(28), Xid("n1", "xid", 48, pci(1)), 14 * 60_000))
    log = log_of(ending(1), scenario)
    play(database, [each for each in log if each.time_ms < at_minute(27)])
    assert verdict().hardware == "fine"
    play(database, log)
    assert (verdict().cause, verdict().blamed_nodes) == ("hardware", ("n1",))
    assert [gpu.index for gpu in verdict().blamed_gpus] == [1]

    exit_at, hour = to_datetime(at_minute(EXIT_MINUTE)), timedelta(hours=1)
    with database.transaction(write=False) as connection:
        (failed,) = failed_attempts(connection, to_datetime(START_MS), exit_at + hour)
        assert failed_attempts(connection, exit_at + hour, exit_at + 2 * hour) == []
    assert [gpu.ref.uuid for gpu in failed.attempt.held] == ["GPU-n1-0", "GPU-n1-1"]

    (xid,) = (each.id for each in stored_incidents(database) if each.kind == "xid")
    handle(database, [xid], "false_positive", "ada", "")
    assert (verdict().cause, verdict().hardware) == ("application", "fine")
    handle(database, [xid], "false_positive_undone", "ada", "")
    assert verdict().cause == "hardware"


@pytest.mark.parametrize(("xids", "cause"), [((), None), ((79,), "hardware")])
def test_with_no_scheduler_only_a_fault_shows_that_a_run_failed(xids, cause, one_database):
    scenario = job_node()
    for code in xids:
        scenario.xid(13.8, code)
    play(one_database, records(scenario))
    (found,) = stored_attempts(one_database)
    assert (found.attempt.outcome, found.verdict.cause, found.verdict.is_settled) == ("unknown", cause, False)


@pytest.mark.parametrize(
    ("partition", "after_s", "cause"),
    [("urgent", 2, "preemption"), ("main", 2, "unknown"), ("urgent", 200, "unknown")],
)
def test_a_requeue_between_two_readings_is_told_by_the_job_that_took_its_place(
    partition, after_s, cause, one_database
):
    def listed(minute):
        if minute < 2:
            return [node("n1"), running(7, "n1", [0, 1])]
        other = running(8, "n1", [0, 1], partition=partition, start_time=START_S + 100 + after_s)
        requeued = job(7, restart_cnt=1, submit_time=START_S + 100)
        return [node("n1"), requeued, *[other] * (60 * minute >= 100 + after_s)]

    play(one_database, slurm_log(7, listed))
    (verdict,) = (each.verdict for each in stored_attempts(one_database) if each.attempt.run == "slurm/7")
    assert (verdict.cause, verdict.is_settled) == (cause, False)
