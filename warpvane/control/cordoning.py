"""Cordons and uncordons a Kubernetes node, in a way that shows afterwards who did it."""

from collectors.cluster.api import Api, Json
from collectors.cluster.nodes import managers_of
from warpvane.control.marks import CORDONED_FOR

RECLAIM_SOURCE, REPAIR_SOURCE = "warpvane-reclaim", "warpvane-repair"


def set_cordon(
    api: Api, source: str, name: str, precondition: Json, action_id: str | None, dry_run: bool = False
) -> None:
    """With no `action_id` it uncordons. `precondition` has the node's `uid`, or its `resourceVersion` too."""
    patch = {
        "metadata": precondition | {"annotations": {CORDONED_FOR: action_id}},
        "spec": {"unschedulable": True if action_id else None},
    }
    api.send("PATCH", f"/api/v1/nodes/{name}?fieldManager={source}{'&dryRun=All' * dry_run}", patch)


def cordoned_by(node: Json) -> set[str]:
    """The field managers of its cordon. An annotation would outlast a person's uncordon and new cordon."""
    return {each.get("manager", "") for each in managers_of(node["metadata"], "unschedulable")}
