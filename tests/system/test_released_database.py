"""Incidents that released code left open keep their ids, page nobody again, and still end."""

import lzma
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select, update

from sinks import tables
from sinks.database import Database
from tests import released
from tests.released.story import SPARE, Story
from tests.support import fault_kinds as kinds
from tests.support.system import running

RELEASED = Path(released.__file__).with_name("d8e8bc0.db.xz")
ANNOUNCED_KINDS = {
    *("xid", "memory_errors", "throttling", "node_silent"),
    *("memory_left_behind", "crash_loop", "repeat_offender", "idle_holding"),
}


def open_incidents(system):
    return {
        each["id"]: (each["kind"], each["subject"]) for each in system.incidents() if not each["resolved_at"]
    }


@pytest.mark.parametrize("snapshot", ["as released", "unusable"])
def test_an_upgrade_keeps_what_is_open_and_pages_only_for_what_is_new(tmp_path, snapshot):
    (path := tmp_path / "released.db").write_bytes(lzma.decompress(RELEASED.read_bytes()))
    story = Story()
    story.write_log()
    world = story.world
    with closing(Database(f"sqlite:///{path}")) as database:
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

            fault = world.fail(SPARE, 1, kinds.XID_79)
            system.run(30)
            assert [each.names(fault) for each in system.platform if each.is_news] == [True]
            assert len(system.pager.pages) == 1

            story.repair()
            system.run(hours=3)
            assert open_incidents(system) == {}
            assert announced <= {
                each.id for each in system.platform + system.owners if each.reason == "resolved"
            }
