"""Builds a node's bindings. Each GPU's allocation comes from the most reliable source that has one."""

import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from collectors.bindings.device_ids import DeviceIds, is_claim, slice_part
from collectors.bindings.exporter_labels import (
    Held,
    LabelledAllocations,
    as_bindings,
    pod_allocation,
    unnamed_allocations,
)
from collectors.bindings.inferred_runs import UnnamedRuns
from collectors.bindings.processes import ProcessOwners
from collectors.gpus.reading import Consumer, Device
from schemas.cluster import Problem
from schemas.events import Binding
from schemas.text import listed

if TYPE_CHECKING:
    from collectors.bindings.kubelet import Kubelet, PodDevices

# kubelet's clients share one rate limit, and what a node can offer rarely changes.
_ALLOCATABLE_EVERY_S = 60


class Binder:
    """Its calls block, so make them from a thread."""

    def __init__(self, node: str, proc_dir: Path, kubelet_socket: Path) -> None:
        self.owners = ProcessOwners(node, proc_dir)
        self.problem: Problem | None = None
        self._unnamed = UnnamedRuns(node)
        self._socket = kubelet_socket
        self._kubelet: Kubelet | None = None
        self._pods: list[PodDevices] | None = None
        self._allocatable: list[str] = []
        self._allocatable_due_s = 0.0
        self._labels = LabelledAllocations(self._allocation)

    def bind(self, devices: list[Device]) -> tuple[Binding, ...] | None:
        """None while the allocations are unknown, which is not the same as all GPUs being free."""
        self.problem = None
        pids = [process.pid for device in devices for process in device.processes]
        self.owners.update(pids, {consumer.slurm_job for device in devices for consumer in device.consumers})
        self._ask_kubelet()
        # kubelet stops offering the replicas of an unhealthy GPU, though pods still hold some.
        ids = DeviceIds(devices, [*self._allocatable, *self._held_ids()])
        labelled = self._from_labels(devices, ids)
        held = self._from_processes(devices) | self._from_kubelet(ids, quiet=bool(labelled)) | labelled
        if self._kubelet is None:
            # A container may be unable to see other processes, so an empty list proves nothing.
            unclaimed = [
                device
                for device in devices
                if device.info.id not in held and not self.owners.have_ended(device.processes)
            ]
            held |= unnamed_allocations(self._unnamed.update(unclaimed, time.time()))
            if not self.problem and any(
                allocation.pod_uid for allocations in held.values() for allocation in allocations
            ):
                detail = f"{self._socket} is not there, so pods that hold a GPU and don't use it go unseen"
                self.problem = Problem("bindings_unreadable", detail)
        elif self._pods is None and not labelled:
            return None
        return as_bindings(held)

    def _held_ids(self) -> list[str]:
        return [device_id for pod in self._pods or () for device_id in pod.ids]

    def _ask_kubelet(self) -> None:
        """If kubelet fails, its last answer stands."""
        try:
            if self._kubelet is None and not self._socket.exists():
                return
        except OSError as error:
            self.problem = Problem("bindings_unreadable", f"{self._socket}: {error.strerror}")
            return
        # gRPC is large, and most nodes outside Kubernetes never need it.
        from collectors.bindings.kubelet import Kubelet, KubeletError

        self._kubelet = self._kubelet or Kubelet(self._socket)
        try:
            self._pods = self._kubelet.pods()
            used = {device_id for device_id in self._held_ids() if not is_claim(device_id)}
            if time.monotonic() >= self._allocatable_due_s or not used <= set(self._allocatable):
                self._allocatable_due_s = time.monotonic() + _ALLOCATABLE_EVERY_S
                self._allocatable = self._kubelet.allocatable()
        except KubeletError as error:
            self.problem = Problem("bindings_unreadable", f"{self._socket}: {error}")

    def _from_kubelet(self, ids: DeviceIds, quiet: bool) -> Held:
        held: Held = defaultdict(lambda: defaultdict(list))
        unmatched, sharers = [], Counter(filter(is_claim, self._held_ids()))
        for pod in self._pods or ():
            for device_id in pod.ids:
                if part := ids.resolve(device_id):
                    held[part.gpu][pod_allocation(pod.namespace, pod.name)].append(
                        part.split(sharers[device_id])
                    )
                else:
                    unmatched.append(device_id)
        if unmatched and not quiet and not self.problem:
            self.problem = Problem(
                "bindings_unreadable", f"kubelet's devices {listed(unmatched)} match no GPU"
            )
        return dict(held)

    def _allocation(self, consumer: Consumer) -> Binding:
        return (
            pod_allocation(consumer.namespace, consumer.pod)
            if consumer.pod
            else self.owners.slurm_job(consumer.slurm_job)
        )

    def _from_labels(self, devices: list[Device], ids: DeviceIds) -> Held:
        held = self._labels.update(devices, only_source=self._kubelet is None)
        # Unless it is configured to list sharers, the exporter names just one, and kubelet knows better.
        shared = ids.shared_gpus() if held else set()
        return {gpu: allocations for gpu, allocations in held.items() if gpu not in shared}

    def _from_processes(self, devices: list[Device]) -> Held:
        """The processes on a GPU, or on one MIG instance of it, split it evenly."""
        held: Held = defaultdict(lambda: defaultdict(list))
        for device in devices:
            users: dict[int | None, dict[Binding, None]] = defaultdict(dict)
            for process in device.processes:
                owner = self.owners.get(process.pid)
                if owner and owner.binding and not owner.ended and process.pid not in device.graphics_pids:
                    users[device.instance_of_pid.get(process.pid)][owner.binding] = None
            for instance, allocations in users.items():
                for allocation in allocations:
                    held[device.info.id][allocation].append(
                        slice_part(device, instance).split(len(allocations))
                    )
        return dict(held)

    def close(self) -> None:
        if self._kubelet:
            self._kubelet.close()
