"""Puts one GPU together from the series of AMD's exporter, which lists each partition as a GPU of its own."""

from collections import defaultdict
from collections.abc import Sequence
from math import nan
from typing import TYPE_CHECKING

from collectors.gpus.elementwise import Value, choose, fill, highest, is_known, only_known, or_else, rounded
from collectors.gpus.reading import Consumer, Device
from schemas.events import MAX_SLICES_PER_GPU, GpuInfo, Slice
from schemas.gpu_models import amd_model, memory_mib
from schemas.health import MARKED_UNHEALTHY
from schemas.metrics import SOURCE_FIELDS
from schemas.vendors import AMD, AMD_PARTITIONS, SLOWDOWN_REASONS, vendor_of

if TYPE_CHECKING:
    from collectors.gpus.dcgm_card import Series

# A label that no exporter can give, since Prometheus keeps such names for itself.
AMD_MARK = "__amd__"
# The energy counter has a name of its own until it is read, because its blanks are not DCGM's.
ENERGY_UJ = "energy_uj"

_PER_PARTITION = ("engine_activity_pct", "memory_used_mib", "memory_total_mib")
# Before version 1.4 these read 0 where they are unsupported, and power still does on later partitions.
_NEVER_ZERO = ("power_w", "energy_j", "temperature_c", "edge_temperature_c")
_BLANKS = (2**16 - 1, 2**31 - 1, 2**32 - 1)
# The share of the time from which a limit counts as holding the clock down.
_LIMITED_PCT = 25
# A partition that reports this much of its GPU's memory reports the whole GPU's.
_WHOLE_MEMORY = 0.9

_Values = dict[str, list[Value]]


def partitions_in(labels: dict[str, str]) -> int:
    return AMD_PARTITIONS.get(labels.get("gpu_compute_partition_type", "").lower(), 1)


class AmdCard:
    """A partition becomes a slice, whose instance is the number by which amd-smi knows it."""

    def __init__(self, series: Sequence["Series"]) -> None:
        self._identity = series[0].gpu
        self._labels = {name: value for each in series for name, value in each.labels.items()}
        self._places = [
            (int(each.labels["gpu_id"]), "energy_j" if each.metric == ENERGY_UJ else each.metric)
            for each in series
        ]
        numbers = sorted({number for number, _ in self._places})
        self._index = min(int(each.labels["gpu"]) for each in series)
        self._partitions = numbers[:MAX_SLICES_PER_GPU] if partitions_in(self._labels) > 1 else []
        # An MI300A has six partitions in the mode in which an MI300X has eight.
        self._share = 1 / (len(numbers) if len(numbers) > 1 else partitions_in(self._labels))
        consumers = (self._consumer(each.labels) for each in series)
        self._consumers = list(filter(None, dict.fromkeys(consumers)))
        names = [self._labels.get(label) for label in ("card_series", "card_model", "model")]
        self._model = amd_model(
            next((name for name in names if vendor_of(name) is AMD), names[1] or names[2])
        )

    def _consumer(self, labels: dict[str, str]) -> Consumer | None:
        pod, job = labels.get("pod", ""), labels.get("job_id", "")
        if not (pod or job):
            return None
        instance = int(labels["gpu_id"]) if self._partitions else None
        return Consumer(
            instance, labels.get("namespace", ""), pod, job, slurm_user=labels.get("job_user", "")
        )

    def _sorted(self, readings: Sequence[Value]) -> tuple[_Values, dict[int, _Values]]:
        """The board's readings, and each partition's own."""
        board: _Values = defaultdict(list)
        by_partition: dict[int, _Values] = {number: defaultdict(list) for number in self._partitions}
        for (number, metric), value in zip(self._places, readings, strict=True):
            is_own = number in by_partition and metric in _PER_PARTITION
            (by_partition[number] if is_own else board)[metric].append(_reading(metric, value))
        return board, by_partition

    def columns(self, readings: Sequence[Value]) -> tuple[dict[str, Value], list[Value]]:
        metrics = _board_metrics(self._sorted(readings)[0])
        return metrics, [metrics.get("memory_total_mib", nan)]

    def device(self, readings: Sequence[float]) -> Device:
        board, by_partition = self._sorted(readings)
        metrics = only_known(_board_metrics(board))
        parts = {
            number: only_known({metric: round(_mean(values), 2) for metric, values in own.items()})
            for number, own in by_partition.items()
        }
        if parts:
            metrics |= self._take_whole_memory(list(parts.values()))
            if activity := [
                own["engine_activity_pct"] for own in parts.values() if "engine_activity_pct" in own
            ]:
                # As under MIG, a GPU works while any part of it does.
                metrics["utilization_pct"] = max(metrics.get("utilization_pct", 0), *activity)
        profile = self._labels.get("gpu_compute_partition_type", "").lower()
        slices = [
            Slice(self._identity, number, self._share, profile, (), own) for number, own in parts.items()
        ]
        return Device(self._info(metrics.get("memory_total_mib")), metrics, slices, consumers=self._consumers)

    def _take_whole_memory(self, parts: list[dict[str, float]]) -> dict[str, float]:
        """Some drivers give each partition's own memory, and others give the GPU's on the first or on all."""
        names = ("memory_used_mib", "memory_total_mib")
        totals_mib = [own["memory_total_mib"] for own in parts if "memory_total_mib" in own]
        whole_mib = min(len(parts) * min(totals_mib, default=0), memory_mib(self._model))
        whole: dict[str, float] = {}
        for own in reversed(parts):
            if own.get("memory_total_mib", 0) >= _WHOLE_MEMORY * whole_mib > 0:
                whole = {name: own.pop(name) for name in names if name in own}
        return whole or {
            name: sum(own[name] for own in parts) for name in names if all(name in own for own in parts)
        }

    def _info(self, total_mib: float | None) -> GpuInfo:
        serial = self._labels.get("serial_number")
        return GpuInfo(
            id=self._identity,
            index=self._index,
            model=self._model,
            serial=serial if serial == self._identity != str(self._index) else None,
            memory_total_mib=round(total_mib) if total_mib else None,
            driver=self._labels.get("driver_version"),
            vbios=self._labels.get("vbios_version"),
        )


def _reading(metric: str, value: Value) -> Value:
    """NaN for a blank, and for what is out of range."""
    field = SOURCE_FIELDS[metric]
    is_real = (value >= field.minimum) & (value <= (100 if metric.startswith("reason_") else field.maximum))
    for blank in (*_BLANKS, 0) if metric in _NEVER_ZERO else _BLANKS:
        is_real &= value != blank
    return choose(is_real, value, nan)


def _mean(values: Sequence[Value]) -> Value:
    count = sum(map(is_known, values))
    return sum(or_else(value, 0) for value in values) / choose(count > 0, count, nan)


def _board_metrics(board: _Values) -> dict[str, Value]:
    metrics = {metric: highest(values) for metric, values in board.items()}
    if clocks_mhz := board.get("sm_clock_mhz"):
        # Each compute die has a clock of its own.
        metrics["sm_clock_mhz"] = rounded(_mean(clocks_mhz))
    if healthy := board.get("recovery_action"):
        action = choose(sum(each == 0 for each in healthy) > 0, MARKED_UNHEALTHY, 0)
        metrics["recovery_action"] = choose(is_known(metrics["recovery_action"]), action, nan)
    if "edge_temperature_c" in metrics:
        fill(metrics, "temperature_c", metrics.pop("edge_temperature_c"))
    limited_pct = {
        bit: metrics.pop(f"reason_{name}")
        for name, bit in SLOWDOWN_REASONS.items()
        if f"reason_{name}" in metrics
    }
    if limited_pct:
        reasons = sum(bit * (pct >= _LIMITED_PCT) for bit, pct in limited_pct.items())
        metrics["clock_reasons"] = choose(is_known(highest(limited_pct.values())), reasons, nan)
    return metrics
