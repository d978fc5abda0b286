"""`replay`: publishes recorded files to Kafka with their own times."""

import asyncio
import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from schemas.text import counted
from warpvane.cli.shared.options import ConfigOption, KafkaOption, common_settings_from
from warpvane.cli.shared.progress import with_progress
from warpvane.cli.shared.recordings import (
    FILES_HELP,
    BootTime,
    Columns,
    DateOrder,
    GpuModel,
    Interval,
    Node,
    Timezone,
    read_files,
    read_options,
)

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", readable=False, help=FILES_HELP)]


def replay(
    files: Files,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The cluster to make. Default: replay-<first file's name>."),
    ] = None,
    kafka: KafkaOption = None,
    timezone: Timezone = "UTC",
    columns: Columns = "",
    interval: Interval = None,
    node: Node = None,
    gpu_model: GpuModel = None,
    boot_time: BootTime = None,
    config: ConfigOption = None,
    date_order: DateOrder = None,
) -> None:
    """Publish recorded files to Kafka with their own times.

    Example: warpvane replay gpus.csv dmesg.log --kafka 127.0.0.1:9092
    """
    from collectors.recordings.replay import publish_recording

    settings = common_settings_from(config, kafka=kafka)
    cluster = cluster or "-".join(["replay", *re.findall("[a-z0-9]+", files[0].stem.lower())])[:63]
    topic = settings.kafka.telemetry_topic(cluster)
    options = read_options(timezone, columns, interval, node, gpu_model, boot_time, date_order)
    recording = read_files(files, options)
    with closing(with_progress("Publishing", recording.records(), recording.span_ms)) as records:
        sent = asyncio.run(publish_recording(settings.kafka, cluster, recording.collector_run, records))
    if sent:
        print(f"Published {counted(sent, 'message')} to {topic}, as cluster {cluster}.")
    else:
        print(f"{topic} already holds this recording, so nothing was sent.")
