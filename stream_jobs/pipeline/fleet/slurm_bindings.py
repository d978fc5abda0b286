"""Joins what a node sees on its GPUs with what Slurm's controller has allocated there.

The node knows best which GPU a job is on, but sees it only once it opens one. The controller adds the rest.
"""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from schemas.cluster import Pod
from schemas.events import Binding
from schemas.text import clean_name
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.state import Gpu, Node


def with_slurm_jobs(
    node: Node, bindings: tuple[Binding, ...], cache: ClusterCache, now_ms: int
) -> tuple[Binding, ...]:
    if not (jobs := cache.slurm_jobs_on(node.name)):
        return bindings
    seen: dict[str, set[str]] = defaultdict(set)
    for binding in bindings:
        if job := cache.pod_of(binding):
            seen[job.run].update(map(clean_name, binding.gpus))
    listed = _listed_gpus(list(node.gpus.values()), jobs, seen)
    is_current = cache.slurm_is_current(now_ms)
    job_on = {gpu: job for job in jobs for gpu in listed[job.run] if is_current or _has(node, gpu, job)}
    found = [part for binding in bindings for part in _attributed(binding, job_on)]
    taken = {clean_name(gpu) for binding in found for gpu in binding.gpus}
    for binding in found:
        seen[binding.run].update(map(clean_name, binding.gpus))
    vacant = [gpu for job in jobs for gpu in listed[job.run] if gpu not in taken]
    unopened: dict[str, list[str]] = {job.run: [] for job in jobs}
    # First each job's own GPUs. One that another job was seen on is made up for by one that is left over.
    for own_only in True, False:
        for job in jobs:
            lacking = len(listed[job.run]) - len(seen[job.run]) - len(unopened[job.run])
            more = [gpu for gpu in vacant if not own_only or gpu in listed[job.run]][: max(lacking, 0)]
            unopened[job.run] += more
            vacant = [gpu for gpu in vacant if gpu not in more]
    for job in jobs:
        # While the controller is unheard, a job whose processes end has most likely ended too.
        if gpus := [gpu for gpu in unopened[job.run] if is_current or _has(node, gpu, job, _origin(job))]:
            found.append(Binding(_origin(job), tuple(gpus), namespace=job.namespace, pod=job.name))
    return tuple(found)


def _origin(job: Pod) -> str:
    """Marks the allocations that only the controller vouches for."""
    return f"{job.run}/unopened"


def _has(node: Node, gpu: str, job: Pod, origin: str = "") -> bool:
    allocations = (share.allocation for share in node.gpus[gpu].shares)
    return any(each.run == job.run and origin in ("", each.origin) for each in allocations)


def _listed_gpus(gpus: Sequence[Gpu], jobs: Sequence[Pod], seen: dict[str, set[str]]) -> dict[str, list[str]]:
    """Slurm numbers GPUs in PCI order if it finds them itself, and otherwise by their device files."""
    by_index = {gpu.info.index: gpu.info.id for gpu in gpus}
    by_minor = {gpu.info.minor: gpu.info.id for gpu in gpus}
    choices = [
        {job.run: [ids[each] for each in job.slurm.gpus if each in ids] for job in jobs if job.slurm}
        for ids in (by_index, by_minor)
    ]
    return max(
        choices, key=lambda listed: sum(len(seen[run].intersection(own)) for run, own in listed.items())
    )


def _attributed(binding: Binding, job_on: dict[str, Pod]) -> list[Binding]:
    """Work that the node can't name, or that the job's user started outside its cgroup, is the job's."""
    if binding.run.startswith("slurm/") or binding.pod or binding.pod_uid:
        return [binding]
    parts = []
    for place, gpu in enumerate(binding.gpus):
        job, one = job_on.get(clean_name(gpu)), slice(place, place + 1)
        run = job.run if job and (not binding.workload or binding.user == job.user) else binding.run
        shares, instances = binding.shares[one], binding.instances[one]
        parts.append(replace(binding, run=run, gpus=(gpu,), shares=shares, instances=instances))
    return parts
