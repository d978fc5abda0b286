"""Everything besides the log that decides the pipeline's output."""

import difflib
from collections.abc import Iterable
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from detectors import settings as detector
from schemas.cluster import WorkloadClass

MAX_RULES = 1000


class Match(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Names may hold `*` and `?`. One that is left out matches everything."""

    cluster: str = ""
    gpu_model: str = ""
    namespace: str = ""
    workload: str = ""
    workload_class: WorkloadClass | None = msgspec.field(default=None, name="class")

    @property
    def description(self) -> str:
        named = {"cluster": self.cluster, "GPU model": self.gpu_model, "namespace": self.namespace}
        named |= {"workload": self.workload, "class": self.workload_class or ""}
        return ", ".join(f"{name} {value}" for name, value in named.items() if value) or "everything"


class Override(Match, frozen=True, kw_only=True):
    # By detector, then by key.
    set: dict[str, dict[str, Any]]


class Exemption(Match, frozen=True, kw_only=True):
    # A date stands for the end of that day in UTC, and a time with no zone is UTC.
    until: Any
    kinds: tuple[str, ...] = ("idle_holding", "underutilized")
    reason: str = ""

    def __post_init__(self) -> None:
        self.end()

    def end(self) -> datetime:
        text = self.until.isoformat() if isinstance(self.until, date) else str(self.until)
        try:
            moment = datetime.fromisoformat(text if len(text) > 10 else f"{text}T23:59:59")
        except ValueError:
            raise ValueError(f"until must be a date or a time, such as 2027-01-31, not {text!r}") from None
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class DetectionSettings(Struct, frozen=True):
    # Divisors of a minute, so that no window straddles two cells of a per-minute ring.
    window_s: Literal[10, 15, 20, 30, 60] = 30
    """How often GPUs are judged: 10, 15, 20, 30 or 60."""
    lateness_s: Annotated[int, Meta(ge=0, le=300)] = 10
    """How long a window waits for late samples."""
    fleet_wide_nodes: Annotated[int, Meta(ge=2)] = 5
    """The nodes from which one fault is [one alert](incidents.md#one-cause-one-alert)."""
    fleet_wide_within_s: detector.Seconds = 600
    """How close together they must show it."""
    gather_s: Annotated[int, Meta(ge=0, le=3600)] = 180
    """How long a node with the same fault as another waits for more, to share one alert. With 0, each alerts
    at once until there are enough."""
    booting_s: Annotated[int, Meta(ge=0, le=86_400)] = 600
    """How long a node counts as booting."""
    metric_history: bool = True
    """Whether to store [metric history](retention.md#metric-history)."""
    overrides: Annotated[tuple[Override, ...], Meta(max_length=MAX_RULES)] = ()
    """[Other settings for part of the fleet](tuning.md#overrides)."""
    exemptions: Annotated[tuple[Exemption, ...], Meta(max_length=MAX_RULES)] = ()
    """[Who isn't alerted on, and until when](tuning.md#exemptions)."""
    xid: detector.XidSettings = detector.XidSettings()
    memory_errors: detector.MemoryErrorsSettings = detector.MemoryErrorsSettings()
    link_errors: detector.LinkErrorsSettings = detector.LinkErrorsSettings()
    gpu_lost: detector.GpuLostSettings = detector.GpuLostSettings()
    node_silent: detector.NodeSilentSettings = detector.NodeSilentSettings()
    gpus_unadvertised: detector.GpusUnadvertisedSettings = detector.GpusUnadvertisedSettings()
    overheating: detector.OverheatingSettings = detector.OverheatingSettings()
    throttling: detector.ThrottlingSettings = detector.ThrottlingSettings()
    power_limit: detector.PowerLimitSettings = detector.PowerLimitSettings()
    repeat_offender: detector.RepeatOffenderSettings = detector.RepeatOffenderSettings()
    idle_holding: detector.IdleHoldingSettings = detector.IdleHoldingSettings()
    underutilized: detector.UnderutilizedSettings = detector.UnderutilizedSettings()
    memory_leak: detector.MemoryLeakSettings = detector.MemoryLeakSettings()
    memory_spike: detector.MemorySpikeSettings = detector.MemorySpikeSettings()
    memory_left_behind: detector.MemoryLeftBehindSettings = detector.MemoryLeftBehindSettings()
    hang: detector.HangSettings = detector.HangSettings()
    imbalance: detector.ImbalanceSettings = detector.ImbalanceSettings()
    baseline_shift: detector.BaselineShiftSettings = detector.BaselineShiftSettings()
    outlier_run: detector.OutlierRunSettings = detector.OutlierRunSettings()
    crash_loop: detector.CrashLoopSettings = detector.CrashLoopSettings()
    hotspot: detector.HotspotSettings = detector.HotspotSettings()
    queue_stalled: detector.QueueStalledSettings = detector.QueueStalledSettings()

    def __post_init__(self) -> None:
        """A rule that is wrong is refused now, not when a workload first matches it."""
        for number, override in enumerate(self.overrides, 1):
            try:
                self.overridden([override])
            except ValueError as error:
                raise ValueError(f"override {number}: {error}") from None
        for number, exemption in enumerate(self.exemptions, 1):
            for kind in exemption.kinds:
                _check_name(kind, self.sections(), f"exemption {number}: unknown kind")

    def sections(self) -> dict[str, detector.DetectorSettings]:
        return {
            name: each for name, each in asdict(self).items() if isinstance(each, detector.DetectorSettings)
        }

    def overridden(self, overrides: Iterable[Override]) -> "DetectionSettings":
        """The later override wins."""
        sections = self.sections()
        for override in overrides:
            for name, values in override.set.items():
                _check_name(name, sections, "unknown detector")
                own = msgspec.to_builtins(sections[name])
                for key in values:
                    _check_name(key, own, f"unknown setting of {name}")
                try:
                    sections[name] = msgspec.convert(own | values, type(sections[name]), strict=False)
                except msgspec.ValidationError as error:
                    raise ValueError(f"{name}: {error}".replace(" - at `$.", " for `")) from None
        return replace(self, overrides=(), exemptions=(), **sections)


def _check_name(name: str, known: Iterable[str], problem: str) -> None:
    if name not in known:
        near = difflib.get_close_matches(name.lower(), list(known), 1)
        raise ValueError(f"{problem}, {name}" + (f"; did you mean {near[0]}?" if near else ""))
