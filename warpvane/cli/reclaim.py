"""`reclaim`, `reclaim evict` and `reclaim log`."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from msgspec.structs import asdict

from collectors.cluster.api import Api, ApiError
from schemas.errors import UserError
from schemas.store import StoreUnavailableError
from sinks.database.connection import Database
from sinks.database.queries import cluster_names
from sinks.database.reclaim_log import OvertakenError, find_entries
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ByOption,
    ClusterOption,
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
    who,
)
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.control.actions.service import Actions, Request
from warpvane.control.actions.targets import Address, find_target
from warpvane.control.reclaim.reclaimer import Reclaimer
from warpvane.control.reclaim.report import print_entries, print_plan
from warpvane.names import only_cluster
from warpvane.reports.terminal import new_console
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.probe import PlainProbe
from warpvane.settings.all import Settings
from warpvane.settings.layers import KeyPath

logger = logging.getLogger(__name__)

reclaim = typer.Typer()

OneCluster = Annotated[
    str | None,
    typer.Option("--cluster", metavar="NAME", help="Default: collect.cluster, or the database's only one."),
]


class _Outer(NamedTuple):
    """The options that came before a subcommand's name."""

    config: Path | None
    database: str | None
    cluster: str | None
    kubeconfig: str | None
    context: str | None
    as_json: bool


def _kubernetes_flags(kubeconfig: str | None, context: str | None) -> dict[KeyPath, object]:
    return {("kubernetes", "kubeconfig"): kubeconfig, ("kubernetes", "context"): context}


@contextmanager
def _connected(settings: Settings, cluster: str | None) -> Iterator[tuple[Database, str, Api]]:
    with closing(Database(settings.database.url)) as opened:
        opened.check_schema()
        name = only_cluster(cluster, settings.collect.cluster, cluster_names(opened))
        yield opened, name, Api(settings.kubernetes, Path(settings.collect.service_account_dir))


@reclaim.callback(invoke_without_command=True)
def plan_or_apply(
    typer_context: typer.Context,
    apply: Annotated[
        bool, typer.Option("--apply", help="Warn owners, and act on warnings that are due.")
    ] = False,
    every: Annotated[
        int | None, typer.Option(min=10, max=600, metavar="SECONDS", help="With --apply, keep running.")
    ] = None,
    cluster: OneCluster = None,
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
            raise UserError(f"`reclaim {typer_context.invoked_subcommand}` takes neither --apply nor --every")
        typer_context.obj = _Outer(config, database, cluster, kubeconfig, context, as_json)
        return
    if every and (as_json or not apply):
        raise UserError("--every needs --apply, and logs its steps in place of --json")
    settings = settings_from(
        config, database=database, listen=listen, more=_kubernetes_flags(kubeconfig, context)
    )
    with _connected(settings, cluster) as (opened, name, api):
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
def evict(
    typer_context: typer.Context,
    pod: Annotated[str, typer.Argument(metavar="NAMESPACE/POD", help="The pod to evict.")],
    uid: Annotated[
        str | None, typer.Option("--uid", metavar="UID", help="Only if the pod still has this UID.")
    ] = None,
    cluster: OneCluster = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    by: ByOption = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Evict a pod and its gang now, if all are unused and none is protected.

    Its owner gets no warning first. It uses your own Kubernetes credentials, and is audited.

    Example: warpvane reclaim evict vision/notebook --cluster prod
    """
    namespace, _, name = pod.partition("/")
    if not (namespace and name):
        raise UserError(f"{pod!r} must be a namespace and a pod, as in vision/notebook")
    outer: _Outer = typer_context.obj
    kubernetes_flags = _kubernetes_flags(kubeconfig or outer.kubeconfig, context or outer.context)
    settings = settings_from(
        config or outer.config, database=database or outer.database, more=kubernetes_flags
    )
    with _connected(settings, cluster or outer.cluster) as (opened, cluster, api):
        address = Address(cluster, "pod", namespace, name)
        request = Request(who(by), True, address, find_target(opened, address))
        actions = Actions(opened, settings, {cluster: api})
        done = actions.change(request, "reclaim", uid or request.found().start.uid, value="", confirm=name)
    if outer.as_json:
        print_json({"message": done})
    else:
        print(done)


@reclaim.command()
def log(
    typer_context: typer.Context,
    cluster: ClusterOption = None,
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
    outer: _Outer = typer_context.obj
    place = config or outer.config, database or outer.database, cluster or outer.cluster
    with open_database(*place, since, until) as (opened, scope):
        entries = find_entries(opened, scope, limit + 1)
    if len(entries) > limit:
        warn(f"showing the newest {limit:,}; raise --limit for more")
    if as_json or outer.as_json:
        print_json({"entries": entries[-limit:]})
    elif entries:
        print_entries(new_console(), entries[-limit:], with_cluster=not scope.cluster)
    else:
        print("Nothing is in the log.")
