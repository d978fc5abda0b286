"""Reads a dcgm-exporter page.

A Prometheus parser would refuse the whole page for one bad line, and the exporter prints such
lines: it doesn't escape label values, and it writes an error's text in place of a number.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from math import isfinite
from typing import NamedTuple

from collectors.gpus.dcgm_card import Card, Series
from collectors.gpus.reading import Device
from schemas.events import BLANKS, MAX_COUNT, MAX_GPUS_PER_NODE
from schemas.text import clean_name

_MIB = 1 << 20
# Each metric's names without their prefix, before and since DCGM 4.6, and the factor to our unit.
_NAMES: dict[str, tuple[str, float]] = {
    "utilization_pct": ("GPU_UTIL GPU_UTIL_RATIO", 1),
    "memory_activity_pct": ("MEM_COPY_UTIL", 1),
    "encoder_pct": ("ENC_UTIL", 1),
    "decoder_pct": ("DEC_UTIL", 1),
    "engine_activity_pct": ("GR_ENGINE_ACTIVE GR_ENGINE_UTIL_RATIO", 100),
    "sm_activity_pct": ("SM_ACTIVE SM_UTIL_RATIO", 100),
    "tensor_activity_pct": ("PIPE_TENSOR_ACTIVE TENSOR_UTIL_RATIO", 100),
    "dram_activity_pct": ("DRAM_ACTIVE DRAM_UTIL_RATIO", 100),
    "memory_used_mib": ("FB_USED", 1),
    "memory_total_mib": ("FB_TOTAL", 1),
    "memory_free_mib": ("FB_FREE", 1),
    "memory_reserved_mib": ("FB_RESERVED", 1),
    "temperature_c": ("GPU_TEMP GPU_TEMP_CELSIUS", 1),
    "memory_temperature_c": ("MEMORY_TEMP MEMORY_TEMP_CELSIUS", 1),
    "temperature_margin_c": ("GPU_TEMP_LIMIT GPU_TEMP_MARGIN_CELSIUS", 1),
    "slowdown_temperature_c": ("SLOWDOWN_TEMP GPU_TEMP_SLOWDOWN_CELSIUS", 1),
    "power_w": ("POWER_USAGE BOARD_POWER_WATTS", 1),
    "power_limit_w": ("ENFORCED_POWER_LIMIT BOARD_POWER_LIMIT_ENFORCED_WATTS", 1),
    "requested_power_limit_w": ("POWER_MGMT_LIMIT BOARD_POWER_LIMIT_REQUESTED_WATTS", 1),
    "energy_j": ("TOTAL_ENERGY_CONSUMPTION", 1e-3),
    "sm_clock_mhz": ("SM_CLOCK", 1),
    "max_sm_clock_mhz": ("MAX_SM_CLOCK", 1),
    "memory_clock_mhz": ("MEM_CLOCK", 1),
    "clock_reasons": ("CLOCK_THROTTLE_REASONS CLOCKS_EVENT_REASONS", 1),
    "pcie_tx_mib_s": ("PCIE_TX_BYTES", 1 / _MIB),
    "pcie_rx_mib_s": ("PCIE_RX_BYTES", 1 / _MIB),
    "pcie_width": ("PCIE_LINK_WIDTH", 1),
    "max_pcie_width": ("PCIE_MAX_LINK_WIDTH", 1),
    "pcie_generation": ("PCIE_LINK_GEN", 1),
    "pcie_replays": ("PCIE_REPLAY_COUNTER PCIE_REPLAY_TOTAL", 1),
    "nvlink_tx_mib_s": ("NVLINK_TX_BYTES", 1 / _MIB),
    "nvlink_rx_mib_s": ("NVLINK_RX_BYTES", 1 / _MIB),
    # Typed as a counter, but it is a rate.
    "nvlink_mib_s": ("NVLINK_BANDWIDTH_TOTAL NVLINK_THROUGHPUT_TOTAL", 1),
    # A second pair of names is another field of DCGM's that counts the same.
    "nvlink_crc_errors": (
        "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL NVLINK_CRC_FLIT_ERROR_TOTAL "
        "NVLINK_ERROR_DL_CRC NVLINK_CRC_ERROR_TOTAL",
        1,
    ),
    "nvlink_data_crc_errors": ("NVLINK_CRC_DATA_ERROR_COUNT_TOTAL NVLINK_CRC_DATA_ERROR_TOTAL", 1),
    "nvlink_replays": (
        "NVLINK_REPLAY_ERROR_COUNT_TOTAL NVLINK_REPLAY_ERROR_TOTAL "
        "NVLINK_ERROR_DL_REPLAY NVLINK_REPLAY_TOTAL",
        1,
    ),
    "nvlink_recoveries": (
        "NVLINK_RECOVERY_ERROR_COUNT_TOTAL NVLINK_RECOVERY_ERROR_TOTAL "
        "NVLINK_ERROR_DL_RECOVERY NVLINK_RECOVERY_TOTAL",
        1,
    ),
    "ecc_corrected": ("ECC_SBE_VOL_TOTAL", 1),
    "ecc_uncorrected": ("ECC_DBE_VOL_TOTAL", 1),
    "ecc_aggregate_corrected": ("ECC_SBE_AGG_TOTAL", 1),
    "ecc_aggregate_uncorrected": ("ECC_DBE_AGG_TOTAL", 1),
    "remapped_rows_corrected": ("CORRECTABLE_REMAPPED_ROWS ROW_REMAP_CORRECTABLE_TOTAL", 1),
    "remapped_rows_uncorrected": ("UNCORRECTABLE_REMAPPED_ROWS ROW_REMAP_UNCORRECTABLE_TOTAL", 1),
    "remap_pending": ("ROW_REMAP_PENDING", 1),
    "remap_failed": ("ROW_REMAP_FAILURE ROW_REMAP_FAILED", 1),
    "retirement_pending": ("RETIRED_PENDING PAGE_RETIRED_PENDING", 1),
    "sram_threshold_exceeded": ("THRESHOLD_SRM SRAM_EXCEEDED", 1),
    "memory_unrepairable": ("MEMORY_UNREPAIRABLE_FLAG MEMORY_UNREPAIRABLE", 1),
    "recovery_action": ("GET_GPU_RECOVERY_ACTION GPU_RECOVERY_ACTION", 1),
    "fabric_state": ("FABRIC_MANAGER_STATUS", 1),
    "fabric_health_summary": ("FABRIC_HEALTH_SUMMARY", 1),
    "fabric_health_mask": ("FABRIC_HEALTH_MASK", 1),
    "xid": ("XID_ERRORS XID_ERROR", 1),
    "xid_count": ("XID_ERRORS_COUNT", 1),
}
METRICS_BY_FIELD = {
    name: (metric, factor) for metric, (names, factor) in _NAMES.items() for name in names.split()
}
# These go past the 32-bit blanks, so only the pipeline drops a counter that reads exactly one of those.
_WIDE = re.compile(r"energy_j|nvlink_.*|ecc_.*|pcie_(?:.x_mib_s|replays)")

MAX_LINE_CHARS = 8192
_PREFIX = re.compile("DCGM_(?:FI_DEV|FI_PROF|EXP)_")
_LINE = re.compile(r"\s*(DCGM_\w+)\{(.*)\}\s+(\S+)")
_LABEL = re.compile(r'\b(\w+)="(.*?)"(?=\s*(?:,\s*\w+="|,?\s*$))')


class Line(NamedTuple):
    series: Series
    value: float | None


def read_page(page: str, select: Callable[[list[Line]], list[Line]] = list) -> list[Device]:
    """`select` picks one host's lines."""
    lines = []
    for text in page.splitlines():
        match = _LINE.match(text) if len(text) <= MAX_LINE_CHARS else None
        if match and (series := series_of(match[1], read_labels(match[2]))):
            lines.append(Line(series, _value(series, match[3])))
    by_gpu: dict[str, list[Line]] = defaultdict(list)
    for line in select(lines):
        if line.series.gpu in by_gpu or len(by_gpu) < MAX_GPUS_PER_NODE:
            by_gpu[line.series.gpu].append(line)
    devices = (Card([each for each, _ in own]).device([value for _, value in own]) for own in by_gpu.values())
    return sorted(devices, key=lambda device: device.info.index or 0)


def metric_of(name: str) -> tuple[str, float] | None:
    """Ours for a DCGM name, and the factor to our unit."""
    prefix = _PREFIX.match(name)
    return METRICS_BY_FIELD.get(name[prefix.end() :]) if prefix else None


def series_of(name: str, labels: dict[str, str]) -> Series | None:
    """None for a metric that we don't read, and for the series of anything but a GPU."""
    gpu = labels.get("UUID") or labels.get("uuid") or labels.get("gpu_uuid") or labels.get("gpu")
    known = metric_of(name)
    return Series(gpu, *known, labels) if gpu and known and "nvlink" not in labels else None


# Every metric of a GPU repeats the same labels.
@lru_cache(maxsize=256)
def read_labels(text: str) -> dict[str, str]:
    return clean_labels(dict(_LABEL.findall(text)))


def clean_labels(labels: dict[str, str]) -> dict[str, str]:
    return {name: clean_name(value) for name, value in labels.items() if value and "<<<" not in value}


def blank_from(metric: str) -> int:
    return MAX_COUNT + 1 if _WIDE.fullmatch(metric) else BLANKS[0]


def _value(series: Series, text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return round(value * series.factor, 2) if isfinite(value) and value < blank_from(series.metric) else None
