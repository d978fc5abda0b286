"""Uncorrectable PCIe errors on a GPU or on a bridge above it, as the kernel or the firmware reports them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from collectors.kernel.driver_messages import PCI_FUNCTION, pci_address
from collectors.kernel.faults.line import FaultLine
from schemas.clock import MINUTE_MS
from schemas.events import MAX_GPUS_PER_NODE
from schemas.vendors import AMD

_DEVICE_LINE = re.compile(rf"(?P<driver>[\w-]{{1,32}}) (?P<address>{PCI_FUNCTION}): +(?P<text>.*)")
# Linux 6.8 changed "Uncorrected" to "Uncorrectable". A root port also passes on the errors of other devices.
_UNCORRECTABLE = re.compile(
    r"Uncorrect(?:ed|able) \((?P<severity>Fatal|Non-Fatal)\)"
    rf"(?P<passed_on> error (?:message )?received(?::| from) (?P<source>{PCI_FUNCTION})?)?"
)
# The kernel says this of each device below an uncorrectable error, so it shows what is on the error's path.
_IN_RECOVERY = re.compile(r"can't recover \(no error_detected|device has no AER-aware driver")
# The kernel's attempt at recovery follows an error within seconds.
_RECOVERY_MS = MINUTE_MS
_AER_STATUS = re.compile(r"aer_status: (0x[0-9a-f]{8}), aer_mask: (0x[0-9a-f]{8})")
# Printed for uncorrectable errors only. Its bits say which of them are fatal.
_AER_SEVERITY = re.compile(r"aer_uncor_severity: (0x[0-9a-f]{8})")
_BRIDGE = re.compile(r"PCI bridge to \[bus ([0-9a-f]{2})(?:-([0-9a-f]{2}))?\]")
_FOUND_AT_BOOT = re.compile(r"\[10de:[0-9a-f]{4}\] type 00 class 0x03")
_NVIDIA_ERROR = re.compile(r"device \[10de:[0-9a-f]{4}\] error status")
_RECORD_FIELD = re.compile(
    r"\[Hardware Error\]: +(?:Error \d+, )?(event severity|type|port_type|device_id|secondary_bus|vendor_id)"
    r": ([\w:.]+)"
)
# The port types of a firmware's record that stand for a root port or a switch's port.
_BRIDGE_PORT_TYPES = ("4", "5", "6")


class PcieErrors:
    """Learns from the lines themselves where the GPUs are, beyond what `bridges_above` says of each."""

    def __init__(self, bridges_above: Mapping[str, Sequence[str]]) -> None:
        self._gpus = set(bridges_above)
        self._buses_below: dict[str, set[str]] = defaultdict(set)
        for gpu, bridges in bridges_above.items():
            for bridge in bridges:
                self._buses_below[bridge].add(_bus(gpu))
        # The latest uncorrectable error: whose it was, and whether it was fatal.
        self._last: tuple[str, bool] | None = None
        self._last_ms = self._now_ms = 0
        self._status_bits = 0
        self._amd_gpus: set[str | None] = set()
        self._record: dict[str, str] = {}

    def note_gpu(self, address: str) -> None:
        if pci := pci_address(address):
            self._gpus.add(pci)

    def read(self, line: str, at_ms: int) -> FaultLine | None:
        self._now_ms = at_ms
        if abs(at_ms - self._last_ms) > _RECOVERY_MS:
            self._last = None
        if field := _RECORD_FIELD.search(line):
            return self._read_record(field[1], field[2])
        if not (match := _DEVICE_LINE.search(line)):
            return None
        driver, address, text = match.groups()
        if driver in ("nvidia", "amdgpu") or _FOUND_AT_BOOT.search(text):
            self.note_gpu(address)
        if driver == "amdgpu":
            self._amd_gpus.add(pci_address(address))
        if bridge := _BRIDGE.search(text):
            self._note_buses(address, int(bridge[1], 16), int(bridge[2] or bridge[1], 16))
        elif error := _UNCORRECTABLE.search(text):
            source = error["source"] if error["passed_on"] else address
            return self._error(source, error["severity"] == "Fatal") if source else None
        elif "DPC: containment event" in text:
            # The port has cut its link, whatever the error was.
            return self._error(address, is_fatal=True)
        elif status := _AER_STATUS.search(text):
            self._status_bits = int(status[1], 16) & ~int(status[2], 16)
        elif severity := _AER_SEVERITY.search(text):
            return self._error(address, bool(self._status_bits & int(severity[1], 16)))
        elif "severity=Correct" in text:
            self._last = None
        elif _IN_RECOVERY.search(text):
            return self._fault(address, *self._last or (address, True))
        elif _NVIDIA_ERROR.search(text) and driver != "pcieport" and self._last and self._last[0] == address:
            # Grace's root ports are NVIDIA's too.
            self.note_gpu(address)
            return self._fault(address, *self._last)
        return None

    def _read_record(self, name: str, value: str) -> FaultLine | None:
        """The firmware's record is all that there is when the error ends in a panic."""
        record = self._record
        record["severity" if name in ("event severity", "type") else name] = value
        if name != "vendor_id":
            return None
        self._record = {"severity": record.get("severity", "")}
        address = record.get("device_id", "")
        if not re.fullmatch(PCI_FUNCTION, address):
            return None
        if record.get("port_type") not in _BRIDGE_PORT_TYPES:
            if value == "0x10de":
                self.note_gpu(address)
        elif re.fullmatch("0x[0-9a-f]{2}", bus := record.get("secondary_bus", "")):
            self._note_buses(address, int(bus, 16), int(bus, 16))
        is_uncorrectable = record.get("severity") in ("fatal", "recoverable")
        return self._error(address, record["severity"] == "fatal") if is_uncorrectable else None

    def _note_buses(self, bridge: str, first: int, last: int) -> None:
        domain = bridge.partition(":")[0]
        self._buses_below[bridge].update(f"{domain}:{bus:02x}" for bus in range(first, last + 1))

    def _error(self, source: str, is_fatal: bool) -> FaultLine | None:
        self._last, self._last_ms = (source, is_fatal), self._now_ms
        return self._fault(source, source, is_fatal)

    def _fault(self, address: str, source: str, is_fatal: bool) -> FaultLine | None:
        """For the GPUs at or below `address`."""
        below, own = self._buses_below.get(address, ()), pci_address(address)
        gpus = sorted(gpu for gpu in self._gpus if gpu == own or _bus(gpu) in below)[:MAX_GPUS_PER_NODE]
        if not gpus:
            return None
        detail = "" if pci_address(source) in gpus else f"the kernel names {source} as its source"
        vendor = AMD.name if self._amd_gpus.issuperset(gpus) else ""
        return FaultLine("pcie_fatal" if is_fatal else "pcie_non_fatal", tuple(gpus), detail, vendor=vendor)


def _bus(pci: str) -> str:
    return pci.rpartition(":")[0]
