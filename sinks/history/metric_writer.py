"""Writes metric history. A step has rows of its own until its hour is over, and is then folded into that."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, delete, func, insert, select

from schemas.clock import HOUR_MS
from schemas.metric_history import STEP_MS, MetricStep, workload_key
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.history.metric_blocks import Entries, pack, unpack

# A GPU's entries are labelled with its `GpuGroup`. A workload has an entry for each pool, labelled with the
# pool, and one more reading: how many GPUs it had there.
Subject = Literal["gpu", "workload"]
PARTS_OF_A_GPU = 100

_row = tables.metric_history.c


def write_steps(connection: Connection, cluster: str, steps: Sequence[MetricStep]) -> None:
    """Steps that a replay brings again are passed over. The rows don't depend on where commits fall."""
    first = 0
    for end in range(1, len(steps) + 1):
        # The steps start over where the cluster's clock was set back.
        if end == len(steps) or steps[end].start_ms < steps[end - 1].start_ms:
            _write_rising(connection, cluster, steps[first:end])
            first = end


def _write_rising(connection: Connection, cluster: str, steps: Sequence[MetricStep]) -> None:
    # The newest step is never folded, so its rows say how far the history goes. A replay always reaches
    # it, so any later rows were written while the clock was ahead.
    until_now = _row.cluster == cluster, _row.start_ms <= steps[-1].start_ms
    stored_ms = connection.scalar(select(func.max(_row.start_ms)).where(*until_now)) or 0
    fresh: list[MetricStep] = []
    for step in steps:
        if step.start_ms > (fresh[-1].start_ms if fresh else stored_ms):
            fresh.append(step)
    if not fresh:
        return
    open_hour_ms = hour_of(fresh[-1].start_ms)
    hours: dict[int, list[MetricStep]] = {hour_of(stored_ms): []}
    for step in fresh:
        hours.setdefault(hour_of(step.start_ms), []).append(step)
    for hour_ms, own in hours.items():
        _write_hour(connection, cluster, hour_ms, own, hour_ms == open_hour_ms)


def write_earlier_steps(
    connection: Connection, cluster: str, steps: Sequence[MetricStep], until_ms: int
) -> None:
    """For the time before the owner's first sample, at `until_ms`. The step that has it is the owner's."""
    newest_ms = connection.scalar(select(func.max(_row.start_ms)).where(_row.cluster == cluster)) or 0
    earlier = (step for step in steps if step.start_ms + STEP_MS <= until_ms)
    for hour_ms, own in groupby(earlier, lambda step: hour_of(step.start_ms)):
        _write_hour(connection, cluster, hour_ms, list(own), hour_ms == hour_of(max(newest_ms, until_ms)))


def _write_hour(
    connection: Connection, cluster: str, hour_ms: int, steps: list[MetricStep], is_open: bool
) -> None:
    if is_open:
        for step in steps:
            _insert(connection, cluster, step.start_ms, _with_steps(defaultdict(list), [step]))
    else:
        _insert(connection, cluster, hour_ms, _with_steps(_take_hour(connection, cluster, hour_ms), steps))


def hour_of(time_ms: int) -> int:
    return time_ms // HOUR_MS * HOUR_MS


def _take_hour(connection: Connection, cluster: str, hour_ms: int) -> dict[Subject, list[Entries]]:
    own = _row.cluster == cluster, _row.start_ms >= hour_ms, _row.start_ms < hour_ms + HOUR_MS
    taking = delete(tables.metric_history).where(*own).returning(_row.subject, _row.packed)
    parts: dict[Subject, list[Entries]] = defaultdict(list)
    for subject, packed in connection.execute(taking).all():
        if entries := unpack(packed):
            parts[subject].append(entries)
    return parts


def _with_steps(parts: dict[Subject, list[Entries]], steps: list[MetricStep]) -> dict[Subject, list[Entries]]:
    for step in steps:
        labels = list(map(msgspec.msgpack.encode, step.groups))
        cells = _cells(step, step.group_of_gpu, step.gpu_readings)
        parts["gpu"].append(Entries(step.gpu_keys, cells, labels))
        if workloads := _workloads(step):
            parts["workload"].append(workloads)
    return parts


def _workloads(step: MetricStep) -> Entries | None:
    """A workload that shares GPUs is in several groups, which are weighted by their GPUs."""
    lines: dict[tuple[tuple[str, str], str], int] = {}
    pairs = [
        (lines.setdefault((workload, group.pool), len(lines)), number)
        for number, group in enumerate(step.groups)
        for workload in group.workloads
        if workload[1] and step.group_gpus[number]
    ]
    if not pairs:
        return None
    line, number = np.array(pairs).T
    gpus = step.group_gpus[number]
    means = [weighted_means(line, row[number], gpus, len(lines)) for row in step.group_readings]
    pools: dict[str, int] = {}
    labels = np.array([pools.setdefault(pool, len(pools)) for _, pool in lines], np.int32)
    return Entries(
        np.array([workload_key(*workload) for workload, _ in lines], np.uint64),
        _cells(step, labels, np.array([*means, np.bincount(line, gpus) * PARTS_OF_A_GPU])),
        [pool.encode() for pool in pools],
    )


def weighted_means(
    groups: NDArray[np.integer], values: NDArray[np.floating], weights: NDArray[np.floating], size: int
) -> NDArray[np.floating]:
    """For each of `size` groups, leaving out what is missing."""
    known = ~np.isnan(values)
    totals = np.bincount(groups[known], weights[known], size)
    return np.bincount(groups[known], (values * weights)[known], size) / np.where(totals, totals, np.nan)


def _cells(step: MetricStep, labels: NDArray[np.int32], readings: NDArray[np.floating]) -> NDArray[np.int32]:
    numbers = np.full(len(labels), step.start_ms % HOUR_MS // STEP_MS, np.int32)
    return np.vstack([numbers, labels, np.fmax(np.rint(readings) + 1, 0).astype(np.int32)])


def _insert(connection: Connection, cluster: str, start_ms: int, parts: dict[Subject, list[Entries]]) -> None:
    rows = [
        {"subject": subject, "shard": shard, "packed": packed}
        for subject, own in parts.items()
        for shard, packed in pack(own)
    ]
    if rows:
        shared = {"cluster": cluster, "start_ms": start_ms, "stored_at": wall_clock()}
        connection.execute(insert(tables.metric_history).values(shared), rows)
