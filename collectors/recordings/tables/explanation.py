"""Tells the user how a table was understood, so that a wrong guess is never a silent one."""

from collections.abc import Iterator, Mapping

from collectors.recordings.tables.columns import Column
from collectors.recordings.tables.fields import column_name
from collectors.recordings.tables.units import UNITS, Unit, unit_kind
from schemas.text import clean_name, listed

_IGNORED_SHOWN = 24
_PHRASES = {
    "time": "the time",
    "date": "the date",
    "time_of_day": "the time of day",
    "elapsed_ms": "elapsed time",
    "index": "the GPU's index",
    "model": "the GPU's model",
    "memory_used_pct": "the part of memory.total in use",
}


def not_used(what: str, names: list[str]) -> str:
    return f"{what} not used: {listed([clean_name(name) for name in names], _IGNORED_SHOWN)}"


def explain(
    columns: Mapping[str, Column], guessed: Mapping[str, Unit | None], ignored: list[str]
) -> Iterator[str]:
    phrases, official = [], []
    for field, (_, title, meaning) in sorted(columns.items(), key=lambda entry: entry[1].position):
        if field == "memory_used_pct" and ("memory_total_mib" not in columns or "memory_used_mib" in columns):
            ignored = [*ignored, title]
        elif meaning.home_made or guessed.get(field) or field == "elapsed_ms":
            usual = "s" if field == "elapsed_ms" else unit_kind(field).replace("_", "/")
            unit = usual and (guessed.get(field) or UNITS.get(meaning.unit.lower() or usual))
            how = "" if not unit else " from 0 to 1" if unit.name == "ratio" else f" in {unit.name}"
            phrases.append(f"{clean_name(title)} as {_PHRASES.get(field, column_name(field))}{how}")
        else:
            name = _PHRASES.get(field, column_name(field))
            own = title.lower().startswith(column_name(field))
            official.append(column_name(field) if own else f"{clean_name(title)} as {name}")
    if official:
        yield f"read {'; '.join(official)}"
    if phrases:
        yield f"read {'; '.join(phrases)}. --columns OLD=NEW corrects that"
    if ignored:
        yield not_used("columns", ignored)
    if "utilization_pct" not in columns:
        for field in [name for name in ("engine_activity_pct", "sm_activity_pct") if name in columns][:1]:
            yield f"{clean_name(columns[field].title)} stands in for utilization.gpu"
