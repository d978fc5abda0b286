"""Parses the NVIDIA driver's Xid and SXid messages, wherever they sit in a line."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from schemas.events import MAX_XID_TEXT_CHARS, XidKind
from schemas.text import clean_name

PCI_FUNCTION = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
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
# The code of an Xid that the line names as its cause is no mere number.
_NUMBERS = re.compile(r"(?<!Xid )\b(?:0x[0-9a-f_]+|[0-9a-f_]*\d[0-9a-f_]*)\b")
_DECIDED_BY_NUMBERS = (74, 154)
_KINDS: dict[str, XidKind] = {"Xid": "xid", "SXid": "sxid"}
_KMSG_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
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
    """Reads one node's lines in order, since some messages depend on earlier ones."""

    def __init__(self) -> None:
        self._uuids: dict[str | None, str] = {}
        self._probed = ""
        self._probe_lines_left = 0

    def read(self, line: str) -> list[DriverError]:
        if "\\x" in line:
            # /dev/kmsg escapes bytes, so a character may be spread over several escapes.
            line = _KMSG_ESCAPE.sub(lambda byte: bytes([int(byte[1], 16)]), line.encode()).decode(
                errors="replace"
            )
        errors = _numbered(line) or self._unnumbered(line)
        return [
            error._replace(uuid=self._uuids[error.pci]) if error.pci in self._uuids else error
            for error in errors
        ]

    def _unnumbered(self, line: str) -> tuple[DriverError, ...]:
        if named := _UUID.search(line):
            self._uuids[pci_address(named["address"])] = named["uuid"]
            return ()
        if probed := _PROBED.search(line):
            self._probed, self._probe_lines_left = probed["address"], _PROBE_LINES + 1
        self._probe_lines_left -= 1
        if lost := _LOST.search(line):
            address = lost["address"]
        elif self._probe_lines_left >= 0 and "fallen off the bus" in line:
            address, self._probe_lines_left = self._probed, 0
        else:
            return ()
        return tuple(_error("xid", _FALLEN_OFF_THE_BUS, address, "GPU has fallen off the bus."))


# A storm is a few lines, printed over and over.
@lru_cache(maxsize=256)
def _numbered(line: str) -> tuple[DriverError, ...]:
    matches = list(_XID.finditer(line))
    ends = [match.start() for match in matches[1:]] + [len(line)]
    return tuple(
        error
        for match, end in zip(matches, ends, strict=False)
        for error in _error(
            _KINDS[match["kind"]], int(match["code"]), match["address"], line[match.end() : end]
        )
    )


def _error(kind: XidKind, code: int, address: str, text: str) -> Iterator[DriverError]:
    pid = process = None
    if match := _PROCESS.match(text):
        pid = int(match["pid"]) if match["pid"] else None
        process = clean_name(match["name"]) if match["name"] not in (None, "", "<unknown>") else None
        text = text[match.end() :]
    if pci := pci_address(address):
        yield DriverError(kind, code, pci, pid, process, None, text.strip()[:MAX_XID_TEXT_CHARS])


@lru_cache(maxsize=256)
def storm_key(error: DriverError) -> DriverError:
    """Equal for lines that differ only in channels and addresses, which a storm may fold into one."""
    return error if error.code in _DECIDED_BY_NUMBERS else error._replace(text=_NUMBERS.sub("", error.text))
