"""What a person should do next about a node. Warpvane runs none of these commands."""

import shlex
from collections.abc import Sequence

from msgspec import Struct

from schemas.cluster import CORDONED
from schemas.incidents import Incident
from schemas.nodes import NodeRecord
from sinks.incidents.faults import own_faults


class NodeAdvice(Struct, frozen=True):
    text: str
    command: str | None = None


def advise(record: NodeRecord, name: str, incidents: Sequence[Incident], has_cards: bool) -> NodeAdvice:
    """`name` is what its scheduler calls it, and `incidents` have the most severe first."""
    observed, remedy = record.observed, _remedy(record.node, incidents)
    if record.is_kept_out:
        text = "Automation has kept it out. Contact the vendor, and put it back once it is repaired."
        report = ("warpvane", "nodes", record.node, "--cluster", record.cluster, "--report")
        return (
            NodeAdvice(f"{text} Attach the vendor report.", shlex.join(report))
            if has_cards
            else NodeAdvice(text)
        )
    if record.repair:
        return NodeAdvice("Nothing: automation is repairing it. Putting it back yourself ends that.")
    match record.state:
        case "in_service":
            return NodeAdvice("Nothing.")
        case "failed" if observed.is_down:
            text = f"{observed.reason} {remedy or 'Check its power, console and network.'}"
            return NodeAdvice(text, _command(record, name, "describe"))
        case "failed" | "suspect":
            lead = "It still takes work." if record.state == "failed" else "It can go on working for now."
            return NodeAdvice(f"{lead} {remedy}".strip(), _command(record, name, "close"))
        case "draining":
            return NodeAdvice(
                f"Wait for its work to end, or evict it. {remedy}".strip(), _command(record, name, "work")
            )
        case "in_repair" if record.faults and all(each.ends_with_work for each in record.faults):
            text = f"{remedy} That repair may not show, so resolve its incident once it is done."
            ids = (each.incident_id for each in record.faults)
            return NodeAdvice(text.strip(), shlex.join(("warpvane", "incidents", "resolve", *ids)))
        case "in_repair" if record.faults:
            return NodeAdvice(f"Keep it out until its faults have ended. {remedy}".strip())
        case "in_repair":
            return NodeAdvice(
                "It has no known fault. Put it back when your work on it is done.",
                _command(record, name, "open"),
            )
        case "checking":
            return NodeAdvice(
                "Its faults have ended. Run your diagnostics, and then put it back.",
                _command(record, name, "open"),
            )


def _remedy(node: str, incidents: Sequence[Incident]) -> str:
    faults = (each for incident in incidents for each in own_faults(incident))
    return next((each.action for each in faults if each.node == node and not each.resolved_at), "")


def _command(record: NodeRecord, name: str, purpose: str) -> str | None:
    observed = record.observed
    if observed.scheduler == "slurm":
        reason = record.faults[0].kind if record.faults else "repair"
        return shlex.join(
            {
                "describe": ("scontrol", "show", "node", name),
                "close": ("scontrol", "update", f"NodeName={name}", "State=DRAIN", f"Reason={reason}"),
                "work": ("squeue", f"--nodelist={name}"),
                "open": ("scontrol", "update", f"NodeName={name}", "State=RESUME"),
            }[purpose]
        )
    if not observed.scheduler:
        return None
    # A taint, or a deletion, is not undone by an uncordon.
    reopen = ("uncordon", name) if observed.reason == CORDONED else ("describe", "node", name)
    arguments = {
        "describe": ("describe", "node", name),
        "close": ("cordon", name),
        "work": ("drain", name, "--ignore-daemonsets"),
        "open": reopen,
    }
    return shlex.join(("kubectl", *arguments[purpose]))
