"""`demo`: a simulated fleet through the real pipeline and store."""

import asyncio
import gc
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace
from rich.console import Console

from schemas.clock import HOUR_MS, MAX_TIME_MS
from schemas.errors import UserError
from schemas.store import FencedError
from schemas.text import counted
from sinks.alerts.channels.shadow import SHADOW_NOTICE
from sinks.alerts.health import channel_health
from sinks.alerts.notifier import Notifier
from sinks.alerts.routes import Routes
from sinks.database.connection import Database
from sinks.database.queries import Scope, cluster_names
from sinks.database.store import SqlStore
from sinks.goodput.groups import report_of
from sinks.goodput.reading import read_groups
from sinks.ledger.charges import find_charges
from sinks.ledger.prices import Prices
from sinks.settings import NotifySettings
from stream_jobs.runner import ClusterRunner
from warpvane.cli.shared.options import (
    DEMO_FILE,
    WATCH_FILE,
    ConfigOption,
    PortOption,
    ShadowOption,
    SlackOption,
    WebhookOption,
    settings_from,
)
from warpvane.cli.shared.service import stop_on_signal
from warpvane.finance.cost.printing import print_cost
from warpvane.finance.cost.statement import cost_lines
from warpvane.links import with_links
from warpvane.reports import terminal
from warpvane.services.alerting import make_routes, open_notifier
from warpvane.services.demo import DemoPlayer, with_projects
from warpvane.services.retention import pruning
from warpvane.settings.all import Settings
from warpvane.simulator.demo import HOURS, demo_fleet
from warpvane.simulator.demo_fleet.plan import DEMO_CLUSTERS, HISTORY_MINUTES
from warpvane.simulator.fleet import Simulation
from warpvane.web.sign_in_link import SignInLink

_CLUSTER = "demo"
# The demo's history is many objects and no garbage, which the default would scan again and again.
_GC_THRESHOLD = 100_000


def demo(
    port: PortOption = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=86_400,
            help="How long the history plays. Without --port, a small fleet plays once and it exits.",
        ),
    ] = None,
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="The SQLite file; an earlier demo's is replaced.")
    ] = DEMO_FILE,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the simulated fleet.")] = 1,
    webhook: WebhookOption = None,
    slack: SlackOption = None,
    shadow: ShadowOption = False,
    config: ConfigOption = None,
) -> None:
    """Serve the dashboard on a simulated fleet, until Ctrl-C.

    Its alerts go only where --webhook and --slack say, and never to the channels in your settings.
    With --shadow they take your routes to your channels, and nothing is sent.

    Example: warpvane demo  # Then open the address that it prints
    Example: warpvane demo --seconds 0  # Print a small fleet's alerts, and exit
    Example: warpvane demo --slack "$SLACK_WEBHOOK_URL"  # See the alerts in Slack
    """
    settings = settings_from(
        config, webhook=webhook, slack=slack, more={("notify", "shadow"): shadow or None}
    )
    console = terminal.new_console()
    # Nothing here is real, so nobody need sign in. `web.url` is the address of the real fleet's dashboard.
    web = replace(settings.web, local_role=settings.web.local_role or "operator", url="")
    settings = replace(settings, notify=_harmless(settings.notify, webhook, slack), web=web)
    if settings.notify.shadow:
        console.print(SHADOW_NOTICE)
    if seconds is not None and port is None:
        _play_once(settings, console, output, seed, seconds)
    else:
        _serve(with_projects(settings), console, output, seed, seconds or 0, port)
    flag = (
        ""
        if output == DEMO_FILE and not (settings.database.url or WATCH_FILE.exists())
        else f" --database sqlite:///{output}"
    )
    console.print(
        f"It is stored in {output}. Try `warpvane incidents{flag}` and `warpvane cost --by team{flag}`."
    )


def _serve(
    settings: Settings, console: Console, output: Path, seed: int, seconds: float, port: int | None
) -> None:
    # The web stack takes a second to load, which --help should not pay.
    from warpvane.web.server import dashboard

    _remove_earlier_demo(output)
    gc.set_threshold(_GC_THRESHOLD)
    with closing(Database(f"sqlite:///{output}")) as database, database.beside_readers():
        database.migrate()
        feed = terminal.IncidentFeed(console, settings.price_list())
        link = SignInLink()
        with dashboard(database, settings, port, simulated=True, link=link) as url:
            routes = make_routes(with_links(replace(settings, web=replace(settings.web, url=url))))
            gpus = sum(pool.gpus for site in DEMO_CLUSTERS for pool in site.pools)
            console.print(
                f"This fleet is simulated: {gpus} GPUs under Kubernetes, Slurm and neither.", style="bold"
            )
            console.print("The pipeline and the store are the real ones. Times are UTC.")
            console.print(f"Playing its last {HISTORY_MINUTES} minutes into {url}\n", soft_wrap=True)
            link.announce(partial(console.print, soft_wrap=True))
            begin = partial(DemoPlayer, database, settings, seed, feed.show)
            ready = partial(
                console.print,
                f"The dashboard is at {url}\nThe fleet goes on in real time. Stop with Ctrl-C.\n",
                style="bold",
                soft_wrap=True,
            )
            with pruning(database, settings, DEMO_CLUSTERS[0].cluster):
                sending = asyncio.run(_run_player(begin, seconds, ready, database, routes))
    for line in sending:
        console.print(line)


async def _run_player(
    begin: Callable[[], DemoPlayer],
    seconds: float,
    ready: Callable[[], None],
    database: Database,
    routes: Routes,
) -> list[str]:
    stop = threading.Event()
    signalled = asyncio.ensure_future(stop_on_signal().wait())
    signalled.add_done_callback(lambda _: stop.set())
    try:
        player = await asyncio.to_thread(begin)
        await asyncio.to_thread(player.catch_up, stop, seconds)
        if stop.is_set():
            return []
        ready()
        # The notifier starts only now, so that it finds the history's alerts late and sends one summary.
        async with open_notifier(database, routes) as notifier, notifier.in_background():
            await asyncio.to_thread(player.keep_up, stop)
        return _sent(notifier, database)
    except FencedError as error:
        raise UserError(f"another process has changed {database.name}: {error}") from error
    finally:
        stop.set()


def _play_once(settings: Settings, console: Console, output: Path, seed: int, seconds: float) -> None:
    # Two hours pass in seconds, which is no storm.
    routes = make_routes(replace(with_links(settings), storm_alerts=0))
    prices = settings.price_list()
    _remove_earlier_demo(output)
    with closing(Database(f"sqlite:///{output}")) as database:
        database.migrate()
        fleet = demo_fleet(seed, int(time.time() // 300 * 300_000) - HOURS * HOUR_MS)
        console.print(
            f"This fleet is simulated: {fleet.spec.gpus} GPUs on {fleet.nodes} nodes, for two hours.",
            style="bold",
        )
        console.print("The pipeline and the store are the real ones. Times are UTC.\n")
        runner = ClusterRunner(_CLUSTER, SqlStore(database, prices), settings.detection)
        play = partial(_play, runner, prices, console, seconds, fleet)
        sending = asyncio.run(_play_and_send(play, database, routes))
        columns = ("namespace", "workload")
        cost = cost_lines(find_charges(database, Scope(), columns), columns)
        with database.transaction(write=False) as connection:
            goodput = report_of(
                read_groups(connection, (0, MAX_TIME_MS), columns, {}), columns, prices.currency
            )
        print_cost(console, *cost, "Workload", goodput=(goodput, goodput.lines))
    for line in sending:
        console.print(line)
    console.print(
        "\nCheckpoints, power capping and start-up memory steps were in there too; they are not faults."
    )


def _harmless(settings: NotifySettings, webhook: str | None, slack: str | None) -> NotifySettings:
    """Settings under which the simulated fleet reaches nobody whom the flags don't name."""
    if settings.shadow:
        # Shadow mode still pings, which would tell the real monitor that the real service is alive.
        return replace(settings, heartbeat_url="", digest_at="")
    return NotifySettings(
        webhook_url=webhook or "",
        webhook_secret=settings.webhook_secret,
        slack_webhook_url=slack or "",
        timeout_s=settings.timeout_s,
        detectors_url=settings.detectors_url,
        digest_at="",
    )


async def _play_and_send(
    play: Callable[[threading.Event], None], database: Database, routes: Routes
) -> list[str]:
    interrupted = threading.Event()
    async with open_notifier(database, routes) as notifier:
        async with notifier.in_background():
            try:
                await asyncio.to_thread(play, interrupted)
            finally:
                interrupted.set()
        await notifier.drain()
    return _sent(notifier, database)


def _sent(notifier: Notifier, database: Database) -> list[str]:
    """What became of the alerts, for each channel."""
    sent = {each.name: each.sent for each in notifier.senders}
    return [
        f"Sent {counted(sent[each.name], 'message')} to {each.name}."
        + f" {each.waiting + each.refused:,} failed: {each.last_error}." * bool(each.waiting + each.refused)
        for each in channel_health(database)
    ]


def _play(
    runner: ClusterRunner,
    prices: Prices,
    console: Console,
    seconds: float,
    fleet: Simulation,
    stop: threading.Event,
) -> None:
    start_ms, length_ms = fleet.spec.start_ms, HOURS * HOUR_MS
    began_s, shown_ms = time.monotonic(), start_ms
    feed = terminal.IncidentFeed(console, prices)
    for record in fleet.records():
        if record.time_ms > shown_ms:
            for change in runner.commit(only_if_output=True):
                feed.show(change)
            shown_ms = record.time_ms
            if stop.wait(max(began_s + seconds * (shown_ms - start_ms) / length_ms - time.monotonic(), 0)):
                return
        runner.feed_record(record)
    for change in runner.commit(checkpoint=True):
        feed.show(change)


def _remove_earlier_demo(file: Path) -> None:
    try:
        if not file.exists() or not file.stat().st_size:
            return
        ours = unused = False
        with suppress(UserError), closing(Database(f"sqlite:///{file}")) as database:
            ours = set(cluster_names(database)) <= {_CLUSTER, *(site.cluster for site in DEMO_CLUSTERS)}
            unused = ours and database.try_journal("DELETE")
        if not ours:
            raise UserError(f"{file} exists and is not a demo's database; pass another --output")
        if not unused:
            raise UserError(f"{file} is in use, perhaps by another demo; stop that, or pass another --output")
        file.unlink()
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from error
