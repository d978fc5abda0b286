"""`backtest`: what a change of settings would have done to the alerts."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from collectors.recordings.kafka_log import KafkaLog
from schemas.clock import to_ms
from schemas.errors import UserError
from schemas.events import Record
from schemas.kafka import check_cluster_name
from schemas.text import counted
from warpvane.cli.shared import prometheus, prometheus_options, recordings
from warpvane.cli.shared.options import (
    ConfigOption,
    JsonOption,
    KafkaOption,
    PriceOption,
    SinceOption,
    UntilOption,
    parse_period,
    print_json,
    settings_from,
    warn,
)
from warpvane.cli.shared.progress import Meter, with_progress
from warpvane.reports import backtest as comparison
from warpvane.reports import terminal
from warpvane.settings.all import load_settings


def backtest(
    after: Annotated[Path, typer.Option(metavar="FILE", help="The settings file to try.")],
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE...]", readable=False, help="Recordings, as for analyze."),
    ] = None,
    before: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The one to compare it with. Default: the settings in force."),
    ] = None,
    cluster: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="With no files, the cluster whose Kafka log to read; else its name."
        ),
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    as_json: JsonOption = False,
    kafka: KafkaOption = None,
    timezone: recordings.Timezone = "UTC",
    columns: recordings.Columns = "",
    interval: recordings.Interval = None,
    node: recordings.Node = None,
    gpu_model: recordings.GpuModel = None,
    boot_time: recordings.BootTime = None,
    price: PriceOption = None,
    config: ConfigOption = None,
    date_order: recordings.DateOrder = None,
    prometheus_url: prometheus.Url = None,
    step: prometheus.Step = None,
    match: prometheus_options.Match = None,
    token_file: prometheus_options.TokenFile = None,
    user: prometheus_options.User = None,
    password_file: prometheus_options.PasswordFile = None,
    tenant: prometheus_options.Tenant = None,
    ca_file: prometheus_options.CaFile = None,
) -> None:
    """Show which alerts other settings would add, drop or move.

    It sends and stores nothing, and commits no offset.

    Example: warpvane backtest --cluster prod --since 2d --after stricter.toml  # On a cluster's log in Kafka
    Example: warpvane backtest gpus.csv --before old.toml --after new.toml  # On a recording
    Example: warpvane backtest --prometheus http://localhost:9090 --since 7d --after new.toml  # On history
    """
    in_force = settings_from(config, kafka=kafka, prices=price)
    # Variables would override both files alike, and hide the difference between them.
    old = load_settings(before, {}, {}) if before else in_force
    new = load_settings(after, {}, {})
    if not (files or cluster or prometheus_url):
        raise UserError("name recorded files, or pass --cluster NAME to read its log from Kafka")
    if files and (since or until) and not prometheus_url:
        raise UserError("--since and --until are for a Kafka log; files are judged whole")
    cluster, log = check_cluster_name(cluster or recordings.DEFAULT_CLUSTER), None
    options = recordings.read_options(timezone, columns, interval, node, gpu_model, boot_time, date_order)
    period = (since, until) if prometheus_url else (None, None)
    flags = prometheus.Flags(*period, step, match, token_file, user, password_file, tenant, ca_file)
    named = old.prometheus.progress_counters, new.prometheus.progress_counters
    with ExitStack() as stack:
        history = stack.enter_context(
            prometheus.open_history(
                prometheus_url, flags, options.timezone, named[0] + named[1], new.kubernetes.user_label
            )
        )
        if files or history:
            recording = recordings.read_files(files or [], options, history)
            records: Iterator[Record] = with_progress("Judging", recording.records(), recording.span_ms)
        else:
            log = stack.enter_context(closing(KafkaLog(in_force.kafka, cluster)))
            log.open(*(to_ms(moment) if moment else None for moment in parse_period(since, until)))
            records = _metered(log, stack.enter_context(closing(Meter("Judging", len(log.offsets)))))
        result = comparison.backtest(
            records, cluster, old.detection, new.detection, in_force.price_list(), named if history else None
        )
    if log and log.undecodable:
        warn(f"passed over {counted(log.undecodable, 'undecodable message')}")
    if as_json:
        print_json(result)
    else:
        comparison.print_backtest(terminal.new_console(), result)


def _metered(log: KafkaLog, meter: Meter) -> Iterator[Record]:
    for record in log.records():
        meter.advance(1)
        yield record
