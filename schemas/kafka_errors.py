"""Puts aiokafka's errors in words that name the setting to check."""

import ssl

from aiokafka import errors

from schemas.errors import UserError
from schemas.kafka import KafkaSettings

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


class KafkaFailedError(UserError):
    pass


class KafkaRefusedError(KafkaFailedError):
    """The broker is there and won't have us, so waiting won't help."""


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
