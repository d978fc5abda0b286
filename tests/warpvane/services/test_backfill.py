"""A new cluster's past, from a real Prometheus. The present is read from `BOUNDARY` on."""

import logging
import sys
from pathlib import Path
from unittest import mock

import pytest

from collectors.prometheus.fleet import FleetReader
from collectors.prometheus.follower import FIRST_START_MS
from collectors.settings import PrometheusSettings
from schemas.clock import to_datetime
from schemas.errors import UserError
from schemas.store import FencedError, Output
from sinks.database import tables
from sinks.database.backfills import BackfillStore, Carried, due_backfills
from sinks.database.queries import Scope
from sinks.database.store import SqlStore
from sinks.goodput.reading import find_goodput
from sinks.history.metric_reader import read_gpu_history
from sinks.ledger.pool_history import find_pools
from tests.support.commands import analyze, run_json
from tests.support.database_check import rows, stored_events, stored_incidents, stored_ledger
from tests.support.exporter_series import scraped, served, uuid
from tests.support.followed_fleet import follow
from tests.support.prometheus import PASSWORD, TOKEN, USER, gate_before, prometheus_with
from tests.support.scenarios import IDLE, Scenario, at_minute, minute_of
from tests.support.services import wait_for
from warpvane.services import backfill, backfill_process
from warpvane.services.backfill import backfilling
from warpvane.services.backfill_process import read_past
from warpvane.settings.all import Settings

BOUNDARY, END = 200, 260
SLOW = {"sm_clock_mhz": 1500, "power_w": 540}
# The child gives way to every other process, and other tests keep all cores busy.
AT_FULL_PRIORITY = "from warpvane.services import backfill_process as p; p._NICENESS = 0; p.main()"


def fleet():
    """Trouble that ends and trouble that goes on; nodes that left, that pause at the boundary, and return."""
    nodes = [
        Scenario(END, 4, 30, node="slow").set(40, 70, [2], **SLOW).set(160, gpus=[1], **SLOW),
        Scenario(END, 2, 30, node="paused").held_by("serve-1").silent(185, 210),
        Scenario(END, 2, 30, node="gone").held_by("once-1").silent(100, END + 1),
        Scenario(END, 2, 30, node="back").held_by("notebook-1").set(20, **IDLE).silent(150, 250),
    ]
    east = scraped([series for node in nodes for series in served(node)])
    west = scraped(served(Scenario(END, 1, 30, node="slow")))
    return [
        each._replace(labels=each.labels | {"cluster": name})
        for name, own in {"east": east, "west": west}.items()
        for each in own
    ]


@pytest.fixture(scope="module")
def url():
    with prometheus_with(fleet()) as address:
        yield address


@pytest.fixture
def settings(url, monkeypatch):
    monkeypatch.setattr(backfill_process, "_LONGEST_STRETCH_MS", 45 * 60_000)
    monkeypatch.setattr(backfill, "_LOOK_EVERY_S", 0.05)
    monkeypatch.setattr(backfill, "_FIRST_WAIT_S", 0.05)
    monkeypatch.setattr(backfill, "_CHILD", (sys.executable, "-c", AT_FULL_PRIORITY))
    Path("password").write_text(PASSWORD)
    return Settings(prometheus=PrometheusSettings(url, user=USER, password_file="password"))


def play_live(database, settings, until, since=BOUNDARY, history_days=7, before_the_last=lambda _: None):
    store = SqlStore(database, settings.price_list(), history_days)
    follow(database, settings, [since + FIRST_START_MS / 60_000, until], before_the_last, store=store)


def analyzed(url, since=0, cluster="east"):
    period = (
        f"--{flag}={to_datetime(at_minute(at)):%FT%TZ}" for flag, at in (("since", since), ("until", END))
    )
    login = "--user", USER, "--password-file", "password"
    return analyze("--prometheus", url, *login, "--match", f"cluster={cluster}", *period)


def stored_cost(database):
    found = run_json("cost", "--database", database.url, "--cluster", "east", "--since", "2026-02-01")
    return found["cost"]


def totals(cost):
    return cost["total_usd"], cost["gpu_hours"]


def chart(database):
    return read_gpu_history(database, "east", "slow", uuid("slow", 0), at_minute(0), at_minute(END)).series


def incident_minutes(database):
    return [
        (
            each.kind,
            minute_of(each.opened_at),
            each.resolved_at and minute_of(each.resolved_at),
            each.resolution,
        )
        for each in stored_incidents(database, "east")
    ]


def assert_whole(database, url):
    assert due_backfills(database) == []
    assert totals(stored_cost(database)) == totals(analyzed(url)["cost"])
    lost = find_goodput(database, Scope("east", until=to_datetime(at_minute(120)))).lost_gpu_hours_by_cause
    assert (lost["idle"], lost["slowdown"] > 0.1) == (pytest.approx(2 * 100 / 60, abs=0.05), True)
    assert sum(each.gpu_ms for each in stored_ledger(database, "west")) == END * 60_000
    assert incident_minutes(database) == [
        ("idle_holding", 29.5, BOUNDARY, "superseded"),
        ("throttling", 44.5, 74.5, "recovered"),
        ("throttling", 164.5, BOUNDARY, "superseded"),
        ("throttling", 205.5, None, None),
        ("idle_holding", END, None, None),
    ]
    assert chart(database)["utilization_pct"][:-1] == [99] * (END // 5 - 1)


def test_the_past_joins_the_present_and_pages_nobody(database, settings, url, caplog):
    def read_quietly(_):
        announced.extend(stored_events(database, "east"))
        with caplog.at_level(logging.INFO, "warpvane.services.backfill"):
            read_past(database, settings, due_backfills(database))
        assert stored_events(database, "east") == announced

    announced = []
    play_live(database, settings, END, before_the_last=read_quietly)
    assert "reading the past 4 h of east and west" in caplog.text
    assert "are stored" in caplog.text

    assert_whole(database, url)
    still_open = {each.id for each in stored_incidents(database, "east") if not each.resolved_at}
    assert {each.subject for each in stored_events(database, "east")} == still_open
    claim = SqlStore(database, settings.price_list()).claim("east")
    learned = {each.workload: each for each in claim.checkpoint.baselines}
    assert learned["ml/once-1"].levels["power_w"].mean == pytest.approx(685, abs=5)
    assert learned["ml/serve-1"].levels["power_w"].learned_s > 3 * 3600
    assert learned["ml/train-1"].peaks[-1].gpu_s == pytest.approx(4 * END * 60, rel=0.01)
    # Were the live side to reopen one, trouble that came back could stay quiet.
    assert claim.recent_incidents == []

    placed = {
        (row.node, minute_of(row.seen_from), row.seen_until and minute_of(row.seen_until))
        for row in rows(database, tables.gpu_placements)
    }
    # A sample is dated at the start of its step, half a minute before its scrape.
    assert placed == {
        *(("slow", -0.5, None), ("paused", -0.5, None), ("gone", -0.5, 99.5)),
        *(("back", -0.5, 149.5), ("back", 249.5, None)),
    }
    assert all(row.placement for row in rows(database, tables.incident_gpus))
    (pool,) = find_pools(database, settings.price_list(), "east", None)
    assert [(each.event, minute_of(each.at), sum(each.gpus.values())) for each in pool.entries] == [
        *(("Allocated", -0.5, 10), ("Changed", 99.5, 8), ("Now", END - 0.5, 8))
    ]
    assert float(pool.entries[-1].running_cost) == pytest.approx(stored_cost(database)["total_usd"])


KILLED_ONCE = """
import os, pathlib, signal
from sinks.database import backfills
from warpvane.services import backfill_process

def write_and_die(connection, cluster, steps, until_ms, write=backfills.write_earlier_steps):
    write(connection, cluster, steps, until_ms)
    if steps and steps[-1].start_ms > {at_ms} and not (mark := pathlib.Path("killed")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)

backfills.write_earlier_steps, backfill_process._LONGEST_STRETCH_MS = write_and_die, 45 * 60_000
{run}
"""


def test_a_process_that_is_killed_in_a_transaction_is_started_again(database, settings, url, monkeypatch):
    program = KILLED_ONCE.format(at_ms=at_minute(60), run=AT_FULL_PRIORITY)
    monkeypatch.setattr(backfill, "_CHILD", (sys.executable, "-c", program))
    play_live(database, settings, 240)
    with backfilling(database, settings):
        wait_for(lambda: not due_backfills(database), "the past")
    assert Path("killed").exists()
    follow(database, settings, [END])
    assert_whole(database, url)


def test_it_goes_on_from_where_prometheus_went_away(one_database, settings, url):
    play_live(one_database, settings, END)
    Path("token").write_text(TOKEN)
    with gate_before(url, "ca.pem") as gate:
        gated = Settings(prometheus=PrometheusSettings(gate.url, token_file="token", ca_file="ca.pem"))
        read_range = FleetReader.read

        def read(reader, since_ms, until_ms):
            if since_ms > at_minute(45) and not gate.script:
                gate.script[len(gate.asked) + 3] = 500, b""
            return read_range(reader, since_ms, until_ms)

        with mock.patch.object(FleetReader, "read", read), pytest.raises(UserError, match="HTTP 500"):
            read_past(one_database, gated, due_backfills(one_database))
    # The first throttling is under way there.
    assert {minute_of(to_datetime(each.reached_ms)) for each in due_backfills(one_database)} == {49}
    read_past(one_database, settings, due_backfills(one_database))
    assert_whole(one_database, url)


def test_the_real_child_keeps_trying_while_prometheus_is_away(one_database, settings, url, capfd):
    play_live(one_database, settings, END)
    Path("token").write_text(TOKEN)
    with gate_before(url, "ca.pem") as gate:
        gate.script[1] = 503, b""
        gated = Settings(prometheus=PrometheusSettings(gate.url, token_file="token", ca_file="ca.pem"))
        with backfilling(one_database, gated):
            wait_for(lambda: not due_backfills(one_database), "the past")
    assert "answers HTTP 503" in capfd.readouterr().err
    assert_whole(one_database, url)


def test_only_a_cluster_that_is_new_and_has_booked_something_is_due(one_database, settings):
    SqlStore(one_database, settings.price_list()).claim("west")
    SqlStore(one_database, settings.price_list(), history_days=7).claim("empty")
    play_live(one_database, settings, 230, history_days=2)
    ((cluster, since_ms, until_ms, _),) = due_backfills(one_database)
    assert (cluster, since_ms + 1, until_ms) == (
        "east",
        at_minute(BOUNDARY - 2 * 24 * 60),
        at_minute(BOUNDARY),
    )


def test_two_processes_cannot_both_store_a_stretch(database, settings):
    play_live(database, settings, 230)
    due = due_backfills(database)[0]
    first, second = (BackfillStore(database, settings.price_list(), due) for _ in range(2))
    first.store_stretch(at_minute(10), Output(), Carried())
    with pytest.raises(FencedError):
        second.store_stretch(at_minute(10), Output(), Carried())
    with pytest.raises(FencedError):
        second.finish(Output(), Carried(), lambda *_: Output())


def test_a_cluster_with_no_past_gets_none(one_database, settings, url):
    play_live(one_database, settings, END, since=-1)
    before = stored_ledger(one_database, "east"), chart(one_database), incident_minutes(one_database)
    read_past(one_database, settings, due_backfills(one_database))
    assert due_backfills(one_database) == []
    assert (
        stored_ledger(one_database, "east"),
        chart(one_database),
        incident_minutes(one_database),
    ) == before
