"""Checks alert channels: their secrets, the connection to their servers and, on request, a test alert."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import httpx
from msgspec.structs import replace

from schemas.errors import UserError
from sinks.alerts.channels.base import RefusedError
from sinks.alerts.channels.catalog import CHANNELS
from sinks.alerts.channels.http import HttpChannel, new_client
from sinks.alerts.channels.slack_bot import SlackBot
from sinks.alerts.sender import attempt
from sinks.settings import ChannelSettings
from warpvane.doctor.findings import Finding, failed, ok, skipped, warning
from warpvane.doctor.scope import ANSWER_S, Part, Scope
from warpvane.doctor.threads import run_async
from warpvane.services.alerting import make_routes, try_channels

_BUTTONS = " buttons"
_NETWORK = "check its URL, HTTPS_PROXY, and any firewall or NetworkPolicy on the way"
_SECRET = "check its URL and its token or key, which the receiver may have revoked"
# By a word in what the receiver answered.
_FIXES = {
    "not_in_channel": "invite the bot to the channel",
    "channel_not_found": "correct its channel, and invite the bot if that is private",
    "missing_scope": "give the Slack app the scope chat:write, and install it again",
    "archived": "point it at a channel that is in use",
    "Connect": _NETWORK,
    "timed out": _NETWORK,
    "HTTP 5": "look at the receiver's log, and try again",
    "HTTP 429": "wait a little, and try again",
}


class _ConnectedError(Exception):
    """Stops a request before its first byte."""


def check_channels(scope: Scope) -> Iterator[Finding]:
    notify = scope.settings.notify
    try:
        declared = notify.all_channels()
    except ValueError as error:
        raise UserError(f"notify: {error}") from None
    if notify.shadow:
        yield warning(
            "shadow", "notify.shadow is on, so no alert is sent", "turn it off when you trust the alerts"
        )
    found = run_async(_reach_all(scope, declared))
    if all(each.status == "ok" for each in found):
        # This also refuses a route to a kind that doesn't exist.
        make_routes(notify)
    yield from run_async(_send_tests(scope, declared, found)) if scope.send_test else found


async def _reach_all(scope: Scope, declared: list[ChannelSettings]) -> list[Finding]:
    url = scope.settings.notify.heartbeat_url
    by_channel, heartbeat = await asyncio.gather(
        asyncio.gather(*(_reach_channel(scope, each) for each in declared)),
        asyncio.gather(*([_reach(scope, "heartbeat", "the heartbeat", url)] if url else [])),
    )
    return [*(each for own in by_channel for each in own), *heartbeat]


async def _reach_channel(scope: Scope, declared: ChannelSettings) -> list[Finding]:
    name = declared.name
    for key in ("url_file", "secret_file", "token_file", "app_token_file", "routing_key_file"):
        if scope.is_anothers_secret(Part.CHANNELS, getattr(declared, key)):
            return [skipped(name, f"channel {name}'s {key} is not mounted in this container")]
    try:
        channel = CHANNELS[declared.type](declared)
    except UserError as error:
        return [failed(name, str(error), "correct that secret, and see that this user may read its file")]
    assert isinstance(channel, HttpChannel)
    try:
        reached = await _reach(scope, name, f"channel {name}", channel.url)
        if reached.status == "ok" and isinstance(channel, SlackBot) and channel.has_buttons:
            return [reached, await _try_app_token(scope, channel)]
        return [reached]
    finally:
        await channel.close()


async def _try_app_token(scope: Scope, bot: SlackBot) -> Finding:
    """It asks for a socket and doesn't open it, so it takes no press from a running service."""
    check = bot.name + _BUTTONS
    if not (failure := await attempt(bot.socket_url(), _wait_s(scope))):
        return ok(check, f"channel {bot.name}: Slack takes its app-level token")
    fix = "give it an app-level token with the scope connections:write, and turn on the app's Socket Mode"
    cause = f"channel {bot.name}'s buttons won't work: {failure}"
    return failed(check, cause, fix if isinstance(failure, RefusedError) else _NETWORK)


def _wait_s(scope: Scope) -> float:
    return min(scope.settings.notify.timeout_s, ANSWER_S, scope.deadline_s / 2)


async def _reach(scope: Scope, check: str, what: str, url: str) -> Finding:
    """Connects as a send would, through any proxy. Any request at all might wake someone, so none is made."""

    async def stop_when_connected(step: str, about: dict[str, Any]) -> None:
        if step.endswith("send_request_headers.started") and about["request"].method != b"CONNECT":
            raise _ConnectedError

    wait_s = _wait_s(scope)
    try:
        async with asyncio.timeout(wait_s), new_client() as client:
            await client.head(
                httpx.URL(url).copy_with(raw_path=b"/"), extensions={"trace": stop_when_connected}
            )
    except _ConnectedError:
        pass
    except TimeoutError:
        return failed(check, f"{what}: no connection within {wait_s:g} s", _NETWORK)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause, fix = _explain(error)
        return failed(check, f"{what}: {cause}", fix)
    return ok(check, f"{what}: its server can be reached; only --send-test shows that it takes an alert")


def _explain(error: BaseException) -> tuple[str, str]:
    """In words of our own, since the error's may quote the URL, and even its host can be the secret."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            fix = "put its authority in $SSL_CERT_FILE, and use the host name that the certificate has"
            return "its server has a certificate that we don't trust", fix
        if isinstance(cause, ssl.SSLError):
            return "the TLS handshake failed", "check whether its URL should start with http://, and its port"
        if isinstance(cause, socket.gaierror):
            return "its host's name is unknown", "check its URL, and this machine's DNS"
        cause = cause.__cause__ or cause.__context__
    return "can't connect" if isinstance(error, httpx.ConnectError) else type(error).__name__, _NETWORK


async def _send_tests(scope: Scope, declared: list[ChannelSettings], reached: list[Finding]) -> list[Finding]:
    """One channel's broken secret must not keep the others from their test."""
    good = {each.check for each in reached if each.status == "ok"}
    notify = replace(
        scope.settings.notify,
        channels=tuple(each for each in declared if each.name in good),
        routes=(),
        webhook_url="",
        slack_webhook_url="",
        heartbeat_url=scope.settings.notify.heartbeat_url * ("heartbeat" in good),
    )
    found = [each for each in reached if each.status != "ok" or each.check.endswith(_BUTTONS)]
    for name, _, problem in await try_channels(replace(scope.settings, notify=notify), topic_too=False):
        if problem:
            fix = next((fix for word, fix in _FIXES.items() if word in problem), _SECRET)
            found.append(failed(name, f"{name} didn't take the test: {problem}", fix))
        else:
            found.append(ok(name, f"{name} took the test"))
    return found
