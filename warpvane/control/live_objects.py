"""Pods, nodes and disruption budgets as the API server has them now. No command or environment is kept."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, Literal, NamedTuple

import msgspec

from collectors.cluster.api import Api, Json
from collectors.cluster.constraints import exact_constraints
from collectors.cluster.nodes import node_state, read_taints
from collectors.cluster.objects import conditions_of
from collectors.cluster.requests import is_gpu, is_sidecar, pod_requests, read_amounts, reported
from detectors.scheduling.fit import meets, untolerated
from detectors.scheduling.work import gpu_units
from schemas.cluster import NODE_NAME_KEY, Constraints, Requirement, Taint
from warpvane.control.gangs import GangKey, gang_keys_of, members_needed
from warpvane.control.marks import (
    CORDONED_FOR,
    RECLAIM_LABEL,
    belongs_to_node,
    node_protection,
    pod_protection,
)

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# A host port counts as a resource, of which each node has one.
_PORT = "port "
_CRITICAL_PRIORITY = 2_000_000_000
# Looser than the wording that `queue_stalled` asks for, since a false match here only spares a pod.
QUOTA = re.compile("quota|overused|borrowing limit", re.IGNORECASE)

# A pod that is still there this long after its grace period is stuck, and may hold its GPUs for days.
STUCK_AFTER = timedelta(minutes=5)
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"

State = Literal["waiting", "starting", "running", "leaving"]


@dataclass(frozen=True, eq=False)
class LivePod:
    namespace: str
    name: str
    uid: str
    state: State
    # When it was made if it waits, when a container last started if it runs, and its deadline if it leaves.
    since: datetime
    node: str
    nominated: str
    priority: int
    labels: Mapping[str, str]
    # Its requests, its place among a node's pods, and its host ports.
    takes: Mapping[str, float]
    gpus: float
    has_claims: bool
    volume_claims: tuple[str, ...]
    has_controller: bool
    gang_keys: frozenset[GangKey]
    # Its terms of required anti-affinity.
    anti_affinity: tuple[Json, ...]
    # Why reclaim must never evict it.
    protection: str
    # The rest is only for one that waits. `obstacle` is why evicting can't be trusted to help it.
    obstacle: str = ""
    members_needed: int = 0
    constraints: Constraints = field(default_factory=Constraints)
    volume_zones: tuple[Constraints, ...] = ()

    @cached_property
    def shape(self) -> bytes:
        """Equal for pods that ask the same of a node, anti-affinity aside."""
        asked = self.takes, self.constraints, self.volume_zones
        return msgspec.json.encode(asked, order="sorted")

    def anti_affinity_keys(self, other: "LivePod") -> Iterator[str]:
        """The topology keys in which it may not be beside that pod."""
        for term in self.anti_affinity:
            # Namespaces' labels aren't kept, so a term that selects by them is taken to mean them all.
            anywhere = term.get("namespaceSelector") is not None
            in_reach = anywhere or other.namespace in (term.get("namespaces") or [self.namespace])
            if in_reach and _selects(term.get("labelSelector"), other.labels):
                yield term["topologyKey"]


@dataclass(frozen=True, eq=False)
class LiveNode:
    name: str
    uid: str
    joined_at: datetime
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    allocatable: Mapping[str, float]
    # Whether the node is ready and schedulable.
    is_open: bool
    is_cordoned: bool
    cordoned_for: str
    # Why reclaim must not cordon it.
    protection: str

    def offers(self, resource: str) -> float:
        return self.allocatable.get(resource, resource.startswith(_PORT))

    def admits(self, pod: LivePod) -> bool:
        """Whether the pod may run on this node, if there is room."""
        return not untolerated(self.taints, pod.constraints.tolerations) and all(
            any(all(map(self._meets, term)) for term in each.terms)
            for each in (pod.constraints, *pod.volume_zones)
        )

    def _meets(self, requirement: Requirement) -> bool:
        is_name = requirement.key == NODE_NAME_KEY
        return meets(requirement, self.name if is_name else self.labels.get(requirement.key))


class Budget(NamedTuple):
    name: str
    selector: Json | None
    allows: int

    def covers(self, pod: LivePod) -> bool:
        return _selects(self.selector, pod.labels)


def _selects(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """No selector selects nothing, and an empty one everything."""
    return (
        selector is not None
        and all(labels.get(key) == value for key, value in (selector.get("matchLabels") or {}).items())
        and all(
            meets(
                Requirement(each["key"], each["operator"], tuple(each.get("values", ()))),
                labels.get(each["key"]),
            )
            for each in selector.get("matchExpressions") or ()
        )
    )


def list_items(api: Api, path: str, fields: str = "") -> Iterator[Json]:
    return (item for page in api.pages(path, fields) for item in page["items"] or ())


def gpu_count(spec: Json) -> float:
    return sum(gpu_units(reported(pod_requests(spec))).values())


def zone_of(volume: Json) -> Constraints:
    """The nodes that can reach a PersistentVolume."""
    required = volume["spec"].get("nodeAffinity", {}).get("required")
    return exact_constraints({"affinity": {"nodeAffinity": {_REQUIRED: required}}})


def read_live_node(item: Json) -> LiveNode:
    metadata, state = item["metadata"], node_state(item)
    labels = metadata.get("labels") or {}
    return LiveNode(
        name=metadata["name"],
        uid=metadata["uid"],
        joined_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        labels=labels,
        taints=read_taints(item),
        allocatable=read_amounts(item.get("status", {}).get("allocatable")),
        is_open=state == "ready",
        is_cordoned=state == "cordoned",
        cordoned_for=(metadata.get("annotations") or {}).get(CORDONED_FOR, ""),
        protection=node_protection(metadata, RECLAIM_LABEL),
    )


def read_budget(item: Json) -> Budget:
    metadata, status = item["metadata"], item.get("status") or {}
    # Until its controller has seen it, the API server refuses every eviction under it too.
    is_current = status.get("observedGeneration", 0) >= metadata.get("generation", 0)
    allows = status.get("disruptionsAllowed", 0) if is_current else 0
    return Budget(f"{metadata['namespace']}/{metadata['name']}", item["spec"].get("selector"), allows)


def read_live_pod(item: Json) -> LivePod | None:
    """Reads a pod that hasn't finished. None if it was deleted before it had a node."""
    metadata, spec, status = item["metadata"], item["spec"], item.get("status") or {}
    node, leaves_at = spec.get("nodeName", ""), metadata.get("deletionTimestamp")
    if leaves_at and not node:
        return None
    running = status.get("phase") == "Running"
    state: State = "leaving" if leaves_at else "waiting" if not node else "running" if running else "starting"
    starts = (
        each.get("state", {}).get("running", {}).get("startedAt")
        for each in status.get("containerStatuses") or ()
    )
    since = max(filter(None, [metadata["creationTimestamp"], status.get("startTime"), *starts]))
    requests = pod_requests(spec, status) | {"pods": 1}
    lasting = *spec["containers"], *filter(is_sidecar, spec.get("initContainers", ()))
    ports = (port for each in lasting for port in each.get("ports", ()))
    requests |= {
        f"{_PORT}{each['hostPort']}/{each.get('protocol', 'TCP')}": 1
        for each in ports
        if each.get("hostPort")
    }
    return LivePod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        state=state,
        since=datetime.fromisoformat(leaves_at or since),
        node=node,
        nominated="" if node else status.get("nominatedNodeName", ""),
        priority=spec.get("priority", 0),
        labels=metadata.get("labels") or {},
        takes={name: amount for name, amount in requests.items() if amount},
        gpus=gpu_count(spec) if any(map(is_gpu, requests)) else 0,
        has_claims=bool(spec.get("resourceClaims")),
        volume_claims=tuple(_volume_claims(item)),
        has_controller=any(ref.get("controller") for ref in metadata.get("ownerReferences") or ()),
        gang_keys=gang_keys_of(item["metadata"]),
        anti_affinity=tuple(_required(spec, "podAntiAffinity") or ()),
        protection=pod_protection(metadata) or next(_protections(metadata, spec), ""),
        **(_scheduling_fields(item) if state == "waiting" else {}),
    )


def _required(spec: Json, affinity: str) -> Any:
    return ((spec.get("affinity") or {}).get(affinity) or {}).get(_REQUIRED)


def _protections(metadata: Json, spec: Json) -> Iterator[str]:
    if belongs_to_node(metadata):
        yield "it belongs to its node, and would come straight back"
    if spec.get("priority", 0) >= _CRITICAL_PRIORITY:
        yield "it is critical to the system"
    if (metadata.get("labels") or {}).get("ray.io/node-type") == "head":
        yield "it is the head of a Ray cluster, whose workers would end with it"


def _volume_claims(item: Json) -> Iterator[str]:
    for volume in item["spec"].get("volumes") or ():
        if "persistentVolumeClaim" in volume:
            yield volume["persistentVolumeClaim"]["claimName"]
        elif "ephemeral" in volume:
            yield f"{item['metadata']['name']}-{volume['name']}"


def _scheduling_fields(item: Json) -> dict[str, Any]:
    return {
        "obstacle": next(_obstacles(item), ""),
        "members_needed": members_needed(conditions_of(item).get("PodScheduled", {}).get("message", "")),
        "constraints": exact_constraints(item["spec"]),
    }


def _obstacles(item: Json) -> Iterator[str]:
    spec, verdict = item["spec"], conditions_of(item).get("PodScheduled", {})
    if gates := spec.get("schedulingGates"):
        yield f"the gate {gates[0]['name']} holds it back, not a lack of GPUs"
    if node := (item.get("status") or {}).get("nominatedNodeName"):
        yield f"room is already being made for it on {node}"
    if verdict.get("reason") != "Unschedulable":
        yield "its scheduler hasn't found it unschedulable"
    if QUOTA.search(verdict.get("message", "")):
        yield "it waits for quota, which an eviction elsewhere wouldn't give it"
    if spec.get("resourceClaims"):
        yield "it asks for devices through a claim, so where it fits is unknown"
    spread = (
        each["whenUnsatisfiable"] == "DoNotSchedule" for each in spec.get("topologySpreadConstraints") or ()
    )
    if _required(spec, "podAffinity") or any(spread):
        yield "it has pod affinity or a spread constraint, so where it fits is unknown"
