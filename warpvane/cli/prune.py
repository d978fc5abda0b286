"""`prune`: deletes what has outlived its retention, and aligns the topics' retention."""

import asyncio
from contextlib import closing
from typing import Annotated

import typer

from schemas.kafka_errors import KafkaFailedError
from sinks.database.connection import Database
from sinks.database.retention.sweeper import prune_tables
from sinks.database.retention.topics import Topics, align_topics
from warpvane.cli.shared.options import (
    WATCH_FILE,
    ConfigOption,
    DatabaseOption,
    KafkaOption,
    common_settings_from,
    warn,
)
from warpvane.services.retention import describe_change, describe_pruned


def prune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")] = False,
    no_kafka: Annotated[
        bool, typer.Option("--no-kafka", help="Leave topics and gone clusters alone.")
    ] = False,
    database: DatabaseOption = None,
    kafka: KafkaOption = None,
    config: ConfigOption = None,
) -> None:
    """Delete what has outlived the retention settings, as `process` and `watch` do every hour.

    Exits 1 if the topics couldn't be brought into line.

    Example: warpvane prune --dry-run
    """
    settings = common_settings_from(config, database=database, kafka=kafka)
    # Falls back on `watch`'s file, as the commands that query do. The demo's file isn't worth pruning.
    url = settings.database.url or (f"sqlite:///{WATCH_FILE}" if WATCH_FILE.exists() else "")
    with closing(Database(url)) as opened:
        opened.check_schema()
        topics, with_topics = Topics(set(), [], []), None
        if opened.is_sqlite:
            with_topics = {settings.collect.cluster}
        elif not no_kafka:
            try:
                topics = asyncio.run(align_topics(settings.kafka, settings.retention.align_topics, dry_run))
                with_topics = topics.clusters
            except KafkaFailedError as error:
                topics.problems.append(f"topics and gone clusters were left alone: {error}")
        pruned = prune_tables(opened, settings.retention, with_topics, dry_run)
    verb = "would change" if dry_run else "changed"
    lines = [
        *describe_pruned(pruned, dry_run),
        *(f"{verb} {describe_change(each)}" for each in topics.changes),
    ]
    for line in lines or ["nothing has expired"]:
        print(f"{line[0].upper()}{line[1:]}.")
    for problem in topics.problems:
        warn(problem)
    if topics.problems:
        raise typer.Exit(1)
