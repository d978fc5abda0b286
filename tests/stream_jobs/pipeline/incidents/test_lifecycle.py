import numpy as np
import pytest

from schemas.clock import DAY_MS
from schemas.events import MAX_GPUS_PER_NODE, Message, Record, Samples
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import (
    IDLE,
    START_MS,
    TRAINING,
    Scenario,
    at_minute,
    heartbeat,
    judge,
    minute_of,
    records,
)

SLOW = {"sm_clock_mhz": 1500, "power_w": 520, "steady": True}


def changes(scenario):
    pipeline = Pipeline("test", DetectionSettings())
    for record in records(scenario):
        pipeline.feed(record)
    return [
        (each.type, each.incident.revision, each.incident.severity) for each in pipeline.take_output().changes
    ]


def test_only_what_a_reader_would_act_on_makes_a_revision():
    scenario = Scenario(200, 1).set(0, 180, **IDLE)
    assert changes(scenario) == [("opened", 1, "info"), ("changed", 2, "warning"), ("resolved", 3, "warning")]


def test_a_fault_that_flickers_opens_once_and_stays_open():
    scenario = Scenario(90)
    for minute in range(10, 70, 5):
        scenario.set(minute, minute + 4, [0], **SLOW)
    assert [change for change, _, _ in changes(scenario)] == ["opened", "resolved"]


def test_one_terrible_sample_does_not_make_it_critical():
    (incident,) = (
        Scenario(30, every_s=30).set(gpus=[0], **SLOW).set(20, 20.5, [0], sm_clock_mhz=300).incidents()
    )
    assert incident.severity == "warning"


@pytest.mark.parametrize(
    "blind",
    [lambda s: s.silent(20, 200), lambda s: s.set(20, sm_clock_mhz=np.nan), lambda s: s.set(20, 28, **IDLE)],
)
def test_unknown_never_clears(blind):
    slow = blind(Scenario(28).set(0, 20, [0], **SLOW))
    incident, *_ = judge(slow, Scenario(120, node="other").held_by("other-1")).incidents()
    assert (incident.kind, incident.resolved_at) == ("throttling", None)


def test_two_half_pending_periods_hours_apart_do_not_add_up():
    scenario = Scenario(200).set(0, 3, [0], **SLOW).silent(3, 190).set(190, 193, [0], **SLOW)
    assert scenario.incidents() == []


def test_an_incident_ends_with_its_run_and_the_next_run_starts_afresh():
    first, second = Scenario(40).set(gpus=[0], **SLOW).held_by("train-2", 20).incidents()
    assert (first.resolution, minute_of(first.resolved_at)) == ("run_ended", 20)
    assert minute_of(second.opened_at) >= 25


def test_it_outlasts_the_release_of_other_gpus_of_its_run():
    (incident,) = Scenario(40).set(gpus=[0], **SLOW).held_by(None, 20, gpus=[3]).incidents()
    assert incident.resolved_at is None


def test_a_node_that_is_gone_for_a_week_takes_its_incidents_along():
    log = records(Scenario(40).set(**IDLE))[:-1]
    beats = [heartbeat("other", at_minute(40) + step, step) for step in range(0, 8 * DAY_MS, 300_000)]
    assert MemoryRun("test", DetectionSettings()).run(log + beats).incidents()[0].resolution == "node_removed"
    assert MemoryRun("test", DetectionSettings()).run(log + beats[-2:]).incidents()[0].resolution is None


def test_late_samples_are_booked_but_not_evaluated():
    log = records(Scenario(40).set(**IDLE))
    delayed = [
        Record(at_minute(60), Message(1, "test", m.seq, at_minute(60) - time_ms, m.event))
        for time_ms, m in log
    ]
    run = MemoryRun("test", DetectionSettings()).run(delayed)
    assert run.incidents() == []
    assert list(run.ledger()) == list(MemoryRun("test", DetectionSettings()).run(log).ledger())


def test_slots_are_reused_without_their_past():
    scenario = Scenario(100, 1).set(**IDLE)
    for minute in range(0, 100, 9):
        scenario.held_by(f"job{minute}-1", minute)
    assert scenario.set(99, **TRAINING).incidents() == []


def test_a_node_that_invents_gpus_is_cut_off():
    pipeline = Pipeline("test", DetectionSettings())
    for seq in range(MAX_GPUS_PER_NODE + 5):
        samples = Samples("n1", 1000, (f"gpu-{seq}",), ("utilization_pct", "new_metric"), [1e300, 5])
        pipeline.feed(Record(START_MS + seq * 1000, Message(1, "a", seq, 0, samples)))
    assert pipeline.dropped == {f"more than {MAX_GPUS_PER_NODE} GPUs on a node": 5}
