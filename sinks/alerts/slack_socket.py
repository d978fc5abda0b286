"""Keeps a Socket Mode connection to Slack open. Importing it loads Slack's SDK, which takes a while."""

import asyncio
import contextlib
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from slack_sdk.socket_mode.aiohttp import SocketModeClient
from slack_sdk.socket_mode.request import SocketModeRequest

from sinks.alerts.channels.base import TryLaterError
from sinks.alerts.channels.slack_bot import SlackBot
from sinks.alerts.sender import attempt

logger = logging.getLogger(__name__)

# Takes a payload, and a function that confirms its receipt to Slack.
Listener = Callable[[dict[str, Any], Callable[[], Awaitable[None]]], Awaitable[None]]

_CHECK_EVERY_S = 0.5
_MAX_BACKOFF_S = 60
# A connection that ends sooner counts as a failure, so that a server which drops each one isn't hammered.
_STEADY_AFTER_S = 30


class _Connection(SocketModeClient):
    """One connection. The SDK would reconnect with a URL that has been used, and with a token that is old."""

    def __init__(self, url: str, listener: Listener) -> None:
        # The SDK's lines quote the URL, which is a secret.
        mute = logging.Logger("slack_sdk", logging.CRITICAL + 1)
        super().__init__("", mute, auto_reconnect_enabled=False)
        self.wss_uri = url
        # The SDK reads HTTPS_PROXY, but not NO_PROXY.
        self.proxy = None if proxy_bypass(urlsplit(url).hostname or "") else getproxies().get("https")
        self._listener = listener
        self._is_ending = asyncio.Event()
        self.socket_mode_request_listeners.append(self._receive)

    async def connect_to_new_endpoint(self, force: bool = False) -> None:
        """The SDK calls this when Slack says that the connection is about to end."""
        self._is_ending.set()

    async def ending(self) -> None:
        while not self._is_ending.is_set() and await self.is_connected():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_ending.wait(), _CHECK_EVERY_S)

    async def _receive(self, _: object, request: SocketModeRequest) -> None:
        try:
            await self._listener(request.payload, partial(self._confirm, request.envelope_id))
        except Exception as error:
            # The error's text might quote the payload, which has secrets of its own.
            trace = "".join(traceback.format_tb(error.__traceback__))
            logger.error("a fault in Warpvane at a button's press: %s\n%s", type(error).__name__, trace)

    async def _confirm(self, envelope_id: str) -> None:
        # If the connection has gone and Slack sends the press again, it is known as a repeat.
        with contextlib.suppress(ConnectionError):
            await self.send_socket_mode_response({"envelope_id": envelope_id})


async def listen(bot: SlackBot, listener: Listener, timeout_s: float) -> None:
    """Until it is cancelled. Slack gives each press to one of an app's connections, in any process."""
    opened: list[_Connection] = []
    failures = 0
    try:
        while True:
            began_s, wait_s = time.monotonic(), 0.0
            if failure := await attempt(_open(bot, listener, opened), timeout_s):
                wait_s = failure.wait_s if isinstance(failure, TryLaterError) else 0
                logger.warning("%s: buttons don't work just now: %s", bot.name, failure)
                await _close(opened, keep=0)
            else:
                logger.info("%s: listening for its buttons", bot.name)
                # The last connection has taken presses until now.
                await _close(opened, keep=1)
                await opened[-1].ending()
            failures = 1 if time.monotonic() - began_s >= _STEADY_AFTER_S and opened else failures + 1
            await asyncio.sleep(max(wait_s, min(2 ** min(failures - 1, 6) - 1, _MAX_BACKOFF_S)))
    finally:
        await _close(opened, keep=0)


async def _open(bot: SlackBot, listener: Listener, opened: list[_Connection]) -> None:
    """The connection is listed before it is made, so that one which times out is closed too."""
    opened.append(_Connection(await bot.socket_url(), listener))
    await opened[-1].connect()  # type: ignore[no-untyped-call]


async def _close(opened: list[_Connection], keep: int) -> None:
    while len(opened) > keep:
        await opened[0].close()  # type: ignore[no-untyped-call]
        del opened[0]
