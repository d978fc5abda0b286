"""Slack's Web API: one message for each incident, edited as it changes, with follow-ups in its thread."""

import asyncio
import logging
from typing import Any

import msgspec

from schemas.incidents import LinkedEvent, encode_json
from sinks.alerts.channels.base import FOR_PEOPLE, Notice, RefusedError, TryLaterError
from sinks.alerts.channels.chart import draw_chart
from sinks.alerts.channels.http import JSON, HttpChannel, error_word, request
from sinks.alerts.channels.slack import SLACK_GAP_S, unsent
from sinks.alerts.channels.slack_blocks import follow_up, messages
from sinks.settings import ChannelSettings

logger = logging.getLogger(__name__)

_PASSING_ERRORS = {
    *("ratelimited", "rate_limited", "message_limit_exceeded"),
    *("internal_error", "fatal_error", "service_unavailable", "request_timeout"),
    *("team_added_to_org", "org_login_required", "update_failed"),
}
_MESSAGE_GONE = {"message_not_found", "cant_update_message", "edit_window_closed", "channel_not_found"}
_CHART_TRIES, _CHART_TIMEOUT_S = 2, 5


class SlackBot(HttpChannel):
    default_url = "https://slack.com/api"
    wanted_reasons = FOR_PEOPLE | {"edit"}
    keeps_state = True
    gap_s = SLACK_GAP_S

    def __init__(self, settings: ChannelSettings) -> None:
        super().__init__(settings)
        self._channel = settings.channel

    async def send(self, notice: Notice) -> None:
        memo, id = notice.memo, notice.event.id
        # `posted` is the last event that made a message, which a second try must not make again.
        if memo.get("posted") != id:
            if not await self._edit(notice):
                if notice.reason == "edit":
                    return
                first = messages(notice, True)[0]
                posted = await self._call("chat.postMessage", first | {"channel": self._channel})
                memo.clear()
                memo.update(channel=posted.get("channel"), ts=posted.get("ts"), began=id)
            elif notice.reason != "edit":
                # People who don't follow the thread must still see that it got worse, or that nobody came.
                broadcast = notice.reason in ("alert", "update", "reminder")
                await self._reply(memo, follow_up(notice)[0], broadcast)
            memo["posted"] = id
            await notice.remember()
        if notice.reason != "edit":
            parts = messages(notice, True) if memo.get("began") == id else follow_up(notice)
            for part in unsent(notice, parts[1:]):
                await self._reply(memo, part, broadcast=False)
        if isinstance(notice.event, LinkedEvent) and memo.get("charts_tried", 0) < _CHART_TRIES:
            await self._add_chart(notice.event, memo)

    async def _reply(self, memo: dict[str, Any], message: dict[str, Any], broadcast: bool) -> None:
        thread = {"channel": memo["channel"], "thread_ts": memo["ts"], "reply_broadcast": broadcast}
        await self._call("chat.postMessage", message | thread)

    async def _edit(self, notice: Notice) -> bool:
        """False if there is no message to edit."""
        if not notice.memo.get("ts"):
            return False
        if notice.event.type == "warpvane.summary.reminder":
            return True
        whole = messages(notice, True)[0]
        change = {name: whole[name] for name in ("text", "blocks", "parse")}
        try:
            await self._call("chat.update", change | {name: notice.memo[name] for name in ("channel", "ts")})
        except RefusedError as refusal:
            if str(refusal) not in _MESSAGE_GONE:
                raise
            return False
        return True

    async def _add_chart(self, event: LinkedEvent, memo: dict[str, Any]) -> None:
        """The alert has arrived, so a failure here fails nothing. The next message tries once more."""
        if not memo["ts"] or not (png := await asyncio.to_thread(draw_chart, event.data.evidence)):
            return
        memo["charts_tried"] = memo.get("charts_tried", 0) + 1
        about = {"filename": f"{event.subject}.png", "length": len(png), "alt_txt": "A chart of the evidence"}
        try:
            async with asyncio.timeout(_CHART_TIMEOUT_S):
                slot = await self._call("files.getUploadURLExternal", about, as_form=True)
                await request(self.client, "POST", str(slot.get("upload_url")), content=png)
                files = encode_json([{"id": slot.get("file_id"), "title": "Evidence"}]).decode()
                share = {"files": files, "channel_id": memo["channel"], "thread_ts": memo["ts"]}
                await self._call("files.completeUploadExternal", share, as_form=True)
        except (RefusedError, TryLaterError, TimeoutError) as error:
            logger.warning("%s: no chart for %s: %s", self.name, event.subject, str(error) or "timed out")
        else:
            memo["charts_tried"] = _CHART_TRIES

    async def _call(self, method: str, arguments: dict[str, Any], as_form: bool = False) -> dict[str, Any]:
        url, headers = f"{self.url.rstrip('/')}/{method}", self.authorization()
        options: dict[str, Any] = {"data": arguments, "headers": headers}
        if not as_form:
            options = {"content": encode_json(arguments), "headers": headers | JSON}
        body, wait_s = await request(self.client, "POST", url, read=True, **options)
        try:
            answer = msgspec.json.decode(body, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            raise TryLaterError("the answer is not Slack's") from None
        if answer.get("ok") is True:
            return answer
        # Slack reports most failures under HTTP 200.
        error = str(answer.get("error"))
        if error in _PASSING_ERRORS:
            raise TryLaterError(error, wait_s)
        if word := error_word(error, f"{url} {headers}"):
            raise RefusedError(word)
        raise TryLaterError("Slack answered ok: false")
