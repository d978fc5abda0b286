"""Runs retention beside a service, in a thread, so that neither waits for the other."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Event, Thread

from schemas.errors import UserError
from schemas.kafka_errors import KafkaFailedError
from schemas.text import counted, duration, listed
from sinks.alerts.routes import Routes
from sinks.database.connection import Database
from sinks.database.retention.channels import note_channels
from sinks.database.retention.sweeper import Pruned, prune_tables
from sinks.database.retention.topics import TopicChange, align_topics
from sinks.settings import TOPIC
from warpvane.settings.common import CommonSettings

logger = logging.getLogger(__name__)

# Late enough for a worker to have claimed its clusters, and early enough for one that restarts often.
_FIRST_PRUNE_S = 60
_NOTE_CHANNELS_S = 3_600
# A batch is over by then. A request to Kafka may not be, and is left to end with the process.
_JOIN_S = 2


def pruning(
    database: Database, settings: CommonSettings, only_cluster: str | None = None
) -> AbstractContextManager[None]:
    """`only_cluster` is for a process that has no Kafka."""
    every_s, logged = settings.retention.every_s, set[str]()

    def check_topics() -> set[str] | None:
        try:
            topics = asyncio.run(align_topics(settings.kafka, settings.retention.align_topics))
        except KafkaFailedError as error:
            logger.warning("retention: %s; topics and gone clusters wait for the next run", error)
            return None
        for change in topics.changes:
            logger.info("retention: changed %s", describe_change(change))
        for problem in sorted(set(topics.problems) - logged):
            logger.warning("retention: %s", problem)
        logged.update(topics.problems)
        return topics.clusters

    def prune(stop: Event) -> None:
        with_topics = {only_cluster} if only_cluster else check_topics()
        for line in describe_pruned(prune_tables(database, settings.retention, with_topics, stop=stop)):
            logger.info("retention: %s", line)

    return _repeated(prune, min(_FIRST_PRUNE_S, every_s), every_s) if every_s else nullcontext()


def noting_channels(
    database: Database, routes: Routes, with_topic: bool = False
) -> AbstractContextManager[None]:
    names = [each.name for each in routes.channels] + [TOPIC] * with_topic
    return _repeated(lambda _: note_channels(database, names), 0, _NOTE_CHANNELS_S)


@contextmanager
def _repeated(step: Callable[[Event], None], first_after_s: float, every_s: float) -> Iterator[None]:
    def repeat() -> None:
        wait_s = first_after_s
        while not (wait_s and stop.wait(wait_s)):
            try:
                step(stop)
            except UserError as error:
                logger.warning("retention: %s; trying again in %s", error, duration(every_s))
            except Exception:
                # If the thread died, the tables would grow unnoticed.
                logger.exception("retention failed; trying again in %s", duration(every_s))
            wait_s = every_s

    stop, thread = Event(), Thread(target=repeat, name="retention", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_JOIN_S)


def describe_pruned(pruned: Pruned, dry_run: bool = False) -> list[str]:
    verbs = ("would delete", "would close") if dry_run else ("deleted", "closed")
    return [
        f"{verb} " + listed([f"{counted(count, 'row')} of {name}" for name, count in rows.items()], len(rows))
        for verb, rows in zip(verbs, (pruned.deleted, pruned.closed), strict=True)
        if rows
    ]


def describe_change(change: TopicChange) -> str:
    before, after = ("for ever" if ms < 0 else duration(ms / 1000) for ms in (change.from_ms, change.to_ms))
    return f"the retention of {change.topic} from {before} to {after}"
