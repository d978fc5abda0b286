"""Runs the dashboard on a thread of its own, beside whatever else the command does."""

import errno
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext

import uvicorn

from schemas.errors import UserError
from sinks.database.connection import Database
from warpvane.settings.all import Settings
from warpvane.web.app import create_app, open_services
from warpvane.web.settings import http_address
from warpvane.web.sign_in_link import SignInLink

MAX_CONNECTIONS = 512
_STOP_S = 5


def _listen(host: str, port: int, or_any: bool) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if or_any and error.errno == errno.EADDRINUSE:
            return _listen(host, 0, False)
        cause = (error.strerror or "").partition(" (while")[0]
        raise UserError(f"can't listen on {host}:{port}: {cause}; pass another --port") from error


@contextmanager
def dashboard(
    database: Database,
    settings: Settings,
    port: int | None,
    simulated: bool = False,
    link: SignInLink | None = None,
) -> Iterator[str]:
    """Yields its address. With no `port` it takes `web.port`, or any other if that one is taken.

    `link` is offered if there is no other way to be an operator.
    """
    services, web = open_services(database, settings, simulated, link), settings.web
    # uvicorn's lines on starting and stopping would only repeat ours.
    logging.getLogger("uvicorn").setLevel(logging.WARNING)
    config = uvicorn.Config(
        create_app(services),
        log_config=None,
        access_log=False,
        # The peer's address decides whether a proxy is trusted, so no header may stand in for it.
        proxy_headers=False,
        server_header=False,
        lifespan="off",
        ws="none",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_graceful_shutdown=_STOP_S,
    )
    listener, server = (
        _listen(web.host, web.port if port is None else port, port is None),
        uvicorn.Server(config),
    )
    # asyncio sets this only on its own sockets, and without it each answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address = http_address(*listener.getsockname()[:2])
    offer = link.offered_at(address) if link and web.needs_sign_in_link else nullcontext()
    thread = threading.Thread(target=server.run, args=([listener],), name="dashboard", daemon=True)
    with closing(listener), offer, services.view_cache.kept_fresh(), services.rankings.kept_fresh():
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()
