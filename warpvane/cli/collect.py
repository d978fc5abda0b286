"""`collect` and `collect-cluster`. Nothing here may import numpy or SQLAlchemy: it runs on every node."""

import asyncio
import logging
import os
import signal
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, get_args, get_type_hints

import typer

from collectors.agent import Agent, boot_id, node_name
from collectors.publishing.json_lines import FileDestination
from collectors.publishing.sender import Destination, publish
from collectors.publishing.spool import Spool
from collectors.settings import CollectSettings
from schemas.text import digest
from warpvane.cli.shared.options import (
    ConfigOption,
    ContextOption,
    KafkaOption,
    KubeconfigOption,
    ListenOption,
)
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.services.monitoring.collectors import AgentProbe, SpoolProbe
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.probe import ServiceSettings
from warpvane.settings.common import CommonSettings
from warpvane.settings.layers import KeyPath, load

logger = logging.getLogger(__name__)

_CLUSTER_SPOOL_BYTES = 1 << 30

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
    typer.Option(metavar="URL", help="Read this dcgm-exporter instead of NVML (collect.dcgm_url)."),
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


def collect(
    cluster: Cluster = None,
    kafka: KafkaOption = None,
    output: Output = None,
    dcgm_url: DcgmUrl = None,
    node: Node = None,
    interval: Interval = None,
    kernel_log: KernelLog = None,
    state_dir: StateDir = None,
    duration: Duration = None,
    listen: ListenOption = None,
    config: ConfigOption = None,
) -> None:
    """Run the node agent: GPU samples, Xids and who holds each GPU.

    SIGUSR1 makes it let go of the driver for ten minutes, and SIGUSR2 ends that early.

    Example: warpvane collect --cluster prod --kafka kafka:9092  # Read the driver, and send to Kafka
    Example: warpvane collect --dcgm-url http://127.0.0.1:9400 --output node.jsonl  # No privileges or Kafka
    """
    flags = collect_flags(
        cluster=cluster,
        dcgm_url=dcgm_url,
        node=node,
        interval_s=interval,
        kernel_log=kernel_log,
        state_dir=state_dir,
    )
    settings = _settings(config, kafka, listen, flags)
    log_to_stderr(settings.service.log_format)
    destination = _destination(settings, output)
    # Each destination has its own spool and place in the log, so a trial run takes nothing from the real one.
    name = f"file-{digest(str(output.absolute()))}" if output else f"cluster-{settings.collect.cluster}"

    async def work() -> None:
        await run_agent(settings.collect, settings.service, name, destination, stop_on_signal(duration))

    asyncio.run(work())


def plain_options(arguments: list[str]) -> dict[str, Any] | None:
    """`collect`'s options, or None for help and for mistakes, which are Typer's to explain.

    Typer's own parsing loads pydantic, and the collector would carry those 9 MiB for as long as it runs.
    """
    types = get_type_hints(collect)
    flags = {f"--{name.replace('_', '-')}": name for name in types if name != "return"}
    options, words = {}, iter(arguments)
    try:
        for word in words:
            flag, equals, text = word.partition("=")
            name = flags[flag]
            options[name] = get_args(types[name])[0](text if equals else next(words))
    except (KeyError, ValueError, StopIteration):
        return None
    return options if options.get("duration", 0) >= 0 else None


async def run_agent(
    settings: CollectSettings,
    service: ServiceSettings,
    spool_name: str,
    destination: Destination,
    stop: asyncio.Event,
) -> None:
    path = _state_dir(settings) / f"{spool_name}.spool"
    with closing(Spool(path, settings.spool_mib << 20, boot_id(settings))) as spool:
        agent = Agent(settings, spool, destination)
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, agent.release)
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, agent.take_back)
        source = "dcgm-exporter" if settings.dcgm_url else "NVML"
        logger.info("collecting on %s from %s, every %g s", node_name(settings), source, settings.interval_s)
        async with monitored(service, AgentProbe(spool, agent, settings.interval_s)):
            await publish(spool, destination, agent.run(stop))


def collect_cluster(
    cluster: Cluster = None,
    kafka: KafkaOption = None,
    output: Output = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    duration: Duration = None,
    listen: ListenOption = None,
    config: ConfigOption = None,
) -> None:
    """Run the Kubernetes watcher: owners, waiting work and nodes.

    Example: warpvane collect-cluster --cluster prod --kafka kafka:9092  # One for each cluster
    Example: warpvane collect-cluster --output cluster.jsonl --duration 30  # See what it would send
    """
    from collectors.cluster.watcher import ClusterWatcher

    flags = collect_flags(cluster=cluster) | {
        ("kubernetes", "kubeconfig"): kubeconfig,
        ("kubernetes", "context"): context,
    }
    settings = _settings(config, kafka, listen, flags)
    log_to_stderr(settings.service.log_format)

    async def work() -> None:
        with closing(Spool(None, _CLUSTER_SPOOL_BYTES, "")) as spool:
            watcher = ClusterWatcher(settings.kubernetes, Path(settings.collect.service_account_dir), spool)
            destination, stop = _destination(settings, output), stop_on_signal(duration)
            async with monitored(settings.service, SpoolProbe(spool, watcher.problem)):
                await publish(spool, destination, watcher.run(stop))

    asyncio.run(work())


def _settings(
    config: Path | None, kafka: str | None, listen: str | None, flags: dict[KeyPath, object]
) -> CommonSettings:
    addresses: dict[KeyPath, object] = {("kafka", "bootstrap_servers"): kafka, ("service", "listen"): listen}
    return load(CommonSettings, config, os.environ, {**addresses, **flags}, unread="detection")


def _destination(settings: CommonSettings, output: Path | None) -> Destination:
    if output:
        return FileDestination(output)
    from collectors.publishing.kafka import KafkaDestination

    return KafkaDestination(settings.kafka, settings.collect.cluster)


def _state_dir(settings: CollectSettings) -> Path:
    if settings.state_dir:
        return Path(settings.state_dir)
    if state_home := os.environ.get("XDG_STATE_HOME"):
        return Path(state_home, "warpvane")
    return Path("/var/lib/warpvane") if os.geteuid() == 0 else Path("~/.local/state/warpvane").expanduser()
