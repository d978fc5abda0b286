"""A database that can't take our writes is refused, or let go of."""

import uuid
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import text

import sinks.database.connection
from schemas.store import StoreUnavailableError
from sinks.database.connection import Database
from tests.support import services
from tests.support.commands import refusal, run
from tests.support.database_check import play, stored_ledger
from tests.support.scenarios import Scenario, records


def administer(postgres, statement):
    with psycopg.connect(services.postgres_url(postgres.port, "postgres"), autocommit=True) as connection:
        connection.execute(statement)


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_a_database_that_is_not_utf8_is_refused_with_the_cause_and_the_fix(postgres, encoding, monkeypatch):
    name = f"test_{uuid.uuid4().hex}"
    administer(postgres, f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    monkeypatch.setenv("WARPVANE_DATABASE_URL", services.postgres_url(postgres.port, name))
    monkeypatch.setenv("WARPVANE_KAFKA_BOOTSTRAP_SERVERS", f"127.0.0.1:{services.free_ports(1)[0]}")
    said = [
        refusal(*each.split()) for each in ("migrate", "process", "notify", "serve --port 0", "incidents")
    ]
    doctor = run("doctor", "database", "--json")
    assert doctor.returncode == 1
    for line in (*said, doctor.stdout):
        assert f"has the encoding {encoding}" in line
        assert "createdb --encoding=UTF8" in line


@pytest.mark.parametrize("source", ["environment", "url", "database"])
def test_names_in_any_script_are_stored_whatever_the_clients_default_encoding(
    postgres, postgres_url, source, monkeypatch
):
    if source == "environment":
        monkeypatch.setenv("PGCLIENTENCODING", "LATIN1")
    elif source == "database":
        administer(postgres, f"ALTER DATABASE {postgres_url.rpartition('/')[2]} SET client_encoding = LATIN1")
    with closing(Database(postgres_url + "?client_encoding=LATIN1" * (source == "url"))) as database:
        database.migrate()
        play(database, records(Scenario(1, 1).held_by("学習-1")))
        assert {each.account.workload for each in stored_ledger(database)} == {"学習"}


def test_neither_a_writer_nor_a_reader_keeps_a_read_only_connection(postgres, postgres_url, monkeypatch):
    def read_only(database, write):
        with database.transaction(write=write) as connection:
            return connection.scalar(text("SHOW transaction_read_only"))

    name = postgres_url.rpartition("/")[2]
    administer(postgres, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    with closing(Database(postgres_url)) as writer, closing(Database(postgres_url)) as reader:
        with pytest.raises(StoreUnavailableError, match="standby"):
            read_only(writer, write=True)
        monkeypatch.setattr(sinks.database.connection, "_READ_ONLY_KEPT_S", 0)
        assert [read_only(reader, write=False) for _ in range(2)] == ["on", "on"]
        administer(postgres, f"ALTER DATABASE {name} RESET default_transaction_read_only")
        assert (read_only(writer, write=True), read_only(reader, write=False)) == ("off", "off")


def test_a_connection_that_is_left_in_mid_batch_is_dropped_without_a_traceback(postgres_url, caplog):
    def fail_in_mid_batch(connection):
        """The state that the driver is left in when a restart of the server cuts a batch short."""
        connection.connection.driver_connection.pgconn.enter_pipeline_mode()
        connection.execute(text("SELECT 1"))

    with closing(Database(postgres_url)) as database:
        with pytest.raises(StoreUnavailableError), database.transaction() as connection:
            fail_in_mid_batch(connection)
        with database.transaction() as connection:
            assert connection.scalar(text("SELECT 1")) == 1
    assert [each.message for each in caplog.records if each.exc_info] == []
