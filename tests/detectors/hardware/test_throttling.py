import numpy as np
import pytest

from tests.support.scenarios import IDLE, TRAINING, WAITING, Scenario, minute_of

SLOW = {"sm_clock_mhz": 1600, "power_w": 570}


@pytest.mark.parametrize("every_s", [1, 10, 30, 60])
def test_a_slow_gpu_is_named_within_ten_minutes(every_s):
    (incident,) = (
        Scenario(40, every_s=every_s).checkpoints(7, 1).set(10, gpus=[2], steady=True, **SLOW).incidents()
    )
    assert (incident.kind, incident.severity, [gpu.index for gpu in incident.gpus]) == (
        "throttling",
        "warning",
        [2],
    )
    assert minute_of(incident.started_at) == pytest.approx(10, abs=1)
    assert minute_of(incident.opened_at) <= 20
    assert incident.facts["shortfall_pct"] == pytest.approx(15, abs=4)


@pytest.mark.parametrize(
    ("cause", "levels"),
    [
        ("locked clock", {**SLOW, "steady": True}),
        ("thermal", {**SLOW, "temperature_c": 86}),
        ("thermal", {**SLOW, "clock_reasons": 0x20, "temperature_c": 78}),
        ("thermal", {**SLOW, "clock_reasons": 0x20, "memory_temperature_c": 94}),
        ("thermal signal", {**SLOW, "clock_reasons": 0x20, "temperature_c": 48}),
        ("power brake", {"sm_clock_mhz": 500, "power_w": 200, "clock_reasons": 0x88}),
        ("power cap", {"sm_clock_mhz": 1500, "power_w": 500, "power_limit_w": 500, "clock_reasons": 0x4}),
        ("unknown", SLOW),
    ],
)
@pytest.mark.parametrize("gpus", [1, 8])
def test_the_cause_is_named_against_peers_or_history(cause, levels, gpus):
    scenario = Scenario(40, gpus).set(power_limit_w=700, clock_reasons=0).set(20, gpus=[0], **levels)
    (incident,) = scenario.incidents()
    assert (incident.kind, incident.cause, len(incident.gpus)) == ("throttling", cause, 1)


def test_a_whole_node_under_the_power_brake_from_the_start_is_one_critical_incident():
    scenario = Scenario(20, 8).set(sm_clock_mhz=500, power_w=200, clock_reasons=0x88, max_sm_clock_mhz=1980)
    (incident,) = scenario.incidents()
    assert (incident.severity, len(incident.gpus)) == ("critical", 8)


def test_hardware_slowdown_needs_no_reference():
    scenario = Scenario(20, 1).set(sm_clock_mhz=500, clock_reasons=0x48, temperature_c=84, steady=True)
    assert "under hardware slowdown, from heat" in scenario.incidents()[0].summary


def test_half_of_a_job_being_slow_blames_that_half():
    assert Scenario(20, 8).set(gpus=[0, 1, 2, 3], **SLOW).alerts() == [("throttling", [0, 1, 2, 3])]


def test_a_slow_slide_does_not_become_the_baseline():
    slide = {"sm_clock_mhz": lambda m: 1890 - 5 * m, "power_w": lambda m: 685 - 2 * m}
    assert Scenario(90, 1).set(**slide).alerts() == [("throttling", [0])]


def test_the_whole_job_loses_the_shortfall():
    (incident,) = Scenario(60, 8).set(gpus=[5], sm_clock_mhz=1512, power_w=520).incidents()
    assert sum(incident.lost_gpu_hours.values()) == pytest.approx(8 * 0.2, rel=0.05)


def test_a_clock_that_is_set_in_the_middle_of_a_run_is_news():
    (incident,) = Scenario(30, 1).set(clock_reasons=0).set(15, clock_reasons=0x2, **SLOW).incidents()
    assert (incident.cause, incident.is_alert) == ("locked clock", True)


def test_the_drivers_reasons_are_enough_with_no_clock():
    scenario = (
        Scenario(30).set(clock_reasons=0).set(15, clock_reasons=0x88, power_w=170).without("sm_clock_mhz")
    )
    (incident,) = scenario.incidents()
    assert (incident.kind, incident.cause, "nan" in incident.summary) == ("throttling", "power brake", False)


def test_gpus_that_are_slow_for_different_reasons_are_told_apart():
    scenario = Scenario(40).set(5, gpus=[3], steady=True, **SLOW)
    (incident,) = scenario.set(25, gpus=[1], sm_clock_mhz=1100, power_w=380, temperature_c=85).incidents()
    assert incident.summary.startswith("GPU 1 on n1 has run at 1,")
    assert incident.summary.endswith("also slow: GPU 3 on n1.")


def test_a_baseline_outlives_its_run():
    scenario = Scenario(40, 1).held_by(None, 15, 16).held_by("train-2", 16).set(16, **SLOW)
    assert scenario.alerts() == [("throttling", [0])]
    assert scenario.held_by("other-1", 16).alerts() == []


def test_a_lasting_change_becomes_the_new_normal():
    (incident,) = Scenario(14 * 60, 1, every_s=60).set(60, **SLOW).incidents()
    assert incident.resolution == "new_normal"
    assert minute_of(incident.resolved_at) > 7 * 60


LOOK_ALIKES = {
    "always at the power cap": lambda s: s.set(clock_reasons=0x4, power_limit_w=700, sm_clock_mhz=1770),
    "leaky silicon": lambda s: s.set(gpus=[1], sm_clock_mhz=1700, power_w=695),
    "hot at full clock": lambda s: s.set(gpus=[1], temperature_c=86),
    "low clock while idle": lambda s: s.set(20, 28, **IDLE).set(20, 28, sm_clock_mhz=345),
    "a heavier phase": lambda s: s.set(0, 20, sm_clock_mhz=1980, power_w=400).set(20, sm_clock_mhz=1650),
    "clocks set by the operator": lambda s: (
        s.set(clock_reasons=0).held_by("train-2", 20).set(20, clock_reasons=0x2, **SLOW)
    ),
    "one rank scores while the rest wait": lambda s: s.set(20, 23, **WAITING).set(20, 23, [0], **TRAINING),
    "a dip of two minutes": lambda s: s.set(20, 22, [1], **SLOW),
    "a slow GPU that moves": lambda s: s.rotating(2, **SLOW),
    "a missing clock": lambda s: s.set(20, gpus=[1], sm_clock_mhz=np.nan),
}


@pytest.mark.parametrize("every_s", [1, 10, 30])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_quiet(name, every_s):
    assert LOOK_ALIKES[name](Scenario(50, every_s=every_s)).incidents() == []


def test_a_hot_slow_gpu_is_not_excused_for_outdrawing_peers_that_wait_for_it():
    scenario = Scenario(20).set(sm_clock_mhz=1980, power_w=500)
    scenario.set(gpus=[1], sm_clock_mhz=1590, power_w=560, temperature_c=88)
    assert scenario.alerts() == [("throttling", [1])]


@pytest.mark.parametrize(("on", "period"), [(3, 5), (2 / 3, 1)])
def test_thermal_slowdown_in_cycles_is_one_thermal_incident(on, period):
    scenario = Scenario(60).set(clock_reasons=0x4)
    for start in np.arange(10, 60, period):
        scenario.set(
            start, start + on, [1], sm_clock_mhz=900, power_w=350, clock_reasons=0x48, temperature_c=82
        )
    (incident,) = [each for each in scenario.incidents() if each.is_alert]
    assert (incident.cause, incident.resolved_at) == ("thermal", None)
    assert minute_of(incident.opened_at) < 25


def test_a_job_slow_from_its_first_run_is_noted_against_its_class():
    scenario = Scenario(30, every_s=30, workload_class="training")
    (incident,) = scenario.held_by("other-1", 15).set(15, sm_clock_mhz=1100, power_w=300).incidents()
    assert (incident.kind, incident.severity, incident.job) == ("throttling", "info", "ml/other")
