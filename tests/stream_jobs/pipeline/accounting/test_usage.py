import msgspec
import pytest
from sqlalchemy import update

from schemas.cluster import ClusterState, Pod
from schemas.events import Binding, Bindings, Process, Samples, Slice, Timed
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.history.usage import read_usage
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.database_check import play
from tests.support.gpu_moves import card, lists, log_of
from tests.support.scenarios import H100, IDLE, TRAINING, Scenario, at_minute, records


def until(minute, *scenarios):
    return [record for record in records(*scenarios) if record.time_ms <= at_minute(minute)]


def use_at(database, minute, *scenarios, **settings):
    play(database, until(minute, *scenarios), settings=DetectionSettings(**settings))
    return read_usage(database, "test")


def test_each_gpu_has_its_allocation_and_only_that_allocations_minutes(database):
    node = Scenario(21).set(utilization_pct=lambda minute: 50 + minute // 1, sm_activity_pct=40)
    node.set(12, gpus=[1], **IDLE, steady=True).held_by("next-2", 16, gpus=[2]).held_by(None, 17, gpus=[3])
    node.set(17, gpus=[3], **IDLE)
    assert read_usage(database, "test") is None
    use = use_at(database, 20.5, node)
    busy, idle, handed_over, free = use.gpus

    assert (use.at_ms, use.minutes_end_ms) == (at_minute(20.5), at_minute(20))
    assert 0 <= wall_clock().timestamp() * 1000 - use.stored_ms < 600_000
    assert (busy.node, busy.id, busy.index, busy.model) == ("n1", "GPU-n1-0", 0, H100)
    assert [(each.namespace, each.workload, each.run, each.share) for each in busy.allocations] == [
        ("ml", "train", "train-1", 1)
    ]
    assert (busy.utilization_pct, busy.sm_activity_pct) == (tuple(range(60, 70)), (40,) * 10)
    assert (busy.idle_since_ms, busy.heard_ms, busy.sliced) == (None, at_minute(20.5), False)
    assert (idle.utilization_pct, idle.idle_since_ms) == ((60, 61, *[0] * 8), at_minute(12))
    now = idle.memory_used_mib, idle.memory_total_mib, idle.temperature_c, idle.power_w
    assert now == (46_000, 81_559, 32, 120)
    assert handed_over.utilization_pct == (*[None] * 6, 66, 67, 68, 69)
    assert (handed_over.allocations[0].run, handed_over.held_since_ms) == ("next-2", at_minute(16))
    assert (free.allocations, free.idle_since_ms, free.held_since_ms) == ((), None, None)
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

    assert [(each.pod, each.share) for each in sliced.allocations] == [("serve-1", 0.25), ("serve-2", 0.25)]
    assert (sliced.sliced, sliced.slices, whole.sliced, whole.slices) == (True, (part,), False, ())
    assert sliced.utilization_pct == (None,) * 10


def test_processes_the_clock_and_the_power_limit_are_the_latest(one_database):
    node = Scenario(4, 2).set(steady=True, sm_clock_mhz=1_500, power_limit_w=700).set(2, power_limit_w=500)
    node.set(2, gpus=[1], steady=True, **IDLE).silent(3.4, 5)
    running = Process("GPU-n1-1", 7, "python", 900), Process("GPU-gone", 8), Process("GPU-n1-1", 9)
    node.event(3.5, Samples("n1", 10_000, (), (), [], running))
    busy, idle = use_at(one_database, 3.5, node).gpus

    assert (busy.sm_clock_mhz, busy.power_limit_w, busy.processes) == (1_500, 500, ())
    assert (idle.sm_clock_mhz, idle.processes) == (1_980, running[::2])


def allocated(minute, **instances):
    bindings = [
        Binding(f"ml/{pod}", ("GPU-a",), pod, "ml", shares=(0.25,), pod=pod, instances=(own,) if own else ())
        for pod, own in instances.items()
    ]
    return Timed(at_minute(minute), Bindings("n", tuple(bindings)))


def mig_samples(minute):
    """Instances 1 and 2 stop at minute 8, and 3 never works. 4 is made anew, 5 drops out, 6 is blind."""
    works = {"sm_activity_pct": 30 + minute // 1, "engine_activity_pct": 90}
    light, quiet = {"sm_activity_pct": 1, "engine_activity_pct": 20}, {"engine_activity_pct": 0}
    metrics = [*[works if minute < 8 else quiet] * 2, quiet, light, quiet if minute < 9 else {}, {}]
    slices = tuple(
        Slice("GPU-a", n, 1 / 7, "2g.20gb" if n == 4 and minute >= 12 else "1g.10gb", metrics=own)
        for n, own in enumerate(metrics, 1)
    )
    return Timed(at_minute(minute), Samples("n", 30_000, ("GPU-a",), ("power_w",), [200], slices=slices))


@pytest.mark.parametrize("restart", [False, True])
def test_each_mig_instance_has_its_own_allocation_and_minutes(one_database, restart):
    bindings = allocated(0, a=(1, 5), b=(2,), c=(4,)), allocated(11, a=(1, 5), d=(2,), c=(4,))
    log = log_of(lists(0, "n", card("a")), *bindings, *(mig_samples(n / 2) for n in range(32)))[:-1]
    if restart:
        play(one_database, log[:22], checkpoint=True)
    play(one_database, log)
    (gpu,) = read_usage(one_database, "test").gpus

    assert {each.pod: each.instances for each in gpu.allocations} == {"a": (1, 5), "c": (4,), "d": (2,)}
    assert [(each.instance, each.activity_pct, each.idle_since_ms) for each in gpu.slice_usage] == [
        (1, (35, 36, 37, *[0] * 7), at_minute(8)),
        (2, (*[None] * 6, 0, 0, 0, 0), at_minute(11)),
        (3, (0,) * 10, None),
        (4, (*[None] * 7, 1, 1, 1), None),
        (5, (0, 0, 0, 0, *[None] * 6), None),
        (6, (None,) * 10, None),
    ]


@pytest.mark.parametrize("left", ["ab", "a", "b", ""])
def test_a_runs_pods_on_one_gpu_keep_their_sum_while_they_are_deleted(one_database, left):
    def pods(minute, names):
        known = {"namespace": "ml", "state": "running", "workload": "job", "run": "job-1", "node": "n"}
        objects = tuple(Pod(name=name, uid=name, **known) for name in names)
        return Timed(at_minute(minute), ClusterState(0, 1, objects))

    bindings = [allocated(minute, a=(1,), b=(2,)) for minute in range(5)]
    play(one_database, log_of(pods(0, "ab"), *bindings, pods(1.5, left), *map(mig_samples, range(5))))
    (gpu,) = read_usage(one_database, "test").gpus
    assert [(each.run, each.pod, each.share, each.instances) for each in gpu.allocations] == [
        ("job-1", "a", 0.5, (1, 2))
    ]


def test_it_is_the_same_after_a_restart_and_however_often_it_was_taken(one_database):
    node = Scenario(16, 2).set(3, gpus=[1], **IDLE).held_by("next-2", 9, gpus=[0])
    log = until(15.2, node)
    eager, taken = Pipeline("test", DetectionSettings()), []
    for record in log:
        eager.feed(record)
        taken += filter(None, [eager.take_output().usage])
    # One when the first window closes, and then one a minute.
    assert len(taken) == 16

    log = log[: [record.time_ms for record in log].index(taken[-1].at_ms) + 1]
    play(one_database, log[:70], checkpoint=True)
    play(one_database, log)
    restarted = read_usage(one_database, "test")
    with one_database.transaction() as connection:
        connection.execute(update(tables.fleet_use).values(packed=taken[-1].columns))
    assert read_usage(one_database, "test") == restarted
    assert restarted.gpus[1].idle_since_ms == at_minute(3)


@pytest.mark.parametrize("packed", [b"rubbish", msgspec.msgpack.encode({})])
def test_a_row_that_cannot_be_read_is_no_data(one_database, packed):
    assert use_at(one_database, 2, Scenario(3, 1))
    with one_database.transaction() as connection:
        connection.execute(update(tables.fleet_use).values(packed=packed))
    assert read_usage(one_database, "test") is None
