"""Remembers which GPUs' uncorrectable errors the driver has contained, which only its Xid lines say."""

from msgspec import Struct
from msgspec.structs import replace

from detectors.arrays.state import Section, from_section, to_section
from detectors.causes import may_be_same
from detectors.events import Event, NodeRemoved, NodeRenamed, Rebooted, XidLogged
from detectors.hardware.xid.memory_failures import names_a_channel
from schemas.events import MAX_GPUS_PER_NODE
from schemas.incidents import GpuRef

_IS_CONTAINED = {94: True, 95: False, 140: False}
# One bad cell can be counted more than once before its page is taken out of use.
ERRORS_PER_XID = 4


class _Line(Struct, frozen=True):
    gpu: GpuRef
    is_contained: bool
    logged_ms: int
    errors_left: float


class Containment:
    """Lines are kept by node, since a line may come before the inventory that gives its GPU a slot."""

    listens_to = (XidLogged, Rebooted, NodeRenamed, NodeRemoved)

    def __init__(self) -> None:
        # Each GPU's latest line of either kind.
        self._lines: dict[str, list[_Line]] = {}

    def save(self) -> Section:
        return to_section(self._lines)

    def restore(self, saved: Section) -> bool:
        self._lines = (found := from_section(saved, dict[str, list[_Line]])) or {}
        return found is not None

    def observe(self, event: Event) -> None:
        match event:
            case XidLogged(line=xid) if xid.kind == "xid" and xid.code in _IS_CONTAINED and not xid.injected:
                gpu = GpuRef(event.node.name, None, xid.uuid, xid.pci)
                lines = self._lines.get(gpu.node, [])
                left = sum(each.errors_left for each in lines if each.gpu == gpu and each.is_contained)
                if names_a_channel(xid.text):
                    left = max(left, ERRORS_PER_XID)
                else:
                    left += ERRORS_PER_XID * xid.count
                new = _Line(gpu, _IS_CONTAINED[xid.code], event.logged_ms + xid.span_ms, left)
                kept = [each for each in lines if (each.gpu, each.is_contained) != (gpu, new.is_contained)]
                self._lines[gpu.node] = [*kept, new][-2 * MAX_GPUS_PER_NODE :]
            case Rebooted() if event.node.booted_ms is not None:
                self._lines.pop(event.node.name, None)
            case NodeRemoved():
                self._lines.pop(event.node.name, None)
            case NodeRenamed() if lines := self._lines.pop(event.old, []):
                self._lines[event.new] = [
                    replace(each, gpu=replace(each.gpu, node=event.new)) for each in lines
                ]

    def excuse(self, gpu: GpuRef, errors: float, since_ms: float) -> bool:
        """Whether the driver's lines since then say that it contained so many errors. Each excuses once."""
        lines = self._lines.get(gpu.node, [])
        logged = [each for each in lines if each.logged_ms >= since_ms and may_be_same(gpu, each.gpu)]
        if {each.is_contained for each in logged} != {True} or errors > logged[-1].errors_left:
            return False
        lines[lines.index(logged[-1])] = replace(logged[-1], errors_left=logged[-1].errors_left - errors)
        return True
