"""Brings the retention of existing topics into line with the settings."""

import asyncio
from typing import Any, NamedTuple

from aiokafka import AIOKafkaClient
from aiokafka.errors import KafkaError, TopicAuthorizationFailedError, UnknownTopicOrPartitionError, for_code
from aiokafka.protocol.admin import AlterConfigsResponse_v0, DescribeConfigsRequest
from aiokafka.protocol.api import Request, RequestStruct
from aiokafka.protocol.types import Array, Boolean, Int8, Schema, String

from schemas.kafka import KafkaSettings, retention
from schemas.kafka_client import client_options, disconnect
from schemas.kafka_probe import diagnose
from schemas.text import listed

_DEFAULTS = KafkaSettings()
_TOPIC, _SET = 2, 0
_RETENTION, _STAMP = "retention.ms", "message.timestamp.type"


class _AlterOneResponse(AlterConfigsResponse_v0):  # type: ignore[misc]
    API_KEY = 44


class _AlterOneStruct(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 44, 0, _AlterOneResponse
    _ENTRIES = Array(("name", String("utf-8")), ("operation", Int8), ("value", String("utf-8")))
    SCHEMA = Schema(
        ("resources", Array(("type", Int8), ("name", String("utf-8")), ("entries", _ENTRIES))),
        ("validate_only", Boolean),
    )


class _AlterOne(Request[_AlterOneStruct]):  # type: ignore[misc]
    """IncrementalAlterConfigs. aiokafka has only the older request, which resets every other setting."""

    API_KEY = 44

    def __init__(self, values_ms: dict[str, str], validate_only: bool) -> None:
        self._resources = [(_TOPIC, topic, [(_RETENTION, _SET, ms)]) for topic, ms in values_ms.items()]
        self._validate_only = validate_only

    def build(self, request_struct_class: type[_AlterOneStruct]) -> _AlterOneStruct:
        return request_struct_class(self._resources, self._validate_only)


class TopicChange(NamedTuple):
    topic: str
    from_ms: int
    to_ms: int


class Topics(NamedTuple):
    # The clusters that have a topic, as far as we may see.
    clusters: set[str]
    changes: list[TopicChange]
    problems: list[str]


async def align_topics(kafka: KafkaSettings, align: bool, dry_run: bool = False) -> Topics:
    """Without `align`, this only finds the clusters. A dry run asks the broker whether it would agree."""
    client = AIOKafkaClient(**client_options(kafka))
    try:
        async with asyncio.timeout(4 * kafka.request_timeout_s):
            await client.bootstrap()
            visible = (await client.fetch_all_metadata()).topics()
            telemetry = set(filter(kafka.is_telemetry, visible))
            found = Topics({topic.removeprefix(kafka.telemetry_prefix) for topic in telemetry}, [], [])
            # A default must not undo what someone set on a topic: it might delete records, or fill a disk.
            days: dict[str, int] = {}
            if kafka.telemetry_retention_days != _DEFAULTS.telemetry_retention_days:
                days |= dict.fromkeys(telemetry, kafka.telemetry_retention_days)
            if kafka.anomaly_retention_days != _DEFAULTS.anomaly_retention_days:
                topics = {kafka.anomaly_topic} | ({kafka.team_shares_topic} & visible)
                days |= dict.fromkeys(topics, kafka.anomaly_retention_days)
            if align and days:
                await _align(client, kafka, days, dry_run, found)
            return found
    except (KafkaError, OSError) as error:
        raise await diagnose(kafka, error) from error
    finally:
        await disconnect(client.close())


async def _align(
    client: AIOKafkaClient, kafka: KafkaSettings, days: dict[str, int], dry_run: bool, found: Topics
) -> None:
    asked = DescribeConfigsRequest([(_TOPIC, topic, [_RETENTION, _STAMP]) for topic in sorted(days)])
    described = (await client.send(client.get_random_node(), asked)).resources
    found.problems.extend(_problems(described, "read", "DescribeConfigs"))
    wanted: dict[str, TopicChange] = {}
    for code, _, _, topic, entries in described:
        config = {name: value for name, value, *_ in entries}
        # A replay's records carry old times, by which the broker would delete them at once.
        if code or (kafka.is_telemetry(topic) and config.get(_STAMP) != "LogAppendTime"):
            continue
        change = TopicChange(topic, int(config[_RETENTION]), int(retention(days[topic])[_RETENTION]))
        if change.from_ms != change.to_ms:
            wanted[topic] = change
    if wanted:
        request = _AlterOne({topic: str(each.to_ms) for topic, each in wanted.items()}, dry_run)
        altered = (await client.send(client.get_random_node(), request)).resources
        found.changes.extend(sorted(wanted[topic] for code, _, _, topic in altered if not code))
        found.problems.extend(_problems(altered, "set", "AlterConfigs"))


def _problems(answers: list[tuple[Any, ...]], verb: str, right: str) -> list[str]:
    """One sentence for each cause. A topic that doesn't exist gets its retention when it is created."""
    by_cause: dict[str, list[str]] = {}
    for code, message, _, topic, *_ in answers:
        if code == TopicAuthorizationFailedError.errno:
            cause = f"our login lacks the ACL {right}; grant it, or set retention.align_topics = false"
            by_cause.setdefault(cause, []).append(topic)
        elif code and code != UnknownTopicOrPartitionError.errno:
            by_cause.setdefault(message or for_code(code).__name__, []).append(topic)
    return [f"can't {verb} {_RETENTION} of {listed(sorted(own))}: {cause}" for cause, own in by_cause.items()]
