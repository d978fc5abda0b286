"""`analyze` and `replay`: the commands that read recorded files."""

import asyncio
import os
import re
import stat
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

import warpvane.cli.shared.prometheus as history
from collectors.recordings.inputs import find_files
from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import History, Recording
from collectors.recordings.text_file import STANDARD_INPUT
from schemas.clock import to_ms
from schemas.errors import UserError
from schemas.incidents import Severity
from schemas.kafka import check_cluster_name
from schemas.text import clean_name, counted
from stream_jobs.runner import MemoryRun
from warpvane.cli.shared.options import (
    ConfigOption,
    JsonOption,
    KafkaOption,
    PriceOption,
    parse_moment,
    print_json,
    settings_from,
    warn,
)
from warpvane.cli.shared.progress import Meter, with_progress
from warpvane.reports import analysis, terminal

DEFAULT_CLUSTER = "recording"

_FILES_HELP = "Readings and kernel logs in any mix, folders of them, or - for standard input."
Files = Annotated[list[Path], typer.Argument(metavar="FILE...", readable=False, help=_FILES_HELP)]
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
DateOrder = Annotated[
    Literal["dmy", "mdy"] | None, typer.Option(help="Whether 03/02/2026 is day-first or month-first.")
]


def analyze(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE...]", readable=False, help=_FILES_HELP)
    ] = None,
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
    date_order: DateOrder = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the report as one page, with charts.")
    ] = None,
    prometheus: history.Url = None,
    since: history.Since = None,
    until: history.Until = None,
    step: history.Step = None,
    match: history.Match = None,
    token_file: history.TokenFile = None,
    user: history.User = None,
    password_file: history.PasswordFile = None,
    tenant: history.Tenant = None,
    ca_file: history.CaFile = None,
) -> None:
    """Report the incidents and cost in recorded files, or in Prometheus.

    Example: warpvane analyze gpus.csv dmesg.log --gpu-model H100  # A table and a kernel log
    Example: warpvane analyze --prometheus http://localhost:9090 --since 7d  # dcgm-exporter's history
    Example: warpvane analyze logs/ --html report.html  # A folder, and a page to send on
    Example: sudo dmesg -T | warpvane analyze -  # Standard input
    """
    settings = settings_from(config, prices=price)
    check_cluster_name(cluster)
    runner: type[MemoryRun] = MemoryRun
    if html:
        # Imported late, since it brings Pillow with it.
        from warpvane.reports.html.trail import TrailingRun

        _check_page(html)
        runner = TrailingRun
    options = read_options(timezone, columns, interval, node, gpu_model, boot_time, date_order)
    flags = history.Flags(since, until, step, match, token_file, user, password_file, tenant, ca_file)
    files, notes = files or ([] if prometheus else _piped()), list[str]()
    with history.opened(prometheus, flags, options.timezone) as source:
        recording = read_files(files, options, source, notes)
    records = with_progress("Judging", recording.records(), recording.span_ms)
    result, dropped = analysis.analyze(recording, records, cluster, settings, runner)
    for reason, count in dropped.items():
        effect = "counted once" if reason == "repeated" else "not judged"
        notes.append(f"{counted(count, 'message')} {effect}: {reason}")
        warn(notes[-1])
    # Before the printing, at which `| head` ends the program.
    if html:
        from warpvane.reports.html.page import render_report

        asked = f"Prometheus ({', '.join(match)})" if match else "Prometheus"
        sources = [*([asked] if prometheus else []), *(_short_name(file) for file in files)]
        infos = [(node, info) for node, info, _ in recording.gpus]
        with closing(with_progress("Charting", recording.records(), recording.span_ms)) as again:
            page = render_report(result, recording.span_ms, sources, notes, infos, again)
        _write_page(html, page)
    if as_json:
        print_json(result)
    else:
        terminal.print_analysis(terminal.new_console(), result, recording.span_ms)
    if html:
        warn(f"wrote {html}")
    if fail_on and any(incident.severity.rank >= fail_on.rank for incident in result.incidents):
        raise typer.Exit(1)


def _piped() -> list[Path]:
    with suppress(OSError, ValueError, AttributeError):
        mode = os.fstat(sys.stdin.fileno()).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISREG(mode):
            return [STANDARD_INPUT]
    raise UserError("name files or folders, pipe a recording in, or pass --prometheus URL")


def _short_name(file: Path) -> str:
    return "standard input" if file == STANDARD_INPUT else file.name or str(file)


def _check_page(page: Path) -> None:
    """Before the reading, which may be long. In `--html gpus.csv` the page's name has been left out."""
    try:
        if page.is_dir() or not os.access(page if page.exists() else page.parent, os.W_OK):
            raise UserError(f"--html {page}: a file can't be written there")
        if page.is_file() and page.stat().st_size and page.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--html would overwrite {page}; name the page, as in --html report.html")
    except OSError as error:
        raise UserError(f"--html {page}: {error.strerror}") from error


def _write_page(page: Path, text: str) -> None:
    try:
        page.write_text(text, "utf-8", "replace")
    except OSError as error:
        raise UserError(f"--html {page}: {error.strerror}") from error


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

    settings = settings_from(config, kafka=kafka)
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


def read_options(
    timezone: str,
    columns: str,
    interval_s: float | None,
    node: str | None,
    gpu_model: str | None,
    boot_time: str | None,
    date_order: str | None = None,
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
        date_order == "dmy" if date_order else None,
    )


def read_files(
    files: list[Path], options: ReadOptions, source: History | None = None, said: list[str] | None = None
) -> Recording:
    """Warnings wait until the files have proved readable, so that a refusal stays one line.

    They are added to `said` as well.
    """
    warnings: list[str] = []
    total_bytes = 0
    # The reader will say what is wrong with a file that can't be measured.
    with suppress(OSError):
        total_bytes = sum(file.stat().st_size for file, _ in find_files(files))
    with closing(Meter("Reading", total_bytes)) as meter:
        recording = Recording(files, options, warnings.append, meter.advance, source)
    for warning in dict.fromkeys(warnings):
        warn(warning)
        if said is not None:
            said.append(warning)
    return recording
