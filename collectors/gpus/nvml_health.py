"""What a GPU says of its own health, through NVML."""

import ctypes
from collections.abc import Iterator
from typing import Any

import pynvml as nvml

from collectors.gpus.nvml_calls import ask, field_values
from schemas.health import DRAIN_AND_RESET, RESET, FabricState

_REMAP_METRICS = ("remapped_rows_corrected", "remapped_rows_uncorrected", "remap_pending", "remap_failed")
# Newest first. The second lacks the health summary, and the third the health mask too.
_FABRIC_CALLS = (
    (nvml.nvmlDeviceGetGpuFabricInfoV, nvml.c_nvmlGpuFabricInfo_v3_t),
    (nvml.nvmlDeviceGetGpuFabricInfoV, nvml.c_nvmlGpuFabricInfo_v2_t),
    (nvml.nvmlDeviceGetGpuFabricInfo, nvml.c_nvmlGpuFabricInfo_t),
)


def health_metrics(handle: Any) -> Iterator[tuple[str, float | None]]:
    yield from zip(_REMAP_METRICS, ask(nvml.nvmlDeviceGetRemappedRows, on=handle) or (), strict=False)
    yield "retirement_pending", ask(nvml.nvmlDeviceGetRetiredPagesPendingStatus, on=handle)
    if repairs := ask(nvml.nvmlDeviceGetRepairStatus, on=handle):
        yield "repair_pending", int(any(repairs))
    yield "memory_unrepairable", ask(nvml.nvmlDeviceGetUnrepairableMemoryFlag_v1, on=handle)
    if sram := _filled(nvml.nvmlDeviceGetSramEccErrorStatus, nvml.c_nvmlEccSramErrorStatus_v1_t, handle):
        yield "sram_threshold_exceeded", sram.bThresholdExceeded
    yield "recovery_action", _recovery_action(handle)
    # The state is one byte, which the bindings read along with the padding after it.
    if (fabric := fabric_info(handle)) and (state := fabric.state & 0xFF):
        is_complete = state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED
        yield "fabric_state", FabricState.FAILED.value if is_complete and fabric.status else state
        yield "fabric_health_mask", getattr(fabric, "healthMask", 0) or None
        yield "fabric_health_summary", getattr(fabric, "healthSummary", 0) or None


def fabric_info(handle: Any) -> Any:
    return next(filter(None, (_filled(getter, shape, handle) for getter, shape in _FABRIC_CALLS)), None)


def _filled(getter: Any, shape: type[ctypes.Structure], handle: Any) -> Any:
    answer = shape()
    return None if ask(getter, on=handle, args=(ctypes.byref(answer),)) is None else answer


def _recovery_action(handle: Any) -> float | None:
    (action,) = field_values(handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if action is not None:
        return action
    # An older driver has two flags in its place.
    reset, drain = field_values(
        handle, [nvml.NVML_FI_DEV_RESET_STATUS, nvml.NVML_FI_DEV_DRAIN_AND_RESET_STATUS]
    )
    return DRAIN_AND_RESET if drain else RESET if reset else reset
