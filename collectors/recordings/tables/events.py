"""Turns one node's rows into the events that a collector on that node would have sent."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from math import isnan
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from collectors.kernel.faults.driver import SMI_MISMATCH_LINE
from collectors.recordings.tables.rows import NOT_RECORDED, Rows, RowStore
from collectors.recordings.tables.unreadable_gpus import FAULTS, MISMATCH, STOPPED
from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.cluster import DRIVER_PROBLEMS, GPU_PROBLEMS
from schemas.events import Bindings, Inventory, LoggedFault, Samples, Status, Timed

_BLOCK_ROWS = 1024
# State snapshots are repeated, so that a worker which starts in the middle learns them.
RESEND_MS = 5 * MINUTE_MS
# The rows of one sample are a little apart in time, but less than a whole interval.
_SAME_SAMPLE = 0.9
MISSED_SAMPLES = 3


class _Sample(NamedTuple):
    """Each GPU that has a row has an allocation, and either a fault or values."""

    time_ms: int
    allocations: dict[int, int]
    faults: dict[int, int]
    values: list[float | None]


def typical_gap_ms(gaps_ms: NDArray[np.int64]) -> int | None:
    gaps_ms = gaps_ms[gaps_ms > 0]
    return min(int(np.quantile(gaps_ms, 0.5, method="lower")), HOUR_MS) if len(gaps_ms) else None


def sampling_interval_ms(rows: Rows, by_gpu: dict[int, NDArray[np.intp]]) -> int:
    return typical_gap_ms(np.concatenate([np.diff(rows.time_ms[own]) for own in by_gpu.values()])) or 1000


def recording_stops(
    rows: Rows, by_gpu: dict[int, NDArray[np.intp]], files: Iterable[tuple[range, int]], interval_ms: int
) -> list[tuple[int, int]]:
    """When each GPU's rows stop only because their file does. `files` has each one's rows and last time."""
    stops, slack_ms = [], MISSED_SAMPLES * interval_ms
    for span, end_ms in files:
        for gpu, own in by_gpu.items():
            after = int(np.searchsorted(rows.time_ms[own], end_ms, side="right"))
            goes_on = after < len(own) and rows.time_ms[own[after]] <= end_ms + slack_ms
            last = int(own[max(after - 1, 0)])
            if last in span and rows.time_ms[last] >= end_ms - slack_ms and not goes_on:
                stops.append((int(rows.time_ms[last]), gpu))
    return sorted(stops)


def node_events(
    store: RowStore,
    rows: Rows,
    node: str,
    order: NDArray[np.intp],
    interval_ms: int,
    stops: list[tuple[int, int]],
) -> Iterator[Timed]:
    """`order` is the node's rows by time."""
    to_stop = deque(stops)
    allocations: dict[int, int] = {}
    last: dict[int, int] = {}
    faults: dict[int, int] = {}
    resend_at_ms = 0
    for time_ms, sampled, failed, values in _samples(rows, order, interval_ms):
        due = time_ms >= resend_at_ms
        if due or sampled != last:
            last, before = sampled, allocations
            allocations = _without_replaced(store, allocations, sampled) | sampled
            if due or allocations.keys() != before.keys():
                yield Timed(time_ms, Inventory(node, tuple(store.gpus[gpu].info for gpu in allocations)))
            if (due or allocations != before) and set(allocations.values()) != {NOT_RECORDED}:
                yield Timed(time_ms, _bindings(store, node, allocations))
            resend_at_ms = time_ms + RESEND_MS if due else resend_at_ms
        if faults or failed:
            before = faults
            faults = {
                gpu: fault for gpu, fault in faults.items() if gpu in allocations and gpu not in sampled
            } | {gpu: _more_specific(fault, before.get(gpu)) for gpu, fault in failed.items()}
            if (mismatched := MISMATCH in faults.values()) != (MISMATCH in before.values()):
                line = SMI_MISMATCH_LINE._replace(over=not mismatched)
                yield Timed(time_ms, LoggedFault(node, **line._asdict()))
            if due or faults != before:
                yield Timed(time_ms, _status(store, node, faults))
        ids = tuple([store.gpus[gpu].info.id for gpu in sampled if gpu not in failed])
        yield Timed(time_ms, Samples(node, interval_ms, ids, rows.names[:-1], values))
        if to_stop and to_stop[0][0] <= time_ms + _SAME_SAMPLE * interval_ms:
            while to_stop and to_stop[0][0] <= time_ms + _SAME_SAMPLE * interval_ms:
                faults.setdefault(to_stop.popleft()[1], STOPPED)
            yield Timed(time_ms, _status(store, node, faults))
    # No later row will confirm these faults, and one screen is often all that there is.
    if ended := {gpu: STOPPED for gpu, fault in faults.items() if FAULTS[fault].kind in GPU_PROBLEMS}:
        problems = (*_status(store, node, faults).problems, *_status(store, node, ended).problems)
        yield Timed(time_ms, Status(node, problems))


def _more_specific(fault: int, earlier: int | None) -> int:
    """A GPU that was lost is still lost when nvidia-smi goes on to fail altogether."""
    if earlier is None or FAULTS[earlier].kind not in GPU_PROBLEMS:
        return fault
    return earlier if fault != MISMATCH and FAULTS[fault].kind in DRIVER_PROBLEMS else fault


def _status(store: RowStore, node: str, faults: dict[int, int]) -> Status:
    problems = (
        FAULTS[fault]
        if FAULTS[fault].kind in DRIVER_PROBLEMS
        else replace(FAULTS[fault], gpu=store.gpus[gpu].info.id)
        for gpu, fault in faults.items()
    )
    return Status(node, tuple(dict.fromkeys(problems)))


def _samples(rows: Rows, order: NDArray[np.intp], interval_ms: int) -> Iterator[_Sample]:
    sample = _Sample(int(rows.time_ms[order[0]]), {}, {}, [])
    spread_ms = _SAME_SAMPLE * interval_ms
    for start in range(0, len(order), _BLOCK_ROWS):
        block = order[start : start + _BLOCK_ROWS]
        parts = rows.time_ms[block], rows.gpu[block], rows.allocation[block], rows.values[block]
        for time_ms, gpu, allocation, values in zip(*(part.tolist() for part in parts), strict=True):
            if gpu in sample.allocations or time_ms - sample.time_ms > spread_ms:
                yield sample
                sample = _Sample(time_ms, {}, {}, [])
            sample.allocations[gpu] = allocation
            if isnan(fault := values.pop()):
                sample.values.extend(values)
            else:
                sample.faults[gpu] = int(fault)
    yield sample


def _without_replaced(
    store: RowStore, allocations: dict[int, int], sampled: dict[int, int]
) -> dict[int, int]:
    """A GPU that is merely absent is still capacity. One whose index another has taken is gone."""
    taken = {store.gpus[gpu].info.index for gpu in sampled.keys() - allocations.keys()} - {None}
    return {
        gpu: allocation for gpu, allocation in allocations.items() if store.gpus[gpu].info.index not in taken
    }


def _bindings(store: RowStore, node: str, allocations: dict[int, int]) -> Bindings:
    held: dict[int, list[str]] = defaultdict(list)
    for gpu, allocation in allocations.items():
        if allocation >= 0:
            held[allocation].append(store.gpus[gpu].info.id)
    return Bindings(
        node,
        tuple(replace(store.allocations[allocation], gpus=tuple(ids)) for allocation, ids in held.items()),
    )
