"""Authenticates a caller: by a token, by a session from a token or the sign-in link, or through a proxy."""

import getpass
import hmac
import logging
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Literal, NamedTuple

from fastapi import HTTPException, Request

from schemas.clock import to_datetime
from schemas.errors import UserError
from schemas.matching import is_among
from schemas.secret_files import read_secret
from schemas.text import clean_name, listed
from sinks.database.connection import Database
from sinks.database.ended_sessions import end_session, has_ended
from warpvane.names import check_known
from warpvane.web.cookies import SessionCookie
from warpvane.web.settings import Grant, Role, Token, WebSettings, in_list
from warpvane.web.sign_in_link import SignInLink

logger = logging.getLogger(__name__)

Proof = Literal["token", "link", "proxy"]
# Too many to guess at any rate, so wrong tries need no limit.
MIN_TOKEN_CHARS = 20


class Identity(NamedTuple):
    name: str
    # The projects that it sees, and those that it may act on. None is all.
    scope: frozenset[str] | None
    operates: frozenset[str] | None
    # None for a caller who hasn't signed in.
    proof: Proof | None = None
    by_session: bool = False

    @property
    def role(self) -> Role:
        return "viewer" if self.operates == frozenset() else "operator"

    def may_operate(self, project: str) -> bool:
        return self.operates is None or project in self.operates

    def must_operate(self, project: str) -> None:
        if not self.may_operate(project):
            raise HTTPException(403, "this needs the operator role")


def _identity(name: str, grants: Iterable[Grant | Token], proof: Proof) -> Identity:
    def projects(own: list[Grant | Token]) -> frozenset[str] | None:
        names = frozenset(each.project or "" for each in own)
        return None if "" in names else names

    given = list(grants)
    operated = projects([each for each in given if each.role == "operator"])
    return Identity(name, projects(given), operated, proof)


def _tokens(settings: WebSettings) -> Iterator[tuple[str, str, Token]]:
    """Each token's setting, its secret and its rights."""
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


def _as_bytes(token: str) -> bytes:
    return token.strip().encode(errors="replace")


def _unknown(cause: str) -> HTTPException:
    return HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})


def warn_of_unknown_projects(settings: WebSettings, known: list[str]) -> None:
    """One team's misspelt project is no reason to keep the dashboard from everyone."""
    named = [(f"web.tokens {each.name!r}", each.project) for each in settings.tokens]
    named += [(f"web.proxy.grants {o.user or o.group!r}", o.project) for o in settings.proxy.grants]
    for setting, project in named:
        try:
            check_known("project", project, known)
        except UserError as error:
            logger.warning("%s gives no access: %s. Projects are named in billing.pools", setting, error)


class Access:
    def __init__(
        self, settings: WebSettings, link: SignInLink | None = None, projects: Collection[str] = ()
    ) -> None:
        if not (settings.is_loopback or settings.is_guarded):
            raise UserError(
                f"web.host {settings.host} is not loopback, so it needs web.operator_token, web.viewer_token,"
                " web.tokens or web.proxy; docs/api.md says how"
            )
        self._settings, self._projects = settings, projects
        self.link = link or SignInLink()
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
            self._by_secret[secret.encode()] = _identity(token.name, [token], "token")
        # The link's sessions are signed with a secret that is never stored, and so end with this process.
        self._link_secret = secrets.token_bytes()
        self._by_signer = self._by_secret | {self._link_secret: Identity(_login_name(), None, None, "link")}

    def identify(self, request: Request, database: Database) -> Identity:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        # A proxy may pass its own bearer token on, which is none of ours.
        secret = self._find(token) if scheme.lower() == "bearer" else None
        if secret:
            return self._with_a_project(self._by_secret[secret])
        if found := self._by_proxy(request) or self._by_session(request, database):
            return self._with_a_project(found)
        if self._settings.is_guarded:
            how = "a valid token" if self._by_secret else "the sign-in proxy"
            raise _unknown(f"this needs {how}")
        if self._settings.local_role == "operator":
            return Identity(_login_name(), None, None)
        return Identity("anonymous", None, frozenset())

    def _with_a_project(self, caller: Identity) -> Identity:
        """A caller whose project is misspelt would see an empty fleet, with nothing wrong in it."""
        if caller.scope is None or not caller.scope.isdisjoint(self._projects):
            return caller
        names = listed([repr(each) for each in sorted(caller.scope)])
        cause = f"your access is to project {names}, which no rule in the server's billing.pools names"
        # A browser is asked for another token.
        raise _unknown(cause) if caller.by_session else HTTPException(403, cause)

    def _find(self, token: str) -> bytes | None:
        given = _as_bytes(token)
        return next((secret for secret in self._by_secret if hmac.compare_digest(secret, given)), None)

    def open_session(self, token: str, request: Request) -> tuple[SessionCookie, Identity]:
        """The cookie isn't the token, and is signed with it, so changing a token ends its sessions."""
        secret = self._link_secret if self.link.redeem(_as_bytes(token)) else self._find(token)
        if not secret:
            raise _unknown(
                "that is not a valid token"
                if self._settings.is_guarded
                else "that sign-in link has been used, or is from before the last start"
            )
        cookie = SessionCookie.new(request, secret, self._settings.session_hours)
        return cookie, self._with_a_project(self._by_signer[secret])._replace(by_session=True)

    def end_session(self, request: Request, database: Database) -> None:
        if (cookie := SessionCookie.sent_with(request)) and self._signer(cookie):
            end_session(database, cookie.id, to_datetime(cookie.expires_s * 1000))

    def _signer(self, cookie: SessionCookie) -> Identity | None:
        return next((each for secret, each in self._by_signer.items() if cookie.is_signed_by(secret)), None)

    def _by_session(self, request: Request, database: Database) -> Identity | None:
        cookie = SessionCookie.sent_with(request)
        if not (cookie and (identity := self._signer(cookie))) or has_ended(database, cookie.id):
            return None
        # A download can't carry the page's key, so the cookie alone still reads.
        operates = identity.operates if cookie.has_its_key(request) else frozenset()
        return identity._replace(operates=operates, by_session=True)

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
        return _identity(clean_name(users[0]), grants, "proxy")
