"""Opens, escalates and resolves one detector's incidents: one for each run, node or pool in trouble."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from detectors.base import CLEAR, INFO, UNKNOWN, WARNING, Case, Detector, Verdicts
from detectors.baselines import Baselines
from detectors.columns import Ints
from detectors.pending import Holds, for_sparse_samples
from detectors.window import Window
from detectors.workload.memory_left_behind import MemoryLeftBehind
from schemas.clock import to_ms
from schemas.incidents import SEVERITIES, GpuRef, Incident, Resolution, Severity
from stream_jobs.pipeline.drafts import held_by, new_incident, with_finding, with_loss
from stream_jobs.pipeline.fleet import Fleet, Gpu
from stream_jobs.pipeline.holders import Holder
from stream_jobs.pipeline.incidents.grouping import MAX_GPUS_LISTED
from stream_jobs.pipeline.incidents.tracker import IncidentBook
from stream_jobs.pipeline.ledger import NODE_GONE_MS
from stream_jobs.pipeline.overrides import Tuning
from stream_jobs.pipeline.surroundings import Surroundings

_TOGETHER_MS = 120_000


class Lifecycle:
    def __init__(
        self, detector: Detector, fleet: Fleet, around: Surroundings, tuning: Tuning, book: IncidentBook
    ) -> None:
        self.detector = detector
        self.holds = Holds()
        self.by_run = detector.scope == "run"
        self._name = detector.name()
        # Two detectors may share a kind, so a subject says whose it is.
        self._prefix = f"{self._name}:"
        self._fleet = fleet
        self._around = around
        self._tuning = tuning
        self._book = book

    def step(self, window: Window, baselines: Baselines, at_ms: int, refresh: bool) -> None:
        """Look at the subjects in which something moved, or on a refresh at all that are in trouble."""
        if refresh:
            self.attach(at_ms)
        self.detector.has_suspects = bool(np.count_nonzero(self.holds.held_s))
        if (verdicts := self.detector.judge(window, self._tuning.tuned(self._name), baselines)) is None:
            return
        verdicts = for_sparse_samples(self._as_settings_say(verdicts), window.site.interval_ms)
        slots = self.holds.advance(window, verdicts)
        if refresh:
            slots = np.union1d(slots, np.flatnonzero(self.holds.level))
        if len(slots):
            moved = set(slots.tolist())
            for subject in sorted(self._subjects_of(self._fleet.by_slot[slot] for slot in moved)):
                self._review(subject, moved, window, verdicts, at_ms)

    def _as_settings_say(self, verdicts: Verdicts) -> Verdicts:
        if not self._tuning.sets_severity(self._name):
            return verdicts
        levels = np.where(self._tuning.with_severity(self._name, "off"), UNKNOWN, verdicts.levels)
        if self.detector.info_can_be_raised:
            levels[(levels == INFO) & self._tuning.with_severity(self._name, "warning", "critical")] = WARNING
        return dataclasses.replace(verdicts, levels=levels)

    def _subjects_of(self, gpus: Iterable[Gpu]) -> set[str]:
        if self.by_run:
            return {holder.run for gpu in gpus if (holder := gpu.holder)}
        return {gpu.node if self.detector.scope == "node" else self._around.pool_of(gpu) for gpu in gpus}

    def _members(self, subject: str) -> list[Gpu]:
        if self.by_run:
            return self._fleet.members(subject)
        if self.detector.scope == "node":
            gpus = list(node.gpus.values()) if (node := self._fleet.nodes.get(subject)) else []
        else:
            gpus = self._around.pool_members(subject)
        return sorted(gpus, key=lambda gpu: gpu.order)

    def _incident(self, subject: str) -> Incident | None:
        return self._book.of_kind(self.detector.kind).get(self._prefix + subject)

    def _open(self) -> list[tuple[str, Incident]]:
        incidents = sorted(self._book.of_kind(self.detector.kind).items())
        return [
            (key.removeprefix(self._prefix), each) for key, each in incidents if key.startswith(self._prefix)
        ]

    def _confirmed(self, gpus: Iterable[Gpu]) -> list[Gpu]:
        return [gpu for gpu in gpus if self.holds.level[gpu.slot] > CLEAR]

    def _review(self, subject: str, moved: set[int], window: Window, verdicts: Verdicts, at_ms: int) -> None:
        members = self._members(subject)
        confirmed = self._confirmed(members)
        suspects = [gpu for gpu in confirmed if verdicts.levels[gpu.slot] > CLEAR]
        incident = self._incident(subject)
        # An alert is about the GPUs that earned it, and not about others that are merely noted.
        if any(self.holds.level[gpu.slot] > INFO for gpu in confirmed):
            suspects = [gpu for gpu in suspects if self.holds.level[gpu.slot] > INFO]
        if suspects:
            incident = self._describe(subject, suspects, members, window, verdicts, at_ms)
        if incident is None:
            return
        touched = [gpu for gpu in members if gpu.slot in moved or self.holds.level[gpu.slot]]
        incident = self._take_loss(incident, touched)
        if not confirmed:
            adopted = verdicts.adopted is not None and any(verdicts.adopted[gpu.slot] for gpu in touched)
            self._book.resolve(incident, at_ms, "new_normal" if adopted else "recovered")
            return
        losing: dict[str, float] = defaultdict(float)
        for gpu in suspects:
            losing[gpu.model] += 0 if verdicts.losing_gpus is None else verdicts.losing_gpus[gpu.slot].item()
        incident = replace(incident, losing_gpus={model: round(n, 3) for model, n in losing.items() if n})
        if incident.link == "symptom" and incident.severity is not Severity.INFO:
            # It stays open for a while after its cause, and a blip in that time must not page.
            # Nor must the last window of the run that the cause ended with.
            suspects = [
                gpu
                for gpu in suspects
                if self.holds.grave_s[gpu.slot] >= verdicts.policy.hold_s[gpu.slot]
                and gpu.since_ms < window.previous_end_ms
            ]
        self._book.put(incident, at_ms, affirmed=bool(suspects))

    def _describe(
        self,
        subject: str,
        suspects: list[Gpu],
        members: list[Gpu],
        window: Window,
        verdicts: Verdicts,
        at_ms: int,
    ) -> Incident:
        slots, holder = np.array([gpu.slot for gpu in suspects]), self._holder(suspects)
        case = Case(
            slots,
            {gpu.slot: gpu.ref for gpu in members},
            self._leavers(subject, members, int(self.holds.since_ms[slots].min())),
            holder.job if holder else "",
            self.holds.held_s,
            self._around.notes(suspects[0].node, at_ms),
        )
        finding = verdicts.explain(case)
        culprits = case.gpus if finding.culprits is None else case.refs(finding.culprits)
        nodes = {gpu.node for gpu in culprits or case.gpus}
        severity = SEVERITIES[int(self.holds.level[slots].max()) - 1]
        if (incident := self._incident(subject)) is None:
            started_ms = min(int(self.holds.since_ms[slots].min()), finding.started_ms or at_ms)
            incident = new_incident(
                self._book.cluster, self.detector.kind, self._prefix + subject, started_ms, at_ms
            )
        elif incident.severity is not Severity.INFO or severity is Severity.INFO:
            nodes, culprits = nodes | set(incident.nodes), [*incident.gpus, *culprits]
        runs = {each.run for gpu in suspects if finding.blocks_job and (each := gpu.holder)}
        incident = replace(
            with_finding(
                held_by(incident, holder) if holder and incident.run in (None, holder.run) else incident,
                finding,
            ),
            severity=max(incident.severity, severity, key=lambda each: each.rank),
            nodes=tuple(sorted(nodes)),
            gpus=tuple(dict.fromkeys(culprits))[:MAX_GPUS_LISTED],
            blocked_gpus=sum(self._fleet.run_size(run) for run in runs),
            coverage=window.coverage(self.detector.reads(), slots),
        )
        return self._tuning.of(suspects[0]).stamp(incident, self._name, at_ms)

    def _leavers(self, run: str, members: list[Gpu], since_ms: int) -> dict[int, GpuRef]:
        nodes = dict.fromkeys(gpu.node for gpu in members) if self.by_run else ()
        return {
            gpu.slot: gpu.ref
            for name in nodes
            for gpu in self._fleet.nodes[name].gpus.values()
            if gpu.former
            and gpu.former.run == run
            and not gpu.shares
            and abs(gpu.since_ms - since_ms) <= _TOGETHER_MS
        }

    def _holder(self, suspects: list[Gpu]) -> Holder | None:
        """The one run that they belong to, if there is just one."""
        left_behind = isinstance(self.detector, MemoryLeftBehind)
        holders = {each.run: each for gpu in suspects if (each := gpu.former if left_behind else gpu.holder)}
        return next(iter(holders.values())) if len(holders) == 1 else None

    def _take_loss(self, incident: Incident, gpus: Iterable[Gpu]) -> Incident:
        hours: dict[str, float] = defaultdict(float)
        for gpu in gpus:
            hours[gpu.model] += self.holds.lost_gpu_s[gpu.slot].item() / 3600
            self.holds.lost_gpu_s[gpu.slot] = 0
        return with_loss(incident, hours)

    def release(self, gpus: list[Gpu], slots: Ints | slice, at_ms: int, reason: Resolution) -> None:
        """These GPUs are about to leave their subjects. An incident that has no others ends with them."""
        troubled = self._confirmed(gpus) if np.count_nonzero(self.holds.level[slots]) else []
        for subject in sorted(self._subjects_of(troubled)):
            if incident := self._incident(subject):
                confirmed = self._confirmed(self._members(subject))
                incident = self._take_loss(incident, confirmed)
                if {gpu.slot for gpu in confirmed} <= {gpu.slot for gpu in troubled}:
                    self._book.resolve(incident, at_ms, reason)
                else:
                    self._book.put(incident, at_ms)
        self.holds.reset(slots)
        self.detector.reset(slots)

    def brewing_nodes(self) -> set[str]:
        slots = np.flatnonzero((self.holds.grave_s > 0) & (self.holds.level <= INFO))
        return {self._fleet.by_slot[slot].node for slot in slots.tolist()}

    def settle(self, at_ms: int) -> None:
        """Bring every open incident's loss up to date."""
        for subject, incident in self._open():
            self._book.put(self._take_loss(incident, self._confirmed(self._members(subject))), at_ms)

    def attach(self, at_ms: int) -> None:
        """Tie stored incidents that our state doesn't know to their GPUs, so that only evidence ends them."""
        for subject, incident in self._open():
            members = self._members(subject)
            if members and self._tuning.with_severity(self._name, "off")[[gpu.slot for gpu in members]].all():
                self.holds.reset([gpu.slot for gpu in members])
                self._book.resolve(incident, at_ms, "superseded")
                continue
            if self._confirmed(members):
                continue
            nodes = [self._fleet.nodes.get(name) for name in incident.nodes]
            if all(node and (node.bindings is not None if self.by_run else node.gpus) for node in nodes):
                there = [gpu for gpu in members if gpu.node in incident.nodes]
                blamed = [gpu for gpu in there if any(map(gpu.ref.is_same, incident.gpus))]
                if incident.gpus and not (blamed or self.by_run) and not _is_abandoned(incident, at_ms):
                    # The inventory may not have come yet, or the GPU may be the very one that is missing.
                    continue
                slots = [gpu.slot for gpu in blamed or there]
                self.detector.recall([gpu.slot for gpu in members] if self.by_run else slots, incident)
                self.holds.level[slots] = incident.severity.rank
                self.holds.held_s[slots] = max(at_ms - to_ms(incident.started_at), 1) / 1000
                if not slots:
                    self._book.resolve(incident, at_ms, "run_ended" if self.by_run else "superseded")
            elif _is_abandoned(incident, at_ms):
                self._book.resolve(incident, at_ms, "node_removed")


def _is_abandoned(incident: Incident, at_ms: int) -> bool:
    return at_ms - to_ms(incident.updated_at) > NODE_GONE_MS
