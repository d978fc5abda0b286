"""A dashboard's export often has one sample in five minutes, and each may land anywhere."""

import pytest

from tests.support.commands import run
from tests.support.scenarios import IDLE, TRAINING, WAITING, Scenario


def test_work_in_bursts_is_not_idle_because_the_samples_missed_some():
    scenario = Scenario(120, 1, every_s=300).set(5, **IDLE)
    for minute in (20, 70, 115):
        scenario.set(minute, minute + 6, **TRAINING)
    assert scenario.alerts() == []


@pytest.mark.parametrize("every_s", [120, 300])
def test_samples_that_land_in_checkpoints_or_dips_raise_nothing(every_s):
    scenario = Scenario(120, every_s=every_s)
    for minute in (30, 32, 35, 80, 82):
        scenario.set(minute, minute + 0.5, **WAITING).set(minute, minute + 0.5, [0], **IDLE)
    for minute in (50, 52, 54, 55):
        scenario.set(minute, minute + 0.2, [2], sm_clock_mhz=1500, power_w=540)
    assert scenario.alerts() == []


@pytest.mark.parametrize("every_s", [120, 300])
def test_trouble_that_lasts_is_still_found_and_the_user_is_told_of_the_delay(write, every_s):
    slow = Scenario(120, every_s=every_s).set(30, gpus=[2], sm_clock_mhz=1500, power_w=540)
    hung = Scenario(120, every_s=every_s).set(30, **WAITING).set(30, gpus=[1], **IDLE)
    assert (slow.alerts(), hung.alerts()) == ([("throttling", [2])], [("hang", [1])])
    assert f"samples are up to {every_s // 60} min apart" in run("analyze", write(slow.csv())).stderr
