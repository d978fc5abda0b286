"""The labels and annotations by which people opt objects in or protect them, and the one that we set."""

from collectors.cluster.api import Json

# `enabled` opts a namespace or a node in. Any other value exempts a pod or a node.
RECLAIM_LABEL, REPAIR_LABEL, ENABLED = "warpvane/reclaim", "warpvane/repair", "enabled"
# It has the id of the action that cordoned a node.
CORDONED_FOR = "warpvane/cordoned-for"
# A pod that an autoscaler may not evict is left alone here too.
_DO_NOT_EVICT = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


def exemption(metadata: Json, label: str) -> str:
    """A misspelt value exempts too, since its writer can only have meant that."""
    for marks in (metadata.get("labels") or {}, metadata.get("annotations") or {}):
        if marks.get(label, ENABLED) != ENABLED:
            return f"it is marked exempt with {label}"
    return ""


def node_protection(metadata: Json, label: str) -> str:
    is_opted_in = label in (metadata.get("labels") or {})
    return exemption(metadata, label) or ("" if is_opted_in else "it has not opted in")


def pod_protection(metadata: Json) -> str:
    """How its owner has asked that it not be evicted."""
    annotations = metadata.get("annotations") or {}
    marked = (name for name, value in _DO_NOT_EVICT.items() if annotations.get(name) == value)
    return exemption(metadata, RECLAIM_LABEL) or next(
        (f"it has the annotation {each}" for each in marked), ""
    )


def belongs_to_node(metadata: Json) -> bool:
    """A DaemonSet's pod or a static one would come straight back."""
    return any(ref["kind"] in ("DaemonSet", "Node") for ref in metadata.get("ownerReferences") or ())
