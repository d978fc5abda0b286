"""What a table's column can hold, and the names that NVIDIA's own tools give it."""

import re
from typing import NamedTuple

from collectors.gpus.dcgm_page import METRICS_BY_FIELD
from collectors.recordings.tables.health import FABRIC_PARTS

IDENTITY = ("host", "index", "uuid", "pci", "model")
OWNER = ("workload", "namespace", "team", "class")
TIMES = ("time", "date", "time_of_day", "elapsed_ms")

_REASON_BITS = {
    "applications_clocks_setting": 0x02,
    "sw_power_cap": 0x04,
    "hw_slowdown": 0x08,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
REASON_FIELDS = {f"reason_{name}": bit for name, bit in _REASON_BITS.items()}
FLAGS = (
    *REASON_FIELDS,
    *("remap_pending", "remap_failed", "retirement_pending", "channel_repair_pending", "tpc_repair_pending"),
    *("sram_threshold_exceeded", "memory_unrepairable", "reset_required", "drain_and_reset_recommended"),
)


def _reasons(suffix: str) -> str:
    return f"clocks_event_reasons.{suffix} clocks_throttle_reasons.{suffix}"


def _ecc(kind: str, span: str) -> str:
    return " ".join(f"ecc.errors.{kind}.{span}.{part}" for part in ("total", "dram", "device_memory", "sram"))


# `nvidia-smi --query-gpu`'s names. Where a file has several for one field, the earlier name here wins.
_QUERY_NAMES = {
    "time": "timestamp",
    "host": "hostname",
    "index": "index",
    "uuid": "uuid gpu_uuid",
    "pci": "pci.bus_id gpu_bus_id",
    "model": "name gpu_name",
    "workload": "workload",
    "namespace": "namespace",
    "team": "team",
    "class": "workload_class class",
    "utilization_pct": "utilization.gpu",
    "memory_activity_pct": "utilization.memory",
    "encoder_pct": "utilization.encoder",
    "decoder_pct": "utilization.decoder",
    "memory_used_mib": "memory.used",
    "memory_free_mib": "memory.free",
    "memory_reserved_mib": "memory.reserved",
    "memory_total_mib": "memory.total",
    "temperature_c": "temperature.gpu",
    "memory_temperature_c": "temperature.memory",
    "temperature_margin_c": "temperature.gpu.tlimit",
    "power_w": "power.draw power.draw.average power.draw.instant "
    "gpu.power.draw.average gpu.power.draw.instant",
    "power_limit_w": "enforced.power.limit gpu.power.current_limit",
    "requested_power_limit_w": "power.limit gpu.power.requested_limit",
    "sm_clock_mhz": "clocks.sm clocks.current.sm clocks.gr clocks.current.graphics",
    "max_sm_clock_mhz": "clocks.max.sm clocks.max.graphics clocks.max.gr",
    "memory_clock_mhz": "clocks.mem clocks.current.memory",
    "clock_reasons": _reasons("active"),
    **{f"reason_{name}": _reasons(name) for name in _REASON_BITS},
    "pcie_width": "pcie.link.width.current",
    "max_pcie_width": "pcie.link.width.max",
    "pcie_generation": "pcie.link.gen.gpucurrent pcie.link.gen.current",
    "ecc_corrected": _ecc("corrected", "volatile"),
    "ecc_uncorrected": _ecc("uncorrected", "volatile"),
    "ecc_aggregate_corrected": _ecc("corrected", "aggregate"),
    "ecc_aggregate_uncorrected": _ecc("uncorrected", "aggregate"),
    "remapped_rows_corrected": "remapped_rows.correctable remapped_rows.sbe",
    "remapped_rows_uncorrected": "remapped_rows.uncorrectable remapped_rows.dbe",
    "remap_pending": "remapped_rows.pending",
    "remap_failed": "remapped_rows.failure",
    "retirement_pending": "retired_pages.pending",
    "sram_threshold_exceeded": "ecc.errors.uncorrected.aggregate.sram.thresholdexceeded",
    "recovery_action": "gpu_recovery_action",
    "reset_required": "reset_status.reset_required",
    "drain_and_reset_recommended": "reset_status.drain_and_reset_recommended",
    "fabric_state": "fabric.state",
    "fabric_status": "fabric.status",
    "fabric_health_summary": "fabric.health.summary",
    **{f"fabric_{part}": f"fabric.health.{part}" for part in FABRIC_PARTS},
}
# `nvidia-smi dmon`'s. In any other table `sm`, `mem` or `pci` would mean something else.
DMON_NAMES = {
    "date": "time",
    "time": "time",
    "gpu": "index",
    "pwr": "power_w",
    "temp": "temperature_c",
    "gtemp": "temperature_c",
    "mtemp": "memory_temperature_c",
    "sm": "utilization_pct",
    "mem": "memory_activity_pct",
    "enc": "encoder_pct",
    "dec": "decoder_pct",
    "mclk": "memory_clock_mhz",
    "pclk": "sm_clock_mhz",
    "pviol": "reason_sw_power_cap",
    "tviol": "reason_sw_thermal_slowdown",
    "fb": "memory_used_mib",
    "sbecc": "ecc_corrected",
    "dbecc": "ecc_uncorrected",
    "pci": "pcie_replays",
    "rxpci": "pcie_rx_mib_s",
    "txpci": "pcie_tx_mib_s",
    "gract": "engine_activity_pct",
    "smutil": "sm_activity_pct",
    "mmaact": "tensor_activity_pct",
    "dram": "dram_activity_pct",
    "pcirx": "pcie_rx_mib_s",
    "pcitx": "pcie_tx_mib_s",
    "nvlrx": "nvlink_rx_mib_s",
    "nvltx": "nvlink_tx_mib_s",
    **dict.fromkeys(("jpg", "ofa", "bar1", "ccpm", "smocc", "intutil"), ""),
}
# `dcgmi dmon`'s, and the long names that they stand for.
_DCGM_SHORT_NAMES = {
    "GPUTL": "GPU_UTIL",
    "MCUTL": "MEM_COPY_UTIL",
    "GRACT": "GR_ENGINE_ACTIVE",
    "SMACT": "SM_ACTIVE",
    "TENSO": "PIPE_TENSOR_ACTIVE",
    "DRAMA": "DRAM_ACTIVE",
    "FBUSD": "FB_USED",
    "FBFRE": "FB_FREE",
    "FBTTL": "FB_TOTAL",
    "FBRSV": "FB_RESERVED",
    "GTLIMIT": "GPU_TEMP_LIMIT",
    "SDTMP": "SLOWDOWN_TEMP",
    "TMPTR": "GPU_TEMP",
    "MMTMP": "MEMORY_TEMP",
    "EPLMT": "ENFORCED_POWER_LIMIT",
    "PMLMT": "POWER_MGMT_LIMIT",
    "TOTEC": "TOTAL_ENERGY_CONSUMPTION",
    "SMCLK": "SM_CLOCK",
    "MMCLK": "MEM_CLOCK",
    "DVCCTR": "CLOCK_THROTTLE_REASONS",
    "PCITX": "PCIE_TX_BYTES",
    "PCIRX": "PCIE_RX_BYTES",
    "PCILG": "PCIE_LINK_GEN",
    "PCILW": "PCIE_LINK_WIDTH",
    "RPCTR": "PCIE_REPLAY_COUNTER",
    "NVLTX": "NVLINK_TX_BYTES",
    "NVLRX": "NVLINK_RX_BYTES",
    "ESVTL": "ECC_SBE_VOL_TOTAL",
    "EDVTL": "ECC_DBE_VOL_TOTAL",
    "ESATL": "ECC_SBE_AGG_TOTAL",
    "EDATL": "ECC_DBE_AGG_TOTAL",
    "URMPS": "UNCORRECTABLE_REMAPPED_ROWS",
    "CRMPS": "CORRECTABLE_REMAPPED_ROWS",
    "RRF": "ROW_REMAP_FAILURE",
    "RRP": "ROW_REMAP_PENDING",
    "RPPEN": "RETIRED_PENDING",
    "FMSTA": "FABRIC_MANAGER_STATUS",
    "NFELT": "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL",
    "NDELT": "NVLINK_CRC_DATA_ERROR_COUNT_TOTAL",
    "NRELT": "NVLINK_REPLAY_ERROR_COUNT_TOTAL",
    "NRCLT": "NVLINK_RECOVERY_ERROR_COUNT_TOTAL",
    "NBWLT": "NVLINK_BANDWIDTH_TOTAL",
}
_DCGM_UNITS = {100: "ratio", 1e-3: "mJ", 1 / (1 << 20): "B/s"}
_DCGM_PREFIX = re.compile("DCGM_FI_(?:DEV|PROF)_")

NUMERIC_FIELDS = tuple(
    field
    for field in dict.fromkeys(
        [
            *_QUERY_NAMES,
            *(name for name, _ in METRICS_BY_FIELD.values()),
            "memory_used_pct",
            "nvlinks",
            "nvlinks_up",
            "repair_pending",
            "mig_enabled",
        ]
    )
    if field not in (*TIMES, *IDENTITY, *OWNER, "xid", "xid_count")
)


class Meaning(NamedTuple):
    """Of several columns for one field, the lowest `rank` is read. An empty `unit` is the field's own."""

    field: str
    unit: str = ""
    rank: int = 0
    home_made: bool = False


def column_name(field: str) -> str:
    """nvidia-smi's name for a field, where it has one."""
    return _QUERY_NAMES.get(field, field).split()[0]


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


_BY_KEY = {
    _key(name): (name, field, rank)
    for field, names in (*((field, field) for field in NUMERIC_FIELDS), *_QUERY_NAMES.items())
    for rank, name in enumerate(names.split())
}


def look_up(name: str) -> Meaning | None:
    """A name of nvidia-smi's, DCGM's or our own. One that is punctuated otherwise may have another unit."""
    prefix = _DCGM_PREFIX.match(upper := name.upper())
    if dcgm := METRICS_BY_FIELD.get(upper[prefix.end() :] if prefix else _DCGM_SHORT_NAMES.get(upper, "")):
        field, factor = dcgm
        return Meaning(field, _DCGM_UNITS.get(factor, "")) if field in NUMERIC_FIELDS else None
    if known := _BY_KEY.get(_key(name)):
        spelling, field, rank = known
        return Meaning(field, "", rank, spelling != name.lower())
    return None
