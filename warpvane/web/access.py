"""Who is calling: by a token, a session that a token opened, or a trusted proxy's word."""

import getpass
import hmac
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv6Address, ip_address, ip_network
from typing import NamedTuple

from fastapi import HTTPException, Request

from schemas.errors import UserError
from schemas.secret_files import read_secret
from schemas.text import clean_name
from sinks.matching import is_among
from warpvane.web.settings import Grant, Role, Token, WebSettings, in_list

COOKIE = "warpvane_session"
# Too many to guess at any rate, so wrong tries need no limit.
MIN_TOKEN_CHARS = 20


class Identity(NamedTuple):
    name: str
    # The projects that it sees, and those that it may act on. None is all.
    scope: frozenset[str] | None
    operates: frozenset[str] | None
    by_session: bool = False

    @property
    def role(self) -> Role:
        return "viewer" if self.operates == frozenset() else "operator"

    def may_operate(self, project: str) -> bool:
        return self.operates is None or project in self.operates

    def must_operate(self, project: str) -> None:
        if not self.may_operate(project):
            raise HTTPException(403, "this needs the operator role")


def _identity(name: str, grants: Iterable[Grant | Token]) -> Identity:
    def projects(own: list[Grant | Token]) -> frozenset[str] | None:
        names = frozenset(each.project or "" for each in own)
        return None if "" in names else names

    given = list(grants)
    return Identity(name, projects(given), projects([each for each in given if each.role == "operator"]))


def _tokens(settings: WebSettings) -> Iterator[tuple[str, str, Token]]:
    """Each one's setting, its secret and its rights."""
    plain: dict[Role, str] = {"operator": settings.operator_token, "viewer": settings.viewer_token}
    for role, secret in plain.items():
        if secret:
            yield f"web.{role}_token", secret, Token(role, "-", role)
    for each in settings.tokens:
        setting = f"the token_file of web.tokens {each.name!r}"
        yield setting, read_secret(setting, each.token_file), each


def _login_name() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return "local"


def _signature(secret: bytes, expires_s: str) -> bytes:
    return hmac.new(secret, f"session until {expires_s}".encode(), "sha256").hexdigest().encode()


class Access:
    def __init__(self, settings: WebSettings) -> None:
        if not (settings.is_loopback or settings.is_guarded):
            raise UserError(
                f"web.host {settings.host} is not loopback, so it needs web.operator_token, web.viewer_token,"
                " web.tokens or web.proxy; docs/api.md says how"
            )
        self._settings = settings
        self._proxies = [ip_network(each, strict=False) for each in in_list(settings.proxy.addresses)]
        self._by_secret: dict[bytes, Identity] = {}
        for setting, secret, token in _tokens(settings):
            if len(secret := secret.strip()) < MIN_TOKEN_CHARS or not (
                secret.isascii() and secret.isprintable()
            ):
                raise UserError(
                    f"{setting} needs at least {MIN_TOKEN_CHARS} ASCII characters; try `openssl rand -hex 24`"
                )
            if secret.encode() in self._by_secret:
                raise UserError(f"{setting} is the same as another token")
            self._by_secret[secret.encode()] = _identity(token.name, [token])

    def identify(self, request: Request) -> Identity:
        if not self._settings.is_guarded:
            return _identity(_login_name(), [Grant(user="*", role=self._settings.local_role)])
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        # A proxy may pass its own bearer token on, which is none of ours.
        secret = self._find(token) if scheme.lower() == "bearer" else None
        if secret:
            return self._by_secret[secret]
        if found := self._by_proxy(request) or self._by_session(request.cookies.get(COOKIE, "")):
            return found
        how = "a valid token" if self._by_secret else "the sign-in proxy"
        raise HTTPException(401, f"this needs {how}", {"WWW-Authenticate": "Bearer"})

    def _find(self, token: str) -> bytes | None:
        given = token.strip().encode(errors="replace")
        return next((secret for secret in self._by_secret if hmac.compare_digest(secret, given)), None)

    def open_session(self, token: str) -> tuple[str, Identity]:
        """The cookie isn't the token, and is signed with it, so changing a token ends its sessions."""
        if not (secret := self._find(token)):
            raise HTTPException(401, "that is not a valid token", {"WWW-Authenticate": "Bearer"})
        expires_s = str(int(time.time()) + self._settings.session_hours * 3600)
        cookie = f"{expires_s}.{_signature(secret, expires_s).decode()}"
        return cookie, self._by_secret[secret]._replace(by_session=True)

    def _by_session(self, cookie: str) -> Identity | None:
        expires_s, _, signature = cookie.partition(".")
        if cookie.isascii() and expires_s.isdigit() and len(expires_s) < 12 and int(expires_s) > time.time():
            for secret, identity in self._by_secret.items():
                if hmac.compare_digest(_signature(secret, expires_s), signature.encode()):
                    return identity._replace(by_session=True)
        return None

    def _by_proxy(self, request: Request) -> Identity | None:
        proxy = self._settings.proxy
        if not (self._proxies and request.client and (users := request.headers.getlist(proxy.user_header))):
            return None
        peer = ip_address(request.client.host)
        peer = (isinstance(peer, IPv6Address) and peer.ipv4_mapped) or peer
        # Two names mean that the proxy added its own to one that the caller made up.
        if len(users) > 1 or not users[0] or not any(peer in each for each in self._proxies):
            return None
        groups = in_list(",".join(request.headers.getlist(proxy.groups_header)))
        grants = [
            each
            for each in proxy.grants
            if any(is_among(name, [each.user or each.group]) for name in (users if each.user else groups))
        ]
        if not grants:
            raise HTTPException(403, "you are signed in, but no grant in web.proxy covers you")
        return _identity(clean_name(users[0]), grants)
