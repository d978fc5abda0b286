"""`analyze` and `replay`: the commands that read recorded files."""

import asyncio
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import Recording
from schemas.clock import to_ms
from schemas.errors import UserError
from schemas.incidents import Severity
from schemas.kafka import check_cluster_name
from schemas.text import clean_name, counted
from warpvane import analysis, reports
from warpvane.cli.options import (
    ConfigOption,
    JsonOption,
    KafkaOption,
    PriceOption,
    parse_moment,
    print_json,
    settings_from,
    warn,
)
from warpvane.progress import Meter, with_progress

DEFAULT_CLUSTER = "recording"

Files = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE...", readable=False, help="Tables of GPU readings and kernel logs, in any mix."
    ),
]
Timezone = Annotated[
    str, typer.Option(metavar="ZONE", help="The zone of times that name none, as in Europe/Paris.")
]
Columns = Annotated[
    str,
    typer.Option(
        metavar="A,B,C",
        help="The columns of a table with no header, or OLD=NEW to rename some.",
        show_default=False,
    ),
]
Interval = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="The time between rows that have none.")
]
Node = Annotated[str | None, typer.Option(metavar="NAME", help="The node of files that name no host.")]
GpuModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model of GPUs that name none, for prices.")
]
BootTime = Annotated[
    str | None, typer.Option(metavar="TIME", help="When the node booted, for dmesg with no dates.")
]


def analyze(
    files: Files,
    as_json: JsonOption = False,
    fail_on: Annotated[
        Severity | None,
        typer.Option(case_sensitive=False, help="Exit 1 if an incident reached this severity."),
    ] = None,
    timezone: Timezone = "UTC",
    columns: Columns = "",
    interval: Interval = None,
    node: Node = None,
    gpu_model: GpuModel = None,
    boot_time: BootTime = None,
    price: PriceOption = None,
    cluster: Annotated[
        str, typer.Option(metavar="NAME", help="The cluster name, for ids and overrides.")
    ] = DEFAULT_CLUSTER,
    config: ConfigOption = None,
) -> None:
    """Report the incidents and cost in recorded files.

    Example: warpvane analyze gpus.csv dmesg.log --gpu-model H100
    """
    settings = settings_from(config, prices=price)
    check_cluster_name(cluster)
    recording = read_files(files, read_options(timezone, columns, interval, node, gpu_model, boot_time))
    records = with_progress("Judging", recording.records(), recording.span_ms)
    result, dropped = analysis.analyze(recording, records, cluster, settings)
    for reason, count in dropped.items():
        effect = "counted once" if reason == "repeated" else "not judged"
        warn(f"{counted(count, 'message')} {effect}: {reason}")
    if as_json:
        print_json(result)
    else:
        reports.print_analysis(reports.new_console(), result, recording.span_ms)
    if fail_on and any(incident.severity.rank >= fail_on.rank for incident in result.incidents):
        raise typer.Exit(1)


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
) -> None:
    """Publish recorded files to Kafka with their own times.

    Example: warpvane replay gpus.csv dmesg.log --kafka 127.0.0.1:9092
    """
    from collectors.replay import publish_recording

    settings = settings_from(config, kafka=kafka)
    cluster = cluster or "-".join(["replay", *re.findall("[a-z0-9]+", files[0].stem.lower())])[:63]
    topic = settings.kafka.telemetry_topic(cluster)
    recording = read_files(files, read_options(timezone, columns, interval, node, gpu_model, boot_time))
    with closing(with_progress("Publishing", recording.records(), recording.span_ms)) as records:
        sent = asyncio.run(publish_recording(settings.kafka, cluster, recording.collector_run, records))
    if sent:
        print(f"Published {counted(sent, 'message')} to {topic}, as cluster {cluster}.")
    else:
        print(f"{topic} already holds this recording, so nothing was sent.")


def read_options(
    timezone: str,
    columns: str,
    interval_s: float | None,
    node: str | None,
    gpu_model: str | None,
    boot_time: str | None,
) -> ReadOptions:
    try:
        zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UserError(f"--timezone {timezone!r} is not a zone name such as UTC or Europe/Paris") from None
    if interval_s is not None and not 0.001 <= interval_s <= 3600:
        raise UserError("--interval must be from 0.001 to 3600 seconds")
    return ReadOptions(
        zone,
        tuple(name.strip() for name in columns.split(",")) if columns else (),
        interval_s,
        clean_name(node) if node else None,
        clean_name(gpu_model) if gpu_model else None,
        to_ms(parse_moment(boot_time, "--boot-time", zone)) if boot_time else None,
    )


def read_files(files: list[Path], options: ReadOptions) -> Recording:
    """Warnings wait until the files have proved readable, so that a refusal stays one line."""
    warnings: list[str] = []
    total_bytes = 0
    # The reader will say what is wrong with a file that can't be measured.
    with suppress(OSError):
        total_bytes = sum(file.stat().st_size for file in files)
    with closing(Meter("Reading", total_bytes)) as meter:
        recording = Recording(files, options, warnings.append, meter.advance)
    for warning in dict.fromkeys(warnings):
        warn(warning)
    return recording
