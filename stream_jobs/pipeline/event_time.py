"""When an event happened, by the log's clock."""

from schemas.events import Record
from stream_jobs.pipeline.fleet import Node

# How far off an event's time can be from the delay of its request alone.
AGE_ERROR_MS = 2_000


def event_time_ms(node: Node, record: Record) -> int:
    """The record's time less the stated age, unless the node's own monotonic clock shows it to be stale.

    A frozen broker appends, when it wakes, the one request that had timed out. So one request that breaks
    with the node's clock is corrected, while a second means that a clock has really jumped.
    """
    message = record.message
    time_ms = record.time_ms - message.age_ms
    if message.mono_ms is not None:
        offset_ms, usual_ms = time_ms - message.mono_ms, node.clock_offset_ms
        same_run = message.collector_run == node.clock_run
        late = same_run and offset_ms - usual_ms > AGE_ERROR_MS
        if late and node.stale_request_ms in (None, record.time_ms):
            node.stale_request_ms, time_ms = record.time_ms, message.mono_ms + usual_ms
        else:
            node.clock_run, node.clock_offset_ms, node.stale_request_ms = (
                message.collector_run,
                offset_ms,
                None,
            )
    return max(time_ms, 0)
