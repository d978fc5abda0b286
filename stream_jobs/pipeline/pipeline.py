"""Takes records in log order, keeps the log's clock, and closes windows as that clock passes them."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from detectors.baselines import Baselines
from detectors.columns import Columns
from detectors.registry import DETECTORS
from detectors.window import History, Placement, Window
from schemas.clock import MINUTE_MS
from schemas.cluster import ClusterState, FleetObject
from schemas.events import (
    METRICS,
    Record,
    RecordingEnded,
)
from schemas.incidents import Incident
from schemas.store import Baseline, Output
from stream_jobs.pipeline import snapshot
from stream_jobs.pipeline.attribution import Attribution
from stream_jobs.pipeline.coverage import Coverage, count_gpus
from stream_jobs.pipeline.crash_loops import CrashLoops
from stream_jobs.pipeline.directory import Directory
from stream_jobs.pipeline.fleet import Fleet, Node, is_new
from stream_jobs.pipeline.incidents.tracker import IncidentBook
from stream_jobs.pipeline.ingest import Intake
from stream_jobs.pipeline.inventories import Inventories
from stream_jobs.pipeline.ledger import NODE_GONE_MS, Ledger
from stream_jobs.pipeline.lifecycle import Lifecycle
from stream_jobs.pipeline.metric_history import MetricHistory
from stream_jobs.pipeline.offenders import Offenders
from stream_jobs.pipeline.overrides import Tuning
from stream_jobs.pipeline.reduction import reduce
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.staging import Staging
from stream_jobs.pipeline.stalls import Queues, Stalls
from stream_jobs.pipeline.surroundings import Surroundings
from stream_jobs.pipeline.unlisted import Unlisted
from stream_jobs.pipeline.use import Use
from stream_jobs.pipeline.xid_bursts import XidBursts

# How often the ledger is flushed, and open incidents get fresh figures.
_REFRESH_MS = 5 * MINUTE_MS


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
        for_store: bool = True,
    ) -> None:
        """Unless it is `for_store`, nothing is kept that only the dashboard would read."""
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
        self._use = Use(fleet, directory, around, for_store)
        self._metrics = MetricHistory(fleet) if for_store and settings.metric_history else None
        self._stalls = Stalls(fleet, directory, self._use, tuning, book)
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
        self._intake = Intake(
            self._window_ms,
            self.dropped,
            self._clock,
            fleet,
            directory,
            around,
            self._staging,
            self._ledger,
            self._inventories,
            self._attribution,
            book,
            self._bursts,
            self._loops,
            self._offenders,
            self._unlisted,
            self._stalls,
            self._use,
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
            self._intake.mark_broken()

    def _take(self, record: Record) -> None:
        message = record.message
        if isinstance(message.event, ClusterState):
            if is_new(self._clock.watcher_seqs, message.collector_run, message.seq):
                self._intake.apply_cluster_state(message.event)
                self._stalls.note_statement(record.time_ms - message.age_ms)
            return
        if isinstance(message.event, RecordingEnded):
            self._finish()
            return
        self._intake.take(record, message.event.node)

    def coverage(self, now_ms: int) -> Coverage:
        return count_gpus(self._fleet, self._directory, max(now_ms, self._clock.now_ms))

    @property
    def has_news(self) -> bool:
        """Whether the output holds something that people may be waiting to hear."""
        return bool(self._book.output.changes)

    def take_news(self) -> Output:
        """Leaves the ledger, the use and the history for later. A replay would bring them back."""
        output, kept = self.take_output(with_use=False), self._book.output
        kept.ledger, kept.cursors, kept.pool_changes = output.ledger, output.cursors, output.pool_changes
        output.ledger, output.cursors, output.pool_changes = [], {}, []
        return output

    def take_output(self, with_use: bool = True) -> Output:
        output, self._book.output = self._book.output, Output()
        output.objects = self._directory.take_changes()
        output.inventories = self._inventories.take()
        if with_use:
            clock = self._clock
            output.use = self._use.take(clock.now_ms, clock.judged_until_ms, clock.closed_until_ms)
            output.metric_steps = self._metrics.take() if self._metrics else []
        return output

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
        if self._metrics:
            self._metrics.close_until(closable_ms)
        self._book.catch_up(closable_ms, self._brewing)
        for tracker in (self._bursts, self._loops, self._offenders):
            tracker.expire(closable_ms)
        self._stalls.step(closable_ms)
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
        self.baselines.peaks.learn(window)
        self._use.step(window, clock.now_ms)
        if self._metrics:
            self._metrics.add(window)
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
        if self._metrics:
            self._metrics.close()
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
        sections["queues"] = snapshot.to_section(self._stalls.state)
        sections |= self._metrics.save() if self._metrics else {}
        return snapshot.pack(
            {"core": snapshot.to_section(saved), "staging": self._staging.export(), **sections}
        )

    def restore(self, saved_bytes: bytes) -> list[str]:
        """Load a snapshot into a new pipeline. Returns the sections that didn't fit and start cold."""
        sections = snapshot.unpack(saved_bytes)
        if (saved := snapshot.from_section(sections["core"], snapshot.Core)) is None:
            return ["all"]
        self._clock = self._intake.clock = saved.clock
        self._fleet.restore(saved.nodes)
        self._attribution.grow(saved.capacity)
        for gpu in self._fleet.by_slot.values():
            self._attribution.seat(gpu)
        self._loops.failures = saved.failures
        self._stalls.state = snapshot.from_section(sections["queues"], Queues) or Queues()
        self._load(saved.incidents, saved.objects)
        if self._metrics:
            self._metrics.restore(sections)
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
        self._inventories = self._intake.inventories = Inventories()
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
        self._intake.mark_broken(self._fleet.nodes)
