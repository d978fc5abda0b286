"""A generic webhook: the CloudEvent as it is, under Standard Webhooks' headers."""

import base64
import hmac
import time

from sinks.alerts.channels.base import CLOUD_EVENT_TYPE, Notice
from sinks.alerts.channels.http import HttpChannel
from sinks.alerts.channels.secrets import Secret
from sinks.settings import ChannelSettings

_KEY_BYTES = range(24, 65)


def _keys(name: str, secrets: str) -> list[bytes]:
    """Several, with spaces between, sign side by side while a receiver changes over."""
    try:
        texts = [each.removeprefix("whsec_") for each in secrets.split()]
        keys = [base64.b64decode(each + "=" * (-len(each) % 4), validate=True) for each in texts]
    except ValueError:
        keys = []
    if not keys or any(len(key) not in _KEY_BYTES for key in keys):
        raise ValueError(
            f"{name} must be whsec_ and then 24 to 64 bytes in base64; "
            "`echo whsec_$(openssl rand -base64 32)` makes one"
        )
    return keys


class Webhook(HttpChannel):
    # Its receiver may well keep track of what is open.
    keeps_state = True

    def __init__(self, settings: ChannelSettings) -> None:
        self._secret = Secret(settings, "secret", _keys)
        super().__init__(settings)

    async def send(self, notice: Notice) -> None:
        # Each try is signed anew, since receivers refuse a timestamp that is five minutes old.
        id, timestamp = notice.event.id, str(int(time.time()))
        headers = {"content-type": CLOUD_EVENT_TYPE, "webhook-id": id, "webhook-timestamp": timestamp}
        if secrets := self._secret.get():
            signed = f"{id}.{timestamp}.".encode() + notice.body
            signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")) for key in _keys("", secrets))
            headers["webhook-signature"] = " ".join(f"v1,{each.decode()}" for each in signatures)
        await self.post(notice.body, headers)
