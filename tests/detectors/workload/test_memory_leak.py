import numpy as np
import pytest

from tests.support.scenarios import IDLE, Scenario, minute_of

TOTAL_MIB, START_MIB = 81_559, 46_000


def leak(hours_to_full, onset=20, step_minutes=None):
    def used_mib(minute):
        since = np.maximum(minute - onset, 0)
        since = np.ceil(since / step_minutes) * step_minutes if step_minutes else since
        return np.minimum(START_MIB + (TOTAL_MIB - START_MIB) * since / (60 * hours_to_full), TOTAL_MIB)

    return used_mib


@pytest.mark.parametrize("step_minutes", [None, 1, 5, 7, 10, 15, 20])
@pytest.mark.parametrize("hours", [2, 12])
def test_a_leak_on_every_rank_is_one_alert_within_an_hour(hours, step_minutes):
    (incident,) = Scenario(130, 8, every_s=30).set(memory_used_mib=leak(hours, 20, step_minutes)).incidents()
    assert (incident.kind, len(incident.gpus), incident.resolved_at) == ("memory_leak", 8, None)
    assert minute_of(incident.alerted_at) <= 20 + 60
    assert minute_of(incident.started_at) == pytest.approx(20, abs=15)


def test_it_gives_the_time_until_memory_runs_out():
    (incident,) = Scenario(80).set(gpus=[3], memory_used_mib=leak(4)).incidents()
    assert [gpu.index for gpu in incident.gpus] == [3]
    assert incident.facts["time_to_oom_s"] == pytest.approx(3 * 3600, rel=0.02)
    assert "runs out in about 3 h" in incident.summary


def test_a_fast_leak_is_critical_before_the_card_is_full():
    (incident,) = Scenario(50).set(memory_used_mib=leak(0.5)).incidents()
    assert incident.severity == "critical"
    assert minute_of(incident.alerted_at) < 42


def test_a_leak_shows_through_a_sawtooth():
    scenario = Scenario(90).set(memory_used_mib=lambda m: leak(8)(m) + 3_000 * (m % 3))
    assert scenario.alerts() == [("memory_leak", [0, 1, 2, 3])]


def test_hourly_steps_are_one_incident():
    (incident,) = Scenario(9 * 60, 1, every_s=60).set(memory_used_mib=leak(12, step_minutes=60)).incidents()
    assert (incident.is_alert, incident.resolved_at) == (True, None)


def test_with_no_card_size_it_says_what_is_missing():
    scenario = Scenario(80).set(memory_used_mib=leak(4)).without("memory_total_mib")
    assert "of 80.0 GiB" in scenario.incidents()[0].summary
    scenario.model = "Unheard Of 9000"
    (incident,) = scenario.incidents()
    assert "record memory.total" in incident.summary
    assert "time_to_oom_s" not in incident.facts


def test_it_resolves_once_the_floor_stops_rising():
    (incident,) = Scenario(150).set(memory_used_mib=lambda m: leak(6)(np.minimum(m, 90))).incidents()
    assert incident.resolution == "recovered"


def test_growth_to_a_size_that_the_workload_is_known_to_settle_at_is_only_noted():
    scenario = Scenario(180, 1).set(0, 100, memory_used_mib=70_000).held_by("train-2", 100)
    (incident,) = scenario.set(100, memory_used_mib=leak(6, onset=100)).incidents()
    assert incident.severity == "info"


AWKWARD = {
    "steps 25 minutes apart": lambda m: 46_000 + 1_900 * np.ceil(np.maximum(m - 20, 0) / 25),
    "uneven steps": lambda m: (
        46_000
        + sum(
            mib * (m > at)
            for at, mib in ((20, 900), (24, 400), (41, 1_300), (46, 600), (62, 1_100), (69, 700))
        )
    ),
    "a slope under evaluations": lambda m: 30_000 + 150 * np.maximum(m - 20, 0) + 9_000 * (m % 20 > 17),
    "a slope with a step in it": lambda m: 40_000 + 70 * np.maximum(m - 20, 0) + 6_000 * (m > 45),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_leaks_alert_within_the_hour(name):
    assert Scenario(80, 1, 30).set(memory_used_mib=AWKWARD[name]).alerts() == [("memory_leak", [0])]


def test_a_sawtooth_near_the_top_alerts_once_though_a_step_came_before_it():
    scenario = Scenario(150, 1, 30).set(memory_used_mib=lambda m: 63_000 + 8_000 * (m > 4) + 400 * (m % 19))
    assert len(scenario.alerts()) <= 1


LOOK_ALIKES = {
    "a start-up staircase": lambda m: np.select([m < 1, m < 3, m < 6], [2_000, 28_000, 41_000], 46_000),
    "one step at the first evaluation": lambda m: np.where(m < 40, 12_000, 72_000),
    "two steps": lambda m: 20_000 + 15_000 * (m > 30) + 15_000 * (m > 45),
    "a quick warm-up": lambda m: 70_000 - 40_000 * np.exp(-m / 8),
    "a slow warm-up": lambda m: 70_000 - 40_000 * np.exp(-m / 25),
    "a warm-up and then one step": lambda m: (
        60_000 - 10_000 * np.exp(-np.minimum(m, 22) / 5) + 5_000 * (m > 28)
    ),
    "a ramp of ten minutes": lambda m: 20_000 + 4_000 * np.clip(m - 30, 0, 10),
    "a sawtooth with a flat floor": lambda m: 30_000 + 4_000 * (m % 10),
    "preallocated": lambda m: 0.898 * TOTAL_MIB + 0 * m,
    "a creep that takes weeks": lambda m: 46_000 + 1.5 * m,
}


@pytest.mark.parametrize("every_s", [10, 30])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_quiet(name, every_s):
    incidents = Scenario(120, 1, every_s).set(memory_used_mib=LOOK_ALIKES[name]).incidents()
    assert [each for each in incidents if each.is_alert or each.kind == "memory_leak"] == []


def levels(*steps):
    """From each minute on, so many MiB."""
    minutes, mib = np.array(steps).T
    return lambda m: mib[np.searchsorted(minutes, m, side="right") - 1]


NO_NEW_HIGH = {
    "a climb back towards an earlier level": lambda m: np.where(
        m < 30, 72_000, 40_000 + 150 * np.minimum(m, 130)
    ),
    "steps that stop within 35 minutes": levels(
        (0, 30_000), (100, 32_500), (106, 34_000), (120, 35_500), (133, 37_000)
    ),
    "three large steps after start-up": levels(
        (0, 30_000), (3, 42_000), (4, 48_000), (16, 56_000), (38, 64_000), (47, 74_000)
    ),
    "programs that come and go": levels(
        (0, 40_000), (20, 70_000), (26, 40_000), (30, 47_000), (50, 54_000), (72, 61_000)
    ),
}


@pytest.mark.parametrize("name", NO_NEW_HIGH)
def test_a_rise_needs_to_keep_reaching_new_highs(name):
    assert Scenario(300, 1, 60).set(memory_used_mib=NO_NEW_HIGH[name]).alerts() == []


PHASES = {
    "uneven, within the hour": levels((0, 30_000), (20, 38_000), (39, 46_000), (66, 54_000)),
    "uneven, over hours": levels((0, 20_000), (50, 30_000), (85, 40_000), (150, 50_000), (195, 60_000)),
    "even, with room for more": levels((0, 20_000), (45, 26_000), (90, 32_000), (135, 38_000), (180, 44_000)),
}


@pytest.mark.parametrize("name", PHASES)
def test_a_few_phases_that_each_take_more_memory_are_no_leak(name):
    assert Scenario(330, 1, 60).set(memory_used_mib=PHASES[name]).alerts() == []


def test_a_few_hourly_steps_alert_while_the_card_has_room_for_one_more():
    (incident,) = Scenario(200, 1, 60).set(memory_used_mib=leak(4, step_minutes=60)).incidents()
    assert minute_of(incident.alerted_at) < 20 + 3 * 60


def test_an_early_spike_hides_no_later_leak():
    scenario = Scenario(80, 1, 30).set(memory_used_mib=leak(6)).set(5, 7, memory_used_mib=79_000)
    assert [kind for kind, _ in scenario.alerts()] == ["memory_leak"]


def test_loading_a_large_model_slowly_is_no_leak():
    scenario = Scenario(60, 1).set(0, 19, **IDLE).set(memory_used_mib=lambda m: 3_800 * np.minimum(m, 19))
    assert scenario.alerts() == []


def test_a_notebook_that_loads_more_over_hours_is_no_leak():
    scenario = Scenario(240, 1, 30).set(
        utilization_pct=lambda m: 80 * (m % 20 < 8),
        power_w=lambda m: 120 + 450 * (m % 20 < 8),
        memory_used_mib=lambda m: np.select([m < 40, m < 85, m < 130], [4_000, 6_500, 9_500], 12_800),
    )
    assert scenario.alerts() == []


@pytest.mark.parametrize(("tooth_minutes", "severity"), [(20, "info"), (38, "info"), (60, "warning")])
def test_only_the_first_rise_of_a_long_sawtooth_alerts(tooth_minutes, severity):
    scenario = Scenario(200, 1, 30).set(memory_used_mib=lambda m: 40_000 + 15_000 * (m / tooth_minutes % 1))
    (incident,) = scenario.incidents()
    assert (incident.severity, incident.resolution) == (severity, "recovered")


def test_a_fast_leak_is_caught_with_no_card_size():
    scenario = Scenario(35).set(memory_used_mib=lambda m: 46_000 + 1_000 * m).without("memory_total_mib")
    assert scenario.alerts() == [("memory_leak", [0, 1, 2, 3])]
