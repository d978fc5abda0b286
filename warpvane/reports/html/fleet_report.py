"""The page of `report --html`, and the geometry of its charts."""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from math import ceil
from typing import NamedTuple
from zoneinfo import ZoneInfo

from schemas.goodput import CAUSE_NAMES, CAUSES, GoodputLine
from sinks.alerts.channels.chart import tick_label, value_ticks
from sinks.ledger.prices import money
from warpvane.finance.cost.lost_time import percent
from warpvane.reliability import wording as lemon_wording
from warpvane.reports.fleet import wording
from warpvane.reports.fleet.models import FleetReport
from warpvane.reports.html.rendering import TEMPLATES, page_frame
from warpvane.reports.html.tables import Table

_PLOT_PX = 150
# As many labels as fit across a phone, and as many bars as have room for their own figure.
_MOST_LABELS, _MOST_FIGURES = 5, 8


class Piece(NamedTuple):
    css_class: str
    top_px: float
    height_px: float
    title: str


class Column(NamedTuple):
    left_pct: float
    width_pct: float
    label: str
    figure: str
    pieces: list[Piece]


class DayChart(NamedTuple):
    title: str
    height_px: int
    ticks: list[tuple[float, str]]
    columns: list[Column]


# A day's figure, and its pieces from the bottom up, each with a class, a value and a title.
_Day = tuple[str, list[tuple[str, float, str]]]


def _day_chart(title: str, days: Sequence[date], found: dict[str, _Day], ticks: Sequence[float]) -> DayChart:
    """A day with no data keeps its place, empty."""
    step_pct, every, columns = 100 / len(days), ceil(len(days) / _MOST_LABELS), []
    for number, day in enumerate(days):
        (figure, values), bottom_px, pieces = found.get(day.isoformat(), ("", [])), float(_PLOT_PX), []
        for css_class, value, text in values:
            height_px = value / ticks[-1] * _PLOT_PX
            bottom_px -= height_px
            pieces.append(Piece(css_class, round(bottom_px, 1), round(height_px, 1), f"{day}: {text}"))
        label = f"{day:%b} {day.day}" if number % every == 0 else ""
        across = round((number + 0.12) * step_pct, 3), round(0.76 * step_pct, 3)
        columns.append(Column(*across, label, figure if len(days) <= _MOST_FIGURES else "", pieces))
    placed = [(round((1 - each / ticks[-1]) * _PLOT_PX, 1), tick_label(each)) for each in ticks]
    return DayChart(title, _PLOT_PX, placed, columns)


def _goodput(line: GoodputLine) -> _Day:
    share = line.goodput
    return ("", []) if share is None else (percent(share), [("useful", 100 * share, wording.percent(share))])


def _losses(line: GoodputLine) -> _Day:
    amounts = [(cause, line.lost_usd_by_cause[cause]) for cause in CAUSES if line.lost_usd_by_cause[cause]]
    return "", [(o, float(own), f"{CAUSE_NAMES[o]}, {money(own, line.currency)}") for o, own in amounts]


def _charts(report: FleetReport) -> Iterator[DayChart]:
    if not report.days:
        return
    lines = {each.group["day"]: each for each in report.days}
    # A period may begin long before the fleet did.
    first = date.fromisoformat(min(lines))
    last = max((report.until - timedelta(seconds=1)).astimezone(ZoneInfo(report.timezone)).date(), first)
    days = [first + timedelta(days=number) for number in range((last - first).days + 1)]
    yield _day_chart("Goodput (%)", days, {o: _goodput(own) for o, own in lines.items()}, range(0, 101, 25))
    if most := max(float(each.lost_usd) for each in report.days):
        losses = {day: _losses(own) for day, own in lines.items()}
        yield _day_chart(f"Lost ({report.currency})", days, losses, value_ticks([0, most], ""))


def _loss_table(heading: str, lines: Sequence[wording.Loss]) -> Table:
    most = max((each.amount for each in lines), default=0)
    return Table(
        [
            {
                heading: each.name,
                "Share": (each.cause or "lost", round(float(100 * each.amount / most), 2)) if most else None,
                "Lost": each.text,
                "GPU-hours": lemon_wording.about(each.gpu_hours),
                "Goodput": None if each.cause else wording.percent(each.goodput),
            }
            for each in lines
        ]
    )


def render_fleet_report(report: FleetReport, cluster: str | None = None) -> str:
    incidents = [
        {
            "Lost": money(each.lost_usd, each.currency),
            "Incident": wording.incident_heading(each),
            "What happened": each.summary,
            "Id": each.id[:6],
        }
        for each in report.incidents
    ]
    causes = wording.by_cause(report)
    return TEMPLATES.get_template("fleet_report.html").render(
        report=report,
        cluster=cluster,
        say=wording,
        say_of_lemons=lemon_wording,
        charts=list(_charts(report)),
        legend=causes,
        causes=_loss_table("Cause", causes),
        teams=_loss_table("Team", wording.by_team(report)),
        incidents=Table(incidents),
        **page_frame(),
    )
