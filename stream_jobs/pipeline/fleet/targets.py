"""Finds the runs that a scraped pod, Slurm job or host stands for. It holds until an allocation changes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from detectors.cluster import Allocation
from schemas.events import Target
from schemas.text import clean_name
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.state import Fleet, Node

# A LeaderWorkerSet's workers are named after their leader, and Ray's after their cluster, as its head is.
_WORKER = re.compile(r"(.+-\d+)-[1-9]\d*")
_RAY_HEAD, _RAY_WORKER = re.compile(r"(.+)-head(?:-\w{5})?"), re.compile(r"(.+)-worker-\w{5}")


class Match(NamedTuple):
    # The run under which the GPU is evaluated, which on a shared GPU stands for all sharers.
    run: str
    allocation: Allocation


class TargetIndex:
    def __init__(self, fleet: Fleet, cache: ClusterCache) -> None:
        self.runs: set[str] = set()
        self._own: dict[Target, set[Match]] = defaultdict(set)
        # By the pod that leads them; for Ray, by the name of their cluster and group.
        self._workers: dict[Target, set[Match]] = defaultdict(set)
        self._ray_workers: dict[Target, set[Match]] = defaultdict(set)
        self._namespaces: dict[str, set[str]] = defaultdict(set)
        self._found: dict[Target, list[Match]] = {}
        for node in fleet.nodes.values():
            for target, match in _targets_on(node, cache):
                self._add(target, match)

    def _add(self, target: Target, match: Match) -> None:
        self.runs.add(match.allocation.run)
        self._own[target].add(match)
        self._namespaces[target.pod].add(target.namespace)
        for pattern, workers in ((_WORKER, self._workers), (_RAY_WORKER, self._ray_workers)):
            if named := pattern.fullmatch(target.pod):
                workers[Target(target.namespace, named[1])].add(match)

    def find(self, target: Target) -> list[Match]:
        """The target's own runs, and then those of its workers. None if it isn't clear whose it is."""
        if target not in self._found:
            self._found[target] = self._look_up(target)
        return self._found[target]

    def _look_up(self, target: Target) -> list[Match]:
        if target.pod and not target.namespace and len(namespaces := self._namespaces[target.pod]) == 1:
            target = Target(min(namespaces), target.pod)
        own = self._own.get(target) or self._own.get(Target(node=target.node.partition(".")[0]), set())
        if target.node and len({each.allocation.run for each in own}) > 1:
            return []
        workers = {each for each in self._workers.get(target, ()) if _may_serve(each.allocation, target.pod)}
        if head := _RAY_HEAD.fullmatch(target.pod):
            for group, members in self._ray_workers.items():
                if group.namespace == target.namespace and group.pod.startswith(f"{head[1]}-"):
                    workers.update(each for each in members if _may_serve(each.allocation, head[1]))
        return [*sorted(own), *sorted(workers - own)]


def _may_serve(worker: Allocation, leader: str) -> bool:
    """Only its owner shows that a pod "run-1-2" doesn't work for "run-1", or one of "ray-b" for "ray"."""
    is_named_after_pod = "-worker" in worker.workload
    return is_named_after_pod or leader.startswith(worker.workload)


def _targets_on(node: Node, cache: ClusterCache) -> Iterator[tuple[Target, Match]]:
    pods = {}
    for binding in node.bindings or ():
        pod = cache.pod_of(binding)
        named = Target(pod.namespace, pod.name) if pod else Target(binding.namespace, binding.pod)
        for gpu_id in binding.gpus if named.pod and not (pod and pod.slurm) else ():
            pods[named, clean_name(gpu_id)] = clean_name(binding.run), pod.run if pod else None
    for (named, gpu_id), (origin, run) in pods.items():
        if (gpu := node.gpus.get(gpu_id)) and (whole := gpu.allocation):
            own = (each.allocation for each in gpu.shares)
            yield from (
                (named, Match(whole.run, each)) for each in own if origin == each.origin or run == each.run
            )
    for gpu in node.gpus.values():
        for share in gpu.shares if (whole := gpu.allocation) else ():
            match = Match(whole.run if whole else "", share.allocation)
            for name in {node.name, node.name.partition(".")[0]}:
                yield Target(node=name), match
            for run in {share.allocation.run, share.allocation.origin}:
                if run.startswith("slurm/"):
                    yield Target(slurm_job=run.removeprefix("slurm/")), match
