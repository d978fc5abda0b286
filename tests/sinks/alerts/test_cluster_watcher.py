"""A Kubernetes or Slurm watcher that stops reporting is one warning, which ends by itself."""

import msgspec
import pytest
from sqlalchemy import update

from schemas.clock import to_ms
from schemas.cluster import WATCHER_NAME, Watcher
from schemas.text import digest
from sinks.database import tables
from tests.support.watchdog import received_events, report_lag

OPENED, RESOLVED = (("opened", "source_failing", "east"), ("resolved", "source_failing", "east"))
DAY_MS = 86_400_000


@pytest.fixture(autouse=True)
def _configured(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    report_lag(fleet, 0, 0)


def report(fleet, clock_error_ms=0, **fields):
    watcher = Watcher(name=WATCHER_NAME, state="ok", stated_ms=to_ms(fleet.now) + clock_error_ms, **fields)
    row = {"cluster": "east", "key": digest(watcher.key), "kind": watcher.KIND, "namespace": ""}
    row |= {"name": watcher.name, "workload": None, "state": "ok", "detail": msgspec.to_builtins(watcher)}
    with fleet.database.transaction() as connection:
        fleet.database.upsert(connection, tables.fleet_objects, [row])


def go_on(fleet, minutes, data_age_s=0):
    """The nodes' samples keep coming."""
    for step_s in (0, *[120] * (minutes // 2)):
        fleet.skip(step_s)
        report_lag(fleet, data_age_s, 0)
        set_cluster(fleet, next_offset=tables.clusters.c.next_offset + 1)
        fleet.tick()
        fleet.tick()


def set_cluster(fleet, **values):
    with fleet.database.transaction() as connection:
        connection.execute(update(tables.clusters).values(values))


@pytest.mark.parametrize(
    ("fields", "live", "said"),
    [
        ({"scheduler": "slurm", "unread": ("slurm",)}, True, "can't read Slurm's controller"),
        ({"scheduler": "slurm"}, True, "has stopped, can't read Slurm"),
        # As under `watch --kubernetes`, whose clusters have no topic.
        ({}, None, "has stopped, can't read Kubernetes"),
    ],
)
def test_it_warns_once_after_a_wait_and_ends_with_the_next_report(fleet, webhook, fields, live, said):
    set_cluster(fleet, live=live)
    report(fleet, **fields)
    go_on(fleet, 14)
    assert webhook.received == []
    go_on(fleet, 2)
    assert received_events(webhook) == [OPENED]
    assert webhook.received[0]["data"]["severity"] == "warning"
    assert said in webhook.received[0]["data"]["summary"]
    fleet.configure(webhook_url=webhook.url)
    go_on(fleet, 16)
    assert received_events(webhook) == [OPENED]
    report(fleet)
    go_on(fleet, 0)
    assert received_events(webhook) == [OPENED, RESOLVED]


def test_no_watcher_and_a_watcher_with_a_wrong_clock_raise_nothing(fleet, webhook):
    go_on(fleet, 16)
    for _ in range(4):
        report(fleet, -DAY_MS, unread=("kueue",))
        go_on(fleet, 6)
    assert webhook.received == []


def test_a_replay_raises_nothing(fleet, webhook):
    set_cluster(fleet, live=None)
    report(fleet, -DAY_MS)
    go_on(fleet, 16, data_age_s=DAY_MS // 1000)
    assert webhook.received == []


def test_a_cluster_that_is_wholly_quiet_has_only_that_alert(fleet, webhook):
    report(fleet)
    for minute in range(0, 20, 2):
        report_lag(fleet, 60 * minute, 0)
        fleet.tick()
        fleet.tick(120)
    assert received_events(webhook) == [("opened", "cluster_quiet", "east")]


def test_resolving_it_lasts_until_the_watcher_has_reported_again(fleet, webhook):
    report(fleet)
    go_on(fleet, 16)
    fleet.command("incidents", "resolve", webhook.received[0]["subject"])
    fleet.configure(webhook_url=webhook.url)
    go_on(fleet, 18)
    assert received_events(webhook) == [OPENED, RESOLVED]
    report(fleet)
    go_on(fleet, 16)
    assert received_events(webhook) == [OPENED, RESOLVED, OPENED]
