"""The detectors' settings, apart from the detectors so that a collector can read them without numpy."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Seconds = Annotated[int, Meta(ge=1, le=30 * 86_400)]
Fraction = Annotated[float, Meta(gt=0, lt=1)]
Percent = Annotated[float, Meta(gt=0, le=100)]
Ratio = Annotated[float, Meta(gt=1, le=1000)]
Positive = Annotated[int, Meta(ge=1, le=10**9)]
Celsius = Annotated[float, Meta(ge=0, le=150)]
SeverityChoice = Literal["auto", "off", "info", "warning", "critical"]


class DetectorSettings(Struct, frozen=True):
    severity: SeverityChoice = "auto"


class XidRule(Struct, frozen=True, forbid_unknown_fields=True):
    """A code's severity, once `count` of its lines have come within `within_s`."""

    code: int
    severity: Literal["off", "info", "warning", "critical"]
    count: Positive = 1
    within_s: Seconds = 3600


class XidSettings(DetectorSettings, frozen=True):
    # NVIDIA ends a burst after three minutes of silence on a node.
    burst_s: Seconds = 180
    # Long enough that a job in a crash loop stays one incident.
    quiet_s: Seconds = 1800
    # A stuck GPU prints rarely, so within this its next line is still the same fault.
    same_fault_s: Seconds = 3 * 3600
    history_s: Seconds = 600
    rules: tuple[XidRule, ...] = ()


class MemoryErrorsSettings(DetectorSettings, frozen=True):
    corrected_per_min: Positive = 20
    hold_s: Seconds = 180
    clear_s: Seconds = 1800


class LinkErrorsSettings(DetectorSettings, frozen=True):
    # DCGM's allowance for a third-generation lane, which doubles with each generation.
    replays_per_lane_min: Annotated[float, Meta(gt=0)] = 0.48
    errors_per_min: Positive = 10
    flaps: Positive = 3
    hold_s: Seconds = 210
    clear_s: Seconds = 900


class GpuLostSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 60
    clear_s: Seconds = 120


class NodeSilentSettings(DetectorSettings, frozen=True):
    # Short of a hang's hold, so that the page names the node that died and not the job that it stalled.
    hold_s: Seconds = 240
    unused_hold_s: Seconds = 600


class GpusUnadvertisedSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 600
    clear_s: Seconds = 120


class OverheatingSettings(DetectorSettings, frozen=True):
    min_margin_c: Celsius = 0.0
    fallback_limit_c: Celsius = 90.0
    memory_limit_c: Celsius = 95.0
    hold_s: Seconds = 480
    clear_s: Seconds = 900


class ThrottlingSettings(DetectorSettings, frozen=True):
    min_shortfall: Fraction = 0.10
    critical_shortfall: Fraction = 0.40
    hold_s: Seconds = 300
    clear_s: Seconds = 300
    # A slower clock that only history objects to is the workload's new normal after this long.
    adopt_after_s: Seconds = 6 * 3600


class PowerLimitSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 3600
    clear_s: Seconds = 1800


class RepeatOffenderSettings(DetectorSettings, frozen=True):
    faults: Annotated[int, Meta(ge=2, le=16)] = 3
    within_s: Seconds = 7 * 86_400


class IdleHoldingSettings(DetectorSettings, frozen=True):
    info_after_s: Seconds = 600
    warning_after_s: Seconds = 1800


class UnderutilizedSettings(DetectorSettings, frozen=True):
    below_pct: Percent = 20.0
    hold_s: Seconds = 1800
    clear_s: Seconds = 900


class MemoryLeakSettings(DetectorSettings, frozen=True):
    min_growth_mib: Positive = 200
    horizon_s: Seconds = 24 * 3600
    critical_within_s: Seconds = 1800
    hold_s: Seconds = 180
    clear_s: Seconds = 300


class MemorySpikeSettings(DetectorSettings, frozen=True):
    min_ratio: Ratio = 1.25
    min_jump_mib: Positive = 2048
    hold_s: Seconds = 30
    clear_s: Seconds = 600
    adopt_after_s: Seconds = 3600


class MemoryLeftBehindSettings(DetectorSettings, frozen=True):
    # Above what a display or a daemon takes.
    min_held_mib: Positive = 2048
    hold_s: Seconds = 600
    clear_s: Seconds = 60


class HangSettings(DetectorSettings, frozen=True):
    # PyTorch aborts a stuck collective at ten minutes, and checkpoints take up to three.
    hold_s: Seconds = 270
    pause_margin: Ratio = 1.3
    max_pause_s: Seconds = 1800
    clear_s: Seconds = 60


class ImbalanceSettings(DetectorSettings, frozen=True):
    min_gap_pct: Percent = 15.0
    min_power_gap: Fraction = 0.20
    hold_s: Seconds = 300
    clear_s: Seconds = 300


class BaselineShiftSettings(DetectorSettings, frozen=True):
    min_shift: Fraction = 0.25
    deviations: Annotated[float, Meta(ge=0, le=100)] = 3.0
    # Longer than an evaluation, which can take half an hour.
    hold_s: Seconds = 2400
    clear_s: Seconds = 1800
    adopt_after_s: Seconds = 6 * 3600


class OutlierRunSettings(DetectorSettings, frozen=True):
    min_runs: Annotated[int, Meta(ge=2, le=16)] = 5
    duration_ratio: Ratio = 2.0
    memory_ratio: Ratio = 1.5
    hold_s: Seconds = 300


class CrashLoopSettings(DetectorSettings, frozen=True):
    failures: Annotated[int, Meta(ge=2, le=32)] = 3
    within_s: Seconds = 1800


class HotspotSettings(DetectorSettings, frozen=True):
    contended_pct: Percent = 90.0
    hold_s: Seconds = 1800
    clear_s: Seconds = 600


class QueueStalledSettings(DetectorSettings, frozen=True):
    # Longer than a cloud takes to add a GPU node.
    hold_s: Seconds = 900
    warning_after_s: Seconds = 1800
    clear_s: Seconds = 300
    min_free_share: Annotated[float, Meta(ge=0, le=1)] = 0.1
