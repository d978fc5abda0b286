"""A run against its workload's earlier runs."""

import pytest

from tests.support.repeated_runs import repeat_runs
from tests.support.scenarios import Scenario, judge


@pytest.mark.parametrize(
    ("cause", "minutes", "memory_mib"),
    [("long run", 60, 20_000), ("large run", 15, 45_000), (None, 30, 24_000)],
)
def test_a_run_is_compared_with_earlier_ones(cause, minutes, memory_mib):
    scenario = Scenario(130 + minutes, 1, every_s=60).set(memory_used_mib=20_000)
    scenario.set(repeat_runs(scenario, 5, 20), memory_used_mib=memory_mib)
    assert [(each.kind, each.cause) for each in scenario.incidents()] == [("outlier_run", cause)] * bool(
        cause
    )


@pytest.mark.parametrize(("workload_class", "outliers"), [("unknown", 0), ("batch", 1)])
def test_a_replica_that_outlives_its_fellows_is_an_outlier_only_in_a_known_job(workload_class, outliers):
    steady, scaled = (Scenario(170, 1, 60, node=node, workload_class=workload_class) for node in "ab")
    repeat_runs(scaled, 5, 20)
    assert [each.kind for each in judge(steady.held_by("train-99"), scaled).incidents()] == [
        "outlier_run"
    ] * outliers


def test_runs_that_have_always_varied_have_no_outlier():
    scenario, start = Scenario(400, 1, every_s=60).held_by(None), 5
    for number, minutes in enumerate([10, 45, 20, 80, 15, 35, 150]):
        scenario.held_by(f"train-{number}", start, start + minutes)
        start += minutes + 5
    assert scenario.incidents() == []
