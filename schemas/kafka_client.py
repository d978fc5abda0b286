"""Connects to Kafka and creates topics. Collectors, workers and sinks share this."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from aiokafka import AIOKafkaClient
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import (
    KafkaError,
    LeaderNotAvailableError,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
    for_code,
)
from aiokafka.protocol.admin import CreateTopicsRequest
from aiokafka.protocol.metadata import MetadataRequest

from schemas.kafka import KafkaSettings
from schemas.kafka_codes import register_codes
from schemas.kafka_errors import KafkaRefusedError
from schemas.secret_files import read_secret

_BROKER_DEFAULT = -1
_CREATE_TIMEOUT_MS = 5_000
_METADATA_TRIES = 100
_DISCONNECT_S = 3

# It logs every failed connection, many times a second. We report the failure once.
logging.getLogger("aiokafka").propagate = False
logging.getLogger("aiokafka").addHandler(logging.NullHandler())
register_codes()

_disconnecting: set[asyncio.Task[None]] = set()


def _read_secret(setting: str, path: str) -> str:
    return read_secret(f"kafka.{setting}", path, KafkaRefusedError)


class _TokenFile(AbstractTokenProvider):  # type: ignore[misc]
    """Read for each connection, since tokens expire and their file is rewritten."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._token = _read_secret("token_file", path)

    async def token(self) -> str:
        with contextlib.suppress(KafkaRefusedError):
            self._token = _read_secret("token_file", self._path)
        return self._token.strip()


def _tls_context(kafka: KafkaSettings) -> ssl.SSLContext:
    setting = "ca_file"
    try:
        context = ssl.create_default_context(cafile=kafka.ca_file or None)
        if kafka.cert_file:
            setting = "cert_file or kafka.key_file"
            # With no password, OpenSSL would ask for an encrypted key's on the terminal.
            context.load_cert_chain(kafka.cert_file, kafka.key_file or None, password="")
    except OSError as error:
        unfit = "it must be PEM, and a key must be unencrypted and match its certificate"
        cause = unfit if isinstance(error, ssl.SSLError) else error.strerror
        raise KafkaRefusedError(f"kafka.{setting} can't be used: {cause}") from error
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


def credentials_stamp(kafka: KafkaSettings) -> list[int]:
    """Changes when a file that `client_options` has read is rewritten."""
    stamp = []
    for path in filter(None, (kafka.password_file, kafka.ca_file, kafka.cert_file, kafka.key_file)):
        with contextlib.suppress(OSError):
            stamp.append(Path(path).stat().st_mtime_ns)
    return stamp


async def disconnect(closing: Coroutine[Any, Any, None]) -> None:
    """A frozen broker holds up a client's close for half a minute, so that is left to end by itself."""

    async def quietly() -> None:
        with contextlib.suppress(KafkaError, OSError):
            await closing

    task = asyncio.create_task(quietly())
    _disconnecting.add(task)
    task.add_done_callback(_disconnecting.discard)
    await asyncio.wait([task], timeout=_DISCONNECT_S)


async def ensure_topic(kafka: KafkaSettings, topic: str, config: dict[str, str]) -> None:
    client = AIOKafkaClient(**client_options(kafka))
    try:
        await client.bootstrap()
        await find_or_create(client, topic, config)
    finally:
        await disconnect(client.close())


async def find_or_create(client: AIOKafkaClient, topic: str, config: dict[str, str]) -> int:
    """Returns the broker that leads partition 0. A topic that exists needs only the right to describe it."""
    # Left to itself, a broker may create a topic that it is asked about, with the wrong settings.
    request = MetadataRequest([topic], allow_auto_topic_creation=False)
    for attempt in range(_METADATA_TRIES):
        ((code, _, _, partitions),) = (await client.send(client.get_random_node(), request)).topics
        if code == 0:
            return int(next(leader for _, number, leader, *_ in partitions if number == 0))
        if code not in (UnknownTopicOrPartitionError.errno, LeaderNotAvailableError.errno):
            break
        if attempt == 0 and code == UnknownTopicOrPartitionError.errno:
            await create_topic(client, topic, config)
        # The controller answers for a new topic a moment before the brokers know it.
        await asyncio.sleep(0.1)
    raise for_code(code)(f"can't describe {topic}")


async def create_topic(
    client: AIOKafkaClient, topic: str, config: dict[str, str], dry_run: bool = False
) -> None:
    """A dry run only asks the broker whether it would agree."""
    wanted: tuple[object, ...] = topic, 1, _BROKER_DEFAULT, [], list(config.items())
    controller = client.cluster.controller
    response = await client.send(
        controller.nodeId if controller else client.get_random_node(),
        CreateTopicsRequest([wanted], _CREATE_TIMEOUT_MS, validate_only=dry_run),
    )
    for _, code, *detail in response.topic_errors:
        if code not in (0, TopicAlreadyExistsError.errno):
            raise for_code(code)(f"{topic} doesn't exist and can't be created: {detail[0] if detail else ''}")
