"""Books every GPU-millisecond between a node's samples exactly once."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from detectors.columns import Column, Columns, Floats, Ints
from schemas.clock import DAY_MS, HOUR_MS
from schemas.events import IDLE_UTILIZATION_PCT, METRIC_LIMITS
from schemas.ledger import LEDGER_STATES, Account, LedgerDelta, LedgerState
from schemas.store import Output
from stream_jobs.pipeline.fleet import Gpu, Layout, Node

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
        self._pending: dict[int, list[tuple[Ints, Floats, int]]] = defaultdict(list)
        self._pending_messages = 0
        self._totals: Counter[tuple[int, Account, LedgerState]] = Counter()

    def assign(self, gpu: Gpu, bindings_known: bool, broken: bool) -> None:
        standing = _BROKEN if broken else _HELD if gpu.shares else _FREE if bindings_known else _UNKNOWN
        self.booking[gpu.slot] = self._splits.setdefault(_split(gpu), len(self._splits)) * 4 + standing

    def book(
        self, node: Node, layout: Layout, utilization_pct: Floats, time_ms: int, covered_ms: int
    ) -> None:
        """A sample speaks for the `covered_ms` before it. The rest of a gap is unmeasured."""
        cursor_ms, returned = self._cursors.get(node.name), node.name in self._ended
        self._ended.discard(node.name)
        if cursor_ms is not None and time_ms <= cursor_ms:
            return
        self._cursors[node.name] = self._moved[node.name] = time_ms
        if cursor_ms is None or returned or time_ms - cursor_ms > NODE_GONE_MS:
            return
        measured_from_ms = max(cursor_ms, time_ms - covered_ms)
        if cursor_ms < measured_from_ms:
            self._book_gap(node, cursor_ms, measured_from_ms)
        for hour_ms, span_ms in _by_hour(measured_from_ms, time_ms):
            self._pending[hour_ms].append((self.booking[layout.slots], utilization_pct, span_ms))
            if len(layout.absent):
                nothing = np.full(len(layout.absent), np.nan)
                self._pending[hour_ms].append((self.booking[layout.absent], nothing, span_ms))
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
        splits = list(self._splits)
        is_divided = np.array([any(fraction < 1 for _, fraction in split.parts) for split in splits], bool)
        for hour_ms, entries in self._pending.items():
            bookings, readings, spans_ms = zip(*entries, strict=True)
            booking, pct = np.concatenate(bookings), np.concatenate(readings)
            valid = (pct >= 0) & (pct <= METRIC_LIMITS["utilization_pct"])
            states = _STATE_NUMBERS[booking % 4, valid * (1 + (pct > IDLE_UTILIZATION_PCT))]
            keys = booking // 4 * len(LEDGER_STATES) + states
            span_ms = np.repeat(spans_ms, [len(part) for part in bookings])
            # A divided GPU is rounded sample by sample, so that the result doesn't depend on when we sum.
            divided = is_divided[booking // 4]
            sums = np.bincount(keys[~divided], span_ms[~divided])
            groups = [(key, int(sums[key]), 1) for key in np.flatnonzero(sums).tolist()]
            pairs, counts = np.unique(keys[divided] * (HOUR_MS + 1) + span_ms[divided], return_counts=True)
            groups += [
                (*divmod(pair, HOUR_MS + 1), times)
                for pair, times in zip(pairs.tolist(), counts.tolist(), strict=True)
            ]
            for key, group_ms, times in groups:
                number, state = divmod(key, len(LEDGER_STATES))
                self._divide(hour_ms, splits[number], LEDGER_STATES[state], group_ms, times)
        self._pending.clear()
        self._pending_messages = 0

    def flush(self, output: Output) -> None:
        self._sum_pending()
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
