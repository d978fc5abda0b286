"""Finds out why a connection failed, since aiokafka reports a wrong password as a dead broker."""

import asyncio
from typing import Any

from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import KafkaConnectionError, KafkaError, NodeNotReadyError
from aiokafka.protocol.metadata import MetadataRequest

from schemas.kafka import KafkaSettings
from schemas.kafka_client import client_options
from schemas.kafka_errors import KafkaFailedError, KafkaRefusedError, failure

_DEADLINE_S = 5
_MAX_PROBES = 3


async def diagnose(kafka: KafkaSettings, error: BaseException) -> KafkaFailedError:
    """Like `failure`, but where the error hides its cause this connects once more to see it."""
    if isinstance(error, KafkaFailedError):
        return error
    if type(error) in (KafkaError, KafkaConnectionError, NodeNotReadyError, TimeoutError):
        try:
            await _probe(kafka)
        except KafkaFailedError as found:
            return found
    return failure(kafka, error)


async def _probe(kafka: KafkaSettings) -> None:
    options = client_options(kafka)
    servers = collect_hosts(options.pop("bootstrap_servers"))[:_MAX_PROBES]
    answers = await asyncio.gather(*(_ask(kafka, options, host, port) for host, port, _ in servers))
    _raise_if_all_failed(answers)
    brokers = next(answer for answer in answers if isinstance(answer, list))[:_MAX_PROBES]
    try:
        _raise_if_all_failed(await asyncio.gather(*(_ask(kafka, options, *broker) for broker in brokers)))
    except KafkaFailedError as error:
        named = ", ".join(f"{host}:{port}" for host, port in brokers)
        raise KafkaFailedError(
            f"Kafka at {kafka.bootstrap_servers} sends us on to {named}, where we can't connect; "
            "check its advertised.listeners"
        ) from error


def _raise_if_all_failed(answers: list[list[tuple[str, int]] | KafkaFailedError]) -> None:
    failures = [answer for answer in answers if isinstance(answer, KafkaFailedError)]
    if failures and len(failures) == len(answers):
        raise max(failures, key=lambda each: isinstance(each, KafkaRefusedError))


async def _ask(
    kafka: KafkaSettings, options: dict[str, Any], host: str, port: int
) -> list[tuple[str, int]] | KafkaFailedError:
    """The brokers that this server names, or why it doesn't."""
    connection, where = None, f"Kafka at {kafka.bootstrap_servers}"
    try:
        async with asyncio.timeout(_DEADLINE_S):
            connection = await create_conn(host, port, **options)
            # aiokafka overlooks the answer that refuses a token. The broker then answers one request
            # with nothing, and hangs up.
            for _ in range(2):
                answer = await connection.send(MetadataRequest([]))
            return [broker[1:3] for broker in answer.brokers]
    except (KafkaError, OSError) as error:
        if isinstance(explained := failure(kafka, error), KafkaRefusedError):
            return explained
        if connection and kafka.token_file and isinstance(error, KafkaConnectionError):
            return KafkaRefusedError(f"{where} refused our login; check kafka.token_file")
        if isinstance(error, KafkaConnectionError | ConnectionResetError):
            return KafkaFailedError(f"{where} hung up; check kafka.tls, cert_file and sasl_mechanism")
        return KafkaFailedError(f"{explained}; check kafka.bootstrap_servers")
    finally:
        if connection:
            connection.close()
