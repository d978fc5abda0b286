"""`incidents`, with `explain`, `ack`, `resolve`, `false-positive` and `undo-false-positive`."""

from typing import Annotated

import typer

from schemas.incidents import Severity
from schemas.text import printable
from sinks.alerts.silenced import ListedIncident, mark_silenced
from sinks.alerts.silences import find_silences
from sinks.incidents.handling import Decision, handle
from sinks.incidents.search import Sought, search_incidents
from sinks.incidents.timeline import find_history
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ByOption,
    ClusterOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    SinceOption,
    UntilOption,
    check_note,
    common_settings_from,
    print_json,
    warn,
    who,
)
from warpvane.links import with_links
from warpvane.names import all_kinds, check_known
from warpvane.reports import explanation, terminal

_MAX_INCIDENTS = 1_000_000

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
        "Close an incident that was not a problem, and keep the same trouble quiet for 30 days.",
    ),
    "undo-false-positive": (
        "false_positive_undone",
        "Take back a false positive and its lesson. The incident reopens if the trouble goes on.",
    ),
}

incidents = typer.Typer()


@incidents.callback(invoke_without_command=True)
def list_incidents(
    context: typer.Context,
    only_open: Annotated[bool, typer.Option("--open", help="Only those that are still open.")] = False,
    severity: Annotated[
        Severity, typer.Option(case_sensitive=False, help="This severity and above.")
    ] = Severity.INFO,
    kind: Annotated[
        str | None,
        typer.Option(metavar="NAME", autocompletion=all_kinds, help="Only this kind, as in throttling."),
    ] = None,
    cluster: ClusterOption = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only those on this node.")] = None,
    workload: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only those that hit it; NAME or NAMESPACE/NAME.")
    ] = None,
    team: Annotated[str | None, typer.Option(metavar="NAME", help="Only those that hit this team.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only those that hit this user.")] = None,
    search: Annotated[
        str, typer.Option(metavar="WORDS", help="A node, GPU, serial, workload, team or pod, or other words.")
    ] = "",
    since: SinceOption = None,
    until: UntilOption = None,
    limit: Annotated[
        int, typer.Option(min=1, max=_MAX_INCIDENTS, help="The most to show; the newest are kept.")
    ] = 200,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List stored incidents, or explain, acknowledge or close one.

    Example: warpvane incidents --open --severity warning  # What needs attention now
    Example: warpvane incidents --kind xid --since 7d --json  # A week's Xids, for a script
    Example: warpvane incidents --user ada --since 7d  # What has hit one person's work
    Example: warpvane incidents --search 'gpu-7 GPU 3'  # One GPU's incidents
    """
    if context.invoked_subcommand:
        context.obj = config, database, as_json
        return
    if kind is not None:
        check_known("kind", kind, all_kinds())
    with open_database(config, database, cluster, since, until) as (opened, scope):
        sought = Sought(
            state="open" if only_open else None,
            severity=severity,
            kind=kind,
            cluster=scope.cluster,
            node=node and check_note("--node", node),
            workload=workload and check_note("--workload", workload),
            team=team and check_note("--team", team),
            user=user and check_note("--user", user),
            words=check_note("--search", search),
            opened_before=scope.until,
            unresolved_at=scope.since,
        )
        found = search_incidents(opened, sought, limit + 1)[::-1]
        marked = [] if as_json else mark_silenced(opened, found)
    if len(found) > limit:
        warn(f"showing the newest {limit:,}; raise --limit for more")
    if as_json:
        print_json({"incidents": found[-limit:]})
    elif found:
        remarks = {each.id: _silenced(each) for each in marked}
        terminal.print_incident_table(terminal.new_console(), found[-limit:], remarks)
    else:
        print("No incidents.")


def _silenced(incident: ListedIncident) -> str:
    if incident.silenced_until:
        return f"silenced until {terminal.moment(incident.silenced_until)}"
    return "partly silenced" * incident.partly_silenced


@incidents.command()
def explain(
    context: typer.Context,
    id_prefix: Annotated[str, typer.Argument(metavar="ID", help="An incident's id, or the start of it.")],
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Show an incident's timeline, evidence and settings.

    Example: warpvane incidents explain 4214f0
    """
    # The same flags are taken before the word `explain`.
    outer_config, outer_database, outer_json = context.obj
    config = config or outer_config
    with open_database(config, database or outer_database) as (opened, _):
        history = find_history(opened, id_prefix.strip())
        silences = find_silences(opened, ended_too=True)
    explained = explanation.explain(history, with_links(common_settings_from(config)).detectors_url, silences)
    if as_json or outer_json:
        print_json(explained)
    else:
        explanation.print_explanation(terminal.new_console(), explained)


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
        with open_database(config or outer_config, database or outer_database) as (opened, _):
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
