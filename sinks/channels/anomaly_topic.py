"""The anomaly topic: every revision of every incident, keyed by the incident."""

import asyncio

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError, MessageSizeTooLargeError

from schemas.incidents import AnomalyEvent
from schemas.kafka import KafkaSettings
from schemas.kafka_client import client_options, disconnect, ensure_topic
from schemas.kafka_errors import KafkaRefusedError
from schemas.kafka_probe import diagnose
from sinks.channels.base import CLOUD_EVENT_TYPE, RefusedError, TryLaterError


class AnomalyTopic:
    name = "anomaly-topic"
    for_people = False

    def __init__(self, kafka: KafkaSettings) -> None:
        self._kafka = kafka
        self._producer: AIOKafkaProducer | None = None

    async def send(self, event: AnomalyEvent, body: bytes) -> None:
        topic, headers = self._kafka.anomaly_topic, [("content-type", CLOUD_EVENT_TYPE.encode())]
        try:
            # Connecting here rather than at start-up lets Slack and webhooks work while Kafka is away.
            if self._producer is None:
                await ensure_topic(self._kafka, topic, {})
                self._producer = AIOKafkaProducer(**client_options(self._kafka), acks="all")
                await self._producer.start()
            await self._producer.send_and_wait(topic, body, key=event.subject.encode(), headers=headers)
        except MessageSizeTooLargeError as error:
            raise RefusedError(f"{len(body):,} bytes is more than the broker takes") from error
        except (KafkaError, KafkaRefusedError, OSError) as error:
            await self.close()
            raise TryLaterError(str(await diagnose(self._kafka, error))) from error
        except asyncio.CancelledError:
            await self.close()
            raise

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            await disconnect(producer.stop())
