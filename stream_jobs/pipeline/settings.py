"""Everything besides the log that decides the pipeline's output."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from detectors.registry import DETECTORS
from detectors.rules.settings import MAX_RULES, Rule
from detectors.settings import DetectorSettings, Exemption, Override, Seconds

MAX_OVERRIDES = 1000


class _CommonSettings(Struct, frozen=True):
    # Divisors of a minute, so that no window straddles two cells of a per-minute ring.
    window_s: Literal[10, 15, 20, 30, 60] = 30
    """How often GPUs are judged: 10, 15, 20, 30 or 60."""
    lateness_s: Annotated[int, Meta(ge=0, le=300)] = 10
    """How long a window waits for late samples."""
    fleet_wide_nodes: Annotated[int, Meta(ge=2)] = 5
    """The nodes from which one fault is [one alert](incidents.md#one-cause-one-alert)."""
    fleet_wide_within_s: Seconds = 600
    """How long after the first node others can join its alert."""
    gather_s: Annotated[int, Meta(ge=0, le=3600)] = 180
    """How long a node with the same fault as another is only named in that one's alert, in case more follow.
    With 0, each has its own alert until there are enough."""
    booting_s: Annotated[int, Meta(ge=0, le=86_400)] = 600
    """How long a node counts as booting."""
    checkpoint_every_s: Annotated[int, Meta(ge=0, le=7 * 86_400)] = 3600
    """How often jobs are taken to save where no pause shows it, for [redone work](goodput.md#redone-work)."""
    metric_history: bool = True
    """Whether to store a point for every five minutes of each GPU and workload, for charts."""
    rules: Annotated[tuple[Rule, ...], Meta(max_length=MAX_RULES)] = ()
    """[Your own rules](rules.md)."""
    overrides: Annotated[tuple[Override, ...], Meta(max_length=MAX_OVERRIDES)] = ()
    """[Other settings for part of the fleet](tuning.md#overrides)."""
    exemptions: Annotated[tuple[Exemption, ...], Meta(max_length=MAX_OVERRIDES)] = ()
    """[Who isn't alerted on, and until when](tuning.md#exemptions)."""

    def __post_init__(self) -> None:
        """An entry that is wrong is refused now, not when a workload first matches it."""
        taken = {name for each in DETECTORS for name in (each.kind, each.name())}
        for number, rule in enumerate(self.rules, 1):
            if rule.name in taken:
                raise ValueError(f"rule {number}: a detector or an earlier rule has the name {rule.name}")
            taken.add(rule.name)
        for number, override in enumerate(self.overrides, 1):
            try:
                self.overridden([override])
            except ValueError as error:
                raise ValueError(f"override {number}: {error}") from None
        for number, exemption in enumerate(self.exemptions, 1):
            for kind in exemption.kinds:
                _check_name(kind, self.sections(), f"exemption {number}: unknown kind")

    def sections(self) -> dict[str, DetectorSettings]:
        built_in = {name: each for name, each in asdict(self).items() if isinstance(each, DetectorSettings)}
        return built_in | {rule.name: rule.section for rule in self.rules}

    def overridden(self, overrides: Iterable[Override]) -> dict[str, DetectorSettings]:
        """Each detector's settings. The later override wins."""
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
        return sections


if TYPE_CHECKING:
    DetectionSettings = _CommonSettings
else:
    # It has a table for each detector, which the detector's own file declares.
    DetectionSettings = msgspec.defstruct(
        "DetectionSettings",
        [
            (each.section(), each.settings, each.settings())
            for each in DETECTORS
            if each.section() == each.name()
        ],
        bases=(_CommonSettings,),
        module=__name__,
        frozen=True,
    )


def _check_name(name: str, known: Iterable[str], problem: str) -> None:
    if name not in known:
        near = difflib.get_close_matches(name.lower(), list(known), 1)
        raise ValueError(f"{problem}, {name}" + (f"; did you mean {near[0]}?" if near else ""))
