"""Reports what the log says of each node whenever that changes. The store builds nodes' states from this."""

from collections.abc import Iterable

from detectors.hardware.unseen_repairs import ends_with_work
from schemas.cluster import CORDONED, ClusterNode
from schemas.incidents import Severity
from schemas.nodes import NodeObserved, Observation, ObservedFault
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.incidents.correlation import is_drill
from stream_jobs.pipeline.incidents.faults import serious_on
from stream_jobs.pipeline.incidents.index import Index


class NodeObserver:
    """Not in the snapshot: a new owner reports each node once more, and the store passes over repeats."""

    def __init__(self, model: ClusterModel, index: Index) -> None:
        self._fleet, self._cache, self._index = model.fleet, model.cache, index
        self.changed: set[str] = set()
        for source in (self._fleet, self._cache, index):
            source.change_sets.append(self.changed)
        self._reported: dict[str, Observation] = {}
        self._pending: list[NodeObserved] = []

    def reset(self) -> None:
        self._reported, self._pending = {}, []
        self.changed.update(self._fleet.nodes)

    def observe(self, at_ms: int) -> None:
        for name in sorted(self.changed):
            listed = self._cache.node(name)
            observation = self._observation(name, listed)
            if observation is None:
                # A removal may be the first that a new owner hears of a node.
                self._reported.pop(name, None)
                self._pending.append(NodeObserved(name, at_ms, None))
            elif observation != self._reported.get(name):
                self._reported[name] = observation
                closed_ms = listed.closing.at_ms if listed and listed.closing else 0
                self._pending.append(NodeObserved(name, at_ms, observation, closed_ms))
        self.changed.clear()

    def take(self) -> list[NodeObserved]:
        pending, self._pending = self._pending, []
        return pending

    def _observation(self, name: str, listed: ClusterNode | None) -> Observation | None:
        node, faults = self._fleet.nodes.get(name), tuple(self._faults(name))
        pool = node.info.pool if node else listed.pool if listed else ""
        if listed is None:
            is_there = not node.left_cluster if node else bool(faults)
            return Observation(pool=pool, faults=faults) if is_there else None
        return Observation(
            scheduler="slurm" if listed.slurm else "kubernetes",
            pool=pool,
            is_closed=listed.is_closed,
            is_down=listed.state == "not_ready",
            closed_by=listed.closing.by if listed.closing else "",
            reason=_reason(listed),
            has_work=listed.is_closed and self._cache.has_work_on(name),
            faults=faults,
        )

    def _faults(self, name: str) -> Iterable[ObservedFault]:
        found = []
        for own in self._index.hardware_on(name):
            if not is_drill(own) and (faults := serious_on(own, name)):
                worst = max(faults, key=lambda each: each.severity.rank)
                is_critical = worst.severity is Severity.CRITICAL
                summary, needs_work = (
                    worst.summary or own.summary,
                    all(ends_with_work(own, f) for f in faults),
                )
                found.append(ObservedFault(own.id, own.kind, is_critical, summary, needs_work))
        return sorted(found, key=lambda each: not each.is_critical)


def _reason(listed: ClusterNode) -> str:
    if listed.state == "ready":
        return ""
    if listed.slurm:
        return f"Slurm has it as {listed.slurm.in_words}."
    if listed.state == "not_ready":
        return "Kubernetes has it as NotReady."
    return (listed.closing and listed.closing.how) or CORDONED
