"""`team-totals`: its arithmetic alone, and the Faust job against real Kafka."""

import asyncio
import json
import sys
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import jsonschema
import msgspec
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from schemas import json_schema
from schemas.incidents import encode_json
from schemas.kafka_client import client_options
from schemas.team_totals import TeamTotals
from stream_jobs.team_totals.missed_records import MissedRecords
from stream_jobs.team_totals.shares import TotalsByTeam, share_of
from tests.support.commands import refusal, service, spawn
from tests.support.secured_kafka import PASSWORD
from tests.support.services import free_ports, wait_for

ENDED = {"resolved_at": "2026-04-22T06:00:00Z", "resolution": "recovered"}
COMPACTED = {"cleanup.policy": "compact"}


def event(incident, revision, usd, team="ads", **more):
    money = {"wasted_usd": Decimal(usd), "usd_per_hour": 2}
    data = {"id": incident, "revision": revision, "team": team, "caused_by": None, **money, **more}
    return encode_json({"type": "warpvane.incident.changed", "subject": incident, "data": data})


def totals(team, open_incidents, usd):
    return TeamTotals(team, open_incidents, Decimal(usd), Decimal(2 * open_incidents))


# Each has the later revisions of an incident that began as a $1.10 one of `ads`, and the totals after them.
STORIES = {
    "grows": ([event("a", 2, "3.3")], [totals("ads", 1, "3.3")]),
    "resolves": ([event("a", 2, "3.3", **ENDED)], [totals("ads", 0, "3.3")]),
    "reopens": (
        [event("a", 2, 2, **ENDED | {"resolution": "manual"}), event("a", 3, 4)],
        [totals("ads", 1, 4)],
    ),
    "is called false after its end": (
        [event("a", 2, 2, **ENDED), event("a", 3, 2, **ENDED | {"resolution": "false_positive"})],
        [totals("ads", 0, 0)],
    ),
    "becomes a symptom": ([event("a", 2, 2, caused_by="b")], [totals("ads", 0, 0)]),
    "outlives its cause": ([event("a", 2, 2, caused_by="b"), event("a", 3, 5)], [totals("ads", 1, 5)]),
    "changes team": ([event("a", 2, 2, "speech")], [totals("ads", 0, 0), totals("speech", 1, 2)]),
    "loses its team": ([event("a", 2, 2, None)], [totals("ads", 0, 0), totals(None, 1, 2)]),
    "comes from a newer version": (
        [event("a", 2, 2, severity="dire", novel={"x": [1]}, **ENDED | {"resolution": "vanished"})],
        [totals("ads", 0, 2)],
    ),
}
GARBAGE = [
    b"",
    b"\xff\x00 not JSON",
    b"[]",
    b'{"type": "warpvane.incident.opened", "data": {"id": "a"}}',
    b'{"x": ' + b"[" * 100_000,
    event("a", 1, 1).replace(b"ads", b"\xff"),
    event("a", 1, 1).replace(b"warpvane.incident", b"other.thing"),
    event("a", 1, 1, "x" * 5000),
    event("a", "1", 1),
    *(event("a", 1, 1, wasted_usd=usd) for usd in ("NaN", "Infinity", -1, Decimal("1e999"), None)),
]


@pytest.mark.parametrize("story", STORIES)
def test_a_revision_replaces_what_its_incident_added(story):
    later, expected = STORIES[story]
    old = share_of(event("a", 1, "1.1"))
    by_team = TotalsByTeam([old])
    for new in map(share_of, later):
        by_team.teams |= by_team.after(old, new)
        old = new
    assert list(by_team.teams.values()) == expected


def test_money_adds_up_exactly():
    by_team = TotalsByTeam(share_of(event(str(number), 1, "999999999.100001")) for number in range(1000))
    assert by_team.teams["ads"].wasted_usd == Decimal("999999999100.001")


@pytest.mark.parametrize("value", GARBAGE, ids=range(len(GARBAGE)))
def test_garbage_is_refused_with_a_reason(value):
    with pytest.raises(ValueError, match=r"truncated|JSON|Expected|missing|recursion|UTF-8|utf-8|money"):
        share_of(value)


class Job:
    """One test's topics, with three partitions for the anomalies."""

    def __init__(self, account):
        self.account, self.topic = account, f"{account.group}.totals"
        account.configure(team_totals_topic=self.topic)
        account.create(account.kafka.anomaly_topic, partitions=3)
        account.allow(account.kafka.anomaly_topic, "READ")

    def running(self):
        return service(self.account.log, "team-totals")

    def send(self, values):
        """Round the partitions, so that one incident's revisions also arrive out of order."""

        async def send():
            async with AIOKafkaProducer(**client_options(self.account.kafka)) as producer:
                for number, value in enumerate(values):
                    await producer.send(self.account.kafka.anomaly_topic, value, b"key", number % 3)

        asyncio.run(send())

    def published(self):
        return self.account.read(self.topic) if self.topic in self.account.topics() else []

    def latest(self):
        values = {record.key: json.loads(record.value, parse_float=Decimal) for record in self.published()}
        return {key: msgspec.convert(value, TeamTotals) for key, value in values.items()}

    def wait_until(self, *expected):
        wanted = {(each.team or "").encode(): each for each in expected}
        wait_for(lambda: self.latest() == wanted, lambda: f"{self.latest()}\n{self.account.log.read_text()}")


def listening_sockets(pid):
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(FileNotFoundError):
            held.add(str(descriptor.readlink()))
    return held & {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}


def test_repeats_garbage_and_kills_leave_the_totals_right(account, tmp_path, monkeypatch):
    job = Job(account.use_scram())
    account.allow(job.topic, "READ", "WRITE", "CREATE").allow(job.topic, "READ", kind="GROUP")
    # Faust would take this for its own setting.
    monkeypatch.setenv("BROKER_URL", f"kafka://127.0.0.1:{free_ports(1)[0]}")
    names = [f"incident-{number}" for number in range(100)]
    opened = [event(name, 1, "0.1") for name in names]
    moved = [event(name, 2, "0.3", "speech") for name in names[:60]]
    ended = [event(name, 3, "0.7", "speech", **ENDED) for name in names[:20]]
    history = [*opened, None, *GARBAGE, *moved, *opened, *ended, *moved]
    job.send(history)
    with job.running() as process:
        wait_for(job.published, account.log.read_text)
        process.kill()

    with job.running() as process:
        job.wait_until(totals("ads", 40, 4), totals("speech", 40, 26))
        assert not listening_sockets(process.pid)
        process.terminate()
        assert process.wait(60) == 0

    # With its offsets committed, only the table can tell this one what it has counted.
    before = len(job.published())
    job.send([*history, *[event("quiet", 1, 0, None)] * 3])
    with job.running():
        job.wait_until(totals("ads", 40, 4), totals("speech", 40, 26), totals(None, 1, 0))
        job.send([event(names[0], 4, "0.7", "speech", **ENDED | {"resolution": "false_positive"})])
        job.wait_until(totals("ads", 40, 4), totals("speech", 40, "25.3"), totals(None, 1, 0))
    assert [record.key for record in job.published()[before:]] == [b"", b"speech"]

    schema = json.loads((json_schema.FOLDER / "team-totals.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    assert all(validator.is_valid(json.loads(record.value)) for record in job.published())
    for topic in (job.topic, f"{job.topic}.changelog"):
        assert account.config_of(topic)["cleanup.policy"] == "compact"
    log = account.log.read_text()
    assert f"of {account.kafka.anomaly_topic}[" in log
    assert PASSWORD not in log
    assert "Traceback" not in log
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


def test_a_refused_group_or_write_ends_the_job_and_loses_nothing(account):
    job = Job(account.use_token())
    for suffix, config in (("", COMPACTED), (".changelog", COMPACTED), (".shares", {})):
        account.create(job.topic + suffix, config)
    account.allow(job.topic, "READ").allow(f"{job.topic}.", "WRITE")
    job.send([event("a", 1, 5), event("b", 1, 7)])
    assert "GroupAuthorizationFailedError" in refusal("team-totals")

    account.allow(job.topic, "READ", kind="GROUP")
    assert "check its ACLs" in spawn("team-totals", expect=2).stderr.splitlines()[-1]

    account.allow(job.topic, "WRITE")
    with job.running():
        job.wait_until(totals("ads", 2, 12))


def test_records_that_faust_drops_are_read_from_the_committed_offset_on(account):
    Job(account).send([b"{}"] * 30)
    kafka, topic = account.kafka, account.kafka.anomaly_topic

    async def missed_before_each(offsets):
        async with AIOKafkaConsumer(**client_options(kafka), group_id=account.group) as consumer:
            consumer.assign([TopicPartition(topic, 1)])
            await consumer.commit({TopicPartition(topic, 1): 2})
        missed = MissedRecords(kafka, account.group)
        return [[record.offset async for record in missed.before(topic, 1, offset)] for offset in offsets]

    assert asyncio.run(missed_before_each([4, 5, 3, 9])) == [[2, 3], [], [], [6, 7, 8]]


def test_an_absent_broker_is_named_in_one_line():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    assert f"Kafka at {address} failed" in refusal("team-totals", "--kafka", address)


def test_a_missing_extra_is_named_in_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "faust", None)
    for name in ("stream_jobs.team_totals.job", "stream_jobs.team_totals.faust_app"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert "`faust` extra" in refusal("team-totals", "--kafka", f"127.0.0.1:{free_ports(1)[0]}")


def test_the_totals_may_not_go_to_the_anomaly_topic(monkeypatch):
    monkeypatch.setenv("WARPVANE_KAFKA_TEAM_TOTALS_TOPIC", "warpvane.anomalies")
    assert "must differ" in refusal("team-totals", "--kafka", f"127.0.0.1:{free_ports(1)[0]}")
