"""Follows waiting work, and keeps one incident open for each reason that has stopped some of it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from detectors.columns import Floats, where_true
from detectors.scheduling.causes import IDLE_AFTER_MS, Causes, Why, idle_holders
from detectors.scheduling.fit import Room
from detectors.scheduling.words import KIND, explain, wanted_units
from detectors.scheduling.work import Work, refusal_key, waiting_work
from detectors.settings import QueueStalledSettings
from detectors.workload.idle_holding import IdleHolding
from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.cluster import STALE_CLUSTER_MS, ClusterNode, FleetObject, Pod, Watcher
from schemas.incidents import Incident, Series, Severity
from schemas.text import clean_name
from stream_jobs.pipeline.directory import Directory
from stream_jobs.pipeline.drafts import new_incident, with_finding, with_loss
from stream_jobs.pipeline.fleet import Fleet
from stream_jobs.pipeline.holders import Holder
from stream_jobs.pipeline.incidents.tracker import IncidentBook
from stream_jobs.pipeline.overrides import Profile, Tuning
from stream_jobs.pipeline.use import Use

_EVERY_MS = 2 * MINUTE_MS
_EVIDENCE_STEPS = 30
# Names in subjects are the users' own, so there could be any number. The oldest are followed.
MAX_STALLS = 200
_MIG_SLICES = 7


class Stall(Struct):
    """The work that waits for one reason. Its times are those at which the cluster was stated."""

    seen_ms: int = 0
    # Since when each has waited for this reason.
    members: dict[str, int] = {}
    # The last two times at which one of them had started.
    moved_ms: tuple[int, int] = (0, 0)
    # What must be readable, for their absence to mean anything.
    sources: tuple[str, ...] = ()
    # Not yet in an incident.
    lost_gpu_hours: dict[str, float] = {}
    # By step: how many waited, and how much was free.
    history: dict[int, tuple[float, float]] = {}


class Queues(Struct):
    stated_ms: int = 0
    # Since when the cluster has been stated without a gap.
    known_from_ms: int = 0
    judged_ms: int = 0
    stalls: dict[str, Stall] = {}
    # The keys of the work that has started since it was last judged. A short task may be gone by then.
    started: list[str] = []


class _Member(NamedTuple):
    work: Work
    why: Why
    profile: Profile

    @property
    def settings(self) -> QueueStalledSettings:
        return self.profile.settings.queue_stalled


class Stalls:
    def __init__(
        self, fleet: Fleet, directory: Directory, use: Use, tuning: Tuning, book: IncidentBook
    ) -> None:
        self.state = Queues()
        self._fleet = fleet
        self._directory = directory
        self._use = use
        self._tuning = tuning
        self._book = book

    def note_statement(self, at_ms: int) -> None:
        state = self.state
        if at_ms - state.stated_ms > STALE_CLUSTER_MS:
            state.known_from_ms = at_ms
        state.stated_ms = max(state.stated_ms, at_ms)

    def note_change(self, before: FleetObject | None, after: FleetObject | None) -> None:
        """Work that was deleted has not started. A controller may make it anew, to wait again."""
        if not (self.state.stalls and after):
            return
        if before and before.state == "waiting" != after.state:
            self.state.started.append(after.key)
        elif before is None and isinstance(after, Pod):
            self.state.started.append(refusal_key(after.namespace, after.workload))

    def step(self, at_ms: int) -> None:
        state, incidents = self.state, self._book.of_kind(KIND)
        if at_ms // _EVERY_MS <= state.judged_ms // _EVERY_MS:
            return
        passed_ms, state.judged_ms = at_ms - max(state.judged_ms, state.known_from_ms), at_ms
        if at_ms - state.stated_ms > STALE_CLUSTER_MS:
            for incident in list(incidents.values()):
                self._book.put(replace(incident, losing_gpus={}), at_ms)
            return
        started, state.started = set(state.started), []
        objects = self._directory.all()
        waiting = waiting_work(objects)
        room = Room(objects if waiting else ())
        groups = self._groups(room, waiting, at_ms) if waiting else {}
        unread = {source for each in objects if isinstance(each, Watcher) for source in each.unread}
        # The same free GPUs are lost only once, however many wait for them.
        taken: dict[tuple[str, bool], Floats] = defaultdict(lambda: np.zeros(len(room.nodes)))
        for subject in dict.fromkeys([*groups, *sorted({*state.stalls, *incidents})]):
            if subject not in state.stalls:
                if subject not in incidents and len(state.stalls) >= MAX_STALLS:
                    continue
                state.stalls[subject] = Stall(state.stated_ms)
            stall = state.stalls[subject]
            self._note_moves(stall, started)
            if members := groups.get(subject):
                self._follow(stall, members, at_ms)
                losing = self._losing(room, members, taken)
                for model, gpus in losing.items():
                    lost = stall.lost_gpu_hours.get(model, 0) + gpus * max(passed_ms, 0) / HOUR_MS
                    stall.lost_gpu_hours[model] = lost
                self._judge(subject, stall, members, losing, at_ms)
            else:
                self._let_go(
                    subject, stall, waiting, unknown=not unread.isdisjoint(stall.sources), at_ms=at_ms
                )

    def _groups(self, room: Room, waiting: Sequence[Work], at_ms: int) -> dict[str, list[_Member]]:
        idle = self._idle(at_ms)
        causes = Causes(room, waiting, idle, self._allowed_to_idle(idle, at_ms))
        groups: dict[str, list[_Member]] = defaultdict(list)
        for work in waiting:
            why = causes.of(work)
            holder = Holder("", work.workload, work.namespace, work.team, work.workload_class)
            member = _Member(work, why, self._tuning.profile_for(why.model, (holder,)))
            if why.cause != "unknown" and member.settings.severity != "off":
                groups[clean_name(f"{why.cause}: {why.place}")].append(member)
        return groups

    def _idle(self, at_ms: int) -> set[tuple[str, str]]:
        fleet, idle = self._fleet, self._use.idle_slots(at_ms - IDLE_AFTER_MS, at_ms)
        return idle_holders(
            (name, [share.holder.run for share in gpu.shares], gpu.slot in idle)
            for name in {fleet.by_slot[slot].node for slot in idle}
            for gpu in fleet.nodes[name].gpus.values()
        )

    def _allowed_to_idle(self, idle: set[tuple[str, str]], at_ms: int) -> set[tuple[str, str]]:
        return {
            (name, share.holder.run)
            for name in {name for name, _ in idle}
            for gpu in self._fleet.nodes[name].gpus.values()
            for share in gpu.shares
            if _is_hushed(self._tuning.profile_for(gpu.model, (share.holder,)), IdleHolding.kind, at_ms)
        }

    def _note_moves(self, stall: Stall, started_keys: set[str]) -> None:
        started = stall.members.keys() & started_keys
        for key in started:
            del stall.members[key]
        if started:
            stall.moved_ms, stall.lost_gpu_hours = (stall.moved_ms[1], self.state.stated_ms), {}

    def _follow(self, stall: Stall, members: Sequence[_Member], at_ms: int) -> None:
        stall.seen_ms, step, why = self.state.stated_ms, at_ms // _EVERY_MS, members[0].why
        stall.members = {each.work.key: stall.members.get(each.work.key, stall.seen_ms) for each in members}
        sources = {
            "events" if each.work.source == "refused" or each.work.scaling else each.work.source
            for each in members
        }
        stall.sources = tuple(sorted(sources))
        stall.history = {old: counts for old, counts in stall.history.items() if old > step - _EVIDENCE_STEPS}
        stall.history[step] = float(len(members)), why.free

    def _losing(
        self, room: Room, members: Sequence[_Member], taken: dict[tuple[str, bool], Floats]
    ) -> dict[str, float]:
        """The GPUs that stand unused, as far as this work would fill them."""
        able = [each for each in members if each.why.unused is not None]
        if not able or (why := able[0].why).unused is None:
            return {}
        claimed = taken[why.resource, why.cause == "idle_gpus"]
        wanted = wanted_units([each.work for each in able], why.resource)
        lost = np.diff(np.minimum(np.maximum(why.unused - claimed, 0).cumsum(), wanted), prepend=0)
        claimed += lost
        losing: dict[str, float] = defaultdict(float)
        for number in where_true(lost > 0).tolist():
            model, gpus = self._unit_of(room.nodes[number], why.resource)
            losing[model] += gpus * float(lost[number])
        return {model: round(gpus, 6) for model, gpus in losing.items() if gpus}

    def _unit_of(self, listed: ClusterNode, resource: str) -> tuple[str, float]:
        """Its model, and how much of a GPU it is. That is 0 for a share of we don't know how many."""
        node = self._fleet.nodes.get(listed.name)
        gpus = list(node.gpus.values()) if node else []
        model = (gpus[0].model if gpus else "") or listed.gpu_model
        if profile := re.search(r"/mig-(\d)g", resource):
            return model, int(profile[1]) / _MIG_SLICES
        if listed.sharing == "none" or (
            resource == "nvidia.com/gpu" and len(listed.advertised) > 1 and listed.sharing == "mig"
        ):
            return model, 1
        return model, min(len(gpus) / listed.advertised[resource], 1)

    def _stalled_s(self, stall: Stall, member: _Member) -> float:
        """Up to the cluster's last statement, so that no hold runs out on old news."""
        since_ms = max(stall.members[member.work.key], stall.moved_ms[1], self.state.known_from_ms)
        return (self.state.stated_ms - since_ms) / 1000

    def _level(self, stall: Stall, member: _Member) -> int:
        stalled_s, settings = self._stalled_s(stall, member), member.settings
        if stalled_s >= settings.warning_after_s and _deserves_warning(member):
            return Severity.WARNING.rank
        return Severity.INFO.rank if stalled_s >= settings.hold_s else 0

    def _judge(
        self, subject: str, stall: Stall, members: Sequence[_Member], losing: dict[str, float], at_ms: int
    ) -> None:
        incident = self._book.of_kind(KIND).get(subject)
        # One that is exempt, or set to info, must not speak for one that isn't.
        lead = max(
            members,
            key=lambda each: self._level(stall, each) * (1 if _is_hushed(each.profile, KIND, at_ms) else 3),
        )
        level, (before_ms, last_ms) = self._level(stall, lead), stall.moved_ms
        moving = last_ms - before_ms <= 1000 * lead.settings.hold_s
        if incident and moving and last_ms >= to_ms(incident.opened_at):
            self._book.resolve(incident, at_ms, "recovered")
            return
        if not (incident or level):
            return
        started_ms = min(max(min(stall.members.values()), last_ms), at_ms)
        incident = incident or new_incident(self._book.cluster, KIND, subject, started_ms, at_ms)
        works = [each.work for each in members]
        incident = with_finding(incident, explain(works, lead.work, lead.why, at_ms, _evidence(stall, at_ms)))
        incident = replace(
            with_loss(_owned(incident, works), stall.lost_gpu_hours),
            severity=Severity.WARNING if level == Severity.WARNING.rank else incident.severity,
            # Free GPUs move about, and each move would be news to those who were alerted.
            nodes=incident.nodes if incident.alerted_at else lead.why.nodes,
            losing_gpus=losing,
        )
        stall.lost_gpu_hours = {}
        self._book.put(lead.profile.stamp(incident, KIND, at_ms), at_ms, affirmed=bool(level))

    def _let_go(self, subject: str, stall: Stall, waiting: Sequence[Work], unknown: bool, at_ms: int) -> None:
        incident, state = self._book.of_kind(KIND).get(subject), self.state
        usual_s = self._tuning.profile_for("", ()).settings.queue_stalled.clear_s
        clear_s = int(incident.settings.get("clear_s", usual_s)) if incident else usual_s
        still = bool(incident) and any(work.key in stall.members for work in waiting)
        if incident and (
            unknown or (still and incident.cause == "idle_gpus" and self._is_blind(incident, at_ms))
        ):
            stall.seen_ms = state.stated_ms
        if state.stated_ms - max(stall.seen_ms, state.known_from_ms) < 1000 * clear_s:
            if incident:
                self._book.put(replace(incident, losing_gpus={}), at_ms)
            return
        del state.stalls[subject]
        if incident:
            self._book.resolve(incident, at_ms, "superseded" if still else "recovered")

    def _is_blind(self, incident: Incident, at_ms: int) -> bool:
        nodes = filter(None, map(self._fleet.nodes.get, incident.nodes))
        slots = [gpu.slot for node in nodes for gpu in node.gpus.values() if gpu.shares]
        return not self._use.knows_utilization(slots, at_ms)


def _deserves_warning(member: _Member) -> bool:
    work, why, settings = member.work, member.why, member.settings
    if settings.severity in ("warning", "critical"):
        return True
    # Placeholders and scavengers are meant to wait.
    if work.gated or (work.priority or 0) < 0:
        return False
    # Every full pool has a few GPUs that nothing fits on.
    crumbs = (
        why.cause in ("fragmentation", "cpu_memory", "other")
        and why.free < settings.min_free_share * why.offered
    )
    return work.workload_class == "inference" or (why.avoidable and not crumbs)


def _is_hushed(profile: Profile, kind: str, at_ms: int) -> bool:
    exempt = any(kind in each.kinds and each.end() > to_datetime(at_ms) for each in profile.exemptions)
    return exempt or profile.section(kind).severity in ("info", "off")


def _owned(incident: Incident, works: Sequence[Work]) -> Incident:
    """It names an owner only where all of the work has the same."""

    def only(names: set[str]) -> str | None:
        return (names.pop() or None) if len(names) == 1 else None

    namespace, team = only({work.namespace for work in works}), only({work.team for work in works})
    workload = only({work.workload for work in works}) if namespace else None
    return replace(incident, namespace=namespace, workload=workload, team=team)


def _evidence(stall: Stall, at_ms: int) -> list[Series]:
    steps = range(at_ms // _EVERY_MS - _EVIDENCE_STEPS + 1, at_ms // _EVERY_MS + 1)
    return [
        Series(
            *(name, unit, to_datetime(at_ms), _EVERY_MS // 1000),
            tuple(stall.history[step][column] if step in stall.history else None for step in steps),
        )
        for column, (name, unit) in enumerate((("Waiting", "jobs"), ("Free and fitting", "GPUs")))
    ]
