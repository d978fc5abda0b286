"""The real runner, store and notifier, reading a model world's log on its simulated clock."""

import asyncio
import math
from contextlib import ExitStack, contextmanager
from datetime import datetime
from unittest.mock import patch

import msgspec
from sqlalchemy import func, select, update

from schemas.clock import to_datetime, to_ms
from sinks import clock
from sinks.alerts.silences import add_silence
from sinks.database import tables
from sinks.database.store import SqlStore
from sinks.incidents.handling import handle
from sinks.incidents.matching import Matcher
from sinks.ledger.prices import Prices, PriceSettings
from sinks.settings import NotifySettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from tests.support.messages import read_event
from tests.support.receivers import ROUTING_KEY, PagerDuty, receiver
from tests.support.telemetry import EPOCH_MS
from warpvane.services.alerting import make_routes, open_notifier

CLUSTER = "prod"
# Far rarer than in service, as they cost most of the time. It only gives a new worker more to replay.
_SNAPSHOT_EVERY_S = 3 * 3600
# `notify` looks every second. Here it does on news, when a delivery is due, and otherwise this often.
_REVIEW_EVERY_S = 900
_RETRY_AT_MOST_EVERY_S = 30


@contextmanager
def running(world, database, pager=False):
    with ExitStack() as stack:
        yield System(world, database, pager, stack)


class System:
    """`platform` and `owners` hold each channel's messages. `pager` is PagerDuty, if it was asked for."""

    def __init__(self, world, database, pager, stack):
        self.world, self.database = world, database
        self.platform, self.owners, self.pager = [], [], PagerDuty()
        self._store = SqlStore(database, Prices(PriceSettings()))
        self._runner = self._notifier = None
        self._down_until_s = dict.fromkeys(("worker", "notify", "webhook"), -math.inf)
        self._snapshot_s = self._notify_s = world.now_s
        system = self

        class Simulated(datetime):
            @classmethod
            def now(cls, zone):
                return system.moment()

        stack.enter_context(patch.object(clock, "datetime", Simulated))
        self._settings = self._serve_channels(stack, pager)
        self._loop = stack.enter_context(asyncio.Runner()).get_loop()
        stack.callback(self._stop_notifier)

    def _serve_channels(self, stack, pager):
        """The channels and the pager's route are those of docs/alerts.md."""

        def webhook(name, messages, **more):
            def take(event, _):
                if self._is_down("webhook"):
                    return 503, {}, ""
                messages.extend(read_event(self.world.now_s, event))
                return 200, {}, "ok"

            return {"name": name, "type": "webhook", "url": stack.enter_context(receiver(take)).url, **more}

        channels, routes = [webhook("platform", self.platform), webhook("teams", self.owners, teams="*")], []
        if pager:
            url = stack.enter_context(receiver(self.pager)).url
            channels.append({"name": "pager", "type": "pagerduty", "url": url, "routing_key": ROUTING_KEY})
            blame = ["hardware", "driver", "unknown"]
            routes.append({"severity": "critical", "blame": blame, "to": ["pager", "platform"]})
        settings = {"channels": channels, "routes": routes, "publish_anomalies": False, "digest_at": ""}
        return msgspec.convert(settings, NotifySettings)

    def moment(self, ahead_s=0):
        return to_datetime(EPOCH_MS + round((self.world.now_s + ahead_s) * 1000))

    def run(self, seconds=0, minutes=0, hours=0):
        world = self.world
        end_s = world.now_s + seconds + 60 * minutes + 3600 * hours
        while True:
            world.step()
            if not self._is_down("worker") and self._work():
                self._notify_s = world.now_s
            if world.now_s >= self._notify_s and not self._is_down("notify"):
                self._notify()
            if world.now_s >= end_s:
                return
            world.now_s = min(end_s, world.next_s, max(self._notify_s, self._down_until_s["notify"]))

    def _is_down(self, part):
        return self.world.now_s < self._down_until_s[part]

    def _work(self):
        """Returns whether there is anything new for `notify`."""
        log, now_s = self.world.telemetry.log, self.world.now_s
        runner = self._runner = self._runner or ClusterRunner(CLUSTER, self._store, DetectionSettings())
        if runner.read_from == len(log):
            return False
        while (offset := runner.read_from) < len(log):
            runner.feed(offset, *log[offset])
        if now_s >= self._snapshot_s:
            self.save_snapshot()
            return True
        if runner.commit(only_if_output=True, changes_only=True):
            return True
        # The store reopens what a person had closed with no change from the pipeline.
        return bool(self._scalar(select(func.count()).where(tables.outbox.c.announced.is_(None))))

    def save_snapshot(self):
        self._runner.commit(checkpoint=True)
        self._snapshot_s, self._notify_s = self.world.now_s + _SNAPSHOT_EVERY_S, self.world.now_s

    def _scalar(self, query):
        with self.database.transaction(write=False) as connection:
            return connection.scalar(query)

    def _notify(self):
        if self._notifier is None:
            self._notifying = open_notifier(self.database, make_routes(self._settings))
            self._notifier = self._loop.run_until_complete(self._notifying.__aenter__())
        while self._notifier.decide():
            pass
        delivery, now_s = tables.deliveries.c, self.world.now_s
        first_due = select(func.min(delivery.not_before)).where(delivery.state == "pending")
        if due := self._scalar(first_due):
            for sender in self._notifier.senders:
                while self._loop.run_until_complete(sender.step()) and not sender.queue.failures:
                    pass
            due = self._scalar(first_due)
        self._notify_s = now_s + _REVIEW_EVERY_S
        if due:
            soonest_s = _RETRY_AT_MOST_EVERY_S if self._is_down("webhook") else 1
            wait_s = (to_ms(due) - EPOCH_MS) / 1000 - now_s
            self._notify_s = now_s + min(max(wait_s, soonest_s if wait_s > 0 else max(soonest_s, 5)), 60)

    def _stop_notifier(self):
        if self._notifier:
            self._loop.run_until_complete(self._notifying.__aexit__(None, None, None))
        self._notifier = None

    def _wake_notifier(self):
        self._notify_s = self.world.now_s

    def outage(self, part, seconds):
        """Of the `worker`, which crashes, of `notify`, or of the `webhook`."""
        self.world.note("", f"{part} is down for {seconds:.0f} s")
        self.world.begin("outage", part, seconds)
        self._down_until_s[part] = max(self._down_until_s[part], self.world.now_s + seconds)
        self.world.after(seconds, self._wake_notifier)
        if part == "worker":
            self._runner = None
        elif part == "notify":
            self._stop_notifier()

    def restart_without_snapshot(self):
        """At the worst moment: just after a snapshot, so that there is nothing to replay either."""
        if self._runner is None:
            return
        self._work()
        self.save_snapshot()
        with self.database.transaction() as connection:
            connection.execute(update(tables.snapshots).values(arrays=b"damaged"))
        self._runner = None
        self.world.note("", "the worker restarts with no usable snapshot")
        # Collectors restate their nodes every two minutes.
        self.world.begin("cold start", "worker", 150)
        self.world.watch(300)

    def handle(self, id, action):
        """`acknowledged`, `resolved` or `false_positive`."""
        handle(self.database, [id], action, "ana", "")
        self.world.begin(action, id, 0)
        self.world.note("", f"a person marks {id[:6]} {action}")
        self._wake_notifier()

    def silence(self, seconds, **condition):
        """By one of `node`, `team`, `workload` and `kind`."""
        ((field, name),) = condition.items()
        add_silence(self.database, Matcher(**condition), self.moment(), self.moment(seconds), "work", "ana")
        self.world.begin(f"silence of {field}", name, seconds)
        self.world.note(name if field == "node" else "", f"{field} {name} is silenced for {seconds:.0f} s")
        self.world.after(seconds, self._wake_notifier)
        self.world.after(seconds, self.world.watch, 420)

    def incidents(self, kind=None):
        """As they are stored, oldest first."""
        row = tables.incidents.c
        with self.database.transaction(write=False) as connection:
            found = connection.scalars(select(row.state).order_by(row.opened_at, row.id)).all()
        return [each for each in found if kind in (None, each["kind"])]
