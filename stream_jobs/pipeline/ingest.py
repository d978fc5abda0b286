"""Hands each event from a collector to the parts that need it."""

import contextlib

from detectors.cluster import allocation_of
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
from schemas.cluster import ClusterNode, ClusterState, FleetObject, Pod
from schemas.events import (
    Bindings,
    Boot,
    Inventory,
    LogLine,
    Message,
    Record,
    SampleBlock,
    Samples,
    Status,
    Xid,
    is_relay,
)
from stream_jobs.pipeline.accounting.accounting import Accounting
from stream_jobs.pipeline.clock.event_time import event_time_ms
from stream_jobs.pipeline.detection import Detection
from stream_jobs.pipeline.fleet.allocations import Allocator
from stream_jobs.pipeline.fleet.limits import (
    DroppedError,
)
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.fleet.state import Node
from stream_jobs.pipeline.snapshot import Clock
from stream_jobs.pipeline.windows.windows import Windows

_TOO_FAST = "a node sends Xids and statements too fast"


class Ingest:
    """Its methods raise DroppedError for an event that isn't accepted."""

    def __init__(
        self,
        model: ClusterModel,
        windows: Windows,
        accounting: Accounting,
        allocator: Allocator,
        detection: Detection,
    ) -> None:
        self._model = model
        self._windows = windows
        self._accounting = accounting
        self._allocator = allocator
        self._detection = detection

    def apply(self, node: Node, record: Record, clock: Clock) -> None:
        message, event = record.message, record.message.event
        new_seqs = node.admission.admit_message(message.collector_run, message.seq)
        time_ms = event_time_ms(record)
        if isinstance(event, SampleBlock):
            self._add_block(node, event, new_seqs, time_ms, clock)
        elif isinstance(event, Samples):
            self._add_readings(node, event.as_block(), time_ms, clock)
        elif isinstance(event, LogLine):
            self._add_log_line(node, event, message, time_ms, clock.now_ms)
        else:
            self._apply_state(node, message, time_ms, clock.now_ms)

    def _add_block(self, node: Node, block: SampleBlock, new_seqs: int, time_ms: int, clock: Clock) -> None:
        window_ms, first_ms = self._windows.length_ms, time_ms - block.ages_ms[0]
        if block.batch_ms and window_ms % block.batch_ms:
            clock.batches_seen_ms[block.batch_ms] = clock.now_ms
        if (
            new_seqs >= len(block.ages_ms)
            and first_ms // window_ms == time_ms // window_ms
            and first_ms > (node.last_samples.taken_ms or 0)
        ):
            self._add_readings(node, block, time_ms, clock)
            return
        dropped = None
        for age_ms, reading in list(block.split())[-new_seqs:]:
            try:
                self._add_readings(node, reading, max(time_ms - age_ms, 0), clock)
            except DroppedError as error:
                dropped = error
        if dropped:
            raise dropped

    def _add_readings(self, node: Node, block: SampleBlock, time_ms: int, clock: Clock) -> None:
        """Several must be of one window, and later than any before them."""
        layout, last, buffer = self._allocator.layout(node, block), node.last_samples, self._windows.buffer
        if last.update(block, clock.now_ms, time_ms):
            self._model.status.touch(node.name)
        last.metrics = layout.metrics
        if block.slices:
            self._accounting.usage.add_slices(node, time_ms)
        times_ms = [time_ms - age_ms for age_ms in block.ages_ms]
        from_ms = times_ms[0] - last.advance(times_ms[0], time_ms)
        is_late = time_ms < clock.closed_until_ms
        self._accounting.ledger.book(node, layout, block.values, from_ms, times_ms, is_late)
        node.admission.admit_samples(time_ms // self._windows.length_ms, len(times_ms), is_late)
        buffer.add(layout.metrics, from_ms, times_ms, layout.slots, block.values)
        if layout.absent:
            buffer.add((), from_ms, times_ms, layout.absent, b"")

    def _add_log_line(self, node: Node, line: LogLine, message: Message, time_ms: int, now_ms: int) -> None:
        node.admission.admit_log_line(line)
        if _is_flooding(node, message, time_ms) and not self._is_urgent(node, line):
            raise DroppedError(_TOO_FAST)
        if isinstance(line, Xid):
            binding = line.binding
            culprit = allocation_of(binding, self._model.cache.pod_of(binding)) if binding else None
            self._detection.dispatch(XidLogged(now_ms, node, line, time_ms, message.seq, culprit))
        else:
            self._detection.dispatch(FaultLogged(now_ms, node, line, time_ms, message.seq))

    def _is_urgent(self, node: Node, line: LogLine) -> bool:
        """Whether the line is so important that the rate limit must let it through."""
        index = self._detection.index
        if isinstance(line, Xid):
            return calls_for_more(line, index.firing_on(Xids.kind, node.name))
        return not line.over and subject_of(node.name, line) not in index.firing(LoggedFaults.kind)

    def _apply_state(self, node: Node, message: Message, time_ms: int, now_ms: int) -> None:
        event, dispatch = message.event, self._detection.dispatch
        node.admission.admit_state(type(event).__name__, time_ms)
        if time_ms < node.watched_since_ms:
            node.watched_since_ms = time_ms
            dispatch(BacklogArrived(now_ms, node))
        if _is_flooding(node, message, time_ms):
            raise DroppedError(_TOO_FAST)
        match event:
            case Bindings():
                self._allocator.apply_bindings(node, event.bindings, time_ms)
            case Status():
                if self._model.cache.note_status(event):
                    self._model.status.touch(node.name)
                dispatch(StatusReported(now_ms, node))
            case Inventory():
                node.is_relayed = is_relay(message.collector_run)
                changed = self._allocator.apply_inventory(node, event, time_ms)
                self._model.inventories.note(node, time_ms, changed)
                if changed:
                    dispatch(InventoryChanged(time_ms, node))
                    self._allocator.mark_broken([node.name])
            case Boot() if node.boot_id != event.boot_id:
                node.boot_id, node.booted_ms = event.boot_id, time_ms if node.boot_id else None
                dispatch(Rebooted(time_ms, node))

    def apply_cluster_state(
        self, event: ClusterState, now_ms: int
    ) -> list[tuple[FleetObject | None, FleetObject | None]]:
        """Returns each object that changed, before and after."""
        fleet, jobs_changed_on = self._model.fleet, set[str]()
        for before, after in (changes := self._model.cache.apply(event)):
            found = after or before
            self._detection.dispatch(ObjectChanged(now_ms, before, after))
            if isinstance(found, ClusterNode) and (node := fleet.nodes.get(found.name)):
                node.left_cluster = after is None
                fleet.expect_departure(node)
                self._allocator.update_node_info(node)
                self._model.status.touch(node.name)
                if isinstance(before, ClusterNode) and isinstance(after, ClusterNode):
                    self._detection.follow_node(before, after, now_ms)
            elif isinstance(found, Pod) and found.slurm:
                jobs_changed_on.update(each.node for each in (before, after) if isinstance(each, Pod))
            elif isinstance(after, Pod) and (node := fleet.nodes.get(after.node)) and node.bindings:
                with contextlib.suppress(DroppedError):
                    self._allocator.apply_bindings(node, node.bindings, now_ms)
        for node in filter(None, map(fleet.nodes.get, sorted(jobs_changed_on))):
            if node.bindings is not None:
                with contextlib.suppress(DroppedError):
                    self._allocator.apply_bindings(node, node.bindings, now_ms)
        return changes


def _is_flooding(node: Node, message: Message, time_ms: int) -> bool:
    """A log file, which has no monotonic clock, may hold any number of lines under one time."""
    if message.mono_ms is None:
        return False
    node.has_collector = True
    return node.admission.is_flooding(time_ms)
