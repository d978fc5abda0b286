"""Connects to Kafka, explains its refusals, and creates topics. Collectors, workers and sinks share this."""

import asyncio
import contextlib
import logging
import ssl
from pathlib import Path
from typing import Any

from aiokafka.abc import AbstractTokenProvider
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    KafkaConnectionError,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
    for_code,
)

from schemas.errors import UserError
from schemas.kafka import KafkaSettings

_BROKER_DEFAULT = -1
_METADATA_TRIES = 50


class KafkaFailedError(UserError):
    pass


class KafkaRefusedError(KafkaFailedError):
    """The broker is there and won't have us, so waiting won't help."""


class _LastCause(logging.Handler):
    """A wrong password raises the same error as a dead broker. The cause shows only in aiokafka's log."""

    cause: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        arguments = record.args if isinstance(record.args, tuple) else ()
        self.cause = next((each for each in arguments if isinstance(each, BaseException)), self.cause)


_last = _LastCause()
# It logs every failed connection, many times a second. We report the failure once.
logging.getLogger("aiokafka").propagate = False
logging.getLogger("aiokafka").addHandler(_last)


def failure(kafka: KafkaSettings, error: BaseException) -> KafkaFailedError:
    cause, _last.cause = (_last.cause if isinstance(error, KafkaConnectionError) else None) or error, None
    where, text = f"Kafka at {kafka.bootstrap_servers}", str(cause) or "no answer in time"
    if isinstance(cause, ssl.SSLError):
        return KafkaRefusedError(f"{where} failed TLS: {text}; check kafka.ca_file and kafka.cert_file")
    if "Sasl" in type(cause).__name__ or "Authentication" in type(cause).__name__:
        secret = "kafka.token_file" if kafka.token_file else "kafka.username and kafka.password_file"
        return KafkaRefusedError(f"{where} refused our login; check {secret} ({text})")
    if "Authorization" in type(cause).__name__:
        return KafkaRefusedError(f"{where} doesn't allow this; check its ACLs ({text})")
    return KafkaFailedError(f"{where} failed: {text}; check kafka.bootstrap_servers, tls and sasl_mechanism")


def _read_secret(setting: str, path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig").strip("\r\n")
    except (OSError, UnicodeError) as error:
        raise KafkaRefusedError(
            f"kafka.{setting} can't be read: {getattr(error, 'strerror', 'not text')}"
        ) from None


class _TokenFile(AbstractTokenProvider):  # type: ignore[misc]
    """Read for each connection, since tokens expire and their file is rewritten."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._token = _read_secret("token_file", path)

    async def token(self) -> str:
        with contextlib.suppress(KafkaRefusedError):
            self._token = _read_secret("token_file", self._path)
        return self._token


def _tls_context(kafka: KafkaSettings) -> ssl.SSLContext:
    setting = "ca_file"
    try:
        context = ssl.create_default_context(cafile=kafka.ca_file or None)
        if kafka.cert_file:
            setting = "cert_file or kafka.key_file"
            # With no password, OpenSSL would ask for an encrypted key's on the terminal.
            context.load_cert_chain(kafka.cert_file, kafka.key_file or None, password="")
    except OSError as error:
        raise KafkaRefusedError(f"kafka.{setting} can't be used: {error.strerror}") from error
    return context


def client_options(kafka: KafkaSettings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "bootstrap_servers": [server.strip() for server in kafka.bootstrap_servers.split(",")],
        "client_id": "warpvane",
        "request_timeout_ms": kafka.request_timeout_s * 1000,
        "security_protocol": "SASL_" * bool(kafka.sasl_mechanism) + ("SSL" if kafka.tls else "PLAINTEXT"),
        "ssl_context": _tls_context(kafka) if kafka.tls else None,
        "sasl_mechanism": kafka.sasl_mechanism or "PLAIN",
    }
    if kafka.sasl_mechanism == "OAUTHBEARER":
        options["sasl_oauth_token_provider"] = _TokenFile(kafka.token_file)
    elif kafka.sasl_mechanism:
        options["sasl_plain_username"] = kafka.username
        options["sasl_plain_password"] = _read_secret("password_file", kafka.password_file)
    return options


async def ensure_topic(kafka: KafkaSettings, topic: str, config: dict[str, str]) -> dict[str, str]:
    """Create a one-partition topic unless it exists. Returns the configuration that it has."""
    admin = AIOKafkaAdminClient(**client_options(kafka))
    try:
        await admin.start()
        if topic not in await admin.list_topics():
            await _create(admin, topic, config)
        return await _describe(admin, topic)
    finally:
        await admin.close()


async def _create(admin: AIOKafkaAdminClient, topic: str, config: dict[str, str]) -> None:
    wanted = NewTopic(topic, num_partitions=1, replication_factor=1, topic_configs=config)
    # The constructor refuses -1, though the broker takes it.
    wanted.replication_factor = _BROKER_DEFAULT
    # This call returns its errors and raises none.
    for _, code, *detail in (await admin.create_topics([wanted])).topic_errors:
        if code not in (0, TopicAlreadyExistsError.errno):
            raise for_code(code)(f"can't create {topic}", *detail)


async def _describe(admin: AIOKafkaAdminClient, topic: str) -> dict[str, str]:
    """The controller answers for a new topic a moment before the brokers know it."""
    for _ in range(_METADATA_TRIES):
        (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
        ((code, detail, _, _, entries),) = response.resources
        if code == 0:
            return {name: value for name, value, *_ in entries}
        if code != UnknownTopicOrPartitionError.errno:
            break
        await asyncio.sleep(0.1)
    raise for_code(code)(f"can't read the settings of {topic}", detail)
