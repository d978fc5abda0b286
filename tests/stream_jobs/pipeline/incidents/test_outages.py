"""What a broken GPU stops, what that costs, and who is blamed for the job's trouble."""

import pytest
from msgspec.structs import replace

from schemas.events import Boot, LoggedFault
from sinks.alerts.channels.wording import blocked
from stream_jobs.pipeline.incidents.rollup import own_part
from tests.support.scenarios import IDLE, WAITING, Scenario, judge, pci
from warpvane.control.hardware_faults import hardware_faults


def fallen_off(minutes, until=None):
    """Xid 79 on one of a job's eight GPUs at minute 10."""
    scenario = Scenario(minutes, 8, 30).event(0, Boot("n1", "a"))
    return scenario.xid(10, 79, 3).without_row(10, until or minutes + 1, [3])


def bystander(minutes):
    return Scenario(minutes, 1, 30, node="other").held_by("other-1")


def gpu_minutes(*incidents):
    return 60 * sum(sum(each.lost_gpu_hours.values()) for each in incidents if not each.caused_by)


def counts(incident):
    return incident.blocked_gpus, sum(incident.losing_gpus.values())


@pytest.mark.parametrize("minutes", [10, 12, 30])
def test_the_whole_job_is_priced_from_the_first_page(minutes):
    assert counts(fallen_off(minutes).set(10, **WAITING).incidents()[0]) == (8, 8)


def test_gpus_that_work_on_are_neither_blocked_nor_priced():
    alert = fallen_off(30).incidents()[0]
    assert (counts(alert), gpu_minutes(alert)) == ((1, 1), pytest.approx(20, abs=1))


def test_a_dead_node_is_priced_with_the_job_that_waits_for_it():
    waiting = Scenario(15, 8, 30, node="n2").set(10, **WAITING)
    assert counts(judge(Scenario(15, 8, 30).silent(10, 16), waiting).incidents()[0]) == (16, 16)


def test_a_gpu_that_stays_broken_after_its_job_adds_to_the_jobs_loss():
    alert = fallen_off(90).set(10, **WAITING).set(30, **IDLE).held_by(None, 30).incidents()[0]
    assert (counts(alert), gpu_minutes(alert)) == ((1, 1), pytest.approx(8 * 20 + 60, rel=0.03))


@pytest.mark.parametrize(("reboots", "back"), [(13, 13), (13, 16), (13, 28), (29, 32)])
def test_a_reboot_drops_none_of_the_loss(reboots, back):
    scenario = fallen_off(45, back).set(10, **WAITING).silent(reboots, back).event(back, Boot("n1", "b"))
    incidents = judge(scenario.set(back, **IDLE).held_by(None, back), bystander(45)).incidents()
    assert (incidents[0].resolution, blocked(incidents[0])) == ("rebooted", {"Blocked": "8 GPUs"})
    assert gpu_minutes(*incidents) == pytest.approx(8 * (back - 10), abs=8)


def test_a_node_that_is_left_off_is_not_priced_twice():
    scenario = fallen_off(120).set(10, **WAITING).silent(30, 121)
    incidents = judge(scenario, bystander(120)).incidents()
    assert gpu_minutes(*incidents) == pytest.approx(8 * 110, rel=0.05)


def test_a_slowed_job_says_what_share_of_its_time_is_priced():
    (alert,) = (
        Scenario(20, 8)
        .set(steady=True, sm_clock_mhz=2000)
        .set(gpus=[5], steady=True, sm_clock_mhz=1600, power_w=520)
        .incidents()
    )
    assert blocked(alert) == {"Slows": "8 GPUs, by 20%"}
    assert blocked(replace(alert, resolved_at=alert.updated_at, losing_gpus={})) == {"Slowed": "8 GPUs"}


@pytest.mark.parametrize(("code", "blame"), [(79, "hardware"), (119, "driver")])
@pytest.mark.parametrize("ends", [25, 99])
def test_a_hang_takes_the_blame_of_its_cause(code, blame, ends):
    healthy = Scenario(30, 2, 30, node="n2").set(10, **WAITING).held_by(None, ends)
    broken = Scenario(30, 2, 30).xid(10, code, 1).set(10, **WAITING).held_by(None, ends)
    alert, hang = judge(broken, healthy).incidents()
    for part in (hang, *hang.faults, *(each for each in alert.faults if each.kind == "hang")):
        assert (part.blame, "py-spy" in part.action) == (blame, False)
        assert f"the cause is a fault on n1 (Xid {code})" in part.action
    assert (own_part(hang).blame, "py-spy" in own_part(hang).action) == ("application", True)
    assert list(hardware_faults([alert, hang])) == ["n1"]


def test_a_hang_that_outlasts_its_cause_is_the_owners_again():
    scenario = Scenario(40, 2, 30).event(0, Boot("n1", "a")).xid(10, 119, 1).set(10, **WAITING)
    _, hang = scenario.event(20, Boot("n1", "b")).incidents()
    assert (hang.is_alert, hang.blame, "py-spy" in hang.action) == (True, "application", True)


@pytest.mark.parametrize("reboots", [21, 24])
def test_a_hang_that_outlasts_a_reboot_is_priced_once_in_all(reboots):
    scenario = Scenario(40, 8, 30).event(0, Boot("n1", "a")).xid(10, 119, 1).set(10, **WAITING)
    incidents = scenario.event(reboots, Boot("n1", "b")).incidents()
    assert gpu_minutes(incidents[0]) == pytest.approx(8 * (reboots - 10), abs=8)
    assert gpu_minutes(*incidents) == pytest.approx(8 * 30, abs=8)


def test_a_hang_long_after_a_fault_that_the_run_survived_is_priced_once():
    fault, hang = (
        Scenario(100, 8, 30)
        .set(remap_failed=0)
        .set(10, gpus=[1], remap_failed=1)
        .set(70, **WAITING)
        .incidents()
    )
    assert (gpu_minutes(fault), gpu_minutes(hang)) == (0, pytest.approx(8 * 30, abs=8))


def test_the_idle_gpus_of_a_node_that_can_start_no_work_are_blocked():
    scenario = Scenario(30, 8, 30).set(**IDLE).held_by(None).event(10, LoggedFault("n1", "version_mismatch"))
    assert counts(scenario.incidents()[0]) == (8, 8)


def test_a_hang_names_the_logged_fault_that_caused_it():
    scenario = Scenario(30, 2, 30).event(10, LoggedFault("n1", "pcie_fatal", (pci(1),))).set(10, **WAITING)
    assert "the cause is a fault on n1 (fatal PCIe error)" in scenario.of_kind("hang")[0].action
