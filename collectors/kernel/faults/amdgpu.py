"""The faults that AMD's driver logs. A reset that begins is only a consequence, and is passed over."""

import re

from collectors.kernel.driver_messages import PCI_FUNCTION, pci_address
from collectors.kernel.faults.line import FaultLine
from schemas.clock import MINUTE_MS
from schemas.events import LoggedFaultKind
from schemas.text import clean_name
from schemas.vendors import AMD

# A compute job's queues are not the driver's rings, so its hang has other words.
_QUEUE_HUNG = "qcm fence wait loop timeout|The cp might be in an unrecoverable|MES might be in unrecoverable"
# Older kernels put the address last when a probe fails, and give none when work times out.
AMDGPU_LINE = re.compile(
    rf"amdgpu(?: |: probe of )({PCI_FUNCTION}):? (.*)|"
    rf"(?:\[drm:amdgpu_job_timedout \[amdgpu\]\] \*ERROR\*|amdgpu:) ((?:ring |{_QUEUE_HUNG}).*)"
)
# With neither "new" nor "in total", it is an older driver's running total, printed whenever it is asked for.
_UNCORRECTABLE = re.compile(
    r"\b(?P<count>\d{1,18}) (?P<new>new )?uncorrectable hardware errors detected "
    r"in +(?P<block>\w{1,32}) block"
)
_LINK_BLOCK = "xgmi_wafl"
# When one GPU fails, the others lose their links to it, and report that within seconds.
_ECHO_MS = MINUTE_MS
# The pattern's groups fill in the detail.
_FAULTS: tuple[tuple[str, LoggedFaultKind, str], ...] = (
    (r"uncorrectable hardware error ?\((\w{1,64})\) detected", "hardware_error", "the driver names {}"),
    (
        r"GPU reset for (\w{1,32}) RAS poison consumption",
        "hardware_error",
        "its {} block read corrupt data",
    ),
    (
        r"Saved bad pages (\d{1,9}) reaches threshold value (\d{1,9})",
        "bad_pages",
        "{}, with a limit of {}",
    ),
    (r"RAS records: ?(\d{1,9}) exceed threshold: ?(\d{1,9})", "bad_pages", "{}, with a limit of {}"),
    (r"over temperature range ?\(SW CTF\)|HW Critical Temperature Fault", "over_temperature", ""),
    (r"device lost from bus", "lost_from_bus", ""),
    (
        r"GPU reset\(\d+\) failed|GPU reset end with ret = -|ASIC reset failed|GPU Recovery Failed",
        "reset_failed",
        "",
    ),
    (r"Fatal error during GPU init|^(?:probe with driver amdgpu )?failed with error", "init_failed", ""),
    (r"ring ([\w.]{1,32}) timeout(?!, but soft recovered)", "ring_timeout", "the ring was {}"),
    (_QUEUE_HUNG, "ring_timeout", "a compute queue hung"),
    (
        r"\] (?:(?:no-)?retry )?page fault \(src_id:.{0,80}? for process (\S{1,32}) pid",
        "page_fault",
        "it was {}",
    ),
    (r"\] (?:(?:no-)?retry )?page fault \(src_id:", "page_fault", ""),
)


class AmdgpuFaults:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], int] = {}
        # The GPU that last had a hardware error, and when.
        self._failed: tuple[str, int] | None = None
        # A timeout that named no GPU, and when. The reset that answers it does.
        self._timeout: tuple[FaultLine | None, int] = None, 0

    def read(self, line: str, at_ms: int) -> FaultLine | None:
        if not (own := AMDGPU_LINE.search(line)):
            return None
        address, text, nameless = own.groups()
        if nameless:
            self._timeout = _match(nameless), at_ms
        if not (address and (pci := pci_address(address))):
            return None
        if counted := _UNCORRECTABLE.search(text):
            fault = self._count(pci, counted, at_ms)
        elif "GPU reset begin" in text and abs(at_ms - self._timeout[1]) <= _ECHO_MS:
            fault, self._timeout = self._timeout[0], (None, 0)
        else:
            fault = _match(text)
        if not fault:
            return None
        if fault.kind == "hardware_error":
            self._failed = pci, at_ms
        return fault._replace(pci=(pci,), vendor=AMD.name)

    def _count(self, pci: str, counted: re.Match[str], at_ms: int) -> FaultLine | None:
        count, block = int(counted["count"]), counted["block"].lower()
        if not counted["new"]:
            before, self._totals[pci, block] = self._totals.get((pci, block), 0), count
            count = 0 if count == before else count
        failed = self._failed
        is_echo = block == _LINK_BLOCK and failed and failed[0] != pci and abs(at_ms - failed[1]) <= _ECHO_MS
        return (
            FaultLine("hardware_error", detail=f"it was in the {block} block")
            if count and not is_echo
            else None
        )


def _match(text: str) -> FaultLine | None:
    for pattern, kind, detail in _FAULTS:
        if found := re.search(pattern, text):
            return FaultLine(kind, detail=detail.format(*map(clean_name, found.groups())))
    return None
