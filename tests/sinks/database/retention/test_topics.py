"""Topics get their retention when they are made, and later where the ACLs allow it."""

import asyncio

import pytest
from msgspec.structs import replace

from collectors.publishing.kafka import KafkaDestination
from schemas.clock import DAY_MS
from sinks.alerts.channels.anomaly_topic import AnomalyTopic
from tests.support.commands import run, service
from tests.support.secured_kafka import LIVE_TOPIC
from tests.support.services import free_ports, wait_for

HOUR = {"retention.ms": "3600000"}


def test_a_new_topic_has_the_retention_of_the_settings(account):
    kafka = replace(account.kafka, telemetry_retention_days=2, anomaly_retention_days=0)

    async def create():
        for writer in (KafkaDestination(kafka, "lab"), AnomalyTopic(kafka)):
            await writer.connect()
            await writer.close()

    asyncio.run(create())
    assert account.config_of(kafka.telemetry_topic("lab"))["retention.ms"] == str(2 * DAY_MS)
    assert account.config_of(kafka.anomaly_topic)["retention.ms"] == "-1"


def test_existing_topics_are_brought_into_line_as_far_as_the_acls_allow(account, monkeypatch):
    live, replay = (account.kafka.telemetry_topic(name) for name in ("lab", "old"))
    anomalies = account.kafka.anomaly_topic
    account.create(live, LIVE_TOPIC | HOUR | {"segment.ms": "123456"})
    account.create(replay, {"retention.ms": "-1"})
    account.create(anomalies, HOUR)
    account.use_scram().allow(account.group, "READ").allow(account.group, "READ", kind="GROUP")
    account.allow(account.kafka.telemetry_prefix, "DESCRIBE_CONFIGS")
    monkeypatch.setenv("WARPVANE_KAFKA_TELEMETRY_RETENTION_DAYS", "8")
    monkeypatch.setenv("WARPVANE_KAFKA_ANOMALY_RETENTION_DAYS", "40")
    run("migrate")

    refused = run("prune")
    assert (refused.returncode, refused.stdout) == (1, "Nothing has expired.\n")
    unread, unset = refused.stderr.splitlines()
    assert f"can't read retention.ms of {anomalies}: our login lacks the ACL DescribeConfigs" in unread
    assert f"can't set retention.ms of {live}: our login lacks the ACL AlterConfigs" in unset
    with monkeypatch.context() as patch:
        patch.setenv("WARPVANE_RETENTION_ALIGN_TOPICS", "false")
        assert run("prune").returncode == 0

    account.allow(account.group, "ALTER_CONFIGS")
    assert run("prune", "--dry-run").stdout.splitlines() == [
        f"Would change the retention of {anomalies} from 1 h to 40 days.",
        f"Would change the retention of {live} from 1 h to 8 days.",
    ]

    monkeypatch.setenv("WARPVANE_RETENTION_EVERY_S", "1")
    with service(account.log, "process"):
        wait_for(
            lambda: f"retention: changed the retention of {live}" in account.log.read_text(),
            account.log.read_text,
        )
    wanted = LIVE_TOPIC | {"retention.ms": str(8 * DAY_MS), "segment.ms": "123456"}
    wait_for(lambda: wanted.items() <= account.config_of(live).items(), "the new retention")
    wait_for(lambda: account.config_of(anomalies)["retention.ms"] == str(40 * DAY_MS), "the new retention")
    assert account.config_of(replay)["retention.ms"] == "-1"


def test_only_a_setting_that_someone_changed_shortens_a_topic(deployment, monkeypatch):
    deployment.send("lab", [], LIVE_TOPIC | {"retention.ms": "-1"})
    run("migrate")
    assert run("prune").stdout == "Nothing has expired.\n"
    monkeypatch.setenv("WARPVANE_KAFKA_TELEMETRY_RETENTION_DAYS", "3")
    assert "from for ever to 3 days" in run("prune").stdout


@pytest.mark.usefixtures("database")
@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_without_kafka_the_tables_are_still_pruned(database_url):
    flags = "--database", database_url, "--kafka", f"127.0.0.1:{free_ports(1)[0]}"
    done = run("prune", *flags)
    assert (done.returncode, done.stdout) == (1, "Nothing has expired.\n")
    assert "topics and gone clusters were left alone" in done.stderr
    assert run("prune", *flags, "--no-kafka").returncode == 0
