"""Gives each attempt its allocated GPUs, and makes attempts of runs that no scheduler lists."""

from collections.abc import Callable, Iterable, KeysView
from typing import NamedTuple

from detectors.cluster import Allocation
from schemas.clock import MINUTE_MS
from schemas.runs import Attempt, Exit, RunGpu, RunPod
from schemas.text import clean_name
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.fleet.state import Node
from stream_jobs.pipeline.runs.attempts import Attempts
from stream_jobs.pipeline.runs.owners import set_owner

_LATE_MS = 2 * MINUTE_MS


class _Holding(NamedTuple):
    """What one run has on one node."""

    gpus: tuple[RunGpu, ...]
    # None where it is known only from a stored attempt.
    allocation: Allocation | None = None
    since_ms: int = 0


def _holdings(node: Node, now_ms: int) -> dict[str, _Holding]:
    found: dict[str, _Holding] = {}
    for gpu in sorted(node.gpus.values(), key=lambda each: each.order):
        for share in gpu.shares:
            own = found.get(run := share.allocation.run) or _Holding((), share.allocation, now_ms)
            gpus = *own.gpus, RunGpu(gpu.ref, gpu.model or node.info.model, share.fraction)
            found[run] = _Holding(gpus, own.allocation, min(own.since_ms, gpu.since_ms or now_ms))
    return found


class BoundRuns:
    def __init__(self, attempts: Attempts, model: ClusterModel, was_removed: Callable[[str], bool]) -> None:
        """`was_removed` says whether the pod of that namespace and name has lately been deleted."""
        self._was_removed = was_removed
        self._attempts = attempts
        self._fleet, self._cache = model.fleet, model.cache
        # By node and run.
        self._held: dict[str, dict[str, _Holding]] = {}
        # When each node was last heard before its present silence.
        self._silent_since_ms: dict[str, int] = {}

    def reset(self, now_ms: int) -> None:
        """Takes the attempts for true, so that the next look at each node finds what has changed since."""
        self._held = {
            name: {run: own for run, own in _holdings(node, now_ms).items() if self._is_listed(run, own)}
            for name, node in self._fleet.nodes.items()
        }
        for attempt in self._attempts.by_id.values():
            if attempt.source == "bindings" and attempt.ended_ms is None:
                for name, gpus in attempt.gpus.items():
                    self._held.setdefault(name, {}).setdefault(attempt.run, _Holding(gpus))

    def _is_listed(self, run: str, holding: _Holding) -> bool:
        return bool(self._attempts.running(run) or (holding.allocation and holding.allocation.exits_known))

    def nodes(self) -> KeysView[str]:
        return self._held.keys()

    def place(self, attempt: Attempt, name: str) -> None:
        """Adds a node to an attempt, with the GPUs that it has there. Those that it has had stay."""
        known, holding = attempt.gpus.get(name), self._held.get(name, {}).get(attempt.run)
        now = holding.gpus if holding else ()
        gone = (
            gpu for gpu in known or () if gpu.ref.is_named and not any(gpu.ref.is_same(o.ref) for o in now)
        )
        if (gpus := (*now, *gone) if now else known or ()) != known:
            attempt.gpus[name] = gpus
            self._attempts.touch(attempt)
        self._note_pool(attempt, name)

    def _note_pool(self, attempt: Attempt, name: str) -> None:
        node, listed = self._fleet.nodes.get(name), self._cache.node(name)
        pool = node.pool if node else clean_name(listed.pool) if listed else ""
        capacity = node.info.capacity if node else listed.capacity_type if listed else ""
        if not attempt.pool and (pool, capacity) not in (("", ""), (attempt.pool, attempt.capacity)):
            attempt.pool, attempt.capacity = pool, capacity
            self._attempts.touch(attempt)
        elif pool not in ("", attempt.pool, *attempt.other_pools):
            attempt.other_pools += (pool,)
            self._attempts.touch(attempt)

    def note_silence(self, since_ms: dict[str, int]) -> None:
        """A run that is gone when its node comes back ended about when the node fell silent."""
        # A node that has just been removed has yet to have its runs ended.
        removed = {
            name: at_ms
            for name, at_ms in self._silent_since_ms.items()
            if name in self._held and name not in self._fleet.nodes
        }
        self._silent_since_ms = removed | since_ms

    def follow(self, names: Iterable[str], now_ms: int) -> None:
        left: list[tuple[str, str, _Holding]] = []
        for name in names:
            node = self._fleet.nodes.get(name)
            if node and node.bindings is None:
                continue
            before, now = self._held.pop(name, {}), _holdings(node, now_ms) if node else {}
            if now:
                self._held[name] = now
            for run, holding in now.items():
                attempt = self._attempts.running(run)
                if attempt is None and run not in before and node:
                    attempt = self._begin(node, holding, now_ms)
                if attempt:
                    self._update(attempt, name, holding)
            left += [(name, run, holding) for run, holding in before.items() if run not in now]
        for name, run, holding in left:
            self._leave(name, run, holding, now_ms)

    def _begin(self, node: Node, holding: _Holding, now_ms: int) -> Attempt | None:
        if (allocation := holding.allocation) is None or allocation.exits_known:
            return None
        # On a shared GPU the time is that of whichever sharer came or went last.
        started_ms = min(holding.since_ms, now_ms)
        was_under_way = node.was_under_way(started_ms, node.watched_since_ms)
        if allocation.pod and self._was_removed(f"{allocation.namespace}/{allocation.pod}"):
            return None
        is_scheduled = allocation.pod or allocation.run.startswith("slurm/")
        if is_scheduled and self._cache.has_watcher and now_ms - started_ms > _LATE_MS:
            # It comes from a spool, and its scheduler has long since reported both its start and its end.
            return None
        return self._attempts.begin(allocation.run, "bindings", started_ms, was_under_way=was_under_way)

    def _update(self, attempt: Attempt, name: str, holding: _Holding) -> None:
        if attempt.source == "bindings" and (allocation := holding.allocation):
            set_owner(attempt, allocation)
            if allocation.pod:
                attempt.pods[allocation.pod] = RunPod("", name)
        # A gang's next attempt may be elsewhere, while its last one's processes are still ending here.
        if attempt.source == "bindings" or name in attempt.gpus:
            self.place(attempt, name)

    def _leave(self, name: str, run: str, holding: _Holding, now_ms: int) -> None:
        attempt = self._attempts.running(run)
        if attempt is None or attempt.source != "bindings":
            return
        if any(run in self._held.get(other, ()) for other in attempt.gpus):
            return
        if heir := self._heir(name, attempt, holding):
            self._attempts.withdraw(attempt)
            for renamed in self._attempts.of(heir)[-1:]:
                if renamed.source == "bindings":
                    renamed.started_ms = min(renamed.started_ms, attempt.started_ms)
                    renamed.was_under_way |= attempt.was_under_way
                    self._attempts.touch(renamed)
            return
        node, refs = self._fleet.nodes.get(name), {gpu.ref for gpu in holding.gpus}
        freed_ms = (gpu.since_ms for gpu in (node.gpus.values() if node else ()) if gpu.ref in refs)
        at_ms = max((each for each in freed_ms if attempt.started_ms < each < now_ms), default=now_ms)
        # A spool gives the true time. A collector that was down says only that the run is gone by now.
        if now_ms - at_ms <= _LATE_MS:
            at_ms = self._silent_since_ms.get(name, at_ms)
        self._attempts.end(attempt, Exit(at_ms, "unknown"), at_ms)

    def _heir(self, name: str, attempt: Attempt, holding: _Holding) -> str | None:
        """The run's new name, where its owner has become known or it has been joined with its other ranks."""
        origin = holding.allocation.origin if holding.allocation else attempt.run
        is_tentative = not attempt.workload and not attempt.run.rpartition("@")[2].isdecimal()
        for run, other in self._held.get(name, {}).items():
            if other.allocation and other.allocation.origin == origin:
                return run
            if is_tentative and not set(other.gpus).isdisjoint(holding.gpus):
                return run
        return None
