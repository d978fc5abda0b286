"""Carries out reclaim's plans. Each step is logged before Kubernetes is called, so it survives a crash."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial

from msgspec.structs import replace

from collectors.cluster.api import NO_ANSWER, Api, ApiError
from schemas.incidents import Resolution
from schemas.text import duration, listed
from sinks.clock import wall_clock
from sinks.database.connection import Database
from sinks.database.reclaim_log import Action, Cordon, Entry, Eviction, Step
from warpvane.control.cordoning import RECLAIM_SOURCE, set_cordon
from warpvane.control.evictions import evict_unless_gone, send_eviction
from warpvane.control.notices import AlertStatus, clock
from warpvane.control.reclaim import notices, wording
from warpvane.control.reclaim.cluster_state import ClusterSnapshot
from warpvane.control.reclaim.plan import would_still_help
from warpvane.control.reclaim.victims import NotEvictableError, VictimChecker
from warpvane.control.stored_cluster import ACT_WITHIN_S
from warpvane.settings.all import Settings

# No action is continued past twice `ACT_WITHIN_S`, so by then whoever began it has finished, or has died.
_ABANDONED = timedelta(seconds=3 * ACT_WITHIN_S)
# A warning expires this long after it is due, since the work's owner will have forgotten it.
_EXPIRES_AFTER = timedelta(hours=1)
_FINISH_WITHIN = timedelta(minutes=15)
# How long the waiting work may take to be bound, once its victims have gone.
_BINDS_WITHIN = timedelta(minutes=5)
_UNNEEDED = "It is no longer needed to make room, and stays."


class Actor:
    """Acts on one snapshot of the cluster. An eviction or a cordon sets `is_outdated`."""

    def __init__(self, database: Database, api: Api, snapshot: ClusterSnapshot, settings: Settings) -> None:
        self.is_outdated = False
        self._database, self._api, self._snapshot = database, api, snapshot
        self._settings, self._account = settings.reclaim, settings.reclaim.account
        notify = settings.notify
        self._has_channels = bool(notify.channels or notify.webhook_url or notify.slack_webhook_url)

    def warn(self, planned: Action) -> None:
        now = wall_clock()
        action = replace(planned, id=uuid.uuid4().hex[:12], warned_at=now, due_at=self._due_from(now))
        doing = "cordoning" if isinstance(action, Cordon) else "evicting"
        summary = f"Raised an alert about {doing} {wording.subject(action)}."
        with self._snapshot.journal.writing(action, "warned", self._account, summary) as transaction:
            notices.open_alerts(transaction, self._snapshot.cluster, action)
        self._notify_owners(action, notices.alert_status(self._database, action))

    def _due_from(self, now: datetime) -> datetime:
        return now + timedelta(seconds=self._settings.warning_s)

    def _notify_owners(self, action: Action, alerts: AlertStatus) -> None:
        """The wait begins only when the warning has arrived."""
        try:
            notices.post_events(self._api, action, f"{_noun(action)}Planned", wall_clock())
        except ApiError as error:
            self._give_up(action, "its Event was refused", error)
            return
        if alerts.delivered or not (alerts.has_channels or self._has_channels):
            due_at = self._due_from(wall_clock())
            how = "an Event, and an alert that was delivered" if alerts.delivered else "an Event alone"
            summary = f"Warned of {wording.subject(action)} with {how}. It is due at {clock(due_at)}."
            self._record(replace(action, due_at=due_at), "told", summary)

    def expire(self, entry: Entry) -> None:
        """Withdraws a warning that is too old to act on."""
        if not (entry.action.due_at and self._snapshot.now > entry.action.due_at + _EXPIRES_AFTER):
            return
        late = f"it couldn't be carried out within {duration(_EXPIRES_AFTER.total_seconds())} of being due"
        self.withdraw(entry.action, late if entry.step == "told" else "its alert reached nobody")

    def proceed(self, entry: Entry, action: Action) -> None:
        """Takes the next step of a warning that still stands. `action` is as it would be planned now."""
        alerts, due_at = notices.alert_status(self._database, entry.action), entry.action.due_at
        if alerts.veto:
            self.withdraw(entry.action, f"its alert was closed ({alerts.veto})")
        elif entry.step == "warned":
            self._notify_owners(entry.action, alerts)
        # The readings must reach the deadline, or work that began just before it would be missed.
        elif due_at and min(self._snapshot.now, self._snapshot.measured_until) >= due_at:
            self.is_outdated = True
            if isinstance(action, Cordon):
                self._cordon(action)
            else:
                self._evict(entry.action, action)

    def withdraw(self, action: Action, why: str) -> None:
        summary = f"Withdrew the warning about {wording.subject(action)}: {why}."
        self._record(replace(action, acted_at=None), "withdrawn", summary, closing="withdrawn")
        self._announce(action, "Withdrawn", summary)

    def _give_up(self, action: Action, what: str, error: ApiError) -> None:
        """With no answer, nothing has been refused, and the next pass tries again."""
        if error.status == NO_ANSWER:
            raise error
        self.withdraw(action, f"{what}: {str(error).rstrip('.')}")

    def _record(
        self,
        action: Action,
        step: Step,
        summary: str,
        closing: Resolution | None = None,
        is_done: bool = False,
    ) -> None:
        with self._snapshot.journal.writing(action, step, self._account, summary, is_done) as transaction:
            if closing:
                notices.close_alerts(transaction, action, closing, summary)

    def _announce(self, action: Action, outcome: str, note: str) -> None:
        # The log and the alert have it already, and the namespace may be gone.
        with suppress(ApiError):
            notices.post_events(self._api, action, f"{_noun(action)}{outcome}", wall_clock(), note)

    def _evict(self, warned: Action, eviction: Eviction) -> None:
        try:
            for namespace, pod in _pods_of(eviction):
                send_eviction(self._api, namespace, *pod, dry_run=True)
            self._nominate(eviction, dry_run=True)
        except ApiError as error:
            self._give_up(warned, "a dry run was refused", error)
            return
        self._snapshot.check_age()
        eviction = replace(eviction, acted_at=wall_clock())
        summary = f"Checked again, and began to evict {wording.subject(eviction)}."
        with self._snapshot.journal.writing(eviction, "evicting", self._account, summary) as transaction:
            if isinstance(warned, Eviction):
                unneeded = tuple(each for each in warned.victims if each.uids.isdisjoint(_uids(eviction)))
                notices.close_alerts(transaction, replace(warned, victims=unneeded), "recovered", _UNNEEDED)
        self._carry_out(eviction, _uids(eviction))

    def _carry_out(self, eviction: Eviction, uids: set[str], for_waiter: bool = True) -> None:
        gone = _uids(eviction) - uids
        try:
            if for_waiter:
                self._nominate(eviction)
            for namespace, (name, uid) in _pods_of(eviction):
                if uid in uids:
                    self._snapshot.check_age(2 * ACT_WITHIN_S)
                    evict_unless_gone(self._api, namespace, name, uid)
                    gone.add(uid)
        except ApiError as error:
            summary = (
                f"Stopped with {len(gone)} of {eviction.pod_count} pods evicted: {str(error).rstrip('.')}."
            )
            self._record(eviction, "evicting", summary, is_done=True)
            raise
        self._note_evicted(eviction)

    def _note_evicted(self, eviction: Eviction) -> None:
        self._record(eviction, "evicted", wording.evicted(eviction), closing="evicted", is_done=True)
        self._announce(eviction, "Evicted", "Evicted, to make room for waiting work of higher priority.")

    def _nominate(self, eviction: Eviction, dry_run: bool = False) -> None:
        """Reserves the nodes, or a freed GPU would go to a smaller pod, such as the victim's replacement."""
        for pod in eviction.waiter.pods:
            self._set_nominated(eviction.waiter.namespace, pod.name, pod.uid, pod.node, dry_run)

    def _set_nominated(
        self, namespace: str, name: str, uid: str, node: str | None, dry_run: bool = False
    ) -> None:
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/status{'?dryRun=All' * dry_run}"
        self._api.send("PATCH", path, {"metadata": {"uid": uid}, "status": {"nominatedNodeName": node}})

    def _release(self, eviction: Eviction) -> None:
        """Clears the nominations, since room reserved for a pod that doesn't come is lost to everyone."""
        for promised in eviction.waiter.pods:
            pod = self._snapshot.pods.get(promised.uid)
            if pod and not pod.node and pod.nominated == promised.node:
                self._set_nominated(pod.namespace, pod.name, pod.uid, None)

    def follow_up(self, entry: Entry, checker: VictimChecker | None) -> None:
        """Continues an action that an earlier pass began. `checker` is None while the readings are stale."""
        action, is_abandoned = entry.action, self._snapshot.now - entry.at > _ABANDONED
        if isinstance(action, Cordon):
            if is_abandoned:
                self._resume_cordon(action)
        elif entry.step == "evicted":
            self._watch_waiter(entry, action)
        elif is_abandoned:
            self._resume_eviction(action, checker)

    def _watch_waiter(self, entry: Entry, eviction: Eviction) -> None:
        snapshot, job = self._snapshot, eviction.waiter.job
        pods = [
            pod for uid in eviction.waiter.uids if (pod := snapshot.pods.get(uid)) and pod.state != "leaving"
        ]
        # A pod that is leaving has the end of its grace period as `since`.
        ends = [pod.since for uid in _uids(eviction) if (pod := snapshot.pods.get(uid))]
        deadline = min(max([entry.at, *ends]) + _BINDS_WITHIN, entry.at + _EXPIRES_AFTER)
        if pods and all(pod.node for pod in pods):
            self._record(
                eviction, "placed", f"{job} was bound to {listed(sorted({pod.node for pod in pods}))}."
            )
        elif not pods:
            self._record(
                eviction, "unplaced", f"{job} has ended or was deleted before it was seen to be bound."
            )
        elif snapshot.now > deadline:
            self._release(eviction)
            self._record(eviction, "unplaced", f"{job} still waits, so the room is no longer held for it.")

    def _resume_eviction(self, eviction: Eviction, checker: VictimChecker | None) -> None:
        snapshot = self._snapshot
        left = {
            uid for uid in _uids(eviction) if uid in snapshot.pods and snapshot.pods[uid].state != "leaving"
        }
        if not left:
            self._note_evicted(eviction)
            return
        if left == _uids(eviction):
            self._release(eviction)
            self.withdraw(eviction, "it was cut short before any pod was evicted")
            return
        waits = all(
            uid in snapshot.pods and snapshot.pods[uid].state == "waiting" for uid in eviction.waiter.uids
        )
        helps = waits and would_still_help(snapshot, eviction)
        # If the eviction no longer helps, only a gang that is already partly evicted is finished.
        victims = tuple(each for each in eviction.victims if helps or not each.uids <= left)
        try:
            if eviction.acted_at and snapshot.now > eviction.acted_at + _FINISH_WITHIN:
                raise NotEvictableError(
                    f"it couldn't be finished within {duration(_FINISH_WITHIN.total_seconds())}"
                )
            if veto := notices.alert_status(self._database, eviction).veto:
                raise NotEvictableError(f"its alert was closed ({veto})")
            if checker is None:
                return
            gangs = {frozenset(pod.uid for pod in gang) for gang in snapshot.gangs}
            for victim in victims:
                if victim.uids <= left and victim.uids not in gangs:
                    raise NotEvictableError(f"the pods of {victim.job} have changed")
                if rest := [snapshot.pods[pod.uid] for pod in victim.pods if pod.uid in left]:
                    checker.check(rest)
            if victims != eviction.victims and not any(each.uids & left for each in victims):
                raise NotEvictableError(f"{eviction.waiter.job} no longer {'fits' if waits else 'waits'}")
        except NotEvictableError as refusal:
            self._release(eviction)
            names = listed(sorted(snapshot.pods[uid].name for uid in left), 10)
            summary = f"Evicted only part of {wording.subject(eviction)}, and left {names}: {refusal}."
            self._record(eviction, "incomplete", summary, closing="evicted")
            return
        self.is_outdated = True
        rest_of = replace(eviction, victims=victims, frees_gpus=sum(each.gpus for each in victims))
        rest_of = rest_of if helps else replace(rest_of, saves_per_hour=Decimal(0))
        with snapshot.journal.writing(
            rest_of, "evicting", self._account, f"Checked again, and went on with {wording.subject(rest_of)}."
        ) as transaction:
            unneeded = replace(
                eviction, victims=tuple(each for each in eviction.victims if each not in victims)
            )
            notices.close_alerts(transaction, unneeded, "withdrawn", _UNNEEDED)
        self._carry_out(rest_of, left & _uids(rest_of), for_waiter=helps)

    def _cordon(self, cordon: Cordon) -> None:
        send = partial(
            set_cordon, self._api, RECLAIM_SOURCE, cordon.node, {"uid": cordon.node_uid}, cordon.id
        )
        try:
            send(dry_run=True)
        except ApiError as error:
            self._give_up(cordon, "a dry run was refused", error)
            return
        self._snapshot.check_age()
        cordon = replace(cordon, acted_at=wall_clock())
        self._record(cordon, "cordoning", f"Checked again, and began to cordon node {cordon.node}.")
        send()
        self._note_cordoned(cordon)

    def _resume_cordon(self, cordon: Cordon) -> None:
        if (node := self._snapshot.nodes.get(cordon.node)) and node.cordoned_for == cordon.id:
            self._note_cordoned(cordon)
        else:
            self.withdraw(cordon, "it was cut short before the node was cordoned")

    def _note_cordoned(self, cordon: Cordon) -> None:
        summary = wording.cordoned(cordon)
        self._record(cordon, "cordoned", summary, closing="cordoned", is_done=True)
        self._announce(cordon, "Done", summary)


def _noun(action: Action) -> str:
    return "Cordon" if isinstance(action, Cordon) else "Reclaim"


def _pods_of(eviction: Eviction) -> Iterable[tuple[str, tuple[str, str]]]:
    return ((each.namespace, (pod.name, pod.uid)) for each in eviction.victims for pod in each.pods)


def _uids(eviction: Eviction) -> set[str]:
    return {uid for each in eviction.victims for uid in each.uids}
