"""The sinks' settings, apart from the sinks so that reading them loads no driver."""

from typing import Annotated

from msgspec import Meta, Struct

from schemas.text import check_http_url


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
        check_http_url("webhook_url", self.webhook_url)
        check_http_url("slack_webhook_url", self.slack_webhook_url)
