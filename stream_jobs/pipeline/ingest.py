"""Applies what collectors say: drops repeats and floods, and hands each event to those who need it."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from detectors.cluster import allocation_of, find_gpu
from detectors.events import (
    BacklogArrived,
    FaultLogged,
    InventoryChanged,
    ObjectChanged,
    Rebooted,
    StatusReported,
    XidLogged,
)
from detectors.hardware.logged_fault import LoggedFaults, subject_of
from detectors.hardware.xid.bursts import calls_for_more
from detectors.hardware.xid.detector import Xids
from detectors.registry import BY_KIND
from schemas.clock import MINUTE_MS
from schemas.cluster import ClusterNode, ClusterState, Pod
from schemas.events import (
    Bindings,
    Boot,
    Inventory,
    LoggedFault,
    LogLine,
    Message,
    Record,
    Samples,
    Status,
    Xid,
)
from schemas.incidents import Severity
from stream_jobs.pipeline import snapshot
from stream_jobs.pipeline.accounting.ledger import Ledger
from stream_jobs.pipeline.accounting.usage import UsageTracker
from stream_jobs.pipeline.clock.event_time import AGE_ERROR_MS, event_time_ms
from stream_jobs.pipeline.detection import Detection
from stream_jobs.pipeline.fleet.allocations import Allocator
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.inventories import Inventories
from stream_jobs.pipeline.fleet.limits import (
    MAX_NODES,
    MAX_SAMPLES_PER_WINDOW,
    REPORTS,
    OverLimitError,
)
from stream_jobs.pipeline.fleet.node_status import NodeStatusTracker
from stream_jobs.pipeline.fleet.state import Fleet, Node, is_new
from stream_jobs.pipeline.incidents.index import Index
from stream_jobs.pipeline.windows.buffer import WindowBuffer

# A sample speaks for the time since the last one, unless this much is missing in between.
_MAX_GAP_INTERVALS, _MAX_GAP_MS = 2.5, MINUTE_MS
_BREAKING_KINDS = [kind for kind, detector in BY_KIND.items() if detector.breaks_gpus]


def is_unbroken(gap_ms: float, interval_ms: int) -> bool:
    return gap_ms <= _MAX_GAP_MS or gap_ms <= _MAX_GAP_INTERVALS * interval_ms


@dataclass
class Ingest:
    window_ms: int
    dropped: Counter[str]
    clock: snapshot.Clock
    fleet: Fleet
    cluster_cache: ClusterCache
    status_tracker: NodeStatusTracker
    buffer: WindowBuffer
    ledger: Ledger
    inventories: Inventories
    allocator: Allocator
    index: Index
    detection: Detection
    usage: UsageTracker

    def take(self, record: Record, name: str) -> None:
        message = record.message
        try:
            node = self._node(name)
            if is_new(node.last_seqs, message.collector_run, message.seq):
                self._apply(node, message, event_time_ms(record))
            else:
                self.dropped["repeated"] += 1
        except OverLimitError as limit:
            self.dropped[str(limit)] += 1

    def mark_broken(self, also_on: Iterable[str] = ()) -> None:
        """Tells the ledger which GPUs have a critical fault, on the nodes whose incidents have changed."""
        changed, self.index.changed_nodes = self.index.changed_nodes.union(also_on), set()
        for node in filter(None, map(self.fleet.nodes.get, changed)):
            incidents = (each for kind in _BREAKING_KINDS for each in self.index.firing_on(kind, node.name))
            refs = (
                ref for each in incidents if each.severity is Severity.CRITICAL for ref in each.faulty_gpus
            )
            self.allocator.set_broken(node, {gpu.slot for ref in refs if (gpu := find_gpu(node, ref))})

    def _node(self, name: str) -> Node:
        now_ms, nodes = self.clock.now_ms, self.fleet.nodes
        if (node := nodes.get(name)) is None:
            if len(nodes) >= MAX_NODES:
                raise OverLimitError(f"more than {MAX_NODES:,} nodes in a cluster")
            node = nodes[name] = Node(name, now_ms, now_ms - self.clock.silent_ms, now_ms)
            self.fleet.expect_departure(node)
            self.allocator.place(node)
        node.seen_ms = now_ms - self.clock.silent_ms
        return node

    def _apply(self, node: Node, message: Message, time_ms: int) -> None:
        event = message.event
        if isinstance(event, Samples):
            self._add_samples(node, event, time_ms)
            return
        if not isinstance(event, LogLine):
            level = type(event).__name__
            if time_ms < node.reported_ms.get(level, 0) - AGE_ERROR_MS:
                self.dropped["overtaken by a newer statement"] += 1
                return
            node.reported_ms[level] = time_ms
            if time_ms < node.watched_since_ms:
                node.watched_since_ms = time_ms
                self.detection.dispatch(BacklogArrived(self.clock.now_ms, node))
        elif (
            event.boot_id
            and event.log_seq is not None
            and not is_new(node.last_log_seqs, event.boot_id, event.log_seq)
        ):
            self.dropped["repeated"] += 1
            return
        # A log file, which has no monotonic clock, may hold any number of lines under one time.
        node.has_collector |= message.mono_ms is not None
        flooding = message.mono_ms is not None and not node.reports.spend(1, time_ms, *REPORTS)
        if flooding and not (isinstance(event, LogLine) and self._is_urgent(node, event)):
            raise OverLimitError("a node sends Xids and statements too fast")
        match event:
            case Bindings():
                self.allocator.apply_bindings(node, event.bindings, time_ms)
            case Status():
                if self.cluster_cache.note_status(event):
                    self.status_tracker.touch(node.name)
                self.detection.dispatch(StatusReported(self.clock.now_ms, node))
            case Inventory():
                changed = self.allocator.apply_inventory(node, event, time_ms)
                self.inventories.note(node, time_ms, changed)
                if not changed:
                    return
                self.detection.dispatch(InventoryChanged(time_ms, node))
                self.mark_broken([node.name])
            case Boot():
                if node.boot_id == event.boot_id:
                    return
                node.boot_id, node.booted_ms = event.boot_id, time_ms if node.boot_id else None
                self.detection.dispatch(Rebooted(time_ms, node))
            case Xid():
                culprit = (
                    allocation_of(event.binding, self.cluster_cache.pod_of(event.binding))
                    if event.binding
                    else None
                )
                self.detection.dispatch(
                    XidLogged(self.clock.now_ms, node, event, time_ms, message.seq, culprit)
                )
            case LoggedFault():
                self.detection.dispatch(FaultLogged(self.clock.now_ms, node, event, time_ms, message.seq))

    def _is_urgent(self, node: Node, line: LogLine) -> bool:
        """Whether it says what no flood may hide."""
        if isinstance(line, Xid):
            return calls_for_more(line, self.index.firing_on(Xids.kind, node.name))
        return not line.over and subject_of(node.name, line) not in self.index.firing(LoggedFaults.kind)

    def apply_cluster_state(self, event: ClusterState) -> None:
        for before, after in self.cluster_cache.apply(event):
            found = after or before
            self.detection.dispatch(ObjectChanged(self.clock.now_ms, before, after))
            if isinstance(found, ClusterNode) and (node := self.fleet.nodes.get(found.name)):
                node.left_cluster = after is None
                self.fleet.expect_departure(node)
                self.allocator.place(node)
                self.status_tracker.touch(node.name)
            elif isinstance(after, Pod) and (node := self.fleet.nodes.get(after.node)) and node.bindings:
                with contextlib.suppress(OverLimitError):
                    self.allocator.apply_bindings(node, node.bindings, self.clock.now_ms)

    def _add_samples(self, node: Node, event: Samples, time_ms: int) -> None:
        layout, sampled_ms = self.allocator.layout(node, event), node.sampled_ms
        self.status_tracker.hear(node, event, self.clock.now_ms, time_ms)
        if event.slices:
            self.usage.hear_slices(node, time_ms)
        covered_ms = 0
        if sampled_ms is None or time_ms > sampled_ms:
            gap_ms, node.sampled_ms = 0 if sampled_ms is None else time_ms - sampled_ms, time_ms
            covered_ms = gap_ms if is_unbroken(gap_ms, event.interval_ms) else event.interval_ms
        values = layout.shape.pack(event.values)
        self.ledger.book(node, layout, values, time_ms, covered_ms)

        window = time_ms // self.window_ms
        node.buffered_samples = node.buffered_samples + 1 if window == node.buffered_window else 1
        node.buffered_window = window
        if time_ms < self.clock.closed_until_ms:
            self.dropped["too late to judge"] += 1
        elif node.buffered_samples > MAX_SAMPLES_PER_WINDOW:
            self.dropped[f"more than {MAX_SAMPLES_PER_WINDOW:,} samples from a node in a window"] += 1
        else:
            self.buffer.add(layout.shape.metrics, time_ms, covered_ms, layout.slots, values)
            if layout.absent:
                self.buffer.add((), time_ms, covered_ms, layout.absent, b"")
