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


def saving(scenario, start, stop, share):
    """Rank 0 copies its weights out in a share of the samples, while the others wait."""
    scenario.set(start, stop, **WAITING).set(start, stop, [0], **IDLE)
    blips = lambda m: 9 * (scenario.random.random(len(m)) < share)  # noqa: E731
    return scenario.set(start, stop, [0], utilization_pct=blips)


@pytest.mark.parametrize("seed", range(4))
def test_a_long_checkpoint_is_no_hang_while_the_saving_rank_shows_progress(seed):
    assert saving(Scenario(40, 2, seed=seed), 10, 24, 0.18).alerts() == []


def test_a_hang_in_a_checkpoint_is_found_once_the_saving_rank_has_gone_still():
    (hang,) = saving(Scenario(30), 10, 14, 0.3).set(14, **WAITING).set(14, gpus=[0], **IDLE).of_kind("hang")
    assert (hang.severity, minute_of(hang.alerted_at)) == ("critical", pytest.approx(22.5, abs=1))


def test_an_hour_of_waiting_for_an_active_rank_is_a_warning_that_does_not_say_to_restart():
    (hang,) = saving(Scenario(80, every_s=15), 10, 81, 0.3).of_kind("hang")
    assert (hang.severity, minute_of(hang.alerted_at)) == ("warning", pytest.approx(70, abs=1))
    assert "restart" not in hang.action


@pytest.mark.parametrize(("working_pct", "working_w"), [(100, 190), (60, 160)])
def test_memory_traffic_that_stops_is_a_hang_however_little_the_power_falls(working_pct, working_w):
    scenario = Scenario(20).set(utilization_pct=working_pct, power_w=working_w, memory_activity_pct=7)
    scenario.set(power_limit_w=370).set(10, utilization_pct=100, power_w=169, memory_activity_pct=0)
    (hang,) = scenario.incidents()
    assert (hang.kind, minute_of(hang.alerted_at)) == ("hang", pytest.approx(15, abs=0.6))
    assert "no memory traffic" in hang.summary


def at_start(gpus, memory_mib):
    return Scenario(20, gpus).set(**WAITING, memory_activity_pct=0, memory_used_mib=memory_mib)


@pytest.mark.parametrize("memory_mib", [470, 14_000])
def test_ranks_that_never_get_to_work_are_found_before_nccl_gives_up(memory_mib):
    (hang,) = at_start(2, memory_mib).incidents()
    assert (hang.kind, minute_of(hang.alerted_at) < 10, "checkpoint" in hang.action) == ("hang", True, False)


def test_a_noisy_power_reading_now_and_then_neither_restarts_the_wait_nor_ends_the_hang():
    scenario = Scenario(20, 2, 30).set(**WAITING, memory_activity_pct=0, memory_used_mib=14_000)
    (hang,) = scenario.set(power_w=lambda m: 150 + 30 * (m % 6 < 0.5) * (m > 1)).incidents()
    assert (hang.kind, minute_of(hang.alerted_at) < 10, hang.resolved_at) == ("hang", True, None)


def test_one_gpu_that_spins_while_the_others_of_its_process_idle_is_the_culprit():
    assert at_start(8, 480).set(gpus=range(7), **IDLE).alerts() == [("hang", [7])]


def test_a_lone_small_kernel_is_no_hang_though_its_job_was_given_more_gpus():
    assert at_start(1, 480).of_kind("hang") == []
    assert at_start(4, 480).set(gpus=[1, 2, 3], **IDLE, memory_used_mib=0).of_kind("hang") == []


def test_ranks_that_hang_at_start_up_are_found_without_memory_activity():
    (hang,) = at_start(2, 1_200).without("memory_activity_pct").incidents()
    assert hang.summary.endswith("reading 100% at 150 W, with no rank that differs.")


def test_a_server_is_not_told_of_checkpoints():
    (hang,) = Scenario(20, workload_class="inference").set(10, **WAITING).incidents()
    assert hang.action.endswith("then restart the server.")


def wandering_w(scenario, low_w, high_w):
    return lambda m: scenario.random.uniform(low_w, high_w, len(m))


LOOK_ALIKES = {
    "work whose memory counter is dead": lambda s: s.set(
        utilization_pct=100, power_w=wandering_w(s, 160, 240), memory_activity_pct=0
    ),
    "uneven work whose memory counter dies": lambda s: s.set(
        utilization_pct=100, power_w=wandering_w(s, 360, 440), memory_activity_pct=lambda m: 40 * (m < 10)
    ),
    "rank 0 evaluates for a quarter of an hour": lambda s: s.set(10, 25, **WAITING).set(
        10, 25, [0], **TRAINING
    ),
    "ranks that wait while they load": lambda s: s.set(
        **WAITING, memory_activity_pct=0, memory_used_mib=lambda m: 500 + 1_000 * m
    ),
    "a memory counter that dies at work": lambda s: s.set(power_w=400, memory_activity_pct=40).set(
        10, memory_activity_pct=0
    ),
    "a lighter phase with a memory counter that never moved": lambda s: s.set(
        power_w=80, memory_activity_pct=0, memory_used_mib=np.nan
    ).set(10, power_w=45),
    "pauses of three minutes": lambda s: s.checkpoints(6, 3),
    "a small kernel": lambda s: s.set(utilization_pct=100, power_w=58, memory_activity_pct=0),
    "memory-bound decoding": lambda s: s.set(10, utilization_pct=100, power_w=210, memory_activity_pct=60),
    "a communication benchmark": lambda s: s.set(10, **WAITING, nvlink_mib_s=150_000),
    "a throttled job": lambda s: s.set(10, power_w=200, sm_clock_mhz=500),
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
