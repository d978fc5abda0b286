"""The one table of GPU metrics: each one's range, and what each source calls it.

A name ends in its unit. A metric that is added here is read from the vendors' exporters and tools
and from tables, and rules can use it. Only a live reading through NVML needs code.
"""

import re
from typing import Literal, NamedTuple

from schemas.health import FABRIC_PARTS
from schemas.vendors import SLOWDOWN_REASONS

# DCGM's blank values for a float or a 64-bit integer begin just above this. float64 keeps each count exact.
MAX_COUNT = 2**47 - 1
# How DCGM and NVML say "no value" in 32 bits. A failing GPU's 64-bit counters go far past these.
BLANKS = (*range(0x7FFFFFF0, 0x7FFFFFF4), 2**32 - 1)

# By a name's ending.
UNITS = {"pct": "%", "mib_s": "MiB/s", "mib": "MiB", "c": "°C", "w": "W", "mhz": "MHz", "j": "J"}
DCGM_SCALES = {"": 1, "ratio": 100, "mJ": 1e-3, "B/s": 1 / (1 << 20)}
_ENDING = re.compile(rf"_({'|'.join(UNITS)})$")
_MAX_MIB, _MAX_C, _MAX_W, _MAX_MHZ = 4_000_000, 150, 5_000, 10_000
# PCIe 6 carries less than this. Some drivers print 209,713 MB/s for an idle link.
_MAX_PCIE_MIB_S = 150_000
_MAX_NVLINK_MIB_S = 4_000_000
_MAX_LINKS = 128
_PCIE_LINK = "pci/pci_gpu_link_info"


class Metric(NamedTuple):
    """A source's spellings are separated by spaces. Where an input has several, the earlier one wins."""

    name: str
    # Drivers report failure as -1 or as 4294967295, so a value outside this range is missing.
    maximum: float
    minimum: float = 0
    # A window has a gauge's mean, every bit that a mask had set, and the highest value of the others.
    type: Literal["gauge", "counter", "state", "flag", "mask"] = "gauge"
    # DCGM's fields without their prefix, before and since DCGM 4.6, and their unit where it isn't ours.
    dcgm: str = ""
    dcgm_unit: Literal["", "ratio", "mJ", "B/s"] = ""
    dcgmi_dmon: str = ""
    # For `nvidia-smi --query-gpu`, `nvidia-smi dmon`, and paths under <gpu> in `nvidia-smi -q -x`.
    smi: str = ""
    smi_dmon: str = ""
    smi_xml: str = ""
    # For AMD's device-metrics-exporter, without `amd_`, and the titles of `amd-smi monitor` and
    # `rocm-smi --csv`, in small letters and with underscores for spaces and brackets.
    amd: str = ""
    amd_smi: str = ""
    # The input that stands in for it where a source lacks it.
    fallback: str = ""
    # Whether a value shows that the GPU still answers. A source may repeat some values for a lost GPU.
    is_sign_of_life: bool = True

    @property
    def unit(self) -> str:
        return UNITS.get(unit_ending(self.name), "")


def unit_ending(name: str) -> str:
    """Empty for a count, a flag or a mask."""
    return match[1] if (match := _ENDING.search(name)) else ""


def _xml_power(*names: str) -> str:
    return " ".join(f"{group}/{name}" for name in names for group in ("gpu_power_readings", "power_readings"))


def _smi_ecc(kind: str, span: str) -> str:
    return " ".join(f"ecc.errors.{kind}.{span}.{part}" for part in ("total", "dram", "device_memory", "sram"))


def _amd_violations(*kinds: str) -> str:
    return " ".join(f"gpu_violation_{kind}_residency_percentage" for kind in kinds)


def _by_name(*metrics: Metric) -> dict[str, Metric]:
    return {each.name: each for each in metrics}


# fmt: off
METRICS = _by_name(
    Metric("utilization_pct", 100, dcgm="GPU_UTIL GPU_UTIL_RATIO", dcgmi_dmon="GPUTL",
           smi="utilization.gpu", smi_dmon="sm", smi_xml="utilization/gpu_util",
           amd="gpu_gfx_activity", amd_smi="gfx% gfx_util gfx gfx_activity gpu_use_%"),
    Metric("memory_activity_pct", 100, dcgm="MEM_COPY_UTIL", dcgmi_dmon="MCUTL",
           smi="utilization.memory", smi_dmon="mem", smi_xml="utilization/memory_util",
           amd="gpu_umc_activity",
           amd_smi="mem% mem_util mem umc_activity gpu_memory_read/write_activity_% gpu_memory_use_%"),
    # Utilisation leaves out the video engines.
    Metric("encoder_pct", 100, dcgm="ENC_UTIL",
           smi="utilization.encoder", smi_dmon="enc", smi_xml="utilization/encoder_util",
           amd_smi="enc% enc_util encoder"),
    Metric("decoder_pct", 100, dcgm="DEC_UTIL",
           smi="utilization.decoder", smi_dmon="dec", smi_xml="utilization/decoder_util",
           amd_smi="dec% dec_util decoder"),
    # Two other readings of what utilisation measures. The second is the sum over a GPU's processes.
    Metric("engine_activity_pct", 100, dcgm="GR_ENGINE_ACTIVE GR_ENGINE_UTIL_RATIO", dcgm_unit="ratio",
           dcgmi_dmon="GRACT", smi_dmon="gract",
           amd="gpu_gfx_busy_instantaneous"),
    Metric("process_utilization_pct", 100),
    Metric("sm_activity_pct", 100, dcgm="SM_ACTIVE SM_UTIL_RATIO", dcgm_unit="ratio",
           dcgmi_dmon="SMACT", smi_dmon="smutil"),
    Metric("tensor_activity_pct", 100, dcgm="PIPE_TENSOR_ACTIVE TENSOR_UTIL_RATIO", dcgm_unit="ratio",
           dcgmi_dmon="TENSO", smi_dmon="mmaact"),
    Metric("dram_activity_pct", 100, dcgm="DRAM_ACTIVE DRAM_UTIL_RATIO", dcgm_unit="ratio",
           dcgmi_dmon="DRAMA", smi_dmon="dram"),

    Metric("memory_used_mib", _MAX_MIB, dcgm="FB_USED", dcgmi_dmon="FBUSD",
           smi="memory.used", smi_dmon="fb", smi_xml="fb_memory_usage/used",
           amd="gpu_used_vram", amd_smi="vram_used used_vram vram_total_used_memory_b"),
    Metric("memory_total_mib", _MAX_MIB, 1, dcgm="FB_TOTAL", dcgmi_dmon="FBTTL",
           smi="memory.total", smi_xml="fb_memory_usage/total",
           amd="gpu_total_vram", amd_smi="vram_total total_vram vram_total_memory_b"),

    Metric("temperature_c", _MAX_C, dcgm="GPU_TEMP GPU_TEMP_CELSIUS", dcgmi_dmon="TMPTR",
           smi="temperature.gpu", smi_dmon="temp gtemp", smi_xml="temperature/gpu_temp",
           amd="gpu_junction_temperature", fallback="edge_temperature_c",
           amd_smi="gpu_t gpu_temp hotspot_temperature hotspot temperature_sensor_junction_c"),
    # A card with no memory sensor reads 0.
    Metric("memory_temperature_c", _MAX_C, 1, dcgm="MEMORY_TEMP MEMORY_TEMP_CELSIUS", dcgmi_dmon="MMTMP",
           smi="temperature.memory", smi_dmon="mtemp", smi_xml="temperature/memory_temp",
           amd="gpu_memory_temperature",
           amd_smi="mem_t mem_temp memory_temperature temperature_sensor_memory_c"),
    # A GPU that is past its limit has a margin below zero.
    Metric("temperature_margin_c", _MAX_C, -50, dcgm="GPU_TEMP_LIMIT GPU_TEMP_MARGIN_CELSIUS",
           dcgmi_dmon="GTLIMIT", smi="temperature.gpu.tlimit", smi_xml="temperature/gpu_temp_tlimit"),
    Metric("slowdown_temperature_c", _MAX_C, 40, dcgm="SLOWDOWN_TEMP GPU_TEMP_SLOWDOWN_CELSIUS",
           dcgmi_dmon="SDTMP", smi_xml="temperature/gpu_temp_slow_threshold"),

    Metric("power_w", _MAX_W, dcgm="POWER_USAGE BOARD_POWER_WATTS", smi_dmon="pwr",
           smi="power.draw power.draw.average power.draw.instant "
               "gpu.power.draw.average gpu.power.draw.instant",
           smi_xml=_xml_power("power_draw", "average_power_draw", "instant_power_draw"),
           amd="gpu_power_usage gpu_package_power",
           amd_smi="power power_usage socket_power current_socket_graphics_package_power_w "
                   "average_graphics_package_power_w"),
    Metric("power_limit_w", _MAX_W, 1, dcgm="ENFORCED_POWER_LIMIT BOARD_POWER_LIMIT_ENFORCED_WATTS",
           dcgmi_dmon="EPLMT", smi="enforced.power.limit gpu.power.current_limit",
           smi_xml=_xml_power("current_power_limit", "enforced_power_limit", "power_limit"),
           fallback="requested_power_limit_w",
           amd_smi="pwr_cap max_power max_graphics_package_power_w"),
    Metric("energy_j", MAX_COUNT, type="counter", dcgm="TOTAL_ENERGY_CONSUMPTION", dcgm_unit="mJ",
           dcgmi_dmon="TOTEC", is_sign_of_life=False,
           amd="gpu_energy_consumed"),

    Metric("sm_clock_mhz", _MAX_MHZ, 1, dcgm="SM_CLOCK", dcgmi_dmon="SMCLK", smi_dmon="pclk",
           smi="clocks.sm clocks.current.sm clocks.gr clocks.current.graphics",
           smi_xml="clocks/sm_clock clocks/graphics_clock",
           amd="gpu_clock", amd_smi="gfx_clk gfx_clock gfx_0_clk sclk_clock_speed"),
    Metric("max_sm_clock_mhz", _MAX_MHZ, 1, dcgm="MAX_SM_CLOCK",
           smi="clocks.max.sm clocks.max.graphics clocks.max.gr",
           smi_xml="max_clocks/sm_clock max_clocks/graphics_clock"),
    # GDDR7 runs at 14,000 MHz and more.
    Metric("memory_clock_mhz", 20_000, dcgm="MEM_CLOCK", dcgmi_dmon="MMCLK", smi_dmon="mclk",
           smi="clocks.mem clocks.current.memory", smi_xml="clocks/mem_clock", is_sign_of_life=False,
           amd_smi="mem_clock mem_0_clk mclk_clock_speed"),
    # `schemas/vendors.py` names its bits.
    Metric("clock_reasons", 0xFFFF, type="mask", dcgm="CLOCK_THROTTLE_REASONS CLOCKS_EVENT_REASONS",
           dcgmi_dmon="DVCCTR", smi="clocks_event_reasons.active clocks_throttle_reasons.active"),

    Metric("pcie_tx_mib_s", _MAX_PCIE_MIB_S, dcgm="PCIE_TX_BYTES", dcgm_unit="B/s", dcgmi_dmon="PCITX",
           smi_dmon="txpci pcitx", smi_xml="pci/tx_util"),
    Metric("pcie_rx_mib_s", _MAX_PCIE_MIB_S, dcgm="PCIE_RX_BYTES", dcgm_unit="B/s", dcgmi_dmon="PCIRX",
           smi_dmon="rxpci pcirx", smi_xml="pci/rx_util"),
    Metric("pcie_width", _MAX_LINKS, type="state", dcgm="PCIE_LINK_WIDTH", dcgmi_dmon="PCILW",
           smi="pcie.link.width.current", smi_xml=f"{_PCIE_LINK}/link_widths/current_link_width"),
    Metric("max_pcie_width", _MAX_LINKS, type="state", dcgm="PCIE_MAX_LINK_WIDTH",
           smi="pcie.link.width.max", smi_xml=f"{_PCIE_LINK}/link_widths/max_link_width"),
    Metric("pcie_generation", _MAX_LINKS, type="state", dcgm="PCIE_LINK_GEN", dcgmi_dmon="PCILG",
           smi="pcie.link.gen.gpucurrent pcie.link.gen.current",
           smi_xml=f"{_PCIE_LINK}/pcie_gen/current_link_gen"),
    Metric("pcie_replays", MAX_COUNT, type="counter", dcgm="PCIE_REPLAY_COUNTER PCIE_REPLAY_TOTAL",
           dcgmi_dmon="RPCTR", smi_dmon="pci", smi_xml="pci/replay_counter",
           amd="pcie_replay_count", amd_smi="pcie_replay pcie_replay_count"),

    Metric("nvlink_tx_mib_s", _MAX_NVLINK_MIB_S, dcgm="NVLINK_TX_BYTES", dcgm_unit="B/s",
           dcgmi_dmon="NVLTX", smi_dmon="nvltx"),
    Metric("nvlink_rx_mib_s", _MAX_NVLINK_MIB_S, dcgm="NVLINK_RX_BYTES", dcgm_unit="B/s",
           dcgmi_dmon="NVLRX", smi_dmon="nvlrx"),
    # DCGM types it as a counter, but it is a rate.
    Metric("nvlink_mib_s", _MAX_NVLINK_MIB_S, dcgm="NVLINK_BANDWIDTH_TOTAL NVLINK_THROUGHPUT_TOTAL",
           dcgmi_dmon="NBWLT"),
    Metric("nvlinks", _MAX_LINKS, type="state", is_sign_of_life=False),
    Metric("nvlinks_up", _MAX_LINKS, type="state"),
    # A second pair of names is another field of DCGM's that counts the same.
    Metric("nvlink_crc_errors", MAX_COUNT, type="counter", dcgmi_dmon="NFELT",
           dcgm="NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL NVLINK_CRC_FLIT_ERROR_TOTAL "
                "NVLINK_ERROR_DL_CRC NVLINK_CRC_ERROR_TOTAL"),
    Metric("nvlink_data_crc_errors", MAX_COUNT, type="counter", dcgmi_dmon="NDELT",
           dcgm="NVLINK_CRC_DATA_ERROR_COUNT_TOTAL NVLINK_CRC_DATA_ERROR_TOTAL"),
    Metric("nvlink_replays", MAX_COUNT, type="counter", dcgmi_dmon="NRELT",
           dcgm="NVLINK_REPLAY_ERROR_COUNT_TOTAL NVLINK_REPLAY_ERROR_TOTAL "
                "NVLINK_ERROR_DL_REPLAY NVLINK_REPLAY_TOTAL"),
    Metric("nvlink_recoveries", MAX_COUNT, type="counter", dcgmi_dmon="NRCLT",
           dcgm="NVLINK_RECOVERY_ERROR_COUNT_TOTAL NVLINK_RECOVERY_ERROR_TOTAL "
                "NVLINK_ERROR_DL_RECOVERY NVLINK_RECOVERY_TOTAL"),

    # Only its rate is evaluated, which either count gives.
    Metric("ecc_corrected", MAX_COUNT, type="counter", dcgm="ECC_SBE_VOL_TOTAL", dcgmi_dmon="ESVTL",
           smi=_smi_ecc("corrected", "volatile"), smi_dmon="sbecc", fallback="ecc_aggregate_corrected",
           amd="gpu_ecc_correct_total", amd_smi="single_ecc single_bit_ecc"),
    Metric("ecc_uncorrected", MAX_COUNT, type="counter", dcgm="ECC_DBE_VOL_TOTAL", dcgmi_dmon="EDVTL",
           smi=_smi_ecc("uncorrected", "volatile"), smi_dmon="dbecc",
           amd="gpu_ecc_uncorrect_total", amd_smi="double_ecc double_bit_ecc"),
    Metric("ecc_aggregate_uncorrected", MAX_COUNT, type="counter", dcgm="ECC_DBE_AGG_TOTAL",
           dcgmi_dmon="EDATL", smi=_smi_ecc("uncorrected", "aggregate")),
    Metric("remapped_rows_corrected", 0xFFFF, type="counter", dcgmi_dmon="CRMPS",
           dcgm="CORRECTABLE_REMAPPED_ROWS ROW_REMAP_CORRECTABLE_TOTAL",
           smi="remapped_rows.correctable remapped_rows.sbe", smi_xml="remapped_rows/remapped_row_corr",
           is_sign_of_life=False),
    Metric("remapped_rows_uncorrected", 0xFFFF, type="counter", dcgmi_dmon="URMPS",
           dcgm="UNCORRECTABLE_REMAPPED_ROWS ROW_REMAP_UNCORRECTABLE_TOTAL",
           smi="remapped_rows.uncorrectable remapped_rows.dbe", smi_xml="remapped_rows/remapped_row_unc",
           is_sign_of_life=False),
    Metric("remap_pending", 1, type="flag", dcgm="ROW_REMAP_PENDING", dcgmi_dmon="RRP",
           smi="remapped_rows.pending", smi_xml="remapped_rows/remapped_row_pending"),
    Metric("remap_failed", 1, type="flag", dcgm="ROW_REMAP_FAILURE ROW_REMAP_FAILED", dcgmi_dmon="RRF",
           smi="remapped_rows.failure", smi_xml="remapped_rows/remapped_row_failure"),
    # DCGM gives the number of pages, and the others a flag.
    Metric("retirement_pending", 0xFFFF, type="flag", dcgm="RETIRED_PENDING PAGE_RETIRED_PENDING",
           dcgmi_dmon="RPPEN", smi="retired_pages.pending",
           smi_xml="retired_pages/pending_retirement retired_pages/pending_blacklist"),
    Metric("repair_pending", 1, type="flag"),
    Metric("sram_threshold_exceeded", 1, type="flag", dcgm="THRESHOLD_SRM SRAM_EXCEEDED",
           smi="ecc.errors.uncorrected.aggregate.sram.thresholdexceeded",
           smi_xml="ecc_errors/aggregate/sram_threshold_exceeded"),
    Metric("memory_unrepairable", 1, type="flag", dcgm="MEMORY_UNREPAIRABLE_FLAG MEMORY_UNREPAIRABLE",
           smi_xml="ecc_errors/unrepairable_memory"),

    # `schemas/health.py` has the codes of the next four. DCGM's higher states only say that it can't tell.
    Metric("recovery_action", 0xFF, type="state", dcgm="GET_GPU_RECOVERY_ACTION GPU_RECOVERY_ACTION",
           smi="gpu_recovery_action", smi_xml="gpu_recovery_action",
           amd="gpu_health"),
    Metric("fabric_state", 4, 1, type="state", dcgm="FABRIC_MANAGER_STATUS", dcgmi_dmon="FMSTA",
           smi="fabric.state", smi_xml="fabric/state"),
    Metric("fabric_health_summary", 3, 1, type="state", dcgm="FABRIC_HEALTH_SUMMARY",
           smi="fabric.health.summary", smi_xml="fabric/health/summary"),
    Metric("fabric_health_mask", 0xFFFFFF, 1, type="mask", dcgm="FABRIC_HEALTH_MASK"),
    Metric("mig_enabled", 1, type="flag"),
)

_REASON_AMD_NAMES = {
    "sw_power_cap": _amd_violations("ppt"),
    "sw_thermal_slowdown": _amd_violations("socket_thermal", "hbm_thermal", "vr_thermal"),
    "hw_slowdown": _amd_violations("processor_hot"),
}
_REASON_DMON_NAMES = {"sw_power_cap": "pviol", "sw_thermal_slowdown": "tviol"}
# What sources give in place of a metric, or as one part of it. These are never sent.
INPUTS = _by_name(
    Metric("memory_free_mib", _MAX_MIB, dcgm="FB_FREE", dcgmi_dmon="FBFRE", smi="memory.free"),
    Metric("memory_reserved_mib", _MAX_MIB, dcgm="FB_RESERVED", dcgmi_dmon="FBRSV", smi="memory.reserved"),
    Metric("memory_used_pct", 100, amd_smi="gpu_memory_allocated_vram%"),
    Metric("edge_temperature_c", _MAX_C, amd="gpu_edge_temperature",
           amd_smi="edge temperature_sensor_edge_c"),
    Metric("requested_power_limit_w", _MAX_W, 1, dcgm="POWER_MGMT_LIMIT BOARD_POWER_LIMIT_REQUESTED_WATTS",
           dcgmi_dmon="PMLMT", smi="power.limit gpu.power.requested_limit"),
    Metric("ecc_aggregate_corrected", MAX_COUNT, type="counter", dcgm="ECC_SBE_AGG_TOTAL",
           dcgmi_dmon="ESATL", smi=_smi_ecc("corrected", "aggregate")),
    *(Metric(f"reason_{name}", 1, type="flag", smi_dmon=_REASON_DMON_NAMES.get(name, ""),
             amd=_REASON_AMD_NAMES.get(name, ""),
             smi=f"clocks_event_reasons.{name} clocks_throttle_reasons.{name}",
             smi_xml=f"clocks_event_reasons/clocks_event_reason_{name} "
                     f"clocks_throttle_reasons/clocks_throttle_reason_{name}")
      for name in SLOWDOWN_REASONS),
    *(Metric(name, 1, type="flag", smi_xml=f"ecc_errors/{name}")
      for name in ("channel_repair_pending", "tpc_repair_pending")),
    *(Metric(name, 1, type="flag", smi=f"reset_status.{name}", smi_xml=f"gpu_reset_status/{name}")
      for name in ("reset_required", "drain_and_reset_recommended")),
    Metric("fabric_status", MAX_COUNT, type="state", smi="fabric.status", smi_xml="fabric/status"),
    *(Metric(f"fabric_{part}", 0xFF, type="state", smi=f"fabric.health.{part}",
             smi_xml=f"fabric/health/{part}")
      for part in FABRIC_PARTS),
)
# fmt: on
SOURCE_FIELDS = METRICS | INPUTS
BY_DCGM_FIELD = {field: each for each in SOURCE_FIELDS.values() for field in each.dcgm.split()}
BY_AMD_FIELD = {field: each for each in SOURCE_FIELDS.values() for field in each.amd.split()}
FALLBACKS = {name: each.fallback for name, each in METRICS.items() if each.fallback}
