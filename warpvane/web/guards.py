"""Middleware: the checks on every request before it is routed, and the headers on every response."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from schemas.matching import is_among
from warpvane.web import pagerduty
from warpvane.web.settings import WebSettings, in_list

MAX_BODY_BYTES = 16_384
MAX_URL_BYTES = 8_192
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}
# The probes reveal nothing of the fleet, and a load balancer calls them by any host name.
_PROBES = ("/healthz", "/readyz")

_Refusal = tuple[int, str] | None


class Guards:
    def __init__(self, app: ASGIApp, settings: WebSettings) -> None:
        self._app = app
        names = "localhost", urlsplit(settings.url).hostname, *in_list(settings.allowed_hosts)
        self._hosts = [each.lower() for each in names if each]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("cache-control", "no-store")
            await send(message)

        app = self._app
        if scope["type"] == "http" and scope["path"] not in _PROBES:
            headers = Headers(scope=scope)
            if (
                refusal := self._dns_rebinding(headers)
                or _cross_site(scope, headers)
                or _malformed(scope, headers)
            ):
                app = JSONResponse({"detail": refusal[1]}, refusal[0])
        await app(scope, receive, with_headers)

    def _dns_rebinding(self, headers: Headers) -> _Refusal:
        """Refuses DNS rebinding: a stranger's host name can be made to resolve to us. An address can't."""
        name = ""
        try:
            ip_address(name := urlsplit(f"//{headers.get('host', '')}").hostname or "")
        except ValueError:
            if not is_among(name.rstrip("."), self._hosts):
                return 421, "this server doesn't answer to that name; add it to web.allowed_hosts"
        return None


def _cross_site(scope: Scope, headers: Headers) -> _Refusal:
    """Refuses cross-site requests. Another site may link to a page, and do nothing else."""
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site:
        is_foreign = site not in ("same-origin", "none")
    else:
        # Browsers leave that header out over plain HTTP, except on loopback.
        is_foreign = origin is not None and origin.partition("://")[2] != headers.get("host")
    if is_foreign and (scope["method"] not in ("GET", "HEAD") or scope["path"].startswith("/api/")):
        return 403, "this request came from another site"
    # No form can send this type, and a script on another site would have to ask first.
    if (
        scope["method"] == "POST"
        and headers.get("content-type", "").split(";")[0].lower() != "application/json"
    ):
        return 415, "a POST needs the content type application/json"
    return None


def _malformed(scope: Scope, headers: Headers) -> _Refusal:
    if len(scope["path"]) + len(scope["query_string"]) > MAX_URL_BYTES:
        return 414, f"the limit for a URL is {MAX_URL_BYTES:,} bytes"
    if "\0" in scope["path"] or b"%00" in scope["query_string"]:
        return 400, "a URL can't hold a NUL"
    if "transfer-encoding" in headers:
        return 411, "a body needs a content-length"
    limit = pagerduty.MAX_BODY_BYTES if scope["path"] == pagerduty.PATH else MAX_BODY_BYTES
    if int(headers.get("content-length", 0)) > limit:
        return 413, f"the limit for a body is {limit:,} bytes"
    return None
