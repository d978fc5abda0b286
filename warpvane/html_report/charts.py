"""Charts in SVG. Places across are percentages, so a chart fits any width and its text keeps its size."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import groupby, pairwise
from typing import NamedTuple
from xml.etree.ElementTree import Element

from msgspec.structs import replace

from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.incidents import PricedIncident, Series
from schemas.text import duration, listed
from sinks.channels.chart import panels_of, points_of, tick_label, value_ticks
from warpvane.html_report.markup import Part, tag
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
# The axis reaches out to when the trouble began and ended, unless that would leave the readings less of it.
_LEAST_READINGS_SHARE = 0.15
_GAPS = "A blank stretch had no reading that the detector kept. It doesn't mean zero."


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


def evidence_charts(incident: PricedIncident) -> Element | None:
    panels = panels_of(incident.evidence, least_readings=1)
    return tag("div.charts", *(_panel(incident, alike) for alike in panels)) if panels else None


def _in_gib(series: Series) -> Series:
    return replace(series, unit="GiB", values=tuple(each and each / 1024 for each in series.values))


def _axis_for(read_at: Sequence[datetime], marks: Sequence[datetime]) -> TimeAxis:
    moments = [min(read_at), max(read_at)]
    longest = max((moments[1] - moments[0]) / _LEAST_READINGS_SHARE, timedelta(minutes=30))
    for at in marks:
        if max(*moments, at) - min(*moments, at) <= longest:
            moments.append(at)
    return TimeAxis.around(moments)


def _panel(incident: PricedIncident, alike: Sequence[Series]) -> Element:
    alike = [_in_gib(each) if each.unit == "MiB" else each for each in alike]
    unit, marks = alike[0].unit, milestones(incident)
    readings = [(at, value) for each in alike for at, value in points_of(each) if value is not None]
    values = [value for _, value in readings]
    axis, ticks = _axis_for([at for at, _ in readings], list(marks.values())), value_ticks(values, unit)

    def down_px(value: float) -> float:
        return round((ticks[-1] - value) / (ticks[-1] - ticks[0]) * _PLOT_PX, 1)

    drawn = [axis.band("trouble", incident.started_at, incident.resolved_at or axis.end, 0, _PLOT_PX)]
    for tick in ticks:
        drawn.append(tag("line.grid", x1=0, x2="100%", y1=down_px(tick), y2=down_px(tick)))
        drawn.append(tag("text", tick_label(tick), x=-6, y=down_px(tick) + 4, text_anchor="end"))
    keys, paths = [], []
    for number, series in enumerate(alike, 1):
        keys.append((tag(f"line.series.s{number}", x1=0, x2=16, y1=6, y2=6), series.name))
        runs = (
            " ".join(f"{axis.across_pct(at):g},{down_px(value):g}" for at, value in run if value is not None)
            for _, run in groupby(points_of(series), lambda point: point[1] is None)
        )
        paths.append(tag(f"path.series.s{number}"))
        # A stroke of no length is a dot, which shows a lone reading between gaps.
        paths[-1].set("d", "".join(f"M{run}h0" for run in runs if run))
    for name, at in marks.items():
        outside = ", off to the left" if at < axis.start else ", off to the right" if at > axis.end else ""
        keys.append((_upright_key(name), f"{name.capitalize()} {clock(at, axis.start)}{outside}"))
        drawn += [] if outside else [axis.line(name, at, _PLOT_PX)]
    stretched = {"viewBox": f"0 0 100 {_PLOT_PX}", "preserveAspectRatio": "none"}
    drawn += [
        tag("svg", *reversed(paths), width="100%", height=_PLOT_PX, **stretched),
        *axis.labels(_PLOT_PX),
    ]
    told = f"{listed([each.name for each in alike])}: {figure(min(values))} to {figure(max(values))} {unit}"
    zone = "; times are UTC" * is_dated(axis.end)
    return tag(
        "figure",
        tag(
            "figcaption",
            tag("b", alike[0].name, unit and f" ({unit})"),
            tag("span.muted", f" every {_step(alike[0].step_s)}{zone}"),
        ),
        tag("div.plot", tag("svg", *drawn, height=_PLOT_PX + _AXIS_PX, role="img", aria_label=told)),
        _legend(*keys[len(alike) == 1 :]),
        tag("p.muted.gaps", _GAPS) if _has_gaps(incident, alike) else None,
    )


def _has_gaps(incident: PricedIncident, alike: Sequence[Series]) -> bool:
    read_at = {at for each in alike for at, value in points_of(each) if value is not None}
    moments = sorted(at for at in (*read_at, *milestones(incident).values()) if at >= incident.started_at)
    longest = timedelta(seconds=max(4 * alike[0].step_s, 120))
    return any(later - earlier > longest for earlier, later in pairwise(moments))


def _step(step_s: int) -> str:
    return "day" if step_s == DAY_MS // 1000 else "minute" if step_s == 60 else duration(step_s)


def clock(at: datetime, near: datetime) -> str:
    """The time, with its date only where that differs."""
    return f"{at:%H:%M:%S}" if is_dated(at) and at.date() == near.date() else moment(at)


class Lane(NamedTuple):
    label: Part
    look: str
    start: datetime
    # Before this the bar is pale.
    known: datetime
    end: datetime


def lanes_chart(lanes: Sequence[Lane], axis: TimeAxis) -> Element:
    """A bar for each, over one axis of time."""
    rows = []
    for lane in lanes:
        told = f"From {moment(lane.start)} to {moment(lane.end)}"
        drawn = [
            tag("title", told),
            *(axis.line("grid", at, _LANE_PX) for at, _ in axis.ticks()),
            axis.band(f"pale.{lane.look}", lane.start, lane.known, 4, _LANE_PX - 8),
            axis.band(f"solid.{lane.look}", lane.known, lane.end, 4, _LANE_PX - 8),
        ]
        # A bar that is too short to see still has this.
        dot = tag(f"circle.{lane.look}", cx=f"{axis.across_pct(lane.known)}%", cy=_LANE_PX / 2, r=5)
        rows += [tag("div", lane.label), tag("svg", *drawn, dot, height=_LANE_PX, role="img")]
    zone = tag("div.muted.zone", "UTC" * is_dated(axis.end))
    return tag("div.lanes", *rows, zone, tag("svg", *axis.labels(0), height=_AXIS_PX, aria_hidden="true"))
