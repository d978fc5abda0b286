"""Turns one node's pages into the events that a collector reading that exporter would have sent.

The collector's own rules see each page on which something may change, and the page before it. The pages
between those differ only in their values, and go on as columns.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from collectors.bindings.exporter_labels import LabelledAllocations, as_bindings, unnamed_allocations
from collectors.bindings.inferred_runs import UnnamedRuns, works
from collectors.gpus.dcgm_staleness import FROZEN, StalenessCheck
from collectors.gpus.expected_gpus import ExpectedGpus
from collectors.gpus.reading import Device, NodeReading, as_samples
from collectors.kernel.xid_gauge import GaugeXids
from collectors.recordings.exporter.histories import USUAL_INTERVAL_MS, History, Pages
from collectors.recordings.exporter.page_columns import PageColumns
from collectors.recordings.exporter.workloads import Workloads
from collectors.recordings.sample_columns import SampleColumns
from collectors.recordings.tables.events import MISSED_SAMPLES, RESEND_MS, typical_gap_ms
from schemas.cluster import Problem
from schemas.events import Bindings, Event, Inventory, NodeEvent, Status, Timed
from schemas.vendors import vendor_of

_NO_ANSWER = "Prometheus could not scrape {}"
_FROZEN = f"{{}}'s page {FROZEN}"
# A stretch with fewer scrapes than this can't tell their interval by itself.
_SCRAPES_KEPT = 8

Emit = Callable[[Timed | SampleColumns], None]


class ScrapedNode:
    """Acts as its own `Journal`. Nothing outlives a recording, so there is nothing to remember."""

    def __init__(
        self,
        name: str,
        workloads: Workloads,
        emit: Emit,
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
        self._last_samples = as_samples(name, self.interval_ms, [])

    def add_stretch(self, histories: Sequence[History], failed_ms: Sequence[int]) -> int:
        """Returns how many readings of a GPU there were."""
        failures, rows = deque(failed_ms), 0
        if histories:
            self._learn_interval(max((each.times_ms for each in histories), key=len))
            self._add_pages(pages := Pages(histories, self.interval_ms), failures)
            rows = pages.rows
        for time_ms in failures:
            self._add_scrape(time_ms, [])
        return rows

    def _add_pages(self, pages: Pages, failures: deque[int]) -> None:
        """Takes the failures that come before the last page."""
        times_ms = pages.times_ms.tolist()
        columns, page = None, 0
        while page < len(times_ms):
            while failures and failures[0] < times_ms[page]:
                self._add_scrape(failures.popleft(), [])
            self._add_scrape(times_ms[page], pages.devices(page))
            page += 1
            if page + 1 < len(times_ms):
                columns = columns or PageColumns(pages, self._after_breaks(pages.times_ms, failures))
                if (last := self._next_change(columns, times_ms, page) - 1) > page:
                    self._add_unchanged(columns, pages.times_ms, slice(page, last))
                    page = last

    def _after_breaks(self, times_ms: NDArray[np.int64], failures: deque[int]) -> NDArray[np.intp]:
        after_gaps = np.flatnonzero(np.diff(times_ms) > MISSED_SAMPLES * self.interval_ms) + 1
        return np.append(after_gaps, np.searchsorted(times_ms, failures, side="right"))

    def _next_change(self, columns: PageColumns, times_ms: list[int], first: int) -> int:
        """The first page from `first` on at which a rule may answer otherwise than it last did."""
        stop = columns.next_change(first - 1)
        for at_s in chain(
            *(each.deadlines_s() for each in (self._expected_gpus, self._gauge, self._unnamed))
        ):
            if (at_ms := round(at_s * 1000)) >= self.now_ms:
                stop = bisect_left(times_ms, at_ms, first, stop)
        for gpu, usage in self._unnamed.usages.items():
            if not usage.worked_samples and stop > first:
                worked = works(columns.utilization_pct(slice(first, stop), gpu))
                stop = first + int(worked.argmax()) if worked.any() else stop
        return stop

    def _add_unchanged(self, columns: PageColumns, all_ms: NDArray[np.int64], pages: slice) -> None:
        gpus, metrics, times_ms = self._last_samples.gpus, self._last_samples.metrics, all_ms[pages]
        for device in self._expected_gpus.devices:
            if (usage := self._unnamed.usages.get(gpu := device.info.id)) and usage.grace_period_s is None:
                # A GPU that doesn't answer is kept as it was last seen.
                load_pct = (
                    columns.utilization_pct(pages, gpu)
                    if gpu in gpus
                    else np.full(len(times_ms), device.metrics.get("utilization_pct", 0))
                )
                if len(load_pct := load_pct[works(load_pct)]):
                    usage.add_work(len(load_pct), float(load_pct.sum()) / len(load_pct))
        values, repeats = columns.values(pages, gpus, metrics), self._repeats(times_ms.tolist())
        self._emit(SampleColumns(self._name, self.interval_ms, gpus, metrics, times_ms, values, repeats))
        self.now_ms = self._answered_ms = int(times_ms[-1])

    def _repeats(self, times_ms: list[int]) -> dict[int, list[NodeEvent]]:
        repeats = defaultdict(list)
        for kind in filter(self._last_sent.__contains__, (Inventory, Bindings, Status)):
            snapshot, due_ms = self._last_sent[kind]
            while (at := bisect_left(times_ms, due_ms)) < len(times_ms):
                repeats[at].append(snapshot)
                due_ms = times_ms[at] + RESEND_MS
            self._last_sent[kind] = snapshot, due_ms
        return dict(repeats)

    def _learn_interval(self, times_ms: NDArray[np.int64]) -> None:
        if len(times_ms) < _SCRAPES_KEPT:
            times_ms = np.append(self._scraped_ms, times_ms)
        self._scraped_ms = times_ms[-_SCRAPES_KEPT:].copy()
        self.interval_ms = typical_gap_ms(np.diff(times_ms)) or self.interval_ms

    def _add_scrape(self, time_ms: int, devices: list[Device]) -> None:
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
        self._last_samples = as_samples(self._name, self.interval_ms, reading.devices)
        self._emit(Timed(time_ms, self._last_samples))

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
