"""A browser's session, as it is signed and kept in a cookie."""

import hashlib
import hmac
import re
import secrets
import time
from typing import NamedTuple, Self

from fastapi import Request

COOKIE = "warpvane_session"
# A browser sends a host's cookies to every port of it, and so to whatever another user serves there.
# The page therefore also keeps a key in its storage, which is for one port alone, and sends it here.
KEY_HEADER = "x-warpvane-key"
_FORM = re.compile(r"([0-9]{1,11})\.([0-9a-f]{32})\.([0-9a-f]{64})\.([0-9a-f]{64})")


def cookie_name(request: Request) -> str:
    """With the port, so that two dashboards on one host don't replace each other's session."""
    port = re.search(r":([0-9]+)$", request.headers.get("host", ""))
    return f"{COOKIE}_{port[1]}" if port else COOKIE


def _key_digest(request: Request) -> str:
    return hashlib.sha256(request.headers.get(KEY_HEADER, "").encode()).hexdigest()


class SessionCookie(NamedTuple):
    expires_s: int
    id: str
    key_digest: str
    signature: str = ""

    @classmethod
    def new(cls, request: Request, secret: bytes, hours: int) -> Self:
        unsigned = cls(int(time.time()) + hours * 3600, secrets.token_hex(16), _key_digest(request))
        return unsigned._replace(signature=unsigned._signature_by(secret))

    @classmethod
    def sent_with(cls, request: Request) -> Self | None:
        """None unless the request has one that has yet to expire."""
        parts = _FORM.fullmatch(request.cookies.get(cookie_name(request), ""))
        if not parts or int(parts[1]) <= time.time():
            return None
        return cls(int(parts[1]), parts[2], parts[3], parts[4])

    def __str__(self) -> str:
        return ".".join(map(str, self))

    def _signature_by(self, secret: bytes) -> str:
        signed = f"session {self.id} with key {self.key_digest} until {self.expires_s}"
        return hmac.new(secret, signed.encode(), "sha256").hexdigest()

    def is_signed_by(self, secret: bytes) -> bool:
        return hmac.compare_digest(self._signature_by(secret), self.signature)

    def has_its_key(self, request: Request) -> bool:
        return hmac.compare_digest(_key_digest(request), self.key_digest)
