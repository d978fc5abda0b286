"""Takes records in log order, keeps the log's clock, and closes windows as that clock passes them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from detectors.arrays.state import Section, Stateful, from_section, to_section
from detectors.baselines.table import Baselines
from detectors.events import ClusterReported, Finished, NodeRemoved, Resumed, TimePassed
from detectors.window import History, Placement, Window
from schemas.clock import MINUTE_MS
from schemas.cluster import ClusterState, FleetObject
from schemas.events import Record, RecordingEnded
from schemas.incidents import Incident
from schemas.metrics import METRICS
from schemas.store import Baseline, Output
from stream_jobs.pipeline import snapshot
from stream_jobs.pipeline.accounting.ledger import Ledger
from stream_jobs.pipeline.accounting.metric_history import MetricHistory
from stream_jobs.pipeline.accounting.usage import UsageTracker
from stream_jobs.pipeline.detection import Detection
from stream_jobs.pipeline.detector_context import DetectorContext
from stream_jobs.pipeline.fleet.allocations import Allocator
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.coverage import Coverage, count_gpus
from stream_jobs.pipeline.fleet.inventories import Inventories
from stream_jobs.pipeline.fleet.node_status import NodeStatusTracker
from stream_jobs.pipeline.fleet.state import Fleet, is_new
from stream_jobs.pipeline.hosts.renaming import Renaming
from stream_jobs.pipeline.hosts.router import HostRouter
from stream_jobs.pipeline.incidents.index import Index
from stream_jobs.pipeline.incidents.publisher import BATCH_MS, Publisher
from stream_jobs.pipeline.incidents.tracker import Tracker
from stream_jobs.pipeline.ingest import Ingest
from stream_jobs.pipeline.overrides import Overrides
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.windows.aggregation import aggregate
from stream_jobs.pipeline.windows.buffer import WindowBuffer

# How often the ledger is flushed, and open incidents get fresh figures.
_REFRESH_MS = 5 * MINUTE_MS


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
        self._buffer = WindowBuffer(self._window_ms)
        self.ledger = Ledger(cursors or {})
        # The state of the clock that dates our records, which is saved and restored with our own.
        self.log_clock: Section = {}
        self._cluster_cache = cluster_cache = ClusterCache()
        self._inventories = Inventories()
        self._fleet = fleet = Fleet(Placement(), self.baselines)
        self._status_tracker = status_tracker = NodeStatusTracker(fleet, cluster_cache, settings.booting_s)
        self._usage = UsageTracker(fleet, cluster_cache, status_tracker, for_store)
        self._metrics = MetricHistory(fleet) if for_store and settings.metric_history else None
        index, overrides = Index(), Overrides(cluster, settings)
        view = DetectorContext(fleet, cluster_cache, status_tracker, self._usage, overrides, index)
        self._publisher = Publisher(index, fleet)
        self._tracker = Tracker(cluster, settings, index, self._publisher, view, status_tracker)
        self._detection = Detection(view, self._tracker)
        self._allocator = Allocator(
            fleet,
            cluster_cache,
            status_tracker,
            overrides,
            self.ledger,
            self._detection,
            self._history,
            self._buffer,
        )
        self._ingest = Ingest(
            self._window_ms,
            self.dropped,
            self._clock,
            fleet,
            cluster_cache,
            status_tracker,
            self._buffer,
            self.ledger,
            self._inventories,
            self._allocator,
            index,
            self._detection,
            self._usage,
        )
        nodes = fleet, cluster_cache, status_tracker, self.ledger, self._inventories
        renaming = Renaming(*nodes, self._allocator, self._detection, self._tracker)
        self._hosts = HostRouter(fleet, cluster_cache, self.dropped, self._ingest.take, renaming.rename)

    def feed(self, record: Record) -> None:
        if record.time_ms > self._clock.now_ms:
            self._advance(record.time_ms)
        self._take(record)
        if self._tracker.has_pending:
            self._publish(self._clock.now_ms)

    def _publish(self, at_ms: int) -> None:
        self._detection.publish(at_ms)
        self._ingest.mark_broken()

    def _take(self, record: Record) -> None:
        message = record.message
        if isinstance(message.event, ClusterState):
            if is_new(self._clock.watcher_seqs, message.collector_run, message.seq):
                self._ingest.apply_cluster_state(message.event)
                self._detection.dispatch(ClusterReported(record.time_ms - message.age_ms))
            return
        if isinstance(message.event, RecordingEnded):
            self._finish()
            return
        self._hosts.take(record, message.event.node, self._clock.now_ms)

    def recall_hosts(self, gpus_by_node: Mapping[str, Sequence[str]]) -> None:
        self._hosts.recall(gpus_by_node)

    def gpus_by_node(self) -> dict[str, list[str]]:
        nodes = self._fleet.nodes.values()
        return {node.name: [uuid for gpu in node.gpus.values() if (uuid := gpu.info.uuid)] for node in nodes}

    @property
    def now_ms(self) -> int:
        return self._clock.now_ms

    def open_state(self) -> tuple[list[Incident], list[FleetObject]]:
        """What another pipeline needs to `resume` from here."""
        return list(self._publisher.published.values()), self._cluster_cache.all()

    def coverage(self, now_ms: int) -> Coverage:
        return count_gpus(self._fleet, self._cluster_cache, max(now_ms, self._clock.now_ms))

    @property
    def has_news(self) -> bool:
        """Whether the output holds something that people may be waiting to hear."""
        return bool(self._publisher.output.changes)

    def take_news(self) -> Output:
        """Leaves the ledger, the use and the history for later. A replay would bring them back."""
        output, kept = self.take_output(with_usage=False), self._publisher.output
        kept.ledger, kept.cursors, kept.pool_changes = output.ledger, output.cursors, output.pool_changes
        output.ledger, output.cursors, output.pool_changes = [], {}, []
        return output

    def take_output(self, with_usage: bool = True) -> Output:
        output, self._publisher.output = self._publisher.output, Output()
        output.objects = self._cluster_cache.take_changes()
        output.inventories = self._inventories.take()
        if with_usage:
            clock = self._clock
            output.usage = self._usage.take(clock.now_ms, clock.evaluated_until_ms, clock.closed_until_ms)
            output.metric_steps = self._metrics.take() if self._metrics else []
        return output

    def _advance(self, now_ms: int) -> None:
        clock = self._clock
        if (jump_ms := now_ms - clock.now_ms) > 2 * _REFRESH_MS:
            clock.silent_ms += jump_ms
        closes_batch = now_ms // BATCH_MS > clock.now_ms // BATCH_MS
        clock.now_ms = now_ms
        closable_ms = (now_ms - self._settings.lateness_s * 1000) // self._window_ms * self._window_ms
        if closable_ms > clock.closed_until_ms:
            self._hosts.pass_time(now_ms)
            self._close_windows(closable_ms)
        if closes_batch:
            self._tracker.lift_mutes(now_ms)
            self._publisher.close_batch(now_ms)
        if self._tracker.has_pending:
            self._publish(now_ms)

    def _close_windows(self, closable_ms: int) -> None:
        clock = self._clock
        for end_ms in self._buffer.ends_ms():
            if end_ms <= closable_ms:
                self._evaluate(
                    end_ms, refresh=end_ms // _REFRESH_MS > clock.evaluated_until_ms // _REFRESH_MS
                )
        if self._metrics:
            self._metrics.close_until(closable_ms)
        self._tracker.pass_time(closable_ms)
        self._detection.dispatch(TimePassed(closable_ms))
        if closable_ms // _REFRESH_MS > clock.closed_until_ms // _REFRESH_MS:
            self.ledger.flush(self._publisher.output)
            self._forget_the_departed()
        clock.closed_until_ms = closable_ms

    def _evaluate(self, end_ms: int, refresh: bool) -> None:
        clock, placement = self._clock, self._fleet.placement
        node_status, length_s = self._status_tracker.refresh(), self._settings.window_s
        readings = aggregate(self._buffer.take(end_ms), placement.since_ms, node_status.model_limit_w)
        window = Window(
            end_ms, clock.evaluated_until_ms, length_s, readings, placement, node_status, self._history
        )
        self._history.add(window)
        self.baselines.peaks.learn(window)
        self._usage.step(window, clock.now_ms)
        if self._metrics:
            self._metrics.add(window)
        at_ms = min(end_ms, clock.now_ms)
        self._detection.evaluate(window, at_ms, refresh)
        self._publish(at_ms)
        clock.evaluated_until_ms = end_ms

    def _forget_the_departed(self) -> None:
        now_ms = self._clock.now_ms
        for node in self._fleet.take_departed(now_ms - self._clock.silent_ms):
            self._detection.dispatch(NodeRemoved(now_ms, node))
            self._allocator.remove(list(node.gpus.values()), now_ms, "node_removed")
            self._status_tracker.touch(node.name)
            self.ledger.end(node.name)
            self._inventories.end(node)
            self._cluster_cache.forget_status(node.name)
            self._hosts.forget(node.name)
            self._fleet.remove_node(node)
        self._allocator.remove_dropped(now_ms)
        placement = self._fleet.placement
        self.baselines.expire(now_ms, np.concatenate([placement.baseline, placement.class_baseline]))

    def _finish(self) -> None:
        self._hosts.finish(self._clock.now_ms)
        for end_ms in self._buffer.ends_ms():
            self._evaluate(end_ms, refresh=True)
            self._clock.closed_until_ms = end_ms
        if self._metrics:
            self._metrics.close()
        now_ms = self._clock.now_ms
        self._detection.dispatch(Finished(now_ms))
        self._publish(now_ms)
        self._tracker.stop_gathering(now_ms)
        self._publisher.close_batch(now_ms)
        self._publish(now_ms)
        self.ledger.flush(self._publisher.output)

    def _parts(self) -> dict[str, Stateful]:
        """By their names in a snapshot."""
        self._usage.recent.grow(self.ledger.capacity)
        return {
            "incidents": self._tracker,
            "hosts": self._hosts,
            "buffer": self._buffer,
            f"history_{self._settings.window_s}s": self._history,
            "use": self._usage.recent,
            **({"metrics": self._metrics} if self._metrics else {}),
            **self._detection.parts,
        }

    def save(self) -> bytes:
        """A snapshot. The ledger is flushed with it, because a new owner replays from no further back."""
        self.ledger.drop_ended_cursors()
        self.ledger.flush(self._publisher.output)
        nodes = list(self._fleet.nodes.values())
        core = snapshot.Core(
            tuple(METRICS), self.ledger.capacity, self._clock, nodes, self._cluster_cache.all()
        )
        parts = {name: part.save() for name, part in self._parts().items()}
        return snapshot.pack({"core": to_section(core), "log_clock": self.log_clock, **parts})

    def restore(self, saved_bytes: bytes) -> list[str]:
        """Load a snapshot into a new pipeline. Returns the sections that didn't fit and start cold."""
        sections = snapshot.unpack(saved_bytes)
        if (saved := from_section(sections["core"], snapshot.Core)) is None:
            return ["all"]
        self._clock = self._ingest.clock = saved.clock
        self.log_clock = sections["log_clock"]
        self._fleet.restore(saved.nodes)
        self._allocator.grow(saved.capacity)
        for gpu in self._fleet.by_slot.values():
            self._allocator.assign(gpu)
        self._load(saved.objects)
        unfit = [] if saved.metrics == tuple(METRICS) else ["buffer"]
        cold = [
            name for name, part in self._parts().items() if name in unfit or not part.restore(sections[name])
        ]
        self._ingest.mark_broken(self._fleet.nodes)
        return cold

    def resume(
        self,
        open_incidents: Iterable[Incident],
        objects: Iterable[FleetObject],
        recent_incidents: Iterable[Incident] = (),
    ) -> None:
        """End a replay that only warmed the detectors: from here on what is stored is the truth."""
        self._publisher.output.changes.clear()
        self._publisher.output.incidents.clear()
        self._inventories.reset()
        self._load(objects)
        self._tracker.load(open_incidents, recent_incidents)
        self._ingest.mark_broken(self._fleet.nodes)
        self._detection.dispatch(Resumed(self._clock.now_ms))
        self._publish(self._clock.now_ms)

    def _load(self, objects: Iterable[FleetObject]) -> None:
        self._cluster_cache.load(objects)
        for node in self._fleet.nodes.values():
            self._status_tracker.touch(node.name)
            self._allocator.place(node)
