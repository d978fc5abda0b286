"""The read-only role, tried by logging in as one of its members."""

from contextlib import closing

import pytest
from psycopg.errors import InsufficientPrivilege

from sinks.database import connection as database_module
from sinks.database import tables
from sinks.database.connection import VERSION_TABLE, Database
from sinks.database.views import VIEW_NAMES
from tests.support.commands import refusal, run
from tests.support.roles import execute, new_login, new_name
from tests.support.services import new_database, pgbouncer, postgres_url


def readable(url):
    query = """
        SELECT relname FROM pg_class WHERE relkind IN ('r', 'v') AND has_table_privilege(oid, 'SELECT')
            AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema')
    """
    return {name for (name,) in execute(url, query)}


@pytest.fixture
def url(postgres):
    return new_database(postgres.port)


def test_a_member_reads_the_views_and_nothing_else(url):
    role = f"{new_name()} \"%s :a'; --"
    execute(url, "REVOKE ALL ON SCHEMA public FROM PUBLIC")
    execute(url, "REVOKE ALL ON DATABASE {} FROM PUBLIC", url.rpartition("/")[2])
    assert "It is new" in run("migrate", "--database", url, "--reader", role).stdout
    assert run("migrate", "--database", url, "--reader", role).stdout.endswith("report_* views.\n")

    member = new_login(url, role)
    assert readable(member) == set(VIEW_NAMES)
    assert execute(member, "SELECT * FROM report_timeline") == []
    for statement in ("SELECT body FROM deliveries", "DELETE FROM report_silences", "TRUNCATE ledger"):
        with pytest.raises(InsufficientPrivilege):
            execute(member, statement)


def test_a_role_reads_only_the_databases_in_which_it_was_named(url, postgres):
    role, other = new_name(), new_database(postgres.port)
    run("migrate", "--database", url, "--reader", role)
    run("migrate", "--database", other)
    member = new_login(other, role)
    assert readable(member) == set()
    with pgbouncer(postgres.port) as bouncer:
        run("migrate", "--database", postgres_url(bouncer.port, other.rpartition("/")[2]), "--reader", role)
    assert readable(member) == set(VIEW_NAMES)


def test_an_owner_who_may_not_create_roles_is_told_what_to_ask_for(url):
    owner, role = new_login(url), new_name()
    name = owner.split("/")[2].partition("@")[0]
    execute(url, "GRANT CREATE ON SCHEMA public TO {}", name)
    assert f"`CREATE ROLE {role} NOLOGIN`" in refusal("migrate", "--database", owner, "--reader", role)
    execute(url, "CREATE ROLE {} NOLOGIN", role)
    assert run("migrate", "--database", owner, "--reader", role).returncode == 0
    assert readable(new_login(url, role)) == set(VIEW_NAMES)

    for unfit, cause in [(name, "has rights on the tables"), ("public", "reserves"), ("é" * 32, "63 bytes")]:
        assert cause in refusal("migrate", "--database", owner, "--reader", unfit)


def test_sqlite_has_no_roles():
    assert "no roles" in refusal("migrate", "--database", "sqlite:///watch.db", "--reader", "anyone")


def test_an_upgrade_keeps_the_grants_and_what_users_have_built(url, monkeypatch):
    role, accountant = new_name(), new_name()
    with closing(Database(url)) as database:
        version = database.migrate()
        database.add_reader(role)
        execute(url, "CREATE ROLE {0}; GRANT SELECT ON report_ledger TO {0}", accountant)
        execute(url, "CREATE VIEW mine AS SELECT * FROM report_incidents")
        execute(url, f"DROP VIEW report_silences; UPDATE {VERSION_TABLE} SET version_num = '0012'")

        def next_release(connection, _):
            """It brings one more view, and must drop another to change a table under it."""
            connection.exec_driver_sql("DROP VIEW report_ledger")
            connection.exec_driver_sql(f"ALTER TABLE {tables.ledger.name} ALTER gpu_ms TYPE numeric")
            connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '{version}'")

        monkeypatch.setattr(database_module, "upgrade_tables", next_release)
        database.migrate()
    assert readable(new_login(url, role)) == set(VIEW_NAMES)
    assert readable(new_login(url, accountant)) == {"report_ledger"}
    assert execute(url, "SELECT * FROM mine") == []
