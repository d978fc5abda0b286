"""When an event happened, by the log's clock."""

from schemas.events import Record

# How far off an event's time can be from the delay of its request alone.
AGE_ERROR_MS = 2_000


def event_time_ms(record: Record) -> int:
    return max(record.time_ms - record.message.age_ms, 0)
