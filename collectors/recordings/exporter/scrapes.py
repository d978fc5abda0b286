"""Turns each node's pages into the events that a collector reading that exporter would have sent."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from collectors.bindings.exporter_labels import LabelledAllocations, as_bindings, unnamed_allocations
from collectors.bindings.inferred_runs import UnnamedRuns
from collectors.gpus.dcgm_staleness import FROZEN, StalenessCheck
from collectors.gpus.expected_gpus import ExpectedGpus
from collectors.gpus.reading import Device, NodeReading, as_samples
from collectors.kernel.xid_gauge import GaugeXids
from collectors.recordings.exporter.histories import USUAL_INTERVAL_MS, History, pages
from collectors.recordings.exporter.workloads import Workloads
from collectors.recordings.identity import HostIndex
from collectors.recordings.tables.events import MISSED_SAMPLES, RESEND_MS, typical_gap_ms
from collectors.recordings.tables.rows import MAX_GPUS, MAX_ROWS, too_many_gpus, too_many_rows
from collectors.recordings.tables.unreadable_gpus import FAULTS, STOPPED
from schemas.cluster import Problem
from schemas.events import MAX_GPUS_PER_NODE, Bindings, Event, Inventory, NodeEvent, Status, Timed
from schemas.vendors import vendor_of

_NO_ANSWER = "Prometheus could not scrape {}"
_FROZEN = f"{{}}'s page {FROZEN}"
_UNLISTED = Problem("stopped", "Prometheus no longer has its series")
# A stretch with fewer scrapes than this can't tell their interval by itself.
_SCRAPES_KEPT = 8


class Scrapes:
    def __init__(
        self,
        emit: Callable[[Timed], None],
        hosts: HostIndex,
        gpu_model: str | None = None,
        is_endless: bool = False,
    ) -> None:
        """`gpu_model` is for GPUs that name none. An endless source has no limit of rows."""
        self._is_endless = is_endless
        self._stopped = _UNLISTED if is_endless else FAULTS[STOPPED]
        self._model_label = {"model": gpu_model} if gpu_model else {}
        self.hosts = hosts
        self.workloads = Workloads()
        # Kept apart, since a kernel log may have the same Xids.
        self.xids: list[Timed] = []
        self.has_xid_gauge = False
        self.rows = 0
        self._gpu_count = 0
        self.emit = emit
        self._nodes: dict[str, _Node] = {}

    def add(self, name: str, histories: Sequence[History], failed_ms: Iterable[int] = ()) -> None:
        """A node's histories must follow those added before. `failed_ms` is when its scrapes failed."""
        if name not in self._nodes:
            self._nodes[name] = _Node(name, self.workloads, self.emit, self.xids.append, self._stopped)
        node, own = self._nodes[name], {each.series.gpu for each in histories}
        self._gpu_count += len(own - node.gpus)
        node.gpus |= own
        if len(own) > MAX_GPUS_PER_NODE or self._gpu_count > MAX_GPUS:
            raise too_many_gpus()
        self.has_xid_gauge |= any(each.series.metric.startswith("xid") for each in histories)
        if histories:
            node.learn_interval(max((each.times_ms for each in histories), key=len))
        if self._model_label:
            histories = [
                each._replace(series=each.series._replace(labels=self._model_label | each.series.labels))
                for each in histories
            ]
        shown = pages(histories, node.interval_ms) if histories else ()
        failures = ((time_ms, list[Device]()) for time_ms in sorted(failed_ms))
        for time_ms, devices in heapq.merge(shown, failures, key=lambda page: page[0]):
            node.add_scrape(time_ms, devices)
            self.rows += len(devices)
            if self.rows > MAX_ROWS and not self._is_endless:
                raise too_many_rows()

    def close(self) -> None:
        for node in self._nodes.values():
            node.stop()

    def stop_missing(self, now_ms: int) -> None:
        """Stops the nodes that have missed several scrapes, with no failed one to show a fault."""
        for node in self._nodes.values():
            node.stop_if_missing(now_ms)

    def forget(self, before_ms: int) -> None:
        self._nodes = {name: node for name, node in self._nodes.items() if node.now_ms >= before_ms}
        self._gpu_count = sum(len(node.gpus) for node in self._nodes.values())


class _Node:
    """Acts as its own `Journal`. Nothing outlives a recording, so there is nothing to remember."""

    def __init__(
        self,
        name: str,
        workloads: Workloads,
        emit: Callable[[Timed], None],
        on_xid: Callable[[Timed], None],
        stopped: Problem,
    ) -> None:
        self.interval_ms = USUAL_INTERVAL_MS
        self.gpus: set[str] = set()
        self._scraped_ms = np.empty(0, np.int64)
        self._name = name
        self._emit = emit
        self._on_xid = on_xid
        self._stopped = stopped
        self.now_ms = self._answered_ms = -1
        self._staleness = StalenessCheck()
        self._expected_gpus = ExpectedGpus(name, self)
        self._gauge = GaugeXids(name, self)
        self._labels = LabelledAllocations(workloads.allocation)
        self._unnamed = UnnamedRuns(name)
        self._last_sent: dict[type, tuple[NodeEvent, int]] = {}
        self._held_by: object = None
        self._bindings = Bindings(name, ())

    def learn_interval(self, times_ms: NDArray[np.int64]) -> None:
        if len(times_ms) < _SCRAPES_KEPT:
            times_ms = np.append(self._scraped_ms, times_ms)
        self._scraped_ms = times_ms[-_SCRAPES_KEPT:].copy()
        self.interval_ms = typical_gap_ms(np.diff(times_ms)) or self.interval_ms

    def add_scrape(self, time_ms: int, devices: list[Device]) -> None:
        """No devices means that the scrape failed."""
        if devices:
            self._answered_ms = time_ms
        # While an exporter's pod is replaced, the old one fails between the new one's answers.
        elif self.now_ms < 0 or time_ms <= max(self.now_ms, self._answered_ms + self.interval_ms):
            return
        self.stop_if_missing(time_ms)
        self.now_ms, now_s = time_ms, time_ms / 1000
        reading = self._staleness.check(devices, now_s) if devices else self._unreachable(_NO_ANSWER)
        reading = reading or self._unreachable(_FROZEN)
        problems = self._expected_gpus.update(reading, now_s) + self._gauge.update(
            reading.devices, True, now_s
        )
        if known := self._expected_gpus.devices:
            self._send_snapshot(Inventory(self._name, tuple([device.info for device in known])))
            self._bind(known)
        self._send_snapshot(Status(self._name, tuple(problems), ("exporter", "no_kernel_log")))
        self._emit(Timed(time_ms, as_samples(self._name, self.interval_ms, reading.devices)))

    def _unreachable(self, detail: str) -> NodeReading:
        model = next((device.info.model for device in self._expected_gpus.devices), None)
        return NodeReading(
            problems=[Problem("exporter_unreachable", detail.format(vendor_of(model).exporter))]
        )

    def stop_if_missing(self, now_ms: int) -> None:
        if now_ms - self.now_ms > MISSED_SAMPLES * self.interval_ms:
            self.stop()

    def stop(self) -> None:
        """A node may have been scaled down, or Prometheus off. Only a failed scrape shows a fault."""
        if self.now_ms >= 0:
            self._send_snapshot(Status(self._name, (self._stopped,)))

    def _bind(self, known: list[Device]) -> None:
        labelled = self._labels.update(known, only_source=True)
        unclaimed = [device for device in known if device.info.id not in labelled]
        runs = self._unnamed.update(unclaimed, self.now_ms / 1000)
        if (labelled, runs) != self._held_by:
            self._held_by = labelled, runs
            self._bindings = Bindings(self._name, as_bindings(labelled | unnamed_allocations(runs)))
        self._send_snapshot(self._bindings)

    def _send_snapshot(self, snapshot: NodeEvent) -> None:
        before, due_ms = self._last_sent.get(type(snapshot), (None, 0))
        if snapshot != before or self.now_ms >= due_ms:
            self._last_sent[type(snapshot)] = snapshot, self.now_ms + RESEND_MS
            self._emit(Timed(self.now_ms, snapshot))

    def add(self, event: Event) -> None:
        self._on_xid(Timed(self.now_ms, event))

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def remember(self, name: str, value: object) -> None:
        pass

    def recall(self, name: str, shape: type) -> None:
        return None
