"""The options and start-up of the commands that collect. Nothing here may import numpy or SQLAlchemy."""

import asyncio
import logging
import os
import signal
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from collectors.agent import Agent, boot_id, node_name
from collectors.publishing.json_lines import FileDestination
from collectors.publishing.sender import Destination, publish
from collectors.publishing.spool import Spool
from collectors.settings import CollectSettings
from warpvane.services.monitoring.collectors import AgentProbe
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.probe import ServiceSettings
from warpvane.settings.common import CommonSettings
from warpvane.settings.layers import KeyPath

logger = logging.getLogger(__name__)
Cluster = Annotated[str | None, typer.Option(metavar="NAME", help="The cluster's name (collect.cluster).")]
Output = Annotated[
    Path | None,
    typer.Option(metavar="FILE", readable=False, help="Append JSON Lines here, and use no Kafka."),
]
Node = Annotated[
    str | None, typer.Option(metavar="NAME", help="The node's name (collect.node). Default: the host name.")
]
DcgmUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Read this dcgm-exporter, or AMD's exporter (collect.dcgm_url)."),
]
Interval = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="The time between samples (collect.interval_s).")
]
KernelLog = Annotated[
    str | None, typer.Option(metavar="FILE", help="/dev/kmsg, or a log to follow (collect.kernel_log).")
]
StateDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="Where the spool lives (collect.state_dir).")
]
Duration = Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="Stop after this long.")]


def collect_flags(**flags: object) -> dict[KeyPath, object]:
    return {("collect", name): value for name, value in flags.items()}


def open_spool(settings: CollectSettings, name: str, run_prefix: str = "") -> Spool:
    path = _state_dir(settings) / f"{name}.spool"
    return Spool(path, settings.spool_mib << 20, boot_id(settings), run_prefix)


async def run_agent(
    settings: CollectSettings,
    service: ServiceSettings,
    spool_name: str,
    destination: Destination,
    stop: asyncio.Event,
) -> None:
    with closing(open_spool(settings, spool_name)) as spool:
        agent = Agent(settings, spool, destination)
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, agent.release)
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, agent.take_back)
        source = "its exporter" if settings.dcgm_url else "NVML"
        logger.info("collecting on %s from %s, every %g s", node_name(settings), source, settings.interval_s)
        async with monitored(service, AgentProbe(spool, agent, settings.interval_s)):
            await publish(spool, destination, agent.run(stop))


def open_destination(settings: CommonSettings, output: Path | None, cluster: str = "") -> Destination:
    if output:
        return FileDestination(output)
    from collectors.publishing.kafka import KafkaDestination

    return KafkaDestination(settings.kafka, cluster or settings.collect.cluster, settings.collect.batch_s)


def _state_dir(settings: CollectSettings) -> Path:
    if settings.state_dir:
        return Path(settings.state_dir)
    if state_home := os.environ.get("XDG_STATE_HOME"):
        return Path(state_home, "warpvane")
    return Path("/var/lib/warpvane") if os.geteuid() == 0 else Path("~/.local/state/warpvane").expanduser()
