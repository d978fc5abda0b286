"""Puts one GPU together from dcgm-exporter's series, which repeat it for each MIG instance and sharer."""

import re
from collections import defaultdict
from collections.abc import Sequence
from math import nan
from typing import NamedTuple, Protocol

from collectors.gpus.amd_card import AMD_MARK, AmdCard
from collectors.gpus.elementwise import Value, choose, fill, is_known, only_known, or_else, rounded
from collectors.gpus.reading import Consumer, Device, fill_utilization, utilization_pct
from collectors.kernel.driver_messages import pci_address
from schemas.events import MAX_SLICES_PER_GPU, GpuInfo, Slice
from schemas.gpu_models import mig_share
from schemas.metrics import FALLBACKS, METRICS

# On a MIG row these are the instance's own. Every other value is the board's, repeated.
_PER_INSTANCE = re.compile(r".*_activity_pct|memory_\w+_mib")
_ZERO_IS_UNSUPPORTED = frozenset(name for name, each in METRICS.items() if each.minimum > 0)

_Places = list[tuple[int, str]]


class Series(NamedTuple):
    gpu: str
    metric: str
    # The factor to our unit.
    factor: float
    labels: dict[str, str]


class Card(Protocol):
    """One GPU's series, whose labels are parsed once. `readings` has each one's value in our unit, or NaN."""

    def device(self, readings: Sequence[float]) -> Device: ...

    def columns(self, readings: Sequence[Value]) -> tuple[dict[str, Value], list[Value]]:
        """For a GPU that has no slices: its metrics, and the values that decide the rest of its device."""


def card_of(series: Sequence[Series]) -> Card:
    return AmdCard(series) if all(AMD_MARK in each.labels for each in series) else _DcgmCard(series)


class _DcgmCard:
    def __init__(self, series: Sequence[Series]) -> None:
        self._identity = series[0].gpu
        self._labels: dict[str, str] = {}
        self._instances: dict[int, _Places] = defaultdict(list)
        self._profiles: dict[int, str] = {}
        self._last_xids: list[int] = []
        self._xid_counts: list[tuple[int, int]] = []
        self._infos: dict[int | None, GpuInfo] = {}
        consumers: dict[Consumer | None, None] = {}
        own: _Places = []
        borrowed: _Places = []
        parsed = None
        for at, (_, metric, _, labels) in enumerate(series):
            if labels is not parsed:
                self._labels |= (parsed := labels)
                instance = _number(labels.get("GPU_I_ID"))
                consumers[consumer := _consumer(labels, instance)] = None
                if instance is not None:
                    self._profiles[instance] = labels.get("GPU_I_PROFILE", "")
            if metric == "xid":
                self._last_xids.append(at)
            elif metric == "xid_count":
                self._xid_counts += [(at, code)] if (code := _number(labels.get("xid"))) else []
            elif instance is not None and _PER_INSTANCE.fullmatch(metric):
                self._instances[instance].append((at, metric))
            else:
                (borrowed if consumer or instance is not None else own).append((at, metric))
        # Rows that name a pod may be that pod's part, so a row that names none is the better one.
        self._board = own + borrowed
        self._xid_places = self._last_xids + [at for at, _ in self._xid_counts]
        self._consumers = list(filter(None, consumers))
        self._model = self._label("modelName", "model_name", "model")
        self._shares = {
            instance: mig_share(self._model, _number(profile.partition("g")[0]) or 1)
            for instance, profile in sorted(self._profiles.items())[:MAX_SLICES_PER_GPU]
        }

    def _label(self, *names: str) -> str | None:
        return next(filter(None, map(self._labels.get, names)), None)

    def columns(self, readings: Sequence[Value]) -> tuple[dict[str, Value], list[Value]]:
        metrics = _metrics(self._board, readings)
        metrics["utilization_pct"] = utilization_pct(metrics)
        return metrics, [_listed_memory_mib(metrics), *(readings[at] for at in self._xid_places)]

    def device(self, readings: Sequence[float]) -> Device:
        def known(places: _Places) -> dict[str, float]:
            return only_known(_metrics(places, readings))

        metrics = known(self._board)
        slices = [
            Slice(self._identity, at, share, self._profiles[at], (), known(self._instances[at]))
            for at, share in self._shares.items()
        ]
        if (
            "memory_used_mib" not in metrics
            and slices
            and all("memory_used_mib" in each.metrics for each in slices)
        ):
            metrics["memory_used_mib"] = sum(each.metrics["memory_used_mib"] for each in slices)
        info = self._info(int(_listed_memory_mib(metrics)) or None)
        device = Device(info, metrics, slices, consumers=self._consumers)
        if gauges := {at: readings[at] for at in self._xid_places if is_known(readings[at])}:
            device.has_xid_gauge = True
            device.xid_marks = {int(code): 0.0 for at in self._last_xids if (code := gauges.get(at))}
            device.xid_marks |= {code: count for at, code in self._xid_counts if (count := gauges.get(at))}
        fill_utilization(device)
        return device

    def _info(self, rounded_mib: int | None) -> GpuInfo:
        if rounded_mib not in self._infos:
            labels = self._labels
            self._infos[rounded_mib] = GpuInfo(
                id=self._identity,
                index=_number(labels.get("gpu", "").removeprefix("nvidia")),
                uuid=self._identity if self._identity.startswith("GPU-") else None,
                model=self._model,
                pci=pci_address(
                    self._label("pci_bus_id", "DCGM_FI_DEV_PCI_BUSID", "DCGM_FI_DEV_PCI_BUS_ID") or ""
                ),
                memory_total_mib=rounded_mib,
                serial=self._label("DCGM_FI_DEV_SERIAL", "DCGM_FI_DEV_BOARD_SERIAL"),
                # The `device` label is the exporter's own number, not the minor.
                minor=_number(self._label("DCGM_FI_DEV_MINOR_NUMBER", "DCGM_FI_DEV_GPU_MINOR_NUMBER")),
                driver=self._label("DCGM_FI_DRIVER_VERSION", "DCGM_FI_SYSTEM_DRIVER_VERSION"),
                vbios=labels.get("DCGM_FI_DEV_VBIOS_VERSION"),
            )
        return self._infos[rounded_mib]


def _listed_memory_mib(metrics: dict[str, Value]) -> Value:
    """0 if unknown. Summed from rounded parts, it wobbles by a MiB, which is no change of inventory."""
    total_mib = metrics.get("memory_total_mib", nan)
    is_real = (total_mib > 50) & (total_mib <= METRICS["memory_total_mib"].maximum)
    return choose(is_real, rounded(total_mib / 100) * 100, 0)


def _metrics(places: _Places, readings: Sequence[Value]) -> dict[str, Value]:
    """Of several values for one metric, the first."""
    values: dict[str, Value] = {}
    for at, metric in reversed(places):
        values[metric] = or_else(readings[at], values[metric]) if metric in values else readings[at]
    for metric in _ZERO_IS_UNSUPPORTED.intersection(values):
        values[metric] = choose(values[metric] == 0, nan, values[metric])
    free_mib, reserved_mib = values.pop("memory_free_mib", None), values.pop("memory_reserved_mib", 0)
    if free_mib is not None and "memory_used_mib" in values:
        fill(values, "memory_total_mib", values["memory_used_mib"] + free_mib + or_else(reserved_mib, 0))
    for metric, fallback in FALLBACKS.items():
        if fallback in values:
            fill(values, metric, values.pop(fallback))
    return values


def _consumer(labels: dict[str, str], instance: int | None) -> Consumer | None:
    pod, job = labels.get("pod") or labels.get("pod_name", ""), labels.get("hpc_job", "")
    namespace = labels.get("namespace") or labels.get("pod_namespace", "")
    return Consumer(instance, namespace, pod, job, labels.get("vgpu", "")) if pod or job else None


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch("[0-9]{1,4}", text) else None
