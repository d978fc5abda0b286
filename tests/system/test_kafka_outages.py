"""A real collector and a real worker, while their broker is stopped, frozen or stingy."""

import asyncio
import random
import signal
import time
from contextlib import closing
from datetime import datetime

from collectors.publishing.kafka import KafkaDestination
from collectors.publishing.sender import publish
from collectors.publishing.spool import Spool, monotonic_ms
from schemas.events import Boot, Samples
from stream_jobs.pipeline.clock.event_time import event_time_ms
from stream_jobs.pipeline.clock.log_clock import LogClock
from tests.support.commands import run_json, service
from tests.support.secured_kafka import LIVE_TOPIC
from tests.support.services import wait_for
from tests.support.telemetry import unpacked

XID = "NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus."
# A request may take its whole deadline on a loaded machine. Every outage here is well above this.
TIME_ERROR_MS = 6_000


def sent(account):
    return unpacked(account.read(account.kafka.telemetry_topic("lab")))


def first_copies(records):
    """What the pipeline keeps: a record whose answer was lost is sent again."""
    firsts = {}
    for record in records:
        firsts.setdefault(record.message.seq, record)
    return list(firsts.values())


def wait_for_a_new_sample(account):
    now_ms = monotonic_ms()
    wait_for(
        lambda: any(isinstance(m.event, Samples) and m.mono_ms > now_ms for _, m in sent(account)),
        account.log.read_text,
    )


def true_time_ms(message):
    """The collector shares this machine's clocks."""
    return message.mono_ms + time.time() * 1000 - monotonic_ms()


def test_a_broker_stopped_for_a_minute_loses_nothing_and_every_event_keeps_its_time(account, node):
    """Meanwhile the collector is killed, a GPU falls off the bus, and the password is changed."""
    broker, collect = account.broker.server, ("collect", "--cluster", "lab", "--interval", 0.5)
    account.use_scram().allow_everything().create(account.kafka.telemetry_topic("lab"), LIVE_TOPIC)
    worker_log = account.log.with_name("worker.log")
    with service(worker_log, "process") as worker, service(account.log, *collect) as first:
        wait_for(lambda: "taken over" in worker_log.read_text(), worker_log.read_text)
        wait_for_a_new_sample(account)
        account.set_password("the-next-password")
        broker.stop()
        stopped_ms = monotonic_ms()
        try:
            node.log(XID)
            xid_s = time.time()
            wait_for(lambda: "events wait in the spool" in account.log.read_text(), account.log.read_text)
            wait_for(lambda: "trying again" in worker_log.read_text(), worker_log.read_text)
            # Long enough for the Xid to be spooled, which nothing outside the collector can see.
            time.sleep(max(25 - (monotonic_ms() - stopped_ms) / 1000, 0))
            first.kill()
            first.wait()
            with service(account.log, *collect) as second:
                wait_for(
                    lambda: account.log.read_text().count("wait in the spool") > 1, account.log.read_text
                )
                account.secret_file.write_text("the-next-password")
                time.sleep(max(60 - (monotonic_ms() - stopped_ms) / 1000, 2 * TIME_ERROR_MS / 1000))
                broker.start()
                wait_for_a_new_sample(account)
                second.send_signal(signal.SIGTERM)
                assert second.wait(60) == 0
        finally:
            broker.start_if_stopped()
        records = sent(account)
        account.wait_until_stored(len(account.read(account.kafka.telemetry_topic("lab"))), worker_log)
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(60) == 0

    once = first_copies(records)
    assert [message.seq for _, message in once] == list(range(1, len(once) + 1))
    for time_ms, message in once:
        assert abs(time_ms - message.age_ms - true_time_ms(message)) < TIME_ERROR_MS
    samples = [message for _, message in once if isinstance(message.event, Samples)]
    waited = [message for message in samples if message.age_ms > 2 * TIME_ERROR_MS]
    assert len({message.collector_run for message in waited}) == 2

    (incident,) = [each for each in run_json("incidents")["incidents"] if each["kind"] == "xid"]
    assert incident["xids"][0]["count"] == 1
    assert abs(datetime.fromisoformat(incident["started_at"]).timestamp() - xid_s) < 20
    # Both GPUs are booked from the first sample to the last, once.
    ((booked_ms,),) = account.sql("SELECT sum(gpu_ms) FROM ledger")
    assert abs(booked_ms / 2 - (samples[-1].mono_ms - samples[0].mono_ms)) < TIME_ERROR_MS
    assert "Traceback" not in account.log.read_text() + worker_log.read_text()


def test_the_request_that_a_frozen_broker_takes_late_keeps_its_time(account, node):
    account.use_certificate().allow_everything().create(account.kafka.telemetry_topic("lab"), LIVE_TOPIC)
    with service(account.log, "collect", "--cluster", "lab"):
        wait_for(lambda: len({each.time_ms for each in sent(account)}) > 1, account.log.read_text)
        account.broker.server.send_signal(signal.SIGSTOP)
        try:
            time.sleep(2 * TIME_ERROR_MS / 1000)
        finally:
            account.broker.server.send_signal(signal.SIGCONT)
        wait_for_a_new_sample(account)

    records, clock = sent(account), LogClock()
    once = first_copies(records)
    assert [message.seq for _, message in once] == list(range(1, len(once) + 1))
    for record in once:
        assert (
            abs(event_time_ms(clock.correct(record, by_broker=True)) - true_time_ms(record.message))
            < TIME_ERROR_MS
        )
    assert "Traceback" not in account.log.read_text()


def send_all(kafka, events):
    async def send():
        with closing(Spool(None, 1 << 30, "")) as spool:
            for event in events:
                spool.add(event)

            async def until_sent():
                while not spool.is_empty:
                    await asyncio.sleep(0.05)

            await publish(spool, KafkaDestination(kafka, "lab"), until_sent())

    asyncio.run(send())


def test_a_topic_with_a_low_size_limit_takes_a_backlog_and_one_large_event_blocks_nothing(account, caplog):
    account.create(account.kafka.telemetry_topic("lab"), {**LIVE_TOPIC, "max.message.bytes": "2000"})
    noise = random.Random(1)
    boots = [Boot("n", noise.randbytes(100).hex()) for _ in range(100)]
    large = Samples("n", 1000, ("g",), tuple(noise.randbytes(50).hex() for _ in range(200)), [0] * 200)

    send_all(account.kafka, [*boots[:50], large, *boots[50:]])

    assert [message.event for _, message in sent(account)] == boots
    assert "raise max.message.bytes" in caplog.text
