"""Each GPU keeps its own fault, and a hardware incident ends only on evidence of health."""

import cProfile
import pstats
import random

import pytest

from schemas.events import Boot, GpuInfo, Inventory, Message, Record, Timed, Xid, as_recording
from schemas.incidents import encode_json
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import H100, IDLE, START_MS, Scenario, judge, minute_of, pci


def causes(incident):
    return {each.gpus[0].index: each.cause for each in incident.faults if not (each.resolved_at or each.link)}


def test_gpus_of_one_incident_keep_their_own_cause_start_and_remedy():
    scenario = Scenario(20).set(remap_pending=0, remap_failed=0).set(5, gpus=[1], remap_pending=1)
    (incident,) = scenario.set(12, gpus=[3], remap_failed=1).incidents()
    pending, failed = incident.faults
    assert causes(incident) == {1: "row remap pending", 3: "row remap failed"}
    assert [(each.severity, minute_of(each.started_at)) for each in incident.faults] == [
        ("warning", 5),
        ("critical", 12),
    ]
    assert ("-i 1" in pending.action, "vendor" in pending.action, "vendor" in failed.action) == (
        True,
        False,
        True,
    )


def test_a_new_cause_at_the_same_severity_is_raised_in_its_own_window():
    scenario = Scenario(20).set(ecc_uncorrected=0, remap_failed=0).set(5, gpus=[1], ecc_uncorrected=1)
    ((fault,),) = (each.faults for each in scenario.set(11, gpus=[1], remap_failed=1).incidents())
    assert (fault.cause, fault.earlier_causes) == ("row remap failed", ("uncorrectable ECC",))
    assert minute_of(fault.raised_at) == 11.5


def test_a_gpu_that_recovers_leaves_its_neighbours_fault_open():
    (incident,) = Scenario(30).without_row(5, 15, [0]).without_row(5, 31, [2]).incidents()
    assert (incident.resolved_at, causes(incident), [gpu.index for gpu in incident.faulty_gpus]) == (
        None,
        {2: "no answer"},
        [2],
    )


def rebooted(scenario, minute=20):
    return scenario.event(0, Boot("n1", "a")).event(minute, Boot("n1", "b"))


def test_a_reboot_ends_an_xid_only_once_its_gpu_is_read():
    xid, _ = rebooted(Scenario(60).xid(5, 79, 1).without_row(5, 45, [1])).incidents()
    assert minute_of(xid.resolved_at) == pytest.approx(47, abs=0.5)
    assert xid.resolution == "rebooted"


def test_whoever_rebooted_is_notified_that_the_gpu_is_still_missing():
    xid, _ = rebooted(Scenario(60).xid(5, 79, 1).without_row(5, 61, [1])).incidents()
    assert (xid.resolved_at, minute_of(xid.faults[0].raised_at)) == (None, 30)
    assert "The reboot didn't bring it back" in xid.action


def test_a_gpu_that_stays_out_of_the_inventory_keeps_its_incident_until_it_is_replaced():
    def listing(*ids):
        return Inventory("n1", tuple(GpuInfo(id, n, id, H100, pci(n)) for n, id in enumerate(ids)))

    both, alone = Scenario(10, 2, 300).held_by(None), Scenario(26 * 60, 1, 300).held_by(None).silent(0, 11)
    (missing,) = judge(both, alone).incidents()
    assert (missing.kind, missing.resolved_at, missing.losing_gpus) == ("gpu_lost", None, {})
    alone.event(25 * 60 + 4.9, listing("GPU-n1-0", "GPU-new")).silent(25 * 60, 25 * 60 + 9)
    alone.events = lambda made=alone.events: [
        each
        for each in made()
        if each.time_ms < START_MS + 25 * 3_600_000 or each.event != listing("GPU-n1-0")
    ]
    assert judge(both, alone).incidents()[0].resolution == "replaced"


def test_a_burst_on_two_gpus_ends_when_both_are_healthy():
    scenario = rebooted(Scenario(40).xid(5, 64, 0).xid(5.5, 48, 1))
    (incident,) = scenario.incidents()
    assert (incident.resolved_at, causes(incident)) == (None, {0: "Xid 64"})


def test_the_same_xid_hours_later_notifies_again_and_resolves_nothing():
    (incident,) = Scenario(300, 2, 60).held_by(None).set(**IDLE).xid(10, 119, 1).xid(280, 119, 1).incidents()
    assert (incident.resolved_at, minute_of(incident.faults[0].raised_at)) == (None, 280)


def test_a_real_fault_never_joins_a_drill():
    scenario = Scenario(20).xid(5, 79, 1, injected=True).xid(6, 79, 1).without_row(6, 21, [1])
    drill, real, lost = scenario.incidents()
    assert (drill.is_alert, real.is_alert, lost.caused_by) == (True, True, real.id)


@pytest.mark.parametrize(("code", "blame"), [(94, "hardware"), (39, "driver"), (51, "unknown")])
def test_an_applications_xid_hides_no_other_in_its_burst(code, blame):
    (incident,) = Scenario(10).xid(5, 31, 1).xid(6, code, 1).incidents()
    assert (incident.blame, causes(incident)) == (blame, {1: f"Xid {code}"})


def test_a_harmless_line_revives_no_gpu_that_was_mended():
    scenario = rebooted(Scenario(60).xid(5, 79, 0).xid(5, 79, 1).without_row(5, 61, [1])).xid(45, 45, 0)
    xid = scenario.incidents()[0]
    assert (causes(xid), minute_of(xid.faults[1].raised_at)) == ({1: "Xid 79"}, 30)
    assert "The reboot didn't bring it back" in xid.action


@pytest.mark.parametrize(("code", "others"), [(45, []), (31, [("Xid 31", "next")])])
def test_a_later_runs_own_lines_keep_no_reset_gpu_broken(code, others):
    first, *later = Scenario(60).xid(5, 48, 1).held_by("next-1", 8).xid(20, code, 1).incidents()
    assert (first.resolution, [(each.cause, each.workload) for each in later]) == ("recovered", others)


def test_work_that_lands_on_a_gpu_which_needs_the_vendor_notifies():
    ((fault,),) = (each.faults for each in Scenario(30).xid(5, 64, 1).held_by("next-1", 20).incidents())
    assert (fault.workload, fault.earlier_workloads, round(minute_of(fault.raised_at))) == (
        "next",
        ("ml/train",),
        20,
    )


def test_a_switch_that_needed_the_vendor_is_healthy_once_work_runs_after_a_reboot():
    scenario = Scenario(70).xid(5, 10006, 9).held_by("next-1", 25)
    assert scenario.incidents()[0].resolved_at is None
    assert rebooted(scenario).incidents()[0].resolution == "recovered"


def test_a_reboot_ends_an_xid_that_came_before_its_node_had_named_its_boot():
    scenario = Scenario(30).xid(1, 119, 1).event(2, Boot("n1", "a")).event(20, Boot("n1", "b"))
    assert scenario.incidents()[0].resolution == "rebooted"


def test_a_dead_gpu_costs_one_gpu_whichever_run_has_it():
    scenario = Scenario(65, 2).held_by(None, gpus=[0]).xid(5, 79, 1).without_row(5, 66, [1])
    xid = scenario.held_by("train-2", 5.3, gpus=[1]).incidents()[0]
    assert (xid.symptoms, xid.losing_gpus, xid.blocked_gpus) == (("gpu_lost",), {H100: 1}, 1)


def test_another_cause_on_a_faulty_gpu_must_last_before_it_notifies():
    scenario = Scenario(40).set(nvlinks_up=18, pcie_width=16).set(5, gpus=[1], pcie_width=8)
    ((fault,),) = (each.faults for each in scenario.set(19, 21, [1], nvlinks_up=12).incidents())
    assert (fault.cause, fault.earlier_causes) == ("narrow PCIe link", ())


def test_an_xid_that_drains_before_its_collectors_first_report_is_no_history():
    line, boot = Xid("n1", "xid", 48, pci(0)), Boot("n1", "a")
    log = [
        Record(START_MS, Message(1, "run", seq, age_ms, event))
        for seq, (age_ms, event) in enumerate([(1_800_000, line), (2_400_000, boot)])
    ]
    assert MemoryRun("test", DetectionSettings()).run(log).incidents()[0].is_alert


def test_the_largest_roll_outs_alerts_name_every_gpu_and_fit_in_a_kafka_record():
    fleet = [
        Scenario(9, 8, 60, node=f"gpu-node-pool-a-{n:04}").held_by(f"job-number{n}-1") for n in range(300)
    ]
    for n, each in enumerate(fleet):
        each.without_row(3, 10, range(7))
        for gpu in range(8):
            each.xid(2 + n / 300, 119, gpu)
    alerts = [each for each in judge(*fleet).incidents() if each.is_alert]
    named = {
        (gpu.node, gpu.index)
        for each in alerts
        for fault in each.faults
        for gpu in fault.gpus
        if fault.kind == "xid"
    }
    assert (len(alerts), len(named)) == (2, 300 * 8)
    assert max(len(encode_json(each)) for each in alerts) < 700_000


def calls_for(lines):
    """In a log of ten lines a node, in which faults that need the vendor stay open for good."""
    rng = random.Random(1)
    codes = 13, 31, 43, 48, 63, 64, 79, 94, 119
    events = (
        Timed(
            START_MS + n * 1_200_000,
            Xid(f"n{rng.randrange(lines // 10)}", "xid", rng.choice(codes), pci(rng.randrange(8))),
        )
        for n in range(lines)
    )
    profile = cProfile.Profile()
    profile.runcall(MemoryRun("test", DetectionSettings()).run, as_recording(events, "test"))
    return pstats.Stats(profile).total_calls


def test_the_work_for_a_fleets_kernel_log_is_linear():
    assert calls_for(3000) < 11.5 * calls_for(300)
