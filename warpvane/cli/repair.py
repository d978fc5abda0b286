"""`repair` and `repair log`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from collectors.cluster.api import Api
from schemas.cluster import is_slurm
from sinks.database.connection import Database
from sinks.database.queries import Scope, cluster_names, find_objects
from sinks.database.repair_log import REPAIR_LOG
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
    ClusterOption,
    ConfigOption,
    ContextOption,
    DatabaseOption,
    JsonOption,
    KubeconfigOption,
    ListenOption,
    SinceOption,
    UntilOption,
    settings_from,
)
from warpvane.control.repair.kubernetes import Kubernetes
from warpvane.control.repair.repairer import Repairer
from warpvane.control.repair.report import print_plan
from warpvane.control.repair.slurm import Slurm
from warpvane.names import only_cluster
from warpvane.settings.all import Settings

repair = typer.Typer()


def _scheduler_of(database: Database, cluster: str, settings: Settings) -> Kubernetes | Slurm:
    objects = find_objects(database, Scope(cluster)).get(cluster)
    if is_slurm(objects) if objects else settings.slurm.enabled:
        return Slurm(settings.repair)
    return Kubernetes(Api(settings.kubernetes, Path(settings.collect.service_account_dir)), settings)


@repair.callback(invoke_without_command=True)
def plan_or_apply(
    typer_context: typer.Context,
    apply: Annotated[
        bool, typer.Option("--apply", help="Take broken nodes out, and take each repair further.")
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
    """Plan which broken nodes to drain, have repaired, check and return to service.

    It changes nothing without --apply, and works on Kubernetes and on Slurm. Without --every, --apply takes
    every step that is due and exits. JSON has `repairs`, `under_way`, `spared` and `done`. The exit status is
    2 when the data is stale, a right is missing or another repairer has got ahead.

    Example: warpvane repair --cluster prod  # Only show the plan
    Example: warpvane repair --cluster prod --apply --every 60  # Keep acting on it
    """
    outer = Outer(config, database, cluster, kubeconfig, context, as_json)
    if defers_to_subcommand(typer_context, "repair", outer, apply, every):
        return
    settings = settings_from(
        config, database=database, listen=listen, more=kubernetes_flags(kubeconfig, context)
    )
    with closing(Database(settings.database.url)) as opened:
        opened.check_schema()
        name = only_cluster(cluster, settings.collect.cluster, cluster_names(opened))
        repairer = Repairer(opened, _scheduler_of(opened, name, settings), name, settings)
        run_controller(repairer, print_plan, settings, apply, every, as_json)


@repair.command()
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
    """List every step of every repair.

    Example: warpvane repair log --since 7d
    """
    outer: Outer = typer_context.obj
    print_log(REPAIR_LOG, outer.under(config, database, cluster, as_json), since, until, limit)
