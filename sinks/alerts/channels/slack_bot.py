"""Slack's Web API: one message for each incident, edited as it changes, with follow-ups in its thread."""

import asyncio
import html
import logging
import re
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from schemas.incidents import LinkedEvent, encode_json
from sinks.alerts.channels.base import FOR_PEOPLE, NEWS, Notice, RefusedError, TryLaterError
from sinks.alerts.channels.chart import draw_chart
from sinks.alerts.channels.http import JSON, HttpChannel, error_word, request
from sinks.alerts.channels.secrets import Secret, check_app_token
from sinks.alerts.channels.slack import SLACK_GAP_S, unsent
from sinks.alerts.channels.slack_blocks import follow_up, messages
from sinks.alerts.channels.slack_buttons import with_buttons
from sinks.alerts.channels.slack_users import SlackUsers
from sinks.settings import ChannelSettings

logger = logging.getLogger(__name__)

_PASSING_ERRORS = {
    *("ratelimited", "rate_limited", "message_limit_exceeded"),
    *("internal_error", "fatal_error", "service_unavailable", "request_timeout"),
    *("team_added_to_org", "org_login_required", "update_failed"),
}
_MESSAGE_GONE = {"message_not_found", "cant_update_message", "edit_window_closed", "channel_not_found"}
_CHART_TRIES, _CHART_TIMEOUT_S = 2, 5
_OWNER_TRIES, _OWNER_TIMEOUT_S = 3, 4
# The key under which a memo holds the memo of the owner's thread.
_OWNER = "owner"


class SlackBot(HttpChannel):
    default_url = "https://slack.com/api"
    wanted_reasons = FOR_PEOPLE | {"edit"}
    keeps_state = True
    gap_s = SLACK_GAP_S

    def __init__(self, settings: ChannelSettings) -> None:
        self.app_token = Secret(settings, "app_token", check_app_token)
        self.has_buttons = bool(self.app_token.get())
        super().__init__(settings)
        self._channel = settings.channel
        self._users = SlackUsers(settings, partial(self._call, as_form=True))

    async def send(self, notice: Notice) -> None:
        """The channel has a thread of its own unless the owner's is enough. Each goes on to the end."""
        memo = notice.memo
        # A reminder means that the owner hasn't answered.
        owner_may_do = notice.direct == "instead" or (notice.reason not in NEWS and _OWNER in memo)
        if owner_may_do and notice.reason != "reminder" and not memo.get("ts"):
            if not await self._tell_owner(notice):
                await self._tell_channel(notice)
            return
        await self._tell_channel(notice)
        await self._tell_owner(notice)

    async def _tell_owner(self, notice: Notice) -> bool:
        """Returns whether they have it. Once they can't be reached, they are not tried again."""
        if not isinstance(notice.event, LinkedEvent) or not (user := notice.event.data.user):
            return False
        own = notice.memo.get(_OWNER, {})
        if own.get("user") != user:
            if not (notice.direct and notice.reason in NEWS):
                return False
            own = notice.memo[_OWNER] = {"user": user}
        if own.get("is_unreachable"):
            return False
        try:
            async with asyncio.timeout(_OWNER_TIMEOUT_S):
                own["conversation"] = own.get("conversation") or await self._users.open_conversation(user)
                await self._post(replace(notice, memo=own, to_owner=True), own["conversation"])
        except (RefusedError, TryLaterError, TimeoutError) as error:
            reason, own["failures"] = str(error) or "timed out", own.get("failures", 0) + 1
            if not isinstance(error, RefusedError) and own["failures"] < _OWNER_TRIES:
                # Without Slack's wait, which is for one method and would hold up the whole channel.
                raise TryLaterError(reason) from None
            logger.warning(
                "%s: %s goes to the channel, and not to %s: %s", self.name, notice.event.subject, user, reason
            )
            own["is_unreachable"] = True
            return False
        own["failures"] = 0
        await self._add_chart(notice, own)
        return True

    async def _tell_channel(self, notice: Notice) -> None:
        await self._post(notice, self._channel)
        await self._add_chart(notice, notice.memo)

    async def _post(self, notice: Notice, channel: str) -> None:
        memo, id = notice.memo, notice.event.id
        # `posted` is the last event that made a message, which a second try must not make again.
        if memo.get("posted") != id:
            if not await self._edit(notice):
                if notice.reason == "edit":
                    return
                first = self._editable(notice)
                posted = await self._call("chat.postMessage", first | {"channel": channel})
                memo.pop("charts_tried", None)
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

    async def _reply(self, memo: dict[str, Any], message: dict[str, Any], broadcast: bool) -> None:
        thread = {"channel": memo["channel"], "thread_ts": memo["ts"], "reply_broadcast": broadcast}
        await self._call("chat.postMessage", message | thread)

    async def _edit(self, notice: Notice) -> bool:
        """False if there is no message to edit."""
        if not notice.memo.get("ts"):
            return False
        if notice.event.type == "warpvane.summary.reminder":
            return True
        whole = self._editable(notice)
        change = {name: whole[name] for name in ("text", "blocks", "parse")}
        try:
            await self._call("chat.update", change | {name: notice.memo[name] for name in ("channel", "ts")})
        except RefusedError as refusal:
            if str(refusal) not in _MESSAGE_GONE:
                raise
            return False
        return True

    async def _add_chart(self, notice: Notice, memo: dict[str, Any]) -> None:
        """The alert has arrived, so a failure here fails nothing. The next message tries once more."""
        event = notice.event
        if not isinstance(event, LinkedEvent) or memo.get("charts_tried", 0) >= _CHART_TRIES:
            return
        if not memo.get("ts") or not (png := await asyncio.to_thread(draw_chart, event.data.evidence)):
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

    def _editable(self, notice: Notice) -> dict[str, Any]:
        message = messages(notice, True)[0]
        return with_buttons(message, notice, self.name, self.signing_secret) if self.has_buttons else message

    @property
    def signing_secret(self) -> str:
        """Every process that may get a press has this one, whichever app-level token it uses."""
        return self._token.get()

    async def socket_url(self) -> str:
        """A secret, which is good for one Socket Mode connection."""
        answer = await self._call("apps.connections.open", {}, as_form=True, token=self.app_token.get())
        scheme = "ws" if self.url.startswith("http://") else "wss"
        if not re.fullmatch(rf"(wss|{scheme})://[\w.:-]+/[!-~]*", url := str(answer.get("url")), re.ASCII):
            raise TryLaterError("the answer is not Slack's")
        return url

    async def tell(self, channel_id: str, user_id: str, text: str) -> None:
        """Only that person sees it."""
        message = {"text": html.escape(text, quote=False), "mrkdwn": False, "parse": "none"}
        await self._call("chat.postEphemeral", message | {"channel": channel_id, "user": user_id})

    async def _call(
        self, method: str, arguments: dict[str, Any], as_form: bool = False, token: str = ""
    ) -> dict[str, Any]:
        url = f"{self.url.rstrip('/')}/{method}"
        headers = {"authorization": f"Bearer {token}"} if token else self.authorization()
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
