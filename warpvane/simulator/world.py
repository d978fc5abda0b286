"""The fleet that scripts act on, and the group of its GPUs that each script is given."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from random import Random
from typing import ClassVar, NamedTuple, Self

import numpy as np

from schemas.cluster import Pod, WorkloadClass
from schemas.events import Binding, LoggedFault, LoggedFaultKind, LogLine, Xid, XidKind
from schemas.vendors import NVIDIA
from warpvane.simulator.gpus import Gpus, Slots
from warpvane.simulator.hardware import KITS_BY_VENDOR, Kit
from warpvane.simulator.kubernetes import Kubernetes
from warpvane.simulator.nodes import Node
from warpvane.simulator.progress import Progress
from warpvane.simulator.spec import FleetSpec
from warpvane.simulator.timeline import HOUR_S, MINUTE_S, Script, Timeline
from warpvane.simulator.truth import GpuName, Truth, Undecidable

_PAGE_FAULT_XID = 31
_TEAMS = ("research", "vision", "speech", "search", "ads", "platform")


class Workload(NamedTuple):
    name: str
    team: str
    workload_class: WorkloadClass


class World:
    def __init__(self, spec: FleetSpec, nodes: Sequence[Node]) -> None:
        self.spec, self.nodes = spec, nodes
        self.node_of = [node for node in nodes for _ in node.slots]
        self.noise = np.random.default_rng(spec.seed)
        inlet_c = np.repeat(self.noise.uniform(20, 28, len(nodes)), [len(node.slots) for node in nodes])
        self.gpus = Gpus([node.kit.model for node in self.node_of], inlet_c, self.noise)
        self.kubernetes = Kubernetes(spec.kubernetes, spec.gpus)
        for node in nodes:
            self.kubernetes.add_node(node)
        self.timeline, self.truth = Timeline(), Truth()
        self.progress = Progress(self.gpus, self.truth)
        self.numbers = count(1)
        self.xids: list[tuple[Node, LogLine]] = []
        # What a script does takes effect at the first tick that follows.
        self.tick_ms = spec.start_ms
        self.end_ms = spec.start_ms + round(spec.hours * HOUR_S * 1000)

    def names(self, slots: Slots) -> tuple[GpuName, ...]:
        return tuple(
            (self.node_of[slot].name, slot - self.node_of[slot].first_slot) for slot in slots.tolist()
        )

    def nodes_of(self, slots: Slots) -> list[Node]:
        return list(dict.fromkeys(self.node_of[slot] for slot in slots.tolist()))

    def log_fault(
        self, node: Node, kind: LoggedFaultKind, gpu: Slots | None = None, over: bool = False
    ) -> None:
        pci = () if gpu is None else (str(node.inventory.gpus[int(gpu[0]) - node.first_slot].pci),)
        node.log_seq += 1
        line = LoggedFault(node.name, kind, pci, over=over, boot_id=node.boot_id, log_seq=node.log_seq)
        self.xids.append((node, line))

    def log_xid(self, slot: int, code: int, text: str, lines: int = 1, kind: XidKind = "xid") -> None:
        node = self.node_of[slot]
        if not is_nvidias(node.kit):
            # Of the Xids that programs cause, only this has a counterpart in amdgpu's log.
            if code == _PAGE_FAULT_XID:
                self.log_fault(node, "page_fault", np.array([slot]))
            return
        gpu = node.inventory.gpus[slot - node.first_slot]
        processes = (each for some in node.processes.values() for each in some if each.gpu_index == gpu.index)
        process = next(processes, None) if kind == "xid" else None
        node.log_seq += lines
        xid = Xid(
            node.name,
            kind,
            code,
            str(gpu.pci) if kind == "xid" else "0000:05:00",
            text,
            pid=process.pid if process else None,
            process=process.program if process else None,
            uuid=gpu.uuid if kind == "xid" else None,
            count=lines,
            boot_id=node.boot_id,
            log_seq=node.log_seq,
        )
        self.xids.append((node, xid))


@dataclass
class GpuGroup:
    """Some GPUs of one kit. Only one scenario runs on them, with its own random numbers."""

    finished_pods_stay_s: ClassVar[float] = 10 * MINUTE_S

    world: World
    slots: Slots
    rng: Random

    @property
    def nodes(self) -> list[Node]:
        return self.world.nodes_of(self.slots)

    @property
    def kit(self) -> Kit:
        return self.world.node_of[int(self.slots[0])].kit

    @property
    def now_s(self) -> float:
        return self.world.timeline.now_s

    def part(self, slots: Slots) -> Self:
        return replace(self, slots=slots, rng=Random(self.rng.getrandbits(64)))

    def minutes(self, least: float, most: float) -> float:
        """A random time in this range, in seconds."""
        return self.rng.uniform(least, most) * MINUTE_S

    def one_gpu(self) -> Slots:
        return self.slots[[self.rng.randrange(len(self.slots))]]

    def workload(self, stem: str, workload_class: WorkloadClass, about: str) -> Workload:
        name = f"{stem}-{next(self.world.numbers)}"
        self.world.truth.about[name] = f"{about}; {len(self.slots)} x {self.kit}"
        return Workload(name, self.rng.choice(_TEAMS), workload_class)

    def own_pod(self, pod: Pod) -> Pod:
        """A group that has an owner adds the owner's details to each pod."""
        return pod

    def own_binding(self, binding: Binding) -> Binding:
        """As `own_pod`, where there is no Kubernetes."""
        return binding

    def leave_open(
        self, kinds: Iterable[str], workload: Workload, why: str, for_s: float | None = None
    ) -> None:
        """From now on, an incident of these kinds on this workload is neither right nor wrong."""
        world = self.world
        until_ms = world.end_ms if for_s is None else world.tick_ms + round(for_s * 1000)
        world.truth.undecidable += [
            Undecidable(
                kind=kind,
                why=why,
                from_ms=world.tick_ms,
                until_ms=until_ms,
                workload=workload.name,
                gpus=world.names(self.slots),
            )
            for kind in kinds
        ]

    def note_light(self, workload: Workload) -> None:
        self.leave_open(["underutilized"], workload, "a healthy workload that is at times under 20%")


class Scenario(NamedTuple):
    """A script, and the GPUs that it needs: some on a shared node, or else whole nodes."""

    name: str
    script: Callable[[GpuGroup], Script]
    gpus: tuple[int, ...] = ()
    nodes: tuple[int, ...] = (1,)
    suits: Callable[[Kit], bool] = lambda kit: True
    needs: Callable[[FleetSpec], bool] = lambda spec: True
    kit: Kit | None = None
    own_pool: bool = False

    def can_run_in(self, spec: FleetSpec) -> bool:
        kits = KITS_BY_VENDOR[spec.vendor]
        has_kit = (
            self.kit.vendor.name in {kit.vendor.name for kit in kits}
            if self.kit
            else any(map(self.suits, kits))
        )
        return has_kit and self.needs(spec)


def on_kubernetes(spec: FleetSpec) -> bool:
    return spec.kubernetes


def off_kubernetes(spec: FleetSpec) -> bool:
    return not spec.kubernetes


def is_nvidias(kit: Kit) -> bool:
    return kit.vendor is NVIDIA


def has_links(kit: Kit) -> bool:
    """Whether it is a training part, with NVLink or XGMI."""
    return kit.model.nvlinks > 0


def has_nvlink(kit: Kit) -> bool:
    return has_links(kit) and is_nvidias(kit)
