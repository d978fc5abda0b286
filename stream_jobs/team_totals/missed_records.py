"""Faust can drop records around a rebalance, and then commit past them. This finds and reads them."""

from collections.abc import AsyncIterator

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from schemas.kafka import KafkaSettings
from schemas.kafka_client import client_options


class MissedRecords:
    def __init__(self, kafka: KafkaSettings, group: str) -> None:
        self._kafka, self._group = kafka, group
        self._next_offsets: dict[TopicPartition, int] = {}

    async def before(self, topic: str, partition: int, offset: int) -> AsyncIterator[ConsumerRecord]:
        """Call it for each record that comes. Gives the earlier ones that are neither seen nor committed."""
        where = TopicPartition(topic, partition)
        expected = self._next_offsets.get(where, 0)
        if expected < offset:
            options = {"group_id": self._group, "enable_auto_commit": False, "auto_offset_reset": "earliest"}
            async with AIOKafkaConsumer(**client_options(self._kafka), **options) as consumer:
                consumer.assign([where])
                if await consumer.position(where) < expected:
                    consumer.seek(where, expected)
                while await consumer.position(where) < offset:
                    record = await consumer.getone()
                    if record.offset < offset:
                        yield record
        self._next_offsets[where] = max(expected, offset + 1)
