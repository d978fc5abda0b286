"""Posting to a URL that is itself the secret."""

import re

import httpx

from sinks.channels.base import RefusedError, TryLaterError

_PASSING_STATUSES = (408, 425, 429)
_MAX_RETRY_AFTER_S = 3600


class HttpChannel:
    for_people = True

    def __init__(self, url: str) -> None:
        self._url = url
        # The notifier puts one deadline on the whole send.
        self._client = httpx.AsyncClient(timeout=None, headers={"user-agent": "warpvane"})

    async def close(self) -> None:
        await self._client.aclose()

    async def post(self, body: bytes, headers: dict[str, str]) -> None:
        try:
            async with self._client.stream("POST", self._url, content=body, headers=headers) as response:
                if response.is_success:
                    return
                answer = await anext(response.aiter_bytes(64), b"")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            # Only the type, since the text may quote the URL.
            raise TryLaterError(type(error).__name__) from None
        # Slack answers with one word, such as `channel_is_archived`. An error page might echo the URL.
        word = answer.decode() if re.fullmatch(rb"[a-z]+(_[a-z]+)+", answer) else ""
        reason = f"HTTP {response.status_code} {word if word not in self._url else ''}".strip()
        if response.is_server_error or response.status_code in _PASSING_STATUSES:
            retry_after = re.fullmatch("[0-9]{1,9}", response.headers.get("retry-after", ""))
            raise TryLaterError(reason, min(int(retry_after[0]), _MAX_RETRY_AFTER_S) if retry_after else 0)
        raise RefusedError(reason)
