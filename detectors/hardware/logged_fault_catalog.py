"""What each fault that has no Xid means, who is to blame, what it calls for, and what shows it to be over."""

from enum import Enum, auto
from typing import NamedTuple

from schemas.events import LoggedFaultKind
from schemas.incidents import Blame, Severity

CRITICAL, WARNING = Severity.CRITICAL, Severity.WARNING


class Proof(Enum):
    """What readings must show, from after the fault's last line."""

    # The GPU gives readings, so the driver has started it.
    READABLE = auto()
    # The GPU gives readings, and the log has been quiet.
    QUIET = auto()
    # The GPU gives readings after a reboot, or else as `NEW_WORK`.
    REBOOT = auto()
    # A job that began later works, and the log has been quiet. GPUs give readings all through such a fault.
    NEW_WORK = auto()


class Entry(NamedTuple):
    # The faults of one family on one node are one incident.
    family: str
    cause: str
    severity: Severity
    blame: Blame
    proof: Proof
    # `{gpus}` is its GPUs with their node.
    summary: str
    action: str


VERSIONS = "versions"
REBOOT_FOR_MISMATCH = (
    "Drain and reboot the node, so that it loads the kernel module that matches its driver libraries. If "
    "they still differ, reinstall the driver."
)
_RESTART_FABRIC_MANAGER = "restart Fabric Manager (its systemd unit, or the GPU Operator's driver pod)"

# Within a family, an earlier entry explains a later one.
LOGGED_FAULTS: dict[LoggedFaultKind, Entry] = {
    "driver_unfit": Entry(
        "start",
        "driver unfit for the GPU",
        CRITICAL,
        "driver",
        Proof.READABLE,
        "The installed driver can't run {gpus}",
        "Install a driver that supports this GPU, with its firmware files, and reboot. The newest GPUs need "
        "the open kernel modules. `dmesg | grep NVRM` says what is missing.",
    ),
    "init_failed": Entry(
        "start",
        "GPU failed to start",
        CRITICAL,
        "hardware",
        Proof.READABLE,
        "The driver can't start {gpus}",
        "Drain and reboot the node. If the GPU fails again, power-cycle the node, run "
        "`nvidia-bug-report.sh`, and contact the vendor.",
    ),
    "pcie_fatal": Entry(
        "pcie",
        "fatal PCIe error",
        CRITICAL,
        "hardware",
        Proof.REBOOT,
        "The PCIe link to {gpus} had a fatal error",
        "Drain and reboot the node. If the error returns, have the card, its riser and its cables reseated, "
        "and contact the vendor.",
    ),
    "pcie_non_fatal": Entry(
        "pcie",
        "uncorrectable PCIe error",
        WARNING,
        "hardware",
        Proof.QUIET,
        "The PCIe link to {gpus} lost a transfer to an uncorrectable error",
        "Restart the job if it has stalled. If the error returns, drain the node, and have the card, its "
        "riser and its cables reseated.",
    ),
    "nvlink_discovery": Entry(
        "nvlink",
        "NVLink discovery failed",
        CRITICAL,
        "driver",
        Proof.REBOOT,
        "The driver on {node} can't discover its NVLinks, so `nvidia-smi` and new multi-GPU jobs may hang",
        "Drain and reboot the node. If the fault returns, find the GPU whose links are down with "
        "`nvidia-smi nvlink -s`, and contact the vendor.",
    ),
    "version_mismatch": Entry(
        VERSIONS,
        "driver mismatch",
        CRITICAL,
        "driver",
        Proof.REBOOT,
        "The driver's libraries on {node} don't match its kernel module, so new GPU programs can't start",
        REBOOT_FOR_MISMATCH,
    ),
    "old_library": Entry(
        VERSIONS,
        "old driver library",
        WARNING,
        "driver",
        Proof.QUIET,
        "A driver library on {node} is older than the kernel module, so its programs can't use the GPUs",
        "Restart the program or container that has the old library, and remove any copy of the library from "
        "its image. If `nvidia-smi` fails on the node too, reinstall the driver.",
    ),
    "fabric_link_failed": Entry(
        "fabric",
        "NVLink failed to train",
        CRITICAL,
        "hardware",
        Proof.NEW_WORK,
        "Fabric Manager couldn't bring up the NVLinks of {gpus}",
        "Drain and power-cycle the node. If the links fail again, run `nvidia-bug-report.sh`, and contact "
        "the vendor.",
    ),
    "fabric_switch_failed": Entry(
        "fabric",
        "NVSwitch missing or failed",
        CRITICAL,
        "hardware",
        Proof.NEW_WORK,
        "Fabric Manager on {node} gave up because an NVSwitch is missing or has failed, so CUDA can't start",
        "Drain and power-cycle the node. If Fabric Manager fails again, run `nvidia-bug-report.sh`, and "
        "contact the vendor.",
    ),
    "fabric_manager_version": Entry(
        "fabric",
        "Fabric Manager mismatch",
        CRITICAL,
        "driver",
        Proof.NEW_WORK,
        "Fabric Manager on {node} can't start, because its version is not the driver's",
        "Install the Fabric Manager of exactly the driver's version, and start it. If the driver was "
        "upgraded since the last boot, drain and reboot the node instead.",
    ),
    "fabric_manager_down": Entry(
        "fabric",
        "Fabric Manager down",
        CRITICAL,
        "driver",
        Proof.NEW_WORK,
        "Fabric Manager is not running on {node}, so new jobs can't use the NVSwitches",
        f"Read /var/log/fabricmanager.log, and {_RESTART_FABRIC_MANAGER}. If jobs still fail, drain and "
        "reboot the node.",
    ),
    "fabric_multicast": Entry(
        "multicast",
        "NVLink multicast failed",
        CRITICAL,
        "driver",
        Proof.REBOOT,
        "Fabric Manager on {node} has lost track of a GPU, so NCCL jobs that use NVLink multicast fail",
        f"Drain the node, reset all its GPUs (`nvidia-smi -r`), and {_RESTART_FABRIC_MANAGER}. A reboot does "
        "the same.",
    ),
}
BY_CAUSE = {entry.cause: entry for entry in LOGGED_FAULTS.values()}
# Lower for the entry that explains more.
RANKS = {cause: rank for rank, cause in enumerate(BY_CAUSE)}
