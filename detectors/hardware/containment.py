"""Remembers which GPUs' uncorrectable errors the driver has contained, which only its Xid lines say."""

from msgspec import Struct
from msgspec.structs import replace

from detectors.causes import may_be_same
from detectors.events import Event, NodeRemoved, NodeRenamed, Rebooted, XidLogged
from detectors.state import Section, from_section, to_section
from schemas.events import MAX_GPUS_PER_NODE
from schemas.incidents import GpuRef

_IS_CONTAINED = {94: True, 95: False, 140: False}


class _Line(Struct, frozen=True):
    gpu: GpuRef
    is_contained: bool
    logged_ms: int


class Containment:
    """It goes by node, since a line may come before the inventory that gives its GPU a slot."""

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
                new = _Line(gpu, _IS_CONTAINED[xid.code], event.logged_ms + xid.span_ms)
                lines = self._lines.get(gpu.node, [])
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

    def covers(self, gpu: GpuRef, since_ms: float) -> bool:
        """Whether the driver has told of errors on this GPU since then, and has contained all of them."""
        lines = self._lines.get(gpu.node, ())
        told = {
            each.is_contained for each in lines if each.logged_ms >= since_ms and may_be_same(gpu, each.gpu)
        }
        return told == {True}
