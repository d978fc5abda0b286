"""Merges the rows of a node's GPUs by time, and groups them into samples."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.disk_array import DiskArray
from collectors.recordings.tables.gpu_rows import ALLOCATION, FAULT_AT, METRICS, NUMBER, TIME


class LikeSamples(NamedTuple):
    """Consecutive samples that differ only in their values. Each GPU has either a fault or values."""

    times_ms: NDArray[np.int64]
    # By GPU.
    allocations: dict[int, int]
    faults: dict[int, int]
    # By sample, GPU and metric.
    values: NDArray[np.float64]


def node_samples(
    array: DiskArray, spans: Mapping[int, range], spread_ms: float, rows_at_once: int
) -> Iterator[LikeSamples]:
    """`spans` has each GPU's rows. A sample ends when a GPU comes again, or `spread_ms` after its start."""
    left = dict(spans)
    while left:
        gpus, rows, is_all = _earliest(array, left, rows_at_once)
        edges = _sample_edges(gpus, rows[:, TIME], spread_ms)
        # The last sample may go on in the rows that follow.
        if len(edges := edges if is_all else edges[:-1]) < 2:
            rows_at_once *= 2
            continue
        yield from _like_samples(gpus, rows, np.array(edges))
        taken = np.bincount(gpus[: edges[-1]], minlength=max(left) + 1)
        left = {gpu: rest for gpu, span in left.items() if (rest := span[taken[gpu] :])}


def _earliest(
    array: DiskArray, spans: Mapping[int, range], count: int
) -> tuple[NDArray[np.intp], NDArray[np.float64], bool]:
    """The GPUs and rows, in order, up to where any GPU's next `count` rows end. And whether that is all."""
    parts = [array.read(span[:count]) for span in spans.values()]
    ends_ms = (own[-1, TIME] for own, span in zip(parts, spans.values(), strict=True) if len(span) > count)
    until_ms = min(ends_ms, default=inf)
    parts = [own[: np.searchsorted(own[:, TIME], until_ms)] for own in parts]
    gpus, rows = np.repeat(list(spans), list(map(len, parts))), np.concatenate(parts)
    # Complex numbers sort by one part and then the other, and a stable sort gains from each GPU's order.
    order = np.argsort(rows[:, TIME] + 1j * rows[:, NUMBER], kind="stable")
    return gpus[order], rows.take(order, axis=0), until_ms == inf


def _sample_edges(gpus: NDArray[np.intp], times_ms: NDArray[np.float64], spread_ms: float) -> list[int]:
    count, by_gpu = len(gpus), np.argsort(gpus, kind="stable")
    comes_again = np.full(count, count)
    comes_again[by_gpu[:-1]] = np.where(np.diff(gpus[by_gpu]) == 0, by_gpu[1:], count)
    # Where a sample would end that began at each row.
    ends = np.minimum(
        np.minimum.accumulate(comes_again[::-1])[::-1],
        np.searchsorted(times_ms, times_ms + int(spread_ms), side="right"),
    )
    edges = [0]
    while edges[-1] < count:
        edges.append(ends.item(edges[-1]))
    return edges


def _like_samples(
    gpus: NDArray[np.intp], rows: NDArray[np.float64], edges: NDArray[np.intp]
) -> Iterator[LikeSamples]:
    sizes, count = np.diff(edges), edges[-1]
    allocations, faults = rows[:count, ALLOCATION], np.nan_to_num(rows[:count, FAULT_AT], nan=-1)
    # Each row's counterpart in the sample before, if that is of the same size.
    before = np.arange(count) - np.repeat(sizes, sizes)
    differs = (
        (gpus[:count] != gpus[before]) | (allocations != allocations[before]) | (faults != faults[before])
    )
    is_new = np.logical_or.reduceat(differs, edges[:-1]) | (np.diff(sizes, prepend=0) != 0)
    firsts = np.flatnonzero(is_new).tolist()
    times_ms = rows[edges[:-1], TIME].astype(np.int64)
    for first, stop in zip(firsts, [*firsts[1:], len(sizes)], strict=True):
        one = slice(edges[first], edges[first + 1])
        own = gpus[one].tolist()
        failed = {gpu: int(fault) for gpu, fault in zip(own, faults[one].tolist(), strict=True) if fault >= 0}
        values = rows[edges[first] : edges[stop]].reshape(stop - first, len(own), -1)[..., METRICS]
        yield LikeSamples(
            times_ms[first:stop],
            dict(zip(own, map(int, allocations[one].tolist()), strict=True)),
            failed,
            values[:, faults[one] < 0] if failed else values,
        )
