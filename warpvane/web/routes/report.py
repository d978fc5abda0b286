"""The report on a period, and lemons."""

from datetime import datetime, timedelta
from typing import Annotated

from fastapi import Query
from msgspec.structs import replace

from schemas.clock import to_datetime
from warpvane.reliability.lemons import USUAL_PERIOD, as_rank, lemon_report, shown_records
from warpvane.reliability.models import LemonReport, NodeRank
from warpvane.reports.fleet.models import FleetReport
from warpvane.reports.fleet.report import Audience, make_report
from warpvane.reports.html.fleet_report import render_fleet_report
from warpvane.web.api import Routes, Shared, Text, TextFile, View, WholeView
from warpvane.web.views.fleet import FleetView, NotFoundError

routes = Routes("report")

Days = Annotated[int, Query(ge=1, le=366, description="How far back from now.")]


class HtmlFile(TextFile):
    media_type = "text/html"


class _Caller(Audience):
    def __init__(self, view: FleetView) -> None:
        super().__init__(view.cluster)
        self._view, self.projects = view, view.projects
        self.shows_incident = None if view.projects is None else view.shows_incident

    def shows_pool(self, cluster: str, pool: str) -> bool:
        return self._view.shows_pool(cluster, pool)

    def shows_node(self, cluster: str, node: str) -> bool:
        return self._view.shows(self._view.project_of_node(cluster, node))


def _period(view: FleetView, days: int) -> tuple[datetime, datetime]:
    return (now := to_datetime(view.now_ms)) - timedelta(days=days), now


def _redacted_rank(view: FleetView, rank: NodeRank) -> NodeRank:
    """A project sees its own node's record in figures, but no incident that is another's."""
    if view.scope is None:
        return rank
    return replace(rank, incident_ids=tuple(filter(view.shows_id, rank.incident_ids)))


def _redacted(view: FleetView, found: LemonReport) -> LemonReport:
    lemons, others = ([_redacted_rank(view, each) for each in own] for own in (found.lemons, found.others))
    return replace(found, lemons=lemons, others=others)


@routes.get("/report")
def get_report(view: View, shared: Shared, days: Days = 7) -> FleetReport:
    """Goodput, money lost, the costliest incidents, lemons, response times and what was reclaimed."""
    rank, period = shared.rankings.until_now, _period(view, days)
    report = make_report(view.database, view.prices, rank, _Caller(view), *period)
    return replace(report, reliability=_redacted(view, report.reliability))


@routes.get("/report/export")
def export_report(view: View, shared: Shared, days: Days = 7) -> HtmlFile:
    """The same as one HTML page with charts."""
    report = get_report(view, shared, days)
    return HtmlFile(render_fleet_report(report, view.cluster), f"gpu-report-{report.until:%Y-%m-%d}.html")


@routes.get("/lemons")
def list_lemons(view: View, shared: Shared, days: Days = USUAL_PERIOD.days) -> LemonReport:
    """Nodes and GPUs that fail more than their load explains, time between failures, and time to repair."""
    return _redacted(view, lemon_report(shared.rankings.until_now(*_period(view, days)), view.shows_pool))


@routes.get("/node/reliability")
def get_node_reliability(
    view: WholeView, shared: Shared, cluster: Text, node: Text, days: Days = USUAL_PERIOD.days
) -> NodeRank:
    """One node's failures against its peers', whether or not it is a lemon."""
    for record in shown_records(shared.rankings.until_now(*_period(view, days)), view.shows_pool):
        if record.key == (cluster, node):
            return _redacted_rank(view, as_rank(record))
    raise NotFoundError("that node has no time on record in this period")
