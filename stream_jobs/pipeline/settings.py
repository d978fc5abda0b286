"""Everything besides the log that decides the pipeline's output."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from detectors.base import Detector
from detectors.idle_holding import IdleHolding, IdleHoldingSettings
from detectors.imbalance import Imbalance, ImbalanceSettings
from detectors.memory_leak import MemoryLeak, MemoryLeakSettings
from detectors.throttling import Throttling, ThrottlingSettings
from detectors.xid import XidSettings


class DetectionSettings(Struct, frozen=True):
    # Divisors of a minute, so that no window straddles two cells of a per-minute ring.
    window_s: Literal[10, 15, 20, 30, 60] = 30
    lateness_s: Annotated[int, Meta(ge=0, le=300)] = 10
    throttling: ThrottlingSettings = ThrottlingSettings()
    memory_leak: MemoryLeakSettings = MemoryLeakSettings()
    imbalance: ImbalanceSettings = ImbalanceSettings()
    idle_holding: IdleHoldingSettings = IdleHoldingSettings()
    xid: XidSettings = XidSettings()

    def detectors(self) -> list[Detector]:
        """Causes come before their symptoms, so that both can open in one window and be linked."""
        return [
            Throttling(self.throttling),
            MemoryLeak(self.memory_leak),
            Imbalance(self.imbalance),
            IdleHolding(self.idle_holding),
        ]
