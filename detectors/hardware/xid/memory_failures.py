"""Counts how often each GPU's memory has failed, across incidents, resets and reboots.

This counts Xid lines, as each arrives, so that the line's own advice can change. It sees the failures that
join one open incident, and those either side of a quick reboot. `repeat_offender` counts whole incidents
afterwards, including those that only ECC counters show. So the two counts can differ, and both are needed.
"""

from collections.abc import Sequence

from msgspec import Struct

from detectors.arrays.state import Section, from_section, to_section
from detectors.hardware.xid.catalog import MEMORY_FAILURES, NEW_MEMORY_ERRORS
from schemas.clock import MINUTE_MS, to_ms
from schemas.incidents import XidTally

# One fault shows as several lines and incidents, which come within minutes of each other.
ONE_FAULT_MS = 15 * MINUTE_MS
_MAX_FAILURES = 32


class _Failure(Struct, frozen=True, array_like=True):
    at_ms: int
    boot_id: str | None
    uuid: str | None


class MemoryFailures:
    def __init__(self) -> None:
        # By node and PCI address.
        self._failures: dict[str, dict[str, list[_Failure]]] = {}

    def save(self) -> Section:
        return to_section(self._failures)

    def restore(self, saved: Section) -> bool:
        self._failures = (found := from_section(saved, dict[str, dict[str, list[_Failure]]])) or {}
        return found is not None

    def count(self, line: XidTally, standing: Sequence[XidTally], boot_id: str | None, within_s: int) -> int:
        """This line's failure included. `standing` are its incident's lines that are not yet repaired."""
        if line.kind != "xid" or line.code not in MEMORY_FAILURES or line.injected:
            return 0
        new, pci = _Failure(to_ms(line.first_at), boot_id, line.device.uuid), line.device.pci or ""
        by_address = self._failures.setdefault(line.device.node, {})
        recent = (each for each in by_address.get(pci, ()) if new.at_ms - each.at_ms <= 1000 * within_s)
        # A new card starts with a clean record.
        failures = [each for each in recent if each.uuid == new.uuid or not (each.uuid and new.uuid)]
        if not failures or (_is_apart(new, failures[-1]) and not _repeats(line, standing)):
            failures.append(new)
        by_address[pci] = failures[-_MAX_FAILURES:]
        return len(failures)

    def rename(self, old: str, new: str) -> None:
        if old in self._failures:
            self._failures[new] = self._failures.pop(old)

    def forget(self, node: str) -> None:
        self._failures.pop(node, None)


def names_a_channel(text: str) -> bool:
    """After the line of an error, the driver logs one for each channel that the error has stopped."""
    return text.startswith(("Ch ", "channel "))


def _is_apart(new: _Failure, last: _Failure) -> bool:
    return new.at_ms - last.at_ms >= ONE_FAULT_MS or last.boot_id not in (None, new.boot_id)


def _repeats(line: XidTally, standing: Sequence[XidTally]) -> bool:
    """Until a GPU is reset, each program that uses it can meet the same error again."""
    own = [each for each in standing if each.device.pci == line.device.pci and each.code in MEMORY_FAILURES]
    if line.code not in NEW_MEMORY_ERRORS or names_a_channel(line.text):
        return bool(own)
    return any((each.code, each.text) == (line.code, line.text) for each in own)
