"""`extender`: the service that kube-scheduler asks for scores."""

import asyncio
from contextlib import closing, suppress
from typing import Annotated

import typer

from sinks.database.connection import Database
from sinks.database.queries import cluster_names
from warpvane.cli.shared.options import ConfigOption, DatabaseOption, settings_from
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.control.extender.route import PATH, Extender
from warpvane.names import only_cluster
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.probe import ServiceSettings


def extender(
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT", help="Where to serve; a port alone is on loopback (extender.listen)."
        ),
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: collect.cluster, or the database's only one.")
    ] = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Score nodes for kube-scheduler, by their GPUs' health and real use.

    Example: warpvane extender --cluster prod --listen 9480
    """
    settings = settings_from(config, database=database, more={("extender", "listen"): listen})

    async def serve(route: Extender) -> None:
        stop = stop_on_signal()
        async with monitored(ServiceSettings(settings.extender.listen), route, {PATH: route.prioritize}):
            while not stop.is_set():
                await asyncio.to_thread(route.refresh)
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), settings.extender.refresh_s)

    with closing(Database(settings.database.url)) as opened:
        opened.check_schema()
        name = only_cluster(cluster, settings.collect.cluster, cluster_names(opened))
        log_to_stderr(settings.service.log_format)
        asyncio.run(serve(Extender(opened, name, settings.extender.fresh_s)))
