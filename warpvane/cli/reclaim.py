"""`reclaim` and `reclaim log`."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import asdict

from collectors.cluster.api import Api, ApiError
from schemas.errors import UserError
from schemas.store import StoreUnavailableError
from sinks.database import Database
from sinks.queries import cluster_names
from sinks.reclaim_log import OvertakenError, find_entries
from warpvane.cli.options import (
    ConfigOption,
    ContextOption,
    DatabaseOption,
    JsonOption,
    KubeconfigOption,
    ListenOption,
    SinceOption,
    UntilOption,
    print_json,
    settings_from,
    warn,
)
from warpvane.cli.queries import Cluster, reading
from warpvane.cli.running import log_to_stderr, stop_on_signal
from warpvane.configuration.layers import KeyPath
from warpvane.monitoring.probe import PlainProbe, monitored
from warpvane.names import only_cluster
from warpvane.reclaim.passes import Reclaimer
from warpvane.reclaim.report import print_entries, print_plan
from warpvane.reports import new_console
from warpvane.settings import Settings

logger = logging.getLogger(__name__)

reclaim = typer.Typer()


@reclaim.callback(invoke_without_command=True)
def plan_or_apply(
    typer_context: typer.Context,
    apply: Annotated[
        bool, typer.Option("--apply", help="Warn owners, and act on warnings that are due.")
    ] = False,
    every: Annotated[
        int | None, typer.Option(min=10, max=600, metavar="SECONDS", help="With --apply, keep running.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: collect.cluster, or the database's only one.")
    ] = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    listen: ListenOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Plan which idle work to evict for waiting work of higher priority.

    It changes nothing without --apply.

    Example: warpvane reclaim --cluster prod  # Only show the plan
    Example: warpvane reclaim --cluster prod --apply --every 60  # Keep acting on it, as reclaim.account
    """
    if typer_context.invoked_subcommand:
        if apply or every:
            raise UserError("`reclaim log` takes neither --apply nor --every")
        typer_context.obj = config, database, cluster, as_json
        return
    if every and (as_json or not apply):
        raise UserError("--every needs --apply, and logs its steps in place of --json")
    flags: dict[KeyPath, object] = {
        ("kubernetes", "kubeconfig"): kubeconfig,
        ("kubernetes", "context"): context,
    }
    settings = settings_from(config, database=database, listen=listen, more=flags)
    with closing(Database(settings.database.url)) as opened:
        opened.check_schema()
        name = only_cluster(cluster, settings.collect.cluster, cluster_names(opened))
        api = Api(settings.kubernetes, Path(settings.collect.service_account_dir))
        reclaimer = Reclaimer(opened, api, name, settings)
        try:
            if every:
                reclaimer.check_account()
                log_to_stderr(settings.service.log_format)
                asyncio.run(_keep_applying(reclaimer, every, settings))
            else:
                _once(reclaimer, apply, as_json)
        except (ApiError, OvertakenError) as error:
            raise UserError(str(error)) from error


def _once(reclaimer: Reclaimer, apply: bool, as_json: bool) -> None:
    console = new_console()
    try:
        plan = reclaimer.apply() if apply else reclaimer.plan()
    finally:
        if reclaimer.done and not as_json:
            print_entries(console, reclaimer.done)
            console.print()
    if as_json:
        print_json(asdict(plan) | {"done": reclaimer.done})
    else:
        print_plan(console, plan)


async def _keep_applying(reclaimer: Reclaimer, every_s: int, settings: Settings) -> None:
    """A signal waits for the pass under way, so that no gang is left half evicted."""
    stop = stop_on_signal()
    problem: str | None = "it is starting"
    async with monitored(settings.service, PlainProbe(lambda: problem)):
        while not stop.is_set():
            next_s, before, problem_now = time.monotonic() + every_s, problem, None
            try:
                await asyncio.to_thread(reclaimer.apply)
            except OvertakenError as error:
                logger.info("%s", error)
            except (ApiError, StoreUnavailableError, UserError) as error:
                problem_now = str(error)
            for entry in reclaimer.done:
                logger.info("%s %s: %s", entry.action.id, entry.step, entry.summary)
            reclaimer.done.clear()
            if (problem := problem_now) != before:
                logger.log(
                    logging.WARNING if problem else logging.INFO, "%s", problem or "reclaim is at work"
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), max(next_s - time.monotonic(), 1))


@reclaim.command()
def log(
    typer_context: typer.Context,
    cluster: Cluster = None,
    since: SinceOption = None,
    until: UntilOption = None,
    limit: Annotated[
        int, typer.Option(min=1, max=100_000, help="The most to show; the newest are kept.")
    ] = 200,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List every warning, eviction, cordon and withdrawal.

    Example: warpvane reclaim log --since 7d
    """
    outer_config, outer_database, outer_cluster, outer_json = typer_context.obj
    place = config or outer_config, database or outer_database, cluster or outer_cluster
    with reading(*place, since, until) as (opened, scope):
        entries = find_entries(opened, scope, limit + 1)
    if len(entries) > limit:
        warn(f"showing the newest {limit:,}; raise --limit for more")
    if as_json or outer_json:
        print_json({"entries": entries[-limit:]})
    elif entries:
        print_entries(new_console(), entries[-limit:], with_cluster=not scope.cluster)
    else:
        print("Nothing is in the log.")
