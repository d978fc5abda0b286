"""A Slack incoming webhook, to which every message is a new one."""

from schemas.incidents import encode_json
from sinks.channels.base import Notice
from sinks.channels.http import HttpChannel
from sinks.channels.slack_blocks import message

# Slack takes about one message a second in a channel.
SLACK_GAP_S = 1.0


class SlackWebhook(HttpChannel):
    gap_s = SLACK_GAP_S

    async def send(self, notice: Notice) -> None:
        await self.post(encode_json(message(notice)))
