"""Books every GPU-millisecond between a node's samples exactly once."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from math import nan
from typing import Any, NamedTuple

import numpy as np

from detectors.columns import Column, Columns, Floats
from schemas.clock import DAY_MS, HOUR_MS
from schemas.events import IDLE_UTILIZATION_PCT, METRIC_LIMITS
from schemas.ledger import LEDGER_STATES, Account, LedgerDelta, LedgerState
from schemas.store import Output
from stream_jobs.pipeline.fleet import Gpu, Node
from stream_jobs.pipeline.layouts import Layout

# A node that is silent for longer has left the fleet, and its capacity ended with its last sample.
NODE_GONE_MS = 7 * DAY_MS

_UNKNOWN, _FREE, _HELD, _BROKEN = range(4)
# By standing as above, then by what the sample says: nothing, idle, working.
_STATES: list[list[LedgerState]] = [
    ["unmeasured", "unmeasured", "busy"],
    ["unallocated", "unallocated", "unallocated"],
    ["unmeasured", "idle", "busy"],
    ["unavailable", "unavailable", "busy"],
]
_STATE_NUMBERS = np.array([[LEDGER_STATES.index(state) for state in row] for row in _STATES])
_MAX_PENDING_MESSAGES = 20_000


class _Split(NamedTuple):
    """Who holds what fraction of one GPU."""

    model: str
    parts: tuple[tuple[Account, float], ...]


class _Pending:
    """One hour's samples: each GPU's booking, as int64, and reading; each message's span and size."""

    def __init__(self) -> None:
        self.bookings = bytearray()
        self.readings_pct = array("d")
        self.spans_ms: list[int] = []
        self.sizes: list[int] = []


class Ledger(Columns):
    """Samples queue up and are summed in bulk; `flush` turns the sums into deltas."""

    # The split's number times four, plus the GPU's standing.
    booking = Column(np.int64)

    def __init__(self, cursors: dict[str, int]) -> None:
        super().__init__()
        self._cursors = dict(cursors)
        self._moved: dict[str, int | None] = {}
        self._ended: set[str] = set()
        self._splits: dict[_Split, int] = {_Split("", ()): 0}
        # By the split's number.
        self._is_divided = bytearray(1)
        # Each node's part of `booking`, in the order of its layout.
        self._bookings: dict[str, tuple[Layout, bytes]] = {}
        self._pending: dict[int, _Pending] = defaultdict(_Pending)
        self._pending_messages = 0
        # The time of whole GPUs in each hour, by split and state.
        self._sums_ms: dict[int, Floats] = {}
        # For divided ones, how many samples there were of each split, state and span.
        self._divided_spans: Counter[tuple[int, int]] = Counter()
        self._totals: Counter[tuple[int, Account, LedgerState]] = Counter()

    def assign(self, gpu: Gpu, node: Node, broken: bool) -> None:
        bindings_known = node.bindings is not None
        standing = _BROKEN if broken else _HELD if gpu.shares else _FREE if bindings_known else _UNKNOWN
        if (number := self._splits.setdefault(split := _split(gpu), len(self._splits))) == len(
            self._is_divided
        ):
            self._is_divided.append(any(fraction < 1 for _, fraction in split.parts))
        self.booking[gpu.slot] = number * 4 + standing
        self._bookings.pop(gpu.node, None)

    def book(
        self, node: Node, layout: Layout, values: list[float | None], time_ms: int, covered_ms: int
    ) -> None:
        """A sample speaks for the `covered_ms` before it. The rest of a gap is unmeasured."""
        name = node.name
        cursor_ms = self._cursors.get(name)
        if returned := name in self._ended:
            self._ended.remove(name)
        if cursor_ms is not None and time_ms <= cursor_ms:
            return
        self._cursors[name] = self._moved[name] = time_ms
        if cursor_ms is None or returned or time_ms - cursor_ms > NODE_GONE_MS:
            return
        if cursor_ms < time_ms - covered_ms:
            self._book_gap(node, cursor_ms, time_ms - covered_ms)
            cursor_ms = time_ms - covered_ms
        known = self._bookings.get(name)
        if known is None or known[0] is not layout:
            slots = np.frombuffer(layout.slots + layout.absent, np.int64)
            known = self._bookings[name] = layout, self.booking[slots].tobytes()
        bookings, column = known[1], layout.shape.utilization
        readings_pct: list[Any] = [] if column is None else values[column]
        size = len(bookings) // 8
        if len(readings_pct) < size:
            readings_pct += [nan] * (size - len(readings_pct))
        hour_ms = cursor_ms - cursor_ms % HOUR_MS
        within_the_hour = cursor_ms < time_ms <= hour_ms + HOUR_MS
        spans = ((hour_ms, time_ms - cursor_ms),) if within_the_hour else _by_hour(cursor_ms, time_ms)
        for hour_ms, span_ms in spans:
            pending = self._pending[hour_ms]
            pending.bookings += bookings
            try:
                pending.readings_pct.fromlist(readings_pct)
            except TypeError:
                pending.readings_pct.extend(nan if each is None else each for each in readings_pct)
            pending.spans_ms.append(span_ms)
            pending.sizes.append(size)
        self._pending_messages += 1
        if self._pending_messages >= _MAX_PENDING_MESSAGES:
            self._sum_pending()

    def _book_gap(self, node: Node, from_ms: int, to_ms: int) -> None:
        # Only a run that was there on both sides of the gap is known to have held the GPU through it.
        splits = [
            _split(gpu) if gpu.since_ms <= from_ms else _Split(gpu.model, ()) for gpu in node.gpus.values()
        ]
        for hour_ms, span_ms in _by_hour(from_ms, to_ms):
            for split in splits:
                self._divide(hour_ms, split, "unmeasured", span_ms, 1)

    def _divide(self, hour_ms: int, split: _Split, state: LedgerState, span_ms: int, times: int) -> None:
        """Each holder gets its fraction, rounded down, and the pool the rest."""
        # A team doesn't pay for a GPU that the platform has let break under it.
        parts = () if state == "unavailable" else split.parts
        left_ms = span_ms
        for account, fraction in parts:
            part_ms = min(int(span_ms * fraction + 1e-3), left_ms)
            self._totals[hour_ms, account, state] += times * part_ms
            left_ms -= part_ms
        if left_ms:
            self._totals[hour_ms, Account(split.model), "unallocated" if parts else state] += times * left_ms

    def end(self, node: Node) -> None:
        """The node has left. If its name comes back, the time in between was never capacity."""
        self._ended.add(node.name)

    def drop_ended_cursors(self) -> None:
        """Only with a snapshot: until then a new owner may replay the node, and needs its cursor."""
        for name in self._ended & self._cursors.keys():
            del self._cursors[name]
            self._moved[name] = None
        self._ended.clear()

    def _sum_pending(self) -> None:
        is_divided = np.array(self._is_divided, bool)
        for hour_ms, pending in self._pending.items():
            booking, pct = (
                np.frombuffer(pending.bookings, np.int64),
                np.frombuffer(pending.readings_pct),
            )
            valid = (pct >= 0) & (pct <= METRIC_LIMITS["utilization_pct"])
            states = _STATE_NUMBERS[booking & 3, valid * (1 + (pct > IDLE_UTILIZATION_PCT))]
            keys = (booking >> 2) * len(LEDGER_STATES) + states
            span_ms, divided = np.repeat(pending.spans_ms, pending.sizes), is_divided[booking >> 2]
            before = self._sums_ms.get(hour_ms, np.zeros(0))
            sums = self._sums_ms[hour_ms] = np.zeros(len(is_divided) * len(LEDGER_STATES))
            sums += np.bincount(keys, span_ms * ~divided, len(sums))
            sums[: len(before)] += before
            # A divided GPU is rounded sample by sample, so that the result doesn't depend on when we sum.
            pairs, counts = np.unique(keys[divided] * (HOUR_MS + 1) + span_ms[divided], return_counts=True)
            for pair, times in zip(pairs.tolist(), counts.tolist(), strict=True):
                self._divided_spans[hour_ms, pair] += times
        self._pending.clear()
        self._pending_messages = 0

    def _divide_sums(self) -> None:
        splits = list(self._splits)
        groups = [
            (hour_ms, *divmod(pair, HOUR_MS + 1), times)
            for (hour_ms, pair), times in self._divided_spans.items()
        ]
        for hour_ms, sums in self._sums_ms.items():
            groups += [(hour_ms, key, int(sums[key]), 1) for key in np.flatnonzero(sums).tolist()]
        for hour_ms, key, span_ms, times in groups:
            number, state = divmod(key, len(LEDGER_STATES))
            self._divide(hour_ms, splits[number], LEDGER_STATES[state], span_ms, times)
        self._sums_ms.clear()
        self._divided_spans.clear()

    def flush(self, output: Output) -> None:
        self._sum_pending()
        self._divide_sums()
        output.ledger += [LedgerDelta(*key, gpu_ms) for key, gpu_ms in sorted(self._totals.items()) if gpu_ms]
        output.cursors |= self._moved
        self._totals.clear()
        self._moved = {}
        self._drop_unused_splits()

    def _drop_unused_splits(self) -> None:
        splits = list(self._splits)
        used, numbers = np.unique(self.booking // 4, return_inverse=True)
        self.booking[:] = numbers * 4 + self.booking % 4
        self._splits = {splits[old]: new for new, old in enumerate(used.tolist())}
        self._is_divided = bytearray(self._is_divided[old] for old in used.tolist())
        self._bookings.clear()


def _split(gpu: Gpu) -> _Split:
    parts = (
        (Account(gpu.model, held.namespace, held.workload, held.team), part) for held, part in gpu.shares
    )
    return _Split(gpu.model, tuple(parts))


def _by_hour(from_ms: int, to_ms: int) -> Iterator[tuple[int, int]]:
    while from_ms < to_ms:
        hour_ms = from_ms - from_ms % HOUR_MS
        until_ms = min(to_ms, hour_ms + HOUR_MS)
        yield hour_ms, until_ms - from_ms
        from_ms = until_ms
