"""Where the links in alerts and reports lead, when the settings don't say."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from sinks.incidents.links import is_on_web
from sinks.settings import DETECTORS_PAGE, NotifySettings
from warpvane.settings.common import CommonSettings
from warpvane.web.settings import WebSettings, http_address, in_list

# In a checkout it is a symbolic link to docs/, and the wheel has the files themselves.
MANUAL = Path(__file__).with_name("docs").resolve()
_RUNBOOKS_PATH, _INCIDENT_PATH = "/docs/detectors", "/incidents/{id}"


def with_links(settings: CommonSettings, served_at: str | None = None) -> NotifySettings:
    """`served_at` is where a dashboard listens. With no dashboard, the runbooks are the installed file."""
    notify = settings.notify
    if settings.web.url and not notify.incident_url:
        notify = replace(notify, incident_url=settings.web.url.rstrip("/") + _INCIDENT_PATH)
    if notify.detectors_url != DETECTORS_PAGE:
        return notify
    configured = re.fullmatch(r"(https?://[^/]+)" + re.escape(_INCIDENT_PATH), notify.incident_url)
    dashboard = (
        settings.web.url.rstrip("/") or (configured and configured[1]) or _by_name(settings.web, served_at)
    )
    shipped = dashboard + _RUNBOOKS_PATH if dashboard else (MANUAL / "detectors.md").as_uri()
    return replace(notify, detectors_url=shipped)


def with_service_links(settings: CommonSettings) -> NotifySettings:
    """For `notify`, whose dashboard is the `serve` that shares its settings. Port 0 could be any."""
    web = settings.web
    return with_links(settings, http_address(web.host, web.port) if web.port else None)


def runbooks_on_dashboard(settings: CommonSettings) -> str:
    """A path opens however the browser came here, as through a tunnel."""
    return url if is_on_web(url := settings.notify.detectors_url) else _RUNBOOKS_PATH


def _by_name(web: WebSettings, address: str | None) -> str | None:
    """A dashboard that other machines can reach is read from them, where 127.0.0.1 leads nowhere."""
    names = [each for each in in_list(web.allowed_hosts) if not {"*", "?"} & set(each)]
    port = urlsplit(address or "").port
    return http_address(names[0], port) if names and port and not web.is_loopback else address
