"""The detectors that judge a workload, or a GPU, against its own past."""

import numpy as np
import pytest

from detectors.baselines.table import Baselines
from schemas.clock import DAY_MS
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import IDLE, Scenario, alerts_in, judge, minute_of, records

DAY = 1440


def traffic_pct(minute, zone_hours=0):
    """The scenarios begin on a Monday at 09:00."""
    local = minute + 60 * (9 + zone_hours)
    return (45 - 28 * np.cos(2 * np.pi * local / DAY)) * np.where(local // DAY % 7 >= 5, 0.5, 1)


def service(days, load=traffic_pct):
    scenario = Scenario(days * DAY, 1, every_s=300).without("sm_clock_mhz", "temperature_c", "power_w")
    return scenario.set(utilization_pct=lambda m: load(m) + scenario.random.normal(0, 2, len(m)))


def test_nights_weekends_a_far_time_zone_and_a_change_of_clocks_are_no_shift():
    scenario = service(9, lambda m: traffic_pct(m, np.where(m < 3.5 * DAY, -8, -7)))
    assert scenario.of_kind("baseline_shift") == []


def test_a_night_time_load_at_noon_is_a_shift_even_after_a_restart():
    noon = 3 * DAY + 180
    log = records(service(3.4).set(noon, noon + 90, utilization_pct=22))
    cut = next(n for n, record in enumerate(log) if record.time_ms > log[0].time_ms + 3 * DAY_MS)
    rows = MemoryRun("test", DetectionSettings()).run(log[:cut]).pipeline.baselines.rows()
    assert Baselines(rows).rows() == rows

    restarted = MemoryRun("test", DetectionSettings(), rows).run(log[cut - 3 :])
    (incident,) = restarted.incidents()
    assert (incident.kind, incident.is_alert, incident.resolution) == ("baseline_shift", True, "recovered")
    assert "at that time of day" in incident.summary
    assert minute_of(incident.started_at) == pytest.approx(noon, abs=5)
    assert MemoryRun("test", DetectionSettings()).run(log[cut - 3 :]).incidents()[0].severity == "info"


def test_a_steady_job_that_slows_for_good_alerts_once_and_becomes_the_new_normal():
    (incident,) = Scenario(900, every_s=300).set(120, utilization_pct=55).incidents()
    assert (incident.cause, incident.is_alert, incident.resolution) == (
        "utilisation down",
        True,
        "new_normal",
    )


def runs(scenario, count, minutes, workload="train"):
    for number in range(count + 1):
        start = 5 + number * (minutes + 5)
        scenario.held_by(None, start - 5).held_by(f"{workload}-{number}", start)
    return start


def test_a_shift_that_follows_a_reschedule_says_so():
    scenario = Scenario(260, every_s=60).set(nvlink_mib_s=90_000)
    scenario.set(runs(scenario, 3, 60), nvlink_mib_s=300)
    (incident,) = scenario.incidents()
    assert (incident.cause, incident.is_alert) == ("NVLink traffic down", True)
    assert "ever since it was rescheduled" in incident.summary


def test_an_evaluation_of_half_an_hour_is_no_shift():
    assert Scenario(200, every_s=60).set(120, 150, utilization_pct=40, power_w=380).incidents() == []


def test_a_jump_in_memory_alerts_only_once_the_workload_is_known():
    first = Scenario(60, every_s=60).set(45, 50, memory_used_mib=78_000)
    assert [(each.kind, each.severity) for each in first.incidents()] == [("memory_spike", "info")]
    known = Scenario(150, every_s=60)
    start = runs(known, 2, 25)
    known.set(start + 15, start + 18, [2], memory_used_mib=78_000)
    assert known.set(start + 60, start + 63, [1], memory_used_mib=78_000).alerts() == [("memory_spike", [2])]


@pytest.mark.parametrize(
    ("cause", "minutes", "memory_mib"),
    [("long run", 60, 20_000), ("large run", 15, 45_000), (None, 30, 24_000)],
)
def test_a_run_is_compared_with_earlier_ones(cause, minutes, memory_mib):
    scenario = Scenario(130 + minutes, 1, every_s=60).set(memory_used_mib=20_000)
    scenario.set(runs(scenario, 5, 20), memory_used_mib=memory_mib)
    assert [(each.kind, each.cause) for each in scenario.incidents()] == [("outlier_run", cause)] * bool(
        cause
    )


@pytest.mark.parametrize(("workload_class", "outliers"), [("unknown", 0), ("batch", 1)])
def test_a_replica_that_outlives_its_fellows_is_an_outlier_only_in_a_known_job(workload_class, outliers):
    steady, scaled = (Scenario(170, 1, 60, node=node, workload_class=workload_class) for node in "ab")
    runs(scaled, 5, 20)
    assert [each.kind for each in judge(steady.held_by("train-99"), scaled).incidents()] == [
        "outlier_run"
    ] * outliers


def test_runs_that_have_always_varied_have_no_outlier():
    scenario, start = Scenario(400, 1, every_s=60).held_by(None), 5
    for number, minutes in enumerate([10, 45, 20, 80, 15, 35, 150]):
        scenario.held_by(f"train-{number}", start, start + minutes)
        start += minutes + 5
    assert scenario.incidents() == []


def test_a_job_slow_from_its_first_run_is_noted_against_its_class():
    scenario = Scenario(30, every_s=30, workload_class="training")
    (incident,) = scenario.held_by("other-1", 15).set(15, sm_clock_mhz=1100, power_w=300).incidents()
    assert (incident.kind, incident.severity, incident.job) == ("throttling", "info", "ml/other")


def faulty(workloads, gpus, code=31):
    scenario = Scenario(60 * len(gpus), every_s=300)
    for number, (workload, gpu) in enumerate(zip(workloads, gpus, strict=True)):
        scenario.held_by(f"{workload}-{number}", 60 * number).xid(60 * number + 10, code, gpu)
    return scenario


def test_one_gpu_that_faults_under_three_programs_is_one_more_page_and_not_two():
    assert faulty("abc", [1, 1, 1]).alerts() == [("xid", [1]), ("xid", [1]), ("repeat_offender", [1])]


def test_a_node_whose_gpus_take_turns_to_fail_is_named():
    (incident,) = faulty("abcd", [0, 1, 2, 3], code=94).of_kind("repeat_offender")
    assert (incident.cause, incident.nodes, incident.gpus) == ("one node", ("n1",), ())


@pytest.mark.parametrize(("workloads", "gpus"), [("aaaa", [1, 1, 1, 1]), ("abcd", [0, 1, 2, 3])])
def test_buggy_programs_are_no_mark_against_the_hardware(workloads, gpus):
    assert faulty(workloads, gpus).of_kind("repeat_offender") == []


def test_low_use_is_priced_and_goes_by_sm_activity():
    assert Scenario(45, 1, 30).set(sm_activity_pct=60).incidents() == []
    (incident,) = Scenario(45, 1, 30).set(sm_activity_pct=8).incidents()
    assert (incident.kind, incident.severity, incident.facts) == (
        "underutilized",
        "info",
        {"sm_activity_pct": 8},
    )
    assert sum(incident.losing_gpus.values()) == pytest.approx(0.92)


def test_utilisation_that_is_stuck_at_full_is_still_idle():
    scenario = Scenario(35, 1, 30).set(
        **IDLE | {"utilization_pct": 100}, sm_activity_pct=0, power_limit_w=700
    )
    assert alerts_in(judge(scenario).incidents()) == [("idle_holding", [0])]
    assert scenario.set(power_w=650).alerts() == []
