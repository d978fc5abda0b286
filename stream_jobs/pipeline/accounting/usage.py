"""Keeps each GPU's last minutes of usage, and packs them with its allocations for the store."""

from collections import defaultdict

import cramjam
import msgspec
import numpy as np

from detectors.arrays.columns import Bools, Column, Columns, Floats, read_ring, where_true, write_ring
from detectors.window import NodeStatus, Placement, Window
from schemas.clock import MINUTE_MS
from schemas.events import Slice
from schemas.text import clean_name
from schemas.usage import NO_TENTHS, USAGE_MINUTES, AllocatedShare, GpuEntry, PackedUsage, UsageColumns
from stream_jobs.pipeline.accounting.mig_usage import sampled
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.node_status import NodeStatusTracker
from stream_jobs.pipeline.fleet.state import Fleet, Node

# A GPU's last reading stays fresh for this many sampling intervals, and for at least this long.
_FRESH_INTERVALS, _FRESH_MS = 2.5, 90_000
# The last ten whole minutes, and the one under way.
_RING = USAGE_MINUTES + 1


class RecentUsage(Columns):
    """What each GPU has done since it was last reallocated."""

    since_ms = Column(np.int64)
    # A free GPU's windows that began before this may include the work of its last run.
    freed_ms = Column(np.int64)
    measured_ms = Column(np.int64, -1)
    idle_since_ms = Column(np.int64, -1)
    memory_total_mib = Column(np.float32, np.nan)
    memory_used_mib = Column(np.float32, np.nan)
    temperature_c = Column(np.float32, np.nan)
    power_w = Column(np.float32, np.nan)
    sm_clock_mhz = Column(np.float32, np.nan)
    power_limit_w = Column(np.float32, np.nan)
    # Utilisation and SM activity in the minute under way.
    sums = Column(np.float32, 0, 2)
    counts = Column(np.float32, 0, 2)
    utilization_pct = Column(np.float32, np.nan, _RING)
    sm_activity_pct = Column(np.float32, np.nan, _RING)

    def follow(self, placement: Placement, now_ms: int) -> None:
        """Resets the GPUs that have been reallocated."""
        self.grow(placement.capacity)
        if len(moved := where_true(self.since_ms != placement.since_ms)):
            self.reset(moved)
            self.since_ms[moved] = placement.since_ms[moved]
            self.freed_ms[moved] = np.where(placement.run[moved] < 0, now_ms, 0)

    def add(self, window: Window, for_store: bool) -> None:
        """Detectors ask only which GPUs are idle, and whether that is known."""
        now, end_ms = window.readings, window.end_ms
        measured = (now.first_ms >= self.freed_ms) & now.was_read
        quiet = measured & now.idle & window.allocated
        if np.count_nonzero(self.idle_since_ms >= 0):
            self.idle_since_ms[(measured & ~quiet) | ~self.is_fresh(window.node_status, end_ms)] = -1
        if np.count_nonzero(quiet):
            starting = quiet & (self.idle_since_ms < 0)
            self.idle_since_ms[starting] = now.first_ms[starting]
        self.measured_ms[measured] = end_ms
        if (end_ms - 1) // MINUTE_MS > (window.previous_end_ms - 1) // MINUTE_MS:
            self.sums[:] = self.counts[:] = 0
        values = np.array([now.utilization_pct, now.sm_activity_pct]).T
        known = measured[:, None] & (values == values)
        self.counts[:] += known
        if for_store:
            np.add(self.sums, values, out=self.sums, where=known)
            self._keep_readings(window, measured)

    def _keep_readings(self, window: Window, measured: Bools) -> None:
        now, end_ms = window.readings, window.end_ms
        np.copyto(self.memory_total_mib, now.memory_total_mib, where=measured)
        np.copyto(self.memory_used_mib, now.memory_peak_mib, where=measured)
        np.copyto(self.temperature_c, now.temperature_c, where=measured)
        np.copyto(self.power_w, now.power_w, where=measured)
        np.copyto(self.sm_clock_mhz, now.clock_mhz, where=measured)
        np.copyto(self.power_limit_w, now.power_limit_w, where=measured)
        means = self.sums / np.where(self.counts, self.counts, np.nan)
        for ring, own in zip((self.utilization_pct, self.sm_activity_pct), means.T, strict=True):
            # The ring would keep the lower of the minute's two means.
            ring[:, (end_ms - 1) // MINUTE_MS % _RING] = np.nan
            write_ring(ring, MINUTE_MS, window.previous_end_ms, end_ms, own)

    def is_fresh(self, node_status: NodeStatus, at_ms: int) -> Bools:
        """Whether each GPU's last reading is still fresh at `at_ms`."""
        fresh: Bools = at_ms - self.measured_ms <= np.fmax(
            _FRESH_INTERVALS * node_status.interval_ms, _FRESH_MS
        )
        return fresh


class UsageTracker:
    def __init__(
        self, fleet: Fleet, cluster_cache: ClusterCache, status_tracker: NodeStatusTracker, for_store: bool
    ) -> None:
        self.recent = RecentUsage()
        self._fleet = fleet
        self._cluster_cache = cluster_cache
        self._status_tracker = status_tracker
        self._for_store = for_store
        self._packed_until_ms = 0
        fleet.growing_columns.append(self.recent)

    def step(self, window: Window, now_ms: int) -> None:
        self.recent.follow(window.placement, now_ms)
        self.recent.add(window, self._for_store)

    def add_slices(self, node: Node, time_ms: int) -> None:
        if not self._for_store:
            return
        by_gpu: dict[str, list[Slice]] = defaultdict(list)
        for each in node.last_samples.slices:
            by_gpu[each.gpu].append(each)
        fresh_for_ms = _fresh_for_ms(node)
        for gpu in node.gpus.values():
            if slices := by_gpu.get(gpu.info.id):
                gpu.slice_minutes = sampled(
                    gpu.slice_minutes or {}, slices, gpu.shares, time_ms, fresh_for_ms
                )

    def idle_slots(self, since_ms: int, at_ms: int) -> set[int]:
        """The allocated GPUs that have been idle from `since_ms` to `at_ms`."""
        recent, placed = self.recent, self._fleet.placement
        recent.grow(placed.capacity)
        idle = (recent.idle_since_ms >= 0) & (recent.idle_since_ms <= since_ms)
        idle &= (recent.since_ms == placed.since_ms) & recent.is_fresh(
            self._status_tracker.node_status, at_ms
        )
        return set(where_true(idle).tolist())

    def knows_utilization(self, slots: list[int], at_ms: int) -> bool:
        recent = self.recent
        recent.grow(self._fleet.placement.capacity)
        return bool(
            (recent.is_fresh(self._status_tracker.node_status, at_ms) & (recent.counts[:, 0] > 0))[
                slots
            ].all()
        )

    def take(self, now_ms: int, evaluated_until_ms: int, closed_until_ms: int) -> PackedUsage | None:
        """The present state, if a minute has closed since the last call. Minutes between cost nothing."""
        end_ms = closed_until_ms // MINUTE_MS * MINUTE_MS
        if end_ms <= self._packed_until_ms or not evaluated_until_ms:
            return None
        self._packed_until_ms = end_ms
        recent, fleet, node_status = self.recent, self._fleet, self._status_tracker.refresh()
        placed = fleet.placement
        recent.grow(placed.capacity)
        # `follow` must wait for the next window, or what is kept would depend on when we were asked.
        same = recent.since_ms == placed.since_ms
        is_fresh = same & recent.is_fresh(node_status, closed_until_ms)

        def minutes(ring: Floats) -> bytes:
            return _tenths(ring, same, evaluated_until_ms, end_ms)

        def present(values: Floats) -> bytes:
            return np.where(is_fresh, values, np.nan).astype("<f4").tobytes()

        total_mib = np.where(
            np.isnan(recent.memory_total_mib), node_status.model_memory_mib, recent.memory_total_mib
        )
        columns = UsageColumns(
            end_ms,
            [
                fleet.entries_by_node.get(name) or self._pack_entries(node)
                for name, node in fleet.nodes.items()
            ],
            {
                name: node.last_samples.slices
                for name, node in fleet.nodes.items()
                if node.last_samples.slices
            },
            minutes(recent.utilization_pct),
            minutes(recent.sm_activity_pct),
            node_status.sliced.tobytes(),
            node_status.bindings_known.tobytes(),
            np.where(placed.run >= 0, placed.since_ms, -1).astype("<i8").tobytes(),
            np.nan_to_num(node_status.heard_ms, nan=-1).astype("<i8").tobytes(),
            np.where(same, recent.measured_ms, -1).astype("<i8").tobytes(),
            np.where(is_fresh, recent.idle_since_ms, -1).astype("<i8").tobytes(),
            total_mib.astype("<f4").tobytes(),
            present(recent.memory_used_mib),
            present(recent.temperature_c),
            present(recent.power_w),
            sm_clock_mhz=present(recent.sm_clock_mhz),
            power_limit_w=present(recent.power_limit_w),
            processes={
                name: node.last_samples.processes
                for name, node in fleet.nodes.items()
                if node.last_samples.processes
            },
            slice_tenths={
                gpu.slot: [
                    own.packed(instance, end_ms, closed_until_ms - _fresh_for_ms(node))
                    for instance, own in gpu.slice_minutes.items()
                ]
                for node in fleet.nodes.values()
                if node.last_samples.slices
                for gpu in node.gpus.values()
                if gpu.slice_minutes
            },
            nodes_by_metrics=_nodes_by_metrics(fleet),
        )
        return PackedUsage(now_ms, bytes(cramjam.zstd.compress(msgspec.msgpack.encode(columns), level=1)))

    def _pack_entries(self, node: Node) -> msgspec.Raw:
        pods = {
            clean_name(each.run): pod.name
            if (pod := self._cluster_cache.pod_of(each))
            else clean_name(each.pod)
            for each in node.bindings or ()
        }
        entries = [
            GpuEntry(
                gpu.slot,
                gpu.info.id,
                gpu.info.index,
                gpu.model or node.info.model,
                gpu.info.nvlink_domain or "",
                tuple(
                    AllocatedShare(
                        *(
                            allocation.namespace,
                            allocation.workload,
                            allocation.run,
                            pods.get(allocation.origin, ""),
                        ),
                        *(share, allocation.team, allocation.workload_class, instances),
                    )
                    for allocation, share, instances, _ in gpu.shares
                ),
                node.info.pool,
                node.info.capacity,
            )
            for gpu in sorted(node.gpus.values(), key=lambda gpu: gpu.order)
        ]
        packed = self._fleet.entries_by_node[node.name] = msgspec.Raw(
            msgspec.msgpack.encode((node.name, entries))
        )
        return packed


def _nodes_by_metrics(fleet: Fleet) -> list[tuple[tuple[str, ...], list[str]]]:
    found = defaultdict(list)
    for name, node in fleet.nodes.items():
        found[node.last_samples.metrics].append(name)
    return list(found.items())


def _fresh_for_ms(node: Node) -> float:
    return max(_FRESH_INTERVALS * node.last_samples.interval_ms, _FRESH_MS)


def _tenths(ring: Floats, wanted: Bools, written_until_ms: int, end_ms: int) -> bytes:
    """The whole minutes up to `end_ms`, from a ring that may have been written to since, or not so far."""
    ahead = (written_until_ms - 1) // MINUTE_MS - (end_ms - 1) // MINUTE_MS
    cells = read_ring(ring, MINUTE_MS, written_until_ms, slice(None))[:, 1 - ahead : _RING - max(ahead, 0)]
    tenths = np.full((len(ring), USAGE_MINUTES), NO_TENTHS, "<u2")
    tenths[:, : cells.shape[1]] = np.fmin(cells * 10 + 0.5, NO_TENTHS)
    tenths[~wanted] = NO_TENTHS
    return tenths.tobytes()
