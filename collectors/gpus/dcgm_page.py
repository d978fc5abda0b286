"""Reads a page of dcgm-exporter or of AMD's device-metrics-exporter.

A Prometheus parser would refuse the whole page for one bad line, and dcgm-exporter prints such
lines: it doesn't escape label values, and it writes an error's text in place of a number.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from math import isfinite, nan
from typing import NamedTuple

from collectors.gpus.amd_card import ENERGY_UJ
from collectors.gpus.amd_series import amd_metric_of, amd_series_of
from collectors.gpus.dcgm_card import Series, card_of
from collectors.gpus.reading import Device
from schemas.events import MAX_GPUS_PER_NODE
from schemas.metrics import BLANKS, BY_DCGM_FIELD, DCGM_SCALES, MAX_COUNT
from schemas.text import clean_name

# By DCGM's name without its prefix: our name, and the factor to our unit.
METRICS_BY_FIELD: dict[str, tuple[str, float]] = {
    **{field: (each.name, DCGM_SCALES[each.dcgm_unit]) for field, each in BY_DCGM_FIELD.items()},
    **dict.fromkeys(("XID_ERRORS", "XID_ERROR"), ("xid", 1)),
    "XID_ERRORS_COUNT": ("xid_count", 1),
}
# These go past the 32-bit blanks, so only the pipeline drops a counter that reads exactly one of those.
_WIDE = {
    each.name for each in BY_DCGM_FIELD.values() if each.maximum / DCGM_SCALES[each.dcgm_unit] > BLANKS[0]
}

MAX_LINE_CHARS = 8192
_PREFIX = re.compile("DCGM_(?:FI_DEV|FI_PROF|EXP)_")
# What the name of any series that we read looks like.
SERIES_NAME = r"(?:DCGM|(?:amd_)?(?:gpu|pcie))_\w+"
_LINE = re.compile(rf"\s*({SERIES_NAME})\{{(.*)\}}\s+(\S+)")
_LABEL = re.compile(r'\b(\w+)="(.*?)"(?=\s*(?:,\s*\w+="|,?\s*$))')


class Line(NamedTuple):
    series: Series
    # NaN for a blank.
    value: float


def read_page(page: str, select: Callable[[list[Line]], list[Line]] = list) -> list[Device]:
    """`select` picks one host's lines."""
    lines = []
    for text in page.splitlines():
        match = _LINE.match(text) if len(text) <= MAX_LINE_CHARS else None
        if match and metric_of(match[1]) and (series := series_of(match[1], read_labels(match[2]))):
            lines.append(Line(series, _value(series, match[3])))
    by_gpu: dict[str, list[Line]] = defaultdict(list)
    for line in select(lines):
        if line.series.gpu in by_gpu or len(by_gpu) < MAX_GPUS_PER_NODE:
            by_gpu[line.series.gpu].append(line)
    devices = (
        card_of([each for each, _ in own]).device([value for _, value in own]) for own in by_gpu.values()
    )
    return sorted(devices, key=lambda device: device.info.index or 0)


@lru_cache(maxsize=1024)
def metric_of(name: str) -> tuple[str, float] | None:
    """Our metric for an exporter's name, and the factor to our unit."""
    prefix = _PREFIX.match(name)
    return METRICS_BY_FIELD.get(name[prefix.end() :]) if prefix else amd_metric_of(name)


def series_of(name: str, labels: dict[str, str]) -> Series | None:
    """None for a metric that we don't read, and for the series of anything but a GPU."""
    if amd_metric_of(name):
        return amd_series_of(name, labels)
    gpu = labels.get("UUID") or labels.get("uuid") or labels.get("gpu_uuid") or labels.get("gpu")
    known = metric_of(name)
    return Series(gpu, *known, labels) if gpu and known and "nvlink" not in labels else None


# Every metric of a GPU repeats the same labels.
@lru_cache(maxsize=256)
def read_labels(text: str) -> dict[str, str]:
    return clean_labels(dict(_LABEL.findall(text)))


def clean_labels(labels: dict[str, str]) -> dict[str, str]:
    return {name: clean_name(value) for name, value in labels.items() if value and "<<<" not in value}


def blank_from(metric: str) -> int:
    if metric == ENERGY_UJ:
        # An MI300X passes DCGM's blanks within three days.
        return 2**63
    return MAX_COUNT + 1 if metric in _WIDE else BLANKS[0]


def _value(series: Series, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        return nan
    return round(value * series.factor, 2) if isfinite(value) and value < blank_from(series.metric) else nan
