"""Who held which GPUs, in a table that doesn't say."""

import json

import numpy as np
import pytest

from tests.support.commands import run
from tests.support.scenarios import IDLE, Scenario

FREE = IDLE | {"memory_used_mib": 4}


@pytest.fixture
def analyze(write):
    return lambda scenario: json.loads(run("analyze", "--json", write(scenario.csv())).stdout)


def kinds(report):
    return [each["kind"] for each in report["incidents"] if each["kind"] != "underutilized"]


def test_memory_that_dips_to_a_context_is_one_run(analyze):
    scenario = Scenario(59, 1).set(**IDLE, memory_used_mib=1_500)
    for minute in range(0, 60, 3):
        scenario.set(minute, minute + 2, utilization_pct=30, memory_used_mib=20_000)
    report = analyze(scenario)
    assert (kinds(report), report["cost"]["unallocated_usd"]) == ([], pytest.approx(0, abs=0.05))


def test_memory_that_is_given_back_whole_is_still_a_loop(analyze):
    scenario = Scenario(40, 1).set(**IDLE, memory_used_mib=lambda m: 4 + 20_000 * (m % 3 > 0.5))
    assert kinds(analyze(scenario)) == ["crash_loop"]


def test_pauses_are_no_crashes_where_memory_is_not_recorded(analyze):
    scenario = Scenario(60, 1).set(**IDLE).set(utilization_pct=lambda m: 15 * (m % 3 < 1.5))
    assert kinds(analyze(scenario.without("memory_used_mib"))) == []


def test_what_a_display_holds_is_not_taken_for_a_context(analyze):
    scenario = Scenario(90, 1, 30).set(**IDLE, memory_used_mib=1_200)
    for minute in (40, 60):
        scenario.set(minute, minute + 12, utilization_pct=90, memory_used_mib=20_000)
    assert analyze(scenario)["cost"]["idle_usd"] == 0


def test_utilisation_that_has_latched_on_an_empty_gpu_is_no_job(analyze):
    report = analyze(Scenario(45, 1, 30).set(**FREE | {"utilization_pct": 100}))
    assert (kinds(report), report["cost"]["busy_usd"], report["cost"]["idle_usd"]) == ([], 0, 0)


def test_a_trainer_and_a_quiet_server_that_start_together_are_no_imbalance(analyze):
    scenario = Scenario(60, 2).set(0, 2, **FREE).set(2, gpus=[1], **IDLE)
    scenario.set(2, gpus=[1], utilization_pct=lambda m: 80 * (m % 20 < 3.5))
    assert "imbalance" not in kinds(analyze(scenario))


def test_two_jobs_at_full_load_are_not_ranks_that_have_kept_pace(analyze):
    assert kinds(analyze(Scenario(60, 2).set(20, gpus=[1], utilization_pct=78))) == []


@pytest.mark.parametrize(("gpus", "since"), [(2, 20), (4, 20), (4, 0)])
def test_a_straggler_of_a_guessed_run_is_still_found(analyze, gpus, since):
    scenario = Scenario(60, gpus).set(since, np.inf, [1], utilization_pct=45, power_w=400)
    assert [(each["kind"], each["severity"]) for each in analyze(scenario)["incidents"]] == [
        ("imbalance", "warning")
    ]
