"""Answers the detectors' questions about the cluster, from the pipeline's several parts."""

from collections.abc import Mapping, Set

from detectors.cluster import NodeNotes
from schemas.cluster import FleetObject, Problem
from schemas.incidents import Incident
from stream_jobs.pipeline.accounting.usage import UsageTracker
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.fleet.state import Gpu, Node
from stream_jobs.pipeline.incidents.index import Index
from stream_jobs.pipeline.overrides import Overrides


class DetectorContext:
    def __init__(self, model: ClusterModel, usage: UsageTracker, overrides: Overrides, index: Index) -> None:
        self.baselines = model.fleet.baselines
        self.overrides = overrides
        # The subjects whose mutes have just been lifted, by kind.
        self.unmuted: Mapping[str, Set[str]] = {}
        self._fleet, self._cluster_cache, self._status_tracker = model.fleet, model.cache, model.status
        self._replicas = model.replicas
        self._usage = usage
        self._index = index

    def node(self, name: str) -> Node | None:
        return self._fleet.nodes.get(name)

    def gpu(self, slot: int) -> Gpu:
        return self._fleet.by_slot[slot]

    def baseline_of(self, slot: int) -> int:
        return int(self._fleet.placement.baseline[slot])

    def run_members(self, run: str) -> list[Gpu]:
        return self._fleet.members(run)

    def run_size(self, run: str) -> int:
        return self._fleet.run_size(run)

    def replica_leader(self, run: str) -> str:
        return self._replicas.leader_of(run)

    def replica_members(self, leader: str) -> list[Gpu]:
        return self._replicas.members(leader)

    def pool_of(self, slot: int) -> str:
        return self._status_tracker.pool_of(self.gpu(slot))

    def pool_members(self, pool: str) -> list[Gpu]:
        return self._status_tracker.pool_members(pool)

    def problems(self, node: str) -> tuple[Problem, ...]:
        return self._cluster_cache.problems(node)

    def notes(self, node: str, now_ms: int) -> NodeNotes:
        return self._status_tracker.notes(node, now_ms)

    def objects(self) -> list[FleetObject]:
        return self._cluster_cache.all()

    def idle_slots(self, since_ms: int, at_ms: int) -> set[int]:
        return self._usage.idle_slots(since_ms, at_ms)

    def knows_utilization(self, slots: list[int], at_ms: int) -> bool:
        return self._usage.knows_utilization(slots, at_ms)

    def incidents(self, kind: str) -> Mapping[str, Incident]:
        return self._index.firing(kind)

    def incidents_on(self, kind: str, node: str) -> list[Incident]:
        return self._index.firing_on(kind, node)

    def unmuted_subjects(self, kind: str) -> Set[str]:
        return self.unmuted.get(kind, frozenset())
