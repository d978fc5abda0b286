"""`incidents ack`, `resolve`, `false-positive` and its undoing, which join the commands that list."""

from typing import Annotated

import typer

from schemas.text import printable
from sinks.incidents.handling import Decision, handle
from warpvane.cli.incidents import incidents, reading
from warpvane.cli.shared.options import (
    ByOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    check_note,
    print_json,
    warn,
    who,
)

__all__ = ["incidents"]

Ids = Annotated[
    list[str],
    typer.Argument(metavar="ID...", help="Incidents' ids or the starts of them, or a summary's id."),
]
Note = Annotated[str, typer.Option(metavar="TEXT", help="Stored and sent with your name.")]

_COMMANDS: dict[str, tuple[Decision, str]] = {
    "ack": ("acknowledged", "Say that you are on it, which stops reminders unless it gets more severe."),
    "resolve": ("resolved", "Close an incident that you have put right. It reopens if the trouble goes on."),
    "false-positive": (
        "false_positive",
        "Close an incident that was no trouble, and take its loss out of the totals.",
    ),
    "undo-false-positive": (
        "false_positive_undone",
        "Take back a false positive. Its loss counts again, and it reopens if the trouble goes on.",
    ),
}


def _add_command(name: str, action: Decision, summary: str) -> None:
    @incidents.command(
        name, help=f"{summary}\n\nExample: warpvane incidents {name} 4214f0 --note 'see ticket 812'"
    )
    def command(
        context: typer.Context,
        ids: Ids,
        note: Note = "",
        by: ByOption = None,
        as_json: JsonOption = False,
        database: DatabaseOption = None,
        config: ConfigOption = None,
    ) -> None:
        outer_config, outer_database, outer_json = context.obj
        with reading(config or outer_config, database or outer_database) as (opened, _):
            outcomes = handle(opened, [id.strip() for id in ids], action, who(by), check_note("--note", note))
        if as_json or outer_json:
            print_json({"incidents": [each.incident for each in outcomes]})
        for each in outcomes:
            line = printable(f"{each.incident.id} {each.incident.kind}: {each.message}")
            if not (as_json or outer_json):
                print(line)
            elif not each.changed:
                warn(line)


for _name, (_action, _summary) in _COMMANDS.items():
    _add_command(_name, _action, _summary)
