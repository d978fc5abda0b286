"""`lessons`, with `undo`: what was learned from "not a problem"."""

from textwrap import indent
from typing import Annotated

import typer

from schemas.text import counted, listed, printable, qualified
from sinks.incidents.learning import undo_lesson
from sinks.incidents.lessons import find_lessons
from sinks.incidents.listed_lessons import ListedLesson, list_lessons
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ByOption,
    ClusterOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    print_json,
    who,
)
from warpvane.reports.terminal import figure, moment

lessons = typer.Typer()


@lessons.callback(invoke_without_command=True)
def show(
    context: typer.Context,
    ended_too: Annotated[bool, typer.Option("--all", help="Those that have ended too.")] = False,
    cluster: ClusterOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List what stays quiet since it was called not a problem, with the override that makes it permanent.

    Example: warpvane lessons  # What is quiet, who said so, and until when
    Example: warpvane lessons undo 3  # Alert on it again
    """
    if context.invoked_subcommand:
        context.obj = config, database, as_json
        return
    with open_database(config, database, cluster) as (opened, _):
        own = [each for each in find_lessons(opened, ended_too) if cluster in (None, each.incident.cluster)]
        found = list_lessons(opened, own)
    if as_json:
        print_json({"lessons": found})
    else:
        print("\n".join(map(_describe, found)).rstrip() or "No lessons.")


def _describe(lesson: ListedLesson) -> str:
    place = f"cluster {lesson.cluster}" + f", pool {lesson.pool}" * bool(lesson.pool)
    work = qualified(lesson.namespace, lesson.workload) + f" (user {lesson.user})" * bool(lesson.user)
    ending = f"was undone by {lesson.ended_by} at" if lesson.ended_by else "ran out at"
    limits = [
        lesson.severity,
        *[counted(lesson.gpus, "GPU")] * bool(lesson.gpus),
        *[f"{counted(lesson.blocked_gpus, 'GPU')} held up"] * bool(lesson.blocked_gpus),
        *(f"{name} {figure(value)}" for name, value in lesson.limits.items()),
    ]
    lines = [
        f"Lesson {lesson.id}: {lesson.kind} on {work} in {place}"
        f" {'is quiet until' if lesson.in_force else ending} {moment(lesson.ends_at)} UTC",
        f"  From {lesson.created_by}, who marked {lesson.incident_id} at {moment(lesson.created_at)} UTC"
        + f": {lesson.note}" * bool(lesson.note),
        f"  Up to: {'; '.join(limits)}" + f"; caused by {listed(lesson.causes)}" * bool(lesson.causes),
        f"  Kept quiet: {listed(lesson.quieted) or 'nothing'}",
        "  To make it permanent, add this to the worker's settings:",
    ]
    return "\n".join([*map(printable, lines), indent(lesson.override, "    ")])


@lessons.command()
def undo(
    context: typer.Context,
    id: Annotated[int, typer.Argument(metavar="NUMBER", min=1, max=2**62, help="The lesson's number.")],
    by: ByOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """End a lesson now. The open incidents that it kept quiet then alert.

    Example: warpvane lessons undo 3
    """
    outer_config, outer_database, outer_json = context.obj
    with open_database(config or outer_config, database or outer_database) as (opened, _):
        outcome = undo_lesson(opened, id, who(by))
    if as_json or outer_json:
        print_json(outcome)
    else:
        print(outcome.message)
