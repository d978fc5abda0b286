"""Takes records in log order, keeps the log's clock, and closes windows as that clock passes them."""

import contextlib
from collections import Counter
from collections.abc import Iterable

import numpy as np

from detectors.baselines import Baselines
from detectors.columns import Columns
from detectors.window import History, Placement, Window
from schemas.clock import MINUTE_MS
from schemas.cluster import ClusterNode, ClusterState, FleetObject, Pod
from schemas.events import (
    METRICS,
    Bindings,
    Boot,
    Inventory,
    Message,
    Record,
    RecordingEnded,
    Samples,
    Status,
    Xid,
)
from schemas.incidents import Incident
from schemas.store import Baseline, Output
from stream_jobs.pipeline import snapshot
from stream_jobs.pipeline.attribution import Attribution
from stream_jobs.pipeline.book import IncidentBook
from stream_jobs.pipeline.coverage import Coverage, count_gpus
from stream_jobs.pipeline.crash_loops import CrashLoops
from stream_jobs.pipeline.directory import Directory
from stream_jobs.pipeline.event_time import AGE_ERROR_MS, event_time_ms
from stream_jobs.pipeline.fleet import Fleet, Node, is_new
from stream_jobs.pipeline.holders import holder_of
from stream_jobs.pipeline.inventories import Inventories
from stream_jobs.pipeline.ledger import NODE_GONE_MS, Ledger
from stream_jobs.pipeline.lifecycle import Lifecycle
from stream_jobs.pipeline.limits import (
    MAX_NODES,
    MAX_SAMPLES_PER_WINDOW,
    STATEMENTS,
    OverLimitError,
)
from stream_jobs.pipeline.offenders import Offenders
from stream_jobs.pipeline.reduction import reduce
from stream_jobs.pipeline.registry import DETECTORS
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.staging import Staging
from stream_jobs.pipeline.surroundings import Surroundings
from stream_jobs.pipeline.tuning import Tuning
from stream_jobs.pipeline.unlisted import Unlisted
from stream_jobs.pipeline.use import Use
from stream_jobs.pipeline.xid_bursts import XidBursts

# How often the ledger is flushed, and open incidents get fresh figures.
_REFRESH_MS = 5 * MINUTE_MS
# A sample speaks for the time since the last one, unless this much is missing in between.
_MAX_GAP_INTERVALS, _MAX_GAP_MS = 2.5, MINUTE_MS


def _is_gone(node: Node, now_ms: int) -> bool:
    """A node that Kubernetes has dropped still gets a few minutes to drain its spool."""
    return now_ms - node.seen_ms > (_REFRESH_MS if node.left_cluster else NODE_GONE_MS)


class Pipeline:
    def __init__(
        self,
        cluster: str,
        settings: DetectionSettings,
        cursors: dict[str, int] | None = None,
        baselines: Iterable[Baseline] = (),
    ) -> None:
        self.dropped: Counter[str] = Counter()
        self.baselines = Baselines(baselines)
        self._settings = settings
        self._window_ms = settings.window_s * 1000
        self._clock = snapshot.Clock()
        self._history = History()
        self._staging = Staging(self._window_ms)
        self._ledger = Ledger(cursors or {})
        self._directory = directory = Directory()
        self._inventories = Inventories()
        self._fleet = fleet = Fleet(Placement(), self.baselines)
        self._around = around = Surroundings(fleet, directory, settings.booting_s)
        self._book = book = IncidentBook(cluster, settings, fleet, around)
        tuning = Tuning(cluster, settings)
        self._lifecycles = [Lifecycle(detector(), fleet, around, tuning, book) for detector in DETECTORS]
        self._bursts = XidBursts(fleet, tuning, book)
        self._loops = CrashLoops(fleet, tuning, book)
        self._offenders = Offenders(fleet, tuning, book)
        self._unlisted = Unlisted(directory, tuning, book)
        self._use = Use(fleet, directory, around)
        self._attribution = Attribution(
            fleet,
            directory,
            around,
            tuning,
            self._ledger,
            self._lifecycles,
            self._loops,
            self._history,
            self._staging,
        )

    def feed(self, record: Record) -> None:
        if record.time_ms > self._clock.now_ms:
            self._advance(record.time_ms)
        self._take(record)
        if self._book.has_drafts:
            self._publish(self._clock.now_ms)

    def _publish(self, at_ms: int) -> None:
        if self._book.has_drafts:
            for draft in self._book.affirmed():
                self._offenders.note(draft, at_ms)
            for incident in self._book.publish():
                self._offenders.pardon(incident)
            self._mark_broken()

    def _mark_broken(self, also_on: Iterable[str] = ()) -> None:
        for node in filter(None, map(self._fleet.nodes.get, self._book.take_changed_nodes().union(also_on))):
            self._attribution.set_broken(node, self._bursts.broken_slots(node))

    def _take(self, record: Record) -> None:
        message = record.message
        if isinstance(message.event, ClusterState):
            if is_new(self._clock.watcher_seqs, message.collector_run, message.seq):
                self._apply_cluster_state(message.event)
            return
        if isinstance(message.event, RecordingEnded):
            self._finish()
            return
        try:
            node = self._node(message.event.node)
            if is_new(node.last_seqs, message.collector_run, message.seq):
                self._apply(node, message, event_time_ms(node, record))
            else:
                self.dropped["repeated"] += 1
        except OverLimitError as limit:
            self.dropped[str(limit)] += 1

    def coverage(self, now_ms: int) -> Coverage:
        return count_gpus(self._fleet, self._directory, max(now_ms, self._clock.now_ms))

    @property
    def has_news(self) -> bool:
        """Whether the output holds something that people may be waiting to hear."""
        return bool(self._book.output.changes)

    def take_output(self, with_use: bool = True) -> Output:
        output, self._book.output = self._book.output, Output()
        output.objects = self._directory.take_changes()
        output.inventories = self._inventories.take()
        if with_use:
            clock = self._clock
            output.use = self._use.take(clock.now_ms, clock.judged_until_ms, clock.closed_until_ms)
        return output

    def _node(self, name: str) -> Node:
        now_ms, nodes = self._clock.now_ms, self._fleet.nodes
        if (node := nodes.get(name)) is None:
            if len(nodes) >= MAX_NODES:
                raise OverLimitError(f"more than {MAX_NODES:,} nodes in a cluster")
            node = nodes[name] = Node(name, now_ms, now_ms)
            self._attribution.place(node)
        node.seen_ms = now_ms
        return node

    def _apply(self, node: Node, message: Message, time_ms: int) -> None:
        event = message.event
        if isinstance(event, Samples):
            self._add_samples(node, event, time_ms)
            return
        if not isinstance(event, Xid):
            level = type(event).__name__
            if time_ms < node.stated_ms.get(level, 0) - AGE_ERROR_MS:
                self.dropped["overtaken by a newer statement"] += 1
                return
            node.stated_ms[level] = time_ms
        elif (
            event.boot_id
            and event.log_seq is not None
            and not is_new(node.last_log_seqs, event.boot_id, event.log_seq)
        ):
            self.dropped["repeated"] += 1
            return
        # A log file, which has no monotonic clock, may hold any number of lines under one time.
        flooding = message.mono_ms is not None and not node.statements.spend(1, time_ms, *STATEMENTS)
        if flooding and not (isinstance(event, Xid) and self._bursts.would_be_news(node, event)):
            raise OverLimitError("a node sends Xids and statements too fast")
        match event:
            case Bindings():
                self._attribution.apply_bindings(node, event.bindings, time_ms)
            case Status():
                if self._directory.note_status(event):
                    self._around.touch(node.name)
                self._unlisted.note_status(node, self._clock.now_ms)
            case Inventory():
                changed = self._attribution.apply_inventory(node, event, time_ms)
                self._inventories.note(node, time_ms, changed)
                if not changed:
                    return
                self._bursts.inventory_changed(node, time_ms)
                self._offenders.inventory_changed(node, time_ms)
                self._mark_broken([node.name])
            case Boot():
                if node.boot_id == event.boot_id:
                    return
                node.boot_id, node.booted_ms = event.boot_id, time_ms if node.boot_id else None
                self._bursts.rebooted(node, time_ms)
            case Xid():
                culprit = (
                    holder_of(event.binding, self._directory.pod_of(event.binding)) if event.binding else None
                )
                self._bursts.observe(node, event, time_ms, self._clock.now_ms, message.seq, culprit)

    def _apply_cluster_state(self, event: ClusterState) -> None:
        for before, after in self._directory.apply(event):
            found = after or before
            if isinstance(before, Pod) and isinstance(after, Pod) and before.uid == after.uid:
                self._loops.pod_changed(before, after, self._clock.now_ms)
                self._offenders.pod_changed(before, after, self._clock.now_ms)
            if isinstance(found, ClusterNode) and (node := self._fleet.nodes.get(found.name)):
                node.left_cluster = after is None
                self._attribution.place(node)
                self._around.touch(node.name)
                self._fleet.rosters.pop(node.name, None)
            elif isinstance(after, Pod) and (node := self._fleet.nodes.get(after.node)) and node.bindings:
                with contextlib.suppress(OverLimitError):
                    self._attribution.apply_bindings(node, node.bindings, self._clock.now_ms)

    def _add_samples(self, node: Node, event: Samples, time_ms: int) -> None:
        layout, sampled_ms = self._attribution.layout(node, event), node.sampled_ms
        self._around.hear(node, event, self._clock.now_ms, time_ms)
        covered_ms = 0
        if sampled_ms is None or time_ms > sampled_ms:
            gap_ms, node.sampled_ms = 0 if sampled_ms is None else time_ms - sampled_ms, time_ms
            unbroken = gap_ms <= _MAX_GAP_MS or gap_ms <= _MAX_GAP_INTERVALS * event.interval_ms
            covered_ms = gap_ms if unbroken else event.interval_ms
        self._ledger.book(node, layout, event.values, time_ms, covered_ms)

        window = time_ms // self._window_ms
        node.staged_samples = node.staged_samples + 1 if window == node.staged_window else 1
        node.staged_window = window
        if time_ms < self._clock.closed_until_ms:
            self.dropped["too late to judge"] += 1
        elif node.staged_samples > MAX_SAMPLES_PER_WINDOW:
            self.dropped[f"more than {MAX_SAMPLES_PER_WINDOW:,} samples from a node in a window"] += 1
        else:
            shape = layout.shape
            self._staging.add(shape.metrics, time_ms, covered_ms, layout.slots, shape.pack(event.values))
            if layout.absent:
                self._staging.add((), time_ms, covered_ms, layout.absent, b"")

    def _advance(self, now_ms: int) -> None:
        clock = self._clock
        if (jump_ms := now_ms - clock.now_ms) > 2 * _REFRESH_MS:
            # When the whole log was silent, no one node's silence means anything.
            for node in self._fleet.nodes.values():
                node.seen_ms += jump_ms
        clock.now_ms = now_ms
        closable_ms = (now_ms - self._settings.lateness_s * 1000) // self._window_ms * self._window_ms
        if closable_ms <= clock.closed_until_ms:
            return
        for end_ms in self._staging.ends_ms():
            if end_ms <= closable_ms:
                self._judge(end_ms, refresh=end_ms // _REFRESH_MS > clock.judged_until_ms // _REFRESH_MS)
        self._book.catch_up(closable_ms, self._brewing)
        for tracker in (self._bursts, self._loops, self._offenders):
            tracker.expire(closable_ms)
        if closable_ms // _REFRESH_MS > clock.closed_until_ms // _REFRESH_MS:
            self._ledger.flush(self._book.output)
            self._forget_the_departed()
        clock.closed_until_ms = closable_ms
        self._publish(now_ms)

    def _judge(self, end_ms: int, refresh: bool) -> None:
        clock, placement = self._clock, self._fleet.placement
        readings = reduce(self._staging.take(end_ms), placement.since_ms)
        window = Window(
            end_ms,
            clock.judged_until_ms,
            self._settings.window_s,
            readings,
            placement,
            self._around.refresh(),
            self._history,
            waiting=np.zeros(placement.capacity, bool),
            leaked=np.zeros(placement.capacity, bool),
        )
        self._history.add(window)
        self._use.step(window, clock.now_ms)
        at_ms = min(end_ms, clock.now_ms)
        self._bursts.step(window, at_ms)
        self._loops.step(window, at_ms)
        for lifecycle in self._lifecycles:
            lifecycle.step(window, self.baselines, at_ms, refresh)
        self._publish(at_ms)
        clock.judged_until_ms = end_ms

    def _brewing(self, kind: str) -> set[str]:
        return {
            node for each in self._lifecycles if each.detector.kind == kind for node in each.brewing_nodes()
        }

    def _forget_the_departed(self) -> None:
        now_ms = self._clock.now_ms
        for node in [node for node in self._fleet.nodes.values() if _is_gone(node, now_ms)]:
            # A node that only ever sent Xids is silent when all is well.
            if node.sampled_ms is not None:
                self._bursts.end_all(node, now_ms, "node_removed")
            self._attribution.remove(list(node.gpus.values()), now_ms, "node_removed")
            self._unlisted.end(node, now_ms)
            self._offenders.end(node, now_ms, "node_removed")
            self._around.touch(node.name)
            self._ledger.end(node)
            self._inventories.end(node)
            self._directory.forget_status(node.name)
            self._fleet.forget(node.name)
            del self._fleet.nodes[node.name]
        self._attribution.remove_dropped(now_ms)
        placement = self._fleet.placement
        self.baselines.expire(now_ms, np.concatenate([placement.baseline, placement.class_baseline]))

    def _finish(self) -> None:
        for end_ms in self._staging.ends_ms():
            self._judge(end_ms, refresh=True)
            self._clock.closed_until_ms = end_ms
        for lifecycle in self._lifecycles:
            lifecycle.settle(self._clock.now_ms)
        self._publish(self._clock.now_ms)
        self._book.catch_up(self._clock.now_ms, None)
        self._ledger.flush(self._book.output)

    def _sections(self) -> dict[str, Columns]:
        sections: dict[str, Columns] = {f"history_{self._settings.window_s}s": self._history}
        sections["lives"] = self._loops.lives
        self._use.recent.grow(self._ledger.capacity)
        sections["use"] = self._use.recent
        for lifecycle in self._lifecycles:
            sections[lifecycle.detector.name()] = lifecycle.detector
            sections[f"{lifecycle.detector.name()}_holds"] = lifecycle.holds
        return sections

    def save(self) -> bytes:
        """A snapshot. The ledger is flushed with it, because a new owner replays from no further back."""
        self._ledger.drop_ended_cursors()
        self._ledger.flush(self._book.output)
        nodes = list(self._fleet.nodes.values())
        saved = snapshot.Core(
            METRICS,
            self._ledger.capacity,
            self._clock,
            nodes,
            self._book.all_open(),
            self._directory.all(),
            self._loops.failures,
        )
        sections = {name: columns.arrays() for name, columns in self._sections().items()}
        return snapshot.pack(
            {"core": snapshot.to_section(saved), "staging": self._staging.export(), **sections}
        )

    def restore(self, saved_bytes: bytes) -> list[str]:
        """Load a snapshot into a new pipeline. Returns the sections that didn't fit and start cold."""
        sections = snapshot.unpack(saved_bytes)
        if (saved := snapshot.from_section(sections["core"], snapshot.Core)) is None:
            return ["all"]
        self._clock = saved.clock
        self._fleet.restore(saved.nodes)
        self._attribution.grow(saved.capacity)
        for gpu in self._fleet.by_slot.values():
            self._attribution.seat(gpu)
        self._loops.failures = saved.failures
        self._load(saved.incidents, saved.objects)
        cold = [name for name, columns in self._sections().items() if not columns.restore(sections[name])]
        for lifecycle in self._lifecycles:
            if lifecycle.detector.name() in cold:
                # Its open incidents are then attached anew, which lets it recall them.
                lifecycle.holds.reset(np.arange(saved.capacity))
        if saved.metrics == METRICS and self._staging.restore(sections["staging"]):
            return cold
        return [*cold, "staging"]

    def resume(self, open_incidents: Iterable[Incident], objects: Iterable[FleetObject]) -> None:
        """End a replay that only warmed the detectors: from here on what is stored is the truth."""
        self._book.output.changes.clear()
        self._book.output.incidents.clear()
        self._inventories = Inventories()
        self._load(open_incidents, objects)
        for lifecycle in self._lifecycles:
            lifecycle.attach(self._clock.now_ms)
        self._publish(self._clock.now_ms)

    def _load(self, open_incidents: Iterable[Incident], objects: Iterable[FleetObject]) -> None:
        self._book.load(open_incidents)
        self._directory.load(objects)
        for node in self._fleet.nodes.values():
            self._around.touch(node.name)
            self._attribution.place(node)
        self._mark_broken(self._fleet.nodes)
