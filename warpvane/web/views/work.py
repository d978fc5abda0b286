"""What waits, runs and is done in a cluster, each piece in one pool."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from msgspec.structs import replace

from detectors.scheduling import work as queues
from schemas.clock import MAX_TIME_MS, to_datetime
from schemas.cluster import SLURM_GPU, FleetObject, Pod, QueuedWork
from warpvane.reports.waiting import Queued
from warpvane.web.views.models import Node, Work, WorkKind
from warpvane.web.views.nodes import NodeView
from warpvane.web.views.workloads import UnitShare, mean_by_share, wholly_idle_since


def _moment(time_ms: int | None) -> datetime | None:
    return to_datetime(min(time_ms, MAX_TIME_MS)) if time_ms and time_ms > 0 else None


def _activity_pct(held: Sequence[UnitShare]) -> float | None:
    return mean_by_share([each.readings.activity_pct for each in held], [each.share for each in held])


def placed_work(
    objects: Iterable[FleetObject], nodes: Sequence[NodeView], held: Iterable[UnitShare]
) -> list[Work]:
    by_name = {each.node.name: each.node for each in nodes}
    on_node: dict[tuple[str, str], list[UnitShare]] = defaultdict(list)
    for each in held:
        on_node[each.gpu.node, each.occupant.run].append(each)
    found, pod_runs = [], set()
    jobs: dict[tuple[str, str], list[Pod]] = defaultdict(list)
    for pod in objects:
        if isinstance(pod, Pod) and pod.state != "waiting" and (node := by_name.get(pod.node)):
            pod_runs.add((pod.node, pod.run))
            if pod.slurm:
                jobs[node.pool, pod.run].append(pod)
                continue
            own = [] if pod.state == "finished" else on_node.get((pod.node, pod.run), [])
            found.append(_of_pod(pod, node, [o for o in own if o.occupant.pod == pod.name] or own))
    found += (_of_slurm_job(parts, by_name, on_node) for parts in jobs.values())
    runs: dict[tuple[str, str], list[UnitShare]] = defaultdict(list)
    for key, own in on_node.items():
        if key not in pod_runs:
            runs[own[0].gpu.pool, key[1]] += own
    since_ms = (
        {(gpu.node, gpu.id): gpu.held_since_ms for each in nodes for gpu in each.usages} if runs else {}
    )
    return found + [_of_run(own, since_ms) for own in runs.values()]


def _of_pod(pod: Pod, node: Node, held: Sequence[UnitShare]) -> Work:
    return Work(
        cluster=node.cluster,
        pool=node.pool,
        project=node.project,
        kind="pod",
        namespace=pod.namespace,
        name=pod.name,
        workload=pod.workload,
        state="done" if pod.state == "finished" else "running",
        uid=pod.uid,
        owner_kind=pod.owner_kind,
        team=pod.team,
        workload_class=pod.workload_class,
        node=pod.node,
        priority=pod.priority,
        requests=queues.gpu_units(pod.requests),
        since=_moment(pod.created_ms),
        reason=pod.exit_reason if pod.state == "finished" else pod.reason,
        restarts=pod.restarts,
        exit_code=pod.exit_code,
        activity_pct=_activity_pct(held),
        idle_since=wholly_idle_since(held),
        hung=any(each.unit.hung for each in held),
    )


def _of_slurm_job(
    parts: Sequence[Pod], nodes: Mapping[str, Node], on_node: Mapping[tuple[str, str], list[UnitShare]]
) -> Work:
    first = min(parts, key=lambda each: each.name)
    held = [o for each in parts if each.state != "finished" for o in on_node.get((each.node, each.run), ())]
    return replace(
        _of_pod(first, nodes[first.node], held),
        kind="run",
        name=first.run,
        priority=None,
        requests={SLURM_GPU: sum(each.requests.get(SLURM_GPU, 0) for each in parts)},
        queue=first.slurm.partition if first.slurm else "",
    )


def _of_run(held: Sequence[UnitShare], since_ms: Mapping[tuple[str, str], int | None]) -> Work:
    who, gpu = held[0].occupant, held[0].gpu
    return Work(
        cluster=gpu.cluster,
        pool=gpu.pool,
        project=gpu.project,
        kind="run",
        namespace=who.namespace,
        name=who.run,
        workload=who.workload,
        state="running",
        team=who.team,
        workload_class=who.workload_class,
        node=gpu.node,
        requests={"GPU": round(sum(each.share for each in held), 3)},
        since=_moment(min(since_ms[each.gpu.node, each.gpu.id] or 0 for each in held)),
        activity_pct=_activity_pct(held),
        idle_since=wholly_idle_since(held),
        hung=any(each.unit.hung for each in held),
    )


def held_work(cluster: str, objects: Iterable[FleetObject]) -> Iterator[Work]:
    """Work that is on hold. It is in no queue, and waits for someone to release it, or for another job."""
    for each in objects:
        if isinstance(each, QueuedWork) and each.held:
            yield _on_hold(cluster, each, each.scheduler, each.requests, each.queue)
        elif isinstance(each, Pod) and each.slurm and each.is_held:
            work = queues.of_slurm_job(each, each.slurm)
            held = _on_hold(cluster, each, "run", work.requests, work.queue)
            yield replace(held, team=each.team, reason=each.reason, jobs=work.jobs)


def _on_hold(
    cluster: str, found: Pod | QueuedWork, kind: WorkKind, requests: Mapping[str, float], queue: str
) -> Work:
    return Work(
        cluster=cluster,
        pool=None,
        project="",
        kind=kind,
        namespace=found.namespace,
        name=found.name,
        workload=found.workload,
        state="held",
        priority=found.priority,
        requests=queues.gpu_units(requests),
        since=_moment(found.created_ms),
        queue=queue,
    )


class _PoolGuesser:
    """Waiting work has no pool yet, so this picks the likeliest of the pools that could take it."""

    def __init__(self, nodes: Sequence[NodeView], placed: Iterable[Work]) -> None:
        self._projects = {each.node.pool: each.node.project for each in nodes}
        self._workloads = Counter(
            (each.namespace, each.workload, each.pool)
            for each in placed
            if each.project == self._projects[each.pool or ""]
        )
        self._namespaces = Counter((namespace, pool) for namespace, _, pool in self._workloads)

    def of(self, work: queues.Work, fitting: Counter[str]) -> tuple[str | None, str]:
        """The work's pool and project. The pool may be a guess, but the project is given only if certain."""
        if not fitting:
            return None, ""
        same = [each for each in fitting if self._workloads[work.namespace, work.workload, each]]
        likely = same or [each for each in fitting if self._namespaces[work.namespace, each]] or list(fitting)
        pool = max(likely, key=fitting.__getitem__)
        return pool, self._projects[pool] if len({self._projects[o] for o in same or fitting}) == 1 else ""


def waiting_in_line(
    cluster: str,
    queue: Sequence[Queued],
    objects: Sequence[FleetObject],
    nodes: Sequence[NodeView],
    placed: Sequence[Work],
) -> Iterator[Work]:
    """By priority, and then by age."""
    if not queue:
        return
    guesser = _PoolGuesser(nodes, placed)
    pods = {each.key: each for each in objects if isinstance(each, Pod) and each.state == "waiting"}
    for work, why, fitting_nodes in sorted(queue, key=lambda each: -(each.work.priority or 0)):
        by_pool = Counter[str]()
        for (name, _), count in fitting_nodes.items():
            by_pool[name] += count
        (pool, project), pod = guesser.of(work, by_pool), pods.get(work.key)
        yield Work(
            cluster=cluster,
            pool=pool,
            project=project,
            kind="run" if work.source == "slurm" else work.source,
            namespace=work.namespace,
            name=work.name,
            workload=work.workload,
            state="waiting",
            uid=pod.uid if pod else "",
            owner_kind=pod.owner_kind if pod else "",
            team=work.team,
            workload_class=work.workload_class,
            priority=work.priority,
            requests=queues.gpu_units(work.requests),
            since=_moment(work.since_ms),
            reason=work.reason,
            queue=work.queue,
            jobs=work.jobs,
            other_pools=tuple(sorted(by_pool.keys() - {pool})),
            cause=why.cause,
            detail=why.detail,
        )
