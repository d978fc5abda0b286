"""Answers Slack's buttons beside a notifier."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sinks.alerts.channels.slack_bot import SlackBot
from sinks.alerts.routes import Routes
from sinks.alerts.slack_presses import Presses
from sinks.database.connection import Database
from warpvane.settings.all import Settings


@asynccontextmanager
async def answering_buttons(database: Database, routes: Routes, settings: Settings) -> AsyncIterator[None]:
    """With one connection for each Slack app, however many channels share it. Shadow mode has none."""
    by_app: dict[str, dict[str, SlackBot]] = defaultdict(dict)
    for channel in routes.channels:
        if isinstance(channel, SlackBot) and channel.has_buttons:
            by_app[channel.app_token.get()][channel.name] = channel
    if not by_app:
        yield
        return
    from sinks.alerts.slack_socket import listen

    # Two tokens may be one app's, so any connection may get any channel's press.
    bots = {name: bot for own in by_app.values() for name, bot in own.items()}
    presses = Presses(database, routes.settings, bots, settings.price_list().billing.project_of)
    tasks = [
        asyncio.create_task(listen(next(iter(own.values())), presses.answer, routes.settings.timeout_s))
        for own in by_app.values()
    ]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
