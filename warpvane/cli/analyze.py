"""`analyze`: reports the incidents and cost in recorded files, or in Prometheus."""

import os
import stat
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import typer

from collectors.recordings.text_file import STANDARD_INPUT
from schemas.errors import UserError
from schemas.incidents import Severity
from schemas.kafka import check_cluster_name
from schemas.text import counted
from stream_jobs.runner import MemoryRun
from warpvane.cli.shared import prometheus, prometheus_options
from warpvane.cli.shared.options import ConfigOption, JsonOption, PriceOption, print_json, settings_from, warn
from warpvane.cli.shared.pages import check_page, write_page
from warpvane.cli.shared.progress import with_progress
from warpvane.cli.shared.recordings import (
    DEFAULT_CLUSTER,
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
from warpvane.reports import analysis, terminal

# Charts have no windows, so their blocks may be long.
_CHARTED_S = 3600


def analyze(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE...]", readable=False, help=FILES_HELP)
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
    prometheus_url: prometheus.Url = None,
    since: prometheus.Since = None,
    until: prometheus.Until = None,
    step: prometheus.Step = None,
    match: prometheus_options.Match = None,
    token_file: prometheus_options.TokenFile = None,
    user: prometheus_options.User = None,
    password_file: prometheus_options.PasswordFile = None,
    tenant: prometheus_options.Tenant = None,
    ca_file: prometheus_options.CaFile = None,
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
        from warpvane.reports.html.evidence_history import FullEvidenceRun

        check_page(html)
        runner = FullEvidenceRun
    options = read_options(timezone, columns, interval, node, gpu_model, boot_time, date_order)
    flags = prometheus.Flags(since, until, step, match, token_file, user, password_file, tenant, ca_file)
    files, notes = files or ([] if prometheus_url else _piped()), list[str]()
    with prometheus.open_history(
        prometheus_url,
        flags,
        options.timezone,
        settings.prometheus.progress_counters,
        settings.kubernetes.user_label,
    ) as source:
        recording = read_files(files, options, source, notes)
    blocks = recording.records(settings.detection.window_s, settings.detection.lateness_s)
    records = with_progress("Judging", blocks, recording.span_ms)
    result, dropped = analysis.analyze(recording, records, cluster, settings, runner)
    for reason, count in dropped.items():
        effect = "counted once" if reason == "repeated" else "not judged"
        notes.append(f"{counted(count, 'message')} {effect}: {reason}")
        warn(notes[-1])
    # Before the printing, at which `| head` ends the program.
    if html:
        from warpvane.reports.html.page import render_report

        asked = f"Prometheus ({', '.join(match)})" if match else "Prometheus"
        sources = [*([asked] if prometheus_url else []), *(_short_name(file) for file in files)]
        infos = [(node, info) for node, info, _ in recording.gpus]
        with closing(with_progress("Charting", recording.records(_CHARTED_S), recording.span_ms)) as again:
            page = render_report(result, recording.span_ms, sources, notes, infos, again)
        write_page(html, page)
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
