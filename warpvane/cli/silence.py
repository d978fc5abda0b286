"""`silence`: keeps some alerts from people for a while."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Annotated, Any

import msgspec
import typer

from schemas.errors import UserError
from schemas.text import MAX_NAME_CHARS, counted, printable
from sinks.alerts.silenced import ListedSilence, with_incidents
from sinks.alerts.silences import Silence, add_silence, end_silence, find_silences, silence_period
from sinks.database.queries import cluster_names, node_names
from sinks.incidents.matching import Matcher
from sinks.incidents.search import Sought, search_incidents
from sinks.incidents.timeline import ids_meant_by
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ByOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    check_note,
    parse_moment,
    print_json,
    warn,
    who,
)
from warpvane.names import all_kinds, check_known
from warpvane.reports.terminal import moment

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_MAX_VALUES = 1_000
_INCIDENTS_SHOWN = 10
_CHOICES: dict[str, Callable[[], list[str]]] = {
    "kind": all_kinds,
    "severity": lambda: ["warning", "critical"],
    "blame": lambda: ["application", "driver", "hardware", "unknown"],
}

silence = typer.Typer()


def _names(what: str, known: Callable[[], list[str]] = list) -> Any:
    return typer.Option(metavar="NAME", help=f"{what} Repeatable.", autocompletion=lambda: known())


@silence.callback(invoke_without_command=True)
def add(
    context: typer.Context,
    incident: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="One incident. Repeatable.")
    ] = None,
    kind: Annotated[list[str] | None, _names("A kind, as in throttling.", _CHOICES["kind"])] = None,
    cause: Annotated[list[str] | None, _names("A cause, such as the name of one of your rules.")] = None,
    cluster: Annotated[list[str] | None, _names("A cluster; '*' silences everything.")] = None,
    node: Annotated[list[str] | None, _names("A node. All of an incident's nodes must match.")] = None,
    namespace: Annotated[list[str] | None, _names("A namespace.")] = None,
    workload: Annotated[list[str] | None, _names("A workload.")] = None,
    team: Annotated[list[str] | None, _names("A team.")] = None,
    user: Annotated[list[str] | None, _names("A user.")] = None,
    pool: Annotated[list[str] | None, _names("A pool of nodes.")] = None,
    severity: Annotated[list[str] | None, _names("warning or critical.", _CHOICES["severity"])] = None,
    blame: Annotated[
        list[str] | None, _names("application, driver, hardware or unknown.", _CHOICES["blame"])
    ] = None,
    length: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="As in 30m, 2h or 3d. Default: 2h.")
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help="A later start, in UTC.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="The end, in place of --for.")] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for whoever finds it.")] = "",
    by: ByOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Keep matching alerts from people for a while. With no options, list the silences.

    Names may hold * and ?. Incidents are still stored and published, and one that outlasts the silence
    is sent then. A silence of someone's work leaves hardware faults alone, unless it names them too.

    Example: warpvane silence --node gpu-7 --for 4h --reason "new fans"  # During a repair
    Example: warpvane silence --kind idle_holding --team 'vision-*' --for 3d  # One kind, for some teams
    """
    given = {"id": incident, "kind": kind, "cause": cause, "cluster": cluster, "node": node}
    given |= {
        "namespace": namespace,
        "workload": workload,
        "team": team,
        "user": user,
        "pool": pool,
        "severity": severity,
        "blame": blame,
    }
    wanted = {name: values for name, values in given.items() if values}
    context.obj = config, database, as_json
    if context.invoked_subcommand and wanted:
        raise UserError(f"`silence {context.invoked_subcommand}` takes no filters")
    if context.invoked_subcommand:
        return
    if not wanted:
        if length or start or until or reason:
            raise UserError("say what to silence, as in --node gpu-7; --cluster '*' silences everything")
        list_silences(context)
        return
    _check(wanted)
    period = _period(length, start, until)
    with open_database(config, database) as (opened, _):
        _warn_of_unknown("cluster", cluster, cluster_names(opened))
        _warn_of_unknown("node", node, sorted(set().union(*node_names(opened).values())))
        if incident:
            with opened.transaction(write=False) as connection:
                wanted["id"] = [id for prefix in incident for id in ids_meant_by(connection, prefix.strip())]
        matcher = msgspec.convert(wanted, Matcher)
        added = add_silence(opened, matcher, *period, check_note("--reason", reason), who(by))
        still_open = search_incidents(opened, Sought("open"))
    (shown,) = with_incidents([added], still_open)
    alerts = {each.id for each in still_open if each.is_alert}
    matched = [each.id for each in shown.incidents if each.id in alerts and not each.partly]
    if as_json:
        print_json({"silence": shown, "matches": matched})
    else:
        in_part = sum(each.id in alerts and each.partly for each in shown.incidents)
        besides = f" in full, and {in_part:,} in part" * bool(in_part)
        print(f"{_with_covered(shown)}\nIt matches {counted(len(matched), 'open alert')}{besides}.")


@silence.command("list")
def list_silences(
    context: typer.Context,
    ended_too: Annotated[bool, typer.Option("--all", help="Those that have ended too.")] = False,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List the silences that are in force or yet to begin, with the open incidents that each covers.

    Example: warpvane silence list --all
    """
    outer_config, outer_database, outer_json = context.obj
    with open_database(config or outer_config, database or outer_database) as (opened, _):
        found = with_incidents(find_silences(opened, ended_too), search_incidents(opened, Sought("open")))
    if as_json or outer_json:
        print_json({"silences": found})
    else:
        print("\n".join(map(_with_covered, found)) or "No silences.")


@silence.command()
def end(
    context: typer.Context,
    id: Annotated[int, typer.Argument(metavar="NUMBER", min=1, max=2**62, help="The silence's number.")],
    by: ByOption = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """End a silence now.

    Example: warpvane silence end 12
    """
    outer_config, outer_database, _ = context.obj
    with open_database(config or outer_config, database or outer_database) as (opened, _):
        print(_describe(end_silence(opened, id, who(by))))


def _check(wanted: dict[str, list[str]]) -> None:
    for name, values in wanted.items():
        flag = "--incident" if name == "id" else f"--{name}"
        if len(values) > _MAX_VALUES:
            raise UserError(f"{flag} may be given up to {_MAX_VALUES:,} times")
        for value in values:
            if not 0 < len(value) <= 2 * MAX_NAME_CHARS + 1 or printable(value) != value:
                raise UserError(
                    f"{flag} must be a name of 1 to {2 * MAX_NAME_CHARS + 1} printable characters"
                )
            if "," in value and name != "workload":
                raise UserError(f"{flag} takes one name; repeat the flag for more")
            if name in _CHOICES:
                check_known(name, value, _CHOICES[name](), as_pattern=name == "kind")


def _warn_of_unknown(what: str, names: list[str] | None, known: list[str]) -> None:
    for name in names or ():
        try:
            check_known(what, name, known, as_pattern=True)
        except UserError as error:
            # Only a warning, since the cluster or node may be about to be set up.
            warn(str(error))


def _period(length: str | None, start: str | None, until: str | None) -> tuple[datetime, datetime]:
    return silence_period(
        _moment(start, "--from") if start else None,
        None if length is None else _length(length),
        _moment(until, "--until") if until else None,
    )


def _length(text: str) -> timedelta:
    if not re.fullmatch(r"([0-9]{1,5}(\.[0-9]{1,3})?[smhdw]){1,5}", text):
        raise UserError(f"--for {text!r} must be like 30m, 2h, 1h30m or 3d")
    return timedelta(seconds=sum(float(n) * _UNIT_S[unit] for n, unit in re.findall(r"([0-9.]+)(\w)", text)))


def _moment(text: str, flag: str) -> datetime:
    # Elsewhere `2h` means two hours ago.
    if not re.match(r"[0-9]{4}-?[0-9]{2}", text):
        raise UserError(f"{flag} {text!r} must be a time such as 2027-04-22T05:00; for a length, use --for")
    return parse_moment(text, flag)


def _with_covered(found: ListedSilence) -> str:
    lines = [
        f"  {each.id} {each.severity} {each.kind}, {each.place}" + " (only some of its faults)" * each.partly
        for each in found.incidents[:_INCIDENTS_SHOWN]
    ]
    if (more := len(found.incidents) - _INCIDENTS_SHOWN) > 0:
        lines.append(f"  and {more:,} more, which --json lists")
    return "\n".join(map(printable, [_describe(found), *lines]))


def _describe(found: Silence) -> str:
    what = ", ".join(
        f"{'incident' if name == 'id' else name} {' or '.join(values)}"
        for name, values in found.matcher.conditions().items()
    )
    period = f"from {moment(found.starts_at)} to {moment(found.ends_at)} UTC"
    ended = f", ended by {found.ended_by}" if found.ended_by else ""
    return f"Silence {found.id}: {what}, {period}, by {found.created_by}{ended}" + (
        f": {found.reason}" if found.reason else ""
    )
