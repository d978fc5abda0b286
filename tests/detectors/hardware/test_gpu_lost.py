"""GPUs that go missing or stop answering: when that alerts, what it says, and which alert leads."""

import pytest
from msgspec.structs import replace

from schemas.events import GpuInfo, Inventory, Samples
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.commands import analyze
from tests.support.node_reports import bystander, kubernetes, says
from tests.support.scenarios import Scenario, alerts_in, at_minute, judge, minute_of, records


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


def test_a_request_that_is_still_waiting_is_reported_when_the_recording_ends():
    scenario = Scenario(21, 4, 60).set(recovery_action=0).set(20, recovery_action=2)
    assert scenario.without_row(20, 100, [1]).of_kind("needs_recovery")


@pytest.mark.parametrize("every_s", [1, 10, 30])
def test_a_lost_gpu_alerts_within_two_minutes_and_is_booked_as_unavailable(every_s):
    run = judge(Scenario(20, every_s=every_s).without_row(5.1, 15, [2]))
    (incident,) = run.incidents()
    assert alerts_in([incident]) == [("gpu_lost", [2])]
    assert (minute_of(incident.alerted_at) < 7.1, incident.resolution) == (True, "recovered")
    assert 7 <= sum(each.gpu_ms for each in run.ledger() if each.state == "unavailable") / 60_000 <= 10


def test_a_node_that_comes_back_with_fewer_gpus_has_lost_one():
    log = [
        record._replace(message=replace(record.message, event=replace(event, gpus=event.gpus[:3])))
        if isinstance(event := record.message.event, Inventory) and record.time_ms >= at_minute(10)
        else record
        for record in records(Scenario(20).held_by(None).without_row(10, 21, [3]))
    ]
    assert alerts_in(MemoryRun("test", DetectionSettings()).run(log).incidents()) == [("gpu_lost", [3])]


def test_when_every_gpu_goes_only_the_collector_can_say_why():
    def blank():
        return Scenario(20, every_s=30).without_row(10, 21, None)

    assert blank().incidents() == says(blank(), 10, "driver_released").incidents() == []
    (driver,) = says(blank(), 10, "driver_mismatch").incidents()
    assert (driver.kind, driver.blame, driver.cause) == ("gpu_lost", "driver", "driver mismatch")
    (exporter,) = says(blank(), 10, "exporter_unreachable").incidents()
    assert (exporter.kind, exporter.severity, exporter.losing_gpus) == ("node_silent", "warning", {})


@pytest.mark.parametrize("every_s", [30, 300])
def test_two_missed_samples_are_nothing(every_s):
    assert Scenario(30, every_s=every_s).without_row(10, 10 + every_s / 30, [1]).incidents() == []


def test_a_gpu_or_a_driver_that_was_broken_before_we_came_alerts_too():
    scenario = Scenario(10, every_s=30)
    for minute in range(10):
        says(scenario, minute, *["gpu_lost"] * (minute < 5))
    (incident,) = scenario.incidents()
    assert (incident.kind, minute_of(incident.alerted_at), incident.resolution) == (
        "gpu_lost",
        1,
        "recovered",
    )

    def with_no_gpus(kind):
        nothing = Scenario(10, 1, 30).silent(0, 11)
        for minute in range(10):
            says(nothing, minute, kind).event(minute, Samples("n1", 60_000, (), (), []))
        return nothing.alerts()

    assert (with_no_gpus("driver_mismatch"), with_no_gpus("driver_missing")) == ([("gpu_lost", [])], [])


def test_a_card_that_is_swapped_takes_its_unevaluated_samples_along():
    scenario = Scenario(10, 1, 10).set(remap_failed=0).set(5, remap_failed=1).silent(5.1, 11)
    scenario.event(5.2, Inventory("n1", (GpuInfo("GPU-new", 0, "GPU-new"),)))
    assert judge(scenario, bystander(6.5)).incidents() == []


def test_a_fault_on_a_cordoned_node_alerts_only_if_it_is_still_there_afterwards():
    scenario = kubernetes(Scenario(30).without_row(5, 31, [1]).xid(5, 79, 1), 0, state="cordoned")
    xid, lost = scenario.incidents()
    assert (xid.severity, xid.muted, lost.alerted_at) == ("info", "the node is cordoned", None)
    assert len(kubernetes(scenario, 18).alerts()) == 1


def test_a_planned_reboot_adds_no_gpu_to_an_open_alert():
    scenario = Scenario(20).without_row(3, 21, [1]).without_row(12, 16, [0, 2, 3])
    says(says(kubernetes(scenario, 10, state="cordoned"), 12, "driver_not_loaded"), 16)
    assert alerts_in(scenario.incidents()) == [("gpu_lost", [1])]
