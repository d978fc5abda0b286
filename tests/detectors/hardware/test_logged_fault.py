"""How a fault that has no Xid is grouped and costed, and what ends it."""

import numpy as np
import pytest

from schemas.cluster import Problem
from schemas.events import Boot, LoggedFault, Message, Record, Status
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.commands import analyze
from tests.support.scenarios import H100, IDLE, START_MS, WAITING, Scenario, minute_of, pci


def fault(kind, *gpus, **fields):
    return LoggedFault("n1", kind, tuple(map(pci, gpus)), **fields)


def after(line, minutes=90):
    return Scenario(minutes, 2, 30).event(0, Boot("n1", "a")).event(10, line)


def resolution(scenario):
    (incident,) = scenario.of_kind("logged_fault")
    return incident.resolution


@pytest.mark.parametrize(
    ("line", "by_readings", "by_reboot", "by_later_job"),
    [
        (fault("pcie_fatal", 1), None, "rebooted", "recovered"),
        (fault("pcie_non_fatal", 1), "recovered", "rebooted", "recovered"),
        (fault("version_mismatch"), None, "rebooted", "recovered"),
        (fault("nvlink_discovery"), None, "rebooted", "recovered"),
        (fault("fabric_manager_down"), None, None, "recovered"),
        (fault("init_failed", 1), "recovered", "recovered", "recovered"),
        (fault("init_failed", 7), None, None, None),
    ],
)
def test_it_ends_only_on_evidence(line, by_readings, by_reboot, by_later_job):
    assert resolution(after(line)) == by_readings
    assert resolution(after(line).event(20, Boot("n1", "b"))) == by_reboot
    assert resolution(after(line).held_by("next-1", 50)) == by_later_job


def test_a_reboot_that_leaves_the_gpu_unreadable_mends_nothing():
    scenario = after(fault("pcie_fatal", 1)).without_row(10, 100, [1]).event(20, Boot("n1", "b"))
    assert (resolution(scenario), scenario.alerts()) == (None, [("logged_fault", [1])])


def test_fabric_managers_return_ends_its_fault():
    scenario = after(fault("fabric_manager_down")).event(20, fault("fabric_manager_down", over=True))
    (incident,) = scenario.incidents()
    assert minute_of(incident.resolved_at) == 20


def test_a_fabric_manager_that_carries_on_mends_no_failed_link_before_a_reboot():
    scenario = after(fault("fabric_link_failed", 1)).event(12, fault("fabric_manager_down", over=True))
    assert resolution(scenario) is None
    scenario.event(20, Boot("n1", "b")).event(23, fault("fabric_manager_down", over=True))
    assert resolution(scenario) == "recovered"


def test_the_hang_that_follows_is_its_symptom():
    scenario = after(fault("pcie_fatal", 1), 40).set(10, **WAITING).set(10, gpus=[1], **IDLE)
    assert scenario.alerts() == [("logged_fault", [1])]
    (incident,) = scenario.of_kind("logged_fault")
    assert (incident.workload, "hang" in incident.symptoms) == ("train", True)


def test_a_gpu_that_never_started_costs_one_gpu():
    (incident,) = after(fault("init_failed", 7), 70).incidents()
    assert incident.lost_gpu_hours[H100] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("xid_minute", "kind"), [(9.9, "xid"), (10.1, "logged_fault")])
def test_an_xid_of_the_same_moment_pages_once(xid_minute, kind):
    assert after(fault("pcie_fatal", 1), 20).xid(xid_minute, 79, 1).alerts() == [(kind, [1])]


def test_a_later_xid_is_news():
    assert len(after(fault("pcie_fatal", 1), 60).xid(40, 79, 0).alerts()) == 2


@pytest.mark.parametrize("logged_minute", [5, 10, 14])
def test_nvmls_error_and_the_kernels_line_are_one_alert(logged_minute):
    scenario = Scenario(30, 2).without_row(10, np.inf, [0, 1]).event(logged_minute, fault("version_mismatch"))
    scenario.event(10, Status("n1", (Problem("driver_mismatch", "NVML says: version mismatch"),)))
    assert {each.kind for each in scenario.incidents()} >= {"gpu_lost", "logged_fault"}
    assert len(scenario.alerts()) == 1


def test_a_drill_covers_no_real_fault():
    drill, real = (
        after(fault("pcie_fatal", 1, injected=True), 20).event(11, fault("pcie_fatal", 1)).incidents()
    )
    assert (drill.blame, real.blame, real.is_alert) == ("unknown", "hardware", True)


@pytest.mark.parametrize(("has_backlog", "severity"), [(False, "info"), (True, "critical")])
def test_a_line_from_before_the_collector_first_ran_is_history(has_backlog, severity):
    events = [(3_600_000, fault("pcie_fatal", 1)), *[(7_200_000, Boot("n1", "a"))] * has_backlog]
    log = [Record(START_MS, Message(1, "a", seq, *event)) for seq, event in enumerate(events)]
    (incident,) = MemoryRun("test", DetectionSettings()).run(log).incidents()
    assert incident.severity == severity


@pytest.mark.parametrize(("line", "patterns"), [(fault("old_library"), 0), (fault("pcie_non_fatal", 1), 1)])
def test_only_faults_of_the_hardware_make_a_repeat_offender(line, patterns):
    scenario = Scenario(220, 2, 30).event(0, Boot("n1", "a"))
    for number, minute in enumerate([10, 70, 130, 190]):
        scenario.held_by(f"job{number}-1", minute - 8).event(minute, line)
    assert len(scenario.of_kind("repeat_offender")) == patterns


def test_fabric_manager_that_cannot_reach_the_switch_driver_is_down_without_systemds_word(write):
    line = (
        "2026-03-02T09:00:00+0000 n1 nv-fabricmanager[77]: request to query NVSwitch device information from "
        "NVSwitch driver failed with error:Failed to load the requested module [NV_ERR_MODULE_LOAD_FAILED]\n"
    )
    (incident,) = analyze(write(line))["incidents"]
    assert incident["cause"] == "Fabric Manager down"
    assert "NV_ERR_MODULE_LOAD_FAILED" in incident["summary"]
