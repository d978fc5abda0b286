"""Xids from dcgm-exporter, for a node whose kernel log can't be read.

Its gauge holds the last code for ever, so only a change is an event, and a repeat of one code is invisible.
"""

from collectors.gpus.reading import Device
from collectors.publishing.journal import Journal
from schemas.cluster import Problem
from schemas.events import GpuInfo, Xid

_MARKS = "xid-gauge"
# A restarted exporter has no gauge until the next Xid. One that is absent for less has only missed a page.
_GONE_AFTER_S = 150
_Marks = dict[str, dict[int, float]]


class GaugeXids:
    def __init__(self, node: str, spool: Journal) -> None:
        self._node = node
        self._spool = spool
        self._marks = spool.recall(_MARKS, _Marks) or {}
        self._absent_since_s: dict[str, float] = {}
        self._earlier: dict[str, list[int]] = {}

    def update(self, devices: list[Device], send: bool, now_s: float) -> list[Problem]:
        """With `send` off it only keeps track, since the kernel log has reported the same Xids."""
        with self._spool.together():
            for device in devices:
                before = self._marks.get(device.info.id)
                if device.has_xid_gauge:
                    self._absent_since_s.pop(device.info.id, None)
                elif (
                    before and now_s - self._absent_since_s.setdefault(device.info.id, now_s) < _GONE_AFTER_S
                ):
                    continue
                self._marks[device.info.id] = device.xid_marks
                if before is None:
                    self._earlier[device.info.id] = list(device.xid_marks)
                elif send:
                    for code, mark in device.xid_marks.items():
                        if 0 <= code <= 999_999 and mark > before.get(code, -1):
                            self._spool.add(self._event(device.info, code))
            self._spool.remember(_MARKS, self._marks)
        return [
            Problem("earlier_xid", f"GPU {device.info.index} had Xid {code} before we came", device.info.id)
            for device in devices
            for code in self._earlier.get(device.info.id, ())
            if send and code in device.xid_marks
        ]

    def deadlines_s(self) -> list[float]:
        """When the same devices would have another effect."""
        return [since_s + _GONE_AFTER_S for since_s in self._absent_since_s.values()]

    def _event(self, info: GpuInfo, code: int) -> Xid:
        # Old exporters give no bus id, and the event needs one. No real device has this domain.
        pci = info.pci or f"ffff:{(info.index or 0) % 256:02x}:00"
        return Xid(self._node, "xid", code, pci, "reported by dcgm-exporter", uuid=info.uuid)
