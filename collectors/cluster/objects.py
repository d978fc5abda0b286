"""The little that we keep of pods, nodes and queued work. Commands and environments are never kept."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Literal

from kubernetes.utils import parse_quantity

from collectors.cluster.api import Json
from collectors.cluster.owners import Owners, controller_of
from collectors.settings import KubernetesSettings
from schemas.clock import to_ms
from schemas.cluster import ClusterNode, Pod, QueuedWork, Sharing, VirtualGpu

_GPU_PREFIXES = ("nvidia.com/gpu", "nvidia.com/mig-", "volcano.sh/vgpu")
_MAX_REASON_CHARS = 500
_VIRTUAL_GPU_ANNOTATIONS = ("hami.io/vgpu-devices-allocated", "volcano.sh/vgpu-ids-new")
_VIRTUAL_GPU = re.compile(r"(GPU-[\w-]{1,64})[^,:;]{0,64},[^,:;]{0,64},(\d{1,9}),(\d{1,4})")
_POD_GROUP_STATES = {"Running": "running", "Unknown": "running", "Completed": "finished"}

_POOL_LABELS = (
    "karpenter.sh/nodepool",
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "kubernetes.azure.com/agentpool",
)
_SPOT_LABELS = {
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "eks.amazonaws.com/capacityType": "SPOT",
    "karpenter.sh/capacity-type": "spot",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)
_GPU_NODE_LABELS = ("nvidia.com/gpu.present", "feature.node.kubernetes.io/pci-10de.present", *_MODEL_LABELS)


def _amounts(resources: Mapping[str, Any] | None) -> dict[str, float]:
    """GPUs of every kind, CPUs in cores and memory in bytes."""
    return {
        name: value
        for name, amount in (resources or {}).items()
        if (name in ("cpu", "memory") or _is_gpu(name))
        and 0 <= (value := float(parse_quantity(amount))) < 1e30
    }


def _is_gpu(resource: str) -> bool:
    return resource.startswith(_GPU_PREFIXES)


def _wants_gpus(requests: Mapping[str, float]) -> bool:
    return any(amount and _is_gpu(name) for name, amount in requests.items())


def _pod_requests(spec: Json) -> dict[str, float]:
    """Containers and sidecars add up, while an ordinary init container runs alone."""
    total: dict[str, float] = defaultdict(float)
    init = spec.get("initContainers", ())
    for container in sorted((*spec.get("containers", ()), *init), key=lambda each: _runs_alone(each, init)):
        resources = container.get("resources", {})
        for name, amount in _amounts(resources.get("limits", {}) | resources.get("requests", {})).items():
            total[name] = max(total[name], amount) if _runs_alone(container, init) else total[name] + amount
    return dict(total)


def _runs_alone(container: Json, init: list[Json]) -> bool:
    return container in init and container.get("restartPolicy") != "Always"


def _created_ms(metadata: Json) -> int:
    return to_ms(datetime.fromisoformat(metadata["creationTimestamp"]))


def _conditions(item: Json) -> dict[str, Json]:
    return {condition["type"]: condition for condition in (item.get("status") or {}).get("conditions") or ()}


def _why(condition: Json) -> str:
    return str(condition.get("message") or condition.get("reason") or "")[:_MAX_REASON_CHARS]


def read_pod(item: Json, owners: Owners, settings: KubernetesSettings) -> Pod | None:
    metadata, spec, status = item["metadata"], item["spec"], item.get("status", {})
    requests = _pod_requests(spec)
    # A claim doesn't say which driver will serve it, so every pod that has one is kept.
    if not _wants_gpus(requests) and not spec.get("resourceClaims"):
        return None
    lineage = owners.lineage(metadata, settings.class_label)
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    ending, state = _last_exit(containers), _pod_state(spec, status)
    stuck: Json = next(
        (each["state"]["waiting"] for each in containers if "waiting" in each.get("state", {})), {}
    )
    return Pod(
        name=metadata["name"],
        namespace=metadata["namespace"],
        uid=metadata["uid"],
        state=state,
        workload=lineage.top.name,
        run=lineage.run,
        owner_kind=lineage.top.kind.lstrip("/"),
        workload_class=lineage.workload_class,
        team=lineage.labels.get(settings.team_label, ""),
        node=spec.get("nodeName", ""),
        priority=spec.get("priority", 0),
        created_ms=_created_ms(metadata),
        requests=requests,
        virtual_gpus=_virtual_gpus(metadata.get("annotations") or {}),
        reason=_why(_conditions(item).get("PodScheduled", {}))
        if state == "waiting"
        else stuck.get("reason", ""),
        restarts=sum(each.get("restartCount", 0) for each in containers),
        exit_reason=status.get("reason") or ending.get("reason", ""),
        exit_code=ending.get("exitCode"),
    )


def _pod_state(spec: Json, status: Json) -> Literal["waiting", "starting", "running", "finished"]:
    if status.get("phase") in ("Succeeded", "Failed"):
        return "finished"
    if not spec.get("nodeName"):
        return "waiting"
    return "running" if status.get("phase") == "Running" else "starting"


def _last_exit(containers: Iterable[Json]) -> Json:
    """A failure says more than a clean end. Its message can be the program's output, so it is not used."""
    states = (container.get(name, {}) for container in containers for name in ("state", "lastState"))
    exits: list[Json] = [state["terminated"] for state in states if "terminated" in state]
    return max(exits, key=lambda end: (end.get("exitCode", 0) != 0, end.get("finishedAt") or ""), default={})


def _virtual_gpus(annotations: Mapping[str, str]) -> tuple[VirtualGpu, ...]:
    found = _VIRTUAL_GPU.findall(";".join(annotations.get(name, "") for name in _VIRTUAL_GPU_ANNOTATIONS))
    return tuple(
        VirtualGpu(uuid, int(memory_mib), int(cores_pct)) for uuid, memory_mib, cores_pct in found[:64]
    )


def read_node(item: Json) -> ClusterNode | None:
    labels, status = item["metadata"].get("labels") or {}, item.get("status", {})
    if not any(map(_is_gpu, status.get("capacity", {}))) and not labels.keys() & _GPU_NODE_LABELS:
        return None
    advertised = {name: count for name, count in _amounts(status.get("allocatable")).items() if _is_gpu(name)}
    ready = _conditions(item).get("Ready", {}).get("status") == "True"
    spot = any(labels.get(name) == value for name, value in _SPOT_LABELS.items())
    reserved = labels.get("karpenter.sh/capacity-type") == "reserved"
    return ClusterNode(
        name=item["metadata"]["name"],
        state="cordoned" if item.get("spec", {}).get("unschedulable") else "ready" if ready else "not_ready",
        pool=_first(labels, _POOL_LABELS),
        instance_type=labels.get("node.kubernetes.io/instance-type", ""),
        capacity_type="spot" if spot else "reserved" if reserved else "on_demand",
        gpu_model=re.sub(r"(-MIG-.*|-SHARED)$", "", _first(labels, _MODEL_LABELS)),
        sharing=_sharing(item, labels, advertised),
        advertised=advertised,
    )


def _first(labels: Mapping[str, str], names: Iterable[str]) -> str:
    return next((labels[name] for name in names if name in labels), "")


def _sharing(item: Json, labels: Mapping[str, str], advertised: Mapping[str, float]) -> Sharing:
    strategy = _first(
        labels, ("cloud.google.com/gke-gpu-sharing-strategy", "nvidia.com/gpu.sharing-strategy")
    )
    offered = " ".join(name for name, count in advertised.items() if count)
    if "volcano.sh/vgpu" in offered or "hami.io/node-nvidia-register" in (
        item["metadata"].get("annotations") or {}
    ):
        return "vgpu"
    if (
        "mig-" in offered
        or "-MIG-" in _first(labels, _MODEL_LABELS)
        or "cloud.google.com/gke-gpu-partition-size" in labels
    ):
        return "mig"
    return "mps" if strategy == "mps" else "time_slicing" if strategy.startswith("time-") else "none"


def _queued(item: Json, **fields: Any) -> QueuedWork:
    metadata = item["metadata"]
    workload = (controller_of(metadata) or metadata)["name"]
    return QueuedWork(
        name=metadata["name"],
        namespace=metadata["namespace"],
        workload=workload,
        created_ms=_created_ms(metadata),
        **fields,
    )


def read_pod_group(item: Json) -> QueuedWork | None:
    spec = item.get("spec") or {}
    requests = _amounts(spec.get("minResources"))
    # A group need not state its resources, and then it may well want GPUs.
    if requests and not _wants_gpus(requests):
        return None
    # Inqueue is still waiting: it only means that the pods may now be created.
    state = _POD_GROUP_STATES.get((item.get("status") or {}).get("phase", ""), "waiting")
    return _queued(
        item,
        scheduler="volcano",
        state=state,
        queue=spec.get("queue", ""),
        priority_class=spec.get("priorityClassName", ""),
        requests=requests,
        reason=_why(_conditions(item).get("Unschedulable", {})) if state == "waiting" else "",
    )


def read_kueue_workload(item: Json) -> QueuedWork | None:
    spec, conditions = item["spec"], _conditions(item)
    requests: dict[str, float] = defaultdict(float)
    for pod_set in spec["podSets"]:
        for name, amount in _pod_requests(pod_set["template"]["spec"]).items():
            requests[name] += amount * pod_set.get("count", 1)
    if not _wants_gpus(requests):
        return None
    holds = {name for name, condition in conditions.items() if condition.get("status") == "True"}
    over = "Finished" in holds or spec.get("active") is False
    state = "finished" if over else "running" if "Admitted" in holds else "waiting"
    return _queued(
        item,
        scheduler="kueue",
        state=state,
        queue=spec.get("queueName", ""),
        priority_class=spec.get("priorityClassRef", {}).get("name") or spec.get("priorityClassName", ""),
        requests=dict(requests),
        reason=_why(conditions.get("QuotaReserved", {})) if state == "waiting" else "",
    )
