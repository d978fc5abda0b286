"""`notify`: sends alerts, and publishes to the anomaly topic."""

import asyncio
import logging
from typing import Annotated

import typer

from schemas.errors import UserError
from schemas.kafka import KafkaSettings
from schemas.text import counted, listed
from sinks.alerts.channels.anomaly_topic import AnomalyTopic
from sinks.alerts.routes import Routes
from sinks.database.connection import Database
from warpvane.cli.shared.database import service_database
from warpvane.cli.shared.options import (
    ConfigOption,
    DatabaseOption,
    DrainOption,
    KafkaOption,
    ListenOption,
    ShadowOption,
    SlackOption,
    WebhookOption,
    settings_from,
    warn,
)
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.links import with_service_links
from warpvane.services.alerting import make_routes, open_notifier, try_channels
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.services import NotifyProbe
from warpvane.services.retention import noting_channels
from warpvane.services.slack_buttons import answering_buttons
from warpvane.settings.all import Settings
from warpvane.settings.layers import KeyPath

logger = logging.getLogger(__name__)


def notify(
    database: DatabaseOption = None,
    kafka: KafkaOption = None,
    webhook: WebhookOption = None,
    slack: SlackOption = None,
    drain: DrainOption = False,
    test: Annotated[bool, typer.Option("--test", help="Send each channel a test alert, and exit.")] = False,
    shadow: ShadowOption = False,
    listen: ListenOption = None,
    config: ConfigOption = None,
) -> None:
    """Send alerts, and publish every incident to the anomaly topic.

    Channels' URLs are secrets, and flags show in `ps`: in service, set WARPVANE_NOTIFY_WEBHOOK_URL and
    WARPVANE_NOTIFY_SLACK_WEBHOOK_URL, or declare channels in the settings file. With --drain or --test,
    exits 1 if anything was refused or is left.

    Example: warpvane notify --config warpvane.toml  # Run the service
    Example: warpvane notify --test --config warpvane.toml  # Send each channel a test alert
    """
    more: dict[KeyPath, object] = {("notify", "shadow"): shadow or None}
    settings = settings_from(
        config, database=database, kafka=kafka, webhook=webhook, slack=slack, listen=listen, more=more
    )
    routes = make_routes(with_service_links(settings))
    if not (routes.channels or settings.notify.publish_anomalies):
        raise UserError(
            "there is nowhere to send to; pass --webhook or --slack, or turn on notify.publish_anomalies"
        )
    if test and shadow:
        raise UserError("--test really sends, so it can't go with --shadow")
    if test:
        # Someone who only tries a channel may have no Kafka yet.
        no_kafka = not kafka and settings.kafka == KafkaSettings() and bool(routes.channels)
        problems = _test(settings, settings.notify.publish_anomalies and not no_kafka)
    else:
        with (
            service_database(settings) as opened,
            noting_channels(opened, routes, settings.notify.publish_anomalies),
        ):
            problems = asyncio.run(_notify(opened, routes, settings, drain))
    if problems:
        warn("; ".join(problems))
        raise typer.Exit(1)


def _test(settings: Settings, topic_too: bool) -> list[str]:
    log_to_stderr()
    trials = asyncio.run(try_channels(settings, topic_too))
    width = max(len(each.name) for each in trials)
    for name, role, problem in trials:
        print(f"{'FAILED' if problem else 'ok':<6}  {name:<{width}}  {role}" + f": {problem}" * bool(problem))
    failed = [each.name for each in trials if each.problem]
    return [f"{listed(failed)} failed the test"] if failed else []


async def _notify(database: Database, routes: Routes, settings: Settings, drain: bool) -> list[str]:
    topic = AnomalyTopic(settings.kafka) if settings.notify.publish_anomalies else None
    async with open_notifier(database, routes, topic, settings) as notifier:
        if settings.notify.shadow:
            logger.warning("in shadow mode: nothing is sent")
        else:
            logger.info("sending to %s", listed([each.name for each in notifier.senders], 20))
            logger.info("runbook links lead to %s; web.url changes that", routes.settings.detectors_url)
        if not drain:
            stop = stop_on_signal()
            async with (
                monitored(settings.service, NotifyProbe(notifier, database)),
                answering_buttons(database, routes, settings),
            ):
                await notifier.run(stop)
            return []
        left = await notifier.drain()
    return [
        *(
            f"{each.name} refused {counted(each.refused, 'event')}"
            for each in notifier.senders
            if each.refused
        ),
        *(f"{name} is failing, and has {counted(count, 'event')} waiting" for name, count in left.items()),
    ]
