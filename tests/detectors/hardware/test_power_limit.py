"""Power that stays at its limit."""

from tests.support.scenarios import Scenario


def test_power_held_at_its_limit_is_noted_and_a_later_slowdown_still_alerts():
    scenario = Scenario(80, every_s=30).set(power_limit_w=700, power_w=692)
    note, slow = scenario.set(70, gpus=[1], sm_clock_mhz=1400, power_w=500).incidents()
    assert (note.kind, note.cause, note.severity) == ("throttling", "at power limit", "info")
    assert (slow.is_alert, [gpu.index for gpu in slow.gpus]) == (True, [1])
