"""`demo`: a simulated fleet through the real pipeline and store."""

import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from schemas.clock import HOUR_MS
from schemas.errors import UserError
from sinks.database import Database
from sinks.prices import Prices
from sinks.queries import Scope, cluster_names, find_charges
from sinks.store import SqlStore
from stream_jobs.runner import ClusterRunner
from warpvane import reports
from warpvane.analysis import cost_lines
from warpvane.cli.options import DEMO_FILE, WATCH_FILE, ConfigOption, settings_from
from warpvane.simulator.demo import HOURS, demo_fleet
from warpvane.simulator.fleet import Simulation

_CLUSTER = "demo"


def demo(
    seconds: Annotated[
        float, typer.Option(min=0, max=86_400, help="How long the two simulated hours take.")
    ] = 12,
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="The SQLite file; an earlier demo's is replaced.")
    ] = DEMO_FILE,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the simulated fleet.")] = 1,
    config: ConfigOption = None,
) -> None:
    """Watch incidents open on a small simulated fleet."""
    settings, console = settings_from(config), reports.new_console()
    prices = Prices(settings.prices)
    _remove_earlier_demo(output)
    with closing(Database(f"sqlite:///{output}")) as database:
        database.migrate()
        fleet = demo_fleet(seed, int(time.time() // 300 * 300_000) - HOURS * HOUR_MS)
        console.print(
            f"This fleet is simulated: {fleet.spec.gpus} GPUs on {fleet.nodes} nodes, for two hours.",
            style="bold",
        )
        console.print("The pipeline and the store are the real ones. Times are UTC.\n")
        _play(
            ClusterRunner(_CLUSTER, SqlStore(database, prices), settings.detection),
            prices,
            console,
            seconds,
            fleet,
        )
        columns = ("namespace", "workload")
        reports.print_cost(
            console, *cost_lines(find_charges(database, Scope(), columns), columns), "Workload"
        )
    flag = (
        ""
        if output == DEMO_FILE and not (settings.database.url or WATCH_FILE.exists())
        else f" --database sqlite:///{output}"
    )
    console.print(
        "\nCheckpoints, power capping and start-up memory steps were in there too; they are not faults."
    )
    console.print(
        f"It is stored in {output}. Try `warpvane incidents{flag}` and `warpvane cost --by team{flag}`."
    )


def _play(runner: ClusterRunner, prices: Prices, console: Console, seconds: float, fleet: Simulation) -> None:
    start_ms, length_ms = fleet.spec.start_ms, HOURS * HOUR_MS
    began_s, shown_ms = time.monotonic(), start_ms
    feed = reports.IncidentFeed(console, prices)
    for record in fleet.records():
        if record.time_ms > shown_ms:
            for change in runner.commit(only_if_output=True):
                feed.show(change)
            shown_ms = record.time_ms
            time.sleep(max(began_s + seconds * (shown_ms - start_ms) / length_ms - time.monotonic(), 0))
        runner.feed_record(record)
    for change in runner.commit(checkpoint=True):
        feed.show(change)


def _remove_earlier_demo(file: Path) -> None:
    try:
        if not file.exists() or not file.stat().st_size:
            return
        ours = False
        with suppress(UserError), closing(Database(f"sqlite:///{file}")) as database:
            ours = cluster_names(database) in ([], [_CLUSTER])
        if not ours:
            raise UserError(f"{file} exists and is not a demo's database; pass another --output")
        file.unlink()
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from error
