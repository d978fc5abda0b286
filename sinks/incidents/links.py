"""The links from an alert to its runbook and to the incident's own page."""

from typing import Any

from msgspec.structs import asdict

from schemas.incidents import AnomalyEvent, LinkedEvent, encode_json
from sinks.settings import NotifySettings


def docs_url(page_url: str, kind: str) -> str:
    return f"{page_url}#{kind}"


def is_on_web(url: str) -> bool:
    """Slack and PagerDuty can't link to a file."""
    return url.lower().startswith(("http://", "https://"))


def incident_url(settings: NotifySettings, id: str) -> str | None:
    return settings.incident_url.replace("{id}", id) or None


def linked(event: AnomalyEvent, **more: str | bool | None) -> tuple[LinkedEvent, bytes]:
    """The event with whichever of `more` are set, and its JSON."""
    given: dict[str, Any] = {name: value for name, value in more.items() if value}
    whole = LinkedEvent(**asdict(event) | given)
    return whole, encode_json(whole)
