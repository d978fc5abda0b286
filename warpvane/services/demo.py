"""Plays the demo's fleet through the pipeline and the store: its history fast, and then in real time."""

import heapq
import time
from collections.abc import Callable
from itertools import repeat
from threading import Event

from msgspec.structs import replace

from schemas.clock import MINUTE_MS
from schemas.incidents import Change
from schemas.store import Checkpoint, Commit, Lag
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.billing import PoolRule
from sinks.ledger.prices import Prices
from stream_jobs.runner import ClusterRunner
from warpvane.services.demo_past import write_answered, write_evictions
from warpvane.settings.all import Settings
from warpvane.simulator.collector import records
from warpvane.simulator.demo_fleet.build import build_world
from warpvane.simulator.demo_fleet.past import past_baselines, past_ledger, past_pools, past_run_times
from warpvane.simulator.demo_fleet.past_troubles import PastTroubles
from warpvane.simulator.demo_fleet.plan import DEMO_CLUSTERS, HISTORY_MINUTES, DemoCluster
from warpvane.simulator.world import World

# A commit costs as much as some minutes of samples do.
_FAST_STEP_MS = 15 * MINUTE_MS
_LIVE_STEP_S = 2
_CHECKPOINT_S = 300


def with_projects(settings: Settings) -> Settings:
    """Gives the demo's pools their projects, unless the settings have rules of their own."""
    rules = tuple(
        PoolRule(pool.name, site.cluster, pool.project) for site in DEMO_CLUSTERS for pool in site.pools
    )
    return replace(settings, billing=replace(settings.billing, pools=settings.billing.pools or rules))


def _now_ms() -> int:
    return time.time_ns() // 10**6


def _write_past(database: Database, prices: Prices, site: DemoCluster, world: World, seed: int) -> None:
    store, until_ms = SqlStore(database, prices), world.spec.start_ms
    ledger = list(past_ledger(site, seed, until_ms))
    troubles = PastTroubles(site, world, ledger, until_ms)
    # First, since the runs' failures are put down to them.
    write_answered(database, prices, troubles.incidents)
    write_evictions(database, prices, site.cluster, troubles.evictions)
    output = replace(troubles.output, ledger=ledger, pool_changes=list(past_pools(site, until_ms)))
    output.run_times += past_run_times(ledger)
    learned = Checkpoint(0, b"", list(past_baselines(site, ledger, until_ms)))
    store.commit(Commit(site.cluster, store.claim(site.cluster).epoch, 0, 0, None, output, [], learned))


class DemoPlayer:
    def __init__(
        self,
        database: Database,
        settings: Settings,
        seed: int,
        show: Callable[[Change], None],
        now_ms: Callable[[], int] = _now_ms,
    ) -> None:
        """Writes the weeks before the history, into a database that must be new."""
        self._show, self._now_ms = show, now_ms
        self._store = SqlStore(database, settings.price_list())
        self.start_ms = self._played_ms = (now_ms() // MINUTE_MS - HISTORY_MINUTES) * MINUTE_MS
        self.worlds = [build_world(site, seed, self.start_ms) for site in DEMO_CLUSTERS]
        for site, world in zip(DEMO_CLUSTERS, self.worlds, strict=True):
            _write_past(database, settings.price_list(), site, world, seed)
        self._runners = [
            ClusterRunner(site.cluster, self._store, settings.detection) for site in DEMO_CLUSTERS
        ]
        logs = map(zip, map(records, self.worlds), map(repeat, self._runners))
        self._log = heapq.merge(*logs, key=lambda each: each[0].time_ms)
        self._next = next(self._log, None)
        self._checkpoint_at_s = 0.0

    def catch_up(self, stop: Event, over_s: float = 0) -> None:
        """Plays up to the wall clock, and takes no less than `over_s` for the history."""
        began_s, step_ms = time.monotonic(), MINUTE_MS if over_s else _FAST_STEP_MS
        while self._played_ms < (now_ms := self._now_ms()):
            self._play_until(min(self._played_ms + step_ms, now_ms))
            done = min((self._played_ms - self.start_ms) / (HISTORY_MINUTES * MINUTE_MS), 1)
            if stop.wait(max(began_s + over_s * done - time.monotonic(), 0)) or self._played_ms == now_ms:
                break
        self._store.report([Lag(runner.cluster, runner.epoch, 0) for runner in self._runners])
        if time.monotonic() >= self._checkpoint_at_s:
            self._commit(checkpoint=True)
            self._checkpoint_at_s = time.monotonic() + _CHECKPOINT_S

    def keep_up(self, stop: Event) -> None:
        """Until it is stopped, or the simulation's year is over."""
        while self._next and not stop.wait(_LIVE_STEP_S):
            self.catch_up(stop)
        self._commit(checkpoint=True)

    def _play_until(self, until_ms: int) -> None:
        while self._next and self._next[0].time_ms <= until_ms:
            record, runner = self._next
            runner.feed_record(record)
            self._next = next(self._log, None)
        self._played_ms = until_ms
        self._commit()

    def _commit(self, checkpoint: bool = False) -> None:
        for runner in self._runners:
            # Alerts then carry their own times, so those of the history are summed up, not sent singly.
            runner.live = True
            for change in runner.commit(checkpoint):
                self._show(change)
