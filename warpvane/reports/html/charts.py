"""The charts' geometry. Places across are percentages, so a chart fits any width and text keeps its size."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import groupby
from typing import NamedTuple

from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.incidents import PricedIncident, Series
from schemas.text import listed
from sinks.alerts.channels.chart import panels_of, points_of, tick_label, value_ticks
from warpvane.reports.html.readings import Line, Panel, Point, every
from warpvane.reports.terminal import figure, is_dated, moment

_PLOT_PX = 140
# As many labels as fit across a phone.
_MAX_TIME_TICKS = 5
_TIME_STEPS_MS = [
    *(each * 1000 for each in (1, 2, 5, 10, 15, 30)),
    *(each * MINUTE_MS for each in (1, 2, 5, 10, 15, 30)),
    *(each * HOUR_MS for each in (1, 2, 3, 6, 12)),
    *(DAY_MS * 2**power for power in range(17)),
]
# A blank at either end that is narrower than this passes for the margin.
_NOTICED_PCT = 5


class TimeAxis(NamedTuple):
    start: datetime
    end: datetime

    @classmethod
    def around(cls, moments: Sequence[datetime]) -> "TimeAxis":
        """With room for what is at either end."""
        margin = max((max(moments) - min(moments)) / 50, timedelta(seconds=2))
        return cls(min(moments) - margin, max(moments) + margin)

    def across_pct(self, at: datetime) -> float:
        return round(min(max((at - self.start) / (self.end - self.start), 0), 1) * 100, 2)

    def width_pct(self, start: datetime, end: datetime) -> float:
        return self.across_pct(end) - self.across_pct(start)

    def ticks(self) -> list[tuple[datetime, str]]:
        start_ms, end_ms = max(to_ms(self.start), 0), to_ms(self.end)
        step_ms = next(each for each in _TIME_STEPS_MS if (end_ms - start_ms) / each < _MAX_TIME_TICKS)
        moments = [to_datetime(at_ms) for at_ms in range(start_ms + -start_ms % step_ms, end_ms + 1, step_ms)]
        return [(at, _time_label(at, step_ms)) for at in moments]


def _time_label(at: datetime, step_ms: int) -> str:
    if not is_dated(at):
        return moment(at) if step_ms < MINUTE_MS else moment(at)[:-3]
    if step_ms >= HOUR_MS and not to_ms(at) % DAY_MS:
        return f"{at:%b} {at.day}"
    return f"{at:%H:%M:%S}" if step_ms < MINUTE_MS else f"{at:%H:%M}"


class Milestone(NamedTuple):
    at: datetime
    clock: str


class Figure(NamedTuple):
    panel: Panel
    unit: str
    axis: TimeAxis
    height_px: int
    # The incident's milestones by name.
    marks: dict[str, Milestone]
    # How far down each value of the axis is, and its label.
    ticks: list[tuple[float, str]]
    # SVG path data, for each of the panel's lines and for the range of the first line's readings.
    paths: list[str]
    range_path: str
    has_gaps: bool
    # For screen readers.
    description: str


def milestones(incident: PricedIncident) -> dict[str, datetime]:
    found = {"began": incident.started_at, "known": incident.alerted_at or incident.opened_at}
    return found | ({"ended": incident.resolved_at} if incident.resolved_at else {})


def evidence_charts(incident: PricedIncident, recorded: Sequence[Panel], data_end: datetime) -> list[Figure]:
    """With no panels from the recording, it draws the series that the incident has kept."""
    panels = recorded or list(map(_as_panel, panels_of(incident.evidence, least_readings=1)))
    if not panels:
        return []
    marks = milestones(incident)
    read_at = [point.at for each in panels for point in _points(each)]
    axis = TimeAxis.around([*read_at, *marks.values(), incident.resolved_at or data_end])
    return [_figure(each, axis, marks) for each in panels]


def _as_panel(alike: Sequence[Series]) -> Panel:
    def line(series: Series) -> Line:
        runs = (
            [Point(at, value, value, value) for at, value in run if value is not None]
            for _, run in groupby(points_of(series), lambda point: point[1] is None)
        )
        return Line(series.name, list(filter(None, runs)))

    spacing = f"a point every {every(alike[0].step_s * 1000)}"
    return Panel(alike[0].name, alike[0].unit, spacing, list(map(line, alike)))


def _points(panel: Panel) -> list[Point]:
    return [point for line in panel.lines for run in line.runs for point in run]


def _figure(panel: Panel, axis: TimeAxis, marks: dict[str, datetime]) -> Figure:
    unit, scale = ("GiB", 1024) if panel.unit == "MiB" else (panel.unit, 1)
    ranged = [run for run in panel.lines[0].runs if any(point.low < point.high for point in run)]
    values = [point.mean / scale for point in _points(panel)]
    values += (each / scale for run in ranged for point in run for each in (point.low, point.high))
    ticks = value_ticks(values, unit)

    def down_px(value: float) -> float:
        return round((ticks[-1] - value) / (ticks[-1] - ticks[0]) * _PLOT_PX, 1)

    def path(runs: Iterable[Iterable[tuple[datetime, float]]], ending: str) -> str:
        placed = (
            " ".join(f"{axis.across_pct(at):g},{down_px(y / scale):g}" for at, y in run) for run in runs
        )
        return "".join(f"M{run}{ending}" for run in placed)

    edges = ([*((o.at, o.high) for o in run), *((o.at, o.low) for o in run[::-1])] for run in ranged)
    whose = listed([each.name for each in panel.lines])
    return Figure(
        panel=panel,
        unit=unit,
        axis=axis,
        height_px=_PLOT_PX,
        marks={name: Milestone(at, clock(at, axis.start)) for name, at in marks.items()},
        ticks=[(down_px(tick), tick_label(tick)) for tick in ticks],
        # A stroke of no length is a dot, which shows a lone reading between gaps.
        paths=[path(([point[:2] for point in run] for run in line.runs), "h0") for line in panel.lines],
        range_path=path(edges, "z"),
        has_gaps=any(_has_gaps(each, axis, marks) for each in panel.lines),
        description=f"{panel.title} ({whose}): {figure(min(values))} to {figure(max(values))} {unit}",
    )


def _has_gaps(line: Line, axis: TimeAxis, marks: dict[str, datetime]) -> bool:
    late_pct = axis.across_pct(line.runs[0][0].at) - axis.across_pct(marks["began"])
    early_pct = axis.across_pct(marks.get("ended", axis.end)) - axis.across_pct(line.runs[-1][-1].at)
    return len(line.runs) > 1 or max(late_pct, early_pct) > _NOTICED_PCT


def clock(at: datetime, near: datetime) -> str:
    """The time, with its date only where that differs."""
    return f"{at:%H:%M:%S}" if is_dated(at) and at.date() == near.date() else moment(at)


class Lane(NamedTuple):
    label: str
    css_class: str
    start: datetime
    # Before this the bar is pale. None for what is no incident.
    known: datetime | None
    end: datetime
    # On the page's timeline, a label names its place too, and links to the anchor with the details.
    place: str = ""
    anchor: str = ""


class LanesChart(NamedTuple):
    """A bar for each lane, over one axis of time."""

    lanes: Sequence[Lane]
    axis: TimeAxis

    @classmethod
    def of(cls, lanes: Sequence[Lane], *also_shown: datetime) -> "LanesChart":
        return cls(lanes, TimeAxis.around([*also_shown, *(at for o in lanes for at in (o.start, o.end))]))
