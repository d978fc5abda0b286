"""Reshapes wide and long tables into one row for each GPU and time."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from collectors.recordings.tables.custom_columns import work_out
from schemas.errors import UserError

# Such a table is turned round in memory, since its series may follow one another.
MAX_SINGLE_READINGS = 10_000_000
_SAME_SAMPLE_MS = 400
_NUMBERED = re.compile(r"(?:system[./])?(.*?gpu)[ _.:-]?(\d{1,3})(?!\d)(.*)", re.IGNORECASE)
_NUMBER_LAST = re.compile(r"(gpu\D+)[ _.](\d{1,2})()", re.IGNORECASE)
_METRIC_TITLES = ("__name__", "metric_name", "metric", "field", "_field", "field_name", "variable", "name")
_VALUE_TITLES = ("value", "metric_value", "_value", "val")


class SideBySide(NamedTuple):
    """`gpu0_util, gpu1_util`. `places` is where each GPU's cells are, in the order of `titles`."""

    titles: list[str]
    places: dict[str, list[int | None]]

    def rows(self, cells: Sequence[str]) -> Iterator[list[str]]:
        for index, places in self.places.items():
            yield [index, *("" if at is None else cells[at] for at in places)]


def side_by_side(titles: Sequence[str]) -> SideBySide | None:
    shared: dict[str, int] = {}
    by_gpu: dict[str, dict[str, int]] = {}
    for at, title in enumerate(titles):
        if match := _NUMBERED.fullmatch(title[:200]) or _NUMBER_LAST.fullmatch(title[:200]):
            by_gpu.setdefault(match[2], {})[match[1] + match[3]] = at
        else:
            shared[title] = at
    if not any(work_out(name) for own in by_gpu.values() for name in own):
        return None
    names = list(dict.fromkeys([*(name for own in by_gpu.values() for name in own), *shared]))
    places = {index: [(shared | own).get(name) for name in names] for index, own in by_gpu.items()}
    return SideBySide(["index", *names], places)


def metric_and_value(titles: Sequence[str]) -> tuple[int, int] | None:
    """Where the two are, in a table with one metric a row."""
    lowered = [title.lower().replace(" ", "_") for title in titles]
    metric, value = (
        next((lowered.index(name) for name in names if name in lowered), None)
        for names in (_METRIC_TITLES, _VALUE_TITLES)
    )
    return None if metric is None or value is None else (metric, value)


class Gathered(NamedTuple):
    line: int
    time_ms: int | None
    labels: tuple[str, ...]
    cells: dict[str, str]


class Gatherer:
    """Joins the readings that one GPU gave at one time."""

    def __init__(self) -> None:
        self.rows: list[Gathered] = []
        self.metrics: dict[str, list[str]] = {}
        self._count = 0
        self._by_time: dict[tuple[tuple[str, ...], int | None], Gathered] = {}
        self._last: dict[tuple[str, ...], Gathered] = {}

    def add(self, line: int, time_ms: int | None, labels: tuple[str, ...], metric: str, value: str) -> None:
        self._count += 1
        if self._count > MAX_SINGLE_READINGS:
            raise UserError(f"more than the limit of {MAX_SINGLE_READINGS:,} rows of one metric each")
        last = self._last.get(labels)
        row = None if time_ms is None else self._by_time.get((labels, time_ms))
        if not row and last and metric not in last.cells:
            row = last if abs((time_ms or 0) - (last.time_ms or 0)) <= _SAME_SAMPLE_MS else None
        if not row:
            labels = last.labels if last else labels
            self.rows.append(row := Gathered(line, time_ms, labels, {}))
            self._by_time[labels, time_ms] = row
        self._last[labels] = row
        row.cells[sys.intern(metric)] = sys.intern(value)
        if len(examples := self.metrics.setdefault(metric, [])) < 5:
            examples.append(value)
