"""`reclaim`, `reclaim evict` and `reclaim log`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from collectors.cluster.api import Api
from schemas.errors import UserError
from sinks.database.connection import Database
from sinks.database.queries import cluster_names
from sinks.database.reclaim_log import RECLAIM_LOG
from warpvane.cli.shared.controllers import (
    EveryOption,
    LimitOption,
    OneCluster,
    Outer,
    defers_to_subcommand,
    kubernetes_flags,
    print_log,
    run_controller,
)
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
    who,
)
from warpvane.control.actions.service import Actions, Request
from warpvane.control.actions.targets import Address, find_target
from warpvane.control.reclaim.reclaimer import Reclaimer
from warpvane.control.reclaim.report import print_plan
from warpvane.names import only_cluster
from warpvane.settings.all import Settings

reclaim = typer.Typer()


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
    every: EveryOption = None,
    cluster: OneCluster = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    listen: ListenOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Plan which idle work to evict for waiting work of higher priority.

    It changes nothing without --apply. Without --every, --apply makes one pass, so it takes a later one to
    evict. JSON has `evictions`, `cordons`, `under_way`, `unserved`, `spared` and `done`. The exit status is 2
    when the data is stale, a right is missing or another reclaimer has got ahead.

    Example: warpvane reclaim --cluster prod  # Only show the plan
    Example: warpvane reclaim --cluster prod --apply --every 60  # Keep acting on it, as reclaim.account
    """
    outer = Outer(config, database, cluster, kubeconfig, context, as_json)
    if defers_to_subcommand(typer_context, "reclaim", outer, apply, every):
        return
    settings = settings_from(
        config, database=database, listen=listen, more=kubernetes_flags(kubeconfig, context)
    )
    with _connected(settings, cluster) as (opened, name, api):
        run_controller(Reclaimer(opened, api, name, settings), print_plan, settings, apply, every, as_json)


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
    outer: Outer = typer_context.obj
    flags = kubernetes_flags(kubeconfig or outer.kubeconfig, context or outer.context)
    settings = settings_from(config or outer.config, database=database or outer.database, more=flags)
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
    limit: LimitOption = 200,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List every warning, eviction, cordon and withdrawal.

    Example: warpvane reclaim log --since 7d
    """
    outer: Outer = typer_context.obj
    print_log(RECLAIM_LOG, outer.under(config, database, cluster, as_json), since, until, limit)
