"""A Slurm cluster's jobs, as the controller and the nodes each see them."""

from collections import Counter

import pytest
from msgspec.structs import replace

from collectors.bindings.processes import job_binding
from collectors.cluster.buckets import into_buckets
from schemas.events import Binding, Status
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from tests.support.scenarios import IDLE, Scenario, minute_of
from tests.support.slurm_answers import START_S, job, judged, node, objects, running


class Node(Scenario):
    """Its collector sees the jobs that `held_by` names, under those bindings."""

    def __init__(self, minutes):
        super().__init__(minutes, every_s=30)
        self.held_by(None)

    def _binding(self, run, ids, runs):
        return replace(SEEN_AS[run], gpus=super()._binding(run, ids, runs).gpus)


SEEN_AS = {
    "by id": job_binding("5_0", "vision", "ada", "train"),
    "by number": job_binding("7", "", "ada", "python"),
    "unnamed": Binding("n1/0@1", ()),
    "by user": Binding("n1/99@1", (), "python", "ada", user="ada"),
    "a stranger": Binding("n1/99@1", (), "miner", "eve", user="eve"),
}
TASK = running(7, "n1", [0, 1], array_job_id=5, array_task_id=0)


def gpu_minutes(run):
    found = Counter()
    for row in run.ledger():
        found[row.account.workload] += row.gpu_ms / 60_000
    return pytest.approx(dict(found), abs=1.1)


def of_kind(run, kind):
    return [each for each in run.incidents() if each.kind == kind]


@pytest.mark.parametrize("seen", ["by id", "by number", "unnamed", "by user"])
def test_a_job_that_both_see_is_one_run_and_billed_once(seen):
    gpus = Node(40).set(**IDLE).held_by(seen, 5, 20, [0])
    run = judged(40, lambda _: [node("n1"), TASK], gpus)

    assert gpu_minutes(run) == {"ada/train": 80, "": 80}
    (idle,) = of_kind(run, "idle_holding")
    assert (idle.run, [gpu.index for gpu in idle.gpus], idle.resolved_at) == ("slurm/5_0", [0, 1], None)
    assert 30 <= minute_of(idle.alerted_at) <= 32


def test_the_node_knows_best_which_gpu():
    gpus = Node(15).set(gpus=[0, 1], **IDLE).held_by("by id", gpus=[2, 3])
    run = judged(15, lambda _: [node("n1"), TASK, running(8, "n1", [2, 3], name="nap")], gpus)

    assert gpu_minutes(run) == {"ada/train": 30, "ada/nap": 30}
    (idle,) = of_kind(run, "idle_holding")
    assert (idle.run, [gpu.index for gpu in idle.gpus]) == ("slurm/8", [0, 1])


def test_a_strangers_process_is_not_the_jobs():
    run = judged(10, lambda _: [node("n1"), TASK], Node(10).held_by("a stranger", gpus=[0]))
    assert gpu_minutes(run) == {"ada/train": 10, "miner": 10, "": 20}


def test_an_ended_job_is_billed_only_for_what_its_processes_keep():
    ended = TASK | {"job_state": "TIMEOUT", "gres_detail": []}
    gpus = Node(20).held_by("by id", 0, 15, [0])
    run = judged(20, lambda minute: [node("n1"), TASK if minute < 10 else ended], gpus)
    assert gpu_minutes(run) == {"ada/train": 25, "": 55}


def test_while_the_controller_is_unheard_only_the_node_can_end_a_job():
    records = [node("n1"), TASK, running(8, "n1", [2], name="nap")]
    gpus = Node(30).held_by("by id", 0, 20, [0, 1])
    run = judged(30, lambda minute: records if minute < 5 else None, gpus)
    assert gpu_minutes(run) == {"ada/train": 40, "ada/nap": 30, "": 50}


@pytest.mark.parametrize(
    ("reason", "muted"), [("new fans", "the node is drained"), ("Kill task failed", None)]
)
def test_only_a_persons_drain_mutes(reason, muted):
    drained = node("n1", "DRAIN", reason=reason, reason_set_by_user="ada")
    run = judged(6, lambda _: [drained], Node(6).set(**IDLE).xid(3, 79))
    (found,) = of_kind(run, "xid")
    assert (found.muted, bool(found.alerted_at)) == (muted, not muted)


@pytest.mark.parametrize(
    ("hosts", "name"),
    [(["n1.hpc.example"], "n1.hpc.example"), (["n1", "n1.a"], "n1"), (["n1.a", "n1.b"], "n1")],
)
def test_slurms_short_name_finds_the_one_host_that_has_it(hosts, name):
    def report(cache, *records):
        return [change for bucket in into_buckets(objects(*records), 16) for change in cache.apply(bucket)]

    cache = ClusterCache()
    report(cache, node("n1"), TASK)
    for host in hosts:
        cache.note_status(Status(host, ()))
    report(cache, node("n1"), TASK)
    assert (cache.node(name).slurm.name, len(cache.slurm_jobs_on(name))) == ("n1", 1)
    assert len(cache.all()) == len(hosts) + 2
    cache.load(cache.all())
    assert report(cache, node("n1"), TASK) == []
    report(cache)
    assert len(cache.all()) == len(hosts)


def test_slurm_is_not_blamed_for_gpus_that_it_does_not_offer():
    assert judged(20, lambda _: [node("n1", gres="gpu:2")], Node(20).set(**IDLE)).incidents() == []


def ended(id, state="FAILED", code=1, **fields):
    return job(id, state, nodes="n1", exit_code=code << 8, end_time=START_S + 20, **fields)


@pytest.mark.parametrize(
    ("jobs_at", "cause"),
    [
        (lambda n: [ended(n)], "exit code 1"),
        (lambda n: [ended(n, "OUT_OF_MEMORY", 0)], "OUT_OF_MEMORY"),
        (lambda n: [job(1, restart_cnt=n, exit_code=7 << 8, state_reason="BeginTime")], "exit code 7"),
        (lambda n: [job(1, restart_cnt=n, state_reason="BeginTime")], None),
        (lambda n: [ended(n, ("TIMEOUT", "CANCELLED", "PREEMPTED", "NODE_FAIL")[n % 4])], None),
        (lambda n: [ended(n, batch_flag=False, name="bash")], None),
        (lambda n: [ended(n), ended(100 + n, "COMPLETED", 0)], None),
    ],
)
def test_crash_loops(jobs_at, cause):
    found = of_kind(judged(15, lambda minute: [node("n1"), *jobs_at(1 + minute // 3)]), "crash_loop")
    assert [(each.cause, each.severity) for each in found] == [(cause, "warning")] * bool(cause)
    assert all("scontrol hold" in each.action and "kubectl" not in each.action for each in found)


@pytest.mark.parametrize(
    ("minutes_ago", "said"), [((2, 20, 9, 25), ["failed 4 times in 23 min"]), ((2, 50, 200, 400), [])]
)
def test_jobs_that_are_first_seen_together_failed_when_slurm_says(minutes_ago, said):
    jobs = [
        ended(id) | {"start_time": START_S - 60 * (ago + 1), "end_time": START_S - 60 * ago}
        for id, ago in enumerate(minutes_ago, 1)
    ]
    found = of_kind(judged(2, lambda _: [node("n1"), *jobs]), "crash_loop")
    assert [each.summary.split(" has ")[1].split(",")[0] for each in found] == said
