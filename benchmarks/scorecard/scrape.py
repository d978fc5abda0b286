"""The log as Prometheus would hold it: each GPU's latest values, with its workload's labels."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from schemas.cluster import ClusterNode, ClusterState, Pod
from schemas.events import Bindings, Event, Inventory, Samples
from warpvane.simulator.truth import GpuName

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]

_STALE_MS = 120_000
_NAMES = """utilization_pct sm_activity_pct memory_activity_pct memory_used_mib temperature_c
    temperature_margin_c slowdown_temperature_c power_w sm_clock_mhz clock_reasons pcie_replays pcie_width
    pcie_generation pcie_rx_mib_s pcie_tx_mib_s ecc_uncorrected remap_pending remap_failed"""
_METRICS = _NAMES.split()


class Scrape:
    """A GPU is known by its node and index. A missing value keeps the last, until the GPU goes stale."""

    def __init__(self, room: int) -> None:
        self.names: list[GpuName] = []
        self.workloads, self.room = [""] * room, room
        self.by_pci: dict[tuple[str, str | None], int] = {}
        # Each GPU's run as a number, and 0 where it is unallocated.
        self.run = np.zeros(room, np.intp)
        self.total_mib, self.is_h100 = np.full(room, np.nan), np.zeros(room, np.bool_)
        self.seen_ms, self.node_seen_ms = np.full(room, np.nan), np.full(room, np.nan)
        self._values = np.full((room, len(_METRICS)), np.nan)
        self._slots: dict[str, dict[str, int]] = {}
        self._rows: dict[str, slice] = {}
        self._free: dict[int, list[slice]] = {}
        self._latest: dict[str, tuple[int, Samples]] = {}
        self._bindings: dict[str, Bindings] = {}
        self._relabel: set[str] = set()
        self._runs: dict[str, int] = {}
        self._pods: dict[tuple[str, str], tuple[str, str]] = {}
        self._listed: dict[int, set[str]] = {}
        self._columns: dict[tuple[str, ...], tuple[list[int], list[int]]] = {}

    def __getitem__(self, metric: str) -> Column:
        return self._values[:, _METRICS.index(metric)]

    def note(self, time_ms: int, event: Event) -> None:
        if type(event) is Samples:
            self._latest[event.node] = time_ms, event
        elif type(event) is Bindings and self._bindings.get(event.node) != event:
            self._bindings[event.node] = event
            self._relabel.add(event.node)
        elif type(event) is Inventory and event.node not in self._slots:
            self._add(event)
        elif type(event) is ClusterState:
            self._discover(event)

    def _add(self, inventory: Inventory) -> None:
        size, node = len(inventory.gpus), inventory.node
        if free := self._free.get(size):
            rows = free.pop()
        else:
            rows = slice(len(self.names), len(self.names) + size)
        self.names[rows] = [(node, gpu.index or 0) for gpu in inventory.gpus]
        self._rows[node], self._slots[node] = rows, {}
        for slot, gpu in enumerate(inventory.gpus, rows.start):
            self._slots[node][gpu.id] = self.by_pci[node, gpu.pci] = slot
            self.total_mib[slot] = gpu.memory_total_mib or np.nan
            self.is_h100[slot] = "H100" in (gpu.model or "")

    def _discover(self, state: ClusterState) -> None:
        """A node that leaves the cluster stops being a target, so it is not missed."""
        for pod in state.objects:
            if isinstance(pod, Pod):
                self._pods[pod.namespace, pod.name] = pod.workload, pod.run
        listed = {each.name for each in state.objects if isinstance(each, ClusterNode)}
        for node in (self._listed.get(state.bucket, set()) - listed) & self._rows.keys():
            rows = self._rows.pop(node)
            self._latest.pop(node, None)
            self._values[rows] = self.seen_ms[rows] = self.node_seen_ms[rows] = np.nan
            self.run[rows] = 0
            self._free.setdefault(rows.stop - rows.start, []).append(rows)
        self._listed[state.bucket] = listed

    def _labels(self, node: str) -> Iterator[tuple[int, str, str]]:
        for binding in self._bindings[node].bindings:
            workload, run = self._pods.get((binding.namespace, binding.pod), (binding.workload, binding.run))
            yield from ((self._slots[node][gpu], workload, run) for gpu in binding.gpus)

    def refresh(self, time_ms: int) -> None:
        for node in sorted(self._relabel & self._rows.keys()):
            rows = self._rows[node]
            self.run[rows], self.workloads[rows] = 0, [""] * (rows.stop - rows.start)
            for slot, workload, run in self._labels(node):
                self.run[slot], self.workloads[slot] = (
                    self._runs.setdefault(run, len(self._runs) + 1),
                    workload,
                )
        self._relabel.clear()
        fresh = np.full_like(self._values, np.nan)
        for node, (at_ms, samples) in self._latest.items():
            rows = self._rows[node]
            self.node_seen_ms[rows] = at_ms
            if not samples.gpus:
                continue
            if samples.metrics not in self._columns:
                known = [name for name in samples.metrics if name in _METRICS]
                self._columns[samples.metrics] = (
                    [*map(samples.metrics.index, known)],
                    [*map(_METRICS.index, known)],
                )
            theirs, ours = self._columns[samples.metrics]
            slots = np.array([self._slots[node][gpu] for gpu in samples.gpus])
            fresh[slots[:, None], ours] = np.array(samples.values, float).reshape(len(slots), -1)[:, theirs]
            self.seen_ms[slots] = at_ms
        self._latest.clear()
        np.copyto(self._values, fresh, where=~np.isnan(fresh))
        self._values[time_ms - self.seen_ms > _STALE_MS] = np.nan
