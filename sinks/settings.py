"""The sinks' settings, apart from the sinks so that reading them loads no driver."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from schemas.text import check_http_url

# Where the page is in the source. Set a URL wherever your people can open it.
DETECTORS_PAGE = "docs/detectors.md"


class DatabaseSettings(Struct, frozen=True):
    url: str = ""
    # Turn this off where the services' database role may not change the schema.
    auto_migrate: bool = True


class NotifySettings(Struct, frozen=True):
    webhook_url: str = ""
    slack_webhook_url: str = ""
    publish_anomalies: bool = True
    timeout_s: Annotated[int, Meta(ge=1, le=60)] = 15
    detectors_url: str = DETECTORS_PAGE

    def __post_init__(self) -> None:
        check_http_url("webhook_url", self.webhook_url)
        check_http_url("slack_webhook_url", self.slack_webhook_url)
        if self.detectors_url != DETECTORS_PAGE:
            check_http_url("detectors_url", self.detectors_url)
        if not re.fullmatch(r"[^\s#<>|]{1,1000}", self.detectors_url):
            raise ValueError("detectors_url must be a page's URL, with no spaces and no # part")
