"""GPUs that are hot, or keep heating up."""

import numpy as np
import pytest

from tests.support.hardware_faults import assert_one_alert, healthy_node
from tests.support.scenarios import IDLE, Scenario, minute_of


def test_past_the_slowdown_temperature_it_is_critical():
    (incident,) = (
        healthy_node().set(temperature_margin_c=20).set(10, gpus=[0], temperature_margin_c=-5).incidents()
    )
    assert incident.severity == "critical"


@pytest.mark.parametrize(("level_c", "alerts"), [(87, [("overheating", [2])]), (86, [])])
def test_a_gpu_held_at_its_limit_is_hot_though_some_readings_round_down(level_c, alerts):
    scenario = Scenario(40, every_s=10).set(10, gpus=[2], temperature_c=lambda m: level_c - (m % 0.5 < 0.1))
    assert scenario.alerts() == alerts


def test_cooling_off_in_a_pause_does_not_undo_the_wait():
    scenario = healthy_node(60).set(10, gpus=[2], temperature_c=88)
    for minute in range(14, 60, 8):
        scenario.set(minute, minute + 4, **IDLE)
    (incident,) = scenario.of_kind("overheating")
    assert minute_of(incident.alerted_at) == pytest.approx(22, abs=1)


def test_it_resolves_once_the_work_has_stopped_for_good():
    (incident,) = healthy_node(60).set(5, gpus=[2], temperature_c=88).set(20, **IDLE).of_kind("overheating")
    assert incident.resolution == "recovered"


FAULTS = {
    "hot": ("warning", 9, {"temperature_c": 88}),
    "hot memory": ("warning", 9, {"memory_temperature_c": 97}),
    "climbing": ("warning", 30, {"temperature_c": lambda m: np.minimum(62 + 0.6 * m, 86)}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_fault_is_one_alert_on_its_gpu(cause):
    assert_one_alert("overheating", cause, *FAULTS[cause])


LOOK_ALIKES = {
    "hot under its limit": lambda s: s.set(temperature_c=86),
    "hot under a limit of its own": lambda s: s.set(temperature_c=89, temperature_margin_c=4),
    "warming up": lambda s: s.set(0, 5, **IDLE).set(5, temperature_c=lambda m: 85 - 50 * np.exp((5 - m) / 4)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_page_nobody(name):
    assert LOOK_ALIKES[name](healthy_node()).alerts() == []
