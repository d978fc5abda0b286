"""`warpvane nodes`, on what a simulated fleet has stored."""

import pytest

from schemas.clock import to_ms
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.nodes.repairs import record_step
from tests.support import fault_kinds as kinds
from tests.support.commands import refusal, run, run_json
from tests.support.system import CLUSTER, running
from tests.support.world import World


@pytest.fixture
def stored(one_database, monkeypatch):
    world = World(2, gpus=2)
    with running(world, one_database) as system:
        world.fail("n1", 1, kinds.XID_64)
        system.run(minutes=1)
        world.cordon("n1")
        system.run(minutes=1)
        system.save_snapshot()
    monkeypatch.setenv("WARPVANE_DATABASE_URL", one_database.url)
    return one_database


def test_it_lists_and_filters_and_refuses_what_would_look_like_good_news(stored):
    def listed(*flags):
        return [(o["cluster"], o["node"], o["state"]) for o in run_json("nodes", *flags)["nodes"]]

    assert listed() == [(CLUSTER, "n1", "in_repair"), (CLUSTER, "n2", "in_service")]
    assert listed("--state", "in_service", "--cluster", CLUSTER) == [(CLUSTER, "n2", "in_service")]
    assert "2 nodes: 1 in_service, 1 in_repair." in run("nodes").stdout
    assert "there is no state 'broken'" in refusal("nodes", "--state", "broken")
    assert "there is no node 'n9'" in refusal("nodes", "n9")
    assert "no fault of n2 names a card" in refusal("nodes", "n2", "--report")


def test_a_node_that_is_kept_out_offers_its_vendor_report(stored):
    record_step(stored, CLUSTER, "n1", "kept_out", by="repair", reason="The check failed.")
    shown = " ".join(run("nodes", "n1").stdout.split())
    assert "failed, kept out" in shown
    assert "The check failed. (by repair)" in shown
    command = run_json("nodes", "n1")["next_step"]["command"].split()
    assert "Xid 64" in run(*command[1:]).stdout


@pytest.mark.parametrize(("heard_ago_s", "is_stale"), [(5, False), (600, True)])
def test_a_cluster_is_not_stale_for_being_too_new_to_have_its_usage_stored(stored, heard_ago_s, is_stale):
    with stored.transaction() as connection:
        connection.execute(tables.fleet_use.delete())
        connection.execute(
            tables.clusters.update().values(last_time_ms=to_ms(wall_clock()) - 1000 * heard_ago_s)
        )
    assert ["Stale" in run("nodes", *name).stdout for name in ([], ["n1"])] == [is_stale] * 2
