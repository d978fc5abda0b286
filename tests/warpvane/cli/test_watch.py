"""`watch` after a wrong clock, on a full disk, and in shadow mode."""

import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

from tests.support.commands import run, run_json, service, spawn
from tests.support.receivers import receiver
from tests.support.services import wait_for
from tests.support.watchdog import received_events

XID = "NVRM: Xid (PCI:0000:1a:00): 79, pid=1, name=python, GPU has fallen off the bus."
FIVE_HOURS_AHEAD = """
import datetime, time, sinks.clock, warpvane.cli
real_s, real_ns = time.time, time.time_ns
time.time, time.time_ns = lambda: real_s() + 18_000, lambda: real_ns() + 18_000 * 10**9
class Ahead(datetime.datetime):
    now = staticmethod(lambda zone: datetime.datetime.fromtimestamp(time.time(), zone))
sinks.clock.datetime = Ahead
warpvane.cli.main()
"""


def sql(query):
    with closing(sqlite3.connect("warpvane.db")) as connection:
        return connection.execute(query).fetchone()[0]


def test_it_evaluates_and_books_once_its_clock_is_corrected(node, webhook, tmp_path):
    flags = "watch", "--no-dashboard", "--webhook", webhook.url
    subprocess.run([sys.executable, "-c", FIVE_HOURS_AHEAD, *flags, "--duration", "1"], check=True)
    booked_ms, began_s = sql("SELECT sum(gpu_ms) FROM ledger"), time.time()
    with service(log := tmp_path / "watch.log", *flags) as process:
        wait_for(lambda: "set back by 5 h" in log.read_text(), log.read_text)
        node.log(XID)
        wait_for(lambda: webhook.received, log.read_text)
        process.terminate()
        assert process.wait() == 0
    assert "set back" not in spawn(*flags, "--duration", "0.5").stderr
    (incident,) = run_json("incidents")["incidents"]
    assert datetime.fromisoformat(incident["opened_at"]) <= datetime.now(UTC)
    assert 0 < sql("SELECT sum(gpu_ms) FROM ledger") - booked_ms <= 2 * 1000 * (time.time() - began_s + 2)


def test_on_a_full_disk_it_alerts_and_stops_its_heartbeat_and_then_recovers(
    node, webhook, tmp_path, monkeypatch
):
    with receiver() as monitor:
        for name, value in {
            "BEHIND_AFTER_S": 2,
            "HEARTBEAT_URL": monitor.url,
            "HEARTBEAT_EVERY_S": 1,
        }.items():
            monkeypatch.setenv(f"WARPVANE_NOTIFY_{name}", str(value))
        with service(
            log := tmp_path / "watch.log", "watch", "--no-dashboard", "--webhook", webhook.url
        ) as process:
            wait_for(lambda: monitor.received and sql("SELECT count(*) FROM gpu_placements"), log.read_text)
            # No file of its own can then be written past this size, which its log stays under.
            room = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, room[1]))
            node.log(XID)
            wait_for(lambda: webhook.received, log.read_text)
            pings = len(monitor.received)
            # Long enough for a ping, if there were one.
            time.sleep(1.2)
            assert (received_events(webhook), len(monitor.received)) == (
                [("opened", "evaluation_failing", "(all)")],
                pings,
            )
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, room)
            wait_for(lambda: len(webhook.received) >= 3 and len(monitor.received) > pings, log.read_text)
    assert {each[:2] for each in received_events(webhook)[1:]} == {
        ("opened", "xid"),
        ("resolved", "evaluation_failing"),
    }


def test_in_shadow_mode_it_says_so_and_sends_nothing(node, webhook, tmp_path):
    flags = "watch", "--no-dashboard", "--shadow", "--webhook", webhook.url
    with service(log := tmp_path / "watch.log", *flags):
        wait_for(lambda: "shadow mode" in log.read_text(), log.read_text)
        wait_for(lambda: sql("SELECT count(*) FROM gpu_placements"), log.read_text)
        node.log(XID)
        (incident,) = wait_for(lambda: run_json("incidents")["incidents"], log.read_text)
        explain = partial(run, "incidents", "explain", incident["id"])
        wait_for(lambda: "sent to webhook (shadow)" in explain().stdout, log.read_text)
    assert webhook.attempts == []
