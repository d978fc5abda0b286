"""A Slack incoming webhook, to which every message is a new one."""

from collections.abc import Iterator, Sequence

from schemas.incidents import encode_json
from sinks.alerts.channels.base import Notice
from sinks.alerts.channels.http import HttpChannel
from sinks.alerts.channels.slack_blocks import Json, messages

# Slack takes about one message a second in a channel.
SLACK_GAP_S = 1.0


def unsent(notice: Notice, parts: Sequence[Json]) -> Iterator[Json]:
    """Notes each part once the caller has sent it, so that a second try goes on where the first failed."""
    id, count = notice.memo.get("parts_sent", ("", 0))
    for number in range(count if id == notice.event.id else 0, len(parts)):
        yield parts[number]
        notice.memo["parts_sent"] = notice.event.id, number + 1


class SlackWebhook(HttpChannel):
    gap_s = SLACK_GAP_S

    async def send(self, notice: Notice) -> None:
        for message in unsent(notice, messages(notice)):
            await self.post(encode_json(message))
