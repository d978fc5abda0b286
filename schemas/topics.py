"""Creates the topics that the contracts name. Apart from `kafka` so that settings load without aiokafka."""

import asyncio

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAlreadyExistsError, UnknownTopicOrPartitionError, for_code

from schemas.kafka import KafkaSettings

_BROKER_DEFAULT = -1
_METADATA_TRIES = 50


async def ensure_topic(kafka: KafkaSettings, topic: str, config: dict[str, str]) -> dict[str, str]:
    """Create a one-partition topic unless it exists. Returns the configuration that it has."""
    admin = AIOKafkaAdminClient(**kafka.client_options())
    try:
        await admin.start()
        if topic not in await admin.list_topics():
            await _create(admin, topic, config)
        return await _describe(admin, topic)
    finally:
        await admin.close()


async def _create(admin: AIOKafkaAdminClient, topic: str, config: dict[str, str]) -> None:
    wanted = NewTopic(topic, num_partitions=1, replication_factor=1, topic_configs=config)
    # The constructor refuses -1, though the broker takes it.
    wanted.replication_factor = _BROKER_DEFAULT
    # This call returns its errors and raises none.
    for _, code, *detail in (await admin.create_topics([wanted])).topic_errors:
        if code not in (0, TopicAlreadyExistsError.errno):
            raise for_code(code)(f"can't create {topic}", *detail)


async def _describe(admin: AIOKafkaAdminClient, topic: str) -> dict[str, str]:
    """The controller answers for a new topic a moment before the brokers know it."""
    for _ in range(_METADATA_TRIES):
        (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
        ((code, detail, _, _, entries),) = response.resources
        if code == 0:
            return {name: value for name, value, *_ in entries}
        if code != UnknownTopicOrPartitionError.errno:
            break
        await asyncio.sleep(0.1)
    raise for_code(code)(f"can't read the settings of {topic}", detail)
