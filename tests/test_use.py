import msgspec
import pytest
from sqlalchemy import update

from schemas.events import Binding, Bindings, Samples, Slice
from sinks import tables
from sinks.clock import wall_clock
from sinks.use import read_use
from stream_jobs.pipeline.core import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.scenarios import H100, IDLE, TRAINING, Scenario, at_minute, records
from tests.support.stored import play


def until(minute, *scenarios):
    return [record for record in records(*scenarios) if record.time_ms <= at_minute(minute)]


def use_at(database, minute, *scenarios, **settings):
    play(database, until(minute, *scenarios), settings=DetectionSettings(**settings))
    return read_use(database, "test")


def test_each_gpu_has_its_holder_and_only_that_holders_minutes(database):
    node = Scenario(21).set(utilization_pct=lambda minute: 50 + minute // 1, sm_activity_pct=40)
    node.set(12, gpus=[1], **IDLE, steady=True).held_by("next-2", 16, gpus=[2]).held_by(None, 17, gpus=[3])
    node.set(17, gpus=[3], **IDLE)
    assert read_use(database, "test") is None
    use = use_at(database, 20.5, node)
    busy, idle, handed_over, free = use.gpus

    assert (use.at_ms, use.minutes_end_ms) == (at_minute(20.5), at_minute(20))
    assert 0 <= wall_clock().timestamp() * 1000 - use.stored_ms < 600_000
    assert (busy.node, busy.id, busy.index, busy.model) == ("n1", "GPU-n1-0", 0, H100)
    assert [(each.namespace, each.workload, each.run, each.share) for each in busy.holders] == [
        ("ml", "train", "train-1", 1)
    ]
    assert (busy.utilization_pct, busy.sm_activity_pct) == (tuple(range(60, 70)), (40,) * 10)
    assert (busy.idle_since_ms, busy.heard_ms, busy.sliced) == (None, at_minute(20.5), False)
    assert (idle.utilization_pct, idle.idle_since_ms) == ((60, 61, *[0] * 8), at_minute(12))
    now = idle.memory_used_mib, idle.memory_total_mib, idle.temperature_c, idle.power_w
    assert now == (46_000, 81_559, 32, 120)
    assert handed_over.utilization_pct == (*[None] * 6, 66, 67, 68, 69)
    assert (handed_over.holders[0].run, handed_over.held_since_ms) == ("next-2", at_minute(16))
    assert (free.holders, free.idle_since_ms, free.held_since_ms) == ((), None, None)
    assert free.utilization_pct == (*[None] * 7, 0, 0, 0)


@pytest.mark.parametrize("window_s", [10, 60])
def test_missing_readings_are_unknown_and_break_idleness(one_database, window_s):
    back = Scenario(21, 1, node="back").set(**IDLE).silent(12, 16)
    gone = Scenario(21, 1, node="gone").set(**IDLE).silent(15, 30)
    woken = Scenario(21, 1, node="woken").set(**IDLE).set(17, 18, **TRAINING)
    slow = Scenario(21, 1, node="yawning", every_s=60).set(**IDLE)
    back, gone, woken, slow = use_at(one_database, 20.5, back, gone, woken, slow, window_s=window_s).gpus

    assert (back.utilization_pct, back.idle_since_ms) == ((0, 0, *[None] * 4, 0, 0, 0, 0), at_minute(16))
    assert back.sm_activity_pct == (None,) * 10
    assert (gone.idle_since_ms, gone.power_w, gone.measured_ms) == (None, None, at_minute(15))
    assert gone.utilization_pct == (*[0] * 5, *[None] * 5)
    assert (woken.idle_since_ms, slow.idle_since_ms) == (at_minute(18), at_minute(0))


def test_minutes_stay_in_place_while_only_other_records_move_the_clock(one_database):
    node = Scenario(10, 1).silent(8, 30).event(13.5, Bindings("other", ()))
    (gpu,) = use_at(one_database, 14, node).gpus
    assert gpu.utilization_pct == (*[99] * 5, *[None] * 5)


def test_sharers_come_with_their_pods_and_slices(one_database):
    node, gpu = Scenario(4, 2).silent(2.9, 5), "GPU-n1-0"
    sharers = [Binding(f"r{n}", (gpu,), "serve", "ml", shares=(0.25,), pod=f"serve-{n}") for n in (1, 2)]
    part = Slice(gpu, 1, 0.25, "2g.20gb", metrics={"sm_activity_pct": 12.0})
    node.event(3, Bindings("n1", tuple(sharers)))
    node.event(3.5, Samples("n1", 10_000, (gpu,), ("power_w",), [200], slices=(part,)))
    sliced, whole = use_at(one_database, 3.5, node).gpus

    assert [(each.pod, each.share) for each in sliced.holders] == [("serve-1", 0.25), ("serve-2", 0.25)]
    assert (sliced.sliced, sliced.slices, whole.sliced, whole.slices) == (True, (part,), False, ())
    assert sliced.utilization_pct == (None,) * 10


def test_it_is_the_same_after_a_restart_and_however_often_it_was_taken(one_database):
    node = Scenario(16, 2).set(3, gpus=[1], **IDLE).held_by("next-2", 9, gpus=[0])
    log = until(15.2, node)
    eager, taken = Pipeline("test", DetectionSettings()), []
    for record in log:
        eager.feed(record)
        taken += filter(None, [eager.take_output().use])
    # One when the first window closes, and then one a minute.
    assert len(taken) == 16

    log = log[: [record.time_ms for record in log].index(taken[-1].at_ms) + 1]
    play(one_database, log[:70], checkpoint=True)
    play(one_database, log)
    restarted = read_use(one_database, "test")
    with one_database.transaction() as connection:
        connection.execute(update(tables.fleet_use).values(packed=taken[-1].columns))
    assert read_use(one_database, "test") == restarted
    assert restarted.gpus[1].idle_since_ms == at_minute(3)


@pytest.mark.parametrize("packed", [b"rubbish", msgspec.msgpack.encode({})])
def test_a_row_that_cannot_be_read_is_no_data(one_database, packed):
    assert use_at(one_database, 2, Scenario(3, 1))
    with one_database.transaction() as connection:
        connection.execute(update(tables.fleet_use).values(packed=packed))
    assert read_use(one_database, "test") is None
