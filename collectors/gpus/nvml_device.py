"""Reads one GPU through NVML. Runs only in the sampler process, since any of these calls can hang."""

import time
import uuid
from collections.abc import Callable, Iterator
from math import isfinite
from typing import Any

import pynvml as nvml

from collectors.gpus.nvml_calls import NO_VALUE, ask, field_values
from collectors.gpus.nvml_health import fabric_info, health_metrics
from collectors.gpus.reading import Device, fill_utilization
from collectors.kernel.driver_messages import pci_address
from schemas.events import GpuInfo, Process, Slice
from schemas.gpu_models import mig_share
from schemas.text import clean_name

_MIB = 1 << 20
_ALL_LINKS = 0xFFFFFFFF
# The clock-event counters are left alone: their ids changed between drivers 580 and 590.
_FIELDS = {
    "memory_temperature_c": nvml.NVML_FI_DEV_MEMORY_TEMP,
    "nvlink_tx_mib_s": (nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, _ALL_LINKS),
    "nvlink_rx_mib_s": (nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, _ALL_LINKS),
}
_LINK_FIELDS = (
    ("nvlink_replays", nvml.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY),
    ("nvlink_crc_errors", nvml.NVML_FI_DEV_NVLINK_ERROR_DL_CRC),
    ("nvlink_recoveries", nvml.NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY),
    # Blackwell counts recoveries here instead.
    ("nvlink_recoveries", nvml.NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS),
)
_VIDEO_GETTERS = {
    "encoder_pct": nvml.nvmlDeviceGetEncoderUtilization,
    "decoder_pct": nvml.nvmlDeviceGetDecoderUtilization,
}
_GPM_METRICS = {
    "engine_activity_pct": nvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    "sm_activity_pct": nvml.NVML_GPM_METRIC_SM_UTIL,
    "tensor_activity_pct": nvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "dram_activity_pct": nvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
    "pcie_tx_mib_s": nvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC,
    "pcie_rx_mib_s": nvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC,
}
# Each metric's getter, its arguments after the handle, and the factor to our unit.
_GETTERS: dict[str, tuple[Callable[..., Any], tuple[int, ...], float]] = {
    "power_w": (nvml.nvmlDeviceGetPowerUsage, (), 1e-3),
    "power_limit_w": (nvml.nvmlDeviceGetEnforcedPowerLimit, (), 1e-3),
    "energy_j": (nvml.nvmlDeviceGetTotalEnergyConsumption, (), 1e-3),
    "temperature_margin_c": (nvml.nvmlDeviceGetMarginTemperature, (), 1),
    "slowdown_temperature_c": (
        nvml.nvmlDeviceGetTemperatureThreshold,
        (nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN,),
        1,
    ),
    "sm_clock_mhz": (nvml.nvmlDeviceGetClockInfo, (nvml.NVML_CLOCK_SM,), 1),
    "memory_clock_mhz": (nvml.nvmlDeviceGetClockInfo, (nvml.NVML_CLOCK_MEM,), 1),
    "max_sm_clock_mhz": (nvml.nvmlDeviceGetMaxClockInfo, (nvml.NVML_CLOCK_SM,), 1),
    "pcie_width": (nvml.nvmlDeviceGetCurrPcieLinkWidth, (), 1),
    "max_pcie_width": (nvml.nvmlDeviceGetMaxPcieLinkWidth, (), 1),
    "pcie_generation": (nvml.nvmlDeviceGetCurrPcieLinkGeneration, (), 1),
    "pcie_replays": (nvml.nvmlDeviceGetPcieReplayCounter, (), 1),
    "ecc_corrected": (
        nvml.nvmlDeviceGetTotalEccErrors,
        (nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, nvml.NVML_VOLATILE_ECC),
        1,
    ),
    "ecc_uncorrected": (
        nvml.nvmlDeviceGetTotalEccErrors,
        (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC),
        1,
    ),
}


def _rounded(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: round(value, 2) for name, value in metrics.items() if value is not None and isfinite(value)}


def _name(getter: Callable[..., Any], handle: Any) -> str | None:
    text = ask(getter, on=handle)
    return clean_name(text) if text and text not in ("N/A", "0") else None


def _memory(handle: Any) -> dict[str, float]:
    # Version 1 counts the driver's reserved memory as used.
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, on=handle, args=(nvml.nvmlMemory_v2,))
    memory = memory or ask(nvml.nvmlDeviceGetMemoryInfo, on=handle)
    return (
        {"memory_used_mib": memory.used // _MIB, "memory_total_mib": memory.total // _MIB} if memory else {}
    )


class _Activity:
    """GPM gives means between two samples, so each tick's sample is kept for the next."""

    def __init__(self) -> None:
        self._samples = [nvml.nvmlGpmSampleAlloc(), nvml.nvmlGpmSampleAlloc()]
        self._has_earlier = False

    def read(self, handle: Any, instance: int | None) -> dict[str, float]:
        earlier, now = self._samples
        if instance is None:
            taken = ask(nvml.nvmlGpmSampleGet, on=handle, args=(now,))
        else:
            taken = ask(nvml.nvmlGpmMigSampleGet, on=handle, args=(instance, now))
        self._samples.reverse()
        comparable, self._has_earlier = self._has_earlier, taken is not None
        if not (comparable and self._has_earlier):
            return {}
        request = nvml.c_nvmlGpmMetricsGet_t(
            nvml.NVML_GPM_METRICS_GET_VERSION, len(_GPM_METRICS), earlier, now
        )
        for position, metric_id in enumerate(_GPM_METRICS.values()):
            request.metrics[position].metricId = metric_id
        if ask(nvml.nvmlGpmMetricsGet, on=request) is None:
            return {}
        answers = zip(_GPM_METRICS, request.metrics, strict=False)
        return {name: metric.value for name, metric in answers if metric.nvmlReturn == nvml.NVML_SUCCESS}

    def free(self) -> None:
        for sample in self._samples:
            nvml.nvmlGpmSampleFree(sample)


class NvmlGpu:
    def __init__(self, index: int, driver: str) -> None:
        self._handle = handle = nvml.nvmlDeviceGetHandleByIndex(index)
        identity = clean_name(nvml.nvmlDeviceGetUUID(handle))
        pci = ask(nvml.nvmlDeviceGetPciInfo, on=handle)
        self.info = GpuInfo(
            id=identity,
            index=index,
            uuid=identity,
            model=_name(nvml.nvmlDeviceGetName, handle),
            pci=pci and pci_address(pci.busId),
            serial=_name(nvml.nvmlDeviceGetSerial, handle),
            minor=ask(nvml.nvmlDeviceGetMinorNumber, on=handle),
            memory_total_mib=int(_memory(handle).get("memory_total_mib", 0)) or None,
            driver=clean_name(driver) or None,
            vbios=_name(nvml.nvmlDeviceGetVbiosVersion, handle),
            nvlink_domain=self._nvlink_domain(),
        )
        support = ask(nvml.nvmlGpmQueryDeviceSupport, on=handle)
        self._has_gpm = bool(support and support.isSupportedDevice)
        self._activity: dict[int | None, _Activity] = {}
        self._links = range(int(field_values(handle, [nvml.NVML_FI_DEV_NVLINK_LINK_COUNT])[0] or 0))
        self._counters: dict[str, tuple[float, float]] = {}
        self._processes_since_us = time.time_ns() // 1000
        self.mig_change_pending = False

    def _nvlink_domain(self) -> str | None:
        fabric = fabric_info(self._handle)
        if fabric is None or not any(fabric.clusterUuid):
            return None
        return f"{uuid.UUID(bytes=bytes(fabric.clusterUuid))}.{fabric.cliqueId}"

    def read(self) -> Device:
        current, pending = ask(nvml.nvmlDeviceGetMigMode, on=self._handle) or (None, None)
        self.mig_change_pending = current != pending
        slices = list(self._slices()) if current else []
        for gone in self._activity.keys() - {each.instance for each in slices} - {None}:
            self._activity.pop(gone).free()
        found = {} if current else self._gpm(None)
        found |= dict(self._metrics(has_pcie="pcie_tx_mib_s" in found), mig_enabled=current)
        device = Device(self.info, _rounded(found), slices)
        self._add_processes(device)
        fill_utilization(device)
        return device

    def _gpm(self, instance: int | None) -> dict[str, Any]:
        if not self._has_gpm:
            return {}
        if instance not in self._activity:
            self._activity[instance] = _Activity()
        return self._activity[instance].read(self._handle, instance)

    def _metrics(self, has_pcie: bool) -> Iterator[tuple[str, float | None]]:
        handle = self._handle
        if rates := ask(nvml.nvmlDeviceGetUtilizationRates, on=handle):
            yield from (
                (("utilization_pct", rates.gpu), ("memory_activity_pct", rates.memory))
                if rates.gpu <= 100
                else ()
            )
        for name, getter in _VIDEO_GETTERS.items():
            if load_and_period := ask(getter, on=handle):
                yield name, load_and_period[0]
        yield from _memory(handle).items()
        temperature = (nvml.nvmlDeviceGetTemperatureV, nvml.nvmlDeviceGetTemperature)
        yield "temperature_c", ask(*temperature, on=handle, args=(nvml.NVML_TEMPERATURE_GPU,))
        reasons = (
            nvml.nvmlDeviceGetCurrentClocksEventReasons,
            nvml.nvmlDeviceGetCurrentClocksThrottleReasons,
        )
        yield "clock_reasons", ask(*reasons, on=handle)
        for name, (getter, args, factor) in _GETTERS.items():
            if (value := ask(getter, on=handle, args=args)) is not None:
                yield name, value * factor
        yield from health_metrics(handle)
        for name, value in zip(_FIELDS, field_values(handle, list(_FIELDS.values())), strict=True):
            if name.endswith("_mib_s"):
                yield name, self._rate_mib_s(name, value)
            elif value or name != "memory_temperature_c":
                yield name, value
        yield from self._link_errors()
        # Each of these blocks for 20 ms, so they serve only where GPM doesn't.
        for name, counter in () if has_pcie else (("pcie_tx_mib_s", 0), ("pcie_rx_mib_s", 1)):
            if (kib_s := ask(nvml.nvmlDeviceGetPcieThroughput, on=handle, args=(counter,))) is not None:
                yield name, kib_s / 1024

    def _rate_mib_s(self, name: str, total_kib: float | None) -> float | None:
        earlier, now_s = self._counters.pop(name, None), time.monotonic()
        if total_kib is None:
            return None
        self._counters[name] = total_kib, now_s
        return (
            (total_kib - earlier[0]) / 1024 / (now_s - earlier[1])
            if earlier and total_kib >= earlier[0]
            else None
        )

    def _link_errors(self) -> Iterator[tuple[str, float]]:
        states = [ask(nvml.nvmlDeviceGetNvLinkState, on=self._handle, args=(link,)) for link in self._links]
        if any(state is not None for state in states):
            yield from (("nvlinks", len(states)), ("nvlinks_up", states.count(nvml.NVML_FEATURE_ENABLED)))
        for name, field in _LINK_FIELDS:
            counts = [
                count
                for count in field_values(self._handle, [(field, link) for link in self._links])
                if count is not None
            ]
            if counts:
                yield name, sum(counts)

    def _slices(self) -> Iterator[Slice]:
        """Handles go stale when MIG is reconfigured, so they are looked up anew each time."""
        by_instance: dict[int, list[Any]] = {}
        for position in range(ask(nvml.nvmlDeviceGetMaxMigDeviceCount, on=self._handle) or 0):
            mig = ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, on=self._handle, args=(position,))
            if mig is not None and (instance := ask(nvml.nvmlDeviceGetGpuInstanceId, on=mig)) is not None:
                by_instance.setdefault(instance, []).append(mig)
        for instance, migs in by_instance.items():
            attributes = ask(nvml.nvmlDeviceGetAttributes, on=migs[0])
            share = mig_share(self.info.model, attributes.gpuInstanceSliceCount if attributes else 1)
            profile = (_name(nvml.nvmlDeviceGetName, migs[0]) or "").partition(" MIG ")[2]
            uuids = tuple(filter(None, (_name(nvml.nvmlDeviceGetUUID, mig) for mig in migs)))
            metrics = _rounded(_memory(migs[0]) | self._gpm(instance))
            yield Slice(self.info.id, instance, share, profile, uuids, metrics)

    def _add_processes(self, device: Device) -> None:
        handle = self._handle
        computing = [
            *(ask(nvml.nvmlDeviceGetComputeRunningProcesses, on=handle) or ()),
            *(ask(nvml.nvmlDeviceGetMPSComputeRunningProcesses, on=handle) or ()),
        ]
        drawing = ask(nvml.nvmlDeviceGetGraphicsRunningProcesses, on=handle) or ()
        if not (running := {process.pid: process for process in (*drawing, *computing)}):
            return
        device.graphics_pids = sorted(running.keys() - {process.pid for process in computing})
        # Samples leave out a process that did nothing, and there are none at all if nobody did.
        samples = ask(nvml.nvmlDeviceGetProcessUtilization, on=handle, args=(self._processes_since_us,))
        self._processes_since_us = time.time_ns() // 1000
        utilization_pct = {sample.pid: sample.smUtil for sample in samples or () if sample.smUtil <= 100}
        for pid, process in running.items():
            if device.slices and process.gpuInstanceId not in NO_VALUE:
                device.instance_of_pid[pid] = process.gpuInstanceId
            memory_mib = None if process.usedGpuMemory is None else process.usedGpuMemory // _MIB
            device.processes.append(
                Process(self.info.id, pid, "", memory_mib, utilization_pct.get(pid, 0 if samples else None))
            )
