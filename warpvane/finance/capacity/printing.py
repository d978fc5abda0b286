"""Lays a worded plan out for a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from warpvane.finance.capacity.plan import Note, Plan, PoolPlan, pool_title
from warpvane.finance.capacity.wording import gpu_figure
from warpvane.reports.terminal import say

_STYLES = {"full": "bold red", "runs_out": "bold yellow", "may_run_out": "yellow"}
_SHOWN_SUGGESTIONS = 20


def print_plan(console: Console, plan: Plan) -> None:
    summary = plan.summary
    _print_overview(console, plan.pools)
    for warning in summary.warnings:
        say(console, (warning, "yellow"))
    say(console, (" ".join(summary.key), "dim"))
    console.print()
    for pool in plan.pools:
        if pool.notes:
            say(console, (pool_title(pool.cluster, pool.pool, pool.model), "bold"))
            for note in pool.notes:
                _print_note(console, note, _STYLES.get(pool.verdict, "") * (note.label == "Outlook"))
            console.print()
    _print_suggestions(console, plan)
    if summary.left_alone:
        console.print()
        say(console, (summary.left_alone, "bold"))
    for reason in summary.reasons:
        _print_note(console, reason)


def _print_overview(console: Console, pools: Sequence[PoolPlan]) -> None:
    figures = (Column(title, justify="right") for title in ("GPUs", "7-day peak", "Needs"))
    columns = Column("Pool", overflow="fold"), *figures, Column("Outlook")
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for pool in pools:
        table.add_row(
            Text(pool_title(pool.cluster, pool.pool, pool.model)),
            gpu_figure(pool.limit_gpus or pool.gpus) if pool.measured_hours else "",
            "" if pool.last_week_peak_gpus is None else gpu_figure(pool.last_week_peak_gpus),
            ""
            if pool.needed_gpus is None
            else f"{pool.needed_gpus:,}{'+' * bool(pool.last_week_full_hours)}",
            Text(pool.headline, _STYLES.get(pool.verdict, "")),
        )
    console.print(table)


def _print_note(console: Console, note: Note, style: str = "") -> None:
    for number, line in enumerate(note.lines):
        say(console, (line, style), indent=2, label=" " if number else note.label)


def _print_suggestions(console: Console, plan: Plan) -> None:
    say(console, (plan.summary.suggestions, "bold" * bool(plan.suggestions)))
    for each in plan.suggestions[:_SHOWN_SUGGESTIONS]:
        place = f" on {each.model or 'an unknown model'} in {each.cluster}"
        say(console, (each.workload, "bold"), place, indent=2)
        for label, text in (("Do", each.advice), ("Why", each.grounds), ("Saves", each.saving)):
            say(console, text, indent=4, label=label)
    if (more := len(plan.suggestions) - _SHOWN_SUGGESTIONS) > 0:
        say(console, f"{more:,} more, which --json lists", indent=2)
    if plan.summary.caution:
        say(console, plan.summary.caution, indent=2)
