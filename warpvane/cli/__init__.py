"""The `warpvane` command."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from schemas.errors import UserError
from warpvane.cli.options import warn

# Each command's module. Only the one that is asked for is imported, which keeps a collector small.
_MODULES = {
    "demo": "demo",
    "analyze": "recordings",
    "watch": "watch",
    "collect": "collect",
    "collect-cluster": "collect",
    "replay": "recordings",
    "simulate": "simulate",
    "process": "services",
    "notify": "notify",
    "serve": "serve",
    "team-totals": "team_totals",
    "incidents": "handling",
    "silence": "silence",
    "cost": "books",
    "capacity": "capacity",
    "status": "queries",
    "reclaim": "reclaim",
    "extender": "extender",
    "baselines": "baselines",
    "backtest": "backtest",
    "migrate": "upkeep",
    "prune": "upkeep",
}


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"warpvane {version('warpvane')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Finds the GPU or job that is in trouble, and says why, what it costs and what to do."""


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["collect"]:
        from warpvane.cli.collect import collect, plain_options

        if (options := plain_options(arguments[1:])) is not None:
            collect(**options)
            sys.exit(0)
    if arguments[:1] == ["capacity"]:
        # Its matrices are small, and on a busy machine threads triple its time. numpy reads this as it loads.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    app = typer.Typer(
        no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None, callback=_root
    )
    asked = [name for name in arguments[:1] if name in _MODULES]
    for name in asked or _MODULES:
        command = getattr(import_module(f"warpvane.cli.{_MODULES[name]}"), name.replace("-", "_"))
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    app(prog_name="warpvane")


def main() -> None:
    try:
        _run(sys.argv[1:])
    except UserError as error:
        warn(str(error))
        sys.exit(2)
