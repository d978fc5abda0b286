"""Workloads, and the pods and jobs that they consist of."""

from typing import Annotated, Literal

from fastapi import Query

from schemas.clock import HOUR_MS
from schemas.cluster import WorkloadClass
from sinks.history.metric_reader import Trace, read_workload_history
from warpvane.web.api import Hours, MaybeText, Page, Paging, Routes, Search, Text, View, WholeView, matches
from warpvane.web.views.models import Work, WorkKind, Workload, WorkState
from warpvane.web.views.workload_page import WorkloadDetail, workload_detail

routes = Routes("work")
_SETTLED_MINUTES = 9


class WorkPage(Page[Work], kw_only=True):
    """`jobs` is more than `total` where an item stands for a Slurm array, or for like jobs behind it."""

    jobs: int


@routes.get("/workloads")
def list_workloads(
    view: View,
    paging: Paging,
    state: Literal["idle", "running"] | None = None,
    sort: Literal["cost", "activity", "idle_cost"] = "cost",
    pool: MaybeText = None,
    q: Search = "",
) -> Page[Workload]:
    """What each workload holds in each pool, with its last ten minutes.

    One is `idle` if any of its units is, and `running` if any isn't. `activity` puts the least active first.
    """
    found = [
        each
        for pool_view in view.pools
        for each in pool_view.workloads
        if pool in (None, each.pool)
        and (state is None or (each.idle_units if state == "idle" else each.units - each.idle_units))
        and matches(q, each.namespace, each.workload, each.team)
    ]
    found.sort(key=lambda each: -(each.idle_usd_per_hour if sort == "idle_cost" else each.usd_per_hour))
    if sort == "activity":
        found.sort(key=_recent_pct)
    return paging.of(found)


def _recent_pct(workload: Workload) -> tuple[bool, int]:
    """A sort key that puts the least active first, and a workload that is only starting up last."""
    known = [each for each in workload.minutes if each is not None]
    return len(known) < _SETTLED_MINUTES, round(sum(known) / len(known)) if known else 100


@routes.get("/workload")
def get_workload(view: WholeView, cluster: Text, namespace: Text, workload: Text) -> WorkloadDetail:
    """One workload: what it holds, what it has cost in 30 days, and its baselines."""
    return workload_detail(view.narrowed(cluster), cluster, namespace, workload)


@routes.get("/workload/history")
def get_workload_history(
    view: WholeView, cluster: Text, namespace: Text, workload: Text, hours: Hours = 6
) -> Trace:
    """The mean of its GPUs' metrics over time."""
    pools, until_ms = view.pool_names(), view.cluster_view(cluster).at_ms or view.now_ms
    period_ms = max(until_ms - hours * HOUR_MS, 0), until_ms
    return read_workload_history(
        view.database, cluster, namespace, workload, *period_ms, None if pools is None else pools[cluster]
    )


@routes.get("/work")
def list_work(
    view: View,
    paging: Paging,
    state: WorkState | None = None,
    pool: MaybeText = None,
    workload_class: WorkloadClass | None = None,
    namespace: MaybeText = None,
    workload: MaybeText = None,
    unplaced: Annotated[bool, Query(description="Only what is in no pool.")] = False,
    q: Search = "",
) -> WorkPage:
    """Pods, queue entries and Slurm jobs. Those that wait come first, in line, and then the newest."""
    found = [
        each
        for each in view.all_work()
        if state in (None, each.state)
        and (each.pool is None if unplaced else pool in (None, each.pool))
        and workload_class in (None, each.workload_class)
        and namespace in (None, each.namespace)
        and workload in (None, each.workload)
        and matches(q, each.namespace, each.name, each.workload, each.team, each.node)
    ]
    page = paging.of(sorted(found, key=_in_line))
    return WorkPage(page.items, page.total, page.next, page.previous, jobs=sum(each.jobs for each in found))


@routes.get("/work/item")
def get_work(view: WholeView, cluster: Text, kind: WorkKind, namespace: Text, name: Text) -> Work:
    """One of those."""
    return view.work(cluster, kind, namespace, name)


def _in_line(work: Work) -> tuple[int, int, float]:
    since_s = work.since.timestamp() if work.since else 0
    return (
        (work.pool is None, work.position, since_s) if work.position else (2, work.state == "done", -since_s)
    )
