"""Reads a dcgm-exporter page.

A Prometheus parser would refuse the whole page for one bad line, and the exporter prints such
lines: it doesn't escape label values, and it writes an error's text in place of a number.
"""

import re
from collections import defaultdict
from functools import lru_cache
from math import isfinite

from collectors.driver_messages import pci_address
from collectors.gpus.survey import Claim, Device, fill_utilization, mig_share
from schemas.events import MAX_GPUS_PER_NODE, GpuInfo, Slice
from schemas.text import clean_name

_MIB = 1 << 20
# Each metric's names without their prefix, before and since DCGM 4.6, and the factor to our unit.
_NAMES: dict[str, tuple[str, float]] = {
    "utilization_pct": ("GPU_UTIL GPU_UTIL_RATIO", 1),
    "memory_activity_pct": ("MEM_COPY_UTIL", 1),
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
    "nvlink_crc_errors": ("NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL NVLINK_CRC_FLIT_ERROR_TOTAL", 1),
    "nvlink_data_crc_errors": ("NVLINK_CRC_DATA_ERROR_COUNT_TOTAL NVLINK_CRC_DATA_ERROR_TOTAL", 1),
    "nvlink_replays": ("NVLINK_REPLAY_ERROR_COUNT_TOTAL NVLINK_REPLAY_ERROR_TOTAL", 1),
    "nvlink_recoveries": ("NVLINK_RECOVERY_ERROR_COUNT_TOTAL NVLINK_RECOVERY_ERROR_TOTAL", 1),
    "ecc_corrected": ("ECC_SBE_VOL_TOTAL", 1),
    "ecc_uncorrected": ("ECC_DBE_VOL_TOTAL", 1),
    "remapped_rows_corrected": ("CORRECTABLE_REMAPPED_ROWS ROW_REMAP_CORRECTABLE_TOTAL", 1),
    "remapped_rows_uncorrected": ("UNCORRECTABLE_REMAPPED_ROWS ROW_REMAP_UNCORRECTABLE_TOTAL", 1),
    "remap_pending": ("ROW_REMAP_PENDING", 1),
    "remap_failed": ("ROW_REMAP_FAILURE ROW_REMAP_FAILED", 1),
    "xid": ("XID_ERRORS XID_ERROR", 1),
    "xid_count": ("XID_ERRORS_COUNT", 1),
}
METRICS_BY_FIELD = {
    name: (metric, factor) for metric, (names, factor) in _NAMES.items() for name in names.split()
}
# On a MIG row these are the instance's own. Every other value is the board's, repeated.
_PER_INSTANCE = re.compile(r".*_activity_pct|memory_\w+_mib")
# DCGM's blank values. The 32-bit ones are honest numbers in a 64-bit counter.
_BLANK_FROM, _BLANK_32_FROM = 2**47, 0x7FFFFFF0
_WIDE = re.compile(r"energy_j|nvlink_.*|ecc_.*|pcie_(?:.x_mib_s|replays)")

_LINE = re.compile(r"\s*DCGM_(?:FI_DEV|FI_PROF|EXP)_(\w+)\{(.*)\}\s+(\S+)")
_LABEL = re.compile(r'\b(\w+)="(.*?)"(?=\s*(?:,\s*\w+="|,?\s*$))')

_Values = dict[str, float]


class _Card:
    def __init__(self, identity: str) -> None:
        self.identity = identity
        self.labels: dict[str, str] = {}
        # Rows that name a pod may be that pod's part, so a row that names none is the better one.
        self.own: _Values = {}
        self.borrowed: _Values = {}
        self.instances: dict[int, _Values] = defaultdict(dict)
        self.profiles: dict[int, str] = {}
        self.claims: dict[Claim, None] = {}
        self.xid_marks: dict[int, float] = {}

    def add(self, metric: str, value: float | None, labels: dict[str, str]) -> None:
        self.labels |= labels
        instance = _number(labels.get("GPU_I_ID"))
        claim = _claim(labels, instance)
        if claim:
            self.claims[claim] = None
        if instance is not None:
            self.profiles[instance] = labels.get("GPU_I_PROFILE", "")
        if value is None:
            return
        if metric == "xid":
            self.xid_marks = ({int(value): 0.0} if value else {}) | self.xid_marks
        elif metric == "xid_count":
            self.xid_marks.update({code: value} if value and (code := _number(labels.get("xid"))) else {})
        elif instance is not None and _PER_INSTANCE.fullmatch(metric):
            self.instances[instance].setdefault(metric, value)
        else:
            (self.borrowed if claim or instance is not None else self.own).setdefault(metric, value)

    def device(self) -> Device:
        labels, metrics = self.labels, _complete(self.borrowed | self.own)
        model = labels.get("modelName") or labels.get("model_name")
        slices = [
            Slice(
                self.identity,
                instance,
                mig_share(model, _number(profile.partition("g")[0]) or 1),
                profile,
                (),
                _complete(self.instances[instance]),
            )
            for instance, profile in sorted(self.profiles.items())
        ]
        if (
            "memory_used_mib" not in metrics
            and slices
            and all("memory_used_mib" in each.metrics for each in slices)
        ):
            metrics["memory_used_mib"] = sum(each.metrics["memory_used_mib"] for each in slices)
        info = GpuInfo(
            id=self.identity,
            index=_number(labels.get("gpu")),
            uuid=self.identity if self.identity.startswith("GPU-") else None,
            model=model,
            pci=pci_address(labels.get("pci_bus_id", "")),
            # Summed from rounded parts, it wobbles by a MiB, which is no change of inventory.
            memory_total_mib=round(max(metrics.get("memory_total_mib", 0), 0) / 100) * 100 or None,
            serial=labels.get("DCGM_FI_DEV_SERIAL"),
            # The `device` label is the exporter's own number, not the minor.
            minor=_number(labels.get("DCGM_FI_DEV_MINOR_NUMBER")),
            driver=labels.get("DCGM_FI_DRIVER_VERSION"),
            vbios=labels.get("DCGM_FI_DEV_VBIOS_VERSION"),
        )
        device = Device(info, metrics, slices, claims=list(self.claims), xid_marks=self.xid_marks)
        fill_utilization(device)
        return device


def read_page(page: str) -> list[Device]:
    cards: dict[str, _Card] = {}
    for line in page.splitlines():
        if len(line) > 8192 or not (match := _LINE.match(line)) or match[1] not in METRICS_BY_FIELD:
            continue
        labels = _labels(match[2])
        identity = labels.get("UUID") or labels.get("uuid") or labels.get("gpu_uuid") or labels.get("gpu")
        if not identity or "nvlink" in labels or (identity not in cards and len(cards) >= MAX_GPUS_PER_NODE):
            continue
        metric, factor = METRICS_BY_FIELD[match[1]]
        if identity not in cards:
            cards[identity] = _Card(identity)
        cards[identity].add(metric, _value(metric, match[3], factor), labels)
    return sorted((card.device() for card in cards.values()), key=lambda device: device.info.index or 0)


# Every metric of a GPU repeats the same labels.
@lru_cache(maxsize=256)
def _labels(text: str) -> dict[str, str]:
    return {name: clean_name(value) for name, value in _LABEL.findall(text) if value and "<<<" not in value}


def _value(metric: str, text: str, factor: float) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    blank = value >= (_BLANK_FROM if _WIDE.fullmatch(metric) else _BLANK_32_FROM)
    # A card with no memory sensor reads 0.
    if blank or not isfinite(value) or (metric == "memory_temperature_c" and not value):
        return None
    return round(value * factor, 2)


def _complete(values: _Values) -> _Values:
    free_mib, reserved_mib = values.pop("memory_free_mib", None), values.pop("memory_reserved_mib", 0)
    if free_mib is not None and "memory_used_mib" in values:
        values.setdefault("memory_total_mib", values["memory_used_mib"] + free_mib + reserved_mib)
    if requested_w := values.pop("requested_power_limit_w", None):
        values.setdefault("power_limit_w", requested_w)
    return values


def _claim(labels: dict[str, str], instance: int | None) -> Claim | None:
    pod, job = labels.get("pod") or labels.get("pod_name", ""), labels.get("hpc_job", "")
    namespace = labels.get("namespace") or labels.get("pod_namespace", "")
    return Claim(instance, namespace, pod, job, labels.get("vgpu", "")) if pod or job else None


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch("[0-9]{1,4}", text) else None
