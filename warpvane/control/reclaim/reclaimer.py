"""One pass of `reclaim`: look, plan and, if asked, act."""

from datetime import datetime

from msgspec import Struct

from collectors.cluster.api import Api
from schemas.errors import UserError
from sinks.database.connection import Database
from sinks.database.reclaim_log import Action, Cordon, Entry, Eviction
from warpvane.control.reclaim.apply import Actor
from warpvane.control.reclaim.cluster_state import ClusterSnapshot
from warpvane.control.reclaim.cordons import CordonPlanner
from warpvane.control.reclaim.plan import Note, Planner
from warpvane.control.reclaim.victims import Judge
from warpvane.settings.all import Settings


class Plan(Struct, frozen=True):
    cluster: str
    at: datetime
    # What nobody has been warned of yet.
    evictions: list[Eviction]
    cordons: list[Cordon]
    # The newest entry of each action that has yet to end.
    under_way: list[Entry]
    unserved: list[Note]
    spared: list[Note]


class Reclaimer:
    def __init__(self, database: Database, api: Api, cluster: str, settings: Settings) -> None:
        # What it has written to the audit log, also in a pass that then failed.
        self.done: list[Entry] = []
        self._database, self._api, self._cluster = database, api, cluster
        self._settings, self._prices = settings, settings.price_list()

    def _survey(self) -> ClusterSnapshot:
        return ClusterSnapshot(self._database, self._api, self._cluster, self._settings.reclaim.fresh_s)

    def _review(self, survey: ClusterSnapshot) -> tuple[Planner, CordonPlanner]:
        if survey.staleness:
            raise UserError(f"{survey.staleness}, so nothing is planned or taken")
        evictions = Planner(survey, self._settings, self._prices)
        cordons = CordonPlanner(survey, self._settings.reclaim)
        evictions.review()
        cordons.run()
        return evictions, cordons

    def plan(self) -> Plan:
        survey = self._survey()
        evictions, cordons = self._review(survey)
        evictions.plan()
        return _summed_up(survey, evictions, cordons)

    def check_account(self) -> None:
        """With an administrator's credentials, nothing but this code would limit what it does."""
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        answer = self._api.send("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
        name, wanted = answer["status"]["userInfo"].get("username"), self._settings.reclaim.account
        if name != wanted:
            raise UserError(
                f"--apply runs only as {wanted}, and these credentials are those of {name};"
                " see deploy/reclaim.yaml, --kubeconfig and reclaim.account"
            )

    def apply(self) -> Plan:
        """Returns what is left. The cluster is read anew after each eviction, cordon or withdrawal."""
        self.check_account()
        while True:
            survey = self._survey()
            try:
                if plan := self._act(survey):
                    return plan
            finally:
                self.done += survey.journal.written

    def _act(self, survey: ClusterSnapshot) -> Plan | None:
        settings, journal = self._settings, survey.journal
        actor = Actor(self._database, self._api, survey, settings)
        # What is begun is tidied up even while the readings are stale.
        judge = None if survey.staleness else Judge(survey, settings, self._prices)
        for entry in journal.states:
            if entry.step in ("warned", "told"):
                actor.lapse(entry)
            elif not entry.is_last:
                actor.follow_up(entry, judge)
            if actor.is_spent:
                break
        if journal.written:
            return None
        evictions, cordons = self._review(survey)
        for entry, action, why_not in (*evictions.reviews, *cordons.reviews):
            if action is None:
                actor.withdraw(entry.action, why_not)
            else:
                actor.go_on(entry, action)
            if actor.is_spent:
                return None
        if any(each.is_last for each in journal.written):
            return None
        # Only now, since a long search must not age the survey on which a pod is evicted.
        evictions.plan()
        planned: list[Action] = [*evictions.evictions, *cordons.cordons]
        for each in planned:
            actor.warn(each)
        evictions.evictions.clear()
        cordons.cordons.clear()
        return _summed_up(survey, evictions, cordons)


def _summed_up(survey: ClusterSnapshot, evictions: Planner, cordons: CordonPlanner) -> Plan:
    newest = {each.action.id: each for each in (*survey.journal.states, *survey.journal.written)}
    return Plan(
        survey.cluster,
        survey.now,
        evictions.evictions,
        cordons.cordons,
        [each for each in newest.values() if not each.is_last],
        evictions.unserved,
        evictions.spared + cordons.spared,
    )
