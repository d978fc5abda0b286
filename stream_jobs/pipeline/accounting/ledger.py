"""Books every GPU-millisecond between a node's samples exactly once."""

from collections import Counter

import numpy as np
from msgspec import Struct, field

from detectors.arrays.columns import Bools, Column, Columns
from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.events import NODE_GONE_MS
from schemas.ledger import SLICE_MS, Account, PoolChange, PoolGpus
from schemas.store import Output
from stream_jobs.pipeline.accounting.totals import ALLOCATED, BROKEN, FREE, UNKNOWN, Split, Totals, cut
from stream_jobs.pipeline.fleet.state import Gpu, Node, NodeInfo
from stream_jobs.pipeline.windows.sample_layout import Layout, packed


class ClusterGap(Struct):
    """A period in which the whole log was silent, or in which a wrong clock jumped ahead."""

    from_ms: int
    to_ms: int
    # The GPUs that were booked as unmeasured in the gap, so that the booking can be reversed.
    booked: list[tuple[Split, int]] = []


class Accounts(Struct):
    """The part of the output that can wait: the ledger, goodput, usage and metric history.

    The pipeline never changes it once it is taken, so another thread may finish and store it.
    """

    output: Output = field(default_factory=Output)
    totals: list[Totals] = []

    def finish(self) -> Output:
        """Turns the totals into rows."""
        for totals in self.totals:
            deltas, times = totals.take()
            self.output.ledger += deltas
            self.output.run_times += times
        return self.output


class Ledger(Columns):
    """Keeps the time up to which each node is booked, and the account that each GPU's time goes to."""

    booking = Column(np.int64)

    def __init__(self, cursors: dict[str, int]) -> None:
        super().__init__()
        self.cursors = dict(cursors)
        self.gap: ClusterGap | None = None
        self._moved: dict[str, int | None] = {}
        self._ended: set[str] = set()
        self._totals = Totals()
        # Each node's part of `booking`, for the GPUs that its layout lists and for those that it leaves out.
        self._bookings: dict[str, tuple[Layout, bytes, bytes]] = {}
        self._pool_gpus: dict[str, tuple[PoolGpus, ...]] = {}
        self._pool_changes: list[PoolChange] = []
        self._reversals = Output()

    def assign(self, gpu: Gpu, node: Node, broken: bool) -> None:
        status = BROKEN if broken else ALLOCATED if gpu.shares else UNKNOWN if node.bindings is None else FREE
        self.booking[gpu.slot] = self._totals.booking(_split(gpu, node.info), status)
        self._bookings.pop(gpu.node, None)

    def split_of(self, booking: int) -> Split:
        return self._totals.split_of(booking)

    def is_broken(self) -> Bools:
        broken: Bools = self.booking & 3 == BROKEN
        return broken

    def book(
        self, node: Node, layout: Layout, values: bytes, from_ms: int, times_ms: list[int], is_late: bool
    ) -> None:
        """Each of a window's readings covers the time since the one before, or `from_ms`.

        What is left of a gap is booked as unmeasured.
        """
        if not node.gpus:
            # The node may turn out to be a known one under a new name, whose cursor must not move.
            return
        name, first_ms, last_ms = node.name, times_ms[0], times_ms[-1]
        cursor_ms = self.cursors.get(name)
        if returned := name in self._ended:
            self._ended.remove(name)
        if cursor_ms is not None and last_ms <= cursor_ms:
            return
        self.cursors[name] = self._moved[name] = last_ms
        if cursor_ms is None or returned or first_ms - cursor_ms > NODE_GONE_MS:
            cursor_ms = max(first_ms, cursor_ms or 0)
        if cursor_ms == last_ms:
            return
        known = self._bookings.get(name)
        if known is None or known[0] is not layout:
            listed, absent = (np.frombuffer(each, np.int64) for each in (layout.slots, layout.absent))
            known = layout, self.booking[listed].tobytes(), self.booking[absent].tobytes()
            self._bookings[name] = known
            self._note_pool_gpus(node, cursor_ms)
        _, listed_bookings, absent_bookings = known
        if cursor_ms < from_ms:
            self._book_gap(node, cursor_ms, from_ms)
            cursor_ms = from_ms
        elif cursor_ms > first_ms:
            times_ms = [max(time_ms, cursor_ms) for time_ms in times_ms]
        self._totals.add_readings(listed_bookings, cursor_ms, times_ms, layout.metrics, values, is_late)
        if absent_bookings:
            self._totals.add_readings(absent_bookings, cursor_ms, times_ms, (), b"", is_late)

    def _note_pool_gpus(self, node: Node, at_ms: int) -> None:
        info = node.info
        models = Counter(gpu.info.model or info.model for gpu in node.gpus.values())
        pool_gpus = tuple(PoolGpus(info.pool, model, info.capacity, n) for model, n in sorted(models.items()))
        if pool_gpus != self._pool_gpus.get(node.name):
            self._pool_gpus[node.name] = pool_gpus
            self._pool_changes.append(PoolChange(node.name, at_ms, pool_gpus))

    def _book_gap(self, node: Node, from_ms: int, to_ms: int) -> None:
        # A GPU's gap is booked to a run only if the run had the GPU on both sides of the gap.
        now = ((_split(gpu, node.info), gpu.since_ms <= from_ms) for gpu in node.gpus.values())
        splits = [own if unchanged else Split(own.pool) for own, unchanged in now]
        _add_unmeasured(self._totals, splits, from_ms, to_ms)
        if (gap := self.gap) and from_ms <= gap.from_ms and to_ms >= max(gap.to_ms - MINUTE_MS, gap.from_ms):
            # The first sample after the gap covers its last moments, so those can't be reversed.
            gap.to_ms = min(gap.to_ms, to_ms)
            gap.booked += Counter(splits).items()

    def follow_step(self, by_ms: int, now_ms: int) -> None:
        """Moves the cursors with a clock that was set to `now_ms`, since no real time passed in the step."""
        for name, cursor_ms in self.cursors.items():
            if by_ms > 0 or cursor_ms > now_ms:
                self.cursors[name] = self._moved[name] = cursor_ms + by_ms
        gap, self.gap = self.gap, None
        if gap and by_ms < 0 and gap.to_ms > now_ms:
            # A wrong clock made the gap. Reverse it, since those hours are about to be booked for real.
            splits = [split for split, gpus in gap.booked for _ in range(gpus)]
            _add_unmeasured(totals := Totals(), splits, max(gap.from_ms, gap.to_ms + by_ms), gap.to_ms)
            deltas, times = totals.take()
            self._reversals.ledger += [each._replace(gpu_ms=-each.gpu_ms) for each in deltas]
            self._reversals.run_times += [each._replace(gpu_ms=-each.gpu_ms) for each in times]

    def end(self, name: str) -> None:
        """The node has left. If its name comes back, the time in between was never capacity."""
        self._ended.add(name)
        self._pool_gpus.pop(name, None)
        if name in self.cursors:
            self._pool_changes.append(PoolChange(name, self.cursors[name], ()))

    def rename(self, old: str, new: str) -> None:
        """In a replay, the stored cursor of either name may be the one that is further on."""
        if old in self.cursors:
            self.cursors[new] = self._moved[new] = max(self.cursors[old], self.cursors.get(new, 0))
            self._ended.discard(new)
        self.end(old)

    def drop_ended_cursors(self) -> None:
        """Call only with a snapshot: until then a new owner may replay the node, and needs its cursor."""
        for name in self._ended & self.cursors.keys():
            del self.cursors[name]
            self._moved[name] = None
        self._ended.clear()

    def flush(self, accounts: Accounts) -> None:
        accounts.totals.append(self._totals.detach())
        output = accounts.output
        output.ledger += self._reversals.ledger
        output.run_times += self._reversals.run_times
        output.cursors |= self._moved
        output.pool_changes += self._pool_changes
        self._moved, self._pool_changes, self._reversals = {}, [], Output()
        self.booking[:] = self._totals.keep_only(self.booking)
        self._bookings.clear()


def _add_unmeasured(totals: Totals, splits: list[Split], from_ms: int, to_ms: int) -> None:
    bookings = packed([totals.booking(split, UNKNOWN) for split in splits])
    for _, first_ms, last_ms in cut(from_ms, to_ms, HOUR_MS):
        # A whole unmeasured hour is uniform, so it needs no five-minute slices.
        step_ms = HOUR_MS if last_ms - first_ms == HOUR_MS else SLICE_MS
        for start_ms, begin_ms, end_ms in cut(first_ms, last_ms, step_ms):
            totals.add((start_ms, step_ms, False), bookings, begin_ms, [end_ms], (), b"")


def _split(gpu: Gpu, info: NodeInfo) -> Split:
    model, place = gpu.info.model or info.model, (info.pool, info.capacity)
    parts = (
        (
            Account(
                model,
                allocation.namespace,
                allocation.workload,
                allocation.team,
                allocation.user,
                allocation.cost_centre,
                *place,
            ),
            part,
        )
        for allocation, part, _, _ in gpu.shares
    )
    pool = Account(model, pool=info.pool, capacity=info.capacity)
    runs = tuple(share.allocation.run for share in gpu.shares)
    return Split(pool, tuple(parts), "unavailable" if info.drained else "unallocated", runs)
