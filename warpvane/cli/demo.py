"""`demo`: a simulated fleet through the real pipeline and store."""

import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from schemas.clock import MINUTE_MS
from schemas.errors import UserError
from schemas.events import as_recording
from sinks.database import Database
from sinks.prices import Prices
from sinks.queries import Scope, cluster_names, find_charges
from sinks.store import SqlStore
from stream_jobs.runner import ClusterRunner
from warpvane import reports, simulator
from warpvane.analysis import cost_lines
from warpvane.cli.options import DEMO_FILE, WATCH_FILE, ConfigOption, settings_from

_CLUSTER = "demo"


def demo(
    seconds: Annotated[
        float, typer.Option(min=0, max=86_400, help="How long the two simulated hours take.")
    ] = 12,
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="The SQLite file; an earlier demo's is replaced.")
    ] = DEMO_FILE,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the simulated noise.")] = 1,
    config: ConfigOption = None,
) -> None:
    """Watch incidents open on a small simulated fleet."""
    settings, console = settings_from(config), reports.new_console()
    prices = Prices(settings.prices)
    _remove_earlier_demo(output)
    with closing(Database(f"sqlite:///{output}")) as database:
        database.migrate()
        gpus = sum(count for _, count in simulator.NODES.values())
        console.print(
            f"This fleet is simulated: {gpus} GPUs on {len(simulator.NODES)} nodes, for two hours.",
            style="bold",
        )
        console.print("The pipeline and the store are the real ones. Times are UTC.\n")
        _play(
            ClusterRunner(_CLUSTER, SqlStore(database, prices), settings.detection),
            prices,
            console,
            seconds,
            seed,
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
        "\nCheckpoints, power capping and start-up memory steps were all in there, and raised nothing."
    )
    console.print(
        f"It is stored in {output}. Try `warpvane incidents{flag}` and `warpvane cost --by team{flag}`."
    )


def _play(runner: ClusterRunner, prices: Prices, console: Console, seconds: float, seed: int) -> None:
    length_ms = simulator.MINUTES * MINUTE_MS
    start_ms = int(time.time() // 300 * 300_000) - length_ms
    began_s, shown_ms = time.monotonic(), start_ms
    feed = reports.IncidentFeed(console, prices)
    for record in as_recording(simulator.simulate(start_ms, seed), _CLUSTER):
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
