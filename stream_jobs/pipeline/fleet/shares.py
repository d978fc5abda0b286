"""Joins a node's bindings with the cluster's pods, to find each allocation's share of each GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache

from detectors.cluster import Allocation, Share, allocation_of
from schemas.cluster import Pod
from schemas.events import Binding, GpuInfo
from schemas.text import clean_name, digest
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache


def evaluated_as(shares: tuple[Share, ...], gpu_id: str) -> Allocation | None:
    """The allocation under which a GPU is evaluated. A shared GPU gets one that stands for all sharers."""
    if len(shares) <= 1:
        return shares[0].allocation if shares else None
    return _sharers(tuple(share.allocation for share in shares), gpu_id)


@lru_cache(maxsize=4096)
def _sharers(allocations: tuple[Allocation, ...], gpu_id: str) -> Allocation:
    serving = all(allocation.workload_class == "inference" for allocation in allocations)
    run = f"shared-{digest(gpu_id, [allocation.run for allocation in allocations])}"
    return Allocation(run, "", "", "", "inference" if serving else "unknown", shared=True)


def resolve_shares(
    bindings: Iterable[Binding],
    gpus: Mapping[str, GpuInfo],
    cluster_cache: ClusterCache,
    former: Mapping[str, tuple[Share, ...]],
    classified: Callable[[Allocation], Allocation],
) -> dict[str, tuple[Share, ...]]:
    """The shares of each of `gpus`, which add up to 1 at most."""
    by_gpu: dict[str, dict[str, list[Share]]] = {name: defaultdict(list) for name in gpus}
    for binding in bindings:
        pod = cluster_cache.pod_of(binding)
        if pod and pod.state == "finished" and not pod.slurm:
            # Before Kubernetes 1.34, kubelet goes on listing the devices of a pod that has ended.
            # A Slurm job is bound by its processes, which hold the GPU for as long as they outlive it.
            continue
        allocation = classified(allocation_of(binding, pod))
        parts = [(name, allocation, fraction) for name, fraction in _parts(binding, pod, gpus)]
        if pod is None and (binding.pod or binding.pod_uid):
            # A deleted pod keeps its GPUs until it has stopped, and keeps its owner's name meanwhile.
            kept = list(_former_parts(allocation.origin, former))
            parts = kept if any(old.run != allocation.run for _, old, _ in kept) else parts
        instances = dict(zip(map(clean_name, binding.gpus), binding.instances, strict=False))
        for name, owner, fraction in parts:
            # Two pods of one run on one GPU are one allocation.
            by_gpu[name][owner.run].append(Share(owner, fraction, instances.get(name, ())))
    return {name: _at_most_whole(runs) for name, runs in by_gpu.items()}


def _former_parts(
    origin: str, former: Mapping[str, tuple[Share, ...]]
) -> Iterator[tuple[str, Allocation, float]]:
    for name, shares in former.items():
        for share in shares:
            for own_origin, fraction in share.by_origin or [(share.allocation.origin, share.fraction)]:
                if own_origin == origin:
                    yield name, share.allocation._replace(origin=origin), fraction


def _parts(binding: Binding, pod: Pod | None, gpus: Mapping[str, GpuInfo]) -> Iterator[tuple[str, float]]:
    virtual = [each for each in (pod.virtual_gpus if pod else ()) if each.uuid in gpus]
    for each in virtual:
        total_mib = gpus[each.uuid].memory_total_mib
        yield each.uuid, max(each.cores_pct / 100, each.memory_mib / total_mib if total_mib else 0) or 1.0
    if not virtual:
        names = (clean_name(gpu) or "?" for gpu in binding.gpus)
        yield from zip(names, binding.shares or [1.0] * len(binding.gpus), strict=True)


def _at_most_whole(runs: dict[str, list[Share]]) -> tuple[Share, ...]:
    scale = max(sum(part.fraction for parts in runs.values() for part in parts), 1.0)
    return tuple(_joined(parts, scale) for _, parts in sorted(runs.items()))


def _joined(parts: list[Share], scale: float) -> Share:
    if len(parts) == 1:
        return Share(parts[0].allocation, round(parts[0].fraction / scale, 9), parts[0].instances)
    return Share(
        parts[0].allocation,
        round(sum(part.fraction for part in parts) / scale, 9),
        tuple(sorted({instance for part in parts for instance in part.instances})),
        tuple((part.allocation.origin, round(part.fraction / scale, 9)) for part in parts),
    )
