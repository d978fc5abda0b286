"""Questions to Kafka that change nothing: no topic is made, no record written and no group joined."""

from enum import IntEnum
from typing import Any, NamedTuple

from aiokafka import AIOKafkaClient
from aiokafka.errors import (
    GroupAuthorizationFailedError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
)
from aiokafka.protocol.admin import DescribeConfigsRequest
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.protocol.types import Array, Boolean, Int16, Int32, Schema, String

_TOPIC = 2
_TEXT, _IDS = String("utf-8"), Array(Int32)


class Operation(IntEnum):
    """By the numbers that Kafka's ACLs have."""

    Read = 3
    Write = 4


class _RightsResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 8
    _PARTITIONS = Array(
        *(("code", Int16), ("number", Int32), ("leader", Int32), ("epoch", Int32)),
        *(("replicas", _IDS), ("in_sync", _IDS), ("offline", _IDS)),
    )
    _TOPICS = Array(
        ("code", Int16),
        ("name", _TEXT),
        ("internal", Boolean),
        ("partitions", _PARTITIONS),
        ("rights", Int32),
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", Array(("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        ("topics", _TOPICS),
        ("cluster_rights", Int32),
    )


class _RightsStruct(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 8, _RightsResponse
    SCHEMA = Schema(
        ("topics", Array(_TEXT)), ("create", Boolean), ("cluster_rights", Boolean), ("topic_rights", Boolean)
    )


class _Rights(Request[_RightsStruct]):  # type: ignore[misc]
    """Metadata, version 8, which aiokafka lacks. It reports our rights, even on a topic yet to be made."""

    API_KEY = 3

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def build(self, request_struct_class: type[_RightsStruct]) -> _RightsStruct:
        return request_struct_class(self._topics, False, False, True)


class Partition(NamedTuple):
    number: int
    leader: int
    in_sync: int


class Topic(NamedTuple):
    name: str
    # Also False where we lack the right to know.
    exists: bool
    partitions: list[Partition]
    rights: frozenset[Operation]
    # None without the right to read it.
    config: dict[str, str] | None


async def _ask(client: AIOKafkaClient, request: Any) -> Any:
    return await client.send(client.get_random_node(), request)


async def describe_topics(client: AIOKafkaClient, names: list[str]) -> dict[str, Topic]:
    """Raises NotImplementedError for a broker that can't tell rights, as before Kafka 2.3."""
    answers = (await _ask(client, _Rights(names))).topics
    described = await _ask(client, DescribeConfigsRequest([(_TOPIC, name, None) for name in names]))
    configs = {
        name: {key: value for key, value, *_ in entries}
        for code, _, _, name, entries in described.resources
        if not code
    }
    return {
        name: Topic(
            name,
            code not in (UnknownTopicOrPartitionError.errno, TopicAuthorizationFailedError.errno),
            sorted(
                Partition(number, leader, len(in_sync)) for _, number, leader, _, _, in_sync, _ in partitions
            ),
            frozenset(each for each in Operation if rights >> each & 1),
            configs.get(name),
        )
        for code, name, _, partitions, rights in answers
    }


async def may_join(client: AIOKafkaClient, group: str) -> bool:
    """A broker checks a heartbeat's right first, and then drops it for coming from no member."""
    answer = await _ask(client, HeartbeatRequest(group, -1, "warpvane-doctor"))
    return bool(answer.error_code != GroupAuthorizationFailedError.errno)
