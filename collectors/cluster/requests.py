"""What a pod takes of a node, counted as the scheduler counts it (`PodRequests` in Kubernetes)."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from kubernetes.utils import parse_quantity

from collectors.cluster.api import Json
from schemas.vendors import AMD_RESOURCES

Amounts = dict[str, float]

_GPU_PREFIXES = ("nvidia.com/gpu", "nvidia.com/mig-", "volcano.sh/vgpu", *AMD_RESOURCES)


def is_gpu(resource: str) -> bool:
    return resource.startswith(_GPU_PREFIXES)


@lru_cache(1024)
def _quantity(text: str) -> float:
    return float(parse_quantity(text))


def read_amounts(resources: Mapping[str, Any] | None) -> Amounts:
    """CPUs are in cores, and memory is in bytes."""
    return {name: _quantity(amount) for name, amount in (resources or {}).items()}


def reported(amounts: Amounts) -> Amounts:
    """What the watcher reports: GPUs of every kind, CPUs and memory."""
    return {
        name: amount
        for name, amount in amounts.items()
        if (name in ("cpu", "memory") or is_gpu(name)) and 0 <= amount < 1e30
    }


def is_sidecar(init_container: Json) -> bool:
    return init_container.get("restartPolicy") == "Always"


def pod_requests(spec: Json, status: Json | None = None) -> Amounts:
    """Also takes a pod template's spec, in which the API server has not yet filled in defaults."""
    pod_level = spec.get("resources") or {}
    containers = _total(spec, _while_resized(status) if status else _requested)
    # A pod-level limit is the default request only where no container asks for that resource.
    requests = read_amounts(pod_level.get("limits")) | containers | read_amounts(pod_level.get("requests"))
    return _sum(requests, read_amounts(spec.get("overhead")))


def _while_resized(status: Json) -> Callable[[Json], Amounts]:
    """A container that is resized in place takes the most of what it asks for, was granted and has."""
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    by_name = {each.get("name"): each for each in statuses}
    infeasible = any(
        each["type"] == "PodResizePending" and each.get("reason") == "Infeasible"
        for each in status.get("conditions") or ()
    )

    def taken(container: Json) -> Amounts:
        own = by_name.get(container.get("name"), {})
        actual = own.get("allocatedResources"), (own.get("resources") or {}).get("requests")
        granted = _highest(*map(read_amounts, actual))
        return _requested(container) | granted if infeasible else _highest(_requested(container), granted)

    return taken


def _requested(container: Json) -> Amounts:
    resources = container.get("resources", {})
    return read_amounts(resources.get("limits", {}) | resources.get("requests", {}))


def _total(spec: Json, amounts_of: Callable[[Json], Amounts]) -> Amounts:
    """Containers and sidecars run together. An init container runs beside the sidecars listed before it."""
    sidecars: Amounts = {}
    starting: Amounts = {}
    for container in spec.get("initContainers", ()):
        running = {name: sidecars.get(name, 0) + amount for name, amount in amounts_of(container).items()}
        starting |= {name: max(starting.get(name, 0), amount) for name, amount in running.items()}
        if is_sidecar(container):
            sidecars |= running
    return _highest(starting, _sum(sidecars, *map(amounts_of, spec.get("containers", ()))))


def _sum(*parts: Amounts) -> Amounts:
    total: Amounts = defaultdict(float)
    for part in parts:
        for name, amount in part.items():
            total[name] += amount
    return dict(total)


def _highest(*parts: Amounts) -> Amounts:
    return {name: max(each.get(name, 0) for each in parts) for part in parts for name in part}
