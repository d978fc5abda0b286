"""A real broker whose topic refuses telemetry, until someone follows the advice."""

import asyncio
import re
import signal
import time

import pytest
from confluent_kafka import admin

from collectors.publishing import kafka as publishing
from collectors.publishing.sender import UnavailableError
from schemas.clock import DAY_MS
from schemas.events import Xid
from schemas.kafka import KafkaSettings
from schemas.kafka_errors import failure, write_failure
from tests.support.commands import run, service
from tests.support.doctor import doctor, own_places  # noqa: F401
from tests.support.scenarios import Scenario
from tests.support.secured_kafka import LIVE_TOPIC
from tests.support.services import wait_for
from tests.support.telemetry import unpacked

REPLAY_TOPIC = {"retention.ms": "-1"}


def follow_advice(account, text):
    topic, settings = re.search(r"--alter --topic (\S+) --add-config ([^`]+)`", text).groups()
    wanted = dict(each.split("=") for each in settings.split(","))
    entries = [
        admin.ConfigEntry(key, value, incremental_operation=admin.AlterConfigOpType.SET)
        for key, value in wanted.items()
    ]
    resource = admin.ConfigResource("TOPIC", topic, incremental_configs=entries)
    account.admin.incremental_alter_configs([resource])[resource].result(60)
    wait_for(lambda: wanted.items() <= account.config_of(topic).items(), "the new settings")


def messages(account, topic):
    return [each.message for each in unpacked(account.read(topic))]


def test_a_compacted_topic_is_named_to_a_login_that_may_only_write_and_nothing_is_lost(account, node):
    topic = account.kafka.telemetry_topic("lab")
    account.use_certificate().allow(topic, "WRITE").create(topic, LIVE_TOPIC | {"cleanup.policy": "compact"})
    node.log("NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.")
    with service(account.log, "collect", "--cluster", "lab") as collector:
        wait_for(lambda: "events wait in the spool" in account.log.read_text(), account.log.read_text)
        assert "compacted" in account.log.read_text()
        assert "cleanup.policy=delete" in doctor("kafka", "--cluster", "lab", "--for", "collect")[-1]["fix"]
        follow_advice(account, account.log.read_text())
        wait_for(lambda: "sending again" in account.log.read_text(), account.log.read_text)
        collector.send_signal(signal.SIGTERM)
        assert collector.wait(60) == 0
    sent = messages(account, topic)
    assert {each.seq for each in sent} == set(range(1, sent[-1].seq + 1))
    assert {each.event.code for each in sent if isinstance(each.event, Xid)} == {79}


def test_a_node_whose_clock_the_topic_refuses_is_warned_and_may_send_later(account, monkeypatch):
    account.create(topic := account.kafka.telemetry_topic("lab"))
    batch, tomorrow_ms = publishing.record_batch, round(time.time() * 1000) + DAY_MS
    monkeypatch.setattr(publishing, "record_batch", lambda some: batch(some, tomorrow_ms))

    async def send():
        destination = publishing.KafkaDestination(account.kafka, "lab")
        await destination.connect()
        await destination.send([b"{}"])
        await destination.close()

    with pytest.raises(UnavailableError, match="refuses this machine's time") as refused:
        asyncio.run(send())
    follow_advice(account, str(refused.value))
    asyncio.run(send())
    assert len(account.read(topic)) == 1


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"cleanup.policy": "compact,delete"}, "compacted"),
        ({"message.timestamp.before.max.ms": "60000"}, "the records' times"),
        ({"max.message.bytes": "500"}, "too large"),
    ],
)
def test_replay_and_doctor_name_the_setting_and_the_next_replay_is_whole(account, write, wrong, cause):
    topic, table = account.kafka.telemetry_topic("old"), write(Scenario(10, 2, 30).csv())
    account.use_certificate().allow_everything().create(topic, REPLAY_TOPIC | wrong)
    done = run("replay", table, "--cluster", "old")
    line = done.stderr.splitlines()[-1]
    assert (done.returncode, cause in line) == (2, True)
    (finding,) = (each for each in doctor("kafka") if each["check"] == topic)
    assert f"--add-config {next(iter(wrong))}=" in finding["fix"]
    follow_advice(account, line)
    assert run("replay", table, "--cluster", "old").returncode == 0
    seqs = [each.seq for each in messages(account, topic)]
    assert len(seqs) > 21
    assert seqs == list(range(len(seqs)))


def test_a_topic_that_warpvane_creates_does_not_inherit_the_brokers_cleanup_policy(account, write):
    account.use_certificate().allow_everything()
    assert run("replay", write(Scenario(1, 1, 30).csv()), "--cluster", "old").returncode == 0
    resource = admin.ConfigResource("TOPIC", account.kafka.telemetry_topic("old"))
    policy = account.admin.describe_configs([resource])[resource].result(60)["cleanup.policy"]
    assert (policy.value, policy.is_default) == ("delete", False)
    assert publishing.topic_config(account.kafka)["cleanup.policy"] == "delete"


@pytest.mark.parametrize(("code", "words"), [(89, "ThrottlingQuotaExceeded"), (131, "[Error 131]")])
def test_a_code_with_no_advice_keeps_its_name_or_its_number(code, words):
    assert words in str(failure(KafkaSettings(), write_failure("lab", code, is_live=True)))
