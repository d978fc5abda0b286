"""Where a pod would fit: by resource name, selectors, required affinity, taints and cordons."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from detectors.arrays.columns import Bools, Floats
from detectors.scheduling.work import Shape, gpu_units, is_part
from schemas.cluster import (
    NODE_NAME_KEY,
    ClusterNode,
    Constraints,
    FleetObject,
    Pod,
    Requirement,
    Taint,
    Toleration,
)
from schemas.vendors import partitions_per_gpu, vendor_of_resource

HOST_RESOURCES = ("cpu", "memory")
# Kubernetes takes these taints off again when a node is back.
_WHILE_CLOSED = tuple(
    Toleration(f"node.kubernetes.io/{name}") for name in ("unschedulable", "not-ready", "unreachable")
)


def meets(requirement: Requirement, value: str | None) -> bool:
    """
    >>> meets(Requirement("memory", "Gt", ("40000",)), "81559")
    True
    """
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    try:
        above = int(value or "") - int(requirement.values[0])
    except (ValueError, IndexError):
        return False
    return above > 0 if requirement.operator == "Gt" else above < 0


def untolerated(taints: Iterable[Taint], tolerations: Sequence[Toleration]) -> list[Taint]:
    return [
        taint
        for taint in taints
        if not any(
            each.key in ("", taint.key)
            and each.value in (None, taint.value)
            and each.effect in ("", taint.effect)
            for each in tolerations
        )
    ]


def unit_name(node: ClusterNode, resource: str) -> str:
    """What one of `resource` is on this node. A divided GPU's parts may go by the whole GPU's name."""
    if profile := resource.partition("/mig-")[2]:
        return f"{profile} slice"
    if partitions := partitions_per_gpu(resource):
        return "GPU" if partitions == 1 else f"{resource.partition('/')[2]} partition"
    is_plain = resource.endswith("/gpu")
    # Where its parts have names of their own, the plain name is left to whole GPUs.
    has_named_parts = any(
        "/mig-" in name or name.endswith(".shared") or partitions_per_gpu(name)
        for name in gpu_units(node.advertised)
    )
    if is_plain and (node.sharing == "none" or has_named_parts):
        return "GPU"
    if node.sharing in ("time_slicing", "mps"):
        return "time slice"
    return vendor_of_resource(resource).slice_name if is_plain and node.sharing == "mig" else "GPU share"


class Room:
    """A cluster's GPU nodes and what is taken of them. Every array has a cell for each of `nodes`.

    Pods that ask for no GPU are not known, so there may be less CPU and memory free than it says.
    """

    def __init__(self, objects: Iterable[FleetObject]) -> None:
        known = list(objects)
        self.nodes = sorted(
            (each for each in known if isinstance(each, ClusterNode)), key=lambda node: node.name
        )
        numbers = {node.name: number for number, node in enumerate(self.nodes)}
        self.pods = [
            each
            for each in known
            if isinstance(each, Pod) and each.state != "finished" and each.node in numbers
        ]
        self.node_of_pod = np.array([numbers[pod.node] for pod in self.pods], np.intp)
        self.is_slurm = any(isinstance(each, Pod) and each.slurm for each in known)
        self.ready = self._where(lambda node: node.state == "ready")
        self.virtual = self._where(lambda node: node.sharing == "vgpu")
        # Ten thousand waiting pods ask a few questions between them.
        self.offered, self._asked = cache(self._offered), cache(self._asked_by_pods)
        self.meeting, self.tolerating = cache(self._meeting_one), cache(self._tolerating)
        self.fitting, self._free_now = cache(self._fitting), cache(self._free)
        self.unit_names = cache(lambda resource: np.array([unit_name(o, resource) for o in self.nodes], str))

    def _where(self, test: Callable[[ClusterNode], bool]) -> Bools:
        return np.fromiter(map(test, self.nodes), bool, len(self.nodes))

    def _offered(self, resource: str) -> Floats:
        """A node that doesn't say how much it has of something other than GPUs sets no limit on it."""
        unsaid = np.inf if resource in HOST_RESOURCES or is_part(resource) else 0
        return np.array(
            [node.advertised.get(resource, node.allocatable.get(resource, unsaid)) for node in self.nodes],
            float,
        )

    def _asked_by_pods(self, resource: str) -> Floats:
        if is_part(resource):
            return np.array([_amount(pod.requests, resource) for pod in self.pods], float)
        return np.array([pod.requests.get(resource, 0) for pod in self.pods], float)

    def _meeting_one(self, requirement: Requirement) -> Bools:
        if requirement.key == NODE_NAME_KEY:
            return self._where(lambda node: meets(requirement, (node.slurm or node).name))
        return self._where(
            lambda node: node.labels is None or meets(requirement, node.labels.get(requirement.key))
        )

    def _tolerating(self, tolerations: tuple[Toleration, ...]) -> Bools:
        is_let_in = cache(lambda taints: not untolerated(taints, tolerations))
        return self._where(lambda node: is_let_in(node.taints))

    def selected(self, constraints: Constraints) -> Bools:
        found = np.zeros(len(self.nodes), bool)
        for term in constraints.terms:
            found |= np.logical_and.reduce([np.ones_like(found), *map(self.meeting, term)])
        return found

    def offering(self, shape: Shape) -> Bools:
        """The nodes that have its kinds of GPU."""
        requests = dict(shape.requests)
        kinds = [self.offered(name) > 0 for name in gpu_units(requests)]
        found: Bools = np.logical_and.reduce([self.virtual | (not any(map(is_part, requests))), *kinds])
        return found

    def _fitting(self, shape: Shape) -> Bools:
        """The nodes that it may go to, whether or not they have room."""
        found = self.offering(shape) & self.ready
        if shape.constraints is None:
            return found
        return found & self.selected(shape.constraints) & self.tolerating(shape.constraints.tolerations)

    def fitting_once_open(self, shape: Shape) -> Bools:
        """As `fitting`, if the nodes that are cordoned or not ready were back."""
        if (constraints := shape.constraints) is None:
            return self.offering(shape)
        let_in = self.tolerating(constraints.tolerations + _WHILE_CLOSED)
        return self.offering(shape) & self.selected(constraints) & let_in

    def free(self, resource: str, without: Bools | None = None) -> Floats:
        """`without` marks those of `pods` to think away. The result must not be changed."""
        return self._free_now(resource) if without is None else self._free(resource, without)

    def _free(self, resource: str, without: Bools | None = None) -> Floats:
        asked = self._asked(resource) if without is None else self._asked(resource) * ~without
        taken = np.bincount(self.node_of_pod, asked, len(self.nodes))
        free: Floats = np.maximum(self.offered(resource) - taken, 0)
        return free

    def large_enough(self, shape: Shape) -> Bools:
        """The nodes that would have room for one such pod, if they were empty."""
        requests = dict(shape.requests)
        enough = [self.offered(name) >= _amount(requests, name) for name in requests]
        found: Bools = np.logical_and.reduce(enough)
        return found

    def could_hold(self, shapes: Sequence[Shape]) -> bool:
        """False only where they can't all fit, even with every node empty and the closed ones back."""
        wanted: dict[str, float] = defaultdict(float)
        anywhere = np.zeros(len(self.nodes), bool)
        for shape in shapes:
            requests, nodes = dict(shape.requests), self.fitting_once_open(shape)
            needs = {name: amount for name in requests if (amount := _amount(requests, name)) > 0}
            places = [np.floor(self.offered(name)[nodes] / amount + 1e-9) for name, amount in needs.items()]
            if np.minimum(np.minimum.reduce(places), _most_on_a_node(shape)).sum() < shape.pods:
                return False
            anywhere |= nodes
            for name, count in gpu_units(requests).items():
                wanted[name] += count * shape.pods
        return all(self.offered(name)[anywhere].sum() >= count for name, count in wanted.items())

    def fit_all(
        self,
        shapes: Sequence[Shape],
        without: Bools | None = None,
        host: Sequence[str] = HOST_RESOURCES,
        parts: bool = True,
    ) -> bool:
        """Whether they all fit at once, the largest placed first.

        Of CPU and memory only `host` counts, and a virtual GPU's memory and cores only with `parts`.
        """
        left: dict[str, Floats] = {}
        for shape in sorted(shapes, key=lambda shape: -sum(gpu_units(dict(shape.requests)).values())):
            requests = dict(shape.requests)
            needs = {
                name: amount
                for name in requests
                if (amount := _amount(requests, name)) > 0
                and (name in host if name in HOST_RESOURCES else parts or not is_part(name))
            }
            left |= {name: self.free(name, without) for name in needs if name not in left}
            # Sums of tenths of a core are not exact.
            places = [np.floor(left[name] / amount + 1e-9) for name, amount in needs.items()]
            places_on = np.minimum.reduce([self.fitting(shape) * _most_on_a_node(shape), *places])
            if places_on.sum() < shape.pods:
                return False
            placed = np.diff(np.minimum(places_on.cumsum(), shape.pods), prepend=0)
            left |= {name: left[name] - placed * amount for name, amount in needs.items()}
        return True


def _most_on_a_node(shape: Shape) -> float:
    return 1.0 if shape.spread else float(shape.pods)


def _amount(requests: Mapping[str, float], resource: str) -> float:
    """A virtual GPU's memory and cores are asked for each."""
    return requests.get(resource, 0) * (sum(gpu_units(requests).values()) if is_part(resource) else 1)
