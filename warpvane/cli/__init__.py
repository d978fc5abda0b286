"""The `warpvane` command. Each command imports its own heavy libraries, so the others start quickly."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from schemas.errors import UserError
from warpvane.cli import demo, queries, recordings, services
from warpvane.cli.options import warn

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    demo.demo,
    recordings.analyze,
    recordings.replay,
    services.process,
    services.notify,
    queries.incidents,
    queries.cost,
    services.migrate,
):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"warpvane {version('warpvane')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Finds the GPU or job that is in trouble, and says why, what it costs and what to do."""


def main() -> None:
    try:
        app(prog_name="warpvane")
    except UserError as error:
        warn(str(error))
        sys.exit(2)
