"""One cause, one alert."""

import pytest

from schemas.events import Bindings, Boot, Message, Record
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.scenarios import IDLE, WAITING, Scenario, alerts_in, judge, minute_of, records

HOT_AND_SLOW = {"sm_clock_mhz": 1300, "power_w": 420, "temperature_c": 89, "utilization_pct": 99}


def nodes(count, minutes=30, gpus=2, one_job=False):
    made = [Scenario(minutes, gpus, 30, seed=n, node=f"n{n}") for n in range(count)]
    return made if one_job else [each.held_by(f"job{n}-1") for n, each in enumerate(made)]


def paged(*scenarios):
    return [each for each in judge(*scenarios).incidents() if each.alerted_at]


def test_a_throttled_rank_its_heat_and_the_imbalance():
    (alert,) = paged(Scenario(40).set(10, utilization_pct=65).set(10, gpus=[1], **HOT_AND_SLOW))
    assert (alert.kind, alert.cause, set(alert.symptoms)) == (
        "throttling",
        "thermal",
        {"overheating", "imbalance"},
    )


@pytest.mark.parametrize(("until", "ends"), [(47, 51), (70, None)])
def test_an_alert_stays_open_while_a_hardware_fault_that_it_named_goes_on(until, ends):
    scenario = Scenario(70).set(10, 30, gpus=[1], **HOT_AND_SLOW).set(44, until, gpus=[1], temperature_c=89)
    (alert,) = paged(scenario)
    assert (alert.kind, alert.resolved_at and round(minute_of(alert.resolved_at))) == ("throttling", ends)
    assert ends or "too hot" in alert.summary


def test_xid_79_gains_the_lost_gpu_the_hang_and_the_whole_jobs_loss():
    job = [each.set(10, **WAITING) for each in nodes(4, 50, 8, one_job=True)]
    job[2].xid(10, 79, 3).without_row(10, 51, [3])
    job[0].xid(10.5, 31, 1)
    (alert,) = paged(*job)
    assert (alerts_in([alert]), alert.nodes, minute_of(alert.alerted_at)) == ([("xid", [3])], ("n2",), 10)
    assert (alert.symptoms, alert.blocked_gpus) == (("xid", "gpu_lost", "hang"), 32)
    assert "a lost GPU and a hang. In all it holds up 32 GPUs" in alert.summary
    assert sum(alert.losing_gpus.values()) == 32
    assert sum(alert.lost_gpu_hours.values()) == pytest.approx(32 * 40 / 60, rel=0.03)


def test_a_dead_node_is_the_page_and_not_the_job_that_it_stalls():
    job = [each.set(10, **WAITING) for each in nodes(3, one_job=True)]
    job[1].silent(10, 31)
    (alert,) = paged(*job)
    assert (alert.kind, alert.nodes, alert.symptoms) == ("node_silent", ("n1",), ("hang",))


def test_a_node_that_dies_in_a_checkpoint_is_still_the_only_page():
    job = [each.set(10, **WAITING) for each in nodes(3, one_job=True)]
    job[1].silent(12, 31)
    assert [(each.kind, each.symptoms) for each in paged(*job)] == [("node_silent", ("hang",))]


@pytest.mark.parametrize("ends", [30, 30.2, 35])
def test_the_heat_of_a_throttled_job_that_has_just_ended_pages_nobody(ends):
    scenario = Scenario(50).set(10, gpus=[1], **HOT_AND_SLOW).set(ends, **IDLE, memory_used_mib=0)
    assert [each.kind for each in paged(scenario.held_by(None, ends))] == ["throttling"]


def test_a_graver_symptom_raises_its_alert():
    (alert,) = paged(Scenario(30).set(nvlinks_up=18).set(5, gpus=[1], nvlinks_up=12).set(15, **WAITING))
    assert (alert.kind, alert.severity, alert.symptoms) == ("link_errors", "critical", ("hang",))


def test_an_old_fault_on_the_node_does_not_hide_another_jobs_hang():
    scenario = Scenario(40).held_by(None, gpus=[3]).xid(2, 79, 3).set(25, **WAITING)
    assert [kind for kind, _ in scenario.alerts()] == ["xid", "hang"]


def test_a_run_that_worked_on_beside_a_bad_link_has_a_hang_of_its_own():
    scenario = Scenario(55, every_s=30).set(pcie_width=16).set(5, gpus=[3], pcie_width=8).set(45, **WAITING)
    assert scenario.set(45, gpus=[1], **IDLE).alerts() == [("link_errors", [3]), ("hang", [1])]


def test_a_fault_that_needs_the_vendor_is_named_at_once_and_outlasts_the_lost_gpu():
    scenario = Scenario(30).without_row(5, 15, [1]).xid(8, 64, 1)
    (alert,) = paged(scenario)
    (fault,) = (each for each in alert.faults if not each.resolved_at)
    assert (alert.kind, alert.resolved_at, fault.cause, minute_of(fault.raised_at)) == (
        "gpu_lost",
        None,
        "Xid 64",
        8,
    )
    assert ("Xid 64" in alert.summary, "contact the vendor" in alert.action) == (True, True)


def test_silent_nodes_of_one_run_are_each_priced():
    job = nodes(7, 40, one_job=True)
    (alert,) = paged(job[0], *(each.silent(10, 41) for each in job[1:]))
    assert sum(alert.lost_gpu_hours.values()) == pytest.approx(12 * 30.5 / 60, rel=0.05)


def test_a_leak_in_eight_replicas_is_one_alert_that_outlasts_the_first():
    scenario = Scenario(70, 8, 30).set(memory_used_mib=lambda m: 20_000 + 300 * m)
    for gpu in range(8):
        scenario.held_by(f"chat-{gpu}", gpus=[gpu])
    (alert,) = paged(scenario.held_by(None, 50, gpus=[0]).held_by(None, 60))
    assert (alert.kind, len(alert.gpus), minute_of(alert.resolved_at)) == ("memory_leak", 8, 60)


def test_a_cooling_failure_is_one_alert_that_lists_its_nodes_and_ends_with_the_last():
    fleet = nodes(7, 60)
    for n, each in enumerate(fleet):
        each.set(10 + n, 25 + 2 * n, **HOT_AND_SLOW)
    (alert,) = paged(*fleet)
    assert (alert.nodes, len(alert.gpus)) == (tuple(each.node for each in fleet), 14)
    assert alert.summary.startswith("The same fault is on 7 nodes (n0, n1, n2")
    assert (minute_of(alert.alerted_at), minute_of(alert.resolved_at)) == (15, 52)
    assert sum(alert.lost_gpu_hours.values()) == pytest.approx(2 * 0.31 * 18 * 7 / 60, rel=0.1)


def test_they_wait_for_a_fifth_node_that_is_already_suspect():
    fleet = [each.set(10, sm_clock_mhz=700, power_w=220, clock_reasons=0x88) for each in nodes(5)]
    (alert,) = paged(*fleet[:4], fleet[4].set(12, 17, **IDLE))
    assert len(alert.nodes) == 5


def test_slow_gpus_share_an_alert_only_with_one_known_cause():
    def slowed(*reasons):
        fleet = nodes(len(reasons), 20)
        return [
            each.set(clock_reasons=0).set(10, sm_clock_mhz=700, power_w=220, clock_reasons=bits)
            for each, bits in zip(fleet, reasons, strict=True)
        ]

    assert sorted((each.cause, len(each.nodes)) for each in paged(*slowed(*[0x88, 0x2] * 5))) == [
        ("locked clock", 5),
        ("power brake", 5),
    ]
    assert [each.cause for each in paged(*slowed(*[0] * 5))] == ["unknown"] * 5


def test_the_first_alert_lists_the_nodes_that_paged_before_the_fault_was_fleet_wide():
    fleet = [each.xid(minute, 119, 0) for each, minute in zip(nodes(5), (5, 9, 13, 13.5, 14), strict=True)]
    assert [len(each.nodes) for each in paged(*fleet)] == [5, 1, 1]


def test_a_groups_window_is_counted_from_its_first_node():
    assert [(minute_of(each.alerted_at), len(each.nodes)) for each in paged(*rolled_out(20, 1))] == [
        (5, 11),
        (16, 9),
    ]


def test_members_that_end_before_the_next_batch_are_named_first():
    fleet = [each.set(10, sm_clock_mhz=700, power_w=220, clock_reasons=0x88) for each in nodes(8)]
    pipeline = Pipeline("test", DetectionSettings())
    for record in records(*fleet):
        pipeline.feed(record)
        if pipeline.has_changes:
            break
    for seq, each in enumerate(fleet):
        pipeline.feed(Record(record.time_ms, Message(1, "ends", seq, 0, Bindings(each.node, ()))))
    alerts = [each.incident for each in pipeline.take_output().changes if each.incident.is_alert]
    assert {fault.node for each in alerts for fault in each.faults if not fault.resolved_at} == {
        each.node for each in fleet
    }


def test_a_member_with_another_fault_leaves_its_group():
    fleet = rolled_out(6, 0.5)
    fleet[3].xid(20, 64, 0)
    assert [(each.cause, minute_of(each.alerted_at)) for each in paged(*fleet)] == [
        ("Xid 119", 5),
        ("Xid 64", 20),
    ]


def rolled_out(count, minutes_apart):
    return [each.xid(5 + n * minutes_apart, 119, 0) for n, each in enumerate(nodes(count))]


def test_a_driver_roll_out_pages_at_once_and_once():
    (alert,) = paged(*rolled_out(6, 1))
    assert (minute_of(alert.alerted_at), len(alert.nodes), len(alert.gpus)) == (5, 6, 6)


def test_roll_outs_that_keep_failing_make_no_node_an_offender():
    fleet = [Scenario(180, 1, 120, node=f"n{n}") for n in range(6)]
    for hour in range(3):
        for n, each in enumerate(fleet):
            each.held_by(f"job{n}{hour}-1", 60 * hour).xid(60 * hour + 5 + n / 4, 94, 0)
    assert [(each.kind, len(each.nodes)) for each in paged(*fleet)] == [("xid", 6)] * 3


def test_faults_that_come_out_of_a_boot_together_are_gathered():
    fleet = [each.event(0, Boot(each.node, "a")).event(5, Boot(each.node, "b")) for each in nodes(8)]
    (alert,) = paged(
        *(each.set(nvlinks_up=18).set(5, nvlinks_up=12).without_row(5, 31, [1]) for each in fleet)
    )
    assert (alert.kind, len(alert.nodes)) == ("gpu_lost", 8)


def test_fewer_than_five_nodes_each_get_their_alert_after_a_short_wait():
    assert [minute_of(each.alerted_at) for each in paged(*rolled_out(4, 0.5))] == [5, 9.5, 9.5, 9.5]
    assert [minute_of(each.alerted_at) for each in paged(*rolled_out(3, 5))] == [5, 10, 15]


def test_a_recording_that_ends_while_they_wait_still_has_every_alert():
    assert len(paged(*(each.xid(29, 79, 0) for each in nodes(3)))) == 3


def test_separate_workloads_faults_stay_separate():
    assert len(paged(*(each.set(10, **WAITING) for each in nodes(6)))) == 6
    assert len(paged(*(each.set(**IDLE) for each in nodes(6, 35)))) == 6
    assert len(paged(*(each.xid(5, 13, 0) for each in nodes(6)))) == 6


def test_a_power_brake_under_several_jobs_of_a_node_is_one_alert():
    scenario = Scenario(30).set(clock_reasons=0).set(10, sm_clock_mhz=500, power_w=200, clock_reasons=0x88)
    for gpu in range(4):
        scenario.held_by(f"job{gpu}-1", gpus=[gpu])
    assert scenario.alerts() == [("throttling", [0, 1, 2, 3])]


def test_nobody_is_ever_notified_of_a_member():
    pipeline = Pipeline("test", DetectionSettings())
    for record in records(*rolled_out(6, 1)):
        pipeline.feed(record)
    assert len({each.incident.id for each in pipeline.take_output().changes if each.incident.is_alert}) == 1
