"""Everything besides the log that decides the pipeline's output."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from detectors.settings import (
    IdleHoldingSettings,
    ImbalanceSettings,
    MemoryLeakSettings,
    ThrottlingSettings,
    XidSettings,
)


class DetectionSettings(Struct, frozen=True):
    # Divisors of a minute, so that no window straddles two cells of a per-minute ring.
    window_s: Literal[10, 15, 20, 30, 60] = 30
    lateness_s: Annotated[int, Meta(ge=0, le=300)] = 10
    throttling: ThrottlingSettings = ThrottlingSettings()
    memory_leak: MemoryLeakSettings = MemoryLeakSettings()
    imbalance: ImbalanceSettings = ImbalanceSettings()
    idle_holding: IdleHoldingSettings = IdleHoldingSettings()
    xid: XidSettings = XidSettings()
