"""What a detector may ask about the cluster. The pipeline answers, and a detector changes none of it."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, Protocol

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints
from detectors.baselines.table import Baselines
from detectors.settings import DetectorSettings, Profile
from schemas.cluster import FleetObject, Pod, Problem, WorkloadClass
from schemas.events import Binding, GpuInfo, Process
from schemas.incidents import GpuRef, Incident
from schemas.text import clean_name, qualified


class Allocation(NamedTuple):
    """The run that a GPU is allocated to, with names that are safe to store."""

    run: str
    workload: str
    namespace: str
    team: str
    workload_class: WorkloadClass
    # The binding that it came from, by which it is found again.
    origin: str = ""
    shared: bool = False
    # Whether its scheduler will say how it ends.
    exits_known: bool = False
    user: str = ""
    cost_centre: str = ""
    pod: str = ""

    @property
    def qualified(self) -> str:
        return qualified(self.namespace, self.workload)

    @property
    def job(self) -> str:
        return "the workloads that share it" if self.shared else self.qualified or "an unnamed job"


class Share(NamedTuple):
    allocation: Allocation
    fraction: float
    # MIG instances, where the collector says.
    instances: tuple[int, ...] = ()
    # Where it is the sum of several bindings, the origin and the fraction of each.
    by_origin: tuple[tuple[str, float], ...] = ()


def allocation_of(binding: Binding, pod: Pod | None) -> Allocation:
    source = pod or binding
    run, workload, namespace, team = map(
        clean_name, (source.run, source.workload, source.namespace, source.team)
    )
    origin, known = clean_name(binding.run), pod is not None
    user, cost_centre = clean_name(source.user), clean_name(pod.cost_centre) if pod else ""
    names = run or "?", workload, namespace, team, source.workload_class, origin
    pod_name = clean_name(pod.name if pod and not pod.slurm else binding.pod)
    return Allocation(*names, exits_known=known, user=user, cost_centre=cost_centre, pod=pod_name)


def slurm_job_of(run: str) -> str | None:
    return run.removeprefix("slurm/") if run.startswith("slurm/") else None


class Gpu(Protocol):
    node: str
    info: GpuInfo
    slot: int
    shares: tuple[Share, ...]
    # When it was last reallocated, and the allocation that it had before.
    since_ms: int
    former: Allocation | None
    # When the inventory stopped listing it, with nothing in its place.
    dropped_ms: int | None

    @property
    def allocation(self) -> Allocation | None: ...
    @property
    def ref(self) -> GpuRef: ...
    @property
    def model(self) -> str: ...
    @property
    def order(self) -> tuple[str, int, str]: ...


class Node(Protocol):
    name: str
    # When its first message arrived, and since when its collector has been running.
    first_seen_ms: int
    watched_since_ms: int
    bindings: tuple[Binding, ...] | None
    boot_id: str | None
    booted_ms: int | None

    @property
    def gpus(self) -> Mapping[str, Gpu]: ...
    @property
    def pool(self) -> str: ...
    @property
    def has_only_a_log(self) -> bool:
        """Whether a saved kernel log is all that there is of it."""


def find_gpu(node: Node, ref: GpuRef) -> Gpu | None:
    return next((gpu for gpu in node.gpus.values() if gpu.ref.is_same(ref)), None)


def model_on(node: Node | None) -> str:
    """The model of a node's GPUs, or "" before its first inventory."""
    return next((gpu.model for gpu in node.gpus.values()), "") if node else ""


def is_replaced(node: Node, ref: GpuRef) -> bool:
    """A GPU that is merely missing is still broken. Another one at its address is a repair."""
    return bool(ref.uuid and ref.pci) and any(
        gpu.info.pci == ref.pci and gpu.info.uuid not in (None, ref.uuid) for gpu in node.gpus.values()
    )


class NodeNotes(NamedTuple):
    """What a node has reported besides samples, for the text of an incident."""

    problems: Sequence[Problem]
    processes: Sequence[Process]
    # By what is wrong with them.
    ports: dict[str, list[str]]
    pool: str


class GpuSettings:
    """One detector's settings with the overrides applied: each is an array with a cell for every GPU."""

    def __init__(self, choices: Sequence[DetectorSettings], chosen: Ints) -> None:
        self._choices, self._chosen = choices, chosen

    def __getattr__(self, name: str) -> Floats:
        values: Floats = np.array([getattr(each, name) for each in self._choices], np.float64)
        # Most settings are the same for all GPUs, and then need no memory for each.
        is_uniform = (values == values[0]).all()
        cells = np.broadcast_to(values[0], self._chosen.shape) if is_uniform else values[self._chosen]
        setattr(self, name, cells)
        return cells


class Overrides(Protocol):
    def has_rule(self, name: str) -> bool: ...
    def profile_for(self, model: str, allocations: tuple[Allocation, ...], node: str = "") -> Profile: ...
    def of(self, gpu: Gpu) -> Profile: ...
    def settings_by_gpu(self, section: str) -> GpuSettings: ...
    def selected_by(self, rule: str) -> Bools: ...
    def is_off_everywhere(self, section: str) -> bool: ...
    def sets_severity(self, section: str) -> bool: ...
    def with_severity(self, section: str, *choices: str) -> Bools: ...


class Cluster(Protocol):
    """A read-only view. Its incidents are those that are firing, as their own detector described them."""

    # The one thing that detectors write to: each learns quantities that no other reads in the same window.
    baselines: Baselines

    @property
    def overrides(self) -> Overrides: ...
    def node(self, name: str) -> Node | None: ...
    def gpu(self, slot: int) -> Gpu: ...
    def baseline_of(self, slot: int) -> int: ...
    def run_members(self, run: str) -> Sequence[Gpu]: ...
    def run_size(self, run: str) -> int: ...
    def replica_leader(self, run: str) -> str:
        """The run whose counters speak for this one. That is itself, unless it is a worker of a server."""

    def replica_members(self, leader: str) -> Sequence[Gpu]:
        """Its own GPUs, and then its workers'."""

    def pool_of(self, slot: int) -> str: ...
    def pool_members(self, pool: str) -> Sequence[Gpu]: ...
    def problems(self, node: str) -> Sequence[Problem]: ...
    def notes(self, node: str, now_ms: int) -> NodeNotes: ...
    def objects(self) -> Sequence[FleetObject]: ...
    def idle_slots(self, since_ms: int, at_ms: int) -> Set[int]: ...
    def knows_utilization(self, slots: list[int], at_ms: int) -> bool: ...
    def incidents(self, kind: str) -> Mapping[str, Incident]:
        """By subject."""

    def incidents_on(self, kind: str, node: str) -> Sequence[Incident]:
        """Oldest first."""

    def unmuted_subjects(self, kind: str) -> Set[str]:
        """Subjects that are no longer muted, and will alert as soon as their trouble is seen again."""
