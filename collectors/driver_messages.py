"""The NVIDIA driver's Xid and SXid messages, wherever they sit in a line."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from schemas.events import MAX_XID_TEXT_CHARS, XidKind
from schemas.text import clean_name

_FALLEN_OFF_THE_BUS = 79
_ADDRESS = r"(?:PCI:)?(?P<address>[0-9a-fA-F]{2,8}(?::[0-9a-fA-F]{2}){1,2})(?:\.[0-7])?"
_XID = re.compile(rf"(?P<kind>S?Xid) \({_ADDRESS}(?: GPU-C?I:\d+)*\): (?P<code>\d{{1,6}})(?!\d),? ?")
# A task name is not escaped, so only the comma and space before the next field end it.
_PROCESS = re.compile(
    r"""pid='?(?:(?P<pid>\d{1,10})|<unknown>)'?(?:, name=(?P<name>.{0,64}?)(?=, |,?\s*$|"[,}]))?,? ?"""
)
_LOST = re.compile(rf"NVRM: GPU (?:at )?{_ADDRESS}:? (?:GPU )?has fallen off the bus")
_PROBED = re.compile(rf"NVRM: The NVIDIA GPU {_ADDRESS}")
_UUID = re.compile(rf"NVRM: GPU at {_ADDRESS}: (?P<uuid>GPU-[0-9a-fA-F-]{{36}})")
_PCI = re.compile(_ADDRESS)
# Other kernel lines may fall between the three of a failed probe, but not many of the driver's own.
_PROBE_LINES = 3


class DriverError(NamedTuple):
    kind: XidKind
    code: int
    pci: str
    pid: int | None
    process: str | None
    uuid: str | None
    text: str


def pci_address(text: str) -> str | None:
    """The kernel's spelling of a bus id, without the function.

    >>> pci_address("00000000:3B:00.0"), pci_address("0003:00"), pci_address("N/A")
    ('0000:3b:00', '0000:03:00', None)
    """
    if not (match := _PCI.fullmatch(text)):
        return None
    *domain, bus, device = (int(part, 16) for part in match["address"].split(":"))
    return f"{domain[0] if domain else 0:04x}:{bus:02x}:{device:02x}" if bus <= 0xFF else None


def mentions_driver(line: str) -> bool:
    return "Xid (" in line or "NVRM" in line


class DriverMessages:
    """Reads one node's lines in order, since some messages lean on earlier ones."""

    def __init__(self) -> None:
        self._uuids: dict[str | None, str] = {}
        self._probed: str | None = None
        self._probe_lines_left = 0

    def read(self, line: str) -> Iterator[DriverError]:
        if matches := list(_XID.finditer(line)):
            ends = [match.start() for match in matches[1:]] + [len(line)]
            for match, end in zip(matches, ends, strict=True):
                kind: XidKind = "sxid" if match["kind"] == "SXid" else "xid"
                yield from self._error(kind, int(match["code"]), match["address"], line[match.end() : end])
        elif named := _UUID.search(line):
            self._uuids[pci_address(named["address"])] = named["uuid"]
        elif lost := _LOST.search(line):
            yield from self._error("xid", _FALLEN_OFF_THE_BUS, lost["address"], "GPU has fallen off the bus.")
        else:
            yield from self._read_probe(line)

    def _read_probe(self, line: str) -> Iterator[DriverError]:
        if match := _PROBED.search(line):
            self._probed, self._probe_lines_left = match["address"], _PROBE_LINES + 1
        self._probe_lines_left -= 1
        if self._probed and self._probe_lines_left >= 0 and "fallen off the bus" in line:
            yield from self._error("xid", _FALLEN_OFF_THE_BUS, self._probed, "GPU has fallen off the bus.")
            self._probed = None

    def _error(self, kind: XidKind, code: int, address: str, text: str) -> Iterator[DriverError]:
        pid = process = None
        if match := _PROCESS.match(text):
            pid = int(match["pid"]) if match["pid"] else None
            process = clean_name(match["name"]) if match["name"] not in (None, "", "<unknown>") else None
            text = text[match.end() :]
        if pci := pci_address(address):
            yield DriverError(
                kind, code, pci, pid, process, self._uuids.get(pci), text.strip()[:MAX_XID_TEXT_CHARS]
            )
