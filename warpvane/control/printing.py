"""Audit logs, and what a plan leaves alone, for a terminal."""

from collections.abc import Sequence

from msgspec import Struct
from rich.console import Console

from sinks.database.reclaim_log import Entry
from sinks.database.repair_log import RepairEntry
from warpvane.reports.terminal import moment, say

_SHOWN_NOTES = 20
# On a narrower screen most entries would wrap, and their words would run in among the times.
_ONE_LINE_COLUMNS = 200


class Note(Struct, frozen=True):
    """Work or a node that the plan leaves as it is, and why."""

    name: str
    why: str


def print_entries(
    console: Console, entries: Sequence[Entry | RepairEntry], with_cluster: bool = False
) -> None:
    width = max([10, *(len(each.step) for each in entries)])
    for each in entries:
        where = f"  {each.cluster}" * with_cluster
        stamp = f"{moment(each.at)}{where}  {each.action.id}  ", "dim"
        if console.width < _ONE_LINE_COLUMNS:
            say(console, stamp, (each.step, "bold"))
            say(console, each.summary, indent=2)
        else:
            say(console, stamp, (f"{each.step:<{width}} ", "bold"), each.summary)


def print_notes(console: Console, heading: str, notes: Sequence[Note]) -> None:
    if not notes:
        return
    say(console, (heading, "bold"))
    for note in notes[:_SHOWN_NOTES]:
        say(console, f"{note.name}: {note.why}.", indent=2)
    if len(notes) > _SHOWN_NOTES:
        say(console, f"{len(notes) - _SHOWN_NOTES:,} more, which --json lists", indent=2)
    console.print()
