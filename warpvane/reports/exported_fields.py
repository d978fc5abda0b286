"""What dcgm-exporter gives for a GPU, and the wording of what detectors lack there."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from collectors.gpus.dcgm_counters import NEWER, field_of
from schemas.events import Slice
from schemas.metrics import METRICS
from schemas.text import counted


class Exported(NamedTuple):
    """What an exporter gives for one GPU."""

    model: str
    metrics: frozenset[str]
    is_sliced: bool


def exported(model: str | None, metrics: Iterable[str], slices: Sequence[Slice]) -> Exported:
    of_slices = (name for each in slices for name in each.metrics)
    return Exported(model or "", frozenset((*metrics, *of_slices)), bool(slices))


class Gap(Struct, frozen=True):
    detector: str
    # Whether it can find nothing on these GPUs. Otherwise it finds less, or says less of the cause.
    is_off: bool
    gpus: int
    # The exporter's fields, and by our own names the metrics that no exporter has.
    fields: tuple[str, ...]


class MissingFields(Struct, frozen=True):
    # Those that dcgm-exporter gives readings of.
    gpus: int
    gaps: tuple[Gap, ...]
    # For the exporter's counter file.
    lines: tuple[str, ...]

    @property
    def is_for_any_exporter(self) -> bool:
        """Whether something is missing that takes no newer exporter."""
        newer = set(map(field_of, NEWER))
        return any(not newer.issuperset(gap.fields) for gap in self.gaps)

    def sentences(self) -> Iterator[str]:
        for gap in self.gaps:
            where = f" on {gap.gpus:,} of {counted(self.gpus, 'GPU')}" * (gap.gpus < self.gpus)
            fields = ", ".join(
                f"{each} (no exporter has it)" if each in METRICS else each for each in gap.fields
            )
            yield f"{gap.detector} {'is off' if gap.is_off else 'sees less'}{where} without {fields}"
