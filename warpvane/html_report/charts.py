"""Charts in SVG. Places across are percentages, so a chart fits any width and its text keeps its size."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import groupby
from typing import NamedTuple
from xml.etree.ElementTree import Element

from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.incidents import PricedIncident, Series
from schemas.text import listed
from sinks.channels.chart import panels_of, points_of, tick_label, value_ticks
from warpvane.html_report.markup import Part, tag
from warpvane.html_report.readings import Line, Panel, Point, every
from warpvane.reports import figure, is_dated, moment

_PLOT_PX, _AXIS_PX, _LANE_PX = 140, 20, 18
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
_GAPS = "A blank stretch had no reading. It doesn't mean zero."
_RANGE = "The pale band is the range of the readings behind the first line."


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

    def line(self, look: str, at: datetime, height_px: int) -> Element:
        x = f"{self.across_pct(at)}%"
        return tag(f"line.{look}", x1=x, x2=x, y1=0, y2=height_px)

    def band(self, look: str, start: datetime, end: datetime, top_px: int, height_px: int) -> Element:
        left, right = self.across_pct(start), self.across_pct(end)
        return tag(f"rect.{look}", x=f"{left}%", width=f"{right - left:.2f}%", y=top_px, height=height_px)

    def ticks(self) -> list[tuple[datetime, str]]:
        start_ms, end_ms = max(to_ms(self.start), 0), to_ms(self.end)
        step_ms = next(each for each in _TIME_STEPS_MS if (end_ms - start_ms) / each < _MAX_TIME_TICKS)
        moments = [to_datetime(at_ms) for at_ms in range(start_ms + -start_ms % step_ms, end_ms + 1, step_ms)]
        return [(at, _time_label(at, step_ms)) for at in moments]

    def labels(self, top_px: int) -> Iterator[Element]:
        for at, label in self.ticks():
            yield tag("text", label, x=f"{self.across_pct(at)}%", y=top_px + 15, text_anchor="middle")


def _time_label(at: datetime, step_ms: int) -> str:
    if not is_dated(at):
        return moment(at) if step_ms < MINUTE_MS else moment(at)[:-3]
    if step_ms >= HOUR_MS and not to_ms(at) % DAY_MS:
        return f"{at:%b} {at.day}"
    return f"{at:%H:%M:%S}" if step_ms < MINUTE_MS else f"{at:%H:%M}"


def _legend(*keys: tuple[Element, str]) -> Element:
    items = (tag("li", tag("svg", key, width=16, height=12, aria_hidden="true"), text) for key, text in keys)
    return tag("ul.legend", *items)


def _upright_key(look: str) -> Element:
    return tag(f"line.{look}", x1=8, x2=8, y1=0, y2=12)


def milestones(incident: PricedIncident) -> dict[str, datetime]:
    found = {"began": incident.started_at, "known": incident.alerted_at or incident.opened_at}
    return found | ({"ended": incident.resolved_at} if incident.resolved_at else {})


def evidence_charts(
    incident: PricedIncident, recorded: Sequence[Panel], data_end: datetime
) -> Element | None:
    """With no panels from the recording, it draws the series that the incident has kept."""
    panels = recorded or list(map(_as_panel, panels_of(incident.evidence, least_readings=1)))
    if not panels:
        return None
    marks = milestones(incident)
    read_at = [point.at for each in panels for point in _points(each)]
    axis = TimeAxis.around([*read_at, *marks.values(), incident.resolved_at or data_end])
    return tag("div.charts", *(_figure(each, axis, marks) for each in panels))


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


def _figure(panel: Panel, axis: TimeAxis, marks: dict[str, datetime]) -> Element:
    unit, scale = ("GiB", 1024) if panel.unit == "MiB" else (panel.unit, 1)
    ranged = [run for run in panel.lines[0].runs if any(point.low < point.high for point in run)]
    values = [point.mean / scale for point in _points(panel)]
    values += (each / scale for run in ranged for point in run for each in (point.low, point.high))
    ticks = value_ticks(values, unit)

    def down_px(value: float) -> float:
        return round((ticks[-1] - value) / (ticks[-1] - ticks[0]) * _PLOT_PX, 1)

    def path(look: str, runs: Iterable[Iterable[tuple[datetime, float]]], ending: str) -> Element:
        placed = (
            " ".join(f"{axis.across_pct(at):g},{down_px(y / scale):g}" for at, y in run) for run in runs
        )
        element = tag(f"path.{look}")
        # Set apart, since `tag` would cut so long a text short.
        element.set("d", "".join(f"M{run}{ending}" for run in placed))
        return element

    drawn = [axis.band("trouble", marks["began"], marks.get("ended", axis.end), 0, _PLOT_PX)]
    for tick in ticks:
        drawn.append(tag("line.grid", x1=0, x2="100%", y1=down_px(tick), y2=down_px(tick)))
        drawn.append(tag("text", tick_label(tick), x=-6, y=down_px(tick) + 4, text_anchor="end"))
    keys, paths = [], []
    for number, line in enumerate(panel.lines, 1):
        if line.name != panel.title or len(panel.lines) > 1:
            keys.append((tag(f"line.series.s{number}", x1=0, x2=16, y1=6, y2=6), line.name))
        # A stroke of no length is a dot, which shows a lone reading between gaps.
        paths.append(path(f"series.s{number}", ([point[:2] for point in run] for run in line.runs), "h0"))
    if ranged:
        edges = ([*((o.at, o.high) for o in run), *((o.at, o.low) for o in run[::-1])] for run in ranged)
        paths.append(path("range", edges, "z"))
    for name, at in marks.items():
        keys.append((_upright_key(name), f"{name.capitalize()} {clock(at, axis.start)}"))
        drawn.append(axis.line(name, at, _PLOT_PX))
    stretched = {"viewBox": f"0 0 100 {_PLOT_PX}", "preserveAspectRatio": "none"}
    drawn += [
        tag("svg", *reversed(paths), width="100%", height=_PLOT_PX, **stretched),
        *axis.labels(_PLOT_PX),
    ]
    whose = listed([each.name for each in panel.lines])
    told = f"{panel.title} ({whose}): {figure(min(values))} to {figure(max(values))} {unit}"
    notes = [_RANGE] * bool(ranged) + [_GAPS] * any(_has_gaps(each, axis, marks) for each in panel.lines)
    return tag(
        "figure",
        tag(
            "figcaption",
            tag("b", panel.title, unit and f" ({unit})"),
            tag("span.muted", f" {panel.spacing}{'; times are UTC' * is_dated(axis.end)}"),
        ),
        tag("div.plot", tag("svg", *drawn, height=_PLOT_PX + _AXIS_PX, role="img", aria_label=told)),
        _legend(*keys),
        tag("p.muted.gaps", " ".join(notes)) if notes else None,
    )


def _has_gaps(line: Line, axis: TimeAxis, marks: dict[str, datetime]) -> bool:
    late_pct = axis.across_pct(line.runs[0][0].at) - axis.across_pct(marks["began"])
    early_pct = axis.across_pct(marks.get("ended", axis.end)) - axis.across_pct(line.runs[-1][-1].at)
    return len(line.runs) > 1 or max(late_pct, early_pct) > _NOTICED_PCT


def clock(at: datetime, near: datetime) -> str:
    """The time, with its date only where that differs."""
    return f"{at:%H:%M:%S}" if is_dated(at) and at.date() == near.date() else moment(at)


class Lane(NamedTuple):
    label: Part
    look: str
    start: datetime
    # Before this the bar is pale. None for what is no incident.
    known: datetime | None
    end: datetime


def lanes_chart(lanes: Sequence[Lane], axis: TimeAxis) -> Element:
    """A bar for each, over one axis of time."""
    rows = []
    for lane in lanes:
        told = f"From {moment(lane.start)} to {moment(lane.end)}"
        drawn = [
            tag("title", told),
            *(axis.line("grid", at, _LANE_PX) for at, _ in axis.ticks()),
            axis.band(f"pale.{lane.look}", lane.start, lane.known or lane.start, 4, _LANE_PX - 8),
            axis.band(f"solid.{lane.look}", lane.known or lane.start, lane.end, 4, _LANE_PX - 8),
        ]
        if lane.known:
            # A bar that is too short to see still has this.
            drawn.append(
                tag(f"circle.{lane.look}", cx=f"{axis.across_pct(lane.known)}%", cy=_LANE_PX / 2, r=5)
            )
        rows += [tag("div", lane.label), tag("svg", *drawn, height=_LANE_PX, role="img")]
    zone = tag("div.muted.zone", "UTC" * is_dated(axis.end))
    return tag("div.lanes", *rows, zone, tag("svg", *axis.labels(0), height=_AXIS_PX, aria_hidden="true"))
