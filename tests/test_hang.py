import numpy as np
import pytest

from tests.support.scenarios import IDLE, TRAINING, WAITING, Scenario, minute_of


@pytest.mark.parametrize("every_s", [1, 10, 30])
def test_a_hang_is_one_alert_within_six_minutes_that_names_the_odd_rank(every_s):
    scenario = Scenario(50, 8, every_s).set(12.2, **WAITING).set(12.2, gpus=[5], **IDLE)
    hang, idle = scenario.incidents()
    assert (hang.kind, hang.severity, [gpu.index for gpu in hang.gpus]) == ("hang", "critical", [5])
    assert 12.2 + 3 < minute_of(hang.alerted_at) <= 12.2 + 6
    assert (idle.kind, idle.caused_by, idle.alerted_at) == ("idle_holding", hang.id, None)
    assert hang.blocked_gpus == 8
    assert sum(hang.lost_gpu_hours.values()) == pytest.approx(8 * 38 / 60, rel=0.03)


def test_with_no_odd_rank_nobody_is_blamed_but_a_lone_gpu_is():
    assert Scenario(20).set(10, **WAITING).alerts() == [("hang", [])]
    assert Scenario(20, 1).set(10, **WAITING).alerts() == [("hang", [0])]


def test_a_job_teaches_its_pauses_to_its_later_runs():
    scenario = Scenario(110, every_s=30).checkpoints(20, 7).held_by("train-2", 50).set(87, **WAITING)
    first, second = scenario.of_kind("hang")
    assert (minute_of(first.started_at), first.resolution) == (20, "recovered")
    assert (minute_of(second.started_at), second.facts["longest_pause_s"]) == (80, 420)
    assert 9 <= minute_of(second.alerted_at) - 80 <= 10.5


@pytest.mark.parametrize("over_s", range(0, 30, 4))
def test_a_pause_is_learned_wherever_in_a_window_it_ends(over_s):
    scenario = Scenario(50, every_s=1).checkpoints(20, 6 + over_s / 60)
    assert [minute_of(each.started_at) for each in scenario.of_kind("hang")] == [pytest.approx(20, abs=0.5)]


def test_a_time_out_and_a_restart_teach_nothing():
    scenario = Scenario(45).set(10, 20, **WAITING).set(20, 22, **IDLE).set(35, **WAITING)
    (hang,) = scenario.of_kind("hang")
    assert (minute_of(hang.alerted_at), minute_of(hang.raised_at), hang.occurrences) == (14.5, 39.5, 2)


def test_a_small_card_needs_memory_activity_to_show_it():
    scenario = Scenario(20, 2).set(power_w=68).set(10, power_w=42)
    assert scenario.alerts() == []
    assert scenario.set(memory_activity_pct=55).set(10, memory_activity_pct=0).alerts() == [("hang", [])]


def test_memory_activity_stands_in_for_power():
    scenario = Scenario(20).set(memory_activity_pct=55).set(10, **WAITING, memory_activity_pct=0)
    assert scenario.set(10, gpus=[2], **IDLE).without("power_w").alerts() == [("hang", [2])]


def test_a_rank_that_has_exited_is_the_culprit():
    assert Scenario(20).set(10, **WAITING).held_by(None, 10, gpus=[3]).alerts() == [("hang", [3])]


LOOK_ALIKES = {
    "pauses of three minutes": lambda s: s.checkpoints(6, 3),
    "a small kernel": lambda s: s.set(utilization_pct=100, power_w=58, memory_activity_pct=0),
    "memory-bound decoding": lambda s: s.set(10, utilization_pct=100, power_w=210, memory_activity_pct=60),
    "a communication benchmark": lambda s: s.set(10, **WAITING, nvlink_mib_s=150_000),
    "a throttled job": lambda s: s.set(10, power_w=200, sm_clock_mhz=500),
    "rank 0 evaluates for eight minutes": lambda s: s.set(10, 18, **WAITING).set(10, 18, [0], **TRAINING),
    "a lighter phase": lambda s: s.set(10, utilization_pct=100, power_w=lambda m: 240 + 35 * np.sin(7 * m)),
    "barriers between idle spells": lambda s: s.set(5, **IDLE).set(
        5, utilization_pct=lambda m: 100 * (m % 3 < 1)
    ),
    "no power readings": lambda s: s.set(10, **WAITING).without("power_w"),
}


@pytest.mark.parametrize("every_s", [10, 30])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_no_hang_and_no_imbalance(name, every_s):
    kinds = {each.kind for each in LOOK_ALIKES[name](Scenario(30, every_s=every_s)).incidents()}
    assert not kinds & {"hang", "imbalance"}
