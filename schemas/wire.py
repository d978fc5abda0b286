"""A telemetry record's value: JSON, which is version 1, or a packed block of samples, which is version 2."""

import msgspec

from schemas.clock import MAX_TIME_MS
from schemas.events import MAX_MESSAGE_BYTES, SCHEMA_VERSION, Message, Record, SampleBlock
from schemas.packed import PACKED_VERSION, pack, unpack

# No JSON begins with a byte below a tab.
_LATER_PACKED_VERSIONS = range(PACKED_VERSION + 1, ord("\t"))

_encode_json = msgspec.json.Encoder().encode
decode_json = msgspec.json.Decoder(Message).decode


class UndecodableError(Exception):
    """A record that can't be decoded. The consumer counts it, sets it aside and goes on."""


class _Versioned(msgspec.Struct):
    v: int


def encode_message(message: Message) -> bytes:
    return pack(message, message.event) if isinstance(message.event, SampleBlock) else _encode_json(message)


def decode_record(time_ms: int, value: bytes | None) -> Record:
    if not value:
        raise UndecodableError("the record is empty")
    if len(value) > MAX_MESSAGE_BYTES:
        raise UndecodableError(f"{len(value):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
    if not 0 <= time_ms <= MAX_TIME_MS:
        raise UndecodableError(f"the record's timestamp, {time_ms}, is not a time")
    try:
        return Record(time_ms, unpack(value) if value[0] == PACKED_VERSION else decode_json(value))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UndecodableError(_version_mismatch(value) or str(error)) from error


def may_be_log_line(value: bytes) -> bool:
    """A guess that needs no decoding, and is only good for choosing what to read first."""
    return value[0] != PACKED_VERSION and (b'"xid"' in value or b'"logged_fault"' in value)


def _version_mismatch(value: bytes) -> str | None:
    if value[0] in _LATER_PACKED_VERSIONS:
        return f"packed version {value[0]}, and this worker reads version {PACKED_VERSION}"
    try:
        version = msgspec.json.decode(value, type=_Versioned).v
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    if version == SCHEMA_VERSION:
        return None
    return f"schema version {version}, and this worker reads version {SCHEMA_VERSION}"
