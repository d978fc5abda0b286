"""Checks that a topic is set up as its writers and readers need."""

from collections.abc import Iterator

from schemas.clock import DAY_MS
from schemas.events import MAX_MESSAGE_BYTES
from schemas.kafka import KafkaSettings, alter_command, retention
from schemas.kafka_errors import NO_TIME_LIMITS
from schemas.text import counted, duration
from warpvane.doctor.broker import Topic
from warpvane.doctor.findings import Finding, failed, ok, skipped, warning

_STAMP, _RETENTION = "message.timestamp.type", "retention.ms"
_MAX_AGE = "message.timestamp.before.max.ms"
_FOR_EVER = "-1"


def keeps_senders_times(topic: Topic) -> bool:
    return (topic.config or {}).get(_STAMP) == "CreateTime"


def is_a_replays(topic: Topic) -> bool:
    return keeps_senders_times(topic) and (topic.config or {}).get(_RETENTION) == _FOR_EVER


def check_topic(kafka: KafkaSettings, topic: Topic, is_live: bool) -> list[Finding]:
    """`is_live` says that real nodes write to it, whose clocks may be wrong."""
    found = list(_problems(kafka, topic, is_live))
    if topic.config is None:
        detail = f"the settings of {topic.name} can't be read without the ACL DescribeConfigs"
        needs = f"; a collector's topic needs cleanup.policy=delete and {_STAMP}=LogAppendTime"
        fix = "run doctor with a login that has it" + needs * kafka.is_telemetry(topic.name)
        return [*found, skipped(topic.name, detail, fix)]
    kept_ms = int(topic.config.get(_RETENTION, _FOR_EVER))
    facts = [
        counted(len(topic.partitions), "partition"),
        *([topic.config.get(_STAMP, "")] * kafka.is_telemetry(topic.name)),
        f"kept for {duration(kept_ms / 1000) if kept_ms >= 0 else 'ever'}",
    ]
    return found or [ok(topic.name, f"{topic.name}: {', '.join(filter(None, facts))}")]


def _problems(kafka: KafkaSettings, topic: Topic, is_live: bool) -> Iterator[Finding]:
    name, config, is_telemetry = topic.name, topic.config or {}, kafka.is_telemetry(topic.name)
    used = topic.partitions[:1] if is_telemetry else topic.partitions
    wanted = int(config.get("min.insync.replicas", 1))
    if any(each.leader < 0 for each in used):
        yield failed(name, f"{name} has a partition with no leader", "bring back the brokers that hold it")
    elif (in_sync := min((each.in_sync for each in used), default=wanted)) < wanted:
        detail = f"{name} takes no writes: it has {counted(in_sync, 'replica')} in sync, and wants {wanted}"
        yield failed(
            name, detail, "bring back the brokers that hold it, add replicas, or lower min.insync.replicas"
        )
    if is_telemetry and len(topic.partitions) > 1:
        detail = f"{name} has {len(topic.partitions)} partitions, and only the first is written and read"
        yield warning(
            name, detail, "stop its collectors, let the workers catch up, and make it anew with one"
        )
    if is_telemetry and is_live and config.get(_STAMP, "LogAppendTime") != "LogAppendTime":
        detail = f"{name} keeps the nodes' own times, so the worker must work out the time from their clocks"
        yield warning(name, detail, alter_command(name, f"{_STAMP}=LogAppendTime"))
    any_age = NO_TIME_LIMITS[_MAX_AGE]
    if is_telemetry and not is_live and (max_age_ms := config.get(_MAX_AGE, any_age)) != any_age:
        detail = f"{name} refuses a replay of records that are over {duration(int(max_age_ms) / 1000)} old"
        yield warning(name, detail, alter_command(name, f"{_MAX_AGE}={any_age}"))
    if is_telemetry and "compact" in config.get("cleanup.policy", ""):
        detail = f"{name} is compacted, so it refuses telemetry, which has no keys"
        yield failed(name, detail, alter_command(name, "cleanup.policy=delete"))
    if (most := int(config.get("max.message.bytes", MAX_MESSAGE_BYTES))) < MAX_MESSAGE_BYTES:
        detail = f"{name} takes {most:,} bytes at once, so an event that is larger would be lost"
        yield warning(name, detail, alter_command(name, f"max.message.bytes={1 << 20}"))
    setting = "telemetry_retention_days" if is_telemetry else "anomaly_retention_days"
    days, kept_ms = getattr(kafka, setting), int(config.get(_RETENTION, _FOR_EVER))
    if kept_ms >= 0 and (not days or kept_ms < days * DAY_MS):
        detail = f"{name} keeps records for {duration(kept_ms / 1000)}, and kafka.{setting} is {days}"
        fix = f"{alter_command(name, f'{_RETENTION}={retention(days)[_RETENTION]}')}, or change that setting"
        yield warning(name, f"{detail}; a reader that is away for longer loses some", fix)
