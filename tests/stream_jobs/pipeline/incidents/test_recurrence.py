"""Trouble that comes and goes is one incident."""

import pytest

from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.scenarios import IDLE, TRAINING, WAITING, Scenario, judge, minute_of, records

SLOW = {"sm_clock_mhz": 700, "power_w": 220, "clock_reasons": 0x88}


def idle_between(minutes, *spans):
    scenario = Scenario(minutes, 1, 60).set(**TRAINING)
    for start, stop in spans:
        scenario.set(start, stop, **IDLE)
    return scenario


def test_a_workloads_warning_comes_back_quietly_and_keeps_its_loss():
    run = judge(idle_between(150, (5, 45), (55, 95), (105, 151)))
    (incident,) = run.incidents()
    assert (incident.occurrences, incident.severity, incident.is_alert, run.returns) == (
        3,
        "warning",
        False,
        {},
    )
    assert sum(incident.lost_gpu_hours.values()) == pytest.approx(125 / 60, rel=0.05)


def test_it_alerts_again_once_it_has_stayed_for_four_hours():
    (incident,) = idle_between(320, (5, 45), (55, 321)).incidents()
    assert (incident.is_alert, minute_of(incident.raised_at)) == (True, pytest.approx(55 + 240, abs=6))


def test_after_a_day_it_is_new_trouble():
    first, second = (
        each for each in idle_between(26 * 60, (5, 45), (25 * 60, 27 * 60)).incidents() if each.alerted_at
    )
    assert (first.occurrences, second.occurrences) == (1, 1)


def flapping(minutes, *spans):
    scenario = Scenario(minutes, 2, 60)
    for start, stop in spans:
        scenario.without_row(start, stop, [1])
    return scenario


def test_a_hardware_fault_notifies_again_and_then_stays_open_until_it_has_stayed_away():
    spans = (5, 15), (25, 35), (45, 55)
    (waiting,) = flapping(100, *spans).incidents()
    assert (waiting.occurrences, waiting.resolved_at, minute_of(waiting.cleared_at)) == (3, None, 56.5)
    assert minute_of(waiting.faults[0].raised_at) == pytest.approx(28, abs=1)
    (ended,) = flapping(430, *spans).incidents()
    assert (ended.resolution, minute_of(ended.resolved_at), ended.cleared_at) == (
        "recovered",
        56.5 + 360,
        None,
    )


@pytest.mark.parametrize(
    ("span", "notified_at"), [((120, 130), 123), ((45, 200), 107)], ids=["away", "for good"]
)
def test_it_notifies_again_after_an_hour_away_or_an_hour_back(span, notified_at):
    (incident,) = flapping(140, (5, 15), (25, 35), span).incidents()
    assert minute_of(incident.faults[0].raised_at) == pytest.approx(notified_at, abs=3)


def test_a_return_that_has_notified_does_not_notify_again_for_lasting():
    (incident,) = flapping(140, (5, 15), (25, 141)).incidents()
    assert minute_of(incident.faults[0].raised_at) == pytest.approx(28, abs=1)


def test_a_fleet_wide_fault_that_comes_and_goes_keeps_its_alert_whichever_node_is_first():
    fleet = [Scenario(130, 2, 60, node=f"n{n}").held_by(f"job{n}-1").set(clock_reasons=0) for n in range(6)]
    for wave in range(4):
        for n, each in enumerate(fleet):
            each.set(10 + 30 * wave + (n != wave), 22 + 30 * wave, [1], **SLOW)
    assert [len(each.nodes) for each in judge(*fleet).incidents() if each.alerted_at] == [6, 6]


def test_a_fault_that_comes_back_on_a_free_gpu_is_no_longer_its_last_jobs():
    (incident,) = flapping(40, (5, 15), (25, 41)).held_by(None, 20).incidents()
    assert (incident.occurrences, incident.team, incident.faults[0].team) == (2, None, None)


def test_another_gpus_fault_is_no_return():
    scenario = flapping(70, (5, 15), (25, 35)).without_row(45, 71, [0])
    first, second = scenario.incidents()
    assert (first.resolution, second.is_alert, second.occurrences) == ("recovered", True, 1)


def test_a_hang_that_an_xid_causes_is_its_symptom_though_the_run_hung_before():
    scenario = Scenario(60).set(10, 20, **WAITING).set(20, 22, **IDLE).xid(40, 79, 1).set(40, **WAITING)
    assert [(each.kind, each.link) for each in scenario.incidents()] == [
        ("hang", None),
        ("xid", None),
        ("hang", "symptom"),
    ]


def test_waiting_for_a_return_ends_with_the_run():
    scenario = Scenario(80, every_s=30).set(clock_reasons=0).set(10, 20, [1], **SLOW).set(35, 45, [1], **SLOW)
    (incident,) = scenario.held_by(None, 62).incidents()
    assert (incident.occurrences, minute_of(incident.resolved_at)) == (2, 65)


def test_a_restart_at_any_moment_changes_nothing():
    group = [Scenario(100, 1, 60, node=f"g{n}").held_by(f"g{n}-1").xid(50 + n / 7, 119) for n in range(8)]
    idle = idle_between(100, (5, 45), (55, 101))
    idle.node = "idle"
    log = records(flapping(100, (5, 15), (25, 35), (45, 55)), idle.held_by("idle-1"), *group)

    def changes(every):
        pipeline, found = Pipeline("test", DetectionSettings()), []
        for number, record in enumerate(log, 1):
            pipeline.feed(record)
            if number % every == 0:
                saved, rows = pipeline.save(), pipeline.baselines.rows()
                found += pipeline.take_output().changes
                pipeline = Pipeline("test", DetectionSettings(), baselines=rows)
                assert pipeline.restore(saved) == []
        return found + pipeline.take_output().changes

    assert changes(37) == changes(len(log))
