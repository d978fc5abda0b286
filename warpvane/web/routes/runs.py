"""A workload's runs, and the story of each."""

from typing import Annotated

from fastapi import Query

from sinks.runs.search import WorkloadKey
from warpvane.web.api import Page, Paging, Routes, Text, WholeView
from warpvane.web.views.runs import Run, RunStory, has_failed, run_story, runs_of, summaries

routes = Routes("work")


@routes.get("/runs")
def list_runs(
    view: WholeView,
    paging: Paging,
    cluster: Text,
    namespace: Text,
    workload: Text,
    failed: Annotated[bool, Query(description="Only those in which an attempt failed.")] = False,
) -> Page[Run]:
    """A workload's last 200 runs, the latest first."""
    view.cluster_view(cluster)
    own = WorkloadKey(cluster, namespace, workload).condition
    page = paging.of(runs_of(view, cluster, own, *[has_failed()] * failed))
    return Page(summaries(view, cluster, page.items), page.total, page.next, page.previous)


@routes.get("/run")
def get_run(view: WholeView, cluster: Text, run: Text) -> RunStory:
    """One run's story in order, why it ended, and what it cost."""
    view.cluster_view(cluster)
    return run_story(view, cluster, run)
