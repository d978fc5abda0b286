"""The settings and handles of one test's services."""

import asyncio
import uuid
from contextlib import closing

import psycopg
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from schemas.kafka import KafkaSettings
from schemas.kafka_client import client_options, ensure_topic
from schemas.wire import encode_message
from sinks.database.connection import Database
from tests.support.database_check import assert_stored_as_in_memory
from tests.support.services import wait_for


def read_topic(kafka, topic):
    async def read():
        partition = TopicPartition(topic, 0)
        async with AIOKafkaConsumer(**client_options(kafka)) as consumer:
            consumer.assign([partition])
            consumer.seek(partition, 0)
            end = (await consumer.end_offsets([partition]))[partition]
            return [await consumer.getone() for _ in range(end)]

    return asyncio.run(read())


class Deployment:
    """Topics and a database that no other test shares."""

    def __init__(self, address, url, monkeypatch):
        name = uuid.uuid4().hex[:8]
        self.url = url
        self.kafka = KafkaSettings(address, f"{name}.telemetry.", f"{name}.anomalies")
        variables = {
            "DATABASE_URL": url,
            "KAFKA_BOOTSTRAP_SERVERS": address,
            "KAFKA_TELEMETRY_PREFIX": self.kafka.telemetry_prefix,
            "KAFKA_ANOMALY_TOPIC": self.kafka.anomaly_topic,
            "WORKER_GROUP_ID": name,
            "WORKER_SESSION_TIMEOUT_S": 3,
            "WORKER_DISCOVER_EVERY_S": 1,
            "WORKER_COMMIT_EVERY_S": 1,
            "WORKER_SNAPSHOT_EVERY_S": 2,
        }
        for key, value in variables.items():
            monkeypatch.setenv(f"WARPVANE_{key}", str(value))

    def send(self, cluster, records, config=None):
        """Each record is a time and either a message or raw bytes."""

        async def send():
            topic = self.kafka.telemetry_topic(cluster)
            await ensure_topic(self.kafka, topic, config or {"retention.ms": "-1"})
            async with AIOKafkaProducer(**client_options(self.kafka)) as producer:
                for time_ms, value in records:
                    value = value if isinstance(value, bytes) else encode_message(value)
                    await producer.send(topic, value, timestamp_ms=time_ms)

        asyncio.run(send())

    def read(self, topic):
        return read_topic(self.kafka, topic)

    def sql(self, query):
        with psycopg.connect(self.url) as connection:
            return connection.execute(query).fetchall()

    def wait_until_stored(self, count, log):
        def stored():
            return self.sql("SELECT sum(next_offset) FROM clusters") == [(count,)]

        wait_for(stored, log.read_text)

    def assert_undisturbed(self, cluster, records):
        with closing(Database(self.url)) as database:
            assert_stored_as_in_memory(database, cluster, records)
