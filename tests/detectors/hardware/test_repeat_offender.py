"""GPUs and nodes that keep failing, and programs that would fail anywhere."""

import pytest
from msgspec.structs import replace

from tests.support.pod_states import POD, with_pods
from tests.support.scenarios import Scenario, judge


def faulty(workloads, gpus, code=31):
    scenario = Scenario(60 * len(gpus), every_s=300)
    for number, (workload, gpu) in enumerate(zip(workloads, gpus, strict=True)):
        scenario.held_by(f"{workload}-{number}", 60 * number).xid(60 * number + 10, code, gpu)
    return scenario


def test_one_gpu_that_faults_under_three_programs_is_one_more_page_and_not_two():
    assert faulty("abc", [1, 1, 1]).alerts() == [("xid", [1]), ("xid", [1]), ("repeat_offender", [1])]


def test_a_node_whose_gpus_take_turns_to_fail_is_named():
    (incident,) = faulty("abcd", [0, 1, 2, 3], code=94).of_kind("repeat_offender")
    assert (incident.cause, incident.nodes, incident.gpus) == ("one node", ("n1",), ())


@pytest.mark.parametrize(("workloads", "gpus"), [("aaaa", [1, 1, 1, 1]), ("abcd", [0, 1, 2, 3])])
def test_buggy_programs_are_no_mark_against_the_hardware(workloads, gpus):
    assert faulty(workloads, gpus).of_kind("repeat_offender") == []


@pytest.mark.parametrize(("failures_elsewhere", "named"), [(0, True), (8, False)])
def test_a_node_on_which_unrelated_pods_keep_failing_is_named_unless_they_do_everywhere(
    failures_elsewhere, named
):
    states = []
    for number in range(21):
        here = number >= 16
        pod = replace(
            POD, name=f"p{number}", uid=str(number), workload=f"w{number}", node="n1" if here else "other"
        )
        failed = here or (number % 2 and number < 2 * failures_elsewhere)
        states += [
            (1 + 2 * number, [pod]),
            (2 + 2 * number, [replace(pod, state="finished", exit_code=int(failed))]),
        ]
    incidents = judge(with_pods(states), Scenario(60, 1, 30, node="other").held_by("other-1")).incidents()
    assert [(each.kind, each.nodes) for each in incidents] == [("repeat_offender", ("n1",))] * named
