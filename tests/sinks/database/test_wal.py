"""What keeps Postgres's WAL small loses nothing, on a replica or after a failover."""

from contextlib import closing

from sqlalchemy import text

from schemas.ledger import Account, LedgerDelta
from sinks.database import tables
from sinks.database.connection import Database
from sinks.history import usage
from sinks.history.usage import read_usage
from sinks.ledger.prices import Prices, PriceSettings
from sinks.ledger.rows import write_ledger
from tests.support import services
from tests.support.database_check import play, rows, stored_ledger
from tests.support.scenarios import START_MS, Scenario, at_minute, records

LOG = records(Scenario(40, 1))


def book(database, deltas):
    """Returns how many of the ledger's rows were updated, and how many of those in place."""
    counts = "SELECT n_tup_upd, n_tup_hot_upd FROM pg_stat_xact_user_tables WHERE relname = 'ledger'"
    with database.transaction() as connection:
        before = connection.execute(text(counts)).one()
        write_ledger(database, connection, Prices(PriceSettings()), "test", deltas)
        return [now - then for now, then in zip(connection.execute(text(counts)).one(), before, strict=True)]


def test_rows_that_exist_are_added_to_in_place_and_new_ones_join_them(fleet):
    accounts = [Account("H100", "ml", f'job "{number}"') for number in range(400)]
    book(fleet.database, [LedgerDelta(START_MS, each, "busy", 5) for each in accounts[::2]])
    updated, in_place = book(fleet.database, [LedgerDelta(START_MS, each, "busy", 2) for each in accounts])
    assert updated == 200
    assert in_place > 0.9 * updated
    book(fleet.database, [LedgerDelta(START_MS, accounts[0], "busy", 1, energy_mj=9)] * 2)
    book(fleet.database, [LedgerDelta(START_MS, accounts[0], "busy", 1)])
    stored = {each.account: (each.gpu_ms, each.energy_mj) for each in stored_ledger(fleet.database)}
    expected = {each: (2 if number % 2 else 7, None) for number, each in enumerate(accounts)}
    assert stored == expected | {accounts[0]: (10, 18)}
    for table in (tables.ledger_days, tables.ledger_months, tables.ledger_pools):
        assert sum(row.gpu_ms for row in rows(fleet.database, table)) == 200 * 7 + 200 * 2 + 3


def play_until(database, minute):
    play(database, [record for record in LOG if record.time_ms <= at_minute(minute)])
    return read_usage(database, "test").at_ms


def test_a_large_clusters_usage_is_logged_now_and_then_for_a_replica_and_a_failover(monkeypatch):
    monkeypatch.setattr(usage, "ALWAYS_LOGGED_BYTES", 0)
    with (
        services.postgres_server() as primary,
        closing(Database(services.new_database(primary.port))) as database,
    ):
        database.migrate()
        first_ms, second_ms, logged_ms, latest_ms = (play_until(database, each) for each in (2, 4, 33, 35))
        assert first_ms < second_ms < logged_ms < latest_ms
        with (
            services.postgres_standby(primary.port) as standby,
            closing(Database(database.url.replace(f":{primary.port}/", f":{standby.port}/"))) as replica,
        ):
            assert read_usage(replica, "test").at_ms == logged_ms
            with replica.transaction(write=False) as connection:
                connection.execute(text("SELECT pg_promote()"))
            assert read_usage(replica, "test").at_ms == logged_ms
            assert play_until(replica, 37) > latest_ms


def test_a_small_clusters_usage_is_always_logged(database):
    assert play_until(database, 2) < play_until(database, 4)
    assert rows(database, tables.fleet_use_latest) == []
