"""A cluster's telemetry topic as a destination."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError
from msgspec.structs import replace

from collectors.publishing.sender import UnavailableError
from schemas.cluster import Problem
from schemas.events import MAX_MESSAGE_BYTES
from schemas.kafka import KafkaSettings
from schemas.kafka_client import KafkaRefusedError, client_options, ensure_topic, failure

_TOPIC_CONFIG = {"message.timestamp.type": "LogAppendTime"}
_LOG_APPEND_TIME = 1
# An age is stated once a request, so a request must not linger.
_DEADLINE_S = 5


class KafkaDestination:
    def __init__(self, kafka: KafkaSettings, cluster: str) -> None:
        self.problem: Problem | None = None
        self._kafka = replace(kafka, request_timeout_s=min(kafka.request_timeout_s, _DEADLINE_S))
        self._topic = kafka.telemetry_topic(cluster)
        self._producer: AIOKafkaProducer | None = None
        self._has_sent = False

    async def connect(self) -> None:
        if self._producer:
            return
        async with self._explained(3 * _DEADLINE_S):
            # With idempotence on, a message would wait out an outage and be stamped with its end.
            self._producer = AIOKafkaProducer(
                **client_options(self._kafka),
                acks="all",
                enable_idempotence=False,
                compression_type="zstd",
                max_batch_size=MAX_MESSAGE_BYTES,
            )
            await self._producer.start()
            # Asked about one topic, a broker may create it with the wrong settings. So we ask about all.
            if self._topic not in (await self._producer.client.fetch_all_metadata()).topics():
                await ensure_topic(self._kafka, self._topic, _TOPIC_CONFIG)
            await self._producer.partitions_for(self._topic)

    async def send(self, messages: list[bytes]) -> None:
        assert self._producer is not None
        batch = self._producer.create_batch()
        for message in messages:
            batch.append(key=None, value=message, timestamp=None)
        async with self._explained(_DEADLINE_S):
            receipt = await (await self._producer.send_batch(batch, self._topic, partition=0))
        self._has_sent = True
        advice = f"set message.timestamp.type=LogAppendTime on {self._topic}, or a wrong clock will harm it"
        self.problem = (
            None if receipt.timestamp_type == _LOG_APPEND_TIME else Problem("topic_keeps_node_time", advice)
        )

    @contextlib.asynccontextmanager
    async def _explained(self, deadline_s: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(deadline_s):
                yield
        except (KafkaError, KafkaRefusedError, OSError) as error:
            explained = error if isinstance(error, KafkaRefusedError) else failure(self._kafka, error)
            await self.close()
            # At start-up a refusal is a mistake in the settings. Later it may be a secret in mid-rotation.
            if isinstance(explained, KafkaRefusedError) and not self._has_sent:
                raise explained from None
            raise UnavailableError(str(explained)) from error

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            # Its stop waits for the batch that failed, which expires with the request's deadline.
            with contextlib.suppress(KafkaError, TimeoutError):
                await asyncio.wait_for(producer.stop(), 2 * _DEADLINE_S)
