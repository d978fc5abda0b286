"""`collect`: the node agent. Nothing here may import numpy or SQLAlchemy, since it runs on every node."""

import asyncio
from typing import Any, get_args, get_type_hints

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
    collector_settings,
    open_destination,
    run_agent,
)
from warpvane.cli.shared.options import ConfigOption, KafkaOption, ListenOption
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal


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
    settings = collector_settings(config, kafka, listen, flags)
    log_to_stderr(settings.service.log_format)
    destination = open_destination(settings, output)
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
