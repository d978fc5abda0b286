"""Posting to a URL that may itself be the secret."""

import contextlib
import re
from email.utils import parsedate_to_datetime
from functools import cache
from ssl import SSLContext
from typing import Any

import httpx

from schemas.text import check_http_url
from sinks.alerts.channels.base import Channel, RefusedError, TryLaterError
from sinks.alerts.channels.secrets import Secret
from sinks.clock import wall_clock
from sinks.settings import ChannelSettings

JSON = {"content-type": "application/json; charset=utf-8"}

_PASSING_STATUSES = (408, 425, 429)
_MAX_RETRY_AFTER_S = 3600
_MAX_ANSWER_BYTES = 1 << 18


@cache
def _tls() -> SSLContext:
    """Loading the authorities takes a while, and there may be a channel for each team."""
    return httpx.create_ssl_context()


def new_client() -> httpx.AsyncClient:
    # The caller puts one deadline on the whole send.
    return httpx.AsyncClient(timeout=None, verify=_tls(), headers={"user-agent": "warpvane"})


async def request(
    client: httpx.AsyncClient, method: str, url: str, read: bool = False, **options: Any
) -> tuple[bytes, float]:
    """Returns the answer if `read` is set, and the wait that it asks for."""
    answer = b""
    try:
        async with client.stream(method, url, **options) as response:
            # Reading a short answer to its end lets the connection be used again.
            short = re.fullmatch("[0-9]{1,4}", response.headers.get("content-length", ""))
            if read or short or not response.is_success:
                async for chunk in response.aiter_bytes():
                    answer += chunk
                    if len(answer) > _MAX_ANSWER_BYTES or not (read or short):
                        break
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # Only the type, since the text may quote the URL.
        raise TryLaterError(type(error).__name__) from None
    wait_s = _retry_after_s(response.headers.get("retry-after", ""))
    if response.is_success:
        return answer, wait_s
    sent = f"{url} {options.get('headers')} {options.get('content')!r}"
    reason = f"HTTP {response.status_code} {error_word(answer.decode('latin-1'), sent)}".strip()
    if response.is_server_error or response.status_code in _PASSING_STATUSES:
        raise TryLaterError(reason, wait_s)
    raise RefusedError(reason)


def error_word(answer: str, secrets: str) -> str:
    """Slack answers with one word, such as `channel_is_archived`. An error page might echo a secret."""
    return answer if re.fullmatch(r"[a-z]{1,30}(_[a-z]{1,30}){1,6}", answer) and answer not in secrets else ""


def _retry_after_s(header: str) -> float:
    wait_s = 0.0
    if re.fullmatch(r"[0-9]{1,20}(\.[0-9]+)?", header):
        wait_s = float(header)
    elif header:
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            wait_s = (parsedate_to_datetime(header) - wall_clock()).total_seconds()
    return min(max(wait_s, 0), _MAX_RETRY_AFTER_S)


class HttpChannel(Channel):
    default_url = ""

    def __init__(self, settings: ChannelSettings) -> None:
        super().__init__(settings.name)
        self._url = Secret(settings, "url", check_http_url)
        self._token = Secret(settings, "token")
        self.client = new_client()
        if not settings.summaries and self.backlog == "summary":
            self.backlog = "all"
        if not settings.digest:
            self.wanted_reasons -= {"digest"}

    @property
    def url(self) -> str:
        return self._url.get() or self.default_url

    async def close(self) -> None:
        await self.client.aclose()

    def authorization(self) -> dict[str, str]:
        return {"authorization": f"Bearer {token}"} if (token := self._token.get()) else {}

    async def post(self, body: bytes, headers: dict[str, str] = JSON, url: str = "") -> None:
        await request(
            self.client, "POST", url or self.url, content=body, headers=headers | self.authorization()
        )
