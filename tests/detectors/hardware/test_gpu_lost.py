"""What is said of a lost GPU, and which alert leads."""

import pytest

from tests.support.commands import analyze
from tests.support.scenarios import Scenario


@pytest.mark.parametrize("second", ["00", "01"])
def test_one_bad_last_row_claims_no_duration(write, second):
    rows = [
        "timestamp, index, utilization.gpu [%], power.draw [W]",
        *(
            f"2026/03/02 09:0{n // 2}:{n % 2 * 3}0.000, {gpu}, 99 %, 600 W"
            for n in range(20)
            for gpu in (0, 1)
        ),
        f"2026/03/02 09:10:{second}.000, 0, [Unknown Error], [Unknown Error]",
    ]
    (incident,) = analyze(write("\n".join(rows) + "\n"))["incidents"]
    assert "no readings at the end of the recording" in incident["summary"]


def test_the_duration_is_the_time_on_the_clock_at_one_sample_a_minute(write):
    rows = ["timestamp, index, utilization.gpu [%], power.draw [W]"]
    for minute in range(40):
        readings = ["99 %, 600 W", "99 %, 600 W" if minute < 11 else "[Unknown Error], [Unknown Error]"]
        rows += [f"2026/03/02 09:{minute:02}:00.000, {gpu}, {each}" for gpu, each in enumerate(readings)]
    (incident,) = analyze(write("\n".join(rows) + "\n"))["incidents"]
    assert any(f"no readings for {minutes} min" in incident["summary"] for minutes in (28, 29))


@pytest.mark.parametrize("every_s", [15, 60])
def test_a_lost_gpu_leads_when_the_others_ask_for_a_reboot(every_s):
    scenario = Scenario(40, 4, every_s).set(recovery_action=0).set(20, recovery_action=2)
    (alert,) = [each for each in scenario.without_row(20, 100, [1]).incidents() if each.is_alert]
    assert (alert.kind, alert.blame, [gpu.index for gpu in alert.gpus]) == ("gpu_lost", "hardware", [1])
    assert "needs_recovery" in alert.symptoms


def test_a_request_that_is_still_waiting_is_told_when_the_recording_ends():
    scenario = Scenario(21, 4, 60).set(recovery_action=0).set(20, recovery_action=2)
    assert scenario.without_row(20, 100, [1]).of_kind("needs_recovery")
