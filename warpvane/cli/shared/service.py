"""Logging and stopping on a signal, for the long-running commands."""

import asyncio
import json
import logging
import signal
import time
from datetime import UTC, datetime

from schemas.text import printable


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """A line break in a name would pass for another entry."""
        return printable(" ".join(super().formatMessage(record).splitlines()))


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def log_to_stderr(log_format: str = "text") -> None:
    logging.Formatter.converter = time.gmtime
    handler, text = (
        logging.StreamHandler(),
        _Lines("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"),
    )
    handler.setFormatter(_JsonLines() if log_format == "json" else text)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.getLogger("alembic").setLevel(logging.WARNING)
    # These log each request's URL, which can be a secret.
    for library in ("httpx", "httpcore", "urllib3"):
        logging.getLogger(library).setLevel(logging.ERROR)


def logs_json() -> bool:
    return any(isinstance(handler.formatter, _JsonLines) for handler in logging.getLogger().handlers)


def stop_on_signal(after_s: float | None = None) -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if after_s is not None:
        loop.call_later(after_s, stop.set)
    return stop
