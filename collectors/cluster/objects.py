"""Reduces pods and queued work to the few fields that we keep. Commands and environments are never kept."""

import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal

from collectors.cluster.api import Json
from collectors.cluster.constraints import read_constraints
from collectors.cluster.exits import own_containers, read_exit, started_ms
from collectors.cluster.owners import Owners
from collectors.cluster.requests import is_gpu, pod_requests, read_amounts, reported
from schemas.clock import to_ms
from schemas.cluster import Constraints, Pod, QueuedWork, VirtualGpu
from schemas.text import MAX_NAME_CHARS

MAX_REASON_CHARS = 500
_VIRTUAL_GPU_ANNOTATIONS = ("hami.io/vgpu-devices-allocated", "volcano.sh/vgpu-ids-new")
_VIRTUAL_GPU = re.compile(r"(GPU-[\w-]{1,64})[^,:;]{0,64},[^,:;]{0,64},(\d{1,9}),(\d{1,4})")
_POD_GROUP_STATES = {"Running": "running", "Unknown": "running", "Completed": "finished"}


def _wants_gpus(requests: Mapping[str, float]) -> bool:
    return any(amount and is_gpu(name) for name, amount in requests.items())


def _created_ms(metadata: Json) -> int:
    return to_ms(datetime.fromisoformat(metadata["creationTimestamp"]))


def conditions_of(item: Json) -> dict[str, Json]:
    return {condition["type"]: condition for condition in (item.get("status") or {}).get("conditions") or ()}


def _why(condition: Json) -> str:
    return str(condition.get("message") or condition.get("reason") or "")[:MAX_REASON_CHARS]


def read_pod(item: Json, owners: Owners) -> Pod | None:
    metadata, spec, status = item["metadata"], item["spec"], item.get("status", {})
    requests = reported(pod_requests(spec, status))
    # A claim doesn't say which driver will serve it, so every pod that has one is kept.
    if not _wants_gpus(requests) and not spec.get("resourceClaims"):
        return None
    ownership, annotations = owners.ownership(metadata), metadata.get("annotations") or {}
    containers = own_containers(item)
    ending, state = read_exit(item, containers, owners), _pod_state(item)
    stuck: Json = next(
        (each["state"]["waiting"] for each in containers if "waiting" in each.get("state", {})), {}
    )
    kueue_group = (metadata.get("labels") or {}).get("kueue.x-k8s.io/pod-group-name", "")
    return Pod(
        name=metadata["name"],
        namespace=metadata["namespace"],
        uid=metadata["uid"],
        state=state,
        workload=ownership.top.name,
        run=ownership.run,
        owner_kind=ownership.top.kind.lstrip("/"),
        workload_class=ownership.workload_class,
        team=ownership.team,
        user=ownership.user,
        cost_centre=ownership.cost_centre,
        node=spec.get("nodeName", ""),
        priority=spec.get("priority", 0),
        created_ms=_created_ms(metadata),
        requests=requests,
        virtual_gpus=_virtual_gpus(annotations),
        pod_group=(annotations.get("scheduling.k8s.io/group-name") or kueue_group)[:MAX_NAME_CHARS],
        reason=_why(conditions_of(item).get("PodScheduled", {}))
        if state == "waiting"
        else stuck.get("reason", ""),
        restarts=sum(each.get("restartCount", 0) for each in containers),
        exit_reason=ending.reason,
        exit_code=ending.code,
        exit_detail=ending.detail[:MAX_REASON_CHARS],
        exited_ms=ending.at_ms,
        deleted=ending.was_deleted,
        started_ms=started_ms(item, containers),
        constraints=read_constraints(spec) if state == "waiting" else Constraints(),
        gated=state == "waiting" and bool(spec.get("schedulingGates")),
        cron_run=ownership.cron_run,
    )


def _pod_state(item: Json) -> Literal["waiting", "starting", "running", "finished"]:
    phase = item.get("status", {}).get("phase")
    if phase in ("Succeeded", "Failed"):
        return "finished"
    if not item["spec"].get("nodeName"):
        # A finalizer can keep a deleted pod, which will never be scheduled.
        return "finished" if "deletionTimestamp" in item["metadata"] else "waiting"
    return "running" if phase == "Running" else "starting"


def _virtual_gpus(annotations: Mapping[str, str]) -> tuple[VirtualGpu, ...]:
    found = _VIRTUAL_GPU.findall(";".join(annotations.get(name, "") for name in _VIRTUAL_GPU_ANNOTATIONS))
    return tuple(
        VirtualGpu(uuid, int(memory_mib), int(cores_pct)) for uuid, memory_mib, cores_pct in found[:64]
    )


def _queued(item: Json, owners: Owners, **fields: Any) -> QueuedWork:
    metadata = item["metadata"]
    ownership = owners.ownership(metadata)
    return QueuedWork(
        name=metadata["name"],
        namespace=metadata["namespace"],
        workload=ownership.top.name,
        uid=metadata["uid"],
        owner_kind="" if ownership.top.uid == metadata["uid"] else ownership.top.kind.lstrip("/"),
        cron_run=ownership.cron_run,
        created_ms=_created_ms(metadata),
        **fields,
    )


def read_pod_group(item: Json, owners: Owners) -> QueuedWork | None:
    spec = item.get("spec") or {}
    requests = reported(read_amounts(spec.get("minResources")))
    # A group need not list its resources, and then it may well want GPUs.
    if requests and not _wants_gpus(requests):
        return None
    # Inqueue is still waiting: it only means that the pods may now be created.
    state = _POD_GROUP_STATES.get((item.get("status") or {}).get("phase", ""), "waiting")
    return _queued(
        item,
        owners,
        scheduler="volcano",
        state=state,
        queue=spec.get("queue", ""),
        priority_class=spec.get("priorityClassName", ""),
        requests=requests,
        reason=_why(conditions_of(item).get("Unschedulable", {})) if state == "waiting" else "",
    )


def read_kueue_workload(item: Json, owners: Owners) -> QueuedWork | None:
    spec, conditions = item["spec"], conditions_of(item)
    requests: dict[str, float] = defaultdict(float)
    for pod_set in spec["podSets"]:
        for name, amount in reported(pod_requests(pod_set["template"]["spec"])).items():
            requests[name] += amount * pod_set.get("count", 1)
    claims = any(pod_set["template"]["spec"].get("resourceClaims") for pod_set in spec["podSets"])
    if not _wants_gpus(requests) and not claims:
        return None
    holds = {name for name, condition in conditions.items() if condition.get("status") == "True"}
    over = "Finished" in holds or spec.get("active") is False
    state = "finished" if over else "running" if "Admitted" in holds else "waiting"
    return _queued(
        item,
        owners,
        scheduler="kueue",
        state=state,
        queue=spec.get("queueName", ""),
        priority_class=spec.get("priorityClassRef", {}).get("name") or spec.get("priorityClassName", ""),
        priority=spec.get("priority"),
        held=over and "Finished" not in holds,
        requests=dict(requests),
        reason=_why_not_admitted(item, "QuotaReserved" in holds) if state == "waiting" else "",
    )


def _why_not_admitted(item: Json, has_quota: bool) -> str:
    if not has_quota:
        return _why(conditions_of(item).get("QuotaReserved", {}))
    checks = (check for check in item["status"].get("admissionChecks", ()) if check["state"] != "Ready")
    reasons = (f"admission check {check['name']}: {_why(check) or check['state']}" for check in checks)
    return "; ".join(reasons)[:MAX_REASON_CHARS]
