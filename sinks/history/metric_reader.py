"""Reads one GPU's or one workload's metric history back, at a step that suits the period."""

from collections.abc import Collection
from itertools import groupby
from math import ceil
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from sqlalchemy import Connection, select

from schemas.clock import DAY_MS, HOUR_MS, MAX_TIME_MS
from schemas.errors import UserError
from schemas.metric_history import KEPT_METRICS, PEAKS, STEP_MS, GpuGroup, gpu_key, workload_key
from sinks.database import tables
from sinks.database.connection import Database
from sinks.history.gpu_records import last_swap_ms
from sinks.history.metric_blocks import FIRST_READING, LABEL, STEP, joined, shards_of, unpack
from sinks.history.metric_writer import PARTS_OF_A_GPU, Subject, hour_of, weighted_means

MAX_POINTS = 600
_STEPS_MS = [*(STEP_MS * n for n in (1, 2, 3, 4, 6)), *(HOUR_MS * n for n in (1, 2, 3, 6, 12))]
# Each is some tens of kilobytes, and a long period has thousands.
_ROWS_AT_ONCE = 200


class Tenure(Struct, frozen=True):
    """A time, in whole five-minute steps, for which some or all of a GPU was allocated to a workload."""

    namespace: str
    workload: str
    since_ms: int
    until_ms: int


class Trace(Struct):
    """Each time starts a step, and None is a gap. Memory and temperature are peaks, and the rest means."""

    times_ms: list[int]
    step_s: int
    series: dict[str, list[float | None]]
    # Only a GPU has them. Oldest first.
    tenures: list[Tenure] = []


class _Axis(NamedTuple):
    start_ms: int
    end_ms: int
    step_ms: int


class _Found(NamedTuple):
    """Entries in order of time, with a row of `readings` for each metric."""

    times_ms: NDArray[np.int64]
    labels: list[bytes]
    readings: NDArray[np.floating]


def read_gpu_history(
    database: Database, cluster: str, node: str, gpu_id: str, since_ms: int, until_ms: int
) -> Trace:
    """Where several cards have gone by that id, only the latest one's."""
    axis = _axis(since_ms, until_ms)
    with database.transaction(write=False) as connection:
        own_ms = max(axis.start_ms, last_swap_ms(connection, cluster, node, gpu_id))
        found = _read(connection, cluster, "gpu", gpu_key(node, gpu_id), own_ms, axis.end_ms)
    trace = _trace(axis, found.times_ms, found.readings, np.ones(len(found.times_ms)))
    trace.tenures = _tenures(found)
    return trace


def read_workload_history(
    database: Database,
    cluster: str,
    namespace: str,
    workload: str,
    since_ms: int,
    until_ms: int,
    pools: Collection[str] | None = None,
) -> Trace:
    """The mean over its GPUs, and in `gpus` how many it had on average. A shared GPU counts whole."""
    axis = _axis(since_ms, until_ms)
    with database.transaction(write=False) as connection:
        key = workload_key(namespace, workload)
        found = _read(connection, cluster, "workload", key, axis.start_ms, axis.end_ms)
    wanted = np.array([pools is None or label.decode() in pools for label in found.labels], bool)
    times_ms, steps = np.unique(found.times_ms[wanted], return_inverse=True)
    *readings, parts = found.readings[:, wanted]
    means = np.array([weighted_means(steps, row, parts, len(times_ms)) for row in readings])
    gpus = np.bincount(steps, parts, len(times_ms)) / PARTS_OF_A_GPU
    trace = _trace(axis, times_ms, means, gpus)
    points = (times_ms - axis.start_ms) // axis.step_ms
    trace.series["gpus"] = _listed(weighted_means(points, gpus, np.ones(len(gpus)), len(trace.times_ms)), 2)
    return trace


def _axis(since_ms: int, until_ms: int) -> _Axis:
    """Steps begin at round times, so that a chart's points stay as they are when it is refreshed."""
    if not 0 <= since_ms < until_ms <= MAX_TIME_MS:
        raise UserError("a period must end after it begins, and lie between 1970 and 2200")
    least_ms = (until_ms - since_ms) / (MAX_POINTS - 1)
    step_ms = next((each for each in _STEPS_MS if each >= least_ms), ceil(least_ms / DAY_MS) * DAY_MS)
    return _Axis(since_ms // step_ms * step_ms, -(-until_ms // step_ms) * step_ms, step_ms)


def _read(
    connection: Connection, cluster: str, subject: Subject, key: int, since_ms: int, until_ms: int
) -> _Found:
    row = tables.metric_history.c
    # One statement, so that an hour that is being folded is seen exactly once.
    query = select(row.start_ms, row.packed).where(
        row.cluster == cluster,
        row.subject == subject,
        row.shard.in_(shards_of(key)),
        row.start_ms >= hour_of(since_ms),
        row.start_ms < until_ms,
    )
    hours_ms, parts = [], []
    for start_ms, packed in connection.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)):
        if entries := unpack(packed, key):
            hours_ms += [hour_of(start_ms)] * len(entries.keys)
            parts.append(entries)
    if not parts:
        return _Found(np.zeros(0, np.int64), [], np.zeros((len(KEPT_METRICS) + (subject == "workload"), 0)))
    _, cells, labels = joined(parts)
    times_ms = np.array(hours_ms, np.int64) + cells[STEP].astype(np.int64) * STEP_MS
    order = np.argsort(times_ms, kind="stable")
    order = order[((times_ms >= since_ms) & (times_ms < until_ms))[order]]
    readings = cells[FIRST_READING:, order]
    own_labels = [labels[place] for place in cells[LABEL, order].tolist()]
    return _Found(times_ms[order], own_labels, np.where(readings, readings - 1, np.nan))


def _trace(
    axis: _Axis, times_ms: NDArray[np.int64], readings: NDArray[np.floating], weights: NDArray[np.floating]
) -> Trace:
    starts_ms, points = list(range(*axis)), (times_ms - axis.start_ms) // axis.step_ms
    series = {}
    for name, values in zip(KEPT_METRICS, readings, strict=True):
        if name in PEAKS:
            np.fmax.at(peaks := np.full(len(starts_ms), np.nan), points, values)
            series[name] = _listed(peaks, 1)
        else:
            series[name] = _listed(weighted_means(points, values, weights, len(starts_ms)), 1)
    return Trace(starts_ms, axis.step_ms // 1000, series)


def _listed(values: NDArray[np.floating], digits: int) -> Any:
    return np.where(np.isnan(values), np.array(None), values.round(digits)).tolist()


def _tenures(found: _Found) -> list[Tenure]:
    """A gap in the readings doesn't end an allocation that goes on after it."""
    tenures: list[Tenure] = []
    present: dict[tuple[str, str], int] = {}
    entries = zip(found.labels, found.times_ms.tolist(), strict=True)
    for label, own in groupby(entries, lambda entry: entry[0]):
        times_ms = [time_ms for _, time_ms in own]
        workloads = msgspec.msgpack.decode(label, type=GpuGroup).workloads
        present = {workload: place for workload, place in present.items() if workload in workloads}
        for workload in workloads:
            if workload not in present:
                present[workload] = len(tenures)
                tenures.append(Tenure(*workload, times_ms[0], 0))
            since_ms = tenures[present[workload]].since_ms
            tenures[present[workload]] = Tenure(*workload, since_ms, times_ms[-1] + STEP_MS)
    return tenures
