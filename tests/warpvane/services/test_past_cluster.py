"""Hardware faults that began before the first start, which reads the present from minute 100 on."""

from pathlib import Path

import msgspec
import pytest

from collectors.settings import PrometheusSettings
from schemas.cluster import ClusterNode
from sinks.database import tables
from sinks.database.backfills import due_backfills
from sinks.database.store import SqlStore
from tests.support.database_check import stored_events, stored_incidents
from tests.support.exporter_series import Series, gpu_labels, scraped
from tests.support.followed_fleet import as_scraped, follow
from tests.support.prometheus import PASSWORD, USER, prometheus_with
from tests.support.scenarios import Scenario, at_minute, minute_of
from tests.support.scraping import XID
from warpvane.services.backfill_process import read_past
from warpvane.settings.all import Settings

FIRST_START, REPAIRED, END = 130, 150, 180


def node(name):
    return Scenario(END, 3, 30, node=name).held_by(f"{name}-1")


def with_xid(scenario, code, minute):
    values = {at_minute(at): code * (at >= minute) for at in scenario.minute.tolist()}
    return scraped([Series(XID, gpu_labels(scenario.node, 1) | {"cluster": "east"}, values)])


def fleet():
    xid = node("xid").held_by("xid-2", REPAIRED)
    unnamed = node("unnamed").held_by(None, 0, REPAIRED, [1])
    repaired = node("repaired").held_by("repaired-2", 110)
    listed = [
        *(xid, unnamed, repaired),
        node("lost").without_row(20, REPAIRED, [2]),
        node("twice").without_row(30, END + 1, [2]).without_row(110, END + 1, [0]),
        node("cordoned").without_row(50, END + 1, [2]),
        node("back").without_row(65, 110, [2]),
        node("down").silent(80, REPAIRED),
    ]
    found = [series for each in listed for series in as_scraped(each, "east")]
    removed = as_scraped(node("removed"), "east") + with_xid(node("removed"), 79, 5)
    found += [
        each._replace(values={at: value for at, value in each.values.items() if at < at_minute(30)})
        for each in removed
    ]
    return found + with_xid(xid, 48, 40) + with_xid(unnamed, 79, 70) + with_xid(repaired, 48, 10)


@pytest.fixture(scope="module")
def url():
    with prometheus_with(fleet()) as address:
        yield address


def cordon(database, name):
    detail = msgspec.to_builtins(ClusterNode(name=name, state="cordoned"))
    row = {"cluster": "east", "key": name, "kind": "node", "namespace": "", "name": name, "state": "cordoned"}
    with database.transaction() as connection:
        database.upsert(connection, tables.fleet_objects, [row | {"detail": detail}])


def test_a_fault_that_is_not_over_alerts_once_and_ends_when_it_is_repaired(database, url):
    def alerts():
        shown = {each.subject: each.data for each in stored_events(database, "east")}.values()
        return sorted(
            (
                *each.nodes,
                each.kind,
                sorted(gpu.index for gpu in each.gpus),
                round(minute_of(each.started_at), -1),
            )
            for each in shown
            if each.is_alert
        )

    def read_the_past(minute):
        if minute == FIRST_START + 1:
            assert alerts() == [("twice", "gpu_lost", [0], 110)]
            cordon(database, "cordoned")
            read_past(database, settings, due_backfills(database))

    Path("password").write_text(PASSWORD)
    settings = Settings(prometheus=PrometheusSettings(url, user=USER, password_file="password"))
    store = SqlStore(database, settings.price_list(), history_days=7)
    follow(database, settings, [FIRST_START, FIRST_START + 1, 140, END], read_the_past, store=store)

    assert alerts() == [
        ("down", "node_silent", [], 80),
        ("lost", "gpu_lost", [2], 20),
        ("twice", "gpu_lost", [0], 110),
        ("twice", "gpu_lost", [0, 2], 30),
        ("unnamed", "xid", [1], 70),
        ("xid", "xid", [1], 40),
    ]
    incidents = [each for each in stored_incidents(database, "east") if each.kind != "repeat_offender"]
    assert sorted((*each.nodes, each.resolution or each.muted or "open") for each in incidents) == [
        ("back", "superseded"),
        ("cordoned", "the node is cordoned"),
        ("down", "recovered"),
        ("lost", "recovered"),
        ("removed", "superseded"),
        ("repaired", "superseded"),
        ("twice", "open"),
        ("twice", "open"),
        ("unnamed", "recovered"),
        ("xid", "recovered"),
    ]
    assert (
        min(minute_of(each.resolved_at) for each in incidents if each.resolution == "recovered") >= REPAIRED
    )
    assert "node is up" in next(each.action for each in incidents if each.nodes == ("down",))
