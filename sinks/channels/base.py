"""What a channel is, and the two ways in which a send can fail. Their messages are logged and stored."""

from typing import Protocol

from schemas.incidents import LinkedEvent

CLOUD_EVENT_TYPE = "application/cloudevents+json"


class TryLaterError(Exception):
    def __init__(self, reason: str, wait_s: float = 0) -> None:
        super().__init__(reason)
        self.wait_s = wait_s


class RefusedError(Exception):
    """Sending it again would get the same answer."""


class Channel(Protocol):
    name: str
    # People get alerts; machines get every revision of every incident.
    for_people: bool

    async def send(self, event: LinkedEvent, body: bytes) -> None:
        """`body` is the event as JSON."""

    async def close(self) -> None: ...
