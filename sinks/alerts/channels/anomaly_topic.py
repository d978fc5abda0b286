"""The anomaly topic: every revision of every incident, keyed by the incident."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError, MessageSizeTooLargeError

from schemas.kafka import KafkaSettings, retention
from schemas.kafka_client import client_options, disconnect, ensure_topic
from schemas.kafka_errors import KafkaRefusedError
from schemas.kafka_probe import diagnose
from sinks.alerts.channels.base import CLOUD_EVENT_TYPE, Channel, Notice, RefusedError, TryLaterError
from sinks.settings import TOPIC

_BATCH = 200


class AnomalyTopic(Channel):
    wanted_reasons = frozenset(("event",))
    backlog = "all"

    def __init__(self, kafka: KafkaSettings) -> None:
        super().__init__(TOPIC)
        self._kafka = kafka
        self._producer: AIOKafkaProducer | None = None

    async def connect(self) -> AIOKafkaProducer:
        """At the first send rather than at start-up, so that Slack and webhooks work while Kafka is away."""
        if self._producer is None:
            async with self._explained():
                config = retention(self._kafka.anomaly_retention_days)
                await ensure_topic(self._kafka, self._kafka.anomaly_topic, config)
                self._producer = AIOKafkaProducer(**client_options(self._kafka), acks="all")
                await self._producer.start()
                self.batch = _BATCH
        return self._producer

    async def send(self, notice: Notice) -> None:
        producer, headers = await self.connect(), [("content-type", CLOUD_EVENT_TYPE.encode())]
        key = notice.event.subject.encode()
        async with self._explained():
            try:
                await producer.send_and_wait(self._kafka.anomaly_topic, notice.body, key, headers=headers)
            except MessageSizeTooLargeError as error:
                raise RefusedError(f"{len(notice.body):,} bytes is more than the broker takes") from error

    @asynccontextmanager
    async def _explained(self) -> AsyncIterator[None]:
        was_connected = self._producer is not None
        try:
            yield
        except (KafkaError, KafkaRefusedError, OSError) as error:
            if was_connected and self._producer is None:
                # Another send of this batch is finding out why.
                raise TryLaterError(type(error).__name__) from error
            await self.close()
            raise TryLaterError(str(await diagnose(self._kafka, error))) from error
        except asyncio.CancelledError:
            await self.close()
            raise

    async def close(self) -> None:
        producer, self._producer, self.batch = self._producer, None, 1
        if producer:
            await disconnect(producer.stop())
