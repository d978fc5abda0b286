"""Where the scheduler extender listens, and how current its scores are."""

from typing import Annotated

from msgspec import Meta, Struct

from warpvane.monitoring.probe import ServiceSettings


class ExtenderSettings(Struct, frozen=True):
    listen: str = "9480"
    refresh_s: Annotated[int, Meta(ge=1, le=60)] = 15
    fresh_s: Annotated[int, Meta(ge=90, le=3_600)] = 300

    def __post_init__(self) -> None:
        self.address()

    def address(self) -> tuple[str, int]:
        return ServiceSettings(listen=self.listen).address()
