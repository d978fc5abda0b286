"""Each node's state on its way out of service and back."""

from schemas.nodes import NodeState
from warpvane.web.api import MaybeText, Page, Paging, Routes, Search, Text, TextFile, View, WholeView, matches
from warpvane.web.views.node_states import (
    NodeDetail,
    NodeStatus,
    count_states,
    node_detail,
    shown_rows,
    statuses,
)
from warpvane.web.views.vendor_report import node_report

routes = Routes("nodes")


class NodeStatusPage(Page[NodeStatus], kw_only=True):
    """`counts` has the nodes in each state, under every filter but `state`."""

    counts: dict[NodeState, int]


@routes.get("/node-states")
def list_node_states(
    view: View, paging: Paging, state: NodeState | None = None, pool: MaybeText = None, q: Search = ""
) -> NodeStatusPage:
    """Each node's state, with its faults and its last change. Failed nodes come first."""
    rows = [o for o in shown_rows(view) if pool in (None, o.pool) and matches(q, o.node, o.pool)]
    page = paging.of(row for row in rows if state in (None, row.state))
    return NodeStatusPage(
        statuses(view, page.items), page.total, page.next, page.previous, counts=count_states(rows)
    )


@routes.get("/node")
def get_node(view: WholeView, cluster: Text, node: Text) -> NodeDetail:
    """One node's state, history, faults and next step."""
    return node_detail(view, cluster, node)


@routes.get("/node/report")
def export_node_report(view: WholeView, cluster: Text, node: Text) -> TextFile:
    """The record of each of its faulty cards as plain text, for a vendor return."""
    return TextFile(node_report(view, node_detail(view, cluster, node)), f"node-{node}.txt")
