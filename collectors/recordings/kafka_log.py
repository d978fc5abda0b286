"""Reads what Kafka still holds of a cluster's log. It joins no group, so it leaves no trace."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError

from schemas.errors import UserError
from schemas.events import Record
from schemas.kafka import KafkaSettings
from schemas.kafka_client import client_options, disconnect
from schemas.kafka_probe import diagnose
from schemas.text import listed
from schemas.wire import UndecodableError, decode_record

_POLL_MS = 500
_T = TypeVar("_T")


class KafkaLog:
    """It ends where the log ended when it was opened, however much is still being written."""

    def __init__(self, kafka: KafkaSettings, cluster: str) -> None:
        self.undecodable = 0
        self.offsets = range(0)
        self._kafka = kafka
        self._partition = TopicPartition(kafka.telemetry_topic(cluster), 0)
        self._loop = asyncio.Runner()
        self._consumer: AIOKafkaConsumer = None

    def open(self, since_ms: int | None, until_ms: int | None) -> None:
        self.offsets = self._run(self._open(since_ms, until_ms))
        if not self.offsets:
            period = "" if since_ms is None and until_ms is None else " in that period"
            raise UserError(f"{self._partition.topic} holds no messages{period}")

    def records(self) -> Iterator[Record]:
        while batch := self._run(self._fetch()):
            for record in batch:
                try:
                    yield decode_record(record.timestamp, record.value)
                except UndecodableError:
                    self.undecodable += 1

    def close(self) -> None:
        with contextlib.closing(self._loop):
            if self._consumer:
                self._loop.run(disconnect(self._consumer.stop()))

    def _run(self, step: Coroutine[Any, Any, _T]) -> _T:
        try:
            return self._loop.run(step)
        except (KafkaError, TimeoutError) as error:
            raise self._loop.run(diagnose(self._kafka, error)) from error

    async def _open(self, since_ms: int | None, until_ms: int | None) -> range:
        partition, prefix = self._partition, self._kafka.telemetry_prefix
        self._consumer = consumer = AIOKafkaConsumer(
            **client_options(self._kafka), enable_auto_commit=False, auto_offset_reset="earliest"
        )
        await consumer.start()
        # To ask for a topic by name would create it, on a broker that allows that.
        if partition.topic not in (topics := await consumer.topics()):
            known = sorted(topic.removeprefix(prefix) for topic in topics if self._kafka.is_telemetry(topic))
            raise UserError(
                f"there is no topic {partition.topic}"
                + (f"; the clusters are {listed(known, 8)}" if known else "")
            )
        consumer.assign([partition])
        end = (await consumer.end_offsets([partition]))[partition]

        async def offset_at(time_ms: int) -> int:
            found = (await consumer.offsets_for_times({partition: max(time_ms, 0)}))[partition]
            return int(min(found.offset, end) if found else end)

        start = await offset_at(since_ms or 0)
        consumer.seek(partition, start)
        return range(start, end if until_ms is None else await offset_at(until_ms))

    async def _fetch(self) -> list[ConsumerRecord[bytes, bytes]]:
        deadline_s = time.monotonic() + 2 * self._kafka.request_timeout_s
        while await self._consumer.position(self._partition) < self.offsets.stop:
            if batch := (await self._consumer.getmany(timeout_ms=_POLL_MS)).get(self._partition):
                return [record for record in batch if record.offset < self.offsets.stop]
            if time.monotonic() > deadline_s:
                raise TimeoutError
        return []
