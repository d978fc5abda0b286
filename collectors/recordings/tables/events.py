"""Turns one node's rows into the events that a collector on that node would have sent."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from collectors.kernel.faults.driver import SMI_MISMATCH_LINE
from collectors.recordings.sample_columns import Blocking, SampleColumns
from collectors.recordings.tables.gpu_rows import Rows
from collectors.recordings.tables.node_samples import LikeSamples, node_samples
from collectors.recordings.tables.rows import NOT_RECORDED, RowStore
from collectors.recordings.tables.unreadable_gpus import FAULTS, MISMATCH, STOPPED
from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.cluster import DRIVER_PROBLEMS, GPU_PROBLEMS
from schemas.events import Bindings, Inventory, LoggedFault, NodeEvent, Status, Timed

# Of all nodes together, since they are played side by side, and the least of one GPU.
_ROWS_AT_ONCE, _LEAST_ROWS_AT_ONCE = 16_384, 64
# State snapshots are repeated, so that a worker which starts in the middle learns them.
RESEND_MS = 5 * MINUTE_MS
# The rows of one sample are a little apart in time, but less than a whole interval.
_SAME_SAMPLE = 0.9
MISSED_SAMPLES = 3


class NodeRows(NamedTuple):
    # Each GPU's rows.
    spans: dict[int, range]
    interval_ms: int
    # The times at which a GPU's recording ends, each with that GPU.
    stops: list[tuple[int, int]]


def typical_gap_ms(gaps_ms: NDArray[np.int64]) -> int | None:
    return median_gap_ms(Counter(gaps_ms.tolist()))


def median_gap_ms(counts: Mapping[int, int]) -> int | None:
    """`counts` has how often each gap came. Of two middle gaps it takes the lower."""
    gaps_ms = sorted(each for each in counts if each > 0)
    totals = list(accumulate(map(counts.__getitem__, gaps_ms)))
    return min(gaps_ms[bisect_left(totals, totals[-1] / 2)], HOUR_MS) if gaps_ms else None


def node_events(
    store: RowStore, rows: Rows, node: str, own: NodeRows, blocking: Blocking | None
) -> Iterator[Timed]:
    state, to_stop, spread_ms = _NodeState(store, node), deque(own.stops), _SAME_SAMPLE * own.interval_ms
    rows_at_once = max(_ROWS_AT_ONCE // len(rows.by_gpu), _LEAST_ROWS_AT_ONCE)
    for like in node_samples(rows.array, own.spans, spread_ms, rows_at_once):
        ids = tuple([store.gpus[gpu].info.id for gpu in like.allocations if gpu not in like.faults])
        times_ms, start = like.times_ms.tolist(), 0
        while start < len(times_ms):
            stop = bisect_left(times_ms, to_stop[0][0] - spread_ms, start) + 1 if to_stop else len(times_ms)
            part, last_ms = slice(start, stop), times_ms[min(stop, len(times_ms)) - 1]
            snapshots = state.snapshots(times_ms[part], like)
            yield from SampleColumns(
                node, own.interval_ms, ids, rows.metrics, like.times_ms[part], like.values[part], snapshots
            ).events(blocking)
            if to_stop and to_stop[0][0] - spread_ms <= last_ms:
                while to_stop and to_stop[0][0] - spread_ms <= last_ms:
                    state.faults.setdefault(to_stop.popleft()[1], STOPPED)
                yield Timed(last_ms, _status(store, node, state.faults))
            start = stop
    # No later row will confirm these faults, and one screen is often all that there is.
    if ended := {gpu: STOPPED for gpu, fault in state.faults.items() if FAULTS[fault].kind in GPU_PROBLEMS}:
        problems = (*_status(store, node, state.faults).problems, *_status(store, node, ended).problems)
        yield Timed(last_ms, Status(node, problems))


class _NodeState:
    def __init__(self, store: RowStore, node: str) -> None:
        self.faults: dict[int, int] = {}
        self._store, self._node = store, node
        self._allocations: dict[int, int] = {}
        self._resend_at_ms = 0

    def snapshots(self, times_ms: list[int], like: LikeSamples) -> dict[int, list[NodeEvent]]:
        """By the number of the sample that they come before."""
        found, repeated, at = {}, None, 0
        while at < len(times_ms):
            if is_due := times_ms[at] >= self._resend_at_ms:
                self._resend_at_ms = times_ms[at] + RESEND_MS
            if events := repeated or list(self._update(like.allocations, like.faults, is_due)):
                found[at] = events
            # Only the first sample can bring a change.
            repeated = events if at else None
            at = bisect_left(times_ms, self._resend_at_ms, at + 1)
        return found

    def _update(self, sampled: dict[int, int], failed: dict[int, int], is_due: bool) -> Iterator[NodeEvent]:
        store, node, before = self._store, self._node, self._allocations
        self._allocations = allocations = _without_replaced(store, before, sampled) | sampled
        if is_due or allocations.keys() != before.keys():
            yield Inventory(node, tuple(store.gpus[gpu].info for gpu in allocations))
        if (is_due or allocations != before) and set(allocations.values()) != {NOT_RECORDED}:
            yield _bindings(store, node, allocations)
        if (before := self.faults) or failed:
            self.faults = faults = {
                gpu: fault for gpu, fault in before.items() if gpu in allocations and gpu not in sampled
            } | {gpu: _more_specific(fault, before.get(gpu)) for gpu, fault in failed.items()}
            if (mismatched := MISMATCH in faults.values()) != (MISMATCH in before.values()):
                yield LoggedFault(node, **SMI_MISMATCH_LINE._replace(over=not mismatched)._asdict())
            if is_due or faults != before:
                yield _status(store, node, faults)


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
