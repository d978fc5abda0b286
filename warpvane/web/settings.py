"""Where the dashboard listens, and who may use it."""

import re
from ipaddress import ip_address, ip_network
from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.events import Name
from schemas.text import check_http_url

Role = Literal["viewer", "operator"]
MAX_TOKENS = MAX_GRANTS = 500


def in_list(text: str) -> list[str]:
    """Lists are text with commas, so that a variable can hold one."""
    return [each.strip() for each in text.split(",") if each.strip()]


def http_address(host: str, port: int) -> str:
    """Where this machine opens a server that listens there."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


class Token(Struct, frozen=True):
    name: Name
    token_file: Annotated[str, Meta(min_length=1)]
    role: Role = "viewer"
    project: Name | None = None


class Grant(Struct, frozen=True):
    """What the proxy's users get. `user` and `group` may hold * and ?."""

    user: str = ""
    group: str = ""
    role: Role = "viewer"
    project: Name | None = None

    def __post_init__(self) -> None:
        if bool(self.user) == bool(self.group):
            raise ValueError("a grant needs either a user or a group")


class ProxySettings(Struct, frozen=True):
    addresses: str = ""
    """The addresses or networks of a trusted OIDC proxy, with commas between."""
    user_header: str = "X-Forwarded-Email"
    """Where it names the user."""
    groups_header: str = "X-Forwarded-Groups"
    """Where it lists the user's groups."""
    grants: Annotated[tuple[Grant, ...], Meta(max_length=MAX_GRANTS)] = ()
    """The [role and project](api.md#access) of each user or group."""

    def __post_init__(self) -> None:
        for each in in_list(self.addresses):
            if ip_network(each, strict=False).prefixlen == 0:
                raise ValueError(f"addresses {each} would let anyone claim any name")
        if bool(in_list(self.addresses)) != bool(self.grants):
            raise ValueError("a proxy needs both addresses and grants")


class WebSettings(Struct, frozen=True):
    host: str = "127.0.0.1"
    """The dashboard's address. Any but loopback needs [tokens or a proxy](api.md#access)."""
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8470
    """Its port. If it is taken, `demo` and `watch` use another."""
    url: str = ""
    """Where people open it, as in `https://warpvane.example.com`. [Alerts link there](alerts.md#links)."""
    allowed_hosts: str = ""
    """Its names besides `localhost` and that of `url`, with commas between. They may hold `*`."""
    local_role: Literal[Role, ""] = ""
    """What every caller is while there are no tokens and no proxy: `viewer` or `operator`. With none,
    callers are viewers, except in `demo`."""
    operator_token: str = ""
    """A token for operators of all projects."""
    viewer_token: str = ""
    """A token for viewers of all projects."""
    tokens: Annotated[tuple[Token, ...], Meta(max_length=MAX_TOKENS)] = ()
    """[Named tokens](api.md#access), each with a role and perhaps a project."""
    session_hours: Annotated[int, Meta(ge=1, le=24 * 90)] = 12
    """How long a browser stays signed in."""
    pagerduty_secret: str = ""
    """The secret of [PagerDuty's webhook](alerts.md#acknowledging-in-pagerduty), or several with spaces
    between."""
    pagerduty_secret_file: str = ""
    """A file that holds it instead."""
    proxy: ProxySettings = ProxySettings()

    def __post_init__(self) -> None:
        if self.pagerduty_secret and self.pagerduty_secret_file:
            raise ValueError("give pagerduty_secret or pagerduty_secret_file, but not both")
        if self.host != "localhost":
            try:
                ip_address(self.host)
            except ValueError:
                raise ValueError("host must be an IP address, such as 127.0.0.1 or 0.0.0.0") from None
        check_http_url("url", self.url)
        if self.url and not re.fullmatch(r"https?://[\w.:\[\]-]{1,300}/?", self.url):
            raise ValueError("url must be a host with no path, as in https://warpvane.example.com")

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or ip_address(self.host).is_loopback

    @property
    def is_guarded(self) -> bool:
        return bool(self.operator_token or self.viewer_token or self.tokens or self.proxy.grants)

    @property
    def needs_sign_in_link(self) -> bool:
        return not self.is_guarded and self.local_role != "operator"
