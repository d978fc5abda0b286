"""`incidents` and `status`, and what all commands that read the database share."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from schemas.clock import to_datetime
from schemas.incidents import Severity
from sinks.alerts.health import channel_health
from sinks.alerts.silenced import ListedIncident, mark_silenced
from sinks.alerts.silences import find_silences
from sinks.database.connection import Database
from sinks.database.queries import Scope, cluster_names, find_objects, last_heard_ms
from sinks.incidents.search import Sought, search_incidents
from sinks.incidents.timeline import find_history
from warpvane.cli.shared.options import (
    DEMO_FILE,
    WATCH_FILE,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    SinceOption,
    UntilOption,
    check_note,
    parse_period,
    print_json,
    settings_from,
    warn,
)
from warpvane.links import with_links
from warpvane.names import ALL_KINDS, check_known
from warpvane.reports import explanation, terminal
from warpvane.reports.status import print_channels, print_status
from warpvane.reports.waiting import find_waiting

Cluster = Annotated[str | None, typer.Option(metavar="NAME", help="Only this cluster.")]

_MAX_INCIDENTS = 1_000_000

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
        typer.Option(
            metavar="NAME", autocompletion=lambda: ALL_KINDS, help="Only this kind, as in throttling."
        ),
    ] = None,
    cluster: Cluster = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only those on this node.")] = None,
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
    Example: warpvane incidents --search 'gpu-7 GPU 3'  # One GPU's incidents
    """
    if context.invoked_subcommand:
        context.obj = config, database, as_json
        return
    check_known("kind", kind, ALL_KINDS)
    with reading(config, database, cluster, since, until) as (opened, scope):
        sought = Sought(
            state="open" if only_open else None,
            severity=severity,
            kind=kind,
            cluster=scope.cluster,
            node=node,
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
    with reading(config, database or outer_database) as (opened, _):
        history = find_history(opened, id_prefix.strip())
        silences = find_silences(opened, ended_too=True)
    explained = explanation.explain(history, with_links(settings_from(config)).detectors_url, silences)
    if as_json or outer_json:
        print_json(explained)
    else:
        explanation.print_explanation(terminal.new_console(), explained)


def status(
    cluster: Cluster = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Show what collectors can't see, what work waits and why, and how the alert channels fare.

    Example: warpvane status --cluster prod
    """
    with reading(config, database, cluster) as (opened, scope):
        found, heard_ms = find_objects(opened, scope), last_heard_ms(opened)
        channels, now_ms = channel_health(opened), time.time_ns() // 10**6
        waiting = {
            name: find_waiting(opened, name, own, heard_ms[name], now_ms) for name, own in found.items()
        }
        silences = search_incidents(opened, Sought("open", kind="node_silent", cluster=scope.cluster))
        silences = [each for each in reversed(silences) if not each.cleared_at]
    if as_json:
        heard_at = {name: to_datetime(at_ms) for name in found if (at_ms := heard_ms[name]) is not None}
        silent = {
            name: [node for each in silences if each.cluster == name for node in each.nodes] for name in found
        }
        print_json(
            {
                "clusters": found,
                "last_heard_at": heard_at,
                "silent_nodes": silent,
                "channels": channels,
                "waiting": waiting,
            }
        )
        return
    for name, objects in found.items():
        own = [each for each in silences if each.cluster == name]
        print_status(terminal.new_console(), name, objects, own, waiting[name], heard_ms[name], now_ms)
    if not found:
        print("No collector has reported.")
    print_channels(terminal.new_console(), channels)


@contextmanager
def reading(
    config: Path | None,
    url: str | None,
    cluster: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> Iterator[tuple[Database, Scope]]:
    scope = Scope(cluster, *parse_period(since, until))
    url = settings_from(config, database=url).database.url
    if not url and WATCH_FILE.exists():
        url = f"sqlite:///{WATCH_FILE}"
    if not url and DEMO_FILE.exists():
        warn(f"no database is set, so this is the demo's simulated fleet, from {DEMO_FILE}")
        url = f"sqlite:///{DEMO_FILE}"
    with closing(Database(url)) as database:
        database.check_schema()
        check_known("cluster", cluster, cluster_names(database))
        yield database, scope
