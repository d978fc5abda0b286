"""The cluster's pods, nodes and queued work as last reported, and each collector's problems."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from schemas.cluster import (
    MAX_BUCKETS,
    STALE_CLUSTER_MS,
    ClusterNode,
    ClusterState,
    FleetObject,
    NodeCollector,
    Pod,
    Problem,
    Watcher,
    bucket_of,
)
from schemas.events import Binding, Status
from schemas.text import clean_name, printable

_MAX_TEXT_CHARS = 1_000
_Object = TypeVar("_Object", bound=FleetObject)


class ClusterCache:
    def __init__(self) -> None:
        # Each of these sets is given the nodes whose listing has changed, and closed ones whose work has.
        self.change_sets: list[set[str]] = []
        self.load(())

    def load(self, objects: Iterable[FleetObject]) -> None:
        self._objects: dict[str, FleetObject] = {}
        self._keys_by_bucket: dict[int, set[str]] = defaultdict(set)
        self._pods_by_uid: dict[str, Pod] = {}
        # Slurm's jobs under each name that a node may know them by, and their parts by node and key.
        self._jobs_by_run: dict[str, Pod] = {}
        self._jobs_by_node: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._pods_on: Counter[str] = Counter()
        self._watcher: Watcher | None = None
        self.collectors: dict[str, NodeCollector] = {}
        self._collectors_by_short_name: dict[str, set[str]] = defaultdict(set)
        self._changes: dict[str, FleetObject | None] = {}
        for found in objects:
            self._set(found.key, found)
        self._changes.clear()

    def all(self) -> list[FleetObject]:
        return list(self._objects.values())

    def take_changes(self) -> dict[str, FleetObject | None]:
        changes, self._changes = self._changes, {}
        return changes

    def pod_of(self, binding: Binding) -> Pod | None:
        found = self._objects.get(f"{Pod.KIND}/{binding.namespace}/{binding.pod}") if binding.pod else None
        if isinstance(found, Pod):
            return found
        return self._pods_by_uid.get(binding.pod_uid) or self._jobs_by_run.get(binding.run)

    def slurm_jobs_on(self, node: str) -> list[Pod]:
        """Those that hold GPUs there. Slurm numbers MIG instances as if they were GPUs, which names none."""
        if not (jobs := self._jobs_by_node.get(node)) or ((own := self.node(node)) and own.sharing == "mig"):
            return []
        return [job for _, job in sorted(jobs.items())]

    def has_work_on(self, node: str) -> bool:
        return node in self._pods_on

    @property
    def has_watcher(self) -> bool:
        return self._watcher is not None

    def slurm_is_current(self, now_ms: int) -> bool:
        watcher = self._watcher
        return watcher is None or (not watcher.unread and now_ms - watcher.stated_ms <= STALE_CLUSTER_MS)

    def node(self, name: str) -> ClusterNode | None:
        found = self._objects.get(f"{ClusterNode.KIND}//{name}")
        return found if isinstance(found, ClusterNode) else None

    def collector(self, node: str) -> NodeCollector | None:
        return self.collectors.get(node)

    def problems(self, node: str) -> tuple[Problem, ...]:
        return found.problems if (found := self.collector(node)) else ()

    def apply(self, event: ClusterState) -> list[tuple[FleetObject | None, FleetObject | None]]:
        """Returns each object that changed, before and after."""
        reported: dict[str, FleetObject | None] = {
            key: None
            for bucket in range(event.bucket, MAX_BUCKETS, event.buckets)
            for key in self._keys_by_bucket.get(bucket, ())
        }
        for found in map(self._under_collectors_name, event.objects):
            if (known := self._objects.get(key := found.key)) == found:
                reported[key] = known
            else:
                clean = _storable(found)
                reported[clean.key] = clean
        news = sorted(key for key, after in reported.items() if after is not self._objects.get(key))
        changes = [(key, self._objects.get(key), reported[key]) for key in news]
        return [(before, after) for key, before, after in changes if self._set(key, after)]

    def note_status(self, event: Status) -> bool:
        """Returns whether the collector's status changed."""
        state = NodeCollector(
            name=event.node,
            state="impaired" if event.problems else "ok",
            problems=event.problems,
            limits=event.limits,
        )
        return self._objects.get(key := state.key) != state and self._set(key, _storable(state))

    def rename_status(self, old: str, new: str) -> None:
        if found := self.collector(old):
            self.forget_status(old)
            self.note_status(Status(new, found.problems, found.limits))

    def forget_status(self, node: str) -> None:
        self._set(NodeCollector(name=node, state="ok").key, None)

    def _under_collectors_name(self, found: FleetObject) -> FleetObject:
        """Slurm's nodes mostly go by a short host name, even where the hosts' own have a domain."""
        if isinstance(found, ClusterNode) and found.slurm and found.slurm.name:
            return replace(found, name=self.collectors_name(found.name))
        if isinstance(found, Pod) and found.slurm and found.node:
            return replace(found, node=self.collectors_name(found.node))
        return found

    def collectors_name(self, node: str) -> str:
        names = self._collectors_by_short_name.get(node, ())
        return min(names) if len(names) == 1 else node

    def _set(self, key: str, found: FleetObject | None) -> bool:
        if (before := self._objects.get(key)) == found:
            return False
        self._changes[key] = found
        self._note_node(before, -1)
        self._note_node(found, 1)
        if isinstance(before, Pod):
            self._pods_by_uid.pop(before.uid, None)
            self._forget_job(before)
        if isinstance(found or before, Watcher):
            self._watcher = found if isinstance(found, Watcher) else None
        if isinstance(collector := found or before, NodeCollector):
            names = self._collectors_by_short_name[collector.name.partition(".")[0]]
            (names.add if found else names.discard)(collector.name)
            self.collectors[collector.name] = collector
            if not found:
                del self.collectors[collector.name]
        if found is None:
            self._keys_by_bucket[_reported_bucket(self._objects.pop(key))].discard(key)
            return True
        self._objects[key] = found
        if not isinstance(found, NodeCollector):
            self._keys_by_bucket[_reported_bucket(found)].add(key)
        if isinstance(found, Pod) and found.uid:
            self._pods_by_uid[found.uid] = found
        if isinstance(found, Pod) and found.slurm:
            self._jobs_by_run |= dict.fromkeys(_runs_of(found), found)
            if found.slurm.gpus:
                self._jobs_by_node[found.node][key] = found
        return True

    def _note_node(self, found: FleetObject | None, step: int) -> None:
        name = found.name if isinstance(found, ClusterNode) else ""
        if isinstance(found, Pod) and found.node and found.state in ("starting", "running"):
            self._pods_on[found.node] += step
            if not self._pods_on[found.node]:
                del self._pods_on[found.node]
            name = found.node if (listed := self.node(found.node)) and listed.is_closed else ""
        for changed in self.change_sets if name else ():
            changed.add(name)

    def _forget_job(self, job: Pod) -> None:
        for run in _runs_of(job):
            # Under another account it has another key, and may have been set before this one is removed.
            if self._jobs_by_run.get(run) is job:
                del self._jobs_by_run[run]
        if job.slurm and job.slurm.gpus:
            del self._jobs_by_node[job.node][job.key]


def _reported_bucket(found: FleetObject) -> int:
    if isinstance(found, ClusterNode) and found.slurm and found.slurm.name:
        found = replace(found, name=found.slurm.name)
    return bucket_of(found.key)


def _runs_of(job: Pod) -> list[str]:
    """What a node may call a Slurm job, which its first part stands for."""
    return (
        [job.run, *(f"slurm/{each}" for each in job.slurm.ids)] if job.slurm and job.name == job.run else []
    )


def _storable(found: _Object) -> _Object:
    return msgspec.convert(_clean(msgspec.to_builtins(found)), type(found))


def _clean(value: Any) -> Any:
    if isinstance(value, dict):
        return {clean_name(key): _clean(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_clean(each) for each in value]
    return printable(value[:_MAX_TEXT_CHARS]) if isinstance(value, str) else value
