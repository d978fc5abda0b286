"""What all detectors' settings are made of, and the overrides that change them for part of a fleet."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from schemas.clock import to_ms
from schemas.cluster import WorkloadClass
from schemas.matching import NOT_EMPTY, conditions_of

Seconds = Annotated[int, Meta(ge=1, le=30 * 86_400)]
Fraction = Annotated[float, Meta(gt=0, lt=1)]
Percent = Annotated[float, Meta(gt=0, le=100)]
Ratio = Annotated[float, Meta(gt=1, le=1000)]
Positive = Annotated[int, Meta(ge=1, le=10**9)]
Celsius = Annotated[float, Meta(ge=0, le=150)]
_Patterns = str | Annotated[tuple[str, ...], NOT_EMPTY]
SeverityChoice = Literal["auto", "off", "info", "warning", "critical"]


class DetectorSettings(Struct, frozen=True):
    severity: SeverityChoice = "auto"
    """[Turns it off, or replaces its severity](tuning.md#overrides)."""


_Section = TypeVar("_Section", bound=DetectorSettings)


class Match(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Names may hold `*` and `?`. One that is left out matches everything."""

    cluster: _Patterns = ""
    gpu_model: str = ""
    pool: _Patterns = ""
    node: _Patterns = ""
    namespace: _Patterns = ""
    team: _Patterns = ""
    user: _Patterns = ""
    workload: _Patterns = ""
    workload_class: WorkloadClass | None = msgspec.field(default=None, name="class")

    @property
    def description(self) -> str:
        labels = {"gpu_model": "GPU model", "workload_class": "class"}
        given = conditions_of(self, Match.__struct_fields__).items()
        return ", ".join(f"{labels.get(o, o)} {' or '.join(names)}" for o, names in given) or "everything"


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


class Profile(NamedTuple):
    """The settings in force for some GPUs, and the overrides that made them so."""

    number: int
    sections: Mapping[str, DetectorSettings]
    overrides: Sequence[Override]
    exemptions: Sequence[Exemption]
    # The names of the user's own rules that select these GPUs.
    rules: frozenset[str]

    def of(self, shape: type[_Section]) -> _Section:
        return next(each for each in self.sections.values() if isinstance(each, shape))

    def exemptions_from(self, section: str, at_ms: int) -> list[Exemption]:
        return [each for each in self.exemptions if section in each.kinds and to_ms(each.end()) > at_ms]
