"""A simulated fleet's past, stored as Prometheus would have scraped it from dcgm-exporter."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from math import isnan
from pathlib import Path

from benchmarks.speed.fleet import FIELDS, simulate
from collectors.gpus.dcgm_page import metric_of
from schemas.clock import HOUR_MS
from schemas.events import Binding, Bindings, GpuInfo, Inventory, Samples
from tests.support.prometheus import load_history

STEP_S = 30
# The simulator is slower than what is measured, so the same hours are repeated.
_LAP_HOURS = 6
_FACTORS = {metric: known[1] for metric, name in FIELDS.items() if (known := metric_of(name))}

# By a series's name and labels, its seconds and its values.
_Lap = dict[tuple[str, str], tuple["array[int]", "array[float]"]]


def _labels(node: str, info: GpuInfo, binding: Binding | None) -> str:
    labels = {"gpu": info.index, "UUID": info.uuid, "pci_bus_id": f"{info.pci}.0", "modelName": info.model}
    labels |= {"Hostname": node} | ({"namespace": binding.namespace, "pod": binding.pod} if binding else {})
    return ",".join([_target(node), *(f'{name}="{value}"' for name, value in labels.items() if value != "")])


def _target(node: str) -> str:
    return f'job="gpus",instance="{node}:9400"'


def _simulated(gpus: int, hours: int) -> _Lap:
    lap: _Lap = defaultdict(lambda: (array("q"), array("d")))
    infos: dict[str, GpuInfo] = {}
    held: dict[str, dict[str, Binding]] = defaultdict(dict)

    def add(name: str, labels: str, time_ms: int, value: float) -> None:
        times_s, values = lap[name, labels]
        if not times_s or time_ms // 1000 > times_s[-1]:
            times_s.append(time_ms // 1000)
            values.append(value)

    for time_ms, message in simulate(gpus, hours * 60, interval_s=STEP_S):
        match event := message.event:
            case Inventory():
                infos |= {info.id: info for info in event.gpus}
            case Bindings():
                held[event.node] = {gpu: binding for binding in event.bindings for gpu in binding.gpus}
            case Samples():
                add("up", _target(event.node), time_ms, 1)
                for at, gpu in enumerate(event.gpus):
                    labels = _labels(event.node, infos[gpu], held[event.node].get(gpu))
                    for metric, value in zip(
                        event.metrics, event.values[at * len(event.metrics) :], strict=False
                    ):
                        if metric in FIELDS and value is not None and not isnan(value):
                            add(FIELDS[metric], labels, time_ms, value / _FACTORS[metric])
    return lap


def _lines(lap: _Lap, later_s: int) -> Iterator[str]:
    for (name, labels), (times_s, values) in sorted(lap.items()):
        title = f"{name}{{{labels}}}"
        pairs = zip(times_s, values, strict=True)
        yield "".join([f"{title} {round(value, 6)} {time_s + later_s}\n" for time_s, value in pairs])


def store_fleet(folder: Path, gpus: int, hours: int) -> tuple[int, int]:
    """Returns the period, in milliseconds."""
    lap = _simulated(gpus, min(hours, _LAP_HOURS))
    for hour in range(0, hours, _LAP_HOURS):
        load_history(folder, _lines(lap, hour * 3600))
    since_ms = min(times_s[0] for times_s, _ in lap.values()) // STEP_S * STEP_S * 1000
    return since_ms, since_ms + hours * HOUR_MS
