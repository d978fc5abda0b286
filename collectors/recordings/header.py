"""What the columns of an `nvidia-smi --query-gpu` table mean, and how to read their cells."""

import csv
import re
from math import nan
from typing import NamedTuple

from schemas.events import METRIC_LIMITS

MAX_COLUMNS = 512
DELIMITERS = ",;\t|"

_REASON_BITS = {
    "applications_clocks_setting": 0x02,
    "sw_power_cap": 0x04,
    "hw_slowdown": 0x08,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
REASON_FIELDS = {f"reason_{bit}": bit for bit in _REASON_BITS.values()}


def _reason_names(suffix: str) -> str:
    return f"clocks_event_reasons.{suffix} clocks_throttle_reasons.{suffix}"


# Where a file has several names for one field, the earlier name here wins.
_NAMES = {
    "time": "timestamp time datetime",
    "host": "hostname host node",
    "index": "index gpu_index",
    "uuid": "uuid gpu_uuid",
    "pci": "pci.bus_id gpu_bus_id",
    "model": "name gpu_name",
    "workload": "workload",
    "namespace": "namespace",
    "team": "team",
    "class": "workload_class class",
    "utilization_pct": "utilization.gpu",
    "memory_used_mib": "memory.used",
    "memory_free_mib": "memory.free",
    "memory_total_mib": "memory.total",
    "temperature_c": "temperature.gpu",
    "power_w": "power.draw power.draw.average power.draw.instant",
    "power_limit_w": "enforced.power.limit power.limit",
    "sm_clock_mhz": "clocks.current.sm clocks.sm clocks.current.graphics clocks.gr",
    "max_sm_clock_mhz": "clocks.max.sm clocks.max.graphics clocks.max.gr",
    "clock_reasons": _reason_names("active"),
    **{f"reason_{bit}": _reason_names(name) for name, bit in _REASON_BITS.items()},
}
NUMERIC_FIELDS = (*METRIC_LIMITS, "memory_free_mib", *REASON_FIELDS)

# By a field's suffix. GPU tools write MB and GB for the binary units.
_UNITS: dict[str, dict[str, float]] = {
    "pct": {"%": 1},
    "mib": {"mib": 1, "mb": 1, "gib": 1024, "gb": 1024},
    "c": {"c": 1, "°c": 1, "\ufffdc": 1},
    "w": {"w": 1, "mw": 0.001},
    "mhz": {"mhz": 1, "ghz": 1000},
}
_MISSING = re.compile(
    r"\[.*\]|#?n/?a|-+|nan|null|none|err!|not supported|unknown error|.*has been deprecated|"
)
_QUANTITY = re.compile(r"([-+]?[\d.,' \u202f]*\d(?:e[-+]?\d+)?)\.?\s*([^\d\s]*)")
_GROUPED = re.compile(r"\d{1,3}(?:([.,])\d{3})(?:\1\d{3})*")
_TITLE = re.compile(r"(.*?)\s*(?:[\[(](.*)[\])])?")
_MAX_CACHED_CELLS = 200_000


def column_name(field: str) -> str:
    return _NAMES[field].split()[0]


def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


_FIELDS = {
    _key(name): (field, rank) for field, names in _NAMES.items() for rank, name in enumerate(names.split())
}


class Header(NamedTuple):
    delimiter: str
    width: int
    positions: dict[str, int]
    units: dict[str, str]
    ignored: list[str]

    @property
    def numeric(self) -> list[str]:
        return [field for field in NUMERIC_FIELDS if field in self.positions]


def split(line: str, delimiter: str) -> list[str]:
    """Line by line, so that one stray quote can't swallow the rest of the file."""
    if '"' not in line:
        return line.split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(str(error)) from error


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell.strip().lower()) is not None


def name_columns(titles: list[str], delimiter: str) -> Header:
    best: dict[str, tuple[int, int, str]] = {}
    for position, title in enumerate(titles):
        match = _TITLE.fullmatch(title.strip()[:200])
        if match and (known := _FIELDS.get(_key(match[1]))):
            field, rank = known
            candidate = rank, position, (match[2] or "").replace(" ", "").lower()
            best[field] = min(candidate, best.get(field, candidate))
    positions = {field: position for field, (_, position, _) in best.items()}
    ignored = [
        title.strip() for at, title in enumerate(titles) if at not in positions.values() and title.strip()
    ]
    return Header(
        delimiter, len(titles), positions, {field: unit for field, (*_, unit) in best.items()}, ignored
    )


def read_header(line: str) -> Header | None:
    """The header that this line is, if it names at least one metric."""
    delimiter = max(DELIMITERS, key=line.count)
    try:
        header = name_columns(split(line, delimiter), delimiter)
    except ValueError:
        return None
    return header if header.numeric else None


class Cells(dict[str, float]):
    """One column's cells as numbers. They repeat endlessly, so each spelling is parsed once."""

    def __init__(self, field: str, header: Header) -> None:
        self._field = field
        self._units = _UNITS.get(field.rpartition("_")[2], {})
        self._header_unit = header.units[field]
        self._comma_is_decimal = header.delimiter != ","
        self._limit = METRIC_LIMITS.get(field, METRIC_LIMITS["memory_total_mib"])
        if self._header_unit and self._header_unit not in self._units:
            raise ValueError(f"the unit {self._header_unit!r} is not one that {column_name(field)} can have")

    def __missing__(self, cell: str) -> float:
        if len(self) >= _MAX_CACHED_CELLS:
            self.clear()
        value = nan if is_missing(cell) else self._parse(cell.strip().lower())
        self[cell] = value if 0 <= value <= self._limit else nan
        return self[cell]

    def _parse(self, text: str) -> float:
        if self._field in REASON_FIELDS and text in ("active", "not active"):
            return text == "active"
        if self._field == "clock_reasons" and re.fullmatch(r"0x[0-9a-f]{1,16}", text):
            return int(text, 16) & int(self._limit)
        match = _QUANTITY.fullmatch(text) if len(text) <= 40 else None
        if match and (unit := match[2] or self._header_unit) in (*self._units, ""):
            scale = self._units.get(unit, 1)
            try:
                return (
                    self._number(match[1], whole=scale == 1 and unit != "w" and self._limit >= 10_000) * scale
                )
            except ValueError:
                pass
        raise ValueError(f"{text[:40]!r} is not a value for {column_name(self._field)}")

    def _number(self, digits: str, whole: bool) -> float:
        """MiB and MHz are whole numbers, so in them a separator before three digits groups thousands."""
        digits = re.sub(r"[' \u202f](?=\d{3})", "", digits)
        grouped = _GROUPED.fullmatch(digits)
        if whole and grouped and (grouped[1] == "," or self._comma_is_decimal):
            ungrouped = float(digits.replace(grouped[1], ""))
            if ungrouped <= self._limit:
                return ungrouped
        if "," in digits and "." in digits:
            digits = digits.replace(min(",.", key=digits.index), "")
        return float(digits.replace(",", "."))
