"""The driver's own faults: a GPU that won't start, NVLinks that can't be found, and mismatched versions."""

import re

from collectors.driver_messages import pci_address
from collectors.log_faults.line import FaultLine
from schemas.text import clean_name

SMI_MISMATCH = "Driver/library version mismatch"
# Scripts and services pass this on under their own names.
NVML_MISMATCH = f"Failed to initialize NVML: {SMI_MISMATCH}"
SMI_MISMATCH_LINE = FaultLine("version_mismatch", detail=f'nvidia-smi says "{SMI_MISMATCH}"')
# The rest of an "API mismatch" message, which dmesg and journalctl print on lines of their own.
MISMATCH_GOES_ON = re.compile(r"NVRM: (?:(?:but )?this kernel module|has the version|the version)")

_INIT_FAILED = re.compile(
    r"NVRM: (?:GPU (?P<address>[0-9a-fA-F:.]{7,16}): )?(?:RmInitAdapter failed!|rm_init_adapter\S* failed)"
    r"(?: \((?P<codes>(?P<stage>0x[0-9a-f]{1,8}):(?P<status>0x[0-9a-f]{1,8}):\d{1,6})\))?"
)
# Both say that the installed driver can't run this GPU: its firmware file is missing, or it is unsupported.
_FIRMWARE_LOAD_STAGE, _NOT_SUPPORTED_STATUS = "0x61", "0x56"
_DISCOVERY_FAILED = re.compile("Failed to update Rx Detect Link mask|postRxDetLinkMask failed")
_CLIENT = re.compile(r"the client '(.{1,64}?)' ")
_VERSION = re.compile(r"the version (\d{1,4}(?:\.\d{1,4}){1,2})")


class DriverFaults:
    def __init__(self) -> None:
        self._last_init_failure: FaultLine | None = None
        self._has_mismatched = False

    def read(self, line: str) -> FaultLine | None:
        if failed := _INIT_FAILED.search(line):
            return self._init_failure(failed)
        if _DISCOVERY_FAILED.search(line):
            return FaultLine("nvlink_discovery")
        if "NVRM: API mismatch" in line or SMI_MISMATCH in line:
            self._has_mismatched = True
            return SMI_MISMATCH_LINE if SMI_MISMATCH in line else _mismatch(line)
        if self._has_mismatched and "NVRM: loading NVIDIA UNIX" in line:
            self._has_mismatched = False
            return FaultLine("version_mismatch", over=True)
        return None

    def _init_failure(self, failed: re.Match[str]) -> FaultLine | None:
        pci = tuple(filter(None, [pci_address(failed["address"] or "")]))
        if not failed["codes"]:
            # The second line of a failure says less than the first.
            is_echo = self._last_init_failure is not None and self._last_init_failure.pci == pci
            return None if is_echo else FaultLine("init_failed", pci, "rm_init_adapter failed")
        is_unfit = failed["stage"] == _FIRMWARE_LOAD_STAGE or failed["status"] == _NOT_SUPPORTED_STATUS
        self._last_init_failure = FaultLine(
            "driver_unfit" if is_unfit else "init_failed", pci, f"RmInitAdapter failed with {failed['codes']}"
        )
        return self._last_init_failure


def _mismatch(line: str) -> FaultLine:
    versions = _VERSION.findall(line)
    if len(versions) != 2:
        return FaultLine("version_mismatch", detail="the kernel logged an API mismatch")
    client, module = ([int(part) for part in version.split(".")] for version in versions)
    program = clean_name(named[1]) if (named := _CLIENT.search(line)) else "a program"
    detail = f"{program} has version {versions[0]}, and the kernel module has {versions[1]}"
    # An upgrade with no reboot leaves the module behind. An older library is one program's own.
    return FaultLine("old_library" if client < module else "version_mismatch", detail=detail)
