"""The detectors' settings, apart from the detectors so that a collector can read them without numpy."""

from typing import Annotated

from msgspec import Meta, Struct

Seconds = Annotated[int, Meta(ge=1, le=30 * 86_400)]
Fraction = Annotated[float, Meta(gt=0, lt=1)]


class ThrottlingSettings(Struct, frozen=True):
    min_shortfall: Fraction = 0.10
    critical_shortfall: Fraction = 0.40
    hold_s: Seconds = 300
    clear_s: Seconds = 300
    # A slower clock that only history objects to is the workload's new normal after this long.
    adopt_after_s: Seconds = 6 * 3600


class MemoryLeakSettings(Struct, frozen=True):
    min_growth_mib: Annotated[int, Meta(ge=1)] = 200
    horizon_s: Seconds = 24 * 3600
    critical_within_s: Seconds = 1800
    hold_s: Seconds = 180
    clear_s: Seconds = 300


class ImbalanceSettings(Struct, frozen=True):
    min_gap_pct: Annotated[float, Meta(gt=0, le=100)] = 15.0
    min_power_gap: Fraction = 0.20
    hold_s: Seconds = 330
    clear_s: Seconds = 300


class IdleHoldingSettings(Struct, frozen=True):
    info_after_s: Seconds = 600
    warning_after_s: Seconds = 1800


class XidSettings(Struct, frozen=True):
    # NVIDIA ends a burst after three minutes of silence on a node.
    burst_s: Seconds = 180
    # Long enough that a job in a crash loop stays one incident.
    quiet_s: Seconds = 1800
    # A stuck GPU prints rarely, so within this its next line is still the same fault.
    same_fault_s: Seconds = 3 * 3600
    history_s: Seconds = 600
