"""`collect`: the node agent. Nothing here may import numpy or SQLAlchemy, since it runs on every node."""

import asyncio
from functools import partial
from typing import Any, get_args, get_type_hints

from collectors.publishing.spool import Spool
from schemas.events import RELAY_RUN_PREFIX
from schemas.text import digest
from warpvane.cli.shared.collectors import (
    Cluster,
    DcgmUrl,
    Duration,
    Interval,
    KernelLog,
    Node,
    Output,
    StateDir,
    collect_flags,
    open_destination,
    open_spool,
    run_agent,
)
from warpvane.cli.shared.options import ConfigOption, KafkaOption, ListenOption, common_settings_from
from warpvane.cli.shared.prometheus_options import (
    CaFile,
    CountersOnly,
    LiveUrl,
    Match,
    PasswordFile,
    SourceFlags,
    Tenant,
    TokenFile,
    User,
    check_flags,
)
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.services.monitoring.monitored import monitored
from warpvane.settings.common import CommonSettings


def collect(
    cluster: Cluster = None,
    kafka: KafkaOption = None,
    output: Output = None,
    dcgm_url: DcgmUrl = None,
    node: Node = None,
    interval: Interval = None,
    kernel_log: KernelLog = None,
    state_dir: StateDir = None,
    prometheus: LiveUrl = None,
    match: Match = None,
    token_file: TokenFile = None,
    user: User = None,
    password_file: PasswordFile = None,
    tenant: Tenant = None,
    ca_file: CaFile = None,
    counters_only: CountersOnly = False,
    duration: Duration = None,
    listen: ListenOption = None,
    config: ConfigOption = None,
) -> None:
    """Run the node agent: GPU samples, Xids and who holds each GPU.

    SIGUSR1 makes it let go of the driver for ten minutes, and SIGUSR2 ends that early.

    Example: warpvane collect --cluster prod --kafka kafka:9092  # Read the driver, and send to Kafka
    Example: warpvane collect --dcgm-url http://127.0.0.1:9400 --output node.jsonl  # No privileges or Kafka
    Example: warpvane collect --prometheus http://prometheus:9090 --kafka kafka:9092  # The whole fleet
    """
    flags = collect_flags(
        cluster=cluster,
        dcgm_url=dcgm_url,
        node=node,
        interval_s=interval,
        kernel_log=kernel_log,
        state_dir=state_dir,
    )
    source = SourceFlags(match, token_file, user, password_file, tenant, ca_file)
    settings = common_settings_from(
        config, kafka=kafka, listen=listen, more=flags | source.as_settings(prometheus)
    )
    for_node = {"dcgm_url": dcgm_url, "node": node, "interval": interval, "kernel_log": kernel_log}
    check_flags(
        prometheus, {**source._asdict(), "counters_only": counters_only}, {**for_node, "output": output}
    )
    log_to_stderr(settings.service.log_format)
    # Not by the setting: a file that the nodes share with `watch` would make each of them read the fleet.
    if prometheus:
        asyncio.run(_relay(settings, duration, counters_only))
        return
    destination = open_destination(settings, output)
    # Each destination has its own spool and place in the log, so a trial run takes nothing from the real one.
    name = f"file-{digest(str(output.absolute()))}" if output else f"cluster-{settings.collect.cluster}"

    async def work() -> None:
        await run_agent(settings.collect, settings.service, name, destination, stop_on_signal(duration))

    asyncio.run(work())


async def _relay(settings: CommonSettings, duration_s: float | None, counters_only: bool) -> None:
    # These load numpy. A relay runs once for a fleet, and on no GPU node.
    from collectors.prometheus.api import PrometheusApi
    from collectors.prometheus.follower import Pace
    from warpvane.services.relay import Relay

    def spool_of(cluster: str) -> Spool:
        name = "counters" if counters_only else "prometheus"
        return open_spool(settings.collect, f"{name}-{cluster}" if cluster else name, RELAY_RUN_PREFIX)

    with PrometheusApi(settings.prometheus) as api:
        relay = Relay(
            api, settings, spool_of, partial(open_destination, settings, None), Pace(), counters_only
        )
        async with monitored(settings.service, relay):
            await relay.run(stop_on_signal(duration_s))


def plain_options(arguments: list[str]) -> dict[str, Any] | None:
    """`collect`'s options, or None for help, mistakes and repeatable flags, which are left to Typer.

    Typer's own parsing loads pydantic, and the collector would carry those 9 MiB for as long as it runs.
    """
    types = get_type_hints(collect)
    flags = {
        f"--{name.replace('_', '-')}": name
        for name in types
        if name not in ("return", "match", "counters_only")
    }
    options, words = {}, iter(arguments)
    try:
        for word in words:
            flag, equals, text = word.partition("=")
            name = flags[flag]
            options[name] = get_args(types[name])[0](text if equals else next(words))
    except (KeyError, ValueError, StopIteration):
        return None
    return options if options.get("duration", 0) >= 0 else None
