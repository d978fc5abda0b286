"""What released code stored opens whole. Open incidents keep their ids, page nobody again, and still end."""

import lzma
import subprocess
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import MetaData, select, update

from sinks.database import tables
from sinks.database.connection import VERSION_TABLE, Database
from sinks.incidents.search import Sought, search_incidents
from sinks.nodes.records import find_nodes
from tests import released
from tests.released.story import SPARE, Story
from tests.support import fault_kinds as kinds
from tests.support.services import postgres_programs
from tests.support.system import running

RELEASED = Path(released.__file__).parent
ANNOUNCED_KINDS = {
    *("xid", "memory_errors", "throttling", "node_silent"),
    *("memory_left_behind", "crash_loop", "repeat_offender", "idle_holding"),
}


def open_incidents(system):
    return {
        each["id"]: (each["kind"], each["subject"]) for each in system.incidents() if not each["resolved_at"]
    }


def restored(engine, request):
    if engine == "sqlite":
        path = request.getfixturevalue("tmp_path") / "released.db"
        path.write_bytes(lzma.decompress((RELEASED / "d8e8bc0.db.xz").read_bytes()))
        return f"sqlite:///{path}"
    url, dump = request.getfixturevalue("postgres_url"), (RELEASED / "d8e8bc0.sql.xz").read_bytes()
    psql = postgres_programs() / "psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", url
    subprocess.run(psql, input=lzma.decompress(dump), capture_output=True, check=True)
    return url


@pytest.mark.parametrize("engine", ["sqlite", "postgres"])
def test_an_upgrade_keeps_every_row_and_gives_the_tables_of_a_new_database(engine, request):
    def every_row():
        kept = (each for each in schema.sorted_tables if each.name != VERSION_TABLE)
        with database.transaction(write=False) as connection:
            return {each.name: Counter(map(repr, connection.execute(select(each)))) for each in kept}

    with closing(Database(restored(engine, request))) as database:
        assert database.schema_state() == ("0012", False)
        with database.transaction(write=False) as connection:
            (schema := MetaData()).reflect(connection)
        before = every_row()
        assert all(before[name] for name in ("incidents", "ledger", "baselines", "deliveries"))
        database.migrate()
        assert every_row() == before
        stored = search_incidents(database, Sought())
        old = next(each for each in stored if each.team and each.namespace and not each.own)
        assert old in search_incidents(database, Sought(node=old.nodes[0], team=old.team, workload=old.job))
        with database.transaction(write=False) as connection:
            context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
            assert compare_metadata(context, tables.metadata) == []


@pytest.mark.parametrize(("engine", "snapshot"), [("postgres", "as released"), ("sqlite", "unusable")])
def test_an_upgrade_keeps_what_is_open_and_pages_only_for_what_is_new(engine, snapshot, request):
    story = Story()
    story.write_log()
    world = story.world
    with closing(Database(restored(engine, request))) as database:
        database.migrate()
        with database.transaction() as connection:
            read = connection.scalar(select(tables.clusters.c.next_offset))
            assert read == len(world.telemetry.log), "the story has changed: see tests/released/README.md"
            if snapshot == "unusable":
                connection.execute(update(tables.snapshots).values(arrays=b"damaged"))
        with running(world, database, pager=True) as system:
            before = open_incidents(system)
            announced = {
                each["id"] for each in system.incidents() if each["id"] in before and each["alerted_at"]
            }
            assert {before[id][0] for id in announced} == ANNOUNCED_KINDS
            assert {"gpu_lost", "hang"} <= {kind for kind, _ in before.values()}

            world.watch(1800)
            system.run(minutes=30)
            assert [str(each) for each in system.platform + system.owners if each.reason != "reminder"] == []
            assert system.pager.alerts == {}
            assert open_incidents(system) == before
            assert {each.state for each in find_nodes(database)} == {"in_service", "suspect", "failed"}

            fault = world.fail(SPARE, 1, kinds.XID_79)
            system.run(30)
            assert [each.names(fault) for each in system.platform if each.is_news] == [True]
            assert len(system.pager.pages) == 1

            story.repair()
            system.run(hours=3)
            assert open_incidents(system) == {}
            assert {each.state for each in find_nodes(database)} == {"in_service"}
            assert announced <= {
                each.id for each in system.platform + system.owners if each.reason == "resolved"
            }
