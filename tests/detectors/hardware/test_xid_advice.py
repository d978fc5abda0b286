"""Advice that depends on more than a line's own code."""

import pytest

from detectors.hardware.xid.catalog import DIAGNOSE_MEMORY
from schemas.events import Boot
from schemas.vendors import NVIDIA
from tests.support.commands import analyze
from tests.support.scenarios import Scenario, judge


@pytest.mark.parametrize(
    ("lines", "severity", "cause", "action"),
    [
        ([(45, "Ch 01 caused by previous Xid 149")], "critical", "Xid 149", "reset it"),
        ([(45, "Ch 01 caused by previous Xid 145")], "warning", "Xid 145", "If it says Fatal"),
        ([(45, "Ch 01 caused by previous Xid 79")], "critical", "Xid 79", "reboot the node"),
        ([(45, "Ch 01 caused by previous Xid 31")], "warning", "Xid 31", "Restart the application"),
        ([(45, "Ch 01"), (45, "Ch 02 caused by previous Xid 48")], "critical", "Xid 48", "reset it"),
        ([(64, "already pending"), (45, "caused by previous Xid 64")], "critical", "Xid 64", "reset it"),
        *(
            ([(code, "reported by dcgm-exporter")], "warning", f"Xid {code}", "dmesg")
            for code in range(144, 151)
        ),
        ([(109, "CTX SWITCH TIMEOUT")], "warning", "Xid 109", "reset it"),
        ([(109, ""), (154, "changed from 0x0 (None) to 0x1 (Reset)")], "critical", "Xid 109", "reset it"),
        ([(157, "")], "warning", "Xid 157", "can stay in service"),
        ([(161, "")], "warning", "Xid 161", "can stay in service"),
    ],
)
def test_the_advice(lines, severity, cause, action):
    scenario = Scenario(2)
    for number, (code, text) in enumerate(lines):
        scenario.xid(1 + number / 600, code, text=text)
    (incident,) = scenario.incidents()
    assert (incident.severity, incident.cause) == (severity, cause)
    assert action in incident.action


def failing(minutes, code=48, gpus=(1, 1, 1), reboots=True, text="at physAddr {:#x}"):
    scenario = Scenario(minutes[-1] + 40, 2, 60).event(0, Boot("n1", "first"))
    for minute, gpu in zip(minutes, gpus, strict=True):
        scenario.xid(minute, code, gpu, text.format(minute), process="server")
        if reboots:
            scenario.event(minute + 5, Boot("n1", f"after-{minute}"))
    return scenario


def open_alerts(scenario):
    return [each for each in scenario.incidents() if each.is_alert and not each.resolved_at]


@pytest.mark.parametrize(
    "scenario",
    [
        failing([10, 100, 200]),
        failing([10, 100, 200], 95),
        failing([10, 40, 70], reboots=False),
        failing([10, 20, 30]),
    ],
)
def test_memory_that_fails_a_third_time_goes_to_the_vendor_and_no_reboot_ends_that(scenario):
    (alert,) = [each for each in open_alerts(scenario) if each.severity == "critical"]
    for action in (alert.action, *(each.action for each in alert.faults)):
        assert "dcgmi diag" in action
        assert "nvidia-smi -r" not in action


@pytest.mark.parametrize(
    "scenario",
    [
        failing([10, 100, 200], gpus=(0, 1, 1)),
        failing([10, 11, 12], reboots=False),
        failing([10, 40, 70], 95, reboots=False),
        failing([10, 40, 70], reboots=False, text="at one address"),
    ],
    ids=["two GPUs", "one burst", "a GPU that nobody has reset", "one row that awaits its remap"],
)
def test_what_is_no_third_failure(scenario):
    assert not [each for each in judge(scenario).incidents() if "dcgmi diag" in each.action]


def test_counters_alone_show_failing_memory_under_one_workload():
    scenario = Scenario(200, 2, 30).set(ecc_uncorrected=0).event(0, Boot("n1", "first"))
    for minute in (10, 80, 150):
        scenario.set(minute, minute + 20, [1], ecc_uncorrected=2).event(minute + 20, Boot("n1", str(minute)))
    alerts = open_alerts(scenario)
    assert "failing memory" in [each.cause for each in alerts]
    assert all("dcgmi diag" in each.action and "nvidia-smi -r" not in each.action for each in alerts)


def test_a_gpu_that_falls_off_the_bus_a_third_time_is_inspected_and_not_rebooted(write):
    lines = []
    for hour in (1, 6, 11, 16):
        lines += [
            f"2026-03-02T{hour:02}:00:00+0000 n1 kernel: NVRM: Xid (PCI:0000:3c:00): 79, fallen off the bus",
            f"2026-03-02T{hour:02}:10:00+0000 n1 kernel: Linux version 6.8.0-45-generic",
        ]
    incidents = analyze(write("\n".join(lines) + "\n"))["incidents"]
    actions = [each["action"] for each in incidents if each["kind"] == "xid"]
    assert ["reboot the node" in each for each in actions] == [True, True, False, False]
    assert all("inspected" in each for each in actions[2:])


def test_contained_errors_that_keep_coming_get_one_remedy():
    alerts = open_alerts(failing([10, 100, 200], 94, reboots=False))
    assert {each.action for each in alerts} == {NVIDIA.advise(DIAGNOSE_MEMORY)}


def test_the_drivers_request_for_a_reset_overrules_a_reset_at_leisure():
    scenario = Scenario(20, 2, 30).set(remap_pending=0, recovery_action=0)
    (alert,) = open_alerts(scenario.set(5, gpus=[1], remap_pending=1, recovery_action=4))
    assert alert.action == "Drain the node, then reset the GPU (`nvidia-smi -r -i 1`)."
