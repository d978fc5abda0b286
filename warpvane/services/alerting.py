"""Builds the channels and the notifier from the settings, and tries the channels out."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from schemas.errors import UserError
from schemas.incidents import ChangeType, PricedIncident, Series, Severity
from schemas.matching import as_tuple
from schemas.text import digest, listed
from sinks.alerts.channels.anomaly_topic import AnomalyTopic
from sinks.alerts.channels.base import Channel, Notice
from sinks.alerts.channels.catalog import CHANNELS
from sinks.alerts.channels.http import new_client, request
from sinks.alerts.channels.shadow import Shadow
from sinks.alerts.notifier import Notifier
from sinks.alerts.routes import Routes
from sinks.alerts.sender import attempt
from sinks.clock import wall_clock
from sinks.database.connection import Database
from sinks.incidents.links import linked
from sinks.incidents.rows import as_event
from sinks.settings import ChannelSettings, NotifySettings
from warpvane.links import with_service_links
from warpvane.names import all_kinds, check_known
from warpvane.services.weekly_report import weekly_message
from warpvane.settings.all import Settings


class Trial(NamedTuple):
    name: str
    # What it is, and what it gets.
    role: str
    problem: str | None


def make_routes(settings: NotifySettings) -> Routes:
    try:
        declared = settings.all_channels()
    except ValueError as error:
        raise UserError(f"notify: {error}") from None
    for route in settings.routes:
        for kind in as_tuple(route.kind):
            check_known("kind", kind, all_kinds(), as_pattern=True)
    channels = {each.name: CHANNELS[each.type](each) for each in declared}
    return Routes(
        settings, {name: Shadow(each) for name, each in channels.items()} if settings.shadow else channels
    )


@asynccontextmanager
async def open_notifier(
    database: Database, routes: Routes, topic: Channel | None = None, settings: Settings | None = None
) -> AsyncIterator[Notifier]:
    """The weekly report needs `settings`, for its prices."""
    async with AsyncExitStack() as stack:
        for channel in filter(None, [*routes.channels, topic]):
            stack.push_async_callback(channel.close)
        yield Notifier(
            database, routes, topic, partial(weekly_message, database, settings) if settings else None
        )


async def try_channels(settings: Settings, topic_too: bool) -> list[Trial]:
    """Sends each channel a test alert. The anomaly topic is only connected to, as programs read it."""
    notify = replace(with_service_links(settings), shadow=False)
    routes = make_routes(notify)
    trials = [
        _try(declared.name, _role(declared, channel, routes), _send_test(channel, notify), notify)
        for declared, channel in zip(notify.all_channels(), routes.channels, strict=True)
    ]
    if notify.heartbeat_url:
        trials.append(_try("heartbeat", "pinged while notify works", _ping(notify.heartbeat_url), notify))
    if topic_too:
        topic = AnomalyTopic(settings.kafka)
        trials.append(
            _try(topic.name, f"Kafka topic {settings.kafka.anomaly_topic}", _connect(topic), notify)
        )
    return list(await asyncio.gather(*trials))


async def _try(name: str, role: str, sending: Awaitable[None], settings: NotifySettings) -> Trial:
    failure = await attempt(sending, 2 * settings.timeout_s)
    return Trial(name, role, str(failure) if failure else None)


def _role(declared: ChannelSettings, channel: Channel, routes: Routes) -> str:
    numbers = [
        str(n) for n, route in enumerate(routes.settings.routes, 1) if declared.name in as_tuple(route.to)
    ]
    whom = [
        "the platform" * (channel in routes.platform),
        *(f"team {each}" for each in as_tuple(declared.teams)),
        *(f"namespace {each}" for each in as_tuple(declared.namespaces)),
        *(f"route {each}" for each in numbers),
    ]
    return f"{declared.type}, for {listed(list(filter(None, whom)))}"


async def _send_test(channel: Channel, settings: NotifySettings) -> None:
    now = wall_clock()
    incident = PricedIncident(
        id=digest("test", now),
        cluster="test",
        kind="test",
        subject="test",
        revision=1,
        severity=Severity.INFO,
        started_at=now - timedelta(minutes=1),
        opened_at=now,
        updated_at=now,
        summary=f"This is a test of channel {channel.name}. Nothing is wrong.",
        action="Nothing. Someone ran `warpvane notify --test`.",
        evidence=(Series("Made-up readings", "%", now, 30, (10.0, 60.0, 40.0, 90.0)),),
        wasted_usd=Decimal(0),
        usd_per_hour=Decimal(0),
        unpriced=False,
    )

    def notice(change: ChangeType, incident: PricedIncident) -> Notice:
        event = as_event(change, incident, now)
        sent = linked(event, docsurl=settings.detectors_url)
        return Notice("resolved" if change == "resolved" else "alert", *sent, memo)

    memo: dict[str, object] = {}
    try:
        await channel.send(notice("opened", incident))
        if channel.keeps_state:
            await asyncio.sleep(channel.gap_s)
            await channel.send(
                notice("resolved", replace(incident, revision=2, resolved_at=now, resolution="manual"))
            )
    finally:
        await channel.close()


async def _ping(url: str) -> None:
    async with new_client() as client:
        await request(client, "GET", url)


async def _connect(topic: AnomalyTopic) -> None:
    try:
        await topic.connect()
    finally:
        await topic.close()
