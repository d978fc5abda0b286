"""Reads one node's log lines for Xids and for other faults, in a file and in the live collector alike."""

import re
from collections.abc import Mapping, Sequence

from collectors.kernel.driver_messages import DriverError, DriverMessages, mentions_driver, storm_key
from collectors.kernel.faults.amdgpu import AmdgpuFaults
from collectors.kernel.faults.driver import NVML_MISMATCH, SMI_MISMATCH, DriverFaults
from collectors.kernel.faults.fabric_manager import OWN_LINE, FabricManagerLines
from collectors.kernel.faults.gpu_start import PROBE_MARKS
from collectors.kernel.faults.line import FaultLine
from collectors.kernel.faults.pcie import PcieErrors
from collectors.kernel.faults.programs import program_of

Logged = DriverError | FaultLine

_PCIE_MARKS = ("AER", "PCIe Bus Error", "[Hardware Error]", "DPC: ", "PCI bridge to", "[10de:", "nvidia 0")
_FABRIC_MARKS = ("abric", "NVSwitch", "NVLink init", "multicast team", "NVL5+")
_MARKS = ("NVRM", "Xid (", "amdgpu", SMI_MISMATCH, *PROBE_MARKS, *_PCIE_MARKS, *_FABRIC_MARKS)
_MESSAGE = re.compile(
    r"NVRM|\[drm:|amdgpu: probe of |nvidia-nvswitch|nvidia: probe of |S?Xid \(|Linux version|"
    r"Failed to initialize NVML|\[Hardware Error\]|"
    rf"(?<= )[0-9a-f]{{4,8}}:[0-9a-f]{{2}}:[0-9a-f]{{2}}\.[0-7]: |{OWN_LINE.pattern}|"
    # After a program's pid, unless rsyslog's count of repeats follows.
    r"(?<=\d\]): (?!message repeated)"
)
# The lines of dmesg name no program.
_KERNEL = (None, "kernel")
_GPU_NAMED = re.compile(r"NVRM: (?:GPU (?:at )?|Xid \()(?:PCI:)?([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})")


def may_matter(line: str) -> bool:
    """A quick test that nearly every line of a log fails."""
    return any(map(line.__contains__, _MARKS))


def message_start(line: str) -> int:
    """Where the line's date and host end. All of a line is searched for those if its message is unknown."""
    return message.start() if (message := _MESSAGE.search(line)) else len(line)


def fold_key(logged: Logged) -> Logged:
    """Equal for lines that a storm may fold into one."""
    return storm_key(logged) if isinstance(logged, DriverError) else logged._replace(detail="")


class LogReader:
    """Takes lines in order, since some depend on earlier ones."""

    def __init__(self, bridges_above: Mapping[str, Sequence[str]] | None = None) -> None:
        self._xids = DriverMessages()
        self._driver = DriverFaults()
        self._amdgpu = AmdgpuFaults()
        self._pcie = PcieErrors(bridges_above or {})
        self._fabric = FabricManagerLines()

    def read(self, line: str, at_ms: int, start: int = 0) -> Sequence[Logged]:
        """`at_ms` may be by any steady clock. `start` is where the line's date and host end."""
        found: Logged | None = None
        if mentions_driver(line) or any(mark in line for mark in (SMI_MISMATCH, *PROBE_MARKS)):
            if named := _GPU_NAMED.search(line):
                self._pcie.note_gpu(named[1])
            if errors := self._xids.read(line[start:]):
                return errors
            if program_of(line) in _KERNEL or NVML_MISMATCH in line:
                found = self._driver.read(line[start:])
        else:
            if (program := program_of(line)) in _KERNEL:
                found = self._pcie.read(line, at_ms) or self._amdgpu.read(line, at_ms)
            found = found or self._fabric.read(line, program)
        return [found] if found else []
