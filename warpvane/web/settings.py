"""Where the dashboard listens, and who may use it."""

from ipaddress import ip_address, ip_network
from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.events import Name

Role = Literal["viewer", "operator"]
MAX_TOKENS = MAX_GRANTS = 500


def in_list(text: str) -> list[str]:
    """Lists are text with commas, so that a variable can hold one."""
    return [each.strip() for each in text.split(",") if each.strip()]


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
    user_header: str = "X-Forwarded-Email"
    groups_header: str = "X-Forwarded-Groups"
    grants: Annotated[tuple[Grant, ...], Meta(max_length=MAX_GRANTS)] = ()

    def __post_init__(self) -> None:
        for each in in_list(self.addresses):
            if ip_network(each, strict=False).prefixlen == 0:
                raise ValueError(f"addresses {each} would let anyone claim any name")
        if bool(in_list(self.addresses)) != bool(self.grants):
            raise ValueError("a proxy needs both addresses and grants")


class WebSettings(Struct, frozen=True):
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535)] = 8470
    allowed_hosts: str = ""
    local_role: Role = "operator"
    operator_token: str = ""
    viewer_token: str = ""
    tokens: Annotated[tuple[Token, ...], Meta(max_length=MAX_TOKENS)] = ()
    session_hours: Annotated[int, Meta(ge=1, le=24 * 90)] = 12
    proxy: ProxySettings = ProxySettings()

    def __post_init__(self) -> None:
        if self.host != "localhost":
            try:
                ip_address(self.host)
            except ValueError:
                raise ValueError("host must be an IP address, such as 127.0.0.1 or 0.0.0.0") from None

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" or ip_address(self.host).is_loopback

    @property
    def is_guarded(self) -> bool:
        return bool(self.operator_token or self.viewer_token or self.tokens or self.proxy.grants)
