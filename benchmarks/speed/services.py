"""A broker and a database of the benchmark's own, and Warpvane's services on them."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import psycopg
from aiokafka import AIOKafkaConsumer, TopicPartition

from benchmarks.speed.requests import Producer, Request
from schemas.kafka import KafkaSettings
from schemas.kafka_client import ensure_topic
from tests.support.services import kafka_broker, postgres_server, postgres_url, scratch_folder

# The simulator's own times, so that every run evaluates the same log however long its steps take.
_TOPIC_CONFIG = {"message.timestamp.type": "CreateTime", "retention.ms": "-1"}
_LONGEST_WAIT_S = 3600
# The producer's connections lie idle while a backlog is read.
_BROKER_CONFIG = {"connections.max.idle.ms": 86_400_000}


class Services:
    def __init__(self, stack: ExitStack) -> None:
        self.folder: Path = stack.enter_context(scratch_folder())
        self.broker = stack.enter_context(kafka_broker(extra=_BROKER_CONFIG, warms_up=True))
        self.postgres = stack.enter_context(postgres_server())
        self.kafka = KafkaSettings(self.broker.address)
        self.producer = stack.enter_context(closing(Producer(self.broker.address)))
        self.url: str = postgres_url(self.postgres.port, "postgres")
        self._connection = stack.enter_context(psycopg.connect(self.url, autocommit=True))
        with self.warpvane("migrate") as migrating:
            migrating.wait()

    def make_topics(self, clusters: Iterable[str]) -> list[str]:
        topics = [self.kafka.telemetry_topic(cluster) for cluster in clusters]
        asyncio.run(self._make(topics))
        return topics

    async def _make(self, topics: list[str]) -> None:
        for topic in topics:
            await ensure_topic(self.kafka, topic, _TOPIC_CONFIG)
        # The broker lists a topic a moment before it leads it, and this waits for that.
        async with AIOKafkaConsumer(bootstrap_servers=self.broker.address) as consumer:
            await consumer.end_offsets([TopicPartition(topic, 0) for topic in topics])

    def fill(self, topics: Sequence[str], requests: Iterable[Request]) -> tuple[int, int]:
        """As fast as the broker takes them. Returns the records and the samples of all the topics."""
        records = samples = 0
        for request in requests:
            self.producer.send(request.sender, topics, request.batch)
            records, samples = records + request.records, samples + request.samples
        self.producer.settle()
        return records * len(topics), samples * len(topics)

    def execute(self, statement: Any) -> psycopg.Cursor[Any]:
        return self._connection.execute(statement)

    def ask(self, query: str) -> float:
        (answer,) = self.execute(query).fetchone() or (0,)
        return float(answer or 0)

    def wait_until_stored(self, records: int, worker: subprocess.Popen[bytes]) -> None:
        stored = "select sum(next_offset) from clusters where name like 'fleet%'"
        self.wait(lambda: self.ask(stored) >= records, worker)

    def wait(self, condition: Callable[[], object], process: subprocess.Popen[bytes]) -> None:
        deadline_s = time.monotonic() + _LONGEST_WAIT_S
        while not condition():
            if process.poll() is not None or time.monotonic() > deadline_s:
                log = (self.folder / "services.log").read_text()[-4000:]
                raise RuntimeError(f"gave up waiting for {process.args!r}:\n{log}")
            time.sleep(0.2)

    @contextmanager
    def start(self, *command: object, **settings: object) -> Iterator[subprocess.Popen[bytes]]:
        """It is killed at the end. `settings` are named as their variables are, less `WARPVANE_`."""
        named = {"kafka_bootstrap_servers": self.broker.address, "database_url": self.url, **settings}
        # By the wall clock the simulated log is long past, and would be pruned.
        named["retention_every_s"] = 0
        environment = os.environ | {f"WARPVANE_{name.upper()}": str(value) for name, value in named.items()}
        with (self.folder / "services.log").open("a") as log:
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    @contextmanager
    def warpvane(self, *arguments: object, **settings: object) -> Iterator[subprocess.Popen[bytes]]:
        with self.start(sys.executable, "-m", "warpvane", *arguments, **settings) as process:
            yield process
