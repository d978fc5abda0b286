"""Reads the recording a second time, for each incident's GPUs from before it began until after it ended.

An incident's own evidence is its worst GPU's last minutes, so it only says which metrics to draw.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.clock import MINUTE_MS, to_datetime, to_ms
from schemas.events import Binding, Bindings, GpuInfo, Inventory, Record, SampleBlock, Sampled, Samples
from schemas.incidents import GpuRef, Incident, name_gpus
from schemas.metrics import METRICS
from schemas.text import duration
from sinks.incidents.faults import own_faults
from stream_jobs.pipeline.fleet.last_samples import is_unbroken

# Past this, neighbouring readings are averaged, which bounds both the page and the memory.
MAX_POINTS = 240
# A chart has four colours, and the last is for the GPUs that are not blamed.
_MAX_BLAMED_LINES = 3
_MAX_NODES = 16
_LEAST_MARGIN_MS = 10 * MINUTE_MS
_SAMPLES_AT_ONCE = 1024


class ChartedMetric(NamedTuple):
    key: str
    title: str
    unit: str


# By the words of an evidence series' name.
_METRICS = {
    "Utilisation": [ChartedMetric("utilization_pct", "Utilisation", "%")],
    "SM activity": [ChartedMetric("sm_activity_pct", "SM activity", "%")],
    "SM clock": [ChartedMetric("sm_clock_mhz", "SM clock", "MHz")],
    "Power": [ChartedMetric("power_w", "Power", "W")],
    "Temperature": [ChartedMetric("temperature_c", "Temperature", "°C")],
    "Memory": [ChartedMetric("memory_used_mib", "Memory in use", "MiB")],
    "PCIe traffic": [
        ChartedMetric("pcie_tx_mib_s", "PCIe traffic sent", "MiB/s"),
        ChartedMetric("pcie_rx_mib_s", "PCIe traffic received", "MiB/s"),
    ],
    "NVLink traffic": [
        ChartedMetric("nvlink_mib_s", "NVLink traffic", "MiB/s"),
        ChartedMetric("nvlink_tx_mib_s", "NVLink traffic sent", "MiB/s"),
        ChartedMetric("nvlink_rx_mib_s", "NVLink traffic received", "MiB/s"),
    ],
    "ECC errors": [
        ChartedMetric("ecc_uncorrected", "Uncorrectable ECC errors so far", ""),
        ChartedMetric("ecc_corrected", "Corrected ECC errors so far", ""),
    ],
    "link errors": [
        ChartedMetric("pcie_width", "PCIe width", "lanes"),
        ChartedMetric("pcie_replays", "PCIe replays so far", ""),
        ChartedMetric("nvlinks_up", "NVLinks up", ""),
        ChartedMetric("nvlink_crc_errors", "NVLink CRC errors so far", ""),
        ChartedMetric("nvlink_data_crc_errors", "NVLink data CRC errors so far", ""),
        ChartedMetric("nvlink_replays", "NVLink replays so far", ""),
        ChartedMetric("nvlink_recoveries", "NVLink recoveries so far", ""),
    ],
}
_MEMORY_TRAFFIC = [
    ChartedMetric("memory_activity_pct", "Memory traffic", "%"),
    ChartedMetric("dram_activity_pct", "DRAM activity", "%"),
]


class Point(NamedTuple):
    at: datetime
    mean: float
    low: float
    high: float


class Line(NamedTuple):
    name: str
    # Each is drawn unbroken.
    runs: list[list[Point]]


class Panel(NamedTuple):
    title: str
    unit: str
    # What a point stands for.
    spacing: str
    lines: list[Line]


def _metrics_of(incident: Incident) -> list[ChartedMetric]:
    """None for a count that is no GPU's reading, such as of jobs that wait."""
    names = [series.name.lower() for series in incident.evidence]
    found = [
        each for name in names for words, own in _METRICS.items() if words.lower() in name for each in own
    ]
    return list(dict.fromkeys(found + _MEMORY_TRAFFIC * ("memory traffic" in incident.reference)))


class _Cells:
    """One metric of one GPU, summed into equal parts of the chart's period."""

    def __init__(self) -> None:
        self.count, self.total, self.total_ms = np.zeros((3, MAX_POINTS))
        self.low, self.high, self.first_ms, self.last_ms = np.full((4, MAX_POINTS), np.nan)
        # How often each number of milliseconds passed between two readings.
        self.spacings: Counter[int] = Counter()

    def add(self, cells: NDArray[np.int64], times_ms: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        spacings_ms = np.diff(times_ms, prepend=np.fmax.reduce(self.last_ms))
        self.spacings.update(spacings_ms[spacings_ms > 0].astype(int).tolist())
        for sums, more in ((self.count, 1), (self.total, values), (self.total_ms, times_ms)):
            np.add.at(sums, cells, more)
        for least, most, more in ((self.low, self.high, values), (self.first_ms, self.last_ms, times_ms)):
            np.fmin.at(least, cells, more)
            np.fmax.at(most, cells, more)


def _median_spacing_ms(gpus: Iterable[_Cells]) -> int:
    spacings = sum((each.spacings for each in gpus), Counter[int]())
    return int(np.quantile(list(spacings.elements()), 0.5, method="lower")) if spacings else 0


def _line(name: str, gpus: Sequence[_Cells]) -> Line:
    def over_all(fold: np.ufunc, column: str) -> list[float]:
        folded: list[float] = fold.reduce([getattr(each, column) for each in gpus]).tolist()
        return folded

    counts, totals, totals_ms = (over_all(np.add, each) for each in ("count", "total", "total_ms"))
    lows, firsts_ms = over_all(np.fmin, "low"), over_all(np.fmin, "first_ms")
    highs, lasts_ms = over_all(np.fmax, "high"), over_all(np.fmax, "last_ms")
    spacing_ms, before_ms = _median_spacing_ms(gpus), -np.inf
    runs: list[list[Point]] = []
    for cell in np.flatnonzero(counts).tolist():
        if not is_unbroken(firsts_ms[cell] - before_ms, spacing_ms):
            runs.append([])
        at = to_datetime(round(totals_ms[cell] / counts[cell]))
        runs[-1].append(Point(at, totals[cell] / counts[cell], lows[cell], highs[cell]))
        before_ms = lasts_ms[cell]
    return Line(name, runs)


class _Chart:
    """Gathers one incident's metrics from every GPU of its nodes."""

    def __init__(self, incident: Incident, span_ms: tuple[int, int]) -> None:
        self.incident, self._own = incident, incident.own or incident
        self.metrics = _metrics_of(incident)
        self.nodes = list(dict.fromkeys([*(gpu.node for gpu in self._own.gpus), *self._own.nodes]))[
            :_MAX_NODES
        ]
        began_ms = to_ms(incident.started_at)
        ended_ms = to_ms(incident.resolved_at) if incident.resolved_at else span_ms[1]
        margin_ms = max((ended_ms - began_ms) // 8, _LEAST_MARGIN_MS)
        self.since_ms = max(began_ms - margin_ms, span_ms[0])
        self.until_ms = max(min(ended_ms + margin_ms, span_ms[1]), self.since_ms)
        self._cell_ms = (self.until_ms - self.since_ms) // MAX_POINTS + 1
        # Each node's allocations when the incident opened.
        self.bindings: dict[str, tuple[Binding, ...]] = {}
        self._cells: dict[str, dict[tuple[str, str], _Cells]] = defaultdict(lambda: defaultdict(_Cells))

    def add(self, like: Sampled, times_ms: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        """`values` is by sample, GPU and metric."""
        within = (times_ms >= self.since_ms) & (times_ms <= self.until_ms)
        cells = (times_ms - self.since_ms) // self._cell_ms
        for key in {each.key for each in self.metrics}.intersection(like.metrics) if within.any() else ():
            for gpu, own in zip(like.gpus, values[:, :, like.metrics.index(key)].T, strict=True):
                known = within & (own >= METRICS[key].minimum) & (own <= METRICS[key].maximum)
                if known.any():
                    self._cells[key][like.node, gpu].add(cells[known], times_ms[known], own[known])

    def _groups(self, refs: dict[tuple[str, str], GpuRef]) -> list[list[GpuRef]]:
        """The GPUs of each line: those that are blamed, and then the others of their jobs."""
        incident = self.incident
        near = {key: ref for key, ref in refs.items() if key[0] in self.nodes}
        blamed = [ref for ref in near.values() if any(map(ref.is_same, self._own.gpus))]
        jobs = [
            (binding, [near[node, id] for id in binding.gpus if (node, id) in near])
            for node, own in self.bindings.items()
            for binding in own
        ]
        if blamed:
            others = [ref for _, gpus in jobs if set(gpus) & set(blamed) for ref in gpus if ref not in blamed]
            others = list(dict.fromkeys(others))
        else:
            # Kubernetes names a pod's run and workload anew, which leaves only the namespace to go by.
            own_run = [ref for each, gpus in jobs if each.run == incident.run for ref in gpus]
            alike = [ref for each, gpus in jobs if each.namespace == incident.namespace for ref in gpus]
            blamed, others = list(dict.fromkeys(own_run or alike)) or list(near.values()), []
        if not others and any("peers" in each.name.lower() for each in incident.evidence):
            others = [ref for ref in near.values() if ref not in blamed]
        if len(blamed) + bool(others) <= _MAX_BLAMED_LINES + 1:
            return [*([ref] for ref in blamed), others]
        by_cause: dict[str | None, list[GpuRef]] = defaultdict(list)
        for ref in blamed:
            causes = (each.cause for each in own_faults(incident) if each.is_on(ref.node, ref))
            by_cause[next(causes, None)].append(ref)
        return [*(by_cause.values() if len(by_cause) <= _MAX_BLAMED_LINES else [blamed]), others]

    def panels(self, refs: dict[tuple[str, str], GpuRef]) -> Iterator[Panel]:
        groups = self._groups(refs)
        for metric in self.metrics:
            read = {refs[key]: cells for key, cells in self._cells[metric.key].items() if key in refs}
            drawn = [own for group in groups if (own := [ref for ref in group if ref in read])]
            cells = [read[ref] for own in drawn for ref in own]
            # Of the many counters, only those that have counted something are worth a chart.
            if cells and (metric.unit or any(np.fmax.reduce(each.high) for each in cells)):
                lines = [_line(_name(own), [read[ref] for ref in own]) for own in drawn]
                yield Panel(metric.title, metric.unit, self._spacing(cells), lines)

    def _spacing(self, cells: Sequence[_Cells]) -> str:
        if not (spacing_ms := _median_spacing_ms(cells)):
            return "one reading"
        if all(each.count.max() == 1 for each in cells):
            return f"read every {every(spacing_ms)}"
        return f"read every {every(spacing_ms)}, averaged over {every(self._cell_ms)}"


def every(span_ms: int) -> str:
    """
    >>> [every(ms) for ms in (99, 1004, 2500, 60_013, 90_000, 300_000, 86_400_000)]
    ['0.099 s', '1 s', '2.5 s', '1 min', '90 s', '5 min', '24 h']
    """
    seconds = span_ms / 1000
    if seconds < 10:
        return f"{seconds:.2g} s"
    minutes, rest_s = divmod(round(seconds), 60)
    return f"{seconds:.0f} s" if rest_s and minutes < 3 else "1 min" if minutes == 1 else duration(seconds)


def _name(gpus: list[GpuRef]) -> str:
    return f"{'Mean of ' * (len(gpus) > 1)}{name_gpus(gpus)}"


class _Batch:
    """A node's samples that have the same GPUs and metrics, and so make one array."""

    def __init__(self, like: Sampled) -> None:
        self.like = like
        self.times_ms: list[int] = []
        self.values = bytearray()

    def takes(self, event: Sampled) -> bool:
        is_alike = (event.gpus, event.metrics) == (self.like.gpus, self.like.metrics)
        return is_alike and len(self.times_ms) < _SAMPLES_AT_ONCE

    def hand_to(self, charts: Iterable[_Chart]) -> None:
        shape = len(self.times_ms), len(self.like.gpus), len(self.like.metrics)
        times_ms, values = np.array(self.times_ms, np.int64), np.frombuffer(self.values, "<f8").reshape(shape)
        for chart in charts:
            chart.add(self.like, times_ms, values)


def read_panels(
    incidents: Iterable[Incident], records: Iterable[Record], span_ms: tuple[int, int]
) -> dict[str, list[Panel]]:
    """By incident's id."""
    charts = [chart for each in incidents if (chart := _Chart(each, span_ms)).metrics]
    by_node: dict[str, list[_Chart]] = defaultdict(list)
    for chart in charts:
        for node in chart.nodes:
            by_node[node].append(chart)
    infos: dict[tuple[str, str], GpuInfo] = {}
    batches: dict[str, _Batch] = {}
    for record in records if charts else ():
        event = record.message.event
        if not (
            isinstance(event, Samples | SampleBlock | Inventory | Bindings)
            and (own := by_node.get(event.node))
        ):
            continue
        if isinstance(event, Inventory):
            infos |= {(event.node, each.id): each for each in event.gpus}
        elif isinstance(event, Bindings):
            for chart in own:
                if record.time_ms < to_ms(chart.incident.opened_at):
                    chart.bindings[event.node] = event.bindings
        else:
            if not (batch := batches.get(event.node)) or not batch.takes(event):
                if batch:
                    batch.hand_to(own)
                batch = batches[event.node] = _Batch(event)
            block = event.as_block() if isinstance(event, Samples) else event
            time_ms = record.time_ms - record.message.age_ms
            batch.times_ms += [time_ms - age_ms for age_ms in block.ages_ms]
            batch.values += block.values
    for node, batch in batches.items():
        batch.hand_to(by_node[node])
    in_order = sorted(infos.items(), key=lambda item: (item[0][0], item[1].index or 0))
    refs = {key: GpuRef(key[0], each.index, each.uuid, each.pci) for key, each in in_order}
    return {chart.incident.id: list(chart.panels(refs)) for chart in charts}
