"""A Faust app that uses our Kafka settings, and acknowledges a record only once its writes have landed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Protocol

import faust
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError
from faust.auth import Credentials, OAuthCredentials, SASLCredentials, SSLCredentials
from faust.exceptions import ProducerSendError
from faust.types import TableT
from mode.utils.queues import FlowControlEvent

from schemas.kafka import KafkaSettings
from schemas.kafka_client import client_options, ensure_topic
from schemas.kafka_probe import diagnose
from stream_jobs.team_totals.missed_records import MissedRecords

_CHECK_EVERY_S = 0.2
# A stop commits offsets, which an absent broker would hold up. Without them, records are only repeated.
_STOP_WITHIN_S = 10

# They log a traceback for each of their services that a failure reaches. We report the failure once.
for _library in ("faust", "mode"):
    logging.getLogger(_library).propagate = False
    logging.getLogger(_library).addHandler(logging.NullHandler())


class Record(Protocol):
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None


def _credentials(options: Mapping[str, Any]) -> Credentials | None:
    tls = options["ssl_context"]
    if token := options.get("sasl_oauth_token_provider"):
        return OAuthCredentials(oauth_cb=token, ssl_context=tls)
    if password := options.get("sasl_plain_password"):
        username, mechanism = options["sasl_plain_username"], options["sasl_mechanism"]
        return SASLCredentials(username=username, password=password, mechanism=mechanism, ssl_context=tls)
    return SSLCredentials(tls) if tls else None


class FaustJob:
    """`topics` has the settings with which to create each topic that is missing."""

    def __init__(
        self, group: str, kafka: KafkaSettings, topics: Mapping[str, dict[str, str]], session_timeout_s: int
    ) -> None:
        self._kafka, self._topics = kafka, topics
        self._failure: BaseException | None = None
        self._missed = MissedRecords(kafka, group)
        options = client_options(kafka)
        self._app = _App(
            group,
            # Otherwise variables such as BROKER_URL would override what is passed here.
            env={},
            broker=[f"kafka://{server}" for server in options["bootstrap_servers"]],
            broker_credentials=_credentials(options),
            broker_client_id=options["client_id"],
            broker_session_timeout=session_timeout_s,
            broker_heartbeat_interval=session_timeout_s / 3,
            producer_request_timeout=kafka.request_timeout_s,
            broker_request_timeout=max(90, session_timeout_s),
            # Faust's own JSON turns money into floats, and ends a stream at the first bad record.
            key_serializer="raw",
            value_serializer="raw",
            store="memory://",
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
        )
        self._app.flow_control = _FlowControl()

    def bytes_table(self, changelog: str, on_recover: Callable[[], None]) -> TableT[Any, Any]:
        """`on_recover` is called when the table has been read back, before any record is handled."""

        async def recovered() -> None:
            async with self._or_halt():
                on_recover()

        topic = self._app.topic(changelog, acks=False)
        return self._app.Table(
            changelog, key_type=bytes, value_type=bytes, changelog_topic=topic, on_recover=recovered
        )

    def consume(self, topic: str, handle: Callable[[Record], Awaitable[None]]) -> None:
        async def agent(stream: Any) -> None:
            async with self._or_halt():
                # Left to itself, Faust acknowledges a record whose handler failed or was cancelled.
                async for event in stream.noack().events():
                    record = event.message
                    async for missed in self._missed.before(topic, record.partition, record.offset):
                        await handle(missed)
                    await handle(record)
                    event.ack()

        self._app.agent(self._app.topic(topic), name=topic)(agent)

    @asynccontextmanager
    async def _or_halt(self) -> AsyncIterator[None]:
        """Faust goes on past an error, so this keeps it for `run` and never returns."""
        try:
            yield
        except Exception as error:
            self._failure = error
            await asyncio.Future()

    async def write(self, topic: str, key: bytes | None, value: bytes | None) -> None:
        """Returns once all in-sync replicas of partition 0 have it."""
        await self._app.producer.send_and_wait(topic, key, value, 0, None, None)

    async def write_row(self, table: TableT[Any, Any], key: bytes | None, value: bytes | None) -> None:
        """`table[key] = value` wouldn't wait for the changelog, nor notice that the write had failed."""
        await self.write(table.changelog_topic.get_topic_name(), key, value)
        table.data[key] = value

    def problem(self) -> str | None:
        reading = self._app.started and not self._app.rebalancing
        return None if reading else "it is joining its group, or reading its table back"

    async def prepare(self) -> None:
        """Creates missing topics, and tries the group: if Faust may not join it, it waits in silence."""
        try:
            for topic, config in self._topics.items():
                await ensure_topic(self._kafka, topic, config)
            consumer = AIOKafkaConsumer(**client_options(self._kafka), group_id=self._app.conf.id)
            async with consumer:
                await consumer.committed(TopicPartition(topic, 0))
        except (KafkaError, OSError) as error:
            raise await diagnose(self._kafka, error) from error

    async def run(self, stop: asyncio.Event) -> None:
        """Faust's tasks may outlive this and restart when cancelled, so end the process afterwards."""
        _fetch_from_a_fixed_set(self._app.consumer)
        starting = asyncio.create_task(self._app.start())
        while not stop.is_set():
            failure = self._failure or self._app.crash_reason or (starting.done() and starting.exception())
            if isinstance(failure, ProducerSendError):
                failure = failure.__cause__ or failure
            if isinstance(failure, KafkaError | OSError):
                raise await diagnose(self._kafka, failure) from failure
            if failure:
                raise failure
            await asyncio.sleep(_CHECK_EVERY_S)
        if starting.done():
            await asyncio.wait([asyncio.create_task(self._app.stop())], timeout=_STOP_WITHIN_S)


def _fetch_from_a_fixed_set(consumer: Any) -> None:
    """Faust empties the set of partitions under a waiting fetch when it has read a table back.

    aiokafka takes an empty set for all of them, and Faust then drops the records that it didn't ask for.
    """
    fetch = consumer._getmany
    consumer._getmany = lambda active_partitions, timeout: fetch(set(active_partitions), timeout)


class _FlowControl(FlowControlEvent):
    def resume(self) -> None:
        """Faust resumes twice after reading a table back, and each time would empty the streams' queues."""
        if not self.is_active():
            super().resume()


class _App(faust.App):
    logger = logging.getLogger("faust")

    async def on_first_start(self) -> None:
        """Faust would make a data folder in the working directory, even for tables in memory."""
