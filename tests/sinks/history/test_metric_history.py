"""Charts show what was measured, of the right card and the right workload, whatever befell the worker."""

import numpy as np
import pytest
from sqlalchemy import select, update

from schemas.clock import DAY_MS, HOUR_MS
from schemas.errors import UserError
from schemas.events import Binding, Bindings, Inventory, Samples, Timed
from schemas.metric_history import KEPT_METRICS, STEP_MS, GpuGroup, MetricStep, gpu_key
from sinks.database import tables
from sinks.database.retention.settings import RetentionSettings
from sinks.database.retention.sweeper import prune_tables
from sinks.history.metric_reader import MAX_POINTS, Tenure, read_gpu_history, read_workload_history
from sinks.history.metric_writer import write_steps
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.database_check import play, rows, stored_history
from tests.support.gpu_moves import card, lists, log_of
from tests.support.scenarios import IDLE, START_MS, Scenario, at_minute, heartbeat, records

SLOW = DetectionSettings(window_s=60)


def of_gpu(database, gpu_id, minutes, node="n"):
    return read_gpu_history(database, "test", node, gpu_id, START_MS, at_minute(minutes))


def of_workload(database, name, minutes, pools=None):
    return read_workload_history(database, "test", "ml", name, START_MS, at_minute(minutes), pools).series


def reads(minutes, node, **utilization_pct):
    event = Samples(node, 60_000, tuple(utilization_pct), ("utilization_pct",), [*utilization_pct.values()])
    return [Timed(at_minute(minute), event) for minute in minutes]


def test_a_gpu_and_its_workloads_have_means_peaks_and_gaps(database):
    node = Scenario(19.9, 2, node="n", every_s=30).set(steady=True, utilization_pct=lambda m: 50 + m // 1)
    node.set(steady=True, power_w=600, sm_clock_mhz=1_800).set(gpus=[1], steady=True, power_w=400)
    node.set(6, 7, [0], temperature_c=80, memory_used_mib=70_000).silent(10, 15)
    node.held_by("next-2", 15, gpus=[0]).set(15, gpus=[0], steady=True, **IDLE)
    play(database, records(node))
    trace = of_gpu(database, "GPU-n-0", 25)

    assert (trace.times_ms, trace.step_s) == ([at_minute(5 * n) for n in range(5)], 300)
    assert trace.series == {
        "utilization_pct": [52, 57, None, 0, None],
        "sm_activity_pct": [None] * 5,
        "power_w": [600, 600, None, 120, None],
        "sm_clock_mhz": [1_800, 1_800, None, 1_980, None],
        "memory_used_mib": [46_000, 70_000, None, 46_000, None],
        "temperature_c": [58, 80, None, 32, None],
    }
    assert trace.tenures == [
        Tenure("ml", "train", START_MS, at_minute(10)),
        Tenure("ml", "next", at_minute(15), at_minute(20)),
    ]
    train = of_workload(database, "train", 20)
    assert (train["gpus"], train["power_w"]) == ([2, 2, None, 1], [500, 500, None, 400])
    assert train["temperature_c"] == [58, 69, None, 58]
    assert of_workload(database, "next", 20)["utilization_pct"] == [None, None, None, 0]
    assert of_workload(database, "unheard-of", 5) == {key: [None] for key in [*KEPT_METRICS, "gpus"]}
    assert of_gpu(database, "GPU-n-0", 5, "elsewhere").series == {key: [None] for key in KEPT_METRICS}


def test_a_workload_has_its_own_minutes_its_shared_gpus_and_its_pools(one_database):
    def allocated(minute, node, **gpus):
        bindings = (Binding(name, tuple(own), name, "ml") for name, own in gpus.items())
        return Timed(at_minute(minute), Bindings(node, tuple(bindings)))

    listed = [
        Timed(START_MS, Inventory(node, tuple(card(id, n, id=id) for n, id in enumerate(ids)), pool))
        for node, ids, pool in (("n", "abc", "big"), ("m", "d", "small"))
    ]
    held = allocated(0, "n", serve="ab", other="b"), allocated(0, "m", serve="d")
    brief = allocated(1.9, "n", serve="ab", other="b", brief="c"), allocated(3.9, "n", serve="ab", other="b")
    ticks = np.arange(5) + 0.95
    samples = reads(ticks[[0, 3, 4]], "n", a=10, b=40, c=0) + reads(ticks[1:3], "n", a=10, b=40, c=80)
    play(one_database, log_of(*listed, *held, *brief, *samples, *reads(ticks, "m", d=100)), settings=SLOW)

    def found(name, pools=None):
        series = of_workload(one_database, name, 5, pools)
        return series["utilization_pct"] + series["gpus"]

    assert (found("serve"), found("other"), found("brief")) == ([50, 3], [40, 1], [80, 0.4])
    assert (found("serve", ["big"]), found("serve", {"small", "x"})) == ([25, 2], [100, 1])
    assert found("serve", []) == [None, None]
    assert [each.workload for each in of_gpu(one_database, "b", 5).tenures] == ["other", "serve"]


def test_a_card_never_shows_the_history_of_the_one_that_it_replaced(one_database):
    def cards(name):
        return card(name, id=name), card(f"{name}2", 1, id="x", uuid=None)

    before = lists(0, "n", *cards("a")), *reads(range(7), "n", a=90, x=90)
    after = lists(7, "n", *cards("b")), *reads(range(7, 15), "n", b=10, x=10)
    play(one_database, log_of(*before, *after), settings=SLOW)

    found = [of_gpu(one_database, id, 15).series["utilization_pct"] for id in "abx"]
    assert found == [[90, None, None], [None, 10, 10], [None, None, 10]]


def test_a_step_is_stored_when_only_other_records_move_the_clock(one_database):
    log = [
        *log_of(*reads(range(3), "n", a=90))[:-1],
        *(heartbeat("other", at_minute(n), n) for n in (3, 4, 5, 6)),
    ]
    play(one_database, log)
    assert of_gpu(one_database, "a", 5).series["utilization_pct"] == [90]


def test_a_replay_without_its_snapshot_changes_no_stored_step(one_database):
    log = log_of(*reads(range(3), "n", a=90), *reads(range(3, 12), "n", a=40))
    play(one_database, log[:3], checkpoint=True)
    play(one_database, log[:8])
    with one_database.transaction() as connection:
        connection.execute(update(tables.snapshots).values(arrays=b"rubbish"))
    play(one_database, log)
    assert of_gpu(one_database, "a", 15).series["utilization_pct"] == [70, 40, 40]


def test_it_can_be_turned_off_and_on_and_a_recording_keeps_none(one_database):
    log = log_of(*reads(range(15), "n", a=90))
    play(one_database, log[:7], checkpoint=True, settings=DetectionSettings(metric_history=False))
    assert not rows(one_database, tables.metric_history)
    play(one_database, log)
    assert of_gpu(one_database, "a", 15).series["utilization_pct"] == [None, 90, 90]

    pipeline = MemoryRun("test", DetectionSettings()).run(log).pipeline
    assert not pipeline.take_output().metric_steps


def made_up_steps(gpus, numbers):
    """Every reading of GPU `g` in step `n` is `g + n`, and each workload has eight GPUs."""
    keys = np.array([gpu_key(f"n{gpu // 8}", str(gpu)) for gpu in range(gpus)], np.uint64)
    groups = [GpuGroup("", (("ml", f"job-{n}"),)) for n in range(gpus // 8)]
    for number in numbers:
        readings = np.tile(np.arange(gpus) + float(number), (len(KEPT_METRICS), 1))
        group_of_gpu = np.arange(gpus, dtype=np.int32) // 8
        by_group = np.full(len(groups), 8.0), readings[:, ::8]
        yield MetricStep(START_MS + number * STEP_MS, groups, keys, group_of_gpu, readings, *by_group)


def write(database, steps, cluster="test"):
    with database.transaction() as connection:
        write_steps(connection, cluster, list(steps))


def test_a_growing_fleet_is_sharded_and_folded_alike_however_it_is_committed(database):
    steps = [*made_up_steps(16, range(6, 14)), *made_up_steps(4_000, range(14, 26))]
    write(database, steps, "at-once")
    for end in range(1, len(steps) + 1):
        write(database, steps[max(end - 3, 0) : end])

    assert stored_history(database) == stored_history(database, "at-once")
    shards = [row[1:3] for row in stored_history(database) if row[0] == "gpu"]
    starts = [start_ms for _, start_ms in sorted(shards, key=lambda each: each[1])]
    assert starts == [START_MS, *[at_minute(60)] * 16, *[at_minute(120)] * 2, *[at_minute(125)] * 2]
    for gpu in (3, 1_001, 2_502, 3_999):
        expected = [gpu + n if n >= (6 if gpu < 16 else 14) else None for n in range(26)]
        assert of_gpu(database, str(gpu), 130, f"n{gpu // 8}").series["power_w"] == expected
    assert of_workload(database, "job-400", 130)["power_w"][13:] == [None, *range(3_214, 3_226)]


def test_a_long_period_has_coarser_steps_that_keep_the_peaks(one_database):
    write(one_database, made_up_steps(8, range(12)))
    week = of_gpu(one_database, "0", 7 * 1440, "n0")
    assert (week.step_s, len(week.times_ms)) == (1_200, 504)
    assert week.series["power_w"][:4] == [1.5, 5.5, 9.5, None]
    assert week.series["temperature_c"][:4] == [3, 7, 11, None]
    assert of_workload(one_database, "job-0", 7 * 1440)["gpus"][:4] == [8, 8, 8, None]

    for since_ms, span_ms in ((START_MS + 1, 50 * HOUR_MS), (START_MS - 1, 35 * DAY_MS), (0, START_MS * 2)):
        trace = read_gpu_history(one_database, "test", "n0", "0", since_ms, since_ms + span_ms)
        assert MAX_POINTS / 2 <= len(trace.times_ms) <= MAX_POINTS
        assert max(filter(None, trace.series["temperature_c"])) == 11


@pytest.mark.parametrize("period", [(5, 5), (9, 5), (-1, 5), (0, 2**70)])
def test_a_period_that_is_none_is_refused(one_database, period):
    with pytest.raises(UserError, match="a period must end after it begins"):
        read_workload_history(one_database, "test", "ml", "job", *period)


def test_a_damaged_row_is_a_gap_and_old_rows_expire(database):
    row = tables.metric_history.c
    write(database, made_up_steps(8, [0, 12, 13]))
    with database.transaction() as connection:
        long_ago = connection.scalar(select(row.stored_at)).replace(year=2020)
        changing = update(tables.metric_history)
        connection.execute(changing.where(row.start_ms == at_minute(60)).values(packed=b"rubbish"))
        connection.execute(changing.where(row.start_ms == START_MS).values(stored_at=long_ago))
    write(database, made_up_steps(8, [24]))

    def kept():
        return list(filter(None, of_gpu(database, "1", 125, "n0").series["power_w"]))

    prune_tables(database, RetentionSettings(metric_history_days=0), None)
    assert kept() == [1, 14, 25]
    assert prune_tables(database, RetentionSettings(), None).deleted == {"metric_history": 2}
    assert kept() == [14, 25]
