"""A GPU node's pool, price class and sharing, under each cloud's labels."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Literal

from collectors.cluster.api import Json
from collectors.cluster.objects import conditions_of
from collectors.cluster.requests import is_gpu, read_amounts, reported
from schemas.clock import to_ms
from schemas.cluster import CORDONED, Closing, ClusterNode, Sharing, Taint
from schemas.vendors import partitions_per_gpu

_POOL_LABELS = (
    "karpenter.sh/nodepool",
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "kubernetes.azure.com/agentpool",
)
_SPOT_LABELS = {
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("eks.amazonaws.com/capacityType", "SPOT"),
    ("karpenter.sh/capacity-type", "spot"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
}
_RESERVED_LABELS = {
    ("eks.amazonaws.com/capacityType", "CAPACITY_BLOCK"),
    ("karpenter.sh/capacity-type", "reserved"),
}
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.azure.com/sku-gpu-name",
)
# These find a node whose device plugin never started, or whose GPUs are offered through DRA.
_PRESENCE_LABELS = {
    ("nvidia.com/gpu.present", "true"),
    ("feature.node.kubernetes.io/pci-10de.present", "true"),
    ("kubernetes.azure.com/accelerator", "nvidia"),
    ("feature.node.kubernetes.io/amd-gpu", "true"),
}
_PARTITION_LABELS = ("amd.com/compute-memory-partition", "amd.com/gpu.compute-memory-partition")
_STRATEGY_LABELS = ("cloud.google.com/gke-gpu-sharing-strategy", "nvidia.com/gpu.sharing-strategy")
# Autoscalers drain a node under a taint, without cordoning it.
_LEAVING_TAINTS = {
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupted",
    "cloud.google.com/impending-node-termination",
}
# Most taints only reserve a node, so one closes it only if its key says so, as medik8s.io/drain does.
_CLOSING_TAINT = re.compile(
    r"(.*/)?([^/]*[-_.])?(out-of-service|maintenance|repair|drain|quarantined?)", re.I
)
# Field managers. A browser is OpenShift's console or Headlamp. Warpvane closes a node only after its alert.
_PEOPLES_TOOLS = re.compile(r"(kubectl|oc|k9s|Mozilla|warpvane)\b")
# Feature discovery gives a node about 8,000. A node with too many is still reported, without them.
_MAX_LABEL_CHARS = 32_000
MAX_NODE_BYTES = 4 * _MAX_LABEL_CHARS


def read_node(item: Json, pool_label: str = "") -> ClusterNode | None:
    labels, status = item["metadata"].get("labels") or {}, item.get("status", {})
    model, pairs = _first(labels, _MODEL_LABELS), set(labels.items())
    if not (any(map(is_gpu, status.get("capacity", {}))) or model or pairs & _PRESENCE_LABELS):
        return None
    offered = reported(read_amounts(status.get("allocatable")))
    advertised = {name: count for name, count in offered.items() if is_gpu(name)}
    return ClusterNode(
        name=item["metadata"]["name"],
        state=node_state(item),
        pool=_first(labels, (pool_label, *_POOL_LABELS)),
        instance_type=labels.get("node.kubernetes.io/instance-type", ""),
        capacity_type="spot"
        if pairs & _SPOT_LABELS
        else "reserved"
        if pairs & _RESERVED_LABELS
        else "on_demand",
        gpu_model=re.sub(r"(-MIG-.*|-SHARED)$", "", model),
        sharing=_sharing(item["metadata"], model, advertised),
        advertised=advertised,
        labels=labels if sum(len(key) + len(value) for key, value in pairs) <= _MAX_LABEL_CHARS else None,
        taints=read_taints(item),
        allocatable={name: amount for name, amount in offered.items() if name not in advertised},
        uid=item["metadata"].get("uid", ""),
        closing=_closing(item),
    )


def read_taints(item: Json) -> tuple[Taint, ...]:
    return tuple(
        Taint(each["key"], each.get("value", ""), each["effect"])
        for each in item.get("spec", {}).get("taints", ())
        if each.get("effect") in ("NoSchedule", "NoExecute")
    )


def _first(labels: Mapping[str, str], names: Iterable[str]) -> str:
    return next((labels[name] for name in names if labels.get(name)), "")


def node_state(item: Json) -> Literal["ready", "not_ready", "cordoned"]:
    if _closing(item):
        return "cordoned"
    return "ready" if conditions_of(item).get("Ready", {}).get("status") == "True" else "not_ready"


def _closing(item: Json) -> Closing | None:
    spec, metadata = item.get("spec", {}), item["metadata"]
    if spec.get("unschedulable"):
        owner = next(iter(managers_of(metadata, "unschedulable")), {})
        at_ms = to_ms(datetime.fromisoformat(owner["time"])) if owner.get("time") else 0
        manager = owner.get("manager", "")
        is_known = not manager or _PEOPLES_TOOLS.match(manager)
        return Closing(manager, CORDONED, max(at_ms, 0), "person" if is_known else "program")
    if keys := closing_taints(item):
        # All taints are one field, which the node controller takes over whenever it adds one of its own.
        manager = next((each.get("manager", "") for each in managers_of(metadata, "taints")), "")
        return Closing(
            "" if manager == "kube-controller-manager" else manager,
            f"It has the taint {keys[0]}.",
            origin="program"
            if keys[0] in _LEAVING_TAINTS
            else "person"
            if _PEOPLES_TOOLS.match(manager)
            else "repairer",
        )
    return Closing(how="It is being deleted.", origin="program") if "deletionTimestamp" in metadata else None


def closing_taints(item: Json) -> list[str]:
    keys = [
        taint["key"] for taint in item.get("spec", {}).get("taints", ()) if taint["key"] in _LEAVING_TAINTS
    ]
    return keys + [taint.key for taint in read_taints(item) if _CLOSING_TAINT.fullmatch(taint.key)]


def managers_of(metadata: Json, spec_field: str) -> list[Json]:
    entries = metadata.get("managedFields") or ()
    return [each for each in entries if f"f:{spec_field}" in (each.get("fieldsV1") or {}).get("f:spec", ())]


def _sharing(metadata: Json, model: str, advertised: Mapping[str, float]) -> Sharing:
    labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
    offered = " ".join(name for name, count in advertised.items() if count)
    if "volcano.sh/vgpu" in offered or "hami.io/node-nvidia-register" in annotations:
        return "vgpu"
    if "mig-" in offered or "-MIG-" in model or "cloud.google.com/gke-gpu-partition-size" in labels:
        return "mig"
    modes = [*offered.split(), _first(labels, _PARTITION_LABELS)]
    if any((partitions_per_gpu(mode) or 1) > 1 for mode in modes):
        # AMD's partitions, like MIG's slices, each have compute units of their own.
        return "mig"
    if (strategy := _first(labels, _STRATEGY_LABELS)) == "mps":
        return "mps"
    # Older feature discovery has no strategy label, and shows sharing only in these names.
    shared = strategy.startswith("time-") or ".shared" in offered or model.endswith("-SHARED")
    return "time_slicing" if shared else "none"
