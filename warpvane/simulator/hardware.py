"""GPU models, and the metrics that each kind of source reports of them."""

from typing import Literal, NamedTuple

from schemas.vendors import Vendor, vendor_of

Source = Literal["gpm", "nvml", "dcgm", "smi", "wide_smi", "mig", "amd_exporter", "amd_smi"]


class GpuModel(NamedTuple):
    name: str
    per_node: int
    memory_mib: int
    limit_w: float
    # With no process, and idle with a model loaded.
    empty_w: float
    loaded_w: float
    idle_clock_mhz: int
    max_clock_mhz: int
    memory_clock_mhz: int
    # The driver lowers the clock to hold the first; the hardware steps in at the second.
    max_operating_c: int
    slowdown_c: int
    # Above the inlet air, at the power limit.
    rise_c: float
    pcie_generation: int
    # The parts that have NVLink also have HBM, with its own sensor, and sit in InfiniBand nodes.
    nvlinks: int
    # The power that full work would take at the top clock, as a multiple of what the limit allows.
    demand: float = 1
    # Its memory's rise in temperature, against its core's.
    memory_rise: float = 1.15
    # In use with no process.
    driver_mib: int = 0
    reads_whole_watts: bool = False
    # The bits of `clock_reasons` that it can give.
    reason_bits: int = 0xFFFF


# The H100's power, clocks and heat are measured on public recordings. The others' limits are the devices'
# own, and their idle power and heat are estimates.
H100 = GpuModel("NVIDIA H100 80GB HBM3", 8, 81_559, 700, 70, 117, 345, 1980, 2619, 87, 89, 37, 5, 18)
A100 = GpuModel("NVIDIA A100-SXM4-80GB", 8, 81_920, 400, 55, 78, 210, 1410, 1593, 85, 89, 34, 4, 12)
L40S = GpuModel("NVIDIA L40S", 4, 46_068, 350, 35, 82, 210, 2520, 9001, 88, 90, 40, 4, 0)
T4 = GpuModel("Tesla T4", 4, 15_360, 70, 10, 27, 300, 1590, 5001, 85, 93, 41, 3, 0)
# Their power and clocks at work are from public recordings, and so is the RTX 3090's idle power.
RTX_3090 = GpuModel("NVIDIA GeForce RTX 3090", 4, 24_576, 350, 40, 120, 210, 1950, 9501, 93, 95, 46, 4, 0)
RTX_2080_TI = GpuModel(
    "NVIDIA GeForce RTX 2080 Ti", 4, 11_264, 250, 20, 60, 300, 1905, 6800, 89, 91, 45, 3, 0
)
# A public bug report gives its clock and its power at work. It shares the host's memory.
GB10 = GpuModel("NVIDIA GB10", 1, 122_880, 120, 5, 12, 210, 2411, 0, 95, 97, 50, 1, 0)
# From public screens of amd-smi, on which one at its limit runs at 1,278 MHz. Its links are XGMI.
MI300X = GpuModel(
    "AMD Instinct MI300X OAM", 8, 196_592, 750, 138, 180, 135, 2100, 900, 100, 110, 50, 5, 7,
    demand=1.9, memory_rise=0.6, driver_mib=283, reads_whole_watts=True, reason_bits=0x2C,
)  # fmt: skip

# How the names begin of the metrics that a model lacks. Before Ampere there is no row remapping, an A100
# gives absolute limits only, and GeForce cards have no ECC.
_LACKS = {
    A100: ("temperature_margin",),
    T4: ("remap", "temperature_margin"),
    RTX_3090: ("ecc", "remap", "temperature_margin"),
    RTX_2080_TI: ("ecc", "remap", "temperature_margin"),
    GB10: ("memory_used", "memory_total", "power_limit"),
}

_SMI = "utilization_pct memory_used_mib temperature_c power_w sm_clock_mhz"
_COMMON = f"""{_SMI} memory_activity_pct memory_total_mib memory_temperature_c energy_j memory_clock_mhz
    pcie_replays pcie_tx_mib_s pcie_rx_mib_s remapped_rows_corrected remapped_rows_uncorrected remap_failed"""
_PROFILING = "engine_activity_pct tensor_activity_pct dram_activity_pct"
_NVML = f"""{_COMMON} clock_reasons power_limit_w temperature_margin_c slowdown_temperature_c max_sm_clock_mhz
    pcie_width max_pcie_width pcie_generation ecc_corrected ecc_uncorrected remap_pending recovery_action
    nvlink_tx_mib_s nvlink_rx_mib_s nvlinks nvlinks_up nvlink_replays nvlink_crc_errors nvlink_recoveries"""
_AMD_SMI = f"""{_SMI} memory_activity_pct memory_total_mib memory_temperature_c ecc_corrected ecc_uncorrected
    pcie_replays"""
_METRICS: dict[Source, list[str]] = {
    "gpm": f"{_NVML} {_PROFILING} sm_activity_pct fabric_state fabric_health_mask".split(),
    "nvml": f"{_NVML} retirement_pending".split(),
    "dcgm": f"{_COMMON} {_PROFILING} nvlink_mib_s".split(),
    "smi": _SMI.split(),
    "wide_smi": f"{_SMI} memory_activity_pct memory_total_mib power_limit_w".split(),
    "mig": [name for name in _NVML.split() if name != "memory_activity_pct"],
    "amd_exporter": f"{_AMD_SMI} energy_j clock_reasons recovery_action".split(),
    "amd_smi": _AMD_SMI.split(),
}
ALL_METRICS = tuple(dict.fromkeys(name for names in _METRICS.values() for name in names))


class Kit(NamedTuple):
    """What a node is made of, and how it is watched."""

    model: GpuModel
    source: Source

    @property
    def metrics(self) -> tuple[str, ...]:
        absent = () if self.model.nvlinks else ("nvlink", "memory_temperature")
        lacking = (*absent, *_LACKS.get(self.model, ()))
        return tuple(name for name in _METRICS[self.source] if not name.startswith(lacking))

    @property
    def has_agent(self) -> bool:
        """A table of a tool's columns comes with no boot, status, host or ports."""
        return self.source not in ("smi", "wide_smi", "amd_smi")

    @property
    def has_processes(self) -> bool:
        return self.has_agent and self.source not in ("dcgm", "amd_exporter")

    @property
    def vendor(self) -> Vendor:
        return vendor_of(self.model.name)

    def __str__(self) -> str:
        return f"{self.model.name} by {self.source}"


# By how common each is.
KITS = {
    Kit(H100, "gpm"): 5,
    Kit(H100, "dcgm"): 2,
    Kit(H100, "smi"): 1,
    Kit(A100, "nvml"): 3,
    Kit(A100, "dcgm"): 1,
    Kit(A100, "smi"): 1,
    Kit(L40S, "nvml"): 1,
    Kit(L40S, "dcgm"): 1,
    Kit(T4, "nvml"): 1,
    Kit(RTX_3090, "nvml"): 1,
    Kit(RTX_3090, "wide_smi"): 1,
    Kit(RTX_2080_TI, "wide_smi"): 1,
}
AMD_KITS = {Kit(MI300X, "amd_exporter"): 6, Kit(MI300X, "amd_smi"): 2}
KITS_BY_VENDOR = {"nvidia": KITS, "amd": AMD_KITS, "mixed": KITS | AMD_KITS}
MIG_KIT = Kit(H100, "mig")
