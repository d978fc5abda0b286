"""Follows waiting work, and keeps one incident open for each reason that has stopped some of it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from detectors.arrays.columns import Floats, where_true
from detectors.arrays.state import Section, from_section, to_section
from detectors.base import Detector
from detectors.causes import Test
from detectors.cluster import Allocation, Cluster, Gpu, slurm_job_of
from detectors.events import ClusterReported, Event, ObjectChanged, TimePassed
from detectors.findings import Cleared, Finding, Firing, Owner
from detectors.scheduling.causes import IDLE_AFTER_MS, Why, idle_allocations
from detectors.scheduling.fit import Room
from detectors.scheduling.slurm import causes_in
from detectors.scheduling.wording import explain, wanted_units
from detectors.scheduling.work import Work, refusal_key, waiting_work
from detectors.settings import DetectorSettings, Profile, Seconds
from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.cluster import STALE_CLUSTER_MS, ClusterNode, FleetObject, Pod, Watcher
from schemas.gpu_models import mig_share
from schemas.incidents import Incident, Series, Severity
from schemas.text import clean_name
from schemas.vendors import is_whole_gpu, partitions_per_gpu

_EVERY_MS = 2 * MINUTE_MS
_EVIDENCE_STEPS = 30
# Names in subjects are the users' own, so there could be any number. The oldest are followed.
MAX_STALLS = 200


class QueueStalledSettings(DetectorSettings, frozen=True):
    # Longer than a cloud takes to add a GPU node.
    hold_s: Seconds = 900
    """How long nothing must start."""
    warning_after_s: Seconds = 1800
    """The same, for a `warning`."""
    clear_s: Seconds = 300
    """How long the cause must be gone."""
    min_free_share: Annotated[float, Meta(ge=0, le=1)] = 0.1
    """With less of the fitting GPUs free, `fragmentation`, `cpu_memory` and `other` stay `info`."""


class Stall(Struct):
    """The work that waits for one reason. Its times are those of the cluster's state snapshots."""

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
    reported_ms: int = 0
    # Since when the cluster's state has been reported without a gap.
    known_from_ms: int = 0
    evaluated_ms: int = 0
    stalls: dict[str, Stall] = {}
    # The keys of the work that has started since the last evaluation. A short task may be gone by then.
    started: list[str] = []


class _Member(NamedTuple):
    work: Work
    why: Why
    profile: Profile

    @property
    def settings(self) -> QueueStalledSettings:
        return self.profile.of(QueueStalledSettings)


def _blocks_work(cause: str) -> Test:
    return lambda pair: pair.symptom.cause == cause and pair.same_node()


class QueueStalled(Detector):
    kind = "queue_stalled"
    settings = QueueStalledSettings
    listens_to = (ClusterReported, ObjectChanged, TimePassed)
    noun = "work that can't start"
    causes = {
        **dict.fromkeys(("idle_holding", "imbalance"), _blocks_work("idle_gpus")),
        **dict.fromkeys(("node_silent", "gpus_unadvertised"), _blocks_work("no_fitting_node")),
    }
    precedence = 210

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.state = Queues()

    def save(self) -> Section:
        return to_section(self.state)

    def restore(self, saved: Section) -> bool:
        self.state = (found := from_section(saved, Queues)) or Queues()
        return found is not None

    def observe(self, event: Event) -> Sequence[Finding]:
        if isinstance(event, ClusterReported):
            self._note_report(event.at_ms)
        elif isinstance(event, ObjectChanged):
            self._note_change(event.before, event.after)
        elif event.at_ms // _EVERY_MS > self.state.evaluated_ms // _EVERY_MS:
            return list(filter(None, self._evaluate(event.at_ms)))
        return ()

    def _note_report(self, at_ms: int) -> None:
        state = self.state
        if at_ms - state.reported_ms > STALE_CLUSTER_MS:
            state.known_from_ms = at_ms
        state.reported_ms = max(state.reported_ms, at_ms)

    def _note_change(self, before: FleetObject | None, after: FleetObject | None) -> None:
        """Work that was deleted has not started. A controller may make it anew, to wait again."""
        if not (self.state.stalls and after):
            return
        if (before and before.state == "waiting" != after.state) or _tasks_left(after) < _tasks_left(before):
            self.state.started.append(after.key)
        elif before is None and isinstance(after, Pod):
            self.state.started.append(refusal_key(after.namespace, after.workload))

    def _evaluate(self, at_ms: int) -> Iterator[Finding | None]:
        state, incidents = self.state, self.cluster.incidents(self.kind)
        passed_ms, state.evaluated_ms = at_ms - max(state.evaluated_ms, state.known_from_ms), at_ms
        if at_ms - state.reported_ms > STALE_CLUSTER_MS:
            yield from (Finding(subject=subject, losing_gpus={}) for subject in incidents)
            return
        started, state.started = set(state.started), []
        objects = self.cluster.objects()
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
                state.stalls[subject] = Stall(state.reported_ms)
            stall = state.stalls[subject]
            self._note_moves(stall, started)
            if members := groups.get(subject):
                self._follow(stall, members, at_ms)
                losing = self._losing(room, members, taken)
                for model, gpus in losing.items():
                    lost = stall.lost_gpu_hours.get(model, 0) + gpus * max(passed_ms, 0) / HOUR_MS
                    stall.lost_gpu_hours[model] = lost
                yield self._describe_stall(subject, stall, members, losing, at_ms)
            else:
                yield self._clear_if_over(
                    subject, stall, waiting, unknown=not unread.isdisjoint(stall.sources), at_ms=at_ms
                )

    def _groups(self, room: Room, waiting: Sequence[Work], at_ms: int) -> dict[str, list[_Member]]:
        idle = self._idle(at_ms)
        causes = causes_in(room)(room, waiting, idle, self._allowed_to_idle(idle, at_ms))
        groups: dict[str, list[_Member]] = defaultdict(list)
        for work in waiting:
            why = causes.of(work)
            allocation = Allocation(
                "", work.workload, work.namespace, work.team, work.workload_class, user=work.user
            )
            member = _Member(work, why, self.cluster.overrides.profile_for(why.model, (allocation,)))
            if why.cause != "unknown" and member.settings.severity != "off":
                groups[clean_name(f"{why.cause}: {why.place}")].append(member)
        return groups

    def _idle(self, at_ms: int) -> set[tuple[str, str]]:
        idle = self.cluster.idle_slots(at_ms - IDLE_AFTER_MS, at_ms)
        return idle_allocations(
            (gpu.node, [share.allocation.run for share in gpu.shares], gpu.slot in idle)
            for gpu in self._gpus_on({self.cluster.gpu(slot).node for slot in idle})
        )

    def _gpus_on(self, names: Iterable[str]) -> list[Gpu]:
        return [gpu for node in map(self.cluster.node, names) if node for gpu in node.gpus.values()]

    def _allowed_to_idle(self, idle: set[tuple[str, str]], at_ms: int) -> set[tuple[str, str]]:
        return {
            (gpu.node, share.allocation.run)
            for gpu in self._gpus_on({name for name, _ in idle})
            for share in gpu.shares
            if _is_muted(
                self.cluster.overrides.profile_for(gpu.model, (share.allocation,), gpu.node),
                "idle_holding",
                at_ms,
            )
        }

    def _note_moves(self, stall: Stall, started_keys: set[str]) -> None:
        started = stall.members.keys() & started_keys
        for key in started:
            del stall.members[key]
        if started:
            stall.moved_ms, stall.lost_gpu_hours = (stall.moved_ms[1], self.state.reported_ms), {}

    def _follow(self, stall: Stall, members: Sequence[_Member], at_ms: int) -> None:
        stall.seen_ms, step, why = self.state.reported_ms, at_ms // _EVERY_MS, members[0].why
        stall.members = {each.work.key: stall.members.get(each.work.key, stall.seen_ms) for each in members}
        sources = {
            "events" if each.work.source == "refused" or each.work.scaling else each.work.source
            for each in members
        }
        stall.sources = tuple(sorted(sources))
        stall.history = {old: counts for old, counts in stall.history.items() if old > step - _EVIDENCE_STEPS}
        stall.history[step] = float(sum(each.work.jobs for each in members)), why.free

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
        """The GPU model, and how much of a GPU one `resource` is: 0 where the node's GPUs are unknown."""
        gpus = self._gpus_on([listed.name])
        model = (gpus[0].model if gpus else "") or listed.gpu_model
        if profile := re.search(r"/mig-(\d)g", resource):
            # Instances may in turn be time-sliced, and then more are offered than the GPUs could hold.
            at_most = len(gpus) / listed.advertised[resource] if gpus else 1
            return model, min(mig_share(model, int(profile[1])), at_most)
        if partitions := partitions_per_gpu(resource):
            return model, 1 / partitions
        if listed.sharing == "none" or (
            is_whole_gpu(resource) and len(listed.advertised) > 1 and listed.sharing == "mig"
        ):
            return model, 1
        return model, min(len(gpus) / listed.advertised[resource], 1)

    def _stalled_s(self, stall: Stall, member: _Member) -> float:
        """Up to the cluster's last state snapshot, so that no pending period ends on stale data."""
        since_ms = max(stall.members[member.work.key], stall.moved_ms[1], self.state.known_from_ms)
        return (self.state.reported_ms - since_ms) / 1000

    def _level(self, stall: Stall, member: _Member) -> int:
        stalled_s, settings = self._stalled_s(stall, member), member.settings
        if stalled_s >= settings.warning_after_s and _deserves_warning(member):
            return Severity.WARNING.rank
        return Severity.INFO.rank if stalled_s >= settings.hold_s else 0

    def _describe_stall(
        self, subject: str, stall: Stall, members: Sequence[_Member], losing: dict[str, float], at_ms: int
    ) -> Finding | None:
        incident = self.cluster.incidents(self.kind).get(subject)
        # Work that is exempt, or set to info, must not lead the incident and so mute the rest.
        lead = max(
            members,
            key=lambda each: (
                self._level(stall, each) * (1 if _is_muted(each.profile, self.kind, at_ms) else 3)
            ),
        )
        level, (before_ms, last_ms) = self._level(stall, lead), stall.moved_ms
        moving = last_ms - before_ms <= 1000 * lead.settings.hold_s
        if incident and moving and last_ms >= to_ms(max(incident.opened_at, incident.began_at)):
            return Cleared(subject=subject, resolution="recovered")
        if not (incident or level):
            return None
        works = [each.work for each in members]
        lost, stall.lost_gpu_hours = stall.lost_gpu_hours, {}
        return Firing(
            subject=subject,
            lost_gpu_hours=lost,
            losing_gpus=losing,
            explanation=explain(works, lead.work, lead.why, at_ms, _evidence(stall, at_ms)),
            severity=Severity.WARNING if level == Severity.WARNING.rank else Severity.INFO,
            profile=lead.profile,
            started_ms=min(max(min(stall.members.values()), last_ms), at_ms),
            is_present=bool(level),
            # Free GPUs move about, and each move would be news to those who were alerted.
            nodes=None if incident and incident.alerted_at else lead.why.nodes,
            owner=_owner(works),
        )

    def _clear_if_over(
        self, subject: str, stall: Stall, waiting: Sequence[Work], unknown: bool, at_ms: int
    ) -> Finding:
        incident, state = self.cluster.incidents(self.kind).get(subject), self.state
        default_s = self.cluster.overrides.profile_for("", ()).of(QueueStalledSettings).clear_s
        clear_s = int(incident.settings.get("clear_s", default_s)) if incident else default_s
        still = bool(incident) and any(work.key in stall.members for work in waiting)
        if incident and (
            unknown or (still and incident.cause == "idle_gpus" and self._is_blind(incident, at_ms))
        ):
            stall.seen_ms = state.reported_ms
        if state.reported_ms - max(stall.seen_ms, state.known_from_ms) < 1000 * clear_s:
            return Finding(subject=subject, losing_gpus={})
        del state.stalls[subject]
        return Cleared(subject=subject, resolution="superseded" if still else "recovered")

    def _is_blind(self, incident: Incident, at_ms: int) -> bool:
        slots = [gpu.slot for gpu in self._gpus_on(incident.nodes) if gpu.shares]
        return not self.cluster.knows_utilization(slots, at_ms)


def _tasks_left(found: FleetObject | None) -> int:
    """A Slurm array goes on waiting while its tasks start."""
    return found.slurm.tasks_left if isinstance(found, Pod) and found.slurm else 0


def _deserves_warning(member: _Member) -> bool:
    work, why, settings = member.work, member.why, member.settings
    if settings.severity in ("warning", "critical"):
        return True
    # Placeholders and scavengers are meant to wait.
    if work.gated or (work.priority or 0) < 0:
        return False
    # Every full pool has a few GPUs that nothing fits on.
    is_remainder = (
        why.cause in ("fragmentation", "cpu_memory", "other")
        and why.free < settings.min_free_share * why.offered
    )
    return work.workload_class == "inference" or (why.avoidable and not is_remainder)


def _is_muted(profile: Profile, kind: str, at_ms: int) -> bool:
    return bool(profile.exemptions_from(kind, at_ms)) or profile.sections[kind].severity in ("info", "off")


def _owner(works: Sequence[Work]) -> Owner:
    """It names an owner only where all of the work has the same."""

    def only(names: set[str]) -> str | None:
        return (names.pop() or None) if len(names) == 1 else None

    namespace, team = only({work.namespace for work in works}), only({work.team for work in works})
    workload = only({work.workload for work in works}) if namespace else None
    return Owner(
        workload=workload,
        namespace=namespace,
        team=team,
        user=only({work.user for work in works}),
        pods=tuple(pod for work in works for pod in work.pods) if namespace else (),
        slurm_job=slurm_job_of(works[0].name) if len(works) == 1 else None,
    )


def _evidence(stall: Stall, at_ms: int) -> list[Series]:
    steps = range(at_ms // _EVERY_MS - _EVIDENCE_STEPS + 1, at_ms // _EVERY_MS + 1)
    return [
        Series(
            *(name, unit, to_datetime(at_ms), _EVERY_MS // 1000),
            tuple(stall.history[step][column] if step in stall.history else None for step in steps),
        )
        for column, (name, unit) in enumerate((("Waiting", "jobs"), ("Free and fitting", "GPUs")))
    ]
