"""What the driver logs when it can't take over a GPU or start it: often a reason, and then the failure."""

import re

from collectors.kernel.driver_messages import pci_address
from collectors.kernel.faults.line import FaultLine
from schemas.events import LoggedFaultKind

# The kernel's own report of a failed probe, which has no `NVRM`. Linux 6.9 changed its words.
PROBE_MARKS = ("nvidia: probe of ", "probe with driver nvidia failed")

_ADDRESS = re.compile(r"\b[0-9a-fA-F]{4,8}(?::[0-9a-fA-F]{2}){1,2}\.[0-7]\b")
_INIT_FAILED = re.compile(
    r"NVRM: (?:GPU [0-9a-fA-F:.]{7,16}: )?(?:RmInitAdapter failed!|rm_init_adapter\S* failed)"
    r"(?: \((?P<codes>(?P<stage>0x[0-9a-f]{1,8}):0x[0-9a-f]{1,8}:\d{1,6})\))?"
)
_FIRMWARE_LOAD_STAGE = "0x61"
_PROBE_FAILED = re.compile("|".join(PROBE_MARKS))
_BOUND = re.compile(r"is already bound to ([\w-]{1,32})")
# These drivers reserve a GPU for a virtual machine, on purpose.
_PASSTHROUGH_DRIVER = re.compile("vfio|stub|pciback")
# Each of these is a failure by itself.
_FATAL: dict[str, tuple[LoggedFaultKind, str]] = {
    r"(?:this system|NVRM:) is not supported by": (
        "driver_unfit",
        "it doesn't support that model",
    ),
    "requires use of the NVIDIA open": ("driver_unfit", "it needs the open kernel modules"),
    r"NVRM: BAR\d is \d+M @": ("bar_unassigned", ""),
    "necessary power cables": ("power_cable_missing", ""),
    r"NVRM: .{0,24}request_irq\(\) failed": ("init_failed", "it was given no interrupt"),
}
# These name no GPU, and explain the failure that follows them, if one does.
_REASONS: dict[str, tuple[LoggedFaultKind, str]] = {
    r"supported through the NVIDIA \S+ Legacy": ("driver_unfit", "it needs a legacy driver"),
    "only ready for use on Data Center GPUs": ("driver_unfit", "these open kernel modules don't support it"),
    "PCI I/O region assigned": ("bar_unassigned", ""),
    "Failed to re-allocate BAR": ("bar_unassigned", "its BAR could not be resized"),
    "request_mem_region failed": ("held_by_other_driver", "its registers are already claimed"),
    "Can't find an IRQ": ("init_failed", "it was given no interrupt"),
}
_ANY_CAUSE = re.compile("|".join([*_FATAL, *_REASONS]))


class StartFailures:
    def __init__(self) -> None:
        # A long message names its GPU only on its first line.
        self._announced: tuple[str, ...] = ()
        self._reason: tuple[LoggedFaultKind, str] | None = None
        self._last: FaultLine | None = None
        self._has_named_allocation = False

    def read(self, line: str) -> FaultLine | None:
        if "NVRM: The NVIDIA GPU " in line:
            self._announced = _pci(line)
        elif "NVRM: loading NVIDIA UNIX" in line:
            self._reason = None
        if failure := self._cause(line) or self._other_driver(line) or self._failure(line):
            self._last, self._reason = failure, None
        if "probe routine" in line:
            # This line sums up one attempt to load the driver, and says nothing of the next.
            self._last, self._has_named_allocation = None, False
        return failure

    def _cause(self, line: str) -> FaultLine | None:
        if not _ANY_CAUSE.search(line):
            return None
        for pattern, (kind, detail) in _FATAL.items():
            if re.search(pattern, line):
                return FaultLine(kind, self._announced if kind == "driver_unfit" else _pci(line), detail)
        self._reason = next(reason for pattern, reason in _REASONS.items() if re.search(pattern, line))
        return None

    def _other_driver(self, line: str) -> FaultLine | None:
        if bound := _BOUND.search(line):
            self._has_named_allocation = True
            if not _PASSTHROUGH_DRIVER.search(bound[1]):
                return FaultLine("held_by_other_driver", _pci(line), f"it is bound to {bound[1]}")
        elif "probe routine was not called" in line and not self._has_named_allocation:
            return FaultLine("held_by_other_driver", detail="the driver's probe routine was not called")
        return None

    def _failure(self, line: str) -> FaultLine | None:
        kind: LoggedFaultKind = "init_failed"
        if failed := _INIT_FAILED.search(line):
            # The second line of a failure says less than the first.
            if not failed["codes"] and self._last and self._last.pci == _pci(line):
                return None
            kind = "driver_unfit" if failed["stage"] == _FIRMWARE_LOAD_STAGE else kind
            detail = (
                f"RmInitAdapter failed with {failed['codes']}"
                if failed["codes"]
                else "rm_init_adapter failed"
            )
        elif _PROBE_FAILED.search(line):
            detail = "the driver's probe failed"
        elif "probe routine failed" in line and (self._reason or not self._last):
            detail = "the driver's probe routine failed"
        # By itself, this is how a node with no GPUs looks.
        elif "No NVIDIA GPU found" in line and self._reason:
            detail = ""
        else:
            return None
        kind, detail = self._reason or (kind, detail)
        return FaultLine(kind, _pci(line), detail)


def _pci(line: str) -> tuple[str, ...]:
    return tuple(filter(None, map(pci_address, _ADDRESS.findall(line)[:1])))
