"""Follows every run's attempts. As with incidents, the stored rows are all that a new owner needs."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from detectors.arrays.state import Section, from_section, to_section
from detectors.window import Window
from schemas.clock import MAX_TIME_MS
from schemas.cluster import ClusterNode, FleetObject, Pod, QueuedWork
from schemas.incidents import GpuRef
from schemas.runs import AFTER_EXIT_MS, Attempt
from schemas.text import clean_name
from stream_jobs.pipeline.fleet.last_samples import is_unbroken
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.runs.attempts import Attempts
from stream_jobs.pipeline.runs.bindings import BoundRuns
from stream_jobs.pipeline.runs.full_memory import FullMemory
from stream_jobs.pipeline.runs.pods import PodRuns
from stream_jobs.pipeline.runs.slurm_jobs import SlurmRuns
from stream_jobs.pipeline.runs.watch import Watch

_MOST_GPUS = 1e6


class _Saved(Struct):
    attempts: list[Attempt]
    queued_ms: dict[str, tuple[int, int | None]]
    removed_ms: dict[str, int]
    watched_since_ms: dict[str, dict[str, int]]
    full_by_run: dict[str, tuple[int, GpuRef]]


def _storable(pod: Pod) -> Pod:
    """With names that fit an index, and that an allocation has too."""
    run, name, node, cron_run = map(clean_name, (pod.run, pod.name, pod.node, pod.cron_run))
    requests = {resource: min(max(amount, 0), _MOST_GPUS) for resource, amount in pod.requests.items()}
    return replace(pod, run=run or "?", name=name, node=node, cron_run=cron_run, requests=requests)


class RunTracker:
    def __init__(self, cluster: str, model: ClusterModel) -> None:
        self._fleet, self._cache = model.fleet, model.cache
        self._attempts = attempts = Attempts(cluster)
        # Add a function here to hear of each attempt as it ends.
        self.on_end = attempts.on_end
        self.on_end.append(self._note_full_gpu)
        self._bound = BoundRuns(attempts, model, lambda pod: pod in self._pods.removed_ms)
        self._pods: PodRuns = PodRuns(attempts, self._bound.place)
        self._slurm = SlurmRuns(attempts, model.cache, self._bound.place)
        self._watch, self._memory = Watch(model), FullMemory(model.fleet)
        self.changed_nodes: set[str] = set()
        model.fleet.change_sets.append(self.changed_nodes)
        # When this owner first saw the time pass. A stored run's node has a while from then to be heard.
        self._began_ms: int | None = None

    def note_objects(
        self, changes: Sequence[tuple[FleetObject | None, FleetObject | None]], now_ms: int
    ) -> None:
        for before, after in changes:
            if isinstance(before, QueuedWork | None) and isinstance(after, QueuedWork | None):
                self._pods.note_queued(before, after, now_ms)
        for before, after in changes:
            if isinstance(before, Pod | None) and isinstance(after, Pod | None):
                is_slurm = any(each and each.slurm for each in (before, after))
                (self._slurm if is_slurm else self._pods).note(
                    before and _storable(before), after and _storable(after), now_ms
                )
            elif isinstance(after, ClusterNode) and after.slurm and after.state != "ready":
                self._slurm.note_node_change(after.name)
        self._pods.end_exited()
        self._slurm.find_displaced()

    def follow_allocations(self, now_ms: int) -> None:
        names = sorted(self.changed_nodes)
        self.changed_nodes.clear()
        self._bound.follow(names, now_ms)

    def add(self, window: Window) -> None:
        if not len(full := self._memory.add(window)):
            return
        for attempt, gpu in self._memory.filled_at_exit(window, full, self._attempts.by_id.values()):
            attempt.full_gpu = gpu
            self._attempts.touch(attempt)

    def pass_time(self, now_ms: int) -> None:
        silent = {
            name: last.arrived_ms
            for name, node in self._fleet.nodes.items()
            if (last := node.last_samples).arrived_ms
            and not is_unbroken(now_ms - last.arrived_ms, last.apart_ms)
        }
        self._watch.check(now_ms, silent)
        self._pods.forget_removed(now_ms)
        self._bound.note_silence(silent)
        self._began_ms = self._began_ms or now_ms
        if now_ms - self._began_ms > 12 * AFTER_EXIT_MS:
            self.changed_nodes.update(self._bound.nodes() - self._fleet.nodes.keys())
        for attempt in self._attempts.take_settled(now_ms):
            attempt.unwatched = self._watch.unwatched(attempt)
            self._attempts.let_go(attempt)

    def _note_full_gpu(self, attempt: Attempt) -> None:
        if attempt.outcome != "succeeded":
            attempt.full_gpu = attempt.full_gpu or self._memory.full_gpu(attempt)

    def take(self) -> dict[str, Attempt | None]:
        return self._attempts.take_changes()

    def followed(self) -> list[Attempt]:
        return list(self._attempts.by_id.values())

    def resume(self, attempts: Iterable[Attempt], now_ms: int) -> None:
        self._attempts.load(attempts)
        self._bound.reset(now_ms)
        self.changed_nodes.update(self._fleet.nodes)
        # A database from before runs were stored has pods that no attempt names.
        for pod in sorted(
            (_storable(each) for each in self._cache.all() if isinstance(each, Pod)), key=lambda o: o.key
        ):
            at_ms = now_ms or min(max(pod.started_ms, pod.created_ms, 0), MAX_TIME_MS)
            if not pod.slurm:
                self._pods.adopt(pod, at_ms)
            elif pod.state in ("starting", "running"):
                self._slurm.adopt(pod, at_ms)

    def save(self) -> Section:
        saved = _Saved(
            self.followed(),
            self._pods.queued_ms,
            self._pods.removed_ms,
            self._watch.since_ms,
            self._memory.by_run,
        )
        return to_section(saved)

    def restore(self, saved: Section) -> bool:
        if (found := from_section(saved, _Saved)) is None:
            return False
        self._attempts.load(found.attempts)
        self._bound.reset(max((gpu.since_ms for gpu in self._fleet.by_slot.values()), default=0))
        self._pods.queued_ms, self._watch.since_ms = found.queued_ms, found.watched_since_ms
        self._pods.removed_ms, self._memory.by_run = found.removed_ms, found.full_by_run
        return True
