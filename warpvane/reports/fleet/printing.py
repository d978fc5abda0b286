"""Prints the report in a terminal."""

from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from schemas.text import printable
from sinks.ledger.prices import money
from warpvane.reliability.wording import about, verdict
from warpvane.reports.fleet import wording
from warpvane.reports.fleet.models import FleetReport
from warpvane.reports.lemons import heading, print_lemon
from warpvane.reports.terminal import say, sparkline

_MOST_DAYS, _SPARKLINE_WIDTH, _NAME_WIDTH = 15, 60, 40


def _rows(console: Console, rows: Sequence[Sequence[str]]) -> None:
    """A name, and then figures."""
    cells = [[printable(each) for each in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for name, *figures in cells:
        padded = (each.rjust(width) for each, width in zip(figures, widths[1:], strict=True))
        say(console, "  ".join([set_cell_size(name, min(widths[0], _NAME_WIDTH)), *padded]), indent=2)


def _print_days(console: Console, report: FleetReport) -> None:
    heading(console, "Goodput by day")
    if len(report.days) <= _MOST_DAYS:
        rows = [
            (o.group["day"], wording.percent(o.goodput), f"{wording.lost_money(o)} lost") for o in report.days
        ]
        _rows(console, rows)
    elif known := [each.goodput for each in report.days if each.goodput is not None]:
        line = sparkline([each.goodput for each in report.days], _SPARKLINE_WIDTH, min(known), max(known))
        say(console, f"{line}  {wording.percent(min(known))} to {wording.percent(max(known))}", indent=2)


def print_report(console: Console, report: FleetReport) -> None:
    say(console, ("GPU report", "bold"), f" for {wording.period(report)}")
    say(console, (report.headline, "bold"))
    for note in report.notes:
        say(console, note, label="Note")
    if report.days:
        _print_days(console, report)
    if causes := wording.by_cause(report):
        heading(console, "Lost by cause")
        _rows(console, [(each.name, each.text, f"{about(each.gpu_hours)} GPU-hours") for each in causes])
        heading(console, "Lost by team")
        _rows(
            console,
            [(o.name, o.text, f"{wording.percent(o.goodput)} goodput") for o in wording.by_team(report)],
        )
    if report.incidents:
        heading(console, "Costliest incidents")
    for each in report.incidents:
        amount = money(each.lost_usd, each.currency), "bold"
        say(console, amount, f"  {wording.incident_heading(each)} ({each.id[:6]})", indent=2)
        say(console, each.summary, indent=4)
    heading(console, "Lemons")
    say(console, verdict(report.reliability), indent=2)
    for lemon in report.reliability.lemons:
        print_lemon(console, lemon)
    for note in report.reliability.notes:
        say(console, note, indent=2)
    heading(console, "Response")
    for line in wording.response_lines(report):
        say(console, line, indent=2)
    heading(console, "Reclaimed")
    say(console, wording.reclaimed(report.reclaimed), indent=2)
