"""Decides which pods to evict for which waiting work. It changes nothing."""

import math
from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta
from decimal import Decimal
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from schemas.text import counted, duration, qualified
from sinks.database.reclaim_log import Action, Entry, Eviction, PodRef, Work
from sinks.ledger.prices import Prices
from warpvane.control.gangs import members_needed
from warpvane.control.hardware_faults import hardware_faults
from warpvane.control.live_objects import QUOTA, STUCK_AFTER, LivePod
from warpvane.control.notices import clock
from warpvane.control.printing import Note
from warpvane.control.reclaim import wording
from warpvane.control.reclaim.cluster_state import ClusterSnapshot
from warpvane.control.reclaim.room import Room, RoomFinder, by_node
from warpvane.control.reclaim.victims import Candidate, NotEvictableError, VictimChecker
from warpvane.settings.all import Settings

HOUR = timedelta(hours=1)
# Each search may visit every node. Work of a shape that has already failed costs no search.
MAX_SEARCHES = 100
_TOO_LITTLE = (
    "the work that may be taken wouldn't free enough GPUs, CPUs and memory on a node that it may use"
)


class Review(NamedTuple):
    """An action that was warned of: as it would be planned now, or else why it is withdrawn."""

    entry: Entry
    action: Action | None
    why_not: str = ""


class _NoRoomError(Exception):
    """Why nothing is evicted for some waiting work."""


class _TooLittleError(_NoRoomError):
    """A whole search has failed."""


class Planner:
    def __init__(self, snapshot: ClusterSnapshot, settings: Settings, prices: Prices) -> None:
        self.evictions: list[Eviction] = []
        self.reviews: list[Review] = []
        self.unserved: list[Note] = []
        self.spared: list[Note] = []
        self._checker = VictimChecker(snapshot, settings, prices)
        self._snapshot, self._settings, self._currency = snapshot, settings.reclaim, prices.currency
        self._gang_of = {pod.uid: gang for gang in snapshot.gangs for pod in gang}
        self._past = [(e, e.action) for e in snapshot.journal.states if isinstance(e.action, Eviction)]
        last_hour = sum(
            each.pod_count for _, each in self._past if each.acted_at and each.acted_at > snapshot.now - HOUR
        )
        self._room_finder = _room_finder(snapshot, snapshot.nodes)
        self._group_reasons = {(each.namespace, each.name): each.reason for each in snapshot.queued}
        self._most_pods = self._settings.pods_per_hour - last_hour
        self._free: list[Candidate] = []
        self._below = cache(lambda top: by_node(each for each in self._free if each.victim.priority < top))
        self._failed: dict[object, str] = {}
        self._searches = 0

    def review(self) -> None:
        """Reviews earlier warnings first, so that newer work can't use up their victims or the cap."""
        self.reviews = [self._review(*each) for each in self._past if each[0].step in ("warned", "told")]

    def plan(self) -> None:
        """Plans new evictions. Call `review` first."""
        busy: set[str] = set()
        for entry, eviction in self._past:
            if not entry.is_last:
                busy.update(eviction.waiter.uids, *(each.uids for each in eviction.victims))
        gangs = [gang for gang in self._snapshot.gangs if busy.isdisjoint(pod.uid for pod in gang)]
        self._free = list(self._candidates([gang for gang in gangs if any(pod.node for pod in gang)]))
        queue = filter(None, map(_waiting, gangs))
        # In the scheduler's own order.
        for waiters in sorted(queue, key=lambda pods: (-_priority(pods), min(pod.since for pod in pods))):
            try:
                self._check_turn(waiters)
                self.evictions.append(self._seek(waiters))
            except _NoRoomError as error:
                self.unserved.append(Note(self._name(waiters), str(error)))
        with_pods = {
            (pod.namespace, pod.workload)
            for pod in self._snapshot.stored_pods.values()
            if pod.state == "waiting"
        }
        self.unserved += [
            Note(
                qualified(each.namespace, each.workload),
                f"{each.scheduler.capitalize()} hasn't admitted it yet",
            )
            for each in self._snapshot.queued
            if (each.namespace, each.workload) not in with_pods
        ]

    def _name(self, pods: Sequence[LivePod]) -> str:
        return wording.named(self._work(pods, {}))

    def _candidates(self, gangs: list[list[LivePod]]) -> Iterator[Candidate]:
        for gang in gangs:
            try:
                yield self._checker.candidate(gang)
            except NotEvictableError as refusal:
                # Busy work in a namespace that isn't ours to touch would only be noise.
                if refusal.is_waste or gang[0].namespace in self._snapshot.opted_in:
                    self.spared.append(Note(self._name(gang), str(refusal)))

    def _review(self, entry: Entry, warned: Eviction) -> Review:
        gang = next((self._gang_of[uid] for uid in warned.waiter.uids if uid in self._gang_of), [])
        if not (waiters := [pod for pod in _waiting(gang) if pod.uid in warned.waiter.uids]):
            return Review(entry, None, f"{warned.waiter.job} no longer waits")
        candidates = []
        for victim in warned.victims:
            gang = next((self._gang_of[uid] for uid in victim.uids if uid in self._gang_of), [])
            if not gang or all(pod.state == "leaving" for pod in gang):
                # The victim's owner has ended it since the warning.
                continue
            if {pod.uid for pod in gang} != victim.uids:
                return Review(entry, None, f"the pods of {victim.job} have changed")
            try:
                candidates.append(self._checker.candidate(gang, is_warned=True))
            except NotEvictableError as refusal:
                return Review(entry, None, f"{victim.job} is left alone, since {refusal}")
            now = candidates[-1].victim
            if now.since > (warned.warned_at or now.since) or (victim.use, now.use) == ("idle", "underused"):
                return Review(entry, None, f"{victim.job} has been at work since the warning")
        lower = (each for each in candidates if each.victim.priority < _priority(waiters))
        try:
            again = self._serve(_waiting(self._gang_of[waiters[0].uid]), by_node(lower))
        except _NoRoomError as error:
            return Review(entry, None, f"it wouldn't help {warned.waiter.job} now: {error}")
        return Review(entry, replace(again, id=warned.id, warned_at=warned.warned_at, due_at=warned.due_at))

    def _check_turn(self, waiters: list[LivePod]) -> None:
        now, settings, job = self._snapshot.now, self._settings, self._work(waiters, {}).job
        if (waited_s := (now - min(pod.since for pod in waiters)).total_seconds()) < settings.waited_s:
            raise _NoRoomError(f"it has waited {duration(max(waited_s, 0))} of {duration(settings.waited_s)}")
        for entry, eviction in self._past:
            if eviction.acted_at and any(victim.job == job for victim in eviction.victims):
                raise _NoRoomError("it was itself evicted as unused within the last day")
            until = entry.at + timedelta(seconds=settings.cooldown_s)
            if entry.step in ("unplaced", "incomplete") and eviction.waiter.job == job and until > now:
                raise _NoRoomError(
                    f"evicting didn't help it last time, so none is tried until {clock(until)}"
                )

    def _check_obstacles(self, waiters: list[LivePod]) -> None:
        if obstacle := next(filter(None, (pod.obstacle for pod in waiters)), None):
            raise _NoRoomError(obstacle)
        needed = max(pod.members_needed for pod in waiters)
        for stored in filter(None, (self._snapshot.stored_pods.get(pod.uid) for pod in waiters)):
            if stored.scaling and stored.scaling.state == "adding":
                raise _NoRoomError("an autoscaler is adding a node for it")
            if QUOTA.search(reason := self._group_reasons.get((stored.namespace, stored.pod_group), "")):
                raise _NoRoomError("its group waits for quota, which an eviction elsewhere wouldn't give it")
            needed = max(needed, members_needed(reason))
        # Counted now, since the scheduler's own count may be from before the last pods were made.
        if (members := sum(pod.state != "leaving" for pod in self._gang_of[waiters[0].uid])) < needed:
            raise _NoRoomError(f"its gang has {members} of the {needed} pods that it needs in order to start")
        if not all(map(self._room_finder.nodes_for, waiters)):
            raise _NoRoomError("no healthy node that it may use is large enough")

    def _seek(self, waiters: list[LivePod]) -> Eviction:
        self._check_obstacles(waiters)
        lower = self._below(_priority(waiters))
        like = _priority(waiters), *((pod.shape, repr(pod.anti_affinity)) for pod in waiters)
        if like in self._failed:
            raise _NoRoomError(self._failed[like])
        if self._most_pods <= 0:
            raise _NoRoomError(f"reclaim.pods_per_hour, {self._settings.pods_per_hour}, is used up")
        if self._searches >= MAX_SEARCHES:
            raise _NoRoomError(f"a plan seeks room for no more than {MAX_SEARCHES} waiting workloads")
        self._searches += 1
        try:
            return self._serve(waiters, lower)
        except _TooLittleError:
            self._failed[like] = self._why_no_room(waiters, lower)
            raise _NoRoomError(self._failed[like]) from None

    def _serve(self, waiters: list[LivePod], lower: dict[str, list[Candidate]]) -> Eviction:
        self._check_obstacles(waiters)
        if (room := self._room_finder.find(waiters, lower, self._most_pods)) is None:
            raise _TooLittleError(_TOO_LITTLE)
        # Even with no victims, so that the next in line doesn't count on the same free GPUs.
        self._room_finder.reserve(waiters, room)
        self._most_pods -= sum(len(each.pods) for each in room.taken)
        if not room.taken:
            raise _NoRoomError("there is room for it, or will be once pods that are ending have gone")
        return self._eviction(waiters, room)

    def _why_no_room(self, waiters: list[LivePod], lower: dict[str, list[Candidate]]) -> str:
        if room := self._room_finder.find(waiters, lower, math.inf):
            needs = counted(sum(len(each.pods) for each in room.taken), "eviction")
            return f"it needs {needs}, and reclaim.pods_per_hour leaves {self._most_pods}"
        has_equals = any(each.victim.priority >= _priority(waiters) for each in self._free)
        if has_equals and self._room_finder.find(waiters, self._below(math.inf), math.inf):
            return "the idle or underused work in its way has no lower priority"
        return _TOO_LITTLE

    def _work(self, pods: Sequence[LivePod], nodes: dict[str, str]) -> Work:
        stored = next(filter(None, (self._snapshot.stored_pods.get(pod.uid) for pod in pods)), None)
        return Work(
            namespace=pods[0].namespace,
            workload=stored.workload if stored else pods[0].name,
            team=stored.team if stored else "",
            priority=_priority(pods),
            pods=tuple(PodRef(pod.name, pod.uid, nodes.get(pod.uid, pod.node)) for pod in pods),
            gpus=sum(pod.gpus for pod in pods),
            since=min(pod.since for pod in pods),
        )

    def _eviction(self, waiters: list[LivePod], room: Room) -> Eviction:
        waiter, victims = self._work(waiters, room.nodes), tuple(each.victim for each in room.taken)
        # What is freed beyond the waiter's need would only stand empty, which saves nothing.
        # GPUs that are held through a claim are in no pod's requests.
        freed = sum(max(each.victim.gpus, sum(pod.gpus for pod in each.pods)) for each in room.taken)
        used = Decimal(f"{min(waiter.gpus / freed, 1) if freed else 1:.6f}")
        return Eviction(
            waiter=waiter,
            victims=victims,
            frees_gpus=sum(each.gpus for each in victims),
            saves_per_hour=round(sum(each.unused_per_hour for each in victims) * used, 2),
            currency=self._currency,
        )


def would_still_help(snapshot: ClusterSnapshot, eviction: Eviction) -> bool:
    """Whether the waiter, which must still wait, fits on the nodes promised to it once all its victims go."""
    waiter = eviction.waiter
    gone = waiter.uids.union(*(each.uids for each in eviction.victims))
    floor = _room_finder(snapshot, {pod.node for pod in waiter.pods}, gone)
    return floor.find([snapshot.pods[pod.uid] for pod in waiter.pods], {}, 0) is not None


def _room_finder(
    snapshot: ClusterSnapshot, among: Collection[str], without: Collection[str] = ()
) -> RoomFinder:
    """The cluster as it will be once its terminating pods have gone."""
    faulty = hardware_faults(snapshot.incidents)
    nodes = [node for _, node in sorted(snapshot.nodes.items())]
    usable = {node.name for node in nodes if node.name in among and node.is_open and node.name not in faulty}
    staying = (
        pod
        for pod in snapshot.pods.values()
        if pod.uid not in without
        and not (pod.state == "leaving" and snapshot.now - STUCK_AFTER < pod.since < snapshot.now + HOUR)
    )
    budgets = {each.name: each.allows for own in snapshot.budgets.values() for each in own}
    return RoomFinder(nodes, usable, staying, budgets)


def _waiting(gang: list[LivePod]) -> list[LivePod]:
    """Members that want no GPU may have nodes of their own, but need a place too."""
    waiters = [pod for pod in gang if pod.state == "waiting"]
    return waiters if any(pod.gpus or pod.has_claims for pod in waiters) else []


def _priority(pods: Sequence[LivePod]) -> int:
    return min(pod.priority for pod in pods)
