"""Workloads that keep failing or restarting, with and without exit codes."""

import pytest
from msgspec.structs import replace

from tests.support.pod_states import POD, with_pods
from tests.support.scenarios import IDLE, Scenario, minute_of


def test_a_pod_that_keeps_restarting_is_one_alert_until_it_stops():
    ranks = [POD, replace(POD, name="train-b", uid="b")]
    states = [
        (4 * n, [replace(pod, restarts=n, exit_reason="Error", exit_code=1) for pod in ranks])
        for n in range(6)
    ]
    (incident,) = with_pods(states).incidents()
    assert (incident.kind, minute_of(incident.alerted_at), minute_of(incident.resolved_at)) == (
        "crash_loop",
        12,
        50,
    )
    assert incident.summary.startswith("ml/train has failed 5 times in 16 min, last with exit code 1")
    assert sum(incident.lost_gpu_hours.values()) == pytest.approx(4 * 20 / 60)


def tasks(endings, **more):
    states = []
    for number, (reason, code) in enumerate(endings):
        pod = replace(POD, name=f"task-{number}", uid=str(number), run=f"task-{number}")
        states += [
            (3 * number, [pod]),
            (3 * number + 2, [replace(pod, state="finished", exit_reason=reason, exit_code=code, **more)]),
        ]
    return with_pods(states)


def test_runs_that_fail_one_after_another_are_a_loop():
    (incident,) = tasks([("OOMKilled", 137)] * 3).incidents()
    assert (incident.cause, incident.action.startswith("Raise its limit")) == ("OOMKilled", True)


@pytest.mark.parametrize(
    "endings", [[("Error", 1), ("Completed", 0)] * 4, [("Evicted", 1), ("Error", 143)] * 3]
)
def test_some_failures_among_successes_and_evictions_are_none(endings):
    assert tasks(endings).incidents() == []


@pytest.mark.parametrize(
    ("said", "resources"),
    [
        (
            "The node was low on resource: memory. Container a was using 4395616Ki, request is 0",
            ["host memory"],
        ),
        ("Pod ephemeral local storage usage exceeds the total limit of containers 1Gi.", ["local disk"]),
        ('Usage of EmptyDir volume "scratch" exceeds the limit "1Gi".', ["local disk"]),
        (
            "The node was low on resource: ephemeral-storage. Container a was using 60Ki, which exceeds its",
            [],
        ),
        ("The node was low on resource: memory.", []),
    ],
)
def test_evictions_for_a_pods_own_use_are_a_loop(said, resources):
    found = tasks([("TerminationByKubelet", 137)] * 3, exit_detail=said).incidents()
    assert [each.cause for each in found if each.alerted_at] == [
        f"an eviction for its use of {o}" for o in resources
    ]


def test_replicas_that_each_restart_once_are_none():
    replicas = [replace(POD, name=f"r{n}", uid=f"r{n}", run=f"r{n}") for n in range(5)]
    states = [
        (2 * n, [replace(pod, restarts=int(at < n)) for at, pod in enumerate(replicas)]) for n in range(6)
    ]
    assert with_pods(states).incidents() == []


def short_runs(**levels):
    scenario = Scenario(40, every_s=10).set(**levels).held_by(None)
    for number in range(8):
        scenario.held_by(f"train-{number}", 4 * number + 1, 4 * number + 4)
    return scenario


def test_without_exit_codes_short_runs_that_do_no_work_are_a_loop():
    assert [kind for kind, _ in short_runs(**IDLE).alerts()] == ["crash_loop"]
    assert [(each.severity, each.lost_gpu_hours) for each in short_runs().incidents()] == [("info", {})]
    assert short_runs(**IDLE, memory_used_mib=lambda m: 3_000 * 1.5 ** (m // 4)).incidents() == []


def test_a_program_that_reloads_inside_one_run_is_a_loop_and_its_idleness_a_symptom():
    scenario = Scenario(40).set(**IDLE, memory_used_mib=lambda m: 30_000 * (m % 3 > 0.5))
    assert [kind for kind, _ in scenario.alerts()] == ["crash_loop"]


def test_a_program_that_only_empties_its_cache_keeps_its_context_and_is_no_loop():
    scenario = Scenario(40).set(utilization_pct=30, memory_used_mib=lambda m: 900 + 30_000 * (m % 3 > 0.5))
    assert scenario.of_kind("crash_loop") == []
