"""The link that makes an operator of whoever started a dashboard that has no tokens and no proxy."""

import fcntl
import hmac
import logging
import os
import secrets
import shlex
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

logger = logging.getLogger(__name__)


class SignInLink:
    """A link works once, so a copy in a browser's history is worthless. The next one is in `path`."""

    def __init__(self) -> None:
        self._address = ""
        self._code = ""
        self._file: IO[bytes] | None = None
        self._redeeming = threading.Lock()

    @property
    def url(self) -> str:
        # A browser sends the fragment to no server, so it is in no access log and no Referer.
        return f"{self._address}/#sign-in={self._code}"

    @property
    def path(self) -> str | None:
        return self._file.name if self._file else None

    @contextmanager
    def offered_at(self, address: str) -> Iterator[None]:
        self._address = address
        with ExitStack() as stack:
            try:
                # Only its owner can read it. Under systemd the unit's /tmp is out of everyone's sight.
                folder = os.environ.get("RUNTIME_DIRECTORY")
                self._file = stack.enter_context(
                    tempfile.NamedTemporaryFile(buffering=0, prefix="warpvane-sign-in-", dir=folder)
                )
                # systemd-tmpfiles deletes old files from /tmp unless they are locked.
                fcntl.flock(self._file, fcntl.LOCK_SH)
                self._renew()
            except OSError as error:
                logger.warning("the sign-in link can't be kept in a file: %s", error)
                self._file = None
                self._renew()
            yield

    def _renew(self) -> None:
        self._code = secrets.token_hex(16)
        if self._file:
            # Every link is as long as the last.
            os.pwrite(self._file.fileno(), f"{self.url}\n".encode(), 0)

    def redeem(self, code: bytes) -> bool:
        with self._redeeming:
            if is_right := bool(self._code) and hmac.compare_digest(self._code.encode(), code):
                self._renew()
            return is_right

    def announce(self, log: Callable[[str], object]) -> None:
        """The link itself goes only to a terminal, since any other output may be kept for others to read."""
        if self._code and sys.stdout.isatty():
            print(f"To sign in as operator, open this link, which works once: {self.url}", flush=True)
        if self.path:
            log(f"Callers are viewers. For an operator's sign-in link, run: cat {shlex.quote(self.path)}")
