"""Where the scheduler extender listens, and how current its scores are."""

from typing import Annotated

from msgspec import Meta, Struct

from warpvane.services.monitoring.probe import ServiceSettings


class ExtenderSettings(Struct, frozen=True):
    listen: str = "9480"
    """`PORT` or `HOST:PORT`. A port alone is on loopback."""
    refresh_s: Annotated[int, Meta(ge=1, le=60)] = 15
    """How often it reads the database."""
    fresh_s: Annotated[int, Meta(ge=90, le=3_600)] = 300
    """The oldest readings that it scores by."""

    def __post_init__(self) -> None:
        self.address()

    def address(self) -> tuple[str, int]:
        return ServiceSettings(listen=self.listen).address()
