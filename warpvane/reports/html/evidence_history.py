"""Collects an incident's evidence from its start to its end. The incident has only its last minutes.

The page draws it where the recording has no such readings, as for the number of jobs that wait.
"""

from collections.abc import Iterable
from itertools import groupby

from msgspec.structs import replace

from schemas.clock import MINUTE_MS, to_datetime, to_ms
from schemas.events import Record
from schemas.incidents import Incident, Series
from sinks.alerts.channels.chart import points_of
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun

# Past this, neighbours are averaged, which bounds both the page and the memory of a long recording.
MAX_POINTS = 360


class SeriesHistory:
    """Accumulates one evidence series as its window slides along."""

    def __init__(self, latest: Series) -> None:
        self._latest = latest
        self._step_ms = latest.step_s * 1000
        # The sum and the count of the readings that have slid out of the latest, by the step that they end.
        self._cells: dict[int, tuple[float, int]] = {}

    def _add(self, at_ms: int, total: float, count: int) -> None:
        cell = -(-at_ms // self._step_ms)
        had_total, had_count = self._cells.get(cell, (0, 0))
        self._cells[cell] = had_total + total, had_count + count

    def _settle(self, until_ms: int) -> None:
        for at, value in points_of(self._latest):
            if value is not None and to_ms(at) <= until_ms:
                self._add(to_ms(at), value, 1)
        while self._cells and max(self._cells) - min(self._cells) >= MAX_POINTS:
            cells, step_ms = self._cells, self._step_ms
            self._cells, self._step_ms = {}, 2 * step_ms
            for cell, (total, count) in cells.items():
                self._add(cell * step_ms, total, count)

    def slide(self, latest: Series) -> None:
        if latest.until > self._latest.until:
            self._settle(to_ms(latest.until) - latest.step_s * 1000 * len(latest.values))
        if latest.until >= self._latest.until:
            self._latest = latest

    def whole(self) -> Series:
        if not self._cells:
            return self._latest
        all_of_it = SeriesHistory(self._latest)
        all_of_it._cells, all_of_it._step_ms = dict(self._cells), self._step_ms
        all_of_it._settle(to_ms(self._latest.until))
        cells, step_ms = all_of_it._cells, all_of_it._step_ms
        means = {cell: round(total / count, 2) for cell, (total, count) in cells.items()}
        values = tuple(means.get(cell) for cell in range(min(cells), max(cells) + 1))
        until = to_datetime(max(cells) * step_ms)
        return replace(self._latest, until=until, step_s=step_ms // 1000, values=values)


class FullEvidenceRun(MemoryRun):
    """A run that gives the same incidents, each with all the evidence that it ever showed."""

    def __init__(self, cluster: str, settings: DetectionSettings) -> None:
        super().__init__(cluster, settings)
        self._histories: dict[tuple[str, str, str], SeriesHistory] = {}

    def run(self, records: Iterable[Record]) -> "FullEvidenceRun":
        # Evidence is replaced every five minutes, and a run collects its output only when its records end.
        for _, minute in groupby(records, lambda record: record.time_ms // MINUTE_MS):
            super().run(minute)
        return self

    def _collect(self) -> None:
        earlier, self._incidents = self._incidents, {}
        super()._collect()
        for incident in self._incidents.values():
            for series in incident.evidence:
                self._histories.setdefault(
                    (incident.id, series.name, series.unit), SeriesHistory(series)
                ).slide(series)
        earlier |= self._incidents
        self._incidents = earlier

    def incidents(self) -> list[Incident]:
        return [
            replace(
                each, evidence=tuple(self._histories[each.id, s.name, s.unit].whole() for s in each.evidence)
            )
            for each in super().incidents()
        ]
