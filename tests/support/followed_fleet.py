"""Runs `watch --prometheus`'s loop over a stored past, on a clock that jumps whenever the loop would wait."""

import asyncio
from unittest import mock

from collectors.prometheus import api
from collectors.prometheus.follower import Follower, Pace
from sinks.alerts.storage_alarm import StorageAlarm
from sinks.database.store import SqlStore
from tests.support.exporter_series import Series, scraped, served, target_labels
from tests.support.scenarios import at_minute
from warpvane.services.alerting import make_routes
from warpvane.services.fleet_watch import FleetWatch
from warpvane.services.watcher_queue import WatcherQueue


def as_scraped(scenario, cluster, is_listed=True):
    """While it is silent its target is down, or else no longer listed."""
    answers = zip(scenario.minute.tolist(), scenario.reported.tolist(), strict=True)
    ups = {at_minute(minute): int(is_up) for minute, is_up in answers if is_up or is_listed}
    own = [*scraped(served(scenario)), Series("up", target_labels(scenario.node), ups)]
    return [each._replace(labels=each.labels | {"cluster": cluster}) for each in own]


def moved(series, by_ms):
    return [each._replace(values={at + by_ms: value for at, value in each.values.items()}) for each in series]


def follow(database, settings, minutes, at_each=lambda minute: None, is_killed=False, store=None):
    """Reads up to each of the `minutes` in turn. `at_each` is called before each but the first."""
    todo, stop = list(minutes), asyncio.Event()
    now = [todo.pop(0)]

    def wait_s(_):
        if todo:
            now[0] = todo.pop(0)
            at_each(now[0])
        else:
            stop.set()
        return 0

    pace = Pace(now_ms=lambda: at_minute(now[0]) + Pace().lag_ms)
    store, alarm = (
        store or SqlStore(database, settings.price_list()),
        StorageAlarm(make_routes(settings.notify)),
    )
    with (
        mock.patch.object(Follower, "wait_s", wait_s),
        mock.patch.object(api, "_RETRY_WAITS_S", ()),
        api.PrometheusApi(settings.prometheus) as opened,
    ):
        watch = FleetWatch(opened, settings, store, alarm, lambda _: None, WatcherQueue("default"), pace)
        if is_killed:
            watch._save = lambda: None
        asyncio.run(watch.run(stop))
