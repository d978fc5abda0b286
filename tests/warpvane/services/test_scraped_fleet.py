"""From an exporter's page to a webhook, through a real server that scrapes it every second."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from collectors.prometheus import api
from collectors.prometheus.follower import Pace
from sinks.database import tables
from sinks.database.store import SqlStore
from tests.support.database_check import rows
from tests.support.scraping import XID, Exporters, scraping
from tests.support.services import wait_for
from tests.support.watchdog import received_events
from warpvane.services import fleet_watch
from warpvane.services.alerting import make_routes, open_notifier
from warpvane.services.watcher_queue import WatcherQueue
from warpvane.settings.all import load_settings

SETTINGS = """
prometheus.url = "{url}"
notify.webhook_url = "{webhook}"
detection.window_s = 10
detection.node_silent.hold_s = 5
"""


@contextmanager
def watching(database, settings, pace):
    async def watch():
        with api.PrometheusApi(settings.prometheus) as opened:
            async with (
                open_notifier(database, make_routes(settings.notify)) as notifier,
                notifier.in_background(),
            ):
                store, queue = SqlStore(database, settings.price_list()), WatcherQueue("default")
                await fleet_watch.FleetWatch(
                    opened, settings, store, notifier.storage, print, queue, pace
                ).run(stop)

    stop, loop = asyncio.Event(), asyncio.new_event_loop()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(loop.run_until_complete, watch())
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stop.set)
            running.result()
            loop.close()


@pytest.mark.parametrize(
    ("program", "harm"), [("prometheus", signal.SIGSTOP), ("victoria-metrics", signal.SIGKILL)]
)
def test_an_xid_a_dead_target_and_a_frozen_or_dead_server_each_alert_once(
    program, harm, one_database, webhook, write, monkeypatch
):
    monkeypatch.setattr(fleet_watch, "FIRST_START_MS", 5000)
    monkeypatch.setattr(api, "_RETRY_WAITS_S", ())
    exporters = Exporters(["n1", "n2", "n3"], 2)

    def opened():
        return [kind for type, kind, _ in received_events(webhook) if type == "opened"]

    with scraping(program, exporters, every_s=1) as server, one_database.beside_readers():
        file = write(SETTINGS.format(url=server.url, webhook=webhook.url), "warpvane.toml")
        ahead_ms, usual = [0], Pace()
        pace = Pace(1000, 2500, now_ms=lambda: usual.now_ms() + ahead_ms[0])
        with watching(one_database, load_settings(file, {}, {}), pace):
            wait_for(lambda: len(rows(one_database, tables.gpu_placements)) == 6, "every GPU")
            exporters.changed["n1", 1] = {XID: 48}
            exporters.down.add("n2")
            wait_for(lambda: len(opened()) == 2, opened)
            server.send_signal(harm)

            def is_missed():
                ahead_ms[0] += 10_000
                return len(opened()) == 3

            wait_for(is_missed, opened)
    assert (sorted(opened()[:2]), opened()[2:]) == (["node_silent", "xid"], ["source_failing"])
    assert {(each["data"]["kind"], *each["data"]["nodes"]) for each in webhook.received} == {
        ("xid", "n1"),
        ("node_silent", "n2"),
        ("source_failing",),
    }
