"""Takes records in log order, keeps the log's clock, and closes windows as that clock passes them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from detectors.arrays.state import Section, Stateful, from_section, to_section
from detectors.baselines.table import Baselines
from detectors.events import REFRESH_S, ClusterReported, Finished, Resumed, TimePassed
from schemas.cluster import ClusterState, FleetObject
from schemas.events import Binding, Progress, Record, RecordingEnded, SourceStatus
from schemas.incidents import Incident
from schemas.metrics import METRICS
from schemas.runs import Attempt
from schemas.store import Baseline, Output
from stream_jobs.pipeline import snapshot
from stream_jobs.pipeline.accounting.accounting import Accounting
from stream_jobs.pipeline.accounting.goodput.tracker import GoodputTracker
from stream_jobs.pipeline.accounting.ledger import Accounts
from stream_jobs.pipeline.clock.event_time import event_time_ms
from stream_jobs.pipeline.detection import Detection
from stream_jobs.pipeline.fleet.admission import is_new
from stream_jobs.pipeline.fleet.allocations import Allocator
from stream_jobs.pipeline.fleet.coverage import Coverage, count_gpus
from stream_jobs.pipeline.fleet.limits import DroppedError
from stream_jobs.pipeline.fleet.membership import Membership
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.hosts.router import HostRouter
from stream_jobs.pipeline.incidents.faults import is_hardware_fault
from stream_jobs.pipeline.incidents.lifecycle import State, state_of
from stream_jobs.pipeline.incidents.publisher import BATCH_MS
from stream_jobs.pipeline.ingest import Ingest
from stream_jobs.pipeline.node_observer import NodeObserver
from stream_jobs.pipeline.runs.tracker import RunTracker
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.windows.windows import Windows

# How often the ledger is flushed, and open incidents get fresh figures.
_REFRESH_MS = 1000 * REFRESH_S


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
        # The state of the clock that dates our records, which is saved and restored with our own.
        self.log_clock: Section = {}
        # Set while records are read again from before a snapshot. A node with no cursor has since left.
        self.skips_new_nodes = False
        self._clock = snapshot.Clock()
        self._accounts = Accounts()
        self._lateness_ms = settings.lateness_s * 1000

        self._model = model = ClusterModel(self.baselines, settings.booting_s)
        self._windows = windows = Windows(settings.window_s)
        self._accounting = accounting = Accounting(model, cursors or {}, for_store, settings.metric_history)
        self._detection = detection = Detection(cluster, settings, model, accounting.usage)
        self._fleet, self.ledger = model.fleet, accounting.ledger
        self._tracker, self._publisher = detection.tracker, detection.publisher
        self._observer = NodeObserver(model, detection.index) if for_store else None
        self.runs = RunTracker(cluster, model)

        self._goodput = GoodputTracker(model.fleet, self.ledger, detection, settings.checkpoint_every_s)
        self.runs.on_end.append(self._goodput.note_end)
        self._allocator = Allocator(model, windows, self.ledger, self._goodput, detection)
        self._membership = Membership(model, self.ledger, self._allocator, detection)
        self._ingest = Ingest(model, windows, accounting, self._allocator, detection)
        self._hosts = HostRouter(
            model.fleet, model.cache, self.dropped, self._take_from, self._membership.rename
        )

    def feed(self, record: Record) -> None:
        if record.time_ms > self._clock.now_ms:
            self._advance(record.time_ms)
        self._take(record)
        if self.runs.changed_nodes:
            self.runs.follow_allocations(self._clock.now_ms)
        if self._tracker.has_pending:
            self._publish(self._clock.now_ms)
        if self._observer and self._observer.changed:
            self._observer.observe(self._clock.now_ms)

    def _publish(self, at_ms: int) -> None:
        self._detection.publish(at_ms)
        self._allocator.mark_broken()

    def _take(self, record: Record) -> None:
        message = record.message
        if isinstance(message.event, ClusterState):
            if is_new(self._clock.watcher_seqs, message.collector_run, message.seq):
                changes = self._ingest.apply_cluster_state(message.event, self._clock.now_ms)
                self.runs.note_objects(changes, self._clock.now_ms)
                self._detection.dispatch(ClusterReported(record.time_ms - message.age_ms))
            return
        if isinstance(message.event, RecordingEnded):
            self._finish()
            return
        if isinstance(message.event, SourceStatus):
            self._model.status.note_source(message.event)
            return
        if isinstance(message.event, Progress):
            self._model.replicas.add(message.event, event_time_ms(record))
            return
        self._hosts.take(record, message.event.node, self._clock.now_ms)

    def _take_from(self, record: Record, node_name: str) -> None:
        """Ingests a record whose sender the host router has identified."""
        if self.skips_new_nodes and node_name not in self.ledger.cursors:
            return
        try:
            self._ingest.apply(self._membership.seen(node_name, self._clock), record, self._clock)
        except DroppedError as reason:
            self.dropped[str(reason)] += 1

    def settle_cleared(self) -> None:
        """Resolves the incidents that are open only in case their trouble comes back."""
        self._tracker.end_abandoned(self._clock.now_ms, everywhere=True)
        self._publish(self._clock.now_ms)

    def lasting_faults(self) -> list[Incident]:
        """The own part of each hardware fault that goes on, on a node that is still there."""
        since_ms, nodes = self._clock.now_ms - _REFRESH_MS, self._fleet.nodes
        heard = {name for name, node in nodes.items() if (node.last_samples.arrived_ms or 0) >= since_ms}
        return [
            own
            for own in self._detection.index.by_id.values()
            if is_hardware_fault(own) and state_of(own) is State.FIRING and not heard.isdisjoint(own.nodes)
        ]

    def announce(self, faults: Iterable[Incident], objects: Iterable[FleetObject]) -> Output:
        """Opens these for another pipeline to go on with, muted as `objects` say. This one is then spent."""
        self._load(objects)
        self._publisher.output = Output()
        self._tracker.open_anew(faults, self._clock.now_ms)
        self._tracker.publish()
        return self._publisher.output

    def recall_hosts(self, gpus_by_node: Mapping[str, Sequence[str]]) -> None:
        self._hosts.recall(gpus_by_node)

    def bindings(self) -> list[Binding]:
        return [each for node in self._fleet.nodes.values() for each in node.bindings or ()]

    def gpus_by_node(self) -> dict[str, list[str]]:
        nodes = self._fleet.nodes.values()
        return {node.name: [uuid for gpu in node.gpus.values() if (uuid := gpu.info.uuid)] for node in nodes}

    @property
    def now_ms(self) -> int:
        return self._clock.now_ms

    @property
    def closed_until_ms(self) -> int:
        return self._clock.closed_until_ms

    @property
    def source(self) -> SourceStatus | None:
        return self._model.status.source

    def open_state(self) -> tuple[list[Incident], list[FleetObject]]:
        """What another pipeline needs to `resume` from here."""
        return list(self._publisher.published.values()), self._model.cache.all()

    def coverage(self, now_ms: int) -> Coverage:
        return count_gpus(self._fleet, self._model.cache, max(now_ms, self._clock.now_ms))

    @property
    def has_changes(self) -> bool:
        """Whether the output has changes to incidents, which should be committed at once."""
        return bool(self._publisher.output.changes)

    def take_changes(self) -> Output:
        """Takes the output without the accounts. After a crash, a replay brings those back."""
        output, self._publisher.output = self._publisher.output, Output()
        output.objects = self._model.cache.take_changes()
        output.inventories = self._model.inventories.take()
        output.nodes = self._observer.take() if self._observer else []
        output.attempts = self.runs.take()
        return output

    def take_accounts(self, with_usage: bool = True) -> Accounts:
        accounts, self._accounts = self._accounts, Accounts()
        if with_usage:
            self._accounting.fill(accounts.output, self._clock)
        return accounts

    def take_output(self, with_usage: bool = True) -> Output:
        return self.take_changes().then(self.take_accounts(with_usage).finish())

    def _advance(self, now_ms: int) -> None:
        clock = self._clock
        if (jump_ms := now_ms - clock.now_ms) > 2 * _REFRESH_MS:
            clock.silent_ms += jump_ms
        closes_batch = now_ms // BATCH_MS > clock.now_ms // BATCH_MS
        clock.now_ms = now_ms
        closable_ms = self._closable_ms()
        if closable_ms > clock.closed_until_ms:
            self._hosts.pass_time(now_ms)
            self._close_windows(closable_ms)
        if closes_batch:
            self._tracker.lift_mutes(now_ms)
            self._publisher.close_batch(now_ms)
        if self._tracker.has_pending:
            self._publish(now_ms)

    def _closable_ms(self) -> int:
        """The end of the last window for which every collector has had time to send its batch."""
        clock, window_ms = self._clock, self._windows.length_ms
        due_ms = sent_ms = clock.now_ms - self._lateness_ms
        for batch_ms, seen_ms in clock.batches_seen_ms.items():
            if clock.now_ms - seen_ms < _REFRESH_MS:
                sent_ms = min(sent_ms, due_ms - due_ms % batch_ms)
        return sent_ms - sent_ms % window_ms

    def _close_windows(self, closable_ms: int) -> None:
        clock = self._clock
        for end_ms in self._windows.buffer.ends_ms():
            if end_ms <= closable_ms:
                self._evaluate(
                    end_ms, refresh=end_ms // _REFRESH_MS > clock.evaluated_until_ms // _REFRESH_MS
                )
        if self._accounting.history:
            self._accounting.history.close_until(closable_ms)
        self.runs.pass_time(clock.now_ms)
        self._tracker.pass_time(closable_ms)
        self._detection.dispatch(TimePassed(closable_ms))
        if closable_ms // _REFRESH_MS > clock.closed_until_ms // _REFRESH_MS:
            self._flush_ledger()
            self._forget_the_departed()
        clock.closed_until_ms = closable_ms

    def _evaluate(self, end_ms: int, refresh: bool, is_last: bool = False) -> None:
        clock, placement = self._clock, self._fleet.placement
        engines, serving_on = self._model.replicas.take(end_ms)
        self._allocator.reclassify(serving_on, clock.now_ms)
        window = self._windows.close(
            end_ms, clock.evaluated_until_ms, placement, self._model.status.refresh(), engines
        )
        self.baselines.peaks.learn(window)
        self.runs.add(window)
        self._accounting.add(window, clock.now_ms)
        at_ms = min(end_ms, clock.now_ms)
        self._detection.evaluate(window, at_ms, refresh, is_last)
        self._publish(at_ms)
        self._goodput.add(window)
        self._windows.drop_samples()
        clock.evaluated_until_ms = end_ms

    def _forget_the_departed(self) -> None:
        now_ms = self._clock.now_ms
        for name in self._membership.remove_departed(self._clock):
            self._hosts.forget(name)
        self._allocator.remove_dropped(now_ms)
        placement = self._fleet.placement
        self.baselines.expire(now_ms, np.concatenate([placement.baseline, placement.class_baseline]))

    def _finish(self) -> None:
        self._hosts.finish(self._clock.now_ms)
        for end_ms in self._windows.buffer.ends_ms():
            self._evaluate(end_ms, refresh=True, is_last=True)
            self._clock.closed_until_ms = end_ms
        if self._accounting.history:
            self._accounting.history.close()
        now_ms = self._clock.now_ms
        self._detection.dispatch(Finished(now_ms))
        self._publish(now_ms)
        self._tracker.stop_gathering(now_ms)
        self._publisher.close_batch(now_ms)
        self._publish(now_ms)
        self._goodput.close(self._clock.evaluated_until_ms + 1)
        self._flush_ledger()

    def _flush_ledger(self) -> None:
        self.ledger.flush(self._accounts)
        self._accounts.output.losses += self._goodput.take_losses()

    def _parts(self) -> dict[str, Stateful]:
        """The parts that have state, by their names in a snapshot."""
        return {
            "incidents": self._tracker,
            "hosts": self._hosts,
            "runs": self.runs,
            "goodput": self._goodput,
            "service_returns": self._model.status.returns,
            "replicas": self._model.replicas,
            "buffer": self._windows.buffer,
            f"history_{self._windows.length_s}s": self._windows.history,
            **self._accounting.parts(),
            **self._detection.parts,
        }

    def save(self) -> bytes:
        """A snapshot. The ledger is flushed with it, because a new owner replays from no further back."""
        self.ledger.drop_ended_cursors()
        self._flush_ledger()
        nodes = list(self._fleet.nodes.values())
        core = snapshot.Core(
            tuple(METRICS), self.ledger.capacity, self._clock, nodes, self._model.cache.all()
        )
        # One at a time, since some parts make a large copy to be saved.
        parts = ((name, part.save()) for name, part in self._parts().items())
        return snapshot.pack(chain([("core", to_section(core)), ("log_clock", self.log_clock)], parts))

    def restore(self, saved_bytes: bytes) -> list[str]:
        """Load a snapshot into a new pipeline. Returns the sections that didn't fit and start cold."""
        sections = snapshot.unpack(saved_bytes)
        if (saved := from_section(sections["core"], snapshot.Core)) is None:
            return ["all"]
        self._clock = saved.clock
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
        self._allocator.mark_broken(self._fleet.nodes)
        return cold

    def resume(
        self,
        open_incidents: Iterable[Incident],
        objects: Iterable[FleetObject],
        recent_incidents: Iterable[Incident] = (),
        attempts: Iterable[Attempt] = (),
    ) -> None:
        """End a replay that only warmed the detectors: from here on what is stored is the truth."""
        self._publisher.output.changes.clear()
        self._publisher.output.incidents.clear()
        self._model.inventories.reset()
        if self._observer:
            self._observer.reset()
        self._load(objects)
        self.runs.resume(attempts, self._clock.now_ms)
        self._tracker.load(open_incidents, recent_incidents)
        self._allocator.mark_broken(self._fleet.nodes)
        self._detection.dispatch(Resumed(self._clock.now_ms))
        self._publish(self._clock.now_ms)

    def _load(self, objects: Iterable[FleetObject]) -> None:
        self._model.cache.load(objects)
        for node in self._fleet.nodes.values():
            self._model.status.touch(node.name)
            self._allocator.update_node_info(node)
