"""Parses a table's cells as numbers."""

import csv
import re
from math import nan

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.tables.fields import Meaning, column_name
from collectors.recordings.tables.health import health_code
from collectors.recordings.tables.units import UNITS, Unit, guess_unit
from schemas.metrics import BLANKS, MAX_COUNT, SOURCE_FIELDS, unit_ending

DELIMITERS = ",;\t|"
# As a delimiter, any run of white space.
SPACES = " "
# The same, for amd-smi's screen, which has a space before each unit too.
SPACES_AND_UNITS = "\x1f"

_MISSING = re.compile(
    r"\[.*\]|#?n/?a|-+|nan|null|none|err!|not supported|unknown error|.*has been deprecated"
    r"|gpu is lost|gpu requires reset|insufficient permissions|(?:function )?not found|invalid argument|"
)
_QUANTITY = re.compile(r"x?([-+]?[\d.,' \u202f\u2019\ufffd]*\d(?:e[-+]?\d+)?)\.?\s*([^\d\s]*)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([.,])\d{3})(?:\1\d{3})*")
_ENTITY = re.compile(r"\b(GPU(?:-C?I)?) (?=\d)")
_USED_OF_TOTAL = re.compile(r"(?<!\S)([\d.]+)/ *([\d.]+) ([GM]B)")
_CELL_WITH_UNIT = re.compile(r"(\S+)(?: (W|\S?C|MHz|%|[GM]B)(?!\S)| Mb/s)?")
_MAX_CACHED_CELLS = 200_000
_VALUES_TO_GUESS_FROM = 5000
_TRUTH = {"active": 1, "yes": 1, "true": 1, "not active": 0, "no": 0, "false": 0}


def split(line: str, delimiter: str) -> list[str]:
    """Line by line, so that one stray quote can't swallow the rest of the file."""
    if delimiter == SPACES:
        return (_ENTITY.sub(r"\1", line) if "GPU" in line else line).split()
    if delimiter == SPACES_AND_UNITS:
        line = _USED_OF_TOTAL.sub(r"\1 \3 \2 \3", line.replace("VRAM_USAGE", "VRAM_USED VRAM_TOTAL"))
        return [value if value == "N/A" else value + unit for value, unit in _CELL_WITH_UNIT.findall(line)]
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(str(error)) from error


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell.strip().lower()) is not None


def is_quantity(cell: str) -> bool:
    return len(cell) <= 40 and _QUANTITY.fullmatch(cell.lower()) is not None


def unit_in(cell: str) -> Unit | None:
    """The unit that follows a cell's number, or that stands alone in a row of units."""
    match = _QUANTITY.fullmatch(text := cell.lower()[:40])
    return UNITS.get(match[2] if match else text.strip("[]()"))


class Cells(dict[str, float]):
    """One column's cells as numbers. They repeat endlessly, so each spelling is parsed once."""

    def __init__(self, meaning: Meaning, delimiter: str) -> None:
        self._field = meaning.field
        self._kind = unit_ending(meaning.field)
        self._unit = UNITS.get(meaning.unit.lower())
        self._delimiter = delimiter
        self._metric = SOURCE_FIELDS[meaning.field]
        self._unsure = meaning.home_made and not meaning.unit
        self._bare: set[float] = set()
        self._words = _TRUTH if self._metric.type == "flag" else {}
        if meaning.unit and self._kind and (not self._unit or self._unit.kind != self._kind):
            raise ValueError(f"the unit {meaning.unit!r} is not one that {column_name(self._field)} can have")

    def __missing__(self, cell: str) -> float:
        if len(self) >= _MAX_CACHED_CELLS:
            self.clear()
        # rocm-smi puts a clock in brackets.
        text = cell.strip().lower().strip("()" if self._kind == "mhz" else "")
        code = self._words.get(text, health_code(self._field, text))
        self[cell] = code if code is not None else nan if is_missing(text) else self._parse(text)
        return self[cell]

    @property
    def guessed_unit(self) -> Unit | None:
        """The unit that the column turned out to be in.

        An idle hour can't show it, so ask after the last row.
        """
        if self._unit == UNITS["ratio"] and sum(value > 1.05 for value in self._bare) > len(self._bare) / 2:
            return UNITS["%"]
        return guess_unit(self._kind, self._bare) if self._unsure else None

    def settle(self, values: NDArray[np.float64], guessed: Unit | None) -> NDArray[np.float64]:
        """Converts to the field's own unit, and drops values outside the field's range."""
        if guessed:
            values = values * guessed.scale / (self._unit.scale if self._unit else 1)
        if self._metric.type == "flag":
            return np.where(values >= 0, values > 0, nan)
        # Rounding multiplies, which a large count wouldn't come back from exactly.
        rounded = values.round(3) if self._kind else values
        return np.where((values >= self._metric.minimum) & (values <= self._metric.maximum), rounded, nan)

    def _parse(self, text: str) -> float:
        if self._metric.type == "mask" and re.fullmatch(r"0x[0-9a-f]{1,16}", text):
            return nan if (mask := int(text, 16)) in BLANKS else mask & int(self._metric.maximum)
        if match := _QUANTITY.fullmatch(text) if len(text) <= 40 else None:
            unit = UNITS.get(match[2]) if match[2] else self._unit
            if (unit and unit.kind == self._kind) or not match[2]:
                self._unsure &= not match[2]
                try:
                    return self._convert(match[1], unit if self._kind else None)
                except ValueError:
                    pass
        raise ValueError(f"{text[:40]!r} is not a value for {column_name(self._field)}")

    def _convert(self, digits: str, unit: Unit | None) -> float:
        whole = self._kind in ("mib", "mhz", "mib_s", "") and (not unit or unit.scale <= 1)
        number = self._number(digits, whole)
        if number == -1 or number in BLANKS or not abs(number) <= MAX_COUNT:
            return nan
        if len(self._bare) < _VALUES_TO_GUESS_FROM:
            self._bare.add(number)
        return number * unit.scale + unit.offset if unit else number

    def _number(self, digits: str, whole: bool) -> float:
        """MiB and MHz are whole numbers, so in them a separator before three digits groups thousands."""
        # A no-break space in a Windows code page is no UTF-8, and comes as U+FFFD.
        digits = re.sub(r"[' \u202f\u2019\ufffd](?=\d{3})", "", digits)
        grouped = _GROUPED.fullmatch(digits)
        if grouped and digits.count(grouped[1]) > 1:
            return float(digits.replace(grouped[1], ""))
        # With no unit `1.500` is more likely GiB, unless semicolons show that commas are the decimals.
        point_groups = self._delimiter == ";" or (self._delimiter in "\t|" and not self._unsure)
        if whole and grouped and (grouped[1] == "," or point_groups):
            ungrouped = float(digits.replace(grouped[1], ""))
            if ungrouped <= self._metric.maximum:
                return ungrouped
        if "," in digits and "." in digits:
            digits = digits.replace(min(",.", key=digits.index), "")
        return float(digits.replace(",", "."))
