"""A generic webhook: the CloudEvent as it is."""

from schemas.incidents import AnomalyEvent
from sinks.channels.base import CLOUD_EVENT_TYPE
from sinks.channels.http import HttpChannel


class Webhook(HttpChannel):
    name = "webhook"

    async def send(self, event: AnomalyEvent, body: bytes) -> None:
        await self.post(body, {"content-type": CLOUD_EVENT_TYPE, "webhook-id": event.id})
