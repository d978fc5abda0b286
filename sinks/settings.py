"""The sinks' settings, apart from the sinks so that reading them loads no driver."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct


class DatabaseSettings(Struct, frozen=True):
    url: str = ""
    # Turn this off where the services' database role may not change the schema.
    auto_migrate: bool = True


class NotifySettings(Struct, frozen=True):
    webhook_url: str = ""
    slack_webhook_url: str = ""
    publish_anomalies: bool = True
    timeout_s: Annotated[int, Meta(ge=1, le=60)] = 15

    def __post_init__(self) -> None:
        for name in ("webhook_url", "slack_webhook_url"):
            if (url := getattr(self, name)) and not _is_http(url):
                # The URL is a secret, so the message doesn't repeat it.
                raise ValueError(f"{name} must be an http:// or https:// URL")


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and url.isprintable()
        )
    except ValueError:
        return False
