"""One reading that is dead or latched must give neither a false alert nor a wrong bill."""

from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from schemas.cross_check import CHECKED_METRICS, cross_check
from tests.support.scenarios import IDLE, Scenario, alerts_in, judge

NO_PROFILING = {"engine_activity_pct": 0, "sm_activity_pct": 0, "dram_activity_pct": 0}


def hours_by_state(run):
    hours = Counter()
    for each in run.slices():
        hours[each.state] += each.gpu_ms / 3_600_000
    return {state: round(total, 2) for state, total in hours.items()}


AT_WORK = {
    "utilisation at 0 against engine activity": lambda s: s.set(power_w=330, engine_activity_pct=90).set(
        10, gpus=[1], utilization_pct=0
    ),
    "utilisation at 0 against the processes": lambda s: s.set(power_w=330, process_utilization_pct=97).set(
        gpus=[1], utilization_pct=0
    ),
    "utilisation at 0 against memory traffic and power": lambda s: s.set(
        power_w=330, memory_activity_pct=40
    ).set(gpus=[1], utilization_pct=0),
    "utilisation at 0 against power and heat": lambda s: s.set(gpus=[1], utilization_pct=0),
    "utilisation at 0 against the power of a well-cooled GPU": lambda s: s.set(
        power_w=420, temperature_c=39
    ).set(gpus=[1], utilization_pct=0),
    "utilisation at 0 against memory traffic at a full clock": lambda s: s.set(
        power_w=230, memory_activity_pct=20, sm_clock_mhz=1980
    ).set(gpus=[1], utilization_pct=0),
    "a video encoder, which utilisation leaves out": lambda s: s.set(**IDLE, encoder_pct=80, decoder_pct=40),
    "profiling at 0": lambda s: s.set(engine_activity_pct=95, sm_activity_pct=70).set(
        10, gpus=[1], **NO_PROFILING
    ),
    "memory at 0": lambda s: s.set(gpus=[1], memory_used_mib=lambda m: 46_000 * (m % 3 > 1)),
    "power at 0": lambda s: s.set(10, gpus=[1], power_w=0),
    "power that is frozen": lambda s: s.set(10, gpus=[1], steady=True, power_w=400),
}


@pytest.mark.parametrize("name", AT_WORK)
def test_a_gpu_at_work_is_busy_and_sound(name):
    run = judge(AT_WORK[name](Scenario(60, every_s=30)))
    assert (run.incidents(), hours_by_state(run)) == ([], {"busy": 4})


AT_REST = {
    "utilisation at 100 against profiling": {"utilization_pct": 100, **NO_PROFILING},
    "utilisation at 100 with no memory in use": {"utilization_pct": 100, "memory_used_mib": 4},
    "utilisation at 100 with a parked clock": {
        "utilization_pct": 100,
        "memory_activity_pct": 0,
        "sm_clock_mhz": 210,
    },
    "profiling that has latched": {"engine_activity_pct": 90, "memory_activity_pct": 0},
    "power that has latched, on a cool GPU": {"power_w": 650},
    "power that is impossible": {"power_w": 1_500, "temperature_c": 50},
}


@pytest.mark.parametrize("name", AT_REST)
def test_a_gpu_at_rest_is_idle(name):
    run = judge(Scenario(60, 1, 30).set(**IDLE | AT_REST[name]))
    assert (alerts_in(run.incidents()), hours_by_state(run)) == ([("idle_holding", [0])], {"idle": 1})


def test_power_that_latches_low_on_a_gpu_that_stays_hot_is_no_hang():
    scenario = Scenario(40, 1)
    scenario.set(utilization_pct=100).values["power_w"][scenario.minute >= 10] = 70.12
    assert scenario.of_kind("hang") == []
    assert len(scenario.set(10, temperature_c=40).of_kind("hang")) == 1


def test_the_pauses_of_a_job_whose_utilisation_is_dead_are_not_taken_for_its_load():
    scenario = Scenario(150, 1, 30).set(utilization_pct=0)
    for minute in range(5, 150, 10):
        scenario.set(minute, minute + 3, **IDLE)
    assert scenario.incidents() == []


def test_the_true_zeros_of_bursty_work_are_not_replaced_by_the_profilers_mean():
    scenario = Scenario(60, 1, 30).set(engine_activity_pct=50)
    for minute in range(61):
        scenario.set(minute, minute + 0.1, **IDLE)
    assert hours_by_state(judge(scenario)) == {"busy": 0.5, "idle": 0.5}


def test_a_source_may_lack_any_of_the_readings():
    others = [name for name in CHECKED_METRICS if name != "utilization_pct"]
    for given in (some for count in range(len(others) + 1) for some in combinations(others, count)):
        # Two samples each of an idle GPU and a busy one. Readings of 5 contradict neither.
        cells = np.full((len(given) + 1, 2, 2), 5.0)
        cells[0] = 0, 40
        assert not cross_check(("utilization_pct", *given), cells, np.array([700.0, 700.0])).any()
        assert cells[0].tolist() == [[0, 40], [0, 40]]
