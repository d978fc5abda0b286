"""Publishes a recording to Kafka with its own times, on a cluster topic made for that.

Running it again sends only what is missing. A topic that is made beforehand needs one partition,
`message.timestamp.type=CreateTime` and `retention.ms=-1`.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import BrokerResponseError, KafkaError, UnknownTopicOrPartitionError, for_code
from aiokafka.producer.message_accumulator import BatchBuilder

from schemas.errors import UserError
from schemas.events import Record
from schemas.kafka import KafkaSettings, telemetry_config
from schemas.kafka_client import client_options, disconnect, ensure_topic
from schemas.kafka_errors import NO_TIME_LIMITS, write_failure
from schemas.kafka_probe import diagnose
from schemas.wire import UndecodableError, decode_record, encode_message

# A live topic stamps records itself. This one keeps ours, takes them from any date, and never expires them.
_TOPIC_CONFIG = telemetry_config("CreateTime", days=0) | NO_TIME_LIMITS
_BATCH_BYTES = 512_000
_DESCRIBE_TRIES = 50


async def publish_recording(
    kafka: KafkaSettings, cluster: str, collector_run: str, records: Iterable[Record]
) -> int:
    """Returns how many records were sent. Those that an earlier try delivered are not sent again."""
    topic = kafka.telemetry_topic(cluster)
    try:
        await ensure_topic(kafka, topic, _TOPIC_CONFIG)
        await _check_config(kafka, topic)
        sent_until = await _last_seq(kafka, topic, collector_run)
        async with producing(kafka) as producer:
            unsent = (record for record in records if record.message.seq > sent_until)
            return await send_in_order(producer, topic, unsent)
    except (KafkaError, TimeoutError) as error:
        raise await diagnose(kafka, error) from error


async def _check_config(kafka: KafkaSettings, topic: str) -> None:
    admin = AIOKafkaAdminClient(**client_options(kafka))
    try:
        await admin.start()
        # The broker that we ask may not be the first to hear of a new topic.
        for _ in range(_DESCRIBE_TRIES):
            (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
            ((code, _, _, _, entries),) = response.resources
            if code != UnknownTopicOrPartitionError.errno:
                break
            await asyncio.sleep(0.1)
    finally:
        await disconnect(admin.close())
    if code:
        raise for_code(code)(f"can't read the settings of {topic}")
    config = {name: value for name, value, *_ in entries}
    needed = {key: _TOPIC_CONFIG[key] for key in ("message.timestamp.type", "retention.ms")}
    if lacking := [f"{key}={value}" for key, value in needed.items() if config.get(key) != value]:
        raise UserError(
            f"{topic} was not made for replays, which need {' and '.join(lacking)}; choose another --cluster"
        )


async def last_record(kafka: KafkaSettings, topic: str) -> Record | None:
    """None if the topic is empty. Raises UndecodableError."""
    partition = TopicPartition(topic, 0)
    consumer = AIOKafkaConsumer(**client_options(kafka), enable_auto_commit=False)
    try:
        await consumer.start()
        consumer.assign([partition])
        end = (await consumer.end_offsets([partition]))[partition]
        if end == (await consumer.beginning_offsets([partition]))[partition]:
            return None
        consumer.seek(partition, end - 1)
        last = await asyncio.wait_for(consumer.getone(), kafka.request_timeout_s)
    finally:
        await disconnect(consumer.stop())
    return decode_record(last.timestamp, last.value)


async def _last_seq(kafka: KafkaSettings, topic: str, collector_run: str) -> int:
    with suppress(UndecodableError):
        if (last := await last_record(kafka, topic)) is None:
            return -1
        if last.message.collector_run == collector_run:
            return last.message.seq
    # The log is the clock, so a second recording would arrive late or open a gap that never was.
    raise UserError(f"{topic} already holds another recording; choose another --cluster")


@asynccontextmanager
async def producing(kafka: KafkaSettings) -> AsyncIterator[AIOKafkaProducer]:
    producer = AIOKafkaProducer(
        **client_options(kafka), acks="all", compression_type="zstd", max_batch_size=_BATCH_BYTES
    )
    try:
        await producer.start()
        yield producer
    finally:
        await disconnect(producer.stop())


async def send_in_order(producer: AIOKafkaProducer, topic: str, records: Iterable[Record]) -> int:
    sent, batch = 0, producer.create_batch()
    for time_ms, message in records:
        value = encode_message(message)
        while batch.append(key=None, value=value, timestamp=time_ms) is None:
            # One batch at a time, so that a failure leaves no hole before the last record delivered.
            await _deliver(producer, topic, batch)
            batch = producer.create_batch()
        sent += 1
    if batch.record_count():
        await _deliver(producer, topic, batch)
    return sent


async def _deliver(producer: AIOKafkaProducer, topic: str, batch: BatchBuilder) -> None:
    try:
        await (await producer.send_batch(batch, topic, partition=0))
    except BrokerResponseError as error:
        raise write_failure(topic, error.errno, is_live=False) from error
