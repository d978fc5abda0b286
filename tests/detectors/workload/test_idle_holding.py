import numpy as np
import pytest

from tests.support.scenarios import IDLE, TRAINING, Scenario, alerts_in, judge, minute_of


@pytest.mark.parametrize("every_s", [1, 10, 30, 60, 300])
def test_info_at_ten_minutes_and_a_warning_at_thirty(every_s):
    (incident,) = Scenario(70, 2, every_s).set(10, **IDLE).incidents()
    assert (incident.kind, incident.severity, len(incident.gpus)) == ("idle_holding", "warning", 2)
    moments = [minute_of(at) for at in (incident.started_at, incident.opened_at, incident.alerted_at)]
    assert moments == pytest.approx([10, 20, 40], abs=max(every_s / 60, 0.5))
    assert sum(incident.lost_gpu_hours.values()) == pytest.approx(2, rel=0.1)


def with_blips(minutes, every_s, blip_every, blip_pct):
    scenario = Scenario(minutes, 1, every_s).set(**IDLE)
    for minute in range(blip_every, minutes, blip_every):
        scenario.set(minute, minute + 0.01, utilization_pct=blip_pct)
    return scenario


@pytest.mark.parametrize("heartbeat", [(1, 1, 100), (10, 10, 100), (30, 4, 15), (60, 12, 20)], ids=str)
def test_a_heartbeat_does_not_restart_the_wait(heartbeat):
    (incident,) = with_blips(45, *heartbeat).incidents()
    assert minute_of(incident.alerted_at) == pytest.approx(30.5, abs=1)


@pytest.mark.parametrize(
    "bursts", [(10, 1, 100), (10, 5, 100), (15, 1, 14), (30, 3, 100), (60, 10, 100)], ids=str
)
def test_bursts_with_a_mean_above_two_percent_are_low_use_and_never_idleness(bursts):
    every_s, blip_every, blip_pct = bursts
    incidents = with_blips(150, *bursts).incidents()
    (low,) = [each for each in incidents if each.kind == "underutilized"]
    assert not [each for each in incidents if each.alerted_at]
    assert low.facts["utilization_pct"] == pytest.approx(blip_pct * every_s / (60 * blip_every), rel=0.15)


def test_an_early_burst_delays_the_warning_until_half_an_hour_has_a_mean_of_two_percent():
    (incident,) = Scenario(60, 1).set(**IDLE).set(5, 5.8, utilization_pct=100).incidents()
    assert minute_of(incident.alerted_at) == pytest.approx(36, abs=0.6)


def test_regular_turns_of_two_samples_are_work():
    scenario = Scenario(60, 1, 30).set(utilization_pct=lambda m: 75 * (m % 6 >= 5))
    assert scenario.of_kind("idle_holding") == []


def test_work_ends_it_and_restarts_the_wait():
    (ended,) = Scenario(30, 1).set(**IDLE).set(25, 27, **TRAINING).incidents()
    (back,) = Scenario(50, 1).set(**IDLE).set(25, 27, **TRAINING).incidents()
    assert (ended.resolution, back.severity, back.occurrences) == ("recovered", "info", 2)


def test_quiet_serving_is_priced_but_pages_nobody():
    (incident,) = Scenario(120, 1, workload_class="inference").set(**IDLE).incidents()
    assert incident.severity == "info"
    assert sum(incident.lost_gpu_hours.values()) == pytest.approx(2)


LOOK_ALIKES = {
    "unallocated": lambda s: s.set(**IDLE, memory_used_mib=0).held_by(None),
    "compiling": lambda s: s.set(0, 5, **IDLE),
    "light but steady work": lambda s: s.set(utilization_pct=6),
    "phases that take turns": lambda s: s.set(utilization_pct=lambda m: 99 * (m % 10 < 2)),
    "sparse traffic": lambda s: s.set(utilization_pct=lambda m: 90 * (s.random.random(len(m)) < 0.4)),
    "no utilisation": lambda s: s.set(utilization_pct=np.nan),
    "nonsense for utilisation": lambda s: s.set(utilization_pct=-1),
    "a gap between two idle minutes": lambda s: s.set(10, 51, **IDLE).silent(11, 50),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_quiet(name):
    assert LOOK_ALIKES[name](Scenario(60, 1)).of_kind("idle_holding") == []


def test_utilisation_that_is_stuck_at_full_is_still_idle():
    scenario = Scenario(35, 1, 30).set(
        **IDLE | {"utilization_pct": 100}, sm_activity_pct=0, power_limit_w=700
    )
    assert alerts_in(judge(scenario).incidents()) == [("idle_holding", [0])]
    assert scenario.set(power_w=650).alerts() == []
