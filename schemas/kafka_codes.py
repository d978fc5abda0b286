"""Teaches aiokafka the broker's newer error codes, all of which it would report as `UnknownError`."""

from aiokafka import errors

UNSUPPORTED_COMPRESSION_TYPE, INVALID_RECORD = 76, 87
# Those that a writer or a topic's creator can meet, by Kafka's own names, and whether a retry may succeed.
_NAMED = {
    74: ("FencedLeaderEpoch", True),
    75: ("UnknownLeaderEpoch", True),
    UNSUPPORTED_COMPRESSION_TYPE: ("UnsupportedCompressionType", False),
    INVALID_RECORD: ("InvalidRecord", False),
    89: ("ThrottlingQuotaExceeded", True),
    100: ("UnknownTopicId", True),
    103: ("InconsistentTopicId", True),
}
# The rest keep their number, which can be looked up. Kafka 4 has about 135.
_CODES = range(160)


def register_codes() -> None:
    """Its producer drops a code that isn't in this table, so there is no later place to explain one."""
    for code in _CODES:
        if code not in errors.kafka_errors:
            name, retriable = _NAMED.get(code, ("Broker", False))
            fields = {"errno": code, "message": name, "retriable": retriable}
            errors.kafka_errors[code] = type(f"{name}Error", (errors.BrokerResponseError,), fields)
