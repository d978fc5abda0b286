"""Joins a node's waiting samples into packed records, which cost a broker and a worker less than JSON."""

from math import nan
from typing import cast

import msgspec
from msgspec.structs import replace

from schemas.events import MAX_READINGS_PER_BLOCK, BatchMs, Message, Samples
from schemas.wire import decode_json, encode_message

# Adding this and taking it away rounds to a 128th, which is finer than nvidia-smi prints. Whole numbers
# stay exact, and the zeros that end each number compress to nothing.
_ROUNDER = 2.0**45
_STEP = 1 / 128
# At 8 bytes each, these fit in a message.
_MAX_VALUES = 100_000


def pack_samples(values: list[bytes], batch_s: int) -> list[bytes]:
    """Takes a request's JSON records. Those that aren't samples stay as they are."""
    batch_ms = cast(BatchMs, 1000 * batch_s)
    groups: list[list[Message] | bytes] = []
    for value in values:
        try:
            message = decode_json(value)
        except msgspec.DecodeError:
            # The worker sets it aside and says why. Here it would hold up every event behind it.
            message = None
        if not (message and isinstance(message.event, Samples)):
            groups.append(value)
        elif groups and isinstance(group := groups[-1], list) and _follows(group, message, batch_ms):
            group.append(message)
        else:
            groups.append([message])
    return [each if isinstance(each, bytes) else encode_message(_joined(each, batch_ms)) for each in groups]


def _follows(group: list[Message], message: Message, batch_ms: int) -> bool:
    before, event, earlier = group[-1], message.event, group[-1].event
    assert isinstance(event, Samples)
    assert isinstance(earlier, Samples)
    return (
        (message.collector_run, message.seq - 1) == (before.collector_run, before.seq)
        and group[0].age_ms - batch_ms < message.age_ms < before.age_ms
        and len(group) < min(MAX_READINGS_PER_BLOCK, _MAX_VALUES // max(len(event.values), 1))
        and (event.node, event.interval_ms) == (earlier.node, earlier.interval_ms)
        and (event.gpus, event.metrics) == (earlier.gpus, earlier.metrics)
        # A block has room for one reading of MIG instances, and one of the ports.
        and not (earlier.slices or event.slices)
        and not (event.ports and any(getattr(each.event, "ports", ()) for each in group))
    )


def _joined(group: list[Message], batch_ms: BatchMs) -> Message:
    last, readings = group[-1], [each.event for each in group if isinstance(each.event, Samples)]
    block = replace(
        readings[-1].as_block(),
        values=b"".join(replace(each, values=_rounded(each.values)).as_block().values for each in readings),
        ages_ms=tuple(each.age_ms - last.age_ms for each in group),
        ports=next((each.ports for each in readings if each.ports), ()),
        batch_ms=batch_ms,
    )
    return replace(last, event=block)


def _rounded(values: list[float | None]) -> list[float | None]:
    """A tiny reading stays as it is, since a counter that reads exactly 0 may be dead."""
    return [nan if x is None else x if x < _STEP else x + _ROUNDER - _ROUNDER for x in values]
