import numpy as np
import pytest

from schemas.events import Boot, GpuInfo, Inventory, Message, Record, Xid
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import H100, IDLE, START_MS, TRAINING, Scenario, judge, minute_of, pci

RECOVERY = "GPU recovery action changed from 0x0 (None) to {}"
SEQUENCES = [
    ([(31, "")], "warning", "application", "Xid 31", "Restart the application"),
    ([(13, ""), (43, "")], "warning", "application", "Xid 13", "Restart the application"),
    ([(43, "")], "info", "application", "Xid 43", "Nothing to do"),
    ([(45, "")], "info", "unknown", "Xid 45", "Nothing to do"),
    ([(63, "")], "info", "hardware", "Xid 63", "when it is next idle"),
    ([(48, "")], "critical", "hardware", "Xid 48", "reset it"),
    (
        [(48, ""), (63, ""), (94, "RST: No, D-RST: No")],
        "critical",
        "hardware",
        "Xid 48",
        "Drain the node, then reset",
    ),
    ([(48, "in the L2 cache"), (172, "")], "critical", "hardware", "Xid 48", "SRAM"),
    (
        [(64, "All reserved rows for bank are remapped")],
        "critical",
        "hardware",
        "Xid 64",
        "contact the vendor",
    ),
    ([(64, "a row that is already pending remapping")], "critical", "hardware", "Xid 64", "reset it"),
    (
        [(94, "Contained: SM (0x1). RST: No, D-RST: No")],
        "warning",
        "hardware",
        "Xid 94",
        "Restart the application",
    ),
    ([(94, "Contained: CE. RST: Yes, D-RST: No")], "critical", "hardware", "Xid 94", "reset it"),
    (
        [(94, "Contained: CBC. RST: No, D-RST: Yes")],
        "critical",
        "hardware",
        "Xid 94",
        "Drain the node, then reset",
    ),
    ([(95, "Uncontained: FBHUB. RST: No")], "critical", "hardware", "Xid 95", "reset it"),
    (
        [(31, ""), (154, RECOVERY.format("0x2 (Any Label)"))],
        "critical",
        "driver",
        "Xid 31",
        "reboot the node",
    ),
    ([(79, ""), (154, RECOVERY.format("0x0 (None)"))], "critical", "hardware", "Xid 79", "reboot the node"),
    ([(119, ""), (79, ""), (45, "")], "critical", "hardware", "Xid 79", "reboot the node"),
    ([(62, ""), (119, "")], "critical", "driver", "Xid 62", "reset it"),
    ([(74, "error on link 2(0x40000001, 0x0, 0x0)")], "info", "hardware", "Xid 74", "Nothing to do now"),
    ([(74, "error on link 2(0x0, 0x0, 0x10000)")], "critical", "hardware", "Xid 74", "NVLink peers"),
    ([(144, "SAW_MVB Nonfatal XC0")], "info", "hardware", "Xid 144", "Nothing to do now"),
    ([(149, "NETIR Fatal XC0")], "critical", "hardware", "Xid 149", "reset it"),
    ([(51, "")], "warning", "unknown", "Xid 51", "look the code up"),
    ([(12028, "Non-fatal, Link 32")], "critical", "driver", "SXid 12028", "reboot the node"),
    ([(22013, "Non-fatal, Link 57")], "info", "unknown", "SXid 22013", "Nothing to do"),
    (
        [(10001, "Fatal, PRI error"), (10001, "Severity 1")],
        "critical",
        "hardware",
        "SXid 10001",
        "reboot the node",
    ),
]


@pytest.mark.parametrize(("lines", "severity", "blame", "cause", "action"), SEQUENCES)
def test_the_sequence_decides(lines, severity, blame, cause, action):
    scenario = Scenario(2)
    for number, (code, text) in enumerate(lines):
        scenario.xid(1 + number / 600, code, text=text)
    (incident,) = scenario.incidents()
    assert (incident.severity, incident.blame, incident.cause) == (severity, blame, cause)
    assert action in incident.action


def test_the_lost_gpu_is_blamed_for_what_follows_on_its_node():
    scenario = (
        Scenario(5).xid(1, 20034, 9, "Fatal").xid(1.2, 79, 2).xid(1.3, 74, 0).xid(1.4, 45, 1).xid(2, 13, 3)
    )
    (incident,) = scenario.incidents()
    assert ([gpu.index for gpu in incident.gpus], incident.workload) == ([2], "train")
    assert minute_of(incident.opened_at) == 1


def test_one_jobs_bug_on_every_gpu_is_one_incident_and_two_jobs_bugs_are_two():
    scenario = Scenario(5)
    for gpu in range(4):
        scenario.xid(1, 31, gpu)
    assert scenario.alerts() == [("xid", [0, 1, 2, 3])]
    assert sorted(scenario.held_by("other-1", gpus=[3]).alerts()) == [("xid", [0, 1, 2]), ("xid", [3])]


def test_a_second_gpu_that_fails_later_is_news():
    assert Scenario(30).xid(1, 79, 0).xid(20, 79, 1).alerts() == [("xid", [0]), ("xid", [1])]


def test_a_crash_loop_is_one_incident_that_ends_in_quiet():
    scenario = Scenario(90, 1)
    for minute in range(5, 45, 8):
        scenario.held_by(f"train-{minute}", minute - 1).xid(minute, 31)
    (incident,) = [each for each in scenario.incidents() if not each.caused_by]
    assert (incident.xids[0].count, minute_of(incident.resolved_at)) == (5, 37 + 30)


def broken(minutes=120, code=79):
    return Scenario(minutes, 2).xid(10, code, 1).set(10, gpus=[1], utilization_pct=np.nan).held_by(None, 11)


def test_silence_does_not_mend_a_gpu_and_its_time_is_booked_as_unavailable():
    run = judge(broken())
    (incident,) = run.incidents()
    assert (incident.resolved_at, incident.losing_gpus) == (None, {H100: 1})
    assert incident.lost_gpu_hours[H100] == pytest.approx(110 / 60, abs=0.02)
    unavailable = [delta for delta in run.ledger() if delta.state == "unavailable"]
    assert sum(delta.gpu_ms for delta in unavailable) == pytest.approx(110 * 60_000, abs=10_000)
    assert {delta.account.workload for delta in unavailable} == {""}


def test_what_does_mend_it():
    rebooted = broken().event(0, Boot("n1", "a")).event(50, Boot("n1", "b"))
    working = broken().held_by("next-1", 60).set(60, **TRAINING)
    swapped = broken(50).event(50.1, Inventory("n1", (GpuInfo("GPU-new", 1, "GPU-new", H100, pci(1)),)))
    resolutions = [scenario.incidents()[0].resolution for scenario in (rebooted, working, swapped)]
    assert resolutions == ["rebooted", "recovered", "replaced"]


def test_a_reboot_does_not_mend_what_needs_the_vendor():
    scenario = broken(code=64).event(0, Boot("n1", "a")).event(50, Boot("n1", "b"))
    assert scenario.incidents()[0].resolved_at is None


def test_a_job_that_idles_after_a_fault_is_its_symptom():
    xid, idle = Scenario(60).xid(10, 79, 1).set(10, **IDLE).incidents()
    assert idle.caused_by == xid.id


def live(*messages):
    records = [Record(START_MS, Message(1, run, seq, age_ms, event)) for run, seq, age_ms, event in messages]
    return MemoryRun("test", DetectionSettings()).run(records).incidents()


def test_what_was_in_the_log_long_before_we_came_is_history():
    (incident,) = live(("a", 0, 3_600_000, Xid("n1", "xid", 79, pci(0))))
    assert (incident.severity, minute_of(incident.started_at)) == ("info", -60)


def test_a_line_that_a_restarted_collector_reads_again_counts_once():
    line = Xid("n1", "xid", 13, pci(0), boot_id="boot", log_seq=7)
    (incident,) = live(("a", 0, 0, line), ("a", 0, 0, line), ("b", 0, 0, line))
    assert incident.xids[0].count == 1


@pytest.mark.parametrize("code", [48, 64])
def test_an_applications_fault_hours_later_does_not_end_a_hardware_fault(code):
    incident, later = broken(300, code).xid(280, 13, 1).incidents()
    assert (incident.cause, incident.resolved_at, later.cause) == (f"Xid {code}", None, "Xid 13")


def test_a_second_gpu_in_one_burst_is_named():
    (incident,) = Scenario(5).xid(1, 48, 0).xid(2, 79, 3).incidents()
    assert "GPU 3 on n1 logged Xid 79" in incident.summary
    assert "Xid 48 on GPU 0" in incident.summary


def test_an_old_statement_that_drains_late_changes_nothing():
    fault = Xid("n1", "xid", 79, pci(0))
    (incident,) = live(
        ("new", 0, 0, Boot("n1", "b")), ("new", 1, 0, fault), ("old", 9, 3_600_000, Boot("n1", "a"))
    )
    assert incident.resolved_at is None
