"""One execution of a workload: its bindings, pods, processes and demands on its GPUs."""

from typing import Any

import numpy as np

from schemas.cluster import Pod, QueuedWork, WorkloadClass
from schemas.events import Binding
from warpvane.simulator.gpus import IDLE, Activity, Column, Slots
from warpvane.simulator.nodes import GpuProcess, Node
from warpvane.simulator.timeline import Script
from warpvane.simulator.world import GpuGroup, Workload

OWNER_KINDS = {
    "training": "kubeflow.org/PyTorchJob",
    "inference": "apps/Deployment",
    "batch": "batch/Job",
    "interactive": "kubeflow.org/Notebook",
}


class Run:
    """With a `share` below 1 it is one of several on its GPU, and whoever made it sets the GPU's demands."""

    def __init__(
        self,
        group: GpuGroup,
        workload: Workload,
        share: float = 1,
        resource: str = "",
        instance: int | None = None,
    ) -> None:
        self.group, self.workload, self.slots = group, workload, group.slots
        self._world, self._share, self._resource = group.world, share, resource or group.kit.vendor.resource
        self._instances = () if instance is None else ((instance,),)
        self._number = next(group.world.numbers)
        self.id = f"{group.rng.getrandbits(64):016x}"
        self._class: WorkloadClass = workload.workload_class if group.world.spec.classes else "unknown"
        self._nodes = group.nodes
        self._created_ms = group.world.tick_ms
        self._pods: list[str] = []
        self._queued = ""
        self._scripts: list[Script] = []
        # The run's normal activity, and whether it is doing that now.
        self.work, self.working = IDLE, False
        self.has_paused_long = False
        # Otherwise it has a process for each GPU.
        self.is_one_process = False

    def queue(self) -> Script:
        """Waits its turn for a few minutes, then starts."""
        kubernetes = self._world.kubernetes
        self._queued = kubernetes.put(
            QueuedWork(
                name=f"{self.workload.name}-{self._number}",
                namespace=self.workload.team,
                scheduler="kueue",
                state="waiting",
                workload=self.workload.name,
                queue=self.workload.team,
                created_ms=self._created_ms,
                requests={self._resource: len(self.slots)},
                reason="couldn't assign flavors to pod set main: insufficient unused quota",
            )
        )
        yield self.group.minutes(0.1, 4)
        kubernetes.change(self._queued, state="running", reason="")
        self._put_pods(state="waiting", reason=f"no node has enough free {self.group.kit.vendor.resource}")
        yield self.group.minutes(0, 0.5)
        self.start()

    def start(self) -> "Run":
        self._put_pods(state="running")
        name, team = self.workload.name, self.workload.team
        self._world.progress.start(self.id, name, self.slots, self._share)
        for rank, node in enumerate(self._nodes):
            ids = tuple(node.ids[index] for index in self._indexes(node))
            shares = () if self._share == 1 else (self._share,) * len(ids)
            if self._world.kubernetes.present:
                pod = self._pod_name(rank)
                node.bindings[self.id] = Binding(
                    f"{team}/{pod}", ids, pod, team, shares=shares, pod=pod, instances=self._instances
                )
            else:
                run = f"slurm/{self._number}"
                node.bindings[self.id] = self.group.own_binding(
                    Binding(run, ids, name, team, team, self._class, shares)
                )
            node.changed = True
        return self

    def _indexes(self, node: Node) -> list[int]:
        indexes = (slot - node.first_slot for slot in self.slots.tolist())
        return [index for index in indexes if 0 <= index < len(node.slots)]

    def _pod_name(self, rank: int) -> str:
        return f"{self.workload.name}-{self.id[:5]}-{rank}"

    def pod_uid(self, rank: int) -> str:
        return f"{self.id}-{rank}"

    def _put_pods(self, **fields: Any) -> None:
        pods = (
            Pod(
                name=self._pod_name(rank),
                namespace=self.workload.team,
                uid=self.pod_uid(rank),
                workload=self.workload.name,
                run=self.id,
                # The owner's kind would give the class away.
                owner_kind=OWNER_KINDS.get(self._class, ""),
                workload_class=self._class,
                team=self.workload.team,
                node="" if fields["state"] == "waiting" else node.name,
                created_ms=self._created_ms,
                requests={self._resource: len(self._indexes(node))},
                **fields,
            )
            for rank, node in enumerate(self._nodes)
        )
        self._pods = [self._world.kubernetes.put(self.group.own_pod(pod)) for pod in pods]

    def save(self) -> None:
        """A checkpoint is complete, so a failure no longer loses the work before it."""
        self._world.progress.save(self.id)

    def change_pods(self, **fields: Any) -> None:
        if fields.get("exit_code") and self.workload.workload_class in ("training", "batch"):
            self._world.progress.fail(self.id)
        for key in self._pods:
            self._world.kubernetes.change(key, **fields)

    def spawn(self, script: Script) -> "Run":
        """The script lasts until the run is halted or ended."""
        self._scripts.append(self._world.timeline.spawn(script))
        return self

    def do(self, activity: Activity, slots: Slots | None = None) -> None:
        self._world.gpus.activity[:, self.slots if slots is None else slots] = np.array(activity)[:, None]
        self.working = activity is self.work

    def take_memory(self, share_of_card: float | Column) -> None:
        """Takes GPU memory. The run's processes appear with the first memory that it takes."""
        held_mib = np.broadcast_to(share_of_card * self.group.kit.model.memory_mib, len(self.slots))
        self._world.gpus.memory_mib[self.slots] = held_mib
        if self.id not in self._nodes[0].processes:
            self.launch(self.slots[held_mib > 0])

    def launch(self, slots: Slots, part: float = 1) -> None:
        pid, program = self.group.rng.randrange(2000, 4_000_000), self.workload.name[:15]
        for node in self._nodes:
            indexes = (index for index in self._indexes(node) if node.first_slot + index in slots)
            node.processes[self.id] = [
                GpuProcess(index, pid if self.is_one_process else pid + index, program, part)
                for index in indexes
            ]

    def halt(self) -> None:
        """Freezes it in whatever it is doing."""
        for script in self._scripts:
            script.close()
        self._scripts.clear()

    def exit(self) -> None:
        """Its processes end, but it keeps its GPUs."""
        self.halt()
        for node in self._nodes:
            node.processes.pop(self.id, None)
        if self._share == 1:
            gpus = self._world.gpus
            self.do(IDLE)
            gpus.memory_mib[self.slots] = gpus.leaked_mib[self.slots] = 0
            gpus.duty[self.slots] = gpus.spins[self.slots] = gpus.traffic[self.slots] = 1

    def end(self, exit_code: int = 0, reason: str = "") -> None:
        self.exit()
        for node in self._nodes:
            node.bindings.pop(self.id, None)
            node.changed = True
        reason = reason or ("Error" if exit_code else "Completed")
        self.change_pods(state="finished", exit_code=exit_code, exit_reason=reason, reason="")
        self._world.progress.end(self.id)
        self._world.kubernetes.change(self._queued, state="finished")
        self._world.timeline.spawn(self._collect_garbage(self.group.finished_pods_stay_s))

    def delete(self) -> None:
        """Ends it as a scale-down or an eviction does, leaving no pod."""
        self.end()
        self._world.timeline.spawn(self._collect_garbage(0))

    def _collect_garbage(self, after_s: float) -> Script:
        yield after_s
        for key in (*self._pods, self._queued):
            self._world.kubernetes.remove(key)
