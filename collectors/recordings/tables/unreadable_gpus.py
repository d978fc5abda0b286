"""What nvidia-smi prints for a GPU that it can't read: in its cells, or in place of its row."""

import re
from collections.abc import Sequence

from collectors.kernel.driver_messages import pci_address
from collectors.kernel.faults.driver import SMI_MISMATCH, SMI_MISMATCH_LINE
from schemas.cluster import Problem
from schemas.events import GpuInfo

# A row's fault is kept among its readings, as a number into `FAULTS`.
FAULT = "fault"
FAULTS = (
    Problem("gpu_lost", "nvidia-smi says that the GPU is lost"),
    Problem("gpu_lost", "nvidia-smi is unable to determine the device handle"),
    Problem("gpu_unreadable", "nvidia-smi says that the GPU requires a reset"),
    Problem("gpu_unreadable", "nvidia-smi gives errors in place of its readings"),
    Problem("stopped", "its recording has ended"),
    Problem("driver_mismatch", SMI_MISMATCH_LINE.detail),
    Problem("driver_missing", "nvidia-smi can't communicate with the driver"),
    Problem("driver_missing", "nvidia-smi can't start NVML, as when a container has lost access to its GPUs"),
    Problem("no_gpus", "nvidia-smi finds no devices"),
)
_LOST, NO_HANDLE, _NEEDS_RESET, _ALL_ERRORS, STOPPED, MISMATCH, _NO_DRIVER, _NO_NVML, NO_DEVICES = range(
    len(FAULTS)
)
# What nvidia-smi prints in place of a whole report.
_DRIVER_FAULTS = {
    SMI_MISMATCH: MISMATCH,
    "NVIDIA-SMI has failed": _NO_DRIVER,
    "Failed to initialize NVML: Driver Not Loaded": _NO_DRIVER,
    "Failed to initialize NVML: Unknown Error": _NO_NVML,
    "No devices were found": NO_DEVICES,
}

_NO_HANDLE = re.compile(
    r"Unable to determine the device handle for (?:GPU|gpu) ?"
    r"(?:(?P<index>\d{1,3})(?=: |:?\s*$):? ?)?(?P<pci>[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2})?"
)


def may_report_fault(text: str) -> bool:
    return "is lost" in text or "requires reset" in text or "Unknown Error" in text or "ERR!" in text


def fault_in(readings: Sequence[str], vital: Sequence[str] = ()) -> int | None:
    """`vital` is the utilisation and the power, where the source always has both.

    A GPU whose firmware has crashed gives neither, but the driver still knows its memory and its link.
    One error alone is common on a GPU that works.
    """
    cells = [cell.strip(" []\n") for cell in readings]
    if "GPU is lost" in cells:
        return _LOST
    if "GPU requires reset" in cells:
        return _NEEDS_RESET
    errors = cells.count("Unknown Error") + cells.count("ERR!")
    unread = not any(cell[:1].isdigit() for cell in vital or cells)
    return _ALL_ERRORS if unread and errors > bool(vital) else None


def driver_fault(line: str) -> int | None:
    return next((fault for words, fault in _DRIVER_FAULTS.items() if words in line), None)


def gpu_without_handle(line: str) -> GpuInfo | None:
    """
    >>> gpu = gpu_without_handle("Unable to determine the device handle for GPU6: 0000:C1:00.0: Not Found")
    >>> gpu.index, gpu.pci
    (6, '0000:c1:00')
    """
    if not (match := _NO_HANDLE.search(line)):
        return None
    index, pci = match["index"], pci_address(match["pci"] or "")
    return GpuInfo(pci or index or "", int(index) if index else None, pci=pci)
