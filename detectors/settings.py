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
    """[Turns it off, or replaces its severity](tuning.md#overrides)."""


class XidRule(Struct, frozen=True, forbid_unknown_fields=True):
    """A code's severity, once `count` of its lines have come within `within_s`."""

    code: int
    severity: Literal["off", "info", "warning", "critical"]
    count: Positive = 1
    within_s: Seconds = 3600


class XidSettings(DetectorSettings, frozen=True):
    # NVIDIA ends a burst after three minutes of silence on a node.
    burst_s: Seconds = 180
    """Lines on one node this close together are one burst."""
    # Long enough that a job in a crash loop stays one incident.
    quiet_s: Seconds = 1800
    """The silence that ends a burst that needs no repair."""
    # A stuck GPU prints rarely, so within this its next line is still the same fault.
    same_fault_s: Seconds = 3 * 3600
    """A broken GPU's next line within this is the same fault."""
    history_s: Seconds = 600
    """Lines this much older than a node's first message don't alert."""
    rules: tuple[XidRule, ...] = ()
    """[Your own severity](tuning.md#xid-severities) for a code."""


class MemoryErrorsSettings(DetectorSettings, frozen=True):
    corrected_per_min: Positive = 20
    """The rate of corrected errors that is a storm."""
    hold_s: Seconds = 180
    """How long a storm must last."""
    clear_s: Seconds = 1800
    """How long it must be over."""


class LinkErrorsSettings(DetectorSettings, frozen=True):
    # DCGM's allowance for a third-generation lane, which doubles with each generation.
    replays_per_lane_min: Annotated[float, Meta(gt=0)] = 0.48
    """PCIe replays allowed on a third-generation lane; it doubles with each generation."""
    errors_per_min: Positive = 10
    """NVLink or port errors allowed."""
    flaps: Positive = 3
    """Link recoveries, within about an hour, that are flapping."""
    hold_s: Seconds = 210
    """How long it must last."""
    clear_s: Seconds = 900
    """How long it must be gone."""


class GpuLostSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 60
    """How long it must be unreadable, and at least three samples unless the collector says why."""
    clear_s: Seconds = 120
    """How long it must be back."""


class NodeSilentSettings(DetectorSettings, frozen=True):
    # Short of a hang's hold, so that the page names the node that died and not the job that it stalled.
    hold_s: Seconds = 240
    """The silence that counts, and never less than three samples."""
    unused_hold_s: Seconds = 600
    """The same for a node that holds no work."""


class GpusUnadvertisedSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 600
    """How long they must be missing."""
    clear_s: Seconds = 120
    """How long they must be back."""


class OverheatingSettings(DetectorSettings, frozen=True):
    min_margin_c: Celsius = 0.0
    """How close to the limit counts, to the nearest degree."""
    fallback_limit_c: Celsius = 90.0
    """The limit where none is known."""
    memory_limit_c: Celsius = 95.0
    """The limit for memory."""
    hold_s: Seconds = 480
    """How long it must last."""
    clear_s: Seconds = 900
    """How long it must be 3 °C cooler."""


class ThrottlingSettings(DetectorSettings, frozen=True):
    min_shortfall: Fraction = 0.10
    """The least loss of clock that counts."""
    critical_shortfall: Fraction = 0.40
    """The loss from which it is critical."""
    hold_s: Seconds = 300
    """How long it must last."""
    clear_s: Seconds = 300
    """How long it must be gone."""
    adopt_after_s: Seconds = 6 * 3600
    """When a lower clock that only history objects to starts to become the normal, unless the GPU is hot."""


class PowerLimitSettings(DetectorSettings, frozen=True):
    hold_s: Seconds = 3600
    """How long power must be at its limit to be noted."""
    clear_s: Seconds = 1800
    """How long it must be below."""


class RepeatOffenderSettings(DetectorSettings, frozen=True):
    faults: Annotated[int, Meta(ge=2, le=16)] = 3
    """How many make a pattern."""
    within_s: Seconds = 7 * 86_400
    """Within how long, which is also the quiet that ends it."""


class IdleHoldingSettings(DetectorSettings, frozen=True):
    info_after_s: Seconds = 600
    """Idle time until `info`."""
    warning_after_s: Seconds = 1800
    """Idle time until `warning`."""


class UnderutilizedSettings(DetectorSettings, frozen=True):
    below_pct: Percent = 20.0
    """The load that is too low, of the part that is held."""
    hold_s: Seconds = 1800
    """How long it must last."""
    clear_s: Seconds = 900
    """How long it must be gone."""


class MemoryLeakSettings(DetectorSettings, frozen=True):
    min_growth_mib: Positive = 200
    """The least growth that counts."""
    horizon_s: Seconds = 24 * 3600
    """A leak counts if it fills the card within this."""
    critical_within_s: Seconds = 1800
    """It is critical within this."""
    hold_s: Seconds = 180
    """How long the trend must show."""
    clear_s: Seconds = 300
    """How long the floor must look flat."""


class MemorySpikeSettings(DetectorSettings, frozen=True):
    min_ratio: Ratio = 1.25
    """How many times the usual peak."""
    min_jump_mib: Positive = 2048
    """And by how much at least."""
    hold_s: Seconds = 30
    """How long it must last."""
    clear_s: Seconds = 600
    """How long it must be gone."""
    adopt_after_s: Seconds = 3600
    """When it is simply the new size."""


class MemoryLeftBehindSettings(DetectorSettings, frozen=True):
    # Above what a display or a daemon takes.
    min_held_mib: Positive = 2048
    """The least that counts."""
    hold_s: Seconds = 600
    """How long it must stay."""
    clear_s: Seconds = 60
    """How long it must be gone."""


class HangSettings(DetectorSettings, frozen=True):
    # PyTorch aborts a stuck collective at ten minutes, and checkpoints take up to three.
    hold_s: Seconds = 270
    """The shortest hang."""
    pause_margin: Ratio = 1.3
    """How many times the longest pause it must last."""
    max_pause_s: Seconds = 1800
    """A longer pause is never learned."""
    clear_s: Seconds = 60
    """How long the run must be back at work."""


class ImbalanceSettings(DetectorSettings, frozen=True):
    min_gap_pct: Percent = 15.0
    """The least gap: in points of utilisation, or as a share of SM activity."""
    min_power_gap: Fraction = 0.20
    """The least gap in power."""
    hold_s: Seconds = 300
    """How long the smoothed gap must last."""
    clear_s: Seconds = 300
    """How long it must be gone."""


class BaselineShiftSettings(DetectorSettings, frozen=True):
    min_shift: Fraction = 0.25
    """The least change, which is twice this for traffic."""
    deviations: Annotated[float, Meta(ge=0, le=100)] = 3.0
    """How many of the workload's mean deviations it must also be."""
    # Longer than an evaluation, which can take half an hour.
    hold_s: Seconds = 2400
    """How long it must last."""
    clear_s: Seconds = 1800
    """How long it must be gone."""
    adopt_after_s: Seconds = 6 * 3600
    """When the workload's usual is learned anew."""


class OutlierRunSettings(DetectorSettings, frozen=True):
    min_runs: Annotated[int, Meta(ge=2, le=16)] = 5
    """The runs that it needs to compare with."""
    duration_ratio: Ratio = 2.0
    """How many times the usual duration."""
    memory_ratio: Ratio = 1.5
    """How many times the usual memory."""
    hold_s: Seconds = 300
    """How long it must be past that; clearing takes six times as long."""


class CrashLoopSettings(DetectorSettings, frozen=True):
    failures: Annotated[int, Meta(ge=2, le=32)] = 3
    """How many make a loop."""
    within_s: Seconds = 1800
    """Within how long, which is also the quiet that ends it."""


class HotspotSettings(DetectorSettings, frozen=True):
    contended_pct: Percent = 90.0
    """The utilisation from which sharers queue."""
    hold_s: Seconds = 1800
    """How long it must last."""
    clear_s: Seconds = 600
    """How long it must be gone."""


class QueueStalledSettings(DetectorSettings, frozen=True):
    # Longer than a cloud takes to add a GPU node.
    hold_s: Seconds = 900
    """How long nothing must start."""
    warning_after_s: Seconds = 1800
    """The same, for a `warning`."""
    clear_s: Seconds = 300
    """How long the cause must be gone."""
    min_free_share: Annotated[float, Meta(ge=0, le=1)] = 0.1
    """With less of the fitting GPUs free, `fragmentation`, `cpu_memory` and `other` stay `info`."""
