"""The options by which a user supplies what the files themselves don't say."""

from datetime import UTC, tzinfo

from msgspec import Struct


class ReadOptions(Struct, frozen=True):
    timezone: tzinfo = UTC
    columns: tuple[str, ...] = ()
    interval_s: float | None = None
    node: str | None = None
    gpu_model: str | None = None
    boot_time_ms: int | None = None
    # Of dates such as 03/02/2026.
    day_first: bool | None = None
