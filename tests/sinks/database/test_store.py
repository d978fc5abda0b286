"""One suite for both databases."""

from contextlib import closing
from decimal import Decimal

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from msgspec.structs import replace
from sqlalchemy import text, update

from detectors.hardware.throttling import ThrottlingSettings
from schemas.clock import DAY_MS
from schemas.errors import UserError
from schemas.events import Boot
from schemas.store import Commit, FencedError, Lag, Output, StoreUnavailableError
from schemas.wire import encode_message
from sinks.database import tables
from sinks.database.connection import VERSION_TABLE, Database
from sinks.database.store import DEAD_LETTERS_KEPT, SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.commands import refusal, run, run_json
from tests.support.database_check import (
    assert_stored_as_in_memory,
    play,
    rows,
    stored_events,
    stored_incidents,
)
from tests.support.scenarios import (
    IDLE,
    START_MS,
    Scenario,
    at_minute,
    heartbeat,
    minute_of,
    records,
    troubled_fleet,
)
from tests.support.services import free_ports

SLOW = records(Scenario(60).set(10, 45, [1], sm_clock_mhz=1500, power_w=520))


def test_the_migrations_build_what_the_code_expects(database):
    with database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []


def test_a_newer_schema_is_left_alone(database):
    with database.transaction() as connection:
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))
    with pytest.raises(UserError, match="newer Warpvane"):
        database.migrate()


def test_what_is_stored_is_what_the_pipeline_put_out(database):
    log = troubled_fleet()
    play(database, log[:500], checkpoint=True)
    play(database, log[:800])
    play(database, log)
    assert_stored_as_in_memory(database, "test", log)


def test_a_frozen_owner_cannot_write(database):
    frozen = play(database, SLOW[:100])
    play(database, SLOW)
    for record in SLOW[100:]:
        frozen.feed_record(record)
    with pytest.raises(FencedError):
        frozen.commit()
    assert_stored_as_in_memory(database, "test", SLOW)


def test_a_report_tells_an_idle_owner_that_it_was_replaced(database):
    store = SqlStore(database, Prices(PriceSettings()))
    lags = [Lag(name, store.claim(name).epoch, 0) for name in ("a", "b")]
    store.report(lags)
    store.claim("b")
    with pytest.raises(FencedError):
        store.report(lags)


def test_a_commit_cannot_land_twice(database):
    store = SqlStore(database, Prices(PriceSettings()))
    commit = Commit("test", store.claim("test").epoch, 0, 10, None, Output(), [], None)
    store.commit(commit)
    with pytest.raises(FencedError):
        store.commit(commit)


def test_a_subject_has_one_open_incident_and_a_failed_commit_leaves_nothing(database):
    play(database, SLOW[:200])
    store = SqlStore(database, Prices(PriceSettings()))
    claim = store.claim("test")
    twin = replace(claim.open_incidents[0], id="twin")
    with pytest.raises(StoreUnavailableError):
        store.commit(Commit("test", claim.epoch, 200, 300, None, Output(incidents={"twin": twin}), [], None))
    assert store.claim("test").offset == 200


@pytest.mark.parametrize("upset", ["unreadable snapshot", "new window", "new thresholds"])
def test_an_open_incident_survives_a_new_deploy_and_pages_nobody_twice(database, upset):
    middle = next(offset for offset, record in enumerate(SLOW) if record.time_ms > at_minute(25))
    play(database, SLOW[:middle], checkpoint=True)
    (before,) = stored_incidents(database)
    settings = DetectionSettings(window_s=60) if upset == "new window" else DetectionSettings()
    if upset == "new thresholds":
        settings = DetectionSettings(throttling=ThrottlingSettings(min_shortfall=0.12, hold_s=1200))
    if upset == "unreadable snapshot":
        with database.transaction() as connection:
            connection.execute(update(tables.snapshots).values(arrays=b"PK\x03\x04 rubbish"))

    play(database, SLOW, settings=settings, checkpoint=True)

    (after,) = stored_incidents(database)
    assert (after.id, after.resolution) == (before.id, "recovered")
    assert after.resolved_at.minute in range(49, 53)
    assert [event.type.rpartition(".")[2] for event in stored_events(database)] == ["opened", "resolved"]
    assert sum(row.gpu_ms for row in rows(database, tables.ledger)) == 4 * 3_600_000
    (baseline,) = rows(database, tables.baselines)
    assert baseline.state["levels"]["busy_clock_mhz"]["learned_s"] > 50 * 60


def test_a_row_keeps_the_rate_at_which_it_was_booked(database, database_url):
    log = records(Scenario(60, 1))
    middle = next(offset for offset, record in enumerate(log) if record.time_ms > at_minute(30))
    play(database, log[:middle], checkpoint=True, usd_per_hour={"H100": Decimal(2)})
    play(database, log, usd_per_hour={"H100": Decimal("3.10")})
    assert sorted(row.usd_per_hour for row in rows(database, tables.ledger)) == [2, Decimal("3.10")]
    assert run_json("cost", "--database", database_url)["cost"]["total_usd"] == 2.55


def test_dead_letters_are_all_counted_but_not_all_kept(database):
    runner = play(database, [])
    for offset in range(DEAD_LETTERS_KEPT + 50):
        runner.feed(offset, START_MS, [None, b"\x00", b'{"v": 1, "event": {"type": "\\u0000"}}'][offset % 3])
        if offset % 400 == 0:
            runner.commit()
    runner.feed(runner.next_offset, -1, encode_message(SLOW[0].message))
    runner.commit()
    assert rows(database, tables.clusters)[0].undecodable_messages == DEAD_LETTERS_KEPT + 51
    assert [row.record_offset for row in rows(database, tables.dead_letters)] == list(
        range(51, DEAD_LETTERS_KEPT + 51)
    )


def test_any_workload_name_can_be_stored(database):
    name = "'; DROP TABLE ledger; --\x00" + "".join(chr(0x1F300 + n * 7 % 700) for n in range(5000))
    play(database, records(Scenario(35, 1).set(**IDLE).held_by(f"{name}-1")), checkpoint=True)
    assert stored_incidents(database)[0].workload.startswith("'; DROP TABLE ledger; --\ufffd")


def test_incidents_and_cost_can_be_filtered(database, database_url):
    play(database, troubled_fleet())

    def kinds(*flags):
        return [
            each["kind"] for each in run_json("incidents", "--database", database_url, *flags)["incidents"]
        ]

    assert kinds("--severity", "critical") == ["node_silent", "xid"]
    assert set(kinds("--open", "--severity", "warning")) == {"imbalance", "memory_leak", "xid"}
    assert (
        kinds("--kind", "throttling", "--cluster", "test")
        == kinds("--until", "2026-03-02T09:14")
        == ["throttling"]
    )
    assert kinds("--kind", "throttling", "--since", "2026-03-02T10:00") == []
    assert kinds("--limit", 1) == kinds()[-1:]
    assert "throttling" in refusal("incidents", "--database", database_url, "--kind", "throtling")
    assert "there are test" in refusal("cost", "--database", database_url, "--cluster", "prod")

    cost = run_json("cost", "--database", database_url, "--by", "team", "--since", "2026-03-02T10:05")
    assert cost["cost"]["gpu_hours"] == pytest.approx(8 * 10 / 60)
    assert [line["group"] for line in cost["lines"]] == [{"team": "research"}, {"team": ""}]
    assert "ml/notebook" in run("cost", "--database", database_url).stdout
    assert "Do: Drain the node" in run("incidents", "--database", database_url).stdout


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "127.0.0.1:{port}/db"),
        ("postgresql://me:hunter2@127.0.0.1:port/db", "must look like"),
        ("postgresql://me:a@hunter2@127.0.0.1/db", "%40"),
        ("postgresql://me:a@x/hunter2@127.0.0.1/db", "%40"),
        ("mysql://me:hunter2@127.0.0.1/db", "must look like"),
        ("sqlite:///nowhere.db", "doesn't exist"),
        ("", "no database is set"),
    ],
)
def test_a_database_that_cannot_be_used_is_named_without_its_password(url, cause):
    (port,) = free_ports(1)
    line = refusal("incidents", "--database", url.format(port=port))
    assert cause.format(port=port) in line
    assert "hunter2" not in line


def test_readers_ask_for_a_migration(postgres_url):
    assert "warpvane migrate" in refusal("cost", "--database", postgres_url)
    with closing(Database(postgres_url)) as database:
        assert database.migrate() == database.migrate()
    assert run("cost", "--database", postgres_url).stdout == "No GPU time is booked.\n"


def test_a_cold_start_neither_mends_a_broken_gpu_nor_misses_its_reboot(database):
    log = records(Scenario(90).event(0, Boot("n1", "a")).xid(5, 119).event(80, Boot("n1", "b")))
    play(database, log[:150], checkpoint=True)
    with database.transaction() as connection:
        connection.execute(update(tables.snapshots).values(arrays=b"rubbish"))
    play(database, log)
    assert [(each.resolution, minute_of(each.resolved_at)) for each in stored_incidents(database)] == [
        ("rebooted", 80)
    ]


def test_a_node_that_has_left_is_not_booked_again_by_the_next_owner(database):
    log = records(Scenario(60, 1, every_s=60))[:-1]
    log += [heartbeat("other", at_minute(60) + step, step) for step in range(0, 8 * DAY_MS, 600_000)]
    for _ in range(2):
        play(database, log)
    play(database, log, checkpoint=True)
    assert sum(row.gpu_ms for row in rows(database, tables.ledger)) == 3_600_000
    assert rows(database, tables.ledger_cursors) == []
