"""What expires goes, what is still needed stays, and nothing is booked twice afterwards."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, date, datetime, timedelta, timezone
from itertools import combinations

import pytest
from msgspec.structs import replace
from sqlalchemy import func, insert, select, update

from schemas.clock import DAY_MS, HOUR_MS, next_month, to_datetime, to_ms
from schemas.ledger import Account, LedgerDelta
from schemas.nodes import NodeObserved, Observation
from schemas.store import Commit, DeadLetter, Output
from sinks.alerts.silences import add_silence
from sinks.database import action_log, tables
from sinks.database.connection import Database
from sinks.database.ended_sessions import end_session
from sinks.database.queries import Scope
from sinks.database.retention import sweeper
from sinks.database.retention.channels import note_channels
from sinks.database.retention.settings import RetentionSettings
from sinks.database.retention.sweeper import Pruned, prune_tables
from sinks.database.store import SqlStore
from sinks.incidents.handling import handle
from sinks.incidents.matching import Matcher
from sinks.ledger.billing import BillingSettings
from sinks.ledger.charges import find_charges
from sinks.ledger.closing import close_month
from sinks.ledger.prices import Prices, PriceSettings
from sinks.nodes.records import node_history
from tests.support.alerting import DOWN, Fleet, channel
from tests.support.commands import refusal, run, service
from tests.support.database_check import play, rows
from tests.support.gpu_moves import ask, card, lists, log_of
from tests.support.scenarios import H100, Scenario, at_minute, heartbeat, records
from tests.support.services import pgbouncer, postgres_url, wait_for

DAY_S = 86_400
DEFAULTS = RetentionSettings()
FOR_EVER = RetentionSettings(
    **{name: 0 for name in RetentionSettings.__struct_fields__ if name.endswith("_days")}
)
LEDGERS = tables.ledger, tables.ledger_days, tables.ledger_months
ON_SQLITE = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
ON_POSTGRES = pytest.mark.parametrize("database_url", ["postgres"], indirect=True)


@pytest.fixture
def fleet(database, database_url, monkeypatch):
    with closing(Fleet(database, database_url, monkeypatch)) as made:
        yield made


def counts(database):
    with database.transaction(write=False) as connection:
        return +Counter(
            {
                name: connection.scalar(select(func.count()).select_from(table))
                for name, table in tables.metadata.tables.items()
            }
        )


def book(database, hours, cluster="test", letters=()):
    """A different amount in each, so that a sum tells which hours are in it."""
    store = SqlStore(database, Prices(PriceSettings()))
    claim = store.claim(cluster)
    ledger = [
        LedgerDelta(to_ms(hour), Account(H100, "ml", f"job-{n % 3}", "research"), "busy", 1 + n * n)
        for n, hour in enumerate(hours)
    ]
    offsets = claim.offset, claim.offset + 1
    store.commit(Commit(cluster, claim.epoch, *offsets, None, Output(ledger=ledger), list(letters), None))
    return ledger


def hours_from(start, count, step=1):
    return [datetime(*start, tzinfo=UTC) + timedelta(hours=n * step) for n in range(count)]


def test_every_table_empties_in_the_end_and_none_before_its_time(fleet, webhook):
    database = fleet.database
    old = [each._replace(time_ms=each.time_ms - 4_000 * DAY_MS) for each in records(Scenario(7, 1, 60))]
    play(database, old, checkpoint=True)
    start = to_datetime(old[0].time_ms)
    close_month(database, BillingSettings(), f"{start:%Y-%m}", "ana", "", force=True)
    book(database, [start], "other", [DeadLetter(0, "not JSON", b"?")])
    with database.transaction() as connection:
        pod = {"cluster": "test", "key": "k", "kind": "pod", "namespace": "", "name": "p", "state": "running"}
        connection.execute(insert(tables.fleet_objects).values(**pod, detail={}))
        connection.execute(insert(tables.backfills).values(cluster="test", days=7))
        (usage,) = connection.execute(select(tables.fleet_use)).mappings()
        connection.execute(insert(tables.fleet_use_latest).values(**usage))
        (running,) = connection.scalars(select(tables.run_attempts.c.id))
        name = {"attempt_id": running, "field": "pod", "name": "p", "at": start}
        connection.execute(insert(tables.attempt_names).values(name))
        connection.execute(insert(tables.goodput_cursors).values(cluster="test", end_ms=1))
        words = dict.fromkeys(("cluster", "action_id", "account", "summary"), "test")
        connection.execute(insert(tables.reclaim_log).values(**words, at=fleet.now, step="placed", action={}))
        connection.execute(insert(tables.repair_log).values(**words, at=fleet.now, step="gone", action={}))
    action_log.begin(database, action_log.Attempt(*"abcdefg"), action_log.Cap((), 1), "")
    fleet.configure(channel("hook", "webhook", webhook.url))
    id = fleet.open("train", blame="application")
    fleet.tick()
    fleet.resolve("train")
    handle(database, [id], "false_positive", "ana", "")
    fleet.tick()
    add_silence(database, Matcher(team="x"), fleet.now, fleet.now + timedelta(hours=1), "a demo", "ana")
    note_channels(database, [])
    end_session(database, "signed-out", fleet.now)
    full = counts(database)
    assert full.keys() == tables.metadata.tables.keys()

    fleet.skip(29 * DAY_S)
    assert prune_tables(database, DEFAULTS, ()) == Pruned()
    fleet.skip(3_000 * DAY_S)
    assert prune_tables(database, FOR_EVER, ()) == Pruned()
    settings = RetentionSettings(closed_months_days=2_999)
    planned = prune_tables(database, settings, None, dry_run=True)
    assert counts(database) == full
    assert prune_tables(database, settings, None) == planned
    assert full - counts(database) == planned.deleted
    of_clusters = {
        "clusters",
        "account_fences",
        "snapshots",
        "backfills",
        "run_attempts",
        "attempt_names",
        "baselines",
        "fleet_objects",
        "fleet_use",
        "fleet_use_latest",
        "ledger_cursors",
        "goodput_cursors",
        "pool_changes",
        "gpu_placements",
        "node_states",
        "node_changes",
    }
    assert counts(database).keys() == of_clusters

    assert prune_tables(database, DEFAULTS, ()).closed == {"snapshots": 1, "gpu_placements": 1}
    assert [row.seen_until for row in rows(database, tables.gpu_placements)] == [to_datetime(old[-1].time_ms)]
    fleet.skip(2_000 * DAY_S)
    prune_tables(database, DEFAULTS, ())
    assert counts(database) == {}


def test_an_incident_stays_while_anything_hangs_on_it(fleet, webhook):
    database = fleet.database
    fleet.configure(channel("hook", "webhook", webhook.url), storm_alerts=0)
    fleet.open("over", "open", "undelivered", "untold", "unrouted")
    hidden, cause = fleet.open("hidden"), fleet.open("cause")
    fleet.open("symptom", caused_by=cause, link="symptom")
    fleet.tick()
    handle(database, [hidden], "resolved", "ana", "")
    fleet.resolve("over", "undelivered", "untold", "cause")
    fleet.tick()
    fleet.resolve("unrouted")
    ids = {name: each.id for name, each in fleet.incidents.items()}
    with database.transaction() as connection:
        delivery, log_entry = tables.deliveries.c, tables.notification_log.c
        last = delivery.key == ids["undelivered"], delivery.reason == "resolved"
        connection.execute(update(tables.deliveries).where(*last).values(state="pending"))
        for name, ended_at in (("untold", None), ("unrouted", fleet.now)):
            own = log_entry.key == ids[name]
            connection.execute(update(tables.notification_log).where(own).values(ended_at=ended_at))
    revisions = ask(database, "SELECT incident_id, revision FROM report_timeline ORDER BY 1, 2")

    fleet.skip(731 * DAY_S)
    prune_tables(database, DEFAULTS, None)

    def left(table, column):
        return {
            name for name, id in ids.items() if id in {getattr(row, column) for row in rows(database, table)}
        }

    assert left(tables.incidents, "id") == left(tables.incident_gpus, "incident_id") == ids.keys() - {"over"}
    assert ask(database, "SELECT incident_id, revision FROM report_timeline ORDER BY 1, 2") == [
        each for each in revisions if each[0] != ids["over"]
    ]
    assert left(tables.deliveries, "key") == {"open", "hidden", "undelivered"}
    assert left(tables.notification_log, "key") == {"open", "hidden", "undelivered", "untold"}


def test_what_a_person_resolved_in_a_gone_cluster_expires(fleet, webhook):
    database = fleet.database
    fleet.configure(channel("hook", "webhook", webhook.url))
    resolved, still_open = fleet.open("resolved"), fleet.open("open")
    fleet.tick()
    handle(database, [resolved], "resolved", "ana", "")
    fleet.tick()
    fleet.skip(731 * DAY_S)

    def left(settings, with_topics):
        prune_tables(database, settings, with_topics)
        return {row.id for row in rows(database, tables.incidents)}

    assert left(DEFAULTS, None) == left(DEFAULTS, ["prod"]) == {resolved, still_open}
    assert left(replace(DEFAULTS, gone_cluster_days=0), ()) == {resolved, still_open}
    assert left(DEFAULTS, ()) == {still_open}


@ON_SQLITE
def test_only_a_channel_that_has_long_left_the_settings_loses_its_messages(fleet, webhook):
    database, names = fleet.database, ["back", "failing", "removed"]
    fleet.configure(*(channel(name, "webhook", webhook.url) for name in names))
    still_open = fleet.open("serve", "train")
    fleet.tick()
    fleet.resolve("train")
    webhook.outage = DOWN
    fleet.tick()
    note_channels(database, ["failing"])
    fleet.skip(20 * DAY_S)
    note_channels(database, ["back", "failing"])
    assert prune_tables(database, DEFAULTS, None) == Pruned()

    fleet.skip(11 * DAY_S)
    prune_tables(database, DEFAULTS, None)
    assert ask(
        database, "SELECT channel, state FROM report_deliveries WHERE reason = 'resolved' ORDER BY 1"
    ) == [
        ("back", "pending"),
        ("failing", "pending"),
        ("removed", "dropped"),
    ]
    assert [row.name for row in rows(database, tables.channels)] == ["back", "failing"]
    going_on = [row for row in rows(database, tables.notification_log) if row.ended_at is None]
    assert [(row.key, row.channel) for row in going_on] == [(still_open, "back"), (still_open, "failing")]


def test_the_ledger_goes_by_whole_months_since_they_were_last_added_to(fleet, monkeypatch):
    database, settings = fleet.database, replace(FOR_EVER, ledger_days=10)
    monkeypatch.setattr(sweeper, "BATCH_ROWS", 10)
    fleet.skip((next_month(fleet.now.date()) - fleet.now.date()).days * DAY_S)
    today = fleet.now + timedelta(days=11)
    for cluster in ("test", "other"):
        book(database, [*hours_from((2020, 1, 31), 48), today], cluster)
    fleet.skip(5 * DAY_S)
    book(database, hours_from((2020, 2, 20), 1))
    fleet.skip(6 * DAY_S)

    assert prune_tables(database, settings, None).deleted["ledger"] == 3 * 24
    present = today.date().replace(day=1)
    kept = {("test", date(2020, 2, 1)), ("test", present), ("other", present)}
    assert {(row.cluster, row.month) for row in rows(database, tables.ledger_months)} == kept
    assert len({sum(row.gpu_ms for row in rows(database, table)) for table in LEDGERS}) == 1


@ON_POSTGRES
def test_pruners_behind_pgbouncer_share_the_work_and_wait_for_no_writer(fleet, postgres, monkeypatch):
    database, settings = fleet.database, replace(DEFAULTS, ledger_days=730)
    monkeypatch.setattr(sweeper, "BATCH_ROWS", 20)
    monkeypatch.setattr(sweeper, "BATCH_INCIDENTS", 3)
    book(database, hours_from((2020, 1, 1), 200))
    held = fleet.open(*(names := [f"job-{n}" for n in range(20)]))
    fleet.resolve(*names)
    fleet.tick()
    fleet.skip(731 * DAY_S)
    before = counts(database)

    with (
        pgbouncer(postgres.port) as bouncer,
        closing(Database(postgres_url(bouncer.port, database.name.rpartition("/")[2]))) as pooled,
        ThreadPoolExecutor() as threads,
        database.transaction() as writer,
    ):
        writer.execute(update(tables.incidents).where(tables.incidents.c.id == held).values(team="new"))
        runs = list(threads.map(lambda each: prune_tables(each, settings, None), (pooled, pooled, database)))
    assert sum((each.deleted for each in runs), Counter()) == before - counts(database)
    assert counts(database) == {
        "clusters": 2,
        "account_fences": 2,
        "snapshots": 2,
        "incidents": 1,
        "outbox": 2,
        "incident_gpus": 1,
        "incident_names": 3,
    }


@ON_SQLITE
def test_a_cluster_that_only_seemed_gone_is_not_booked_twice(fleet):
    database = fleet.database
    departed = records(Scenario(10, 1, 60))[:-1]
    later = Scenario(10, 1, 60, node="n2")
    log = departed + [heartbeat("n2", at_minute(20) + step, step) for step in range(0, 8 * DAY_MS, 600_000)]
    log += [each._replace(time_ms=each.time_ms + 9 * DAY_MS) for each in records(later)]
    play(database, log[:-6], checkpoint=True)
    assert [row.node for row in rows(database, tables.ledger_cursors)] == ["n2"]

    fleet.skip(91 * DAY_S)
    assert prune_tables(database, DEFAULTS, None).deleted.keys() == {"metric_history"}
    for with_topics in (None, ["test"]):
        assert prune_tables(database, DEFAULTS, with_topics) == Pruned()
    assert prune_tables(database, DEFAULTS, ["other"]).deleted.keys() == {
        "baselines",
        "fleet_use",
        "node_states",
        "run_attempts",
    }
    assert [row.arrays for row in rows(database, tables.snapshots)] == [b""]
    assert (
        ask(database, "SELECT node FROM report_node_history WHERE ended_at IS NULL AND state IS NOT NULL")
        == []
    )

    play(database, log, checkpoint=True)
    assert sum(row.gpu_ms for row in rows(database, tables.ledger)) == HOUR_MS // 3


@ON_SQLITE
def test_a_past_placement_is_kept_while_it_explains_another(fleet):
    a, b, c = card("a"), card("b", 1), card("c")
    play(fleet.database, log_of(lists(0, "off", a), lists(0, "n", c), lists(1, "n", a, b), lists(2, "n", b)))
    fleet.skip(1_827 * DAY_S)
    prune_tables(fleet.database, DEFAULTS, None)
    periods = "SELECT serial, node, seen_until IS NULL FROM report_gpu_placements ORDER BY 1, 2"
    assert ask(fleet.database, periods) == [("a", "n", False), ("a", "off", False), ("b", "n", True)]


def test_any_period_costs_the_sum_of_its_hours(database):
    ledger = book(database, hours_from((2025, 11, 29), 450, step=5))
    india = timezone(timedelta(hours=5, minutes=30))
    moments = ["2025-11-30T23:00Z", "2025-12-01T00:00Z", "2025-12-01T02:30Z", "2026-01-01T00:00Z"]
    edges = [*map(datetime.fromisoformat, moments), datetime(2026, 2, 2, 3, 45, tzinfo=india)]
    for since, until in combinations([datetime.min.replace(tzinfo=UTC), *edges, None], 2):
        expected = sum(
            gpu_ms
            for hour_ms, _, _, gpu_ms, *_ in ledger
            if since < to_datetime(hour_ms + HOUR_MS) and (until is None or to_datetime(hour_ms) < until)
        )
        for by in (["team"], ["workload"]):
            found = find_charges(database, Scope(None, since, until), by).values()
            assert sum(charge.gpu_ms for charges in found for charge in charges) == expected


@pytest.fixture
def old_letter():
    with closing(Database("sqlite:///warpvane.db")) as database:
        database.migrate()
        book(database, [], letters=[DeadLetter(0, "not JSON", b"?")])
        with database.transaction() as connection:
            connection.execute(update(tables.dead_letters).values(stored_at=datetime(2020, 1, 1, tzinfo=UTC)))
        yield database


def test_prune_says_what_it_would_do_and_then_does_it(old_letter, monkeypatch):
    said = [run("prune", *flags).stdout for flags in (["--dry-run"], [], [])]
    assert said == [
        "Would delete 1 row of dead_letters.\n",
        "Deleted 1 row of dead_letters.\n",
        "Nothing has expired.\n",
    ]
    monkeypatch.setenv("WARPVANE_RETENTION_LEDGER_DAYS", "-1")
    assert "retention.ledger_days" in refusal("prune")


def test_watch_prunes_and_notes_its_channels(old_letter, node, tmp_path, monkeypatch):
    monkeypatch.setenv("WARPVANE_RETENTION_EVERY_S", "1")
    with old_letter.transaction() as connection:
        times = dict.fromkeys(("not_before", "digest_at"), datetime.now(UTC))
        connection.execute(insert(tables.channels).values(name="removed", refused=False, **times))
    with service(log := tmp_path / "watch.log", "watch"):
        wait_for(lambda: "retention: deleted 1 row of dead_letters" in log.read_text(), log.read_text)
        wait_for(lambda: rows(old_letter, tables.channels)[0].missing_since, log.read_text)
    assert rows(old_letter, tables.dead_letters) == []


def test_a_nodes_history_keeps_the_state_in_which_the_kept_period_begins(database):
    def store(offset, *observed):
        output = Output(nodes=[NodeObserved(name, 1000 * offset, found) for name, found in observed])
        sql_store.commit(Commit("test", claim.epoch, offset, offset + 1, None, output, [], None))

    sql_store = SqlStore(database, Prices(PriceSettings()))
    claim, closed = sql_store.claim("test"), Observation(is_closed=True)
    store(0, ("a", Observation()), ("a", closed), ("gone", closed), ("gone", None))
    with database.transaction() as connection:
        connection.execute(update(tables.node_changes).values(stored_at=datetime(2001, 1, 1, tzinfo=UTC)))
    store(1, ("a", Observation()))
    prune_tables(database, DEFAULTS, None)
    assert [each.state for each in node_history(database, "test", "a")] == ["in_repair", "in_service"]
    assert node_history(database, "test", "gone") == []
