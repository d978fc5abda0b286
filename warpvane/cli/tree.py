"""The list of commands. Only the one that is asked for is imported, which keeps its start quick."""

from importlib import import_module
from typing import Annotated, Any, cast

import typer
from typer.core import TyperCommand

from warpvane.cli.help import Command, Group
from warpvane.cli.loading import loading_modules

# Under each heading: a command, and its line on the first help screen.
_SECTIONS = {
    "Start here": (
        ("demo", "Serve the dashboard on a simulated fleet."),
        ("analyze", "Report the incidents and cost in recorded data."),
        ("watch", "Watch this machine's GPUs, with no Kafka or Postgres."),
        ("doctor", "Check the set-up, and say how to fix each failure."),
    ),
    "Services": (
        ("collect", "Run the agent on a GPU node."),
        ("collect-cluster", "Run the watcher of a Kubernetes cluster."),
        ("process", "Run a worker: telemetry in, incidents and cost out."),
        ("notify", "Send alerts, and publish to the anomaly topic."),
        ("serve", "Serve the dashboard, the API and the metrics."),
        ("team-totals", "Keep each team's totals in a Kafka topic."),
        ("extender", "Score nodes for kube-scheduler."),
    ),
    "Day to day": (
        ("incidents", "List, explain, acknowledge or close incidents."),
        ("why", "Tell why a job was slow or died, and what that cost."),
        ("silence", "Keep matching alerts from people for a while."),
        ("lessons", 'List or undo what "not a problem" keeps quiet.'),
        ("status", "Show blind spots, waiting work and failing channels."),
        ("nodes", "List nodes by state, or show one node's history."),
        ("lemons", "Find nodes that fail more than their load explains."),
        ("gpu", "Find a card by its serial or UUID, and print its record."),
        ("cost", "Show what GPU time cost; close or reprice a month."),
        ("report", "Sum up a week: goodput, losses and response times."),
        ("capacity", "Forecast demand, and suggest smaller requests."),
        ("reclaim", "Free idle GPUs for work that waits."),
        ("repair", "Drain broken nodes, and return them once repaired."),
    ),
    "Tuning and upkeep": (
        ("backtest", "Show what other settings would do to the alerts."),
        ("baselines", "Show or reset what is usual for each workload."),
        ("replay", "Publish recorded files to Kafka with their own times."),
        ("telemetry", "Print a cluster's log in Kafka as JSON Lines."),
        ("simulate", "Make up a fleet's telemetry, with known faults."),
        ("migrate", "Create or upgrade the database's tables and views."),
        ("prune", "Delete what has outlived its retention."),
    ),
}
_COMMANDS = [name for rows in _SECTIONS.values() for name, _ in rows]
_PLAIN: dict[str, Any] = {"pretty_exceptions_enable": False, "rich_markup_mode": None}


def _load(name: str) -> Any:
    """The command `team-totals` is the function, or the Typer group, `team_totals` in team_totals.py."""
    python_name = name.replace("-", "_")
    found = getattr(import_module(f"warpvane.cli.{python_name}"), python_name)
    app = typer.Typer(add_completion=False, **_PLAIN)
    if isinstance(found, typer.Typer):
        for each in found.registered_commands:
            each.cls = Command
        app.add_typer(found, name=name, cls=Group)
    else:
        app.command(name, cls=Command)(found)
    return typer.main.get_group(app).commands[name]


class _Root(Group):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for rows in _SECTIONS.values():
            for name, summary in rows:
                self.add_command(TyperCommand(name, short_help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _COMMANDS:
            self.load(args[0])
        return super().resolve_command(ctx, args)

    def load(self, name: str) -> None:
        with loading_modules():
            command = _load(name)
        command.short_help = self.commands[name].short_help
        self.add_command(command)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, _COMMANDS))
        for heading, rows in _SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in rows])


def _show_version(context: typer.Context, wanted: bool) -> None:
    # Completion parses the line too, and would offer the version as a word.
    if wanted and not context.resilient_parsing:
        from importlib.metadata import version

        print(f"warpvane {version('warpvane')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Finds the GPU or job that is in trouble, and says why, what it costs and what to do.

    Settings come from the TOML file in --config or $WARPVANE_CONFIG, then from variables, then from flags.
    A flag's help names its setting, and the variable for database.url is WARPVANE_DATABASE_URL.

    Example: warpvane demo  # See it work, with no GPU
    Example: warpvane analyze gpus.csv dmesg.log  # Try it on your own data
    Example: warpvane cost --help  # Every command has its own options and examples
    """


def root_app() -> typer.Typer:
    return typer.Typer(
        cls=_Root,
        callback=_root,
        no_args_is_help=True,
        context_settings={"help_option_names": ["-h", "--help"]},
        **_PLAIN,
    )


def whole_tree() -> _Root:
    root = cast(_Root, typer.main.get_command(root_app()))
    for name in _COMMANDS:
        root.load(name)
    return root
