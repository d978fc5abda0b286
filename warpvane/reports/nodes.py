"""Prints nodes' states, and one node's history, in a terminal."""

from collections.abc import Mapping, Sequence

from rich.console import Console

from schemas.nodes import NodeChange, NodeState
from schemas.text import counted, listed
from warpvane.reports.terminal import moment, say
from warpvane.web.views.node_states import NodeDetail, NodeStatus

_STYLES = {"in_service": "green", "suspect": "bold yellow", "failed": "bold red"}


def _heading(console: Console, node: NodeStatus) -> None:
    state = node.state + ", kept out" * (node.repair_step == "kept_out")
    where = f" in {node.cluster}" + f", pool {node.pool}" * bool(node.pool)
    styled = state, _STYLES.get(node.state, "bold cyan")
    say(console, (node.node, "bold"), f"{where}: ", styled, f" since {moment(node.since)}")


def _why(change: NodeStatus | NodeChange) -> str:
    return change.reason + f" (by {change.by})" * bool(change.by)


def _print_stale(console: Console, clusters: Sequence[str]) -> None:
    if clusters:
        say(
            console,
            f"Nothing recent has come from {listed(clusters, 8)}, so this is what was last known.",
            label="Stale",
        )


def print_nodes(
    console: Console, nodes: Sequence[NodeStatus], counts: Mapping[NodeState, int], stale: Sequence[str]
) -> None:
    # The healthy ones come last, and would push the others off the screen if they had a line each.
    healthy: dict[str, list[str]] = {}
    for node in nodes:
        if node.state == "in_service":
            healthy.setdefault(node.cluster, []).append(node.node)
            continue
        _heading(console, node)
        if node.faults:
            say(console, f"{node.faults[0].summary} ({node.faults[0].incident_id[:6]})", indent=2)
        if not node.faults or node.source != "incident":
            say(console, _why(node), indent=2)
    for cluster, names in healthy.items():
        say(console, ("in_service", _STYLES["in_service"]), f" in {cluster}: {listed(names, 100)}")
    by_state = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    say(
        console,
        f"{counted(sum(counts.values()), 'node')}: {by_state}." if by_state else "No node has reported.",
    )
    _print_stale(console, stale)


def print_node(console: Console, node: NodeDetail, is_stale: bool) -> None:
    _heading(console, node)
    _print_stale(console, [node.cluster] * is_stale)
    if node.out_since:
        say(console, f"It has taken no work since {moment(node.out_since)}.", indent=2)
    for fault in node.faults:
        say(console, f"{fault.summary} ({fault.incident_id[:6]})", indent=2, label="Fault")
    say(console, node.next_step.text, indent=2, label="Next")
    if node.next_step.command:
        say(console, f"`{node.next_step.command}`", indent=2, label="Run")
    say(console, ("History, oldest first", "bold"))
    for each in reversed(node.history):
        say(console, f"{moment(each.at)}  ", (each.state or "left", "bold"), f"  {each.source}", indent=2)
        ids = ", ".join(id[:6] for id in each.incident_ids)
        say(console, _why(each) + f" [{ids}]" * bool(ids), indent=4)
