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
    # The faults of one group on one node are one incident.
    group: str
    cause: str
    severity: Severity
    blame: Blame
    proof: Proof
    # In the past tense, to stay true once the fault is over. `{gpus}` is its GPUs with their node.
    summary: str
    # A template for `Vendor.advise`.
    action: str


START, VERSIONS = "start", "versions"
REBOOT_FOR_MISMATCH = (
    "If the mismatch remains, drain and reboot the node, so that it loads the kernel module that matches "
    "its driver libraries. If they still differ, reinstall the driver."
)
_RESTART_FABRIC_MANAGER = "restart Fabric Manager (its systemd unit, or the GPU Operator's driver pod)"

# Within a group, an earlier entry explains a later one.
LOGGED_FAULTS: dict[LoggedFaultKind, Entry] = {
    "driver_unfit": Entry(
        START,
        "driver unfit for the GPU",
        CRITICAL,
        "driver",
        Proof.READABLE,
        "The installed driver couldn't run {gpus}",
        "Install a driver that supports this GPU, with its firmware files, and reboot. The newest GPUs need "
        "the open kernel modules. `{read_driver_log}` says what is missing.",
    ),
    "bar_unassigned": Entry(
        START,
        "no PCI address space",
        CRITICAL,
        "driver",
        Proof.READABLE,
        "The system gave {gpus} no usable PCI address space, so the driver couldn't start it",
        "Turn on Above 4G Decoding in the BIOS, or boot with `pci=realloc` switched the other way. A virtual "
        "machine needs UEFI and a larger 64-bit MMIO window. If the GPU worked before, power-cycle the node.",
    ),
    "power_cable_missing": Entry(
        START,
        "power cable missing",
        CRITICAL,
        "hardware",
        Proof.READABLE,
        "The driver found a power cable missing from {gpus}, and couldn't start it",
        "Drain and power off the node, and have the card's power cables reseated or replaced.",
    ),
    "held_by_other_driver": Entry(
        START,
        "GPU held by another driver",
        CRITICAL,
        "driver",
        Proof.READABLE,
        "Another kernel driver took {gpus} before NVIDIA's could",
        "See which with `lspci -k -d 10de:`. Unless the GPU is meant for a virtual machine, blacklist that "
        "driver, rebuild the initramfs, and reboot.",
    ),
    "init_failed": Entry(
        START,
        "GPU failed to start",
        CRITICAL,
        "hardware",
        Proof.READABLE,
        "The driver couldn't start {gpus}",
        "Drain and reboot the node. If the GPU fails again, power-cycle the node, run "
        "`{bug_report}`, and contact the vendor.",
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
    "bad_pages": Entry(
        "device",
        "too many bad memory pages",
        CRITICAL,
        "hardware",
        Proof.REBOOT,
        "The driver had retired too many memory pages on {gpus}",
        "Drain the node, run `{bug_report}`, and have the GPU replaced. The driver may refuse to start it "
        "after a reboot. `{read_driver_log}` has its errors.",
    ),
    "hardware_error": Entry(
        "device",
        "uncorrectable hardware error",
        CRITICAL,
        "hardware",
        Proof.REBOOT,
        "The driver found an uncorrectable hardware error on {gpus}",
        "Read the error counts (`{read_memory_errors}`), then drain and reboot the node. Restart any "
        "training from an earlier checkpoint. If the error returns, run `{bug_report}`, and contact the "
        "vendor.",
    ),
    "over_temperature": Entry(
        "device",
        "critical temperature",
        CRITICAL,
        "hardware",
        Proof.REBOOT,
        "The driver found {gpus} at a critical temperature, which it answers by shutting the node down",
        "Keep work off the node until its fans, airflow and coolant have been checked. Then watch "
        "`{read_temperatures}` under load.",
    ),
    "lost_from_bus": Entry(
        "device",
        "GPU lost from the bus",
        CRITICAL,
        "hardware",
        Proof.REBOOT,
        "The PCIe bus lost {gpus}",
        "Save the driver's messages (`{read_driver_log}`), then drain and power-cycle the node. If the GPU "
        "doesn't return, or goes again, contact the vendor.",
    ),
    "reset_failed": Entry(
        "device",
        "GPU reset failed",
        CRITICAL,
        "driver",
        Proof.REBOOT,
        "The driver tried to reset {gpus}, and failed",
        "Save the driver's messages (`{read_driver_log}`), then drain and reboot the node.",
    ),
    "ring_timeout": Entry(
        "device",
        "GPU work timed out",
        WARNING,
        "unknown",
        Proof.QUIET,
        "Work on {gpus} didn't finish in time, which the driver answers with a reset",
        "See which program it was (`{read_driver_log}`), and restart the job. If other jobs time out on this "
        "GPU too, drain the node, and run `{diagnose}`.",
    ),
    "page_fault": Entry(
        "page_fault",
        "GPU page fault",
        # A program's own bug pages nobody, as with Xid 31.
        Severity.INFO,
        "application",
        Proof.QUIET,
        "A program used memory that it didn't own on {gpus}",
        "Look for an access out of bounds in the program (`{read_driver_log}` has the address). If other "
        "programs fault on this GPU too, run `{diagnose}`.",
    ),
    "nvlink_discovery": Entry(
        "nvlink",
        "NVLink discovery failed",
        CRITICAL,
        "driver",
        Proof.REBOOT,
        "The driver on {node} couldn't discover its NVLinks, which can hang `nvidia-smi` and multi-GPU jobs",
        "Drain and reboot the node. If the fault returns, find the GPU whose links are down with "
        "`nvidia-smi nvlink -s`, and contact the vendor.",
    ),
    "version_mismatch": Entry(
        VERSIONS,
        "driver mismatch",
        CRITICAL,
        "driver",
        Proof.REBOOT,
        "The driver's libraries on {node} didn't match its kernel module, so new GPU programs couldn't start",
        REBOOT_FOR_MISMATCH,
    ),
    "old_library": Entry(
        VERSIONS,
        "old driver library",
        WARNING,
        "driver",
        Proof.QUIET,
        "A driver library on {node} was older than the kernel module, so its programs couldn't use the GPUs",
        "Restart the program or container that has the old library, and remove any copy of the library from "
        "its image. If `{show_status}` fails on the node too, reinstall the driver.",
    ),
    "fabric_link_failed": Entry(
        "fabric",
        "NVLink failed to train",
        CRITICAL,
        "hardware",
        Proof.NEW_WORK,
        "Fabric Manager couldn't bring up the NVLinks of {gpus}",
        "Drain and power-cycle the node. If the links fail again, run `{bug_report}`, and contact "
        "the vendor.",
    ),
    "fabric_switch_failed": Entry(
        "fabric",
        "NVSwitch missing or failed",
        CRITICAL,
        "hardware",
        Proof.NEW_WORK,
        "Fabric Manager on {node} gave up on a missing or failed NVSwitch, so CUDA couldn't start",
        "Drain and power-cycle the node. If Fabric Manager fails again, run `{bug_report}`, and "
        "contact the vendor.",
    ),
    "fabric_manager_version": Entry(
        "fabric",
        "Fabric Manager mismatch",
        CRITICAL,
        "driver",
        Proof.NEW_WORK,
        "Fabric Manager on {node} couldn't start, because its version was not the driver's",
        "Install the Fabric Manager of exactly the driver's version, and start it. If the driver was "
        "upgraded since the last boot, drain and reboot the node instead.",
    ),
    "fabric_manager_down": Entry(
        "fabric",
        "Fabric Manager down",
        CRITICAL,
        "driver",
        Proof.NEW_WORK,
        "Fabric Manager went down on {node}, and new jobs can't use the NVSwitches without it",
        f"Read /var/log/fabricmanager.log for the cause. If it is still down, {_RESTART_FABRIC_MANAGER}. If "
        "jobs still fail, drain and reboot the node.",
    ),
    "fabric_multicast": Entry(
        "multicast",
        "NVLink multicast failed",
        CRITICAL,
        "driver",
        Proof.REBOOT,
        "Fabric Manager on {node} lost track of a GPU, which fails NCCL jobs that use NVLink multicast",
        f"Drain the node, reset all its GPUs (`{{reset_all_gpus}}`), and {_RESTART_FABRIC_MANAGER}. "
        "A reboot does the same.",
    ),
}
BY_CAUSE = {entry.cause: entry for entry in LOGGED_FAULTS.values()}
# Lower for the entry that explains more.
RANKS = {cause: rank for rank, cause in enumerate(BY_CAUSE)}
