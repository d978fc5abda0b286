"""`telemetry`: prints a cluster's log in Kafka as JSON Lines, packed samples included."""

import sys
from contextlib import closing
from typing import Annotated

import typer

from collectors.publishing.json_lines import as_line
from collectors.recordings.kafka_log import KafkaLog
from schemas.clock import to_ms
from schemas.events import as_version_1
from schemas.kafka import check_cluster_name
from schemas.text import counted
from schemas.wire import encode_message
from warpvane.cli.shared.options import (
    ConfigOption,
    KafkaOption,
    SinceOption,
    UntilOption,
    parse_period,
    settings_from,
    warn,
)


def telemetry(
    cluster: Annotated[str, typer.Option(metavar="NAME", help="The cluster whose log to read.")],
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only this node's messages.")] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    kafka: KafkaOption = None,
    config: ConfigOption = None,
) -> None:
    """Print a cluster's log in Kafka as JSON Lines, which analyze can read.

    It stops at the log's present end, and commits no offset.

    Example: warpvane telemetry --cluster prod --node gpu-17 --since 10m | jq .message.event
    """
    settings = settings_from(config, kafka=kafka)
    with closing(KafkaLog(settings.kafka, check_cluster_name(cluster))) as log:
        log.open(*(to_ms(moment) if moment else None for moment in parse_period(since, until)))
        for record in log.records():
            if node in (None, getattr(record.message.event, "node", None)):
                for time_ms, message in as_version_1(record):
                    sys.stdout.buffer.write(as_line(time_ms, encode_message(message)))
    if log.undecodable:
        warn(f"passed over {counted(log.undecodable, 'undecodable message')}")
