import re

import pytest

from detectors.scheduling.work import waiting_work
from tests.support.scenarios import minute_of
from tests.support.slurm_answers import job, judged, node, objects, running

FULL = [node("a"), running(1, "a", [0, 1, 2, 3])]
HALVES = [node("a"), node("b"), running(1, "a", [0, 1]), running(2, "b", [0, 1])]
HUNGRY = running(1, "a", [0], tres_alloc_str="cpu=60,mem=1G")


def stalls(records_at, minutes=36):
    return [each for each in judged(minutes, records_at).incidents() if each.kind == "queue_stalled"]


@pytest.mark.parametrize(
    ("records", "cause", "severity", "words"),
    [
        (
            [*FULL, job(9)],
            "capacity",
            "info",
            "Job 9 of vision/ada/train has waited 34 min for 1 GPU: no fit",
        ),
        (
            [*FULL, node("b", partitions=["x"]), job(9)],
            "capacity",
            "info",
            "4 more free on nodes that it can't",
        ),
        ([*FULL, node("b", "DRAIN"), job(9)], "capacity", "info", "4 more on nodes that are drained or down"),
        ([*FULL, node("b", "RESERVED"), job(9)], "capacity", "info", "no fitting GPU is free"),
        ([*FULL, node("b", features=""), job(9, features="ib")], "capacity", "info", "no fitting GPU"),
        ([*FULL, node("b", gres="gpu:l4:4"), job(9, tres_per_node="gpu:h100:1")], "capacity", "info", "of 4"),
        ([*HALVES, job(9, gpus=4)], "fragmentation", "warning", "4 fitting GPUs are free, but at most 2"),
        (
            [*HALVES, job(9, gpus=0, tres_per_job="gpu:4")],
            "other",
            "info",
            "Slurm gives the reason Resources",
        ),
        ([*HALVES, job(9, state_reason="Priority")], "priority", "info", "higher priority are ahead"),
        ([*FULL, job(9, state_reason="Licenses")], "other", "info", "the reason Licenses"),
        ([node("a"), HUNGRY, job(9, tres_req_str="cpu=8")], "cpu_memory", "warning", "too little CPU"),
        ([node("a"), job(9, state_reason="AssocGrpGRES")], "quota", "info", "account vision is at its limit"),
        ([node("a"), job(9, state_reason="QOSMaxGRESPerUser")], "quota", "info", "ada in QOS normal is at"),
        (
            [node("a"), node("b", state="down"), job(9, node_count=2)],
            "no_fitting_node",
            "warning",
            "down (b)",
        ),
        ([node("a"), node("b", "DRAIN"), job(9, required_nodes="b")], "no_fitting_node", "info", "down (b)"),
        ([node("a"), job(9, state_reason="ReqNodeNotAvail")], "no_fitting_node", "info", "are reserved"),
        ([node("a", "POWERED_DOWN"), job(9)], "no_fitting_node", "info", "powered down"),
        (
            [*FULL, job(9, state_reason="DependencyNeverSatisfied")],
            "other",
            "warning",
            "can't start it as it",
        ),
    ],
)
def test_causes_in_slurms_words(records, cause, severity, words):
    (found,) = stalls(lambda _: records)
    assert (found.cause, found.severity) == (cause, severity)
    assert words in found.summary
    assert not re.search(
        "pod|kubectl|cordon|reclaim|namespace", f"{found.summary} {found.action} {found.muted}"
    )


def test_jobs_of_one_age_are_in_the_order_of_their_ids():
    assert [each.name for each in waiting_work(objects(job(10), job(9)))] == ["slurm/9", "slurm/10"]


def test_what_is_meant_to_wait_is_no_stall():
    held = [
        job(n, state_reason=o) for n, o in enumerate(("Dependency", "JobHeldUser", "JobArrayTaskLimit"), 2)
    ]
    assert stalls(lambda _: [*FULL, *held]) == []


def test_an_array_is_stalled_only_while_no_task_starts():
    def array(first):
        return job(9, array_job_id=9, array_task_string=f"{first}-999")

    assert stalls(lambda minute: [*FULL, array(minute // 5)]) == []
    (found,) = stalls(lambda _: [*FULL, array(0)])
    assert found.summary.startswith(
        "1,000 jobs of vision/ada/train have waited 34 min on average for 1,000 GPUs"
    )


def test_a_controller_that_is_unheard_ends_no_stall():
    def records_at(minute):
        return None if 20 < minute < 50 else [*FULL, *[job(9)] * (minute < 50)]

    (found,) = stalls(records_at, 60)
    assert minute_of(found.resolved_at) >= 55
