"""`process`, `notify` and `migrate`: the commands that run against Kafka and the database."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from typing import Annotated

import typer

from schemas.errors import UserError
from schemas.text import counted, listed
from sinks.channels.anomaly_topic import AnomalyTopic
from sinks.channels.base import Channel
from sinks.channels.slack import SlackWebhook
from sinks.channels.webhook import Webhook
from sinks.database import Database
from sinks.notifier import Notifier
from sinks.outbox import Outbox
from sinks.prices import Prices
from sinks.store import SqlStore
from stream_jobs.worker import Worker
from warpvane.cli.options import (
    ConfigOption,
    DatabaseOption,
    KafkaOption,
    PriceOption,
    SlackOption,
    WebhookOption,
    settings_from,
    warn,
)
from warpvane.cli.running import log_to_stderr, stop_on_signal
from warpvane.settings import Settings

Drain = Annotated[
    bool, typer.Option("--drain", help="Exit once everything that is waiting has been handled.")
]


def process(
    database: DatabaseOption = None,
    kafka: KafkaOption = None,
    price: PriceOption = None,
    drain: Drain = False,
    config: ConfigOption = None,
) -> None:
    """Run a stream worker: telemetry in, incidents and cost out.

    Example: warpvane process --kafka 127.0.0.1:9092 --database postgresql://localhost/warpvane
    """
    settings = settings_from(config, database=database, kafka=kafka, prices=price)

    async def work(store: SqlStore) -> None:
        await Worker(settings.kafka, settings.worker, settings.detection, store).run(stop_on_signal(), drain)

    with _service(settings) as opened:
        asyncio.run(work(SqlStore(opened, Prices(settings.prices))))


def notify(
    database: DatabaseOption = None,
    kafka: KafkaOption = None,
    webhook: WebhookOption = None,
    slack: SlackOption = None,
    drain: Drain = False,
    config: ConfigOption = None,
) -> None:
    """Send alerts, and publish every incident to the anomaly topic.

    The URLs are secrets, and flags show in `ps`: in service, set WARPVANE_NOTIFY_WEBHOOK_URL and
    WARPVANE_NOTIFY_SLACK_WEBHOOK_URL. With --drain, exits 1 if anything was refused or is left.
    """
    settings = settings_from(config, database=database, kafka=kafka, webhook=webhook, slack=slack)
    channels = make_channels(settings, settings.notify.publish_anomalies)
    if not channels:
        raise UserError(
            "there is nowhere to send to; pass --webhook or --slack, or turn on notify.publish_anomalies"
        )
    with _service(settings) as opened:
        problems = asyncio.run(_notify(opened, channels, settings, drain))
    if problems:
        warn("; ".join(problems))
        raise typer.Exit(1)


def migrate(database: DatabaseOption = None, config: ConfigOption = None) -> None:
    """Create the database's tables, or bring them up to date."""
    with closing(Database(settings_from(config, database=database).database.url)) as opened:
        print(f"Database {opened.name} is at schema {opened.migrate()}.")


def make_channels(settings: Settings, with_topic: bool) -> list[Channel]:
    channels: list[Channel] = []
    if settings.notify.webhook_url:
        channels.append(Webhook(settings.notify.webhook_url))
    if settings.notify.slack_webhook_url:
        channels.append(SlackWebhook(settings.notify.slack_webhook_url))
    if with_topic:
        channels.append(AnomalyTopic(settings.kafka))
    return channels


async def _notify(database: Database, channels: list[Channel], settings: Settings, drain: bool) -> list[str]:
    notifier = Notifier(Outbox(database), channels, settings.notify.timeout_s, settings.notify.detectors_url)
    logging.getLogger(__name__).info("sending to %s", listed([channel.name for channel in channels]))
    async with AsyncExitStack() as stack:
        for channel in channels:
            stack.push_async_callback(channel.close)
        if not drain:
            await notifier.run(stop_on_signal())
            return []
        left = await notifier.drain()
    return [
        *(f"{name} refused {counted(count, 'event')}" for name, count in notifier.refused.items()),
        *(f"{name} is failing, and has {counted(count, 'event')} waiting" for name, count in left.items()),
    ]


@contextmanager
def _service(settings: Settings) -> Iterator[Database]:
    log_to_stderr()
    with closing(Database(settings.database.url)) as database:
        if settings.database.auto_migrate:
            database.migrate()
        database.check_schema()
        yield database
