"""Notes on an incident whose work it is about, and whose work it has hit."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from detectors.cluster import Allocation, Cluster, Gpu, Node, find_gpu
from detectors.findings import Owner, owner_of
from schemas.incidents import MAX_PODS_LISTED, MAX_WORK_LISTED, AffectedWork, Incident
from stream_jobs.pipeline.incidents.faults import is_hardware_fault


def with_work(own: Incident, owner: Owner | None, cluster: Cluster, has_moved: bool) -> Incident:
    """`own` has just taken in a finding that named `owner`. It `has_moved` if it now blames other GPUs."""
    blamed = [share.allocation for gpu in _blamed_gpus(own, cluster) for share in gpu.shares]
    if owner:
        own = _with_owner(own, owner, blamed, cluster, has_moved)
    # The incident stays with its pool's project, which may not see the work of the pool that a node moves to.
    has_left_pool = own.pool and own.pool not in (node.pool for node in _nodes(own, cluster))
    if has_left_pool or not is_hardware_fault(own):
        return own
    hit = filter(None, [*map(owner_of, blamed), owner])
    return replace(own, affected=_affected(own.affected, hit))


def _with_owner(
    own: Incident, owner: Owner, blamed: list[Allocation], cluster: Cluster, has_moved: bool
) -> Incident:
    names = owner._asdict()
    del names["pods"]
    # A storm of Xids must not go through a run of thousands of GPUs for each line.
    is_known = owner.run and owner.run == own.run and not has_moved and (own.pods or not owner.pods)
    if is_known:
        return replace(own, **names)
    members = cluster.run_members(owner.run) if owner.run else ()
    rest = [share.allocation for gpu in members for share in gpu.shares]
    first, others = ([each.pod for each in some if each.run == owner.run] for some in (blamed, rest))
    pods = _unique([*first, *owner.pods, *others])
    return replace(own, **names, pods=pods[:MAX_PODS_LISTED], pod_count=len(pods))


def _nodes(own: Incident, cluster: Cluster) -> Iterator[Node]:
    return filter(None, map(cluster.node, own.nodes))


def _blamed_gpus(own: Incident, cluster: Cluster) -> Iterator[Gpu]:
    """Where no GPU is named, all that its nodes have."""
    for ref in own.faulty_gpus:
        if (node := cluster.node(ref.node)) and (gpu := find_gpu(node, ref)):
            yield gpu
    for node in () if own.gpus else _nodes(own, cluster):
        yield from sorted(node.gpus.values(), key=lambda gpu: gpu.order)


def _affected(known: Iterable[AffectedWork], hit: Iterable[Owner]) -> tuple[AffectedWork, ...]:
    by_run = {each.run: each for each in known}
    for each in hit:
        if each.run and (each.workload or each.user):
            earlier = by_run[each.run].pods if each.run in by_run else ()
            by_run[each.run] = AffectedWork(
                run=each.run,
                workload=each.workload,
                namespace=each.namespace,
                team=each.team,
                user=each.user,
                pods=_unique([*earlier, *each.pods])[:MAX_PODS_LISTED],
                slurm_job=each.slurm_job,
            )
    return tuple(by_run.values())[:MAX_WORK_LISTED]


def _unique(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, names)))
