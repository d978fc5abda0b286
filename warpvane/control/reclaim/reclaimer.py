"""One pass of `reclaim`: read the cluster, plan and, if asked, act."""

from datetime import datetime

from msgspec import Struct

from collectors.cluster.api import Api
from schemas.errors import UserError
from sinks.database.connection import Database
from sinks.database.reclaim_log import Action, Cordon, Entry, Eviction
from warpvane.control.account import check_account
from warpvane.control.printing import Note
from warpvane.control.reclaim.apply import Actor
from warpvane.control.reclaim.cluster_state import ClusterSnapshot
from warpvane.control.reclaim.cordons import CordonPlanner
from warpvane.control.reclaim.plan import Planner
from warpvane.control.reclaim.victims import VictimChecker
from warpvane.settings.all import Settings


class Plan(Struct, frozen=True):
    cluster: str
    at: datetime
    # The actions that nobody has been warned of yet.
    evictions: list[Eviction]
    cordons: list[Cordon]
    # The newest entry of each action that has yet to end.
    under_way: list[Entry]
    unserved: list[Note]
    spared: list[Note]


class Reclaimer:
    name = "reclaim"

    def __init__(self, database: Database, api: Api, cluster: str, settings: Settings) -> None:
        # The entries written to the audit log, including those of a pass that then failed.
        self.done: list[Entry] = []
        self._database, self._api, self._cluster = database, api, cluster
        self._settings, self._prices = settings, settings.price_list()

    def _read_cluster(self) -> ClusterSnapshot:
        return ClusterSnapshot(self._database, self._api, self._cluster, self._settings.reclaim.fresh_s)

    def _review(self, snapshot: ClusterSnapshot) -> tuple[Planner, CordonPlanner]:
        if snapshot.staleness:
            raise UserError(f"{snapshot.staleness}, so nothing is planned or taken")
        evictions = Planner(snapshot, self._settings, self._prices)
        cordons = CordonPlanner(snapshot, self._settings.reclaim)
        evictions.review()
        cordons.run()
        return evictions, cordons

    def plan(self) -> Plan:
        snapshot = self._read_cluster()
        evictions, cordons = self._review(snapshot)
        evictions.plan()
        return _summed_up(snapshot, evictions, cordons)

    def check_account(self) -> None:
        check_account(self._api, self._settings.reclaim.account, "reclaim")

    def apply(self) -> Plan:
        """Returns the remaining plan. The cluster is read anew after each eviction, cordon or withdrawal."""
        self.check_account()
        while True:
            snapshot = self._read_cluster()
            try:
                if plan := self._act(snapshot):
                    return plan
            finally:
                self.done += snapshot.journal.written

    def _act(self, snapshot: ClusterSnapshot) -> Plan | None:
        settings, journal = self._settings, snapshot.journal
        actor = Actor(self._database, self._api, snapshot, settings)
        # Actions that have begun are followed up even while the readings are stale.
        checker = None if snapshot.staleness else VictimChecker(snapshot, settings, self._prices)
        for entry in journal.states:
            if entry.step in ("warned", "told"):
                actor.expire(entry)
            elif not entry.is_last:
                actor.follow_up(entry, checker)
            if actor.is_outdated:
                break
        if journal.written:
            return None
        evictions, cordons = self._review(snapshot)
        for entry, action, why_not in (*evictions.reviews, *cordons.reviews):
            if action is None:
                actor.withdraw(entry.action, why_not)
            else:
                actor.proceed(entry, action)
            if actor.is_outdated:
                return None
        if any(each.is_last for each in journal.written):
            return None
        # New planning comes last, since a long search must not age the snapshot on which a pod is evicted.
        evictions.plan()
        planned: list[Action] = [*evictions.evictions, *cordons.cordons]
        for each in planned:
            actor.warn(each)
        evictions.evictions.clear()
        cordons.cordons.clear()
        return _summed_up(snapshot, evictions, cordons)


def _summed_up(snapshot: ClusterSnapshot, evictions: Planner, cordons: CordonPlanner) -> Plan:
    newest = {each.action.id: each for each in (*snapshot.journal.states, *snapshot.journal.written)}
    return Plan(
        snapshot.cluster,
        snapshot.now,
        evictions.evictions,
        cordons.cordons,
        [each for each in newest.values() if not each.is_last],
        evictions.unserved,
        evictions.spared + cordons.spared,
    )
