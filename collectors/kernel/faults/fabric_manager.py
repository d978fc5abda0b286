"""What Fabric Manager logs, in its own file or in the journal, and what systemd says of its unit."""

import re

from collectors.kernel.driver_messages import DriverError, pci_address
from collectors.kernel.faults.line import FaultLine
from collectors.kernel.faults.programs import is_bare

# The start of a line in fabricmanager.log, after its date.
OWN_LINE = re.compile(r"\[(?:INFO|WARNING|ERROR|CRITICAL|FATAL|DEBUG)\] \[tid \d+\]")
# Its own tag, which the kernel may cut short, and its start script's.
_PROGRAMS = ("nv-fabricmanage", "nvidia-fabricmanager")
_BUS_ID = r"(?i:pci bus id)[: ]+(?P<address>[0-9a-fA-F:.]{7,16})"
_SXID = re.compile(
    r"detected NVSwitch (?P<severity>fatal|non-fatal) error (?P<code>\d{1,6})\b"
    rf"(?:.{{0,64}}{_BUS_ID})?(?:.{{0,32}} port (?P<port>\d{{1,3}}))?"
)
# `systemctl status` cuts long lines short. No real device has this domain.
_UNKNOWN_SWITCH = "ffff:00:00"
_LINK_FAILED = re.compile(rf"NVLink initialization failed for (?:.{{0,32}}GPU {_BUS_ID})?")
_SWITCH_FAILED = re.compile(
    r"number of NVSwitches do(?:es)?n't match|failure detected and degraded mode configuration set to abort"
)
_VERSIONS = re.compile(
    r"driver interface version ([\d.]{1,16}) do(?:es)?n't match(?: with driver version ([\d.]{1,15}\d))?"
)
# Fabric Manager exits after this line, and its own file has nothing of systemd's to say so.
_QUERY_FAILED = re.compile(r"request to query NVSwitch device information .{0,200}\[(NV_ERR_\w{1,48})\]")
_MULTICAST_FAILED = re.compile(r"failed to find the GPU handle \d+ in the multicast team")
_UNIT = r"(?:nvidia-fabricmanager\.service|NVIDIA fabric manager service)"
_UNIT_EVENT = re.compile(rf"\b(Starting|Started|Stopping|Failed to start) {_UNIT}")
_UNIT_FAILED = re.compile(
    r"nvidia-fabricmanager\.service: (Failed with result '[\w-]{1,32}'|Unit entered failed state|"
    r"(?i:main|control) process exited, code=\w{1,16},? status=(?!0)[\w/]{1,32})"
)


class FabricManagerLines:
    def __init__(self) -> None:
        self._has_failed = False
        # The unit is being stopped on purpose, or there is no switch for Fabric Manager to manage.
        self._may_fail = False
        self._has_nvlink5 = False

    def read(self, line: str, program: str | None) -> DriverError | FaultLine | None:
        if not _is_from_fabric_manager(line, program):
            return None
        if error := _SXID.search(line):
            text = f"{error['severity'].capitalize()}, reported by Fabric Manager"
            text += f" on port {error['port']}" if error["port"] else ""
            pci = pci_address(error["address"] or "") or _UNKNOWN_SWITCH
            return DriverError("sxid", int(error["code"]), pci, None, None, None, text)
        if fault := _own_fault(line) or self._unit_fault(line):
            self._has_failed = True
            return fault
        if self._has_failed and _has_started(line):
            self._has_failed = False
            return FaultLine("fabric_manager_down", over=True)
        return None

    def _unit_fault(self, line: str) -> FaultLine | None:
        reason = None
        if "Detected NVL5+ system" in line:
            self._has_nvlink5 = True
        elif "NV_WARN_NOTHING_TO_DO" in line:
            # With NVLink 5 the switches are there, and it means that their subnet manager isn't running.
            self._may_fail = not self._has_nvlink5
        elif failed := _UNIT_FAILED.search(line):
            reason = failed[1]
        elif event := _UNIT_EVENT.search(line):
            if event[1] == "Failed to start":
                reason = event[1]
            else:
                self._may_fail = event[1] == "Stopping"
        if self._may_fail or not reason:
            return None
        return FaultLine("fabric_manager_down", detail=f'systemd says "{reason}"')


def _is_from_fabric_manager(line: str, program: str | None) -> bool:
    if program is None:
        return bool(OWN_LINE.search(line)) or is_bare(line)
    return bool(re.search(_UNIT, line)) if program == "systemd" else program.startswith(_PROGRAMS)


def _own_fault(line: str) -> FaultLine | None:
    if failed := _LINK_FAILED.search(line):
        return FaultLine("fabric_link_failed", tuple(filter(None, [pci_address(failed["address"] or "")])))
    if _SWITCH_FAILED.search(line):
        return FaultLine("fabric_switch_failed")
    if failed := _QUERY_FAILED.search(line):
        return FaultLine("fabric_manager_down", detail=f"the NVSwitch driver answered {failed[1]}")
    if versions := _VERSIONS.search(line):
        detail = f"Fabric Manager has version {versions[1]}"
        return FaultLine(
            "fabric_manager_version",
            detail=detail + f", and the driver has {versions[2]}" * bool(versions[2]),
        )
    return FaultLine("fabric_multicast") if _MULTICAST_FAILED.search(line) else None


def _has_started(line: str) -> bool:
    event = _UNIT_EVENT.search(line)
    return "Successfully configured all the available" in line or bool(event and event[1] == "Started")
