"""The table of GPU vendors: each one's tools, its models' limits, and how both are recognised.

Advice names a command by its purpose, as in "`{reset_gpu}`", and `Vendor.advise` fills that in.
"""

import re
from collections.abc import Iterable, Mapping
from enum import IntFlag
from functools import lru_cache
from math import nan
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from schemas.incidents import GpuRef


class Commands(NamedTuple):
    """A vendor's commands by purpose. `{gpus}` is where the option that selects GPUs goes, with its space."""

    show_status: str
    list_gpus: str
    # Everything that the driver knows of a GPU, including its PCIe link.
    read_details: str
    read_temperatures: str
    read_power_limits: str
    read_clock_reasons: str
    read_memory_errors: str
    read_link_errors: str
    read_recovery_action: str
    read_driver_log: str
    # What the driver, the PCIe bus and the vendor's services have logged since the boot.
    read_fault_log: str
    # The programs that compute; all processes that hold memory, of any type; and each process's load.
    list_processes: str
    list_memory_users: str
    sample_processes: str
    unlock_clocks: str
    reset_gpu: str
    reset_all_gpus: str
    diagnose: str
    bug_report: str
    # Advice has these just after a whole command of the same tool, so an option alone will do.
    set_power_limit: str
    reset_application_clocks: str


class GpuModel(NamedTuple):
    """What a model's name says about it, for sources that report little else. NaN is unknown."""

    power_limit_w: float = nan
    # The highest working temperature, above which the driver lowers the clock.
    temperature_limit_c: float = nan
    # Only for a model that comes in one size and doesn't name it.
    memory_mib: float = nan
    has_mig: bool = False
    compute_slices: int = 7
    # Whether it shares a board and its memory management with a CPU.
    is_superchip: bool = False
    # Clouds and workstations put most cards in slots of eight lanes, but never the training parts.
    needs_all_lanes: bool = False
    # Whether its clock falls so far at the power limit that the limit must be assumed where none is reported.
    sags_at_limit: bool = False


class Vendor(NamedTuple):
    name: str
    # Matches the names of its models, in capitals.
    model_pattern: str
    # The Kubernetes resource that stands for one whole GPU.
    resource: str
    # The driver's library and the Prometheus exporter, through which a collector reads its GPUs.
    library: str
    exporter: str
    # The option of its commands that takes GPUs.
    gpu_option: str
    commands: Commands
    # Matches the commands that can be run at once, with nothing to drain first. `{gpus}` is as above.
    safe_pattern: str
    # By the words in a model's name. The first row that matches counts.
    models: Mapping[str, GpuModel]
    gpu_separator: str = ","
    # The kinds of incident that only its own driver's reports can show, and what it calls a part of a GPU.
    own_kinds: tuple[str, ...] = ()
    slice_name: str = "partition"
    # From this temperature on, heat can explain a low clock. NVIDIA's cards slow themselves at 83 to 93 °C.
    hot_c: float = 83
    # The driver's own memory, where that counts as used.
    driver_memory_mib: float = 0

    @property
    def has_xids(self) -> bool:
        return "xid" in self.own_kinds

    def advise(self, template: str, gpus: Iterable["GpuRef"] = ()) -> str:
        """Replaces each `{purpose}` with this vendor's command, pointed at `gpus`.

        The template must be the project's own text. A user's words are added afterwards, braces and all.

        >>> from schemas.incidents import GpuRef
        >>> NVIDIA.advise("Reset them (`{reset_gpu}`).", [GpuRef("a", 0), GpuRef("a", 3)])
        'Reset them (`nvidia-smi -r -i 0,3`).'
        """
        return self.select(self.fill(template), ",".join(gpu.argument for gpu in gpus))

    def fill(self, template: str) -> str:
        """Replaces each `{purpose}`, and leaves the commands' `{gpus}` for `select`."""
        return template.format_map(self.commands._asdict())

    def select(self, text: str, argument: str) -> str:
        """Points the commands in `text` at the GPUs in `argument`, or at all GPUs if that is empty."""
        return text.replace("{gpus}", f" {self.selection(argument)}" if argument else "")

    def selection(self, argument: str) -> str:
        """
        >>> NVIDIA.selection("0,3"), AMD.selection("0,3")
        ('-i 0,3', '-g 0 3')
        """
        return f"{self.gpu_option} {argument.replace(',', self.gpu_separator)}"


NVIDIA = Vendor(
    name="NVIDIA",
    model_pattern=r"NVIDIA|TESLA|GEFORCE|QUADRO",
    resource="nvidia.com/gpu",
    library="NVML",
    exporter="dcgm-exporter",
    gpu_option="-i",
    own_kinds=("xid", "fabric_errors"),
    slice_name="MIG slice",
    commands=Commands(
        show_status="nvidia-smi",
        list_gpus="nvidia-smi -L",
        read_details="nvidia-smi{gpus} -q",
        read_temperatures="nvidia-smi{gpus} -q -d TEMPERATURE",
        read_power_limits="nvidia-smi{gpus} -q -d POWER",
        read_clock_reasons="nvidia-smi{gpus} -q -d PERFORMANCE",
        read_memory_errors="nvidia-smi{gpus} -q -d ECC,ROW_REMAPPER",
        read_link_errors="nvidia-smi nvlink -e{gpus}",
        read_recovery_action="nvidia-smi{gpus} --query-gpu=index,gpu_recovery_action --format=csv",
        read_driver_log="dmesg | grep NVRM",
        read_fault_log="sudo journalctl -b --no-pager | grep -E 'NVRM|AER|PCIe Bus Error|fabricmanager'",
        list_processes="nvidia-smi{gpus} --query-compute-apps=gpu_bus_id,pid,process_name,used_memory "
        "--format=csv",
        list_memory_users="nvidia-smi{gpus} -q -d PIDS",
        sample_processes="nvidia-smi pmon -c 5",
        unlock_clocks="nvidia-smi{gpus} --reset-gpu-clocks",
        reset_gpu="nvidia-smi -r{gpus}",
        reset_all_gpus="nvidia-smi -r",
        diagnose="dcgmi diag -r 3",
        bug_report="nvidia-bug-report.sh",
        set_power_limit="-pl",
        reset_application_clocks="-rac",
    ),
    safe_pattern=r"nvidia-smi({gpus})? -q( -d [A-Z_,]+)?|nvidia-smi nvlink -[es]({gpus})?"
    r"|nvidia-smi{gpus} --reset-gpu-clocks|lspci -k -d 10de:",
    # Power is from the data sheets, for the model's strongest form. Memory is as nvidia-smi reports it with
    # ECC on, and slices are from the MIG User Guide.
    models={
        "P40": GpuModel(250),
        "P100": GpuModel(300),
        "V100": GpuModel(300, 83),
        "T4": GpuModel(70, 85, 15_360),
        "A10": GpuModel(150, memory_mib=23_028),
        "A10G": GpuModel(300, 88, 23_028),
        "A30": GpuModel(165, has_mig=True, compute_slices=4),
        "A30X": GpuModel(has_mig=True, compute_slices=4),
        "A40": GpuModel(300),
        "A6000": GpuModel(300),
        "A100": GpuModel(400, 85, has_mig=True, needs_all_lanes=True),
        "A100X": GpuModel(has_mig=True),
        "A800": GpuModel(400, 85, has_mig=True, needs_all_lanes=True),
        "L4": GpuModel(72, memory_mib=23_034),
        "L40": GpuModel(300),
        "L40S": GpuModel(350, 88, 46_068),
        "H20": GpuModel(500, has_mig=True),
        "H100": GpuModel(700, 87, has_mig=True, needs_all_lanes=True),
        "H200": GpuModel(700, 87, 143_771, has_mig=True, needs_all_lanes=True),
        "H800": GpuModel(700, 87, has_mig=True, needs_all_lanes=True),
        "GH200": GpuModel(900, has_mig=True, is_superchip=True),
        "B100": GpuModel(needs_all_lanes=True),
        "B200": GpuModel(1000, has_mig=True, needs_all_lanes=True),
        "B300": GpuModel(1100, has_mig=True, needs_all_lanes=True),
        "GB200": GpuModel(1200, has_mig=True, is_superchip=True),
        "GB300": GpuModel(1400, has_mig=True, is_superchip=True),
        "RTX PRO 4500": GpuModel(has_mig=True, compute_slices=2),
        "RTX PRO 5000": GpuModel(has_mig=True, compute_slices=2),
        "RTX PRO 6000": GpuModel(has_mig=True, compute_slices=4),
        # Any other RTX card, should it turn out to be divided.
        "RTX": GpuModel(compute_slices=4),
    },
)
AMD = Vendor(
    name="AMD",
    model_pattern=r"\bAMD|INSTINCT|RADEON|\bMI\d{3}",
    resource="amd.com/gpu",
    library="AMD SMI",
    exporter="device-metrics-exporter",
    gpu_option="-g",
    gpu_separator=" ",
    commands=Commands(
        show_status="amd-smi monitor",
        list_gpus="amd-smi list",
        read_details="amd-smi metric{gpus}",
        read_temperatures="amd-smi metric{gpus} --temperature",
        read_power_limits="amd-smi static{gpus} --limit",
        read_clock_reasons="amd-smi monitor{gpus} --gfx --violation",
        read_memory_errors="amd-smi metric{gpus} --ecc --ecc-blocks",
        read_link_errors="amd-smi metric{gpus} --pcie --xgmi-err",
        read_recovery_action="amd-smi metric{gpus} --ecc --ecc-blocks",
        read_driver_log="dmesg | grep amdgpu",
        read_fault_log="sudo journalctl -b --no-pager | grep -E 'amdgpu|AER|PCIe Bus Error'",
        list_processes="amd-smi process{gpus}",
        list_memory_users="amd-smi process{gpus} --general",
        sample_processes="amd-smi monitor --gfx --process",
        unlock_clocks="amd-smi reset{gpus} --clocks",
        reset_gpu="amd-smi reset{gpus} --gpureset",
        reset_all_gpus="amd-smi reset -g all --gpureset",
        diagnose="rvs -r 3",
        bug_report="rocm_techsupport.sh",
        set_power_limit="amd-smi reset{gpus} --power-cap",
        reset_application_clocks="--perf-determinism",
    ),
    safe_pattern=r"amd-smi (metric|static)({gpus})?( --(temperature|limit|ecc|ecc-blocks|pcie|xgmi-err))*"
    r"|amd-smi monitor({gpus})? --gfx --violation|amd-smi reset{gpus} --clocks",
    # Its temperature is that of the hottest spot on the die, which is slowed at 100 °C.
    hot_c=96,
    # An MI300X with no process has 283 MiB in use.
    driver_memory_mib=300,
    # An MI300X under full load runs at 1,300 MHz, and at 2,100 while it waits. Some names lack the X.
    models={
        "MI210": GpuModel(300, 100, sags_at_limit=True),
        "MI300X": GpuModel(750, 100, 196_592, needs_all_lanes=True, sags_at_limit=True),
        "MI325X?": GpuModel(1000, 100, needs_all_lanes=True, sags_at_limit=True),
        "MI350X?": GpuModel(1000, 100, needs_all_lanes=True, sags_at_limit=True),
        "MI355X?": GpuModel(1400, 100, 294_896, needs_all_lanes=True, sags_at_limit=True),
        "RADEON": GpuModel(temperature_limit_c=110),
        # Any other model.
        "": GpuModel(temperature_limit_c=100),
    },
)
# How many partitions a GPU has in each compute mode.
AMD_PARTITIONS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
# How the names begin under which AMD's device plugin offers GPUs and partitions, as in `amd.com/cpx_nps4`.
AMD_RESOURCES = (AMD.resource, *(f"amd.com/{mode}_" for mode in AMD_PARTITIONS))
VENDORS = {vendor.name: vendor for vendor in (NVIDIA, AMD)}


@lru_cache(maxsize=256)
def vendor_of(model: str | None) -> Vendor:
    """NVIDIA's tools often name no model. The readers of other vendors' tools always give one."""
    name = (model or "").upper()
    return next((each for each in VENDORS.values() if re.search(each.model_pattern, name)), NVIDIA)


def vendor_of_command(command: str) -> Vendor:
    """For a command as the table has it, such as an incident's `first_command`."""
    return next((each for each in VENDORS.values() if command in each.commands), NVIDIA)


def vendor_of_resource(resource: str) -> Vendor:
    domain = resource.partition("/")[0]
    return next((each for each in VENDORS.values() if each.resource.startswith(f"{domain}/")), NVIDIA)


def partitions_per_gpu(resource: str) -> int | None:
    """For a resource that is named after a compute mode.

    >>> partitions_per_gpu("amd.com/cpx_nps4"), partitions_per_gpu("amd.com/gpu")
    (8, None)
    """
    return AMD_PARTITIONS.get(resource.removeprefix("amd.com/").partition("_")[0])


def is_whole_gpu(resource: str) -> bool:
    return any(resource == each.resource for each in VENDORS.values()) or partitions_per_gpu(resource) == 1


def is_safe_command(command: str) -> bool:
    gpus = r"[\w.:][\w.:-]*(,[\w.:][\w.:-]*)*"
    return any(re.fullmatch(each.select(each.safe_pattern, gpus), command) for each in VENDORS.values())


def selects_gpus(command: str) -> bool:
    return any(f" {each.gpu_option} " in command for each in VENDORS.values())


def names_a_reset(advice: str) -> bool:
    resets = (
        command
        for each in VENDORS.values()
        for command in (each.commands.reset_gpu, each.commands.reset_all_gpus)
    )
    return any(all(part in advice for part in command.split("{gpus}")) for command in resets)


def with_other_gpus(advice: str, old_argument: str, new_argument: str) -> str:
    """
    >>> with_other_gpus("GPU 1: run `nvidia-smi -i 1 -q`.", "1", "1,2")
    'GPU 1: run `nvidia-smi -i 1,2 -q`.'
    """
    selections = {each.selection(old_argument): each.selection(new_argument) for each in VENDORS.values()}
    pattern = rf"(?:{'|'.join(map(re.escape, selections))})(?=[ `])"
    return re.sub(pattern, lambda found: selections[found[0]], advice)


class ClockReason(IntFlag):
    """The bits of the metric `clock_reasons`, which are NVML's. Their names are nvidia-smi's."""

    GPU_IDLE = 0x01
    APPLICATIONS_CLOCKS_SETTING = 0x02
    SW_POWER_CAP = 0x04
    HW_SLOWDOWN = 0x08
    SW_THERMAL_SLOWDOWN = 0x20
    HW_THERMAL_SLOWDOWN = 0x40
    HW_POWER_BRAKE_SLOWDOWN = 0x80


# The reasons that hold a working GPU's clock down.
SLOWDOWN_REASONS = {
    name.lower(): int(bit) for name, bit in ClockReason.__members__.items() if bit != ClockReason.GPU_IDLE
}
