"""The wall clock, which only the sinks read. The pipeline has the log's time alone."""

from datetime import UTC, datetime


def wall_clock() -> datetime:
    return datetime.now(UTC)
