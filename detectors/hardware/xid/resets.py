"""Notices that a GPU was reset, by the readings that only a reset clears. Many faults leave none."""

from collections.abc import Collection

from msgspec import Struct

from detectors.arrays.state import Section, from_section, to_section
from detectors.cluster import Gpu
from detectors.hardware.xid.catalog import RECOVERY_ACTIONS, RESETS
from detectors.window import Readings

_CLEARED_BY_RESET = ("ecc_uncorrected", "remap_pending", "retirement_pending", "recovery_action")


class _Marks(Struct, frozen=True, array_like=True):
    # The start of the last window that had any.
    seen_ms: int
    metrics: list[str]


class Resets:
    def __init__(self) -> None:
        # By incident and GPU.
        self._marks: dict[str, dict[str, _Marks]] = {}

    def save(self) -> Section:
        return to_section(self._marks)

    def restore(self, saved: Section) -> None:
        """Without them, a reset that is under way goes unseen, and its Xid ends with later work."""
        self._marks = from_section(saved, dict[str, dict[str, _Marks]]) or {}

    def keep_only(self, incident_ids: Collection[str]) -> None:
        self._marks = {id: each for id, each in self._marks.items() if id in incident_ids}

    def follow(self, incident_id: str, gpu: Gpu, now: Readings, after_ms: int) -> bool:
        """Whether readings that showed the GPU's fault after that time have all been cleared."""
        values = {name: now.metric(name)[gpu.slot] for name in _CLEARED_BY_RESET if name in now.metrics}
        by_gpu = self._marks.setdefault(incident_id, {})
        if marked := [name for name, value in values.items() if _is_mark(name, value)]:
            by_gpu[gpu.info.id] = _Marks(int(now.first_ms[gpu.slot]), marked)
        marks = by_gpu.get(gpu.info.id)
        return bool(marks and marks.seen_ms >= after_ms and all(values.get(n) == 0 for n in marks.metrics))


def _is_mark(metric: str, value: float) -> bool:
    # The driver withdraws some of its other requests by itself.
    return bool(value > 0) and (metric != "recovery_action" or RECOVERY_ACTIONS.get(int(value)) in RESETS)
