"""A workload's load against its baseline, by the hour and over the day."""

import numpy as np
import pytest

from detectors.baselines.table import Baselines
from schemas.clock import DAY_MS
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.repeated_runs import repeat_runs
from tests.support.scenarios import Scenario, minute_of, records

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


def test_a_shift_that_follows_a_reschedule_says_so():
    scenario = Scenario(260, every_s=60).set(nvlink_mib_s=90_000)
    scenario.set(repeat_runs(scenario, 3, 60), nvlink_mib_s=300)
    (incident,) = scenario.incidents()
    assert (incident.cause, incident.is_alert) == ("NVLink traffic down", True)
    assert "ever since it was rescheduled" in incident.summary


def test_an_evaluation_of_half_an_hour_is_no_shift():
    assert Scenario(200, every_s=60).set(120, 150, utilization_pct=40, power_w=380).incidents() == []
