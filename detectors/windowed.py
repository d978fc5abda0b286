"""The base class of window detectors: verdicts that outlast their pending period become findings."""

import dataclasses
import zlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints
from detectors.arrays.state import Section, nest, unnest
from detectors.base import Detector
from detectors.baselines.table import Baselines
from detectors.cluster import Allocation, Cluster, Gpu, GpuSettings, find_gpu, is_replaced
from detectors.events import REFRESH_S, Event, Finished, GpusReleased, NodeRemoved, Resumed, WindowClosed
from detectors.findings import MAX_FAULTS, Cleared, Explanation, Finding, Firing, GpuFault, owner_of
from detectors.pending import Pending, for_sparse_samples
from detectors.settings import Profile
from detectors.verdicts import CLEAR, INFO, UNKNOWN, WARNING, Case, Verdicts
from detectors.window import Window
from schemas.clock import to_ms
from schemas.events import NODE_GONE_MS
from schemas.incidents import SEVERITIES, GpuRef, Incident, Resolution, Severity
from schemas.vendors import vendor_of

_TOGETHER_MS = 120_000


class WindowDetector(Detector):
    listens_to: ClassVar[tuple[type[Event], ...]] = (
        WindowClosed,
        GpusReleased,
        NodeRemoved,
        Resumed,
        Finished,
    )
    # The subject of one incident. A run's detector forgets all that it knew of a GPU that is reallocated.
    scope: ClassVar[Literal["run", "node", "pool"]] = "run"
    # What has an entry of its own in the incident's `faults`.
    faults_by: ClassVar[Literal["gpu", "node", None]] = None
    also_reads: ClassVar[tuple[str, ...]] = ()
    # Whether a severity in the settings also applies to what would otherwise stay at `info`.
    info_can_be_raised: ClassVar[bool] = False
    # It is evaluated at multiples of this, by the log's time, and only `follow`s the windows between.
    every_s: ClassVar[int] = 0
    # For slow trouble that a fleet has much of: an incident at `info` is refreshed once in so many times.
    refreshes_apart: ClassVar[int] = 1
    # Whether it learns baselines. Others read those, so it is evaluated even where it is turned off.
    learns: ClassVar[bool] = False

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._pending = Pending()
        # The last window's verdicts, which goodput reads. None if it gave none.
        self.verdicts: Verdicts | None = None
        # Two detectors may share a kind, so a subject says whose it is.
        self._prefix = f"{self.name()}:"
        self._section = self.section()
        self._is_wanted = self.learns or not cluster.overrides.is_off_everywhere(self._section)

    @classmethod
    def lists_faults(cls, incident: Incident) -> bool:
        return cls.faults_by is not None

    def has_inputs(self, window: Window) -> bool:
        """A window in which no GPU has what it `needs` is skipped, which leaves all of them unknown."""
        return not any(map(window.readings.metrics.isdisjoint, self.needs))

    def follow(self, window: Window) -> None:
        """Takes what it needs from each window, where `every_s` keeps `evaluate` from seeing them all."""

    def _takes_turn(self, window: Window) -> bool:
        """Whether this window is to be evaluated."""
        if not (self._is_wanted and self.has_inputs(window)):
            return False
        if not self.every_s:
            return True
        self.follow(window)
        return window.ends_period(self.every_s)

    @abstractmethod
    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        """Evaluate every GPU, then learn from those that look healthy. None leaves all of them unknown."""

    def recall(self, slots: list[int], incident: Incident) -> None:
        """After a cold start, rebuilds from an open incident the state that keeps it firing."""

    def is_outdated(self, incident: Incident) -> bool:
        """Whether an open incident was found under settings that gave it another meaning."""
        return False

    def is_quiet(self, suspect: Bools) -> bool:
        """No verdict could change anything, as in most windows, so `evaluate` may stop after learning."""
        return self.is_calm() and not np.count_nonzero(suspect)

    def is_calm(self) -> bool:
        """Whether no GPU is in its pending period or firing, as of the last window."""
        return not np.count_nonzero(self._pending.suspected_s)

    def is_suspected(self) -> Bools:
        """The GPUs that are in their pending period or firing, as of the last window."""
        return self._pending.suspected_s > 0

    def is_firing(self) -> Bools:
        return self._pending.level > CLEAR

    def is_seriously_suspected(self) -> Bools:
        """The GPUs that are pending or firing at `warning` or above."""
        return (self._pending.serious_s > 0) | self.is_alerting()

    def is_alerting(self) -> Bools:
        return self._pending.level > INFO

    def suspected_since_ms(self) -> Ints:
        return self._pending.since_ms

    def subject_of(self, gpu: Gpu) -> str | None:
        if self.scope == "run":
            return allocation.run if (allocation := gpu.allocation) else None
        return gpu.node if self.scope == "node" else self.cluster.pool_of(gpu.slot)

    def members(self, subject: str) -> Sequence[Gpu]:
        if self.scope == "run":
            return self.cluster.run_members(subject)
        if self.scope == "pool":
            return sorted(self.cluster.pool_members(subject), key=lambda gpu: gpu.order)
        node = self.cluster.node(subject)
        return sorted(node.gpus.values(), key=lambda gpu: gpu.order) if node else []

    def blamed_allocation(self, gpu: Gpu) -> Allocation | None:
        return gpu.allocation

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        self._pending.grow(capacity)

    def save(self) -> Section:
        return {**super().save(), **nest("pending", self._pending.save())}

    def restore(self, saved: Section) -> bool:
        """With nothing firing, its open incidents are attached anew, which lets it recall them."""
        pending = unnest("pending", saved)
        return self._pending.fits(pending) and super().restore(saved) and self._pending.restore(pending)

    def pending_nodes(self) -> set[str]:
        slots = np.flatnonzero((self._pending.serious_s > 0) & (self._pending.level <= INFO))
        return {self.cluster.gpu(slot).node for slot in slots.tolist()}

    def has_lost_subject(self, incident: Incident) -> bool:
        return not self.members(incident.subject.removeprefix(self._prefix))

    def observe(self, event: Event) -> Sequence[Finding]:
        if isinstance(event, WindowClosed):
            ended = self._attach(event.at_ms) if event.refresh else []
            return ended + self._on_window(event)
        match event:
            case GpusReleased() if self.scope == "run" or event.reason != "run_ended":
                return self._release(event)
            case NodeRemoved() if self.scope == "node":
                open_there = self.cluster.incidents_on(self.kind, event.node.name)
                own = (each.subject for each in open_there if each.subject.startswith(self._prefix))
                return [Cleared(subject=subject, resolution="node_removed") for subject in own]
            case Resumed():
                return self._attach(event.at_ms)
            case Finished():
                return [
                    Finding(subject=each.subject, lost_gpu_hours=self._take_loss(self.members(subject)))
                    for subject, each in self._open()
                ]
        return ()

    def _on_window(self, event: WindowClosed) -> list[Finding]:
        """Looks at the subjects in which something moved, or on a refresh at all that are in trouble."""
        cluster, window = self.cluster, event.window
        self.verdicts = None
        if not self._takes_turn(window):
            return []
        verdicts = self.evaluate(window, cluster.overrides.settings_by_gpu(self._section), cluster.baselines)
        if verdicts is None:
            return []
        verdicts = for_sparse_samples(self._with_severity_settings(verdicts), window.node_status.interval_ms)
        self.verdicts = verdicts
        moved = set(self._pending.advance(window, verdicts).tolist())
        if event.refresh:
            moved.update(self._to_refresh(event))
        subjects = self._subjects_of(map(cluster.gpu, moved))
        unmuted = cluster.unmuted_subjects(self.kind)
        subjects.update(each.removeprefix(self._prefix) for each in unmuted if each.startswith(self._prefix))
        if not subjects:
            return []
        lasted_s = (window.end_ms - self._pending.since_ms) / 1000
        found = (self._review(subject, moved, verdicts, event, lasted_s) for subject in sorted(subjects))
        return list(filter(None, found))

    def _to_refresh(self, event: WindowClosed) -> Iterator[int]:
        """The slots of the subjects whose turn it is. They take turns, so that no window has all the work."""
        levels, period_s = self._pending.level, self.refreshes_apart * REFRESH_S
        for slot in np.flatnonzero(levels).tolist():
            if self.refreshes_apart > 1 and levels[slot] == INFO and not event.is_last:
                turn = zlib.crc32((self.subject_of(self.cluster.gpu(slot)) or "").encode())
                if not event.window.ends_period(period_s, turn * REFRESH_S):
                    continue
            yield slot

    def _with_severity_settings(self, verdicts: Verdicts) -> Verdicts:
        overrides, section = self.cluster.overrides, self._section
        if not overrides.sets_severity(section):
            return verdicts
        levels = np.where(overrides.with_severity(section, "off"), UNKNOWN, verdicts.levels)
        if self.info_can_be_raised:
            levels[(levels == INFO) & overrides.with_severity(section, "warning", "critical")] = WARNING
        return dataclasses.replace(verdicts, levels=levels)

    def _subjects_of(self, gpus: Iterable[Gpu]) -> set[str]:
        return {subject for gpu in gpus if (subject := self.subject_of(gpu)) is not None}

    def _incident(self, subject: str) -> Incident | None:
        return self.cluster.incidents(self.kind).get(self._prefix + subject)

    def _open(self) -> list[tuple[str, Incident]]:
        incidents = sorted(self.cluster.incidents(self.kind).items())
        return [
            (key.removeprefix(self._prefix), each) for key, each in incidents if key.startswith(self._prefix)
        ]

    def _firing(self, gpus: Iterable[Gpu]) -> list[Gpu]:
        return [gpu for gpu in gpus if self._pending.level[gpu.slot] > CLEAR]

    def _missing(self, incident: Incident | None) -> list[GpuRef]:
        """The incident's faulty GPUs that the node no longer lists, which is no evidence of their health."""
        if not (incident and self.breaks_gpus and (node := self.cluster.node(incident.nodes[0]))):
            return []
        return [ref for ref in incident.faulty_gpus if not (find_gpu(node, ref) or is_replaced(node, ref))]

    def _review(
        self, subject: str, moved: set[int], verdicts: Verdicts, event: WindowClosed, lasted_s: Floats
    ) -> Finding | None:
        pending, members, incident = self._pending, self.members(subject), self._incident(subject)
        firing = self._firing(members)
        suspects = [gpu for gpu in firing if verdicts.levels[gpu.slot] > CLEAR]
        # An alert is about the GPUs that earned it, and not about others that are merely noted.
        if any(pending.level[gpu.slot] > INFO for gpu in firing):
            suspects = [gpu for gpu in suspects if pending.level[gpu.slot] > INFO]
        if not (suspects or incident):
            return None
        touched = [gpu for gpu in members if gpu.slot in moved or pending.level[gpu.slot]]
        key, lost = self._prefix + subject, self._take_loss(touched)
        if not (firing or self._missing(incident)):
            if not touched:
                return None
            resolution = verdicts.resolution([gpu.slot for gpu in touched])
            return Cleared(subject=key, lost_gpu_hours=lost, resolution=resolution)
        losing: dict[str, float] = defaultdict(float)
        for gpu in suspects:
            losing[gpu.model] += 0 if verdicts.losing_gpus is None else verdicts.losing_gpus[gpu.slot].item()
        figures = Finding(
            subject=key,
            lost_gpu_hours=lost,
            losing_gpus={model: round(gpus, 3) for model, gpus in losing.items() if gpus},
            recovered=[gpu.ref for gpu in touched if not pending.level[gpu.slot]],
        )
        # A GPU that shows another cause just now stays as it was described, until that cause has lasted.
        if (causes := verdicts.causes) is not None:
            suspects = [gpu for gpu in suspects if causes[gpu.slot] == pending.cause[gpu.slot]]
        # After a cold start, samples may come before the inventory that says which GPU is which.
        was_named = incident and any(gpu.is_named for gpu in incident.gpus)
        if not suspects or (was_named and not all(gpu.ref.is_named for gpu in suspects)):
            return figures
        return self._describe(figures, suspects, members, incident, verdicts, event, lasted_s)

    def _describe(
        self,
        figures: Finding,
        suspects: list[Gpu],
        members: Sequence[Gpu],
        incident: Incident | None,
        verdicts: Verdicts,
        event: WindowClosed,
        lasted_s: Floats,
    ) -> Firing:
        cluster, pending, window = self.cluster, self._pending, event.window
        slots, allocation = np.array([gpu.slot for gpu in suspects]), self._only_allocation(suspects)
        case = Case(
            slots,
            {gpu.slot: gpu.ref for gpu in members},
            self._released(members, int(pending.since_ms[slots].min())),
            allocation.job if allocation else "",
            pending.suspected_s,
            lasted_s,
            pending.sums,
            cluster.notes(suspects[0].node, event.at_ms),
            vendor_of(suspects[0].model),
        )
        explanation = verdicts.explain(case)
        culprits = case.gpus if explanation.culprits is None else case.refs(explanation.culprits)
        runs = {each.run for gpu in suspects if explanation.blocks_job and (each := gpu.allocation)}
        is_present = True
        if incident and incident.link == "symptom" and incident.severity is not Severity.INFO:
            # A symptom stays open for a while after its cause, and a blip in that time must not page.
            # Nor must the last window of the run that the cause ended with.
            is_present = any(
                pending.serious_s[gpu.slot] >= verdicts.policy.hold_s[gpu.slot]
                and gpu.since_ms < window.previous_end_ms
                for gpu in suspects
            )
        whole = self._fault(suspects, explanation)
        node, faults = cluster.node(suspects[0].node), self._faults(whole, suspects, case, verdicts)
        if incident and window.node_status.closed[slots[0]]:
            # What runs on a cordoned node is most likely a diagnosis, and no new victim.
            faults = [each._replace(owner=None) for each in faults]
        if all(each.gpu for each in faults) and len(suspects) == len(self._firing(members)):
            figures = dataclasses.replace(figures, recovered=[*figures.recovered, None])
        return Firing(
            **vars(figures),
            explanation=explanation,
            severity=whole.severity,
            profile=self._profile(suspects[0]),
            started_ms=whole.started_ms,
            is_present=is_present,
            nodes=[gpu.node for gpu in culprits or case.gpus],
            gpus=culprits,
            accumulates=True,
            faults=faults,
            owner=whole.owner
            if allocation and (not incident or incident.run in (None, allocation.run))
            else None,
            blocked_gpus=sum(map(cluster.run_size, runs)),
            coverage=window.coverage(
                (*(name for any_of in self.needs for name in any_of), *self.also_reads), slots
            ),
            boot_id=node.boot_id if node and self.scope == "node" else None,
        )

    def _profile(self, gpu: Gpu) -> Profile:
        """A workload's overrides also hold for what it has left on a GPU that is free."""
        blamed, overrides = self.blamed_allocation(gpu), self.cluster.overrides
        if blamed and not gpu.shares:
            return overrides.profile_for(gpu.model, (blamed,), gpu.node)
        return overrides.of(gpu)

    def _faults(self, whole: GpuFault, suspects: list[Gpu], case: Case, verdicts: Verdicts) -> list[GpuFault]:
        if self.faults_by != "gpu":
            return [whole._replace(gpu=None)] if self.faults_by else []
        if len(suspects) == 1:
            return [whole]
        faults = []
        for gpu in suspects[:MAX_FAULTS]:
            allocation = self.blamed_allocation(gpu)
            alone = dataclasses.replace(
                case, slots=np.array([gpu.slot]), job=allocation.job if allocation else ""
            )
            faults.append(self._fault([gpu], verdicts.explain(alone)))
        return faults

    def _fault(self, gpus: list[Gpu], explanation: Explanation) -> GpuFault:
        slots = [gpu.slot for gpu in gpus]
        blames_nobody = explanation.culprits is not None and not len(explanation.culprits)
        since_ms = int(self._pending.since_ms[slots].min())
        return GpuFault(
            gpus[0].node,
            None if blames_nobody or not gpus[0].ref.is_named else gpus[0].ref,
            SEVERITIES[int(self._pending.level[slots].max()) - 1],
            explanation,
            min(since_ms, explanation.started_ms or since_ms),
            owner_of(self._only_allocation(gpus)),
        )

    def _released(self, members: Sequence[Gpu], since_ms: int) -> dict[int, GpuRef]:
        if self.scope != "run":
            return {}
        run = self.subject_of(members[0])
        return {
            gpu.slot: gpu.ref
            for node in filter(None, map(self.cluster.node, dict.fromkeys(gpu.node for gpu in members)))
            for gpu in node.gpus.values()
            if gpu.former
            and gpu.former.run == run
            and not gpu.shares
            and abs(gpu.since_ms - since_ms) <= _TOGETHER_MS
        }

    def _only_allocation(self, gpus: list[Gpu]) -> Allocation | None:
        allocations = {each.run: each for gpu in gpus if (each := self.blamed_allocation(gpu))}
        return next(iter(allocations.values())) if len(allocations) == 1 else None

    def take_loss_of(self, incident: Incident) -> dict[str, float]:
        """By model, the GPU-hours that the incident has lost since its last finding."""
        return self._take_loss(self._firing(self.members(incident.subject.removeprefix(self._prefix))))

    def _take_loss(self, gpus: Iterable[Gpu]) -> dict[str, float]:
        hours: dict[str, float] = defaultdict(float)
        for gpu in gpus:
            hours[gpu.model] += self._pending.lost_gpu_s[gpu.slot].item() / 3600
            self._pending.lost_gpu_s[gpu.slot] = 0
        return hours

    def _release(self, event: GpusReleased) -> list[Finding]:
        """An incident that has no other GPUs ends with these."""
        leaving = self._firing(event.gpus) if np.count_nonzero(self._pending.level[event.slots]) else []
        findings: list[Finding] = []
        for subject in sorted(self._subjects_of(leaving)):
            if (incident := self._incident(subject)) is None:
                continue
            firing = self._firing(self.members(subject))
            key, lost = incident.subject, self._take_loss(firing)
            others = {gpu.slot for gpu in firing} - {gpu.slot for gpu in leaving}
            if event.reason is None and self.breaks_gpus:
                findings.append(Finding(subject=key, lost_gpu_hours=lost, losing_gpus=None if others else {}))
            elif others or (event.reason == "replaced" and self._missing(incident)):
                findings.append(
                    Finding(subject=key, lost_gpu_hours=lost, recovered=[gpu.ref for gpu in leaving])
                )
            else:
                findings.append(
                    Cleared(subject=key, lost_gpu_hours=lost, resolution=event.reason or "superseded")
                )
        self._pending.reset(event.slots)
        self.reset(event.slots)
        return findings

    def _attach(self, at_ms: int) -> list[Finding]:
        ended = ((each.subject, self._attach_one(subject, each, at_ms)) for subject, each in self._open())
        return [Cleared(subject=key, resolution=resolution) for key, resolution in ended if resolution]

    def _attach_one(self, subject: str, incident: Incident, at_ms: int) -> Resolution | None:
        """Ties an incident that our state doesn't know to its GPUs, so that only evidence ends it."""
        members, pending, by_run = self.members(subject), self._pending, self.scope == "run"
        all_slots = [gpu.slot for gpu in members]
        is_off = members and self.cluster.overrides.with_severity(self._section, "off")[all_slots].all()
        if is_off or self.is_outdated(incident):
            pending.reset(all_slots)
            return "superseded"
        if self._firing(members):
            return None
        is_abandoned = at_ms - to_ms(incident.updated_at) > NODE_GONE_MS
        nodes = [node for node in map(self.cluster.node, incident.nodes) if node]
        if len(nodes) < len(incident.nodes) or not all(
            node.bindings is not None if by_run else node.gpus for node in nodes
        ):
            return "node_removed" if is_abandoned else None
        there, faulty = [gpu for gpu in members if gpu.node in incident.nodes], incident.faulty_gpus
        blamed = [gpu for gpu in there if any(map(gpu.ref.is_same, faulty))]
        if faulty and not (blamed or by_run):
            if all(any(is_replaced(node, ref) for node in nodes) for ref in faulty):
                return "replaced"
            # The inventory may not have come yet, or the GPU may be the very one that is missing.
            if self._missing(incident) or not is_abandoned:
                return None
        slots = [gpu.slot for gpu in blamed or there]
        self.recall(all_slots if by_run else slots, incident)
        pending.level[slots] = incident.severity.rank
        pending.since_ms[slots] = to_ms(incident.began_at)
        pending.suspected_s[slots] = max(at_ms - to_ms(incident.began_at), 1) / 1000
        reported_s = ((incident.last_seen_at or incident.updated_at) - incident.began_at).total_seconds()
        pending.sums.recall(slots, incident.facts, max(reported_s, 0))
        return None if slots else "run_ended" if by_run else "superseded"
