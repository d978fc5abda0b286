"""Prints lemons, the time between failures and the time to repair in a terminal."""

from rich.console import Console

from warpvane.reliability import wording
from warpvane.reliability.models import LemonReport, NodeRank
from warpvane.reports.terminal import say


def heading(console: Console, text: str) -> None:
    console.print()
    say(console, (text, "bold"))


def print_lemon(console: Console, rank: NodeRank) -> None:
    where = f" in {rank.cluster}" + f", {rank.model}" * bool(rank.model)
    say(console, (wording.place(rank), "bold red" if rank.is_lemon else "bold"), where, indent=2)
    say(console, " ".join(rank.evidence), indent=4)
    if rank.action:
        say(console, rank.action, indent=4, label="Do")


def print_lemons(console: Console, report: LemonReport) -> None:
    say(console, (wording.verdict(report), "bold"))
    if not report.nodes_seen:
        return
    for each in report.lemons:
        print_lemon(console, each)
    if report.others:
        heading(console, "The next worst, which are not shown to be lemons")
    for each in report.others:
        print_lemon(console, each)
    heading(console, "Time between failures")
    for model in report.models:
        say(
            console,
            (f"{model.model or 'Unknown model'}: ", "bold"),
            wording.between_failures(model),
            indent=2,
        )
    heading(console, "Time to repair")
    say(console, wording.time_to_repair(report.repair), indent=2)
    if report.notes:
        console.print()
    for note in report.notes:
        say(console, note, label="Note")
