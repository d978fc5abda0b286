"""Opens, escalates, links and resolves one detector's incidents: one for each run in trouble."""

from collections import defaultdict
from collections.abc import Iterable
from math import isfinite

import numpy as np
from msgspec.structs import replace

from detectors import xid
from detectors.base import CLEAR, Case, Detector, Verdicts
from detectors.window import Window
from schemas.clock import to_ms
from schemas.incidents import SEVERITIES, Incident, Resolution, Severity
from stream_jobs.pipeline.book import IncidentBook, held_by, new_incident, with_loss
from stream_jobs.pipeline.fleet import Fleet, Gpu
from stream_jobs.pipeline.holds import Holds
from stream_jobs.pipeline.ledger import NODE_GONE_MS

# For each kind, the open incidents of the same run that would explain it.
_CAUSES = {
    "imbalance": (xid.KIND, "throttling"),
    "idle_holding": (xid.KIND, "imbalance"),
}


class Lifecycle:
    def __init__(self, detector: Detector, fleet: Fleet, book: IncidentBook) -> None:
        self.detector = detector
        self.holds = Holds(detector.policy)
        self._kind = detector.kind
        self._fleet = fleet
        self._book = book

    def step(self, window: Window, verdicts: Verdicts, at_ms: int, refresh: bool) -> None:
        """Look at the runs in which something moved, or on a refresh at all that are in trouble."""
        if refresh:
            self.attach(at_ms)
        slots = self.holds.advance(window, verdicts)
        if refresh:
            slots = np.union1d(slots, np.flatnonzero(self.holds.level))
        moved = set(slots.tolist())
        for run in sorted(self._runs_of(moved)):
            self._review(run, moved, verdicts, at_ms)

    def _runs_of(self, slots: Iterable[int]) -> set[str]:
        return {holder.run for slot in slots if (holder := self._fleet.by_slot[slot].holder)}

    def _confirmed(self, gpus: Iterable[Gpu]) -> list[Gpu]:
        return [gpu for gpu in gpus if self.holds.level[gpu.slot] > CLEAR]

    def _review(self, run: str, moved: set[int], verdicts: Verdicts, at_ms: int) -> None:
        members = self._fleet.members(run)
        confirmed = self._confirmed(members)
        suspects = [gpu for gpu in confirmed if verdicts.levels[gpu.slot] > CLEAR]
        incident = self._book.of_kind(self._kind).get(run)
        if suspects:
            incident = self._describe(incident, suspects, members, verdicts, at_ms)
        if incident is None:
            return
        incident = self._take_loss(
            incident, [gpu for gpu in members if gpu.slot in moved or self.holds.level[gpu.slot]]
        )
        if not confirmed:
            self._book.resolve(incident, at_ms, "recovered")
            return
        losing: dict[str, float] = defaultdict(float)
        for gpu in suspects:
            losing[gpu.model] += verdicts.losing_gpus[gpu.slot].item()
        self._book.put(replace(incident, losing_gpus={m: round(n, 3) for m, n in losing.items() if n}), at_ms)

    def _describe(
        self,
        incident: Incident | None,
        suspects: list[Gpu],
        members: list[Gpu],
        verdicts: Verdicts,
        at_ms: int,
    ) -> Incident:
        holder = suspects[0].holder
        assert holder is not None
        slots = np.array([gpu.slot for gpu in suspects])
        refs = [gpu.ref for gpu in suspects]
        held_s = float(self.holds.held_s[slots].max())
        finding = verdicts.explain(
            Case(slots, refs, np.array([gpu.slot for gpu in members]), holder.job, held_s)
        )
        if incident is None:
            started_ms = min(int(self.holds.since_ms[slots].min()), finding.started_ms or at_ms)
            incident = new_incident(self._book.cluster, self._kind, holder.run, started_ms, at_ms)
        incident = replace(
            held_by(incident, holder),
            severity=SEVERITIES[max(incident.severity.rank, int(self.holds.level[slots].max())) - 1],
            nodes=tuple(sorted({*incident.nodes, *(gpu.node for gpu in suspects)})),
            gpus=tuple(dict.fromkeys([*incident.gpus, *(refs if finding.names_culprit else ())])),
            summary=finding.summary,
            action=finding.action,
            blame=finding.blame,
            cause=finding.cause,
            facts={name: round(float(value), 1) for name, value in finding.facts.items() if isfinite(value)},
            evidence=tuple(finding.evidence),
        )
        # People who have been alerted must also hear of the end, so an alert never becomes a symptom.
        return incident if incident.alerted_at else replace(incident, caused_by=self._cause_of(incident))

    def _cause_of(self, symptom: Incident) -> str | None:
        for kind in _CAUSES.get(self._kind, ()):
            if kind == xid.KIND:
                faults = self._book.of_kind(kind).values()
                causes = [
                    fault
                    for fault in faults
                    if fault.run == symptom.run and fault.severity is Severity.CRITICAL
                ]
            else:
                cause = self._book.of_kind(kind).get(symptom.subject)
                # Imbalance explains the idleness of the GPUs that it names, not of a whole job.
                covers = cause and (kind != "imbalance" or set(symptom.gpus) <= set(cause.gpus))
                causes = [cause] if cause and covers and cause.severity is not Severity.INFO else []
            if causes:
                return min(cause.caused_by or cause.id for cause in causes)
        return None

    def _take_loss(self, incident: Incident, gpus: Iterable[Gpu]) -> Incident:
        hours: dict[str, float] = defaultdict(float)
        for gpu in gpus:
            hours[gpu.model] += self.holds.lost_gpu_s[gpu.slot].item() / 3600
            self.holds.lost_gpu_s[gpu.slot] = 0
        return with_loss(incident, hours)

    def release(self, gpus: list[Gpu], at_ms: int, reason: Resolution) -> None:
        """These GPUs are about to leave their runs. An incident that has no others ends with them."""
        leaving = {gpu.slot for gpu in gpus}
        for run in sorted(self._runs_of(gpu.slot for gpu in self._confirmed(gpus))):
            if incident := self._book.of_kind(self._kind).get(run):
                confirmed = self._confirmed(self._fleet.members(run))
                incident = self._take_loss(incident, confirmed)
                if all(gpu.slot in leaving for gpu in confirmed):
                    self._book.resolve(incident, at_ms, reason)
                else:
                    self._book.put(incident, at_ms)
        self.holds.reset(list(leaving))

    def settle(self, at_ms: int) -> None:
        """Bring every open incident's loss up to date."""
        for run, incident in sorted(self._book.of_kind(self._kind).items()):
            self._book.put(self._take_loss(incident, self._confirmed(self._fleet.members(run))), at_ms)

    def attach(self, at_ms: int) -> None:
        """Tie stored incidents that our state doesn't know to their GPUs, so that only evidence ends them."""
        for run, incident in sorted(self._book.of_kind(self._kind).items()):
            members = self._fleet.members(run)
            if self._confirmed(members):
                continue
            nodes = [self._fleet.nodes.get(name) for name in incident.nodes]
            if all(node and node.bindings is not None for node in nodes):
                there = [gpu for gpu in members if gpu.node in incident.nodes]
                slots = [gpu.slot for gpu in [gpu for gpu in there if gpu.ref in incident.gpus] or there]
                self.holds.level[slots] = incident.severity.rank
                self.holds.held_s[slots] = max(at_ms - to_ms(incident.started_at), 1) / 1000
                if not slots:
                    self._book.resolve(incident, at_ms, "run_ended")
            elif at_ms - to_ms(incident.updated_at) > NODE_GONE_MS:
                self._book.resolve(incident, at_ms, "node_removed")
