"""Puts aiokafka's errors in words that name the setting to check."""

import ssl

from aiokafka import errors

from schemas.errors import UserError
from schemas.kafka import KafkaSettings, alter_command
from schemas.kafka_codes import INVALID_RECORD, UNSUPPORTED_COMPRESSION_TYPE

_FORBIDDEN = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
)
_BAD_TOPIC = (
    errors.InvalidTopicError,
    errors.InvalidConfigurationError,
    errors.PolicyViolationError,
)
TOO_LARGE = (errors.MessageSizeTooLargeError.errno, errors.RecordListTooLargeError.errno)
NO_TIME_LIMITS = {f"message.timestamp.{side}.max.ms": str(2**63 - 1) for side in ("before", "after")}


class KafkaFailedError(UserError):
    pass


class KafkaRefusedError(KafkaFailedError):
    """The broker is there and won't have us, so waiting won't help."""


def write_failure(topic: str, code: int, is_live: bool) -> Exception:
    """Why a telemetry topic took no records. Never a `KafkaRefusedError`, as a topic can be put right
    while its records wait. `is_live` says that they bear this machine's time, and not a recording's.
    """
    match code:
        # Before Kafka 2.4, a record with no key counted as corrupt.
        case _ if code in (INVALID_RECORD, errors.CorruptRecordException.errno):
            cause = "records as invalid, which a compacted topic does since telemetry has no keys"
            fix = f"run {alter_command(topic, 'cleanup.policy=delete')}, and turn off any schema validation"
        case errors.InvalidTimestampError.errno if is_live:
            cause = "this machine's time, which is too far from the broker's"
            fix = f"run {alter_command(topic, 'message.timestamp.type=LogAppendTime')}, or correct the clock"
        case errors.InvalidTimestampError.errno:
            cause = "the records' times, which are too far from the broker's"
            fix = f"run {alter_command(topic, ','.join(map('='.join, NO_TIME_LIMITS.items())))}"
        case _ if code in TOO_LARGE:
            cause = "a batch of records as too large"
            fix = f"run {alter_command(topic, f'max.message.bytes={1 << 20}')}"
        case errors.NotEnoughReplicasError.errno | errors.NotEnoughReplicasAfterAppendError.errno:
            cause = "writes while too few of its replicas are in sync"
            fix = "bring back the brokers that hold it, add replicas, or lower min.insync.replicas"
        case _ if code in (UNSUPPORTED_COMPRESSION_TYPE, errors.UnsupportedForMessageFormatError.errno):
            cause = "records that are compressed with zstd"
            fix = "use a broker and a message format of Kafka 2.1 or later"
        case errors.KafkaStorageError.errno:
            cause, fix = "writes because its broker's disk has failed or is full", "read that broker's log"
        case _:
            unexplained: Exception = errors.for_code(code)(f"can't write to {topic}")
            return unexplained
    return KafkaFailedError(f"the topic {topic} refuses {cause}; {fix}")


def failure(kafka: KafkaSettings, error: BaseException) -> KafkaFailedError:
    cause = error.__cause__ if isinstance(error.__cause__, ssl.SSLError) else error
    where, text = f"Kafka at {kafka.bootstrap_servers}", str(cause) or "no answer in time"
    match cause:
        case ssl.SSLCertVerificationError():
            return KafkaRefusedError(
                f"{where} has a certificate that we don't trust: {cause.verify_message}; check kafka.ca_file"
            )
        # A broker that is shutting down breaks off handshakes too, but sends no such alert.
        case ssl.SSLError() if "ALERT" in (cause.reason or "") and "INTERNAL" not in cause.reason:
            return KafkaRefusedError(
                f"{where} refused our TLS handshake ({cause.reason}); check kafka.cert_file and key_file"
            )
        case errors.UnsupportedSaslMechanismError() | errors.IllegalSaslStateError():
            return KafkaRefusedError(
                f"{where} doesn't offer {kafka.sasl_mechanism}; check kafka.sasl_mechanism"
            )
        case errors.SaslAuthenticationFailed():
            secret = "kafka.token_file" if kafka.token_file else "kafka.username and kafka.password_file"
            return KafkaRefusedError(f"{where} refused our login; check {secret} ({text})")
    if isinstance(cause, _FORBIDDEN):
        return KafkaRefusedError(f"{where} doesn't allow this; check its ACLs ({text})")
    if isinstance(cause, _BAD_TOPIC):
        return KafkaRefusedError(f"{where} refused a topic; create it beforehand ({text})")
    return KafkaFailedError(f"{where} failed: {text}")
