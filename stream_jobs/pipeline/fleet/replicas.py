"""Keeps workloads' own counters for their window, and what they have shown of replicas and classes."""

from msgspec import Struct

from detectors.arrays.state import Section, from_section, to_section
from detectors.cluster import Allocation
from detectors.window import EngineReading
from schemas.clock import DAY_MS, MINUTE_MS
from schemas.events import Engine, Progress
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.limits import MAX_GPUS
from stream_jobs.pipeline.fleet.state import Fleet, Gpu
from stream_jobs.pipeline.fleet.targets import Match, TargetIndex

# Older counters, as from a relay's backlog, say nothing of the present window.
_STALE_MS = 2 * MINUTE_MS
_SERVING_KEPT_MS = 7 * DAY_MS


class _State(Struct):
    waiting: list[tuple[int, Engine]] = []
    # For each run that has had counters, the run that leads its replica. That is mostly itself.
    leaders: dict[str, str] = {}
    # The runs that have had an inference server's metrics, and when each workload of pods last had them.
    serving_runs: dict[str, bool] = {}
    serving_workloads: dict[str, int] = {}


class Replicas:
    def __init__(self, fleet: Fleet, cache: ClusterCache) -> None:
        self._fleet, self._cache = fleet, cache
        self._state = _State()
        self._changed_nodes: set[str] = set()
        fleet.change_sets.append(self._changed_nodes)
        self._index: TargetIndex | None = None
        self._runs_by_leader: dict[str, list[str]] = {}

    def save(self) -> Section:
        return to_section(self._state)

    def restore(self, saved: Section) -> bool:
        if state := from_section(saved, _State):
            self._state = state
            self._group()
        return state is not None or not saved

    def leader_of(self, run: str) -> str:
        return self._state.leaders.get(run, run)

    def members(self, leader: str) -> list[Gpu]:
        """The leader's own GPUs come first."""
        runs = self._runs_by_leader.get(leader) or [leader] * (leader not in self._state.leaders)
        return [gpu for run in runs for gpu in self._fleet.members(run)]

    def classified(self, allocation: Allocation) -> Allocation:
        """Of class inference, if nothing else gives it a class and it has a server's metrics."""
        state = self._state
        serves = allocation.run in state.serving_runs or (
            state.serving_workloads and allocation.qualified in state.serving_workloads
        )
        if serves and allocation.workload_class == "unknown":
            return allocation._replace(workload_class="inference")
        return allocation

    def add(self, event: Progress, time_ms: int) -> None:
        waiting = self._state.waiting
        # No window closes while no GPU reports.
        if waiting and (len(waiting) > MAX_GPUS or time_ms - waiting[0][0] > 5 * _STALE_MS):
            waiting[:] = [each for each in waiting[-MAX_GPUS // 2 :] if time_ms - each[0] <= _STALE_MS]
        waiting += ((time_ms, each) for each in event.engines)

    def take(self, end_ms: int) -> tuple[list[EngineReading], list[str]]:
        """The readings up to a window's end, and the nodes on which a workload has turned out to serve."""
        state = self._state
        if not (state.waiting or state.leaders):
            return [], []
        due = [each for each in state.waiting if end_ms - _STALE_MS <= each[0] < end_ms]
        state.waiting = [each for each in state.waiting if each[0] >= end_ms]
        if self._index is None or self._changed_nodes:
            self._index = TargetIndex(self._fleet, self._cache)
            self._changed_nodes.clear()
        leaders, known = dict(state.leaders), len(state.serving_runs) + len(state.serving_workloads)
        readings = []
        for time_ms, engine in due:
            if found := self._index.find(engine.target):
                leader = self._join(found)
                readings.append(EngineReading(leader, time_ms, engine))
                if engine.counted != "named":
                    self._note_serving(found, bool(engine.target.pod), time_ms)
        has_news = len(state.serving_runs) + len(state.serving_workloads) > known
        self._forget(end_ms)
        if state.leaders != leaders:
            self._group()
        return readings, sorted(self._misclassified()) if has_news else []

    def _join(self, found: list[Match]) -> str:
        leaders = self._state.leaders
        leader = leaders.setdefault(found[0].run, found[0].run)
        leaders.update((each.run, leader) for each in found)
        return leader

    def _note_serving(self, found: list[Match], is_pod: bool, time_ms: int) -> None:
        for _, allocation in found:
            # Other work has names, such as "bash", that unrelated jobs share.
            if is_pod and allocation.workload:
                self._state.serving_workloads[allocation.qualified] = time_ms
            else:
                self._state.serving_runs[allocation.run] = True

    def _misclassified(self) -> set[str]:
        return {
            gpu.node
            for gpu in self._fleet.by_slot.values()
            if any(self.classified(share.allocation) is not share.allocation for share in gpu.shares)
        }

    def _forget(self, now_ms: int) -> None:
        state, size = self._state, self._fleet.run_size
        state.leaders = {run: leader for run, leader in state.leaders.items() if size(run)}
        state.serving_runs = {
            run: True for run in state.serving_runs if self._index and run in self._index.runs
        }
        state.serving_workloads = {
            name: at_ms
            for name, at_ms in state.serving_workloads.items()
            if now_ms - at_ms < _SERVING_KEPT_MS
        }

    def _group(self) -> None:
        self._runs_by_leader = {}
        for run, leader in sorted(
            self._state.leaders.items(), key=lambda each: (each[0] != each[1], each[0])
        ):
            self._runs_by_leader.setdefault(leader, []).append(run)
