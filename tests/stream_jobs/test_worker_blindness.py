"""A worker evaluates what arrives, or people hear that it doesn't."""

from contextlib import closing

import psycopg
import pytest
from msgspec.structs import replace

from schemas.events import Message, Record, Status
from schemas.wire import encode_message
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs import worker as worker_module
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from tests.support import services
from tests.support.clocks import MINUTES, booked_minutes, live_log, slow_node, wrong
from tests.support.commands import run, run_json
from tests.support.database_check import stored_incidents, stored_ledger
from tests.support.scenarios import Scenario, at_minute, records
from tests.support.services import wait_for
from tests.support.workers import working


def test_wrong_clocks_on_a_create_time_topic_leave_every_node_evaluated_and_booked_once(deployment):
    log = live_log([slow_node(name) for name in "abc"], {"b": wrong(5)})
    log.insert(100, Record(at_minute(62), Message(1, "stray", 0, 0, Status("z", ()))))
    for part in (log[:200], log[200:]):
        deployment.send("lab", part, {"message.timestamp.type": "CreateTime", "retention.ms": "-1"})
        assert run("process", "--drain").returncode == 0
    found = run_json("incidents", "--kind", "throttling")["incidents"]
    assert sorted(each["nodes"] for each in found) == [["a"], ["b"], ["c"]]
    with closing(Database(deployment.url)) as database:
        minutes = booked_minutes(stored_ledger(database, "lab"))
    assert minutes == pytest.approx(dict.fromkeys("abc", MINUTES), abs=0.1)


def late(record):
    return Record(record.time_ms, replace(record.message, age_ms=120_000, mono_ms=None))


def newer(record):
    return record.time_ms, encode_message(record.message).replace(b'"v":1', b'"v":2')


@pytest.mark.parametrize(
    ("spoil", "nodes", "until_minute", "expected"),
    [
        (late, "b", 12, [("warning", ("b",), "too late to judge")]),
        (late, "ab", 12, [("critical", ("a", "b"), "too late to judge")]),
        (newer, "ab", 12, [("critical", (), "undecodable")]),
        (late, "ab", 5, []),
    ],
)
def test_samples_that_keep_being_dropped_are_one_incident(one_database, spoil, nodes, until_minute, expected):
    store = SqlStore(one_database, Prices(PriceSettings()))
    runner = ClusterRunner("test", store, DetectionSettings())
    for offset, record in enumerate(live_log([Scenario(16, 1, node=name) for name in "ab"])):
        spoiled = record.message.event.node in nodes and at_minute(2) < record.time_ms < at_minute(
            until_minute
        )
        time_ms, value = spoil(record) if spoiled else record
        runner.feed(offset, time_ms, value if isinstance(value, bytes) else encode_message(value), True)
        if offset % 6 == 0:
            runner.commit()
    found = [each for each in stored_incidents(one_database) if each.kind == "evaluation_failing"]
    causes = [(each.severity, each.nodes, each.summary.partition("(")[2].partition(")")[0]) for each in found]
    assert causes == expected
    assert all(each.resolution == "recovered" for each in found)


def administer(url, *reports):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in reports:
            connection.execute(statement)


def test_clusters_that_crash_or_cannot_commit_alert_until_they_work_and_hold_up_no_other(
    deployment, webhook, monkeypatch
):
    log, feed, crashing = records(Scenario(12, 1, 30)), ClusterRunner.feed, {"crashing"}
    monkeypatch.setattr(worker_module, "_PUT_OFF_S", 0.2)
    monkeypatch.setattr(
        ClusterRunner,
        "feed",
        lambda self, *record: 1 / 0 if self.cluster in crashing else feed(self, *record),
    )
    assert run("migrate").returncode == 0
    administer(deployment.url, "ALTER TABLE ledger ADD CONSTRAINT picky CHECK (cluster <> 'refused')")
    for cluster in ("crashing", "refused", "well"):
        deployment.send(cluster, log)

    def blind():
        query = "SELECT cluster FROM incidents WHERE kind = 'evaluation_failing' AND resolved_at IS NULL"
        return sorted(cluster for (cluster,) in deployment.sql(query))

    with working(deployment) as probe:
        wait_for(lambda: blind() == ["crashing", "refused"], "both alerts")
        wait_for(lambda: "keeps failing" in (probe.unready() or ""), "readiness to fail")
        wait_for(lambda: deployment.sql("SELECT 1 FROM ledger WHERE cluster = 'well'"), "the other cluster")
        assert run("notify", "--drain", "--webhook", webhook.url).returncode == 0
        crashing.clear()
        administer(deployment.url, "ALTER TABLE ledger DROP CONSTRAINT picky")
        wait_for(lambda: not (blind() or probe.unready()), "recovery")
    summaries = {each["data"]["cluster"]: each["data"]["summary"] for each in webhook.received}
    assert "ZeroDivisionError" in summaries["crashing"]
    assert "picky" in summaries["refused"]


def test_a_worker_lets_go_of_a_read_only_connection_and_is_unready_meanwhile(deployment, postgres):
    log, name = records(Scenario(2, 1, 30)), deployment.url.rpartition("/")[2]
    admin = services.postgres_url(postgres.port, "postgres")
    deployment.send("lab", log[:3])

    def has_stored(count):
        return lambda: deployment.sql("SELECT next_offset FROM clusters") == [(count,)]

    with working(deployment) as probe:
        wait_for(has_stored(3), "the first records")
        # As with a standby, the connections that are made meanwhile stay read-only for good.
        administer(
            admin,
            f"ALTER DATABASE {name} SET default_transaction_read_only = on",
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'",
        )
        wait_for(lambda: "read-only" in (probe.unready() or ""), "readiness to fail")
        administer(admin, f"ALTER DATABASE {name} RESET default_transaction_read_only")
        deployment.send("lab", log[3:])
        wait_for(has_stored(len(log)), "the rest")
        wait_for(lambda: not probe.unready(), "readiness")
