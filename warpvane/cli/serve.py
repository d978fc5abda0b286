"""`serve`: the dashboard, the API and the metrics."""

import asyncio
import logging
import sys
from typing import Annotated

import typer

from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import DEMO_FILE, ConfigOption, DatabaseOption, PortOption, settings_from
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal

logger = logging.getLogger(__name__)

# A request gives up the GIL at each read and write. While a cluster view is being built, it would
# wait the default 5 ms each time to get it back.
_SWITCH_S = 0.0005


def serve(
    port: PortOption = None,
    host: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Where to serve. Anything but loopback needs tokens or a proxy (web.host).",
        ),
    ] = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """Serve the dashboard, /api/v1 and /metrics.

    Give it the workers' settings, since prices and projects come from there. With no tokens and no proxy,
    everyone on this machine may view, and it says where your own sign-in link is.

    Example: warpvane serve --database postgresql://localhost/warpvane --port 8470
    """
    # The web stack takes a second to load, which --help should not pay.
    from warpvane.web.access import Access
    from warpvane.web.server import dashboard
    from warpvane.web.sign_in_link import SignInLink

    settings = settings_from(config, database=database, more={("web", "host"): host, ("web", "port"): port})
    # An unsafe address is refused before anything else is tried.
    Access(settings.web)
    log_to_stderr(settings.service.log_format)
    sys.setswitchinterval(_SWITCH_S)

    async def until_stopped() -> None:
        stop, link = stop_on_signal(), SignInLink()
        with (
            open_database(config, database) as (opened, _),
            dashboard(opened, settings, settings.web.port, opened.name == str(DEMO_FILE), link) as url,
        ):
            logger.info("the dashboard is at %s", url)
            link.announce(logger.info)
            await stop.wait()

    asyncio.run(until_stopped())
