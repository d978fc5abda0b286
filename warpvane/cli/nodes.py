"""`nodes`: each node's state, or one node's history, faults and next step."""

from typing import Annotated

import typer

from schemas.clock import to_ms
from schemas.errors import UserError
from schemas.nodes import NODE_STATES
from schemas.text import listed
from sinks.clock import wall_clock
from sinks.nodes.records import list_states
from warpvane.cli.shared.database import open_database
from warpvane.cli.shared.options import (
    ClusterOption,
    ConfigOption,
    DatabaseOption,
    JsonOption,
    common_settings_from,
    print_json,
)
from warpvane.names import check_known
from warpvane.reports.nodes import print_node, print_nodes
from warpvane.reports.terminal import new_console
from warpvane.web.views.fleet import FleetView
from warpvane.web.views.node_states import NodeDetail, count_states, node_detail, shown_rows, statuses
from warpvane.web.views.vendor_report import node_report
from warpvane.web.views.view_cache import ViewCache


def nodes(
    node: Annotated[str | None, typer.Argument(metavar="[NODE]", help="One node, for its history.")] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"Only {', '.join(NODE_STATES)}. Repeatable.",
            autocompletion=lambda: NODE_STATES,
        ),
    ] = None,
    report: Annotated[
        bool, typer.Option("--report", help="Print the vendor report on NODE's faulty cards.")
    ] = False,
    cluster: ClusterOption = None,
    as_json: JsonOption = False,
    database: DatabaseOption = None,
    config: ConfigOption = None,
) -> None:
    """List nodes by state, or show one node's history, faults and next step.

    Example: warpvane nodes --state failed --state in_repair
    Example: warpvane nodes gpu-17  # Who or what took it out, and what to do next
    """
    for each in state or ():
        check_known("state", each, list(NODE_STATES))
    if report and (node is None or as_json):
        raise UserError("--report needs a node's name, and is plain text; it can't go with --json")
    if state and node is not None:
        raise UserError("--state filters the list, so it can't go with a node's name")
    prices = common_settings_from(config).price_list()
    with open_database(config, database, cluster) as (opened, _):
        views = ViewCache(opened, prices).cluster_views()
        view = FleetView(opened, prices, views, to_ms(wall_clock()), cluster=cluster)
        if node is not None:
            _show_one(view, node_detail(view, _cluster_of(view, node), node), report, as_json)
            return
        rows = shown_rows(view)
        found = statuses(view, [row for row in rows if not state or row.state in state])
    if as_json:
        print_json({"nodes": found})
    else:
        stale = sorted(name for name in {row.cluster for row in rows} if view.has_gone_quiet(name))
        print_nodes(new_console(), found, count_states(rows), stale)


def _show_one(view: FleetView, detail: NodeDetail, report: bool, as_json: bool) -> None:
    if report:
        print(node_report(view, detail), end="")
    elif as_json:
        print_json(detail)
    else:
        print_node(new_console(), detail, view.has_gone_quiet(detail.cluster))


def _cluster_of(view: FleetView, node: str) -> str:
    rows = [row for row in list_states(view.database) if view.cluster in (None, row.cluster)]
    check_known("node", node, sorted({row.node for row in rows}))
    clusters = sorted(row.cluster for row in rows if row.node == node)
    if clusters[1:]:
        raise UserError(
            f"the clusters {listed(clusters, 8)} each have a node {node!r}; choose one with --cluster"
        )
    return clusters[0]
