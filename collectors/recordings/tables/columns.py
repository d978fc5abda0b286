"""Decides what each column of a table is, from its title and its first cells."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from collectors.kernel.driver_messages import pci_address
from collectors.recordings.tables.amd_tools import amd_meaning, is_amd_table
from collectors.recordings.tables.cells import is_missing, is_quantity, unit_in
from collectors.recordings.tables.custom_columns import names_a_span, names_gpu, work_out
from collectors.recordings.tables.fields import DMON_NAMES, Meaning, look_up
from collectors.recordings.tables.health import HEALTH_WORDS
from collectors.recordings.tables.timestamps import time_field
from collectors.recordings.tables.units import UNITS
from schemas.metrics import SOURCE_FIELDS

GPU_INDEX = re.compile(r"(?:(?:gpu|cuda|nvidia|card)[ :_-]?)?([0-9]{1,4})(?:[.,]0*)?", re.IGNORECASE)
_TITLE = re.compile(r"(.*?)\s*(?:[\[(](.*)[\])])?")
_GPU_MODEL = re.compile(
    r"nvidia|tesla|geforce|quadro|instinct|radeon|\bmi\d{3}|[rg]tx|\b(?:g?[bh]|[avplt])\d{1,4}[a-z]?\b",
    re.IGNORECASE,
)
_MOST_GPUS_TO_ASSUME = 16
_LAST_RANK = 1000
_FLAG_CELLS = {"0", "1", "true", "false", "active", "not active"}

Sample = Sequence[Sequence[str]]


class Column(NamedTuple):
    position: int
    title: str
    meaning: Meaning


def name_columns(titles: Sequence[str], sample: Sample = ()) -> dict[str, Column]:
    """By field. `sample` is some rows of the same width."""
    lowered = [title.lower() for title in titles]
    is_dmon = sum(title in DMON_NAMES for title in lowered) > len(titles) / 2 and (
        len(DMON_NAMES.keys() & set(lowered) - {"date", "time", "gpu", "temp", "mem", "pwr"}) > 0
    )
    found, is_amds = [], is_amd_table(titles)
    for position, title in enumerate(titles):
        cells = [cell for row in sample if not is_missing(cell := row[position].strip())]
        if is_amds:
            meaning = amd_meaning(title, titles) or _added_by_a_script(title, cells)
        elif is_dmon and title.lower() in DMON_NAMES:
            meaning = Meaning(DMON_NAMES[title.lower()])
        else:
            meaning = _meaning(title, cells)
        if meaning and meaning.field and (meaning := _check(meaning, title, cells)):
            found.append(Column(position, title, meaning))
    columns: dict[str, Column] = {}
    for column in sorted(_without_the_hosts(found, lowered), key=lambda column: column.meaning.rank):
        columns.setdefault(column.meaning.field, column)
    return _with_one_clock(columns)


def _added_by_a_script(title: str, cells: list[str]) -> Meaning | None:
    """Such as a time or a host. A reading in AMD's tables is never guessed from its title."""
    meaning = _meaning(title, cells)
    return None if meaning and meaning.field in (*SOURCE_FIELDS, "index", "model", "uuid") else meaning


def _meaning(title: str, cells: list[str]) -> Meaning | None:
    match = _TITLE.fullmatch(title[:200])
    cell_unit = next(filter(None, map(unit_in, cells[:3])), None)
    if not match or not (known := look_up(match[1])):
        return work_out(title, cell_unit)
    unit = (match[2] or "").replace(" ", "")
    if known.home_made:
        worked_out = work_out(title, cell_unit)
        if unit or (worked_out and worked_out.unit):
            return worked_out
    return known._replace(unit=unit or known.unit)


def _check(meaning: Meaning, title: str, cells: list[str]) -> Meaning | None:
    """A home-made name counts only if the cells bear it out."""
    # A row of units may come first.
    cells = cells[1:] if cells and not re.search(r"\d", cells[0]) and len(cells) > 1 else cells
    field = meaning.field
    if not cells:
        return meaning
    if field == "time":
        found = time_field(cells, title, UNITS.get(meaning.unit.lower()))
        if found == "elapsed_ms" and (not names_a_span(title) or not _rises(cells)):
            found = None
        return meaning._replace(field=found) if found else None if meaning.home_made else meaning
    if field == "index" and len(set(cells)) == len(cells) > _MOST_GPUS_TO_ASSUME:
        # A data frame's row numbers, if any other column can tell the GPUs apart.
        meaning = meaning._replace(rank=_LAST_RANK)
    if not meaning.home_made:
        return meaning
    if field.endswith("power_limit_w") and {cell.lower() for cell in cells} <= _FLAG_CELLS:
        return meaning._replace(field="reason_sw_power_cap", unit="")
    if (
        field == "clock_reasons"
        and "throttle" in title.lower()
        and not re.search("reason|mask|hex", title.lower())
    ):
        # A bare `throttled` of 0 and 1 would read as the idle bit.
        return meaning if cells[0].startswith("0x") else None
    if field == "index":
        return _identity(meaning, title, cells)
    if field in SOURCE_FIELDS:
        numbers = sum(is_quantity(c) or c.startswith("0x") for c in cells)
        fits = SOURCE_FIELDS[field].type == "flag" or field in HEALTH_WORDS or numbers >= len(cells) / 2
    elif field == "model":
        fits = bool(_GPU_MODEL.search(cells[0]))
    elif field == "workload":
        # Prometheus labels each series with the job and the pod that it was scraped from.
        fits = not re.search("exporter|dcgm|gpu-metrics", cells[0])
    else:
        fits = not (title.lower().startswith("instance") and cells[0].isdigit())
    return meaning if fits else None


def _rises(cells: list[str]) -> bool:
    numbers = [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"\d+([.,]\d+)?", cell)]
    return sum(later < earlier for earlier, later in pairwise(numbers)) <= len(numbers) / 10


def _identity(meaning: Meaning, title: str, cells: list[str]) -> Meaning | None:
    indexes = [int(match[1]) for cell in cells if (match := GPU_INDEX.fullmatch(cell))]
    if len(indexes) > len(cells) / 2:
        certain = names_gpu(title) and len(title) > len("gpu")
        return meaning if certain or max(indexes) < _MOST_GPUS_TO_ASSUME else None
    if cells[0].startswith("GPU-"):
        return meaning._replace(field="uuid")
    if pci_address(cells[0]):
        return meaning._replace(field="pci")
    return meaning._replace(field="model") if _GPU_MODEL.search(cells[0]) else None


def _without_the_hosts(found: list[Column], lowered: list[str]) -> list[Column]:
    """In `cpu_pct, mem_used, gpu_pct` the memory is the host's, and in `cpu, gpu` the second is no index."""
    cpu_at = next((at for at, title in enumerate(lowered) if "cpu" in title), None)
    if cpu_at is None:
        return found
    gpu_at = next((c.position for c in found if c.position > cpu_at and names_gpu(c.title)), cpu_at)
    return [
        column
        for column in found
        if not (
            column.meaning.home_made
            and column.meaning.field in SOURCE_FIELDS
            and cpu_at < column.position < gpu_at
        )
        and not (column.title.lower() == "gpu" and "cpu" in lowered)
    ]


def _with_one_clock(columns: dict[str, Column]) -> dict[str, Column]:
    """A full time is best, then a date with a time of day, then a count from the start."""
    for kept in (("time",), ("date", "time_of_day"), ("elapsed_ms",), ("time_of_day",), ()):
        if all(field in columns for field in kept):
            break
    spare = {"time", "date", "time_of_day", "elapsed_ms"}.difference(kept)
    return {field: column for field, column in columns.items() if field not in spare}
