"""Conversions between the log's integer milliseconds and the datetimes that people read."""

from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Annotated

from msgspec import Meta

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
# The year 2200. Anything later is a damaged number, and datetime overflows on some of those.
MAX_TIME_MS = 7_258_118_400_000

# A retention setting. 0 keeps for ever.
KeptDays = Annotated[int, Meta(ge=0, le=36_500)]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def to_datetime(time_ms: int) -> datetime:
    return _EPOCH + time_ms * _MILLISECOND


def to_ms(moment: datetime) -> int:
    return (moment - _EPOCH) // _MILLISECOND


def find_zone(name: str) -> tzinfo:
    if name == "UTC":
        return UTC
    # A collector never needs it, and must stay small.
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"timezone {name!r} is not a zone such as Europe/Berlin") from None


def next_month(day: date) -> date:
    """
    >>> next_month(date(2026, 12, 31))
    datetime.date(2027, 1, 1)
    """
    return date(day.year + day.month // 12, day.month % 12 + 1, 1)
