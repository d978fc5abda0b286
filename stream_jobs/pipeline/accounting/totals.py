"""Sums samples in bulk, and divides each among the allocations of its GPU.

Every amount is a whole number that depends on one sample alone, so no sum depends on when it is taken.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from copy import copy
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detectors.arrays.columns import Floats
from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.cross_check import CHECKED_METRICS, believable_power_w, cross_check, limit_in_force_w
from schemas.events import IDLE_UTILIZATION_PCT
from schemas.goodput import Measure, RunTime
from schemas.gpu_models import power_limit_w
from schemas.ledger import LEDGER_STATES, SLICE_MS, Account, Amounts, LedgerDelta, LedgerState

UNKNOWN, FREE, ALLOCATED, BROKEN = range(4)
# A row for each GPU status above, and a column for what the sample says: nothing, idle, working.
_STATES: list[list[LedgerState]] = [
    ["unmeasured", "unmeasured", "busy"],
    ["unallocated", "unallocated", "unallocated"],
    ["unmeasured", "idle", "busy"],
    ["unavailable", "unavailable", "busy"],
]
_STATE_NUMBERS = np.array([[LEDGER_STATES.index(state) for state in row] for row in _STATES])
_MAX_PENDING_READINGS = 4000
_MAX_PERIODS_AS_ARRAYS = 8
_MAX_PARTS_AT_ONCE = 1_000_000

Ints = NDArray[np.int64]
# Its start, its length, and whether its samples came after their window had closed.
Period = tuple[int, int, bool]


class Split(NamedTuple):
    """What fraction of one GPU is allocated to each account."""

    pool: Account
    parts: tuple[tuple[Account, float], ...] = ()
    # The state of the unallocated rest, which on a drained node is `unavailable`.
    rest: LedgerState = "unallocated"
    # The run of each of `parts`.
    runs: tuple[str, ...] = ()


class _Pending:
    """Each GPU's booking, as int64, and its values, as float64; each reading's span and number of GPUs."""

    def __init__(self) -> None:
        self.bookings = bytearray()
        self.values = bytearray()
        self.from_ms: list[int] = []
        self.to_ms: list[int] = []
        self.sizes: list[int] = []


class Totals:
    """GPU time, energy and usage by account and state, since the last `take`.

    A booking is one integer that says how to book a GPU: its split's first cell times four, plus its status.
    """

    def __init__(self) -> None:
        self._cells_in_use = 0
        self._forget_sums()
        self._forget_splits()

    def _forget_sums(self) -> None:
        self._pending: dict[tuple[Period, tuple[str, ...]], _Pending] = defaultdict(_Pending)
        self._pending_readings = 0
        # Time, energy and usage, by cell and state.
        self._sums: dict[Period, Floats] = {}
        self._totals: dict[tuple[int, int, Account, LedgerState], Amounts] = {}
        self._run_ms = Counter[tuple[int, int, Account, str, Measure]]()

    def _forget_splits(self) -> None:
        self._first_cells: dict[Split, int] = {}
        # A split has a cell for each part, and one for the rest. A cell is its split and its index there.
        self._cells: list[tuple[Split, int]] = []
        # The cumulative fraction of the GPU, up to and including each cell.
        self._edges = array("d")
        # At a split's first cell, how many cells get some of its time.
        self._widths = array("q")
        self._model_limits_w = array("d")
        self.booking(Split(Account("")), UNKNOWN)

    def booking(self, split: Split, status: int) -> int:
        if (first := self._first_cells.setdefault(split, len(self._cells))) == len(self._cells):
            # Seven sevenths must leave nothing.
            edges = [1.0 if edge > 0.99999 else edge for edge in accumulate(part for _, part in split.parts)]
            edges.append(1.0)
            self._cells += [(split, place) for place in range(len(edges))]
            self._edges.extend(edges)
            self._widths.extend([edges.index(1.0) + 1] * len(edges))
            self._model_limits_w.extend([power_limit_w(split.pool.model)] * len(edges))
        return first * 4 + status

    def split_of(self, booking: int) -> Split:
        return self._cells[booking >> 2][0]

    def add_readings(
        self,
        bookings: bytes,
        from_ms: int,
        times_ms: list[int],
        metrics: tuple[str, ...],
        values: bytes,
        is_late: bool,
    ) -> None:
        """The readings are of one window, so only the first can reach back into an earlier slice."""
        last_start_ms = (times_ms[-1] - 1) // SLICE_MS * SLICE_MS
        if from_ms < last_start_ms:
            first = values[: len(values) // len(times_ms)]
            for start_ms, begin_ms, end_ms in cut(from_ms, last_start_ms, SLICE_MS):
                self.add((start_ms, SLICE_MS, is_late), bookings, begin_ms, [end_ms], metrics, first)
            from_ms = last_start_ms
        self.add((last_start_ms, SLICE_MS, is_late), bookings, from_ms, times_ms, metrics, values)

    def add(
        self,
        period: Period,
        bookings: bytes,
        from_ms: int,
        times_ms: list[int],
        metrics: tuple[str, ...],
        values: bytes,
    ) -> None:
        """Each reading covers the time since the one before, or `from_ms`, and all of that is in `period`."""
        if not bookings:
            return
        pending, readings = self._pending[period, metrics], len(times_ms)
        pending.bookings += bookings * readings
        pending.values += values
        pending.from_ms += [from_ms, *times_ms[:-1]]
        pending.to_ms += times_ms
        pending.sizes += [len(bookings) // 8] * readings
        self._pending_readings += readings
        if self._pending_readings >= _MAX_PENDING_READINGS:
            self._sum_pending()

    def _sum_pending(self) -> None:
        for (period, metrics), pending in self._pending.items():
            booking = np.frombuffer(pending.bookings, np.int64)
            values = np.frombuffer(pending.values).reshape(len(booking), len(metrics))
            pct, watts = _load_and_power(metrics, values, np.array(self._model_limits_w)[booking >> 2])
            valid = ~np.isnan(pct)
            states = _STATE_NUMBERS[booking & 3, valid * (1 + (pct > IDLE_UTILIZATION_PCT))]
            permille = np.rint(np.where(valid, pct, 0) * 10)
            watts = np.rint(np.nan_to_num(watts))
            from_ms, to_ms = np.repeat([pending.from_ms, pending.to_ms], pending.sizes, axis=1)

            sums = np.zeros((3, len(self._cells) * len(LEDGER_STATES)))
            for samples, cells, part_ms in self._divide(booking >> 2, from_ms, to_ms):
                keys = (cells * len(LEDGER_STATES) + states[samples]).ravel()
                weights = part_ms, part_ms * watts[samples], part_ms * permille[samples]
                sums += [np.bincount(keys, each.ravel(), sums.shape[1]) for each in weights]
            if (before := self._sums.get(period)) is not None:
                sums[:, : before.shape[1]] += before
            self._sums[period] = sums
            if len(self._sums) > _MAX_PERIODS_AS_ARRAYS:
                self._name_sums()
        self._pending.clear()
        self._pending_readings = 0

    def _divide(self, first: Ints, from_ms: Ints, to_ms: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Samples, their cells, and each cell's time. Cutting the clock itself lets no rounding pile up."""
        edges, widths = np.array(self._edges), np.array(self._widths)[first]
        whole = np.flatnonzero(widths == 1)
        yield whole, first[whole], (to_ms - from_ms)[whole]
        for width in np.unique(widths[widths > 1]).tolist():
            alike = np.flatnonzero(widths == width)
            for some in np.array_split(alike, len(alike) * width // _MAX_PARTS_AT_ONCE + 1):
                samples = some[:, None]
                cells = first[samples] + np.arange(width)
                until_ms = np.floor(to_ms[samples] * edges[cells]) - np.floor(from_ms[samples] * edges[cells])
                until_ms = np.minimum(np.maximum.accumulate(until_ms, 1), to_ms[samples] - from_ms[samples])
                yield samples, cells, np.diff(until_ms.astype(np.int64), prepend=0)

    def _name_sums(self) -> None:
        for (start_ms, length_ms, is_late), sums in self._sums.items():
            keys = np.flatnonzero(sums[0])
            for key, own in zip(keys.tolist(), sums.T[keys].astype(np.int64).tolist(), strict=True):
                cell, number = divmod(key, len(LEDGER_STATES))
                (split, place), state = self._cells[cell], LEDGER_STATES[number]
                account = split.pool
                # A team doesn't pay for a GPU that the platform has let break under it.
                if state == "unallocated" or (split.parts and state != "unavailable"):
                    is_allocated = place < len(split.parts)
                    account, state = (split.parts[place][0], state) if is_allocated else (account, split.rest)
                    if is_allocated and state != "unallocated" and state != "unavailable":
                        # Nothing says whether busy time that no detector has seen was work or a hang.
                        measure = "unmeasured" if is_late and state == "busy" else state
                        self._run_ms[
                            start_ms, length_ms // MINUTE_MS, account, split.runs[place], measure
                        ] += own[0]
                amounts = Amounts(own[0], own[1] or None, own[2] if state in ("busy", "idle") else None)
                known = self._totals.get(line := (start_ms, length_ms, account, state))
                self._totals[line] = known.plus(amounts) if known else amounts
        self._sums.clear()

    def detach(self) -> "Totals":
        """Moves the sums to a copy. Its `take` is slow in a large cluster, and may run in another thread."""
        self._sum_pending()
        # The two share their list of cells, to which we only append.
        detached = copy(self)
        self._forget_sums()
        return detached

    def take(self) -> tuple[list[LedgerDelta], list[RunTime]]:
        """All the time, and the part of it that runs held."""
        self._sum_pending()
        self._name_sums()
        deltas = []
        for (start_ms, length_ms, account, state), amounts in sorted(self._totals.items()):
            hour_ms = start_ms - start_ms % HOUR_MS
            minutes = (start_ms - hour_ms) // MINUTE_MS, length_ms // MINUTE_MS
            deltas.append(LedgerDelta(hour_ms, account, state, *amounts, *minutes))
        times = [RunTime(*key, gpu_ms) for key, gpu_ms in self._run_ms.items()]
        self._totals.clear()
        self._run_ms.clear()
        return deltas, times

    def keep_only(self, bookings: Ints) -> Ints:
        """Call just after `detach`. Renumbers the bookings, once half of the splits may be out of use."""
        if len(cells := self._cells) <= 2 * self._cells_in_use:
            return bookings
        self._forget_splits()
        used, which = np.unique(bookings >> 2, return_inverse=True)
        renumbered = np.array([self.booking(cells[first][0], 0) for first in used.tolist()], np.int64)
        self._cells_in_use = len(self._cells)
        return renumbered[which] + (bookings & 3)


def _load_and_power(metrics: tuple[str, ...], values: Floats, model_limit_w: Floats) -> tuple[Floats, Floats]:
    """Each sample's utilisation and power, as far as they can be believed.

    Work that no reading measures is taken to use as much of the GPU as it draws of its limit.
    """
    names = tuple(name for name in CHECKED_METRICS if name in metrics)
    cells = values.T[[metrics.index(name) for name in names]]
    works_unmeasured = cross_check(names, cells, model_limit_w)
    read, missing = dict(zip(names, cells, strict=True)), np.full(len(values), np.nan)
    limit_w = limit_in_force_w(read.get("power_limit_w", missing), model_limit_w)
    power_w = believable_power_w(read.get("power_w", missing), limit_w)
    estimate_pct = np.minimum(100 * power_w / limit_w, 100)
    return np.where(works_unmeasured, estimate_pct, read.get("utilization_pct", missing)), power_w


def cut(from_ms: int, to_ms: int, step_ms: int) -> Iterator[tuple[int, int, int]]:
    """The start of each step that the time touches, and where the time begins and ends in it."""
    while from_ms < to_ms:
        start_ms = from_ms - from_ms % step_ms
        yield start_ms, from_ms, (from_ms := min(to_ms, start_ms + step_ms))
