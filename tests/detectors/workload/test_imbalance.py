import numpy as np
import pytest

from tests.support.scenarios import IDLE, Scenario, judge, minute_of

STRAGGLERS = {
    "starved": lambda s: s.set(15, gpus=[2], utilization_pct=55, power_w=420),
    "a little starved": lambda s: s.set(15, gpus=[2], utilization_pct=80),
    "a gap of just 15 points": lambda s: s.set(15, gpus=[2], utilization_pct=84),
    "the only busy one": lambda s: s.set(15, gpus=[0, 1, 3], utilization_pct=65, power_w=480),
    "the others spin at 100%": lambda s: s.set(15, gpus=[0, 1, 3], power_w=450, sm_clock_mhz=1980),
    "it sags at its cap while they spin": lambda s: s.set(15, power_w=450, sm_clock_mhz=1980).set(
        15, gpus=[2], power_w=695, sm_clock_mhz=1760
    ),
}


@pytest.mark.parametrize("every_s", [1, 10, 30])
@pytest.mark.parametrize("name", STRAGGLERS)
def test_the_straggler_is_named_within_ten_minutes(name, every_s):
    (incident,) = STRAGGLERS[name](Scenario(40, every_s=every_s)).incidents()
    assert (incident.kind, incident.cause, [gpu.index for gpu in incident.gpus]) == (
        "imbalance",
        "straggler",
        [2],
    )
    assert minute_of(incident.started_at) == pytest.approx(15, abs=1)
    assert minute_of(incident.alerted_at) <= 25


def test_a_straggler_far_from_peers_that_differ_among_themselves_is_named():
    scenario = Scenario(40).set(15, utilization_pct=60, power_w=510).set(15, gpus=[2], utilization_pct=100)
    scenario.set(15, gpus=[0], utilization_pct=49).set(15, gpus=[3], power_w=440)
    assert scenario.alerts() == [("imbalance", [2])]


def test_an_even_split_blames_nobody():
    assert Scenario(40).set(15, gpus=[0, 1], utilization_pct=50).alerts() == [("imbalance", [])]


def test_unused_gpus_are_one_alert_with_their_idleness_as_a_symptom():
    imbalance, idle = Scenario(60, 8).set(gpus=range(1, 8), **IDLE).incidents()
    assert (imbalance.cause, [gpu.index for gpu in imbalance.gpus]) == ("unused GPUs", list(range(1, 8)))
    assert (idle.kind, idle.caused_by, idle.is_alert) == ("idle_holding", imbalance.id, False)


def test_a_symptom_that_outlives_its_cause_becomes_an_alert():
    imbalance, idle = Scenario(90).set(gpus=[3], **IDLE).set(20, **IDLE).incidents()
    assert (imbalance.resolution, idle.is_alert, len(idle.gpus)) == ("recovered", True, 4)


def test_the_wait_that_a_throttled_gpu_causes_is_its_symptom():
    scenario = (
        Scenario(40)
        .set(10, utilization_pct=65)
        .set(10, gpus=[1], utilization_pct=99, sm_clock_mhz=1200, power_w=380)
    )
    throttling, imbalance = scenario.incidents()
    assert (throttling.kind, imbalance.caused_by) == ("throttling", throttling.id)


def test_of_two_gpus_neither_is_blamed():
    assert Scenario(30, 2).set(10, gpus=[1], utilization_pct=50).alerts() == [("imbalance", [])]


def test_a_modest_offset_from_the_start_is_only_noted():
    (incident,) = Scenario(60).set(gpus=[3], utilization_pct=79).incidents()
    assert (incident.kind, incident.severity) == ("imbalance", "info")


def test_two_roles_that_meet_now_and_then_have_not_kept_pace():
    scenario = Scenario(180, every_s=30).set(gpus=[0, 1], utilization_pct=74)
    for minute in range(10, 180, 12):
        scenario.set(minute, minute + 0.5, gpus=[0, 1], utilization_pct=92)
    assert scenario.alerts() == []


def replicas(loads_pct):
    scenario = Scenario(40, len(loads_pct), workload_class="inference")
    for gpu, load_pct in enumerate(loads_pct):
        scenario.held_by(f"chat-{gpu}", gpus=[gpu]).set(gpus=[gpu], utilization_pct=load_pct)
        scenario.set(gpus=[gpu], power_w=120 + 5.6 * load_pct)
    return scenario


def test_a_replica_that_takes_all_the_traffic_or_none():
    assert replicas([95, 20, 25, 20]).alerts() == [("imbalance", [0])]
    assert replicas([85, 90, 0, 80]).alerts() == [("imbalance", [2])]


def test_replicas_are_not_ranks():
    assert replicas([90, 60, 75, 55]).incidents() == []
    assert replicas([75, 0, 0, 0]).alerts() == []


def test_runs_of_no_class_are_replicas_once_they_have_shared_a_partial_load():
    def runs(load_pct):
        scenario = (
            Scenario(45, every_s=30).set(utilization_pct=load_pct).set(25, gpus=[2], utilization_pct=12)
        )
        for gpu in range(4):
            scenario.held_by(f"chat-{gpu}", gpus=[gpu])
        return scenario.alerts()

    assert (runs(70), runs(99)) == ([("imbalance", [2])], [])


def test_gpus_that_hold_nothing_are_unused_sooner_than_a_half_that_may_be_waiting_its_turn():
    resting = Scenario(25, every_s=30).set(gpus=[2, 3], **IDLE)
    assert 15 < minute_of(resting.incidents()[0].alerted_at) < 20
    assert minute_of(resting.set(gpus=[2, 3], memory_used_mib=400).incidents()[0].alerted_at) < 10


def taking_turns(scenario):
    scenario.set(gpus=[0, 1], utilization_pct=lambda m: 99 * (m % 8 < 6))
    return scenario.set(gpus=[2, 3], utilization_pct=lambda m: 99 * (m % 8 >= 6))


def bursty(scenario):
    for gpu in range(4):
        scenario.set(gpus=[gpu], utilization_pct=lambda m: 100 * (scenario.random.random(len(m)) < 0.5))
    return scenario


LOOK_ALIKES = {
    "checkpoints of three minutes": lambda s: s.checkpoints(8, 3),
    "rank 0's extra work": lambda s: s.set(utilization_pct=88).set(gpus=[0], utilization_pct=98),
    "everyone slowing together": lambda s: s.set(20, utilization_pct=55, power_w=400),
    "an outlier that moves": lambda s: s.rotating(3, utilization_pct=40),
    "bursts": bursty,
    "halves that take turns": taking_turns,
    "separate jobs": lambda s: s.held_by("other-1", gpus=[3]).set(gpus=[3], utilization_pct=30, power_w=200),
    "a rank with no data": lambda s: s.set(20, gpus=[3], utilization_pct=np.nan, power_w=np.nan),
}


@pytest.mark.parametrize("every_s", [10, 30])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_quiet(name, every_s):
    assert LOOK_ALIKES[name](Scenario(60, every_s=every_s)).incidents() == []


def test_ranks_are_compared_across_nodes():
    nodes = [Scenario(30, 1, node=f"n{number}") for number in range(4)]
    nodes[2].set(10, utilization_pct=50)
    (incident,) = judge(*nodes).incidents()
    assert [gpu.node for gpu in incident.gpus] == ["n2"]
