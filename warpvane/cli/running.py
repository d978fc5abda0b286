"""What every long-running command does alike."""

import asyncio
import logging
import signal
import time


def log_to_stderr() -> None:
    logging.Formatter.converter = time.gmtime
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%SZ"
    )
    logging.getLogger("alembic").setLevel(logging.WARNING)
    # These log each request's URL, which can be a secret.
    for library in ("httpx", "httpcore", "urllib3"):
        logging.getLogger(library).setLevel(logging.ERROR)


def stop_on_signal(after_s: float | None = None) -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if after_s is not None:
        loop.call_later(after_s, stop.set)
    return stop
