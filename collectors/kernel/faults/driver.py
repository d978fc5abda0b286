"""The driver's own faults: a GPU that won't start, NVLinks that can't be found, and mismatched versions."""

import re

from collectors.kernel.faults.gpu_start import StartFailures
from collectors.kernel.faults.line import FaultLine
from schemas.text import clean_name

SMI_MISMATCH = "Driver/library version mismatch"
# Scripts and services pass this on under their own names.
NVML_MISMATCH = f"Failed to initialize NVML: {SMI_MISMATCH}"
SMI_MISMATCH_LINE = FaultLine("version_mismatch", detail=f'nvidia-smi says "{SMI_MISMATCH}"')
# The rest of an "API mismatch" message, which dmesg and journalctl print on lines of their own.
MISMATCH_GOES_ON = re.compile(r"NVRM: (?:(?:but )?this kernel module|has the version|the version)")

_DISCOVERY_FAILED = re.compile("Failed to update Rx Detect Link mask|postRxDetLinkMask failed")
_CLIENT = re.compile(r"the client '(.{1,64}?)' ")
_VERSION = re.compile(r"the version (\d{1,4}(?:\.\d{1,4}){1,2})")


class DriverFaults:
    def __init__(self) -> None:
        self._starts = StartFailures()
        self._has_mismatched = False

    def read(self, line: str) -> FaultLine | None:
        if failure := self._starts.read(line):
            return failure
        if _DISCOVERY_FAILED.search(line):
            return FaultLine("nvlink_discovery")
        if "NVRM: API mismatch" in line or SMI_MISMATCH in line:
            self._has_mismatched = True
            return SMI_MISMATCH_LINE if SMI_MISMATCH in line else _mismatch(line)
        if self._has_mismatched and "NVRM: loading NVIDIA UNIX" in line:
            self._has_mismatched = False
            return FaultLine("version_mismatch", over=True)
        return None


def _mismatch(line: str) -> FaultLine:
    versions = _VERSION.findall(line)
    if len(versions) != 2:
        return FaultLine("version_mismatch", detail="the kernel logged an API mismatch")
    client, module = ([int(part) for part in version.split(".")] for version in versions)
    program = clean_name(named[1]) if (named := _CLIENT.search(line)) else "a program"
    detail = f"{program} has version {versions[0]}, and the kernel module has {versions[1]}"
    # An upgrade with no reboot leaves the module behind. An older library is one program's own.
    return FaultLine("old_library" if client < module else "version_mismatch", detail=detail)
