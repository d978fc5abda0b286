"""A cluster's telemetry topic as a destination.

This uses aiokafka's client and not its producer. The producer tries a failed batch again by itself, with
the ages that it gave at first, and so would move every event in it by as long as that took.
"""

import contextlib
import logging
from collections.abc import AsyncIterator

from aiokafka import AIOKafkaClient
from aiokafka.errors import KafkaError, LeaderNotAvailableError, NodeNotReadyError
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder
from msgspec.structs import replace

from collectors.publishing.batching import LogState, Traffic
from collectors.publishing.packing import pack_samples
from collectors.publishing.sender import UnavailableError
from collectors.publishing.spool import monotonic_ms
from schemas.clock import DAY_MS
from schemas.cluster import Problem
from schemas.kafka import KafkaSettings, telemetry_config
from schemas.kafka_client import client_options, disconnect, find_or_create
from schemas.kafka_errors import TOO_LARGE, KafkaFailedError, KafkaRefusedError, write_failure
from schemas.kafka_probe import diagnose

logger = logging.getLogger(__name__)

_ALL_REPLICAS = _NOT_STAMPED = _NONE = -1
# Ages are worked out once a request, so a request must not linger.
_DEADLINE_S = 5


def topic_config(kafka: KafkaSettings) -> dict[str, str]:
    return telemetry_config("LogAppendTime", kafka.telemetry_retention_days)


class KafkaDestination:
    def __init__(self, kafka: KafkaSettings, cluster: str, batch_s: int = 0) -> None:
        """With no `batch_s`, samples stay JSON."""
        self.problem: Problem | None = None
        self._batch_s = batch_s
        self._kafka = replace(kafka, request_timeout_s=min(kafka.request_timeout_s, _DEADLINE_S))
        # The broker's clock less our monotonic one, once it has stamped a request.
        self._clock_offset_ms: int | None = None
        self._traffic = Traffic()
        self._topic = kafka.telemetry_topic(cluster)
        self._client: AIOKafkaClient | None = None
        self._leader = _NONE
        self._has_sent = False

    def log_at(self, mono_ms: int) -> LogState | None:
        if self._clock_offset_ms is None:
            return None
        return LogState(mono_ms + self._clock_offset_ms, self._traffic.records_per_s)

    async def connect(self) -> None:
        async with self._explained():
            if self._client is None:
                # A leader that moves makes a send fail, so a whole fleet need not poll for that.
                self._client = AIOKafkaClient(**client_options(self._kafka), metadata_max_age_ms=DAY_MS)
                await self._client.bootstrap()
                self._leader = await find_or_create(self._client, self._topic, topic_config(self._kafka))
            if self._leader == _NONE:
                raise LeaderNotAvailableError(self._topic)
            if not await self._client.ready(self._leader):
                raise NodeNotReadyError(f"broker {self._leader} doesn't answer")

    async def send(self, messages: list[bytes]) -> None:
        async with self._explained():
            await self._produce(pack_samples(messages, self._batch_s) if self._batch_s else messages)
        self._has_sent = True

    async def _produce(self, messages: list[bytes]) -> None:
        assert self._client is not None
        topics = [(self._topic, [(0, record_batch(messages))])]
        request = ProduceRequest(None, _ALL_REPLICAS, self._kafka.request_timeout_s * 1000, topics)
        ((_, ((_, code, offset, appended_ms, *_),)),) = (
            await self._client.send(self._leader, request)
        ).topics
        if code in TOO_LARGE:
            await self._produce_in_halves(messages)
        elif code:
            raise write_failure(self._topic, code, is_live=True)
        elif appended_ms == _NOT_STAMPED:
            advice = f"set message.timestamp.type=LogAppendTime on {self._topic}, which is safer"
            self.problem = Problem("topic_keeps_node_time", advice)
        else:
            self.problem, self._clock_offset_ms = None, appended_ms - monotonic_ms()
            self._traffic.note(offset, monotonic_ms() / 1000)

    async def _produce_in_halves(self, messages: list[bytes]) -> None:
        if middle := len(messages) // 2:
            await self._produce(messages[:middle])
            await self._produce(messages[middle:])
        else:
            # If the record were kept, it would block every event behind it for good.
            logger.error(
                "an event of %d bytes is lost; raise max.message.bytes on %s", len(messages[0]), self._topic
            )

    @contextlib.asynccontextmanager
    async def _explained(self) -> AsyncIterator[None]:
        try:
            yield
        except (KafkaError, KafkaFailedError, OSError) as error:
            await self.close()
            explained = await diagnose(self._kafka, error)
            # At start-up a refusal is a mistake in the settings. Later it may be a secret in mid-rotation.
            if isinstance(explained, KafkaRefusedError) and not self._has_sent:
                raise explained from None
            raise UnavailableError(str(explained)) from error

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await disconnect(client.close())


def record_batch(messages: list[bytes], time_ms: int | None = None) -> bytes:
    """With no producer id, so not idempotent: the pipeline drops repeats."""
    builder = DefaultRecordBatchBuilder(
        magic=2,
        compression_type=DefaultRecordBatch.CODEC_ZSTD,
        is_transactional=0,
        producer_id=_NONE,
        producer_epoch=_NONE,
        base_sequence=0,
        batch_size=2**31 - 1,
    )
    for offset, message in enumerate(messages):
        builder.append(offset, time_ms, key=None, value=message, headers=[])
    return bytes(builder.build())
