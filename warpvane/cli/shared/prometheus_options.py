"""The flags with which every command reaches Prometheus. Nothing here may import numpy."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

import typer

from schemas.errors import UserError
from warpvane.settings.layers import KeyPath

LiveUrl = Annotated[
    str | None,
    typer.Option("--prometheus", metavar="URL", help="Read the whole fleet from here."),
]
Match = Annotated[
    list[str] | None,
    typer.Option(metavar="LABEL=VALUE", help="Only these series, as in cluster=prod. Repeatable."),
]
CountersOnly = Annotated[
    bool, typer.Option("--counters-only", help="Send only workloads' own counters, beside node collectors.")
]
TokenFile = Annotated[str | None, typer.Option(metavar="FILE", help="Holds Prometheus's bearer token.")]
User = Annotated[str | None, typer.Option(metavar="NAME", help="For Prometheus's basic auth.")]
PasswordFile = Annotated[str | None, typer.Option(metavar="FILE", help="Holds that user's password.")]
Tenant = Annotated[str | None, typer.Option(metavar="ID", help="Sent as X-Scope-OrgID, for Mimir or Cortex.")]
CaFile = Annotated[str | None, typer.Option(metavar="FILE", help="The CA of Prometheus's certificate.")]


class SourceFlags(NamedTuple):
    """The flags that go with `--prometheus`, named as their settings are."""

    match: list[str] | None
    token_file: str | None
    user: str | None
    password_file: str | None
    tenant: str | None
    ca_file: str | None

    def as_settings(self, url: str | None) -> dict[KeyPath, object]:
        return {("prometheus", name): value or None for name, value in {"url": url, **self._asdict()}.items()}


def check_flags(url: str | None, for_fleet: Mapping[str, object], for_node: Mapping[str, object]) -> None:
    """Refuses a flag that would be ignored. Both have the values of flags, by name."""
    unused, reason = (for_node, "can't go with") if url else (for_fleet, "goes with")
    if given := [name for name, value in unused.items() if value]:
        raise UserError(f"--{given[0].replace('_', '-')} {reason} --prometheus")
