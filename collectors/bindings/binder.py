"""Puts a node's bindings together. For each GPU the best witness that names a holder is believed."""

import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from collectors.bindings.device_ids import DeviceIds, Part, is_claim, slice_part
from collectors.bindings.processes import ProcessOwners
from collectors.bindings.unnamed import UnnamedRuns, in_use
from collectors.gpus.survey import Device
from schemas.cluster import Problem
from schemas.events import MAX_SLICES_PER_GPU, Binding
from schemas.text import listed, qualified

if TYPE_CHECKING:
    from collectors.bindings.kubelet import Kubelet, PodDevices

# For each GPU, its holders and their parts.
_Held = dict[str, dict[Binding, list[Part]]]
# kubelet's clients share one rate limit, and what a node can offer rarely changes.
_ALLOCATABLE_EVERY_S = 60


def _pod(namespace: str, name: str) -> Binding:
    return Binding(qualified(namespace, name), (), name, namespace, pod=name)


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
        self._labelled: _Held = {}

    def bind(self, devices: list[Device]) -> tuple[Binding, ...] | None:
        """None while it is unknown, which is not the same as nobody."""
        self.problem = None
        pids = [process.pid for device in devices for process in device.processes]
        self.owners.update(pids, {claim.slurm_job for device in devices for claim in device.claims})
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
            held |= {
                gpu: {Binding(run, ()): [Part(gpu, 1.0)]}
                for gpu, run in self._unnamed.update(unclaimed, time.time()).items()
            }
            if not self.problem and any(holder.pod_uid for holders in held.values() for holder in holders):
                detail = f"{self._socket} is not there, so pods that hold a GPU and don't use it go unseen"
                self.problem = Problem("bindings_unreadable", detail)
        elif self._pods is None and not labelled:
            return None
        return _as_bindings(held)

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

    def _from_kubelet(self, ids: DeviceIds, quiet: bool) -> _Held:
        held: _Held = defaultdict(lambda: defaultdict(list))
        unmatched, sharers = [], Counter(filter(is_claim, self._held_ids()))
        for pod in self._pods or ():
            for device_id in pod.ids:
                if part := ids.resolve(device_id):
                    held[part.gpu][_pod(pod.namespace, pod.name)].append(part.split(sharers[device_id]))
                else:
                    unmatched.append(device_id)
        if unmatched and not quiet and not self.problem:
            self.problem = Problem(
                "bindings_unreadable", f"kubelet's devices {listed(unmatched)} match no GPU"
            )
        return dict(held)

    def _from_labels(self, devices: list[Device], ids: DeviceIds) -> _Held:
        held: _Held = defaultdict(lambda: defaultdict(list))
        for device in devices:
            for claim in device.claims:
                holder = (
                    _pod(claim.namespace, claim.pod) if claim.pod else self.owners.slurm_job(claim.slurm_job)
                )
                sharers = sum(other.instance == claim.instance for other in device.claims)
                held[device.info.id][holder].append(slice_part(device, claim.instance).split(sharers))
        if not held and self._kubelet is None:
            # When its own pod lookup fails, the exporter serves the page with no pod labels at all.
            held = {
                gpu: self._labelled[gpu]
                for device in devices
                if (gpu := device.info.id) in self._labelled and in_use(device)
            }
        self._labelled = dict(held)
        # Unless it is told to list sharers, the exporter names just one, and kubelet knows better.
        shared = ids.shared_gpus() if held else set()
        return {gpu: holders for gpu, holders in held.items() if gpu not in shared}

    def _from_processes(self, devices: list[Device]) -> _Held:
        """Those who use a GPU, or one MIG instance of it, split it evenly."""
        held: _Held = defaultdict(lambda: defaultdict(list))
        for device in devices:
            users: dict[int | None, dict[Binding, None]] = defaultdict(dict)
            for process in device.processes:
                owner = self.owners.get(process.pid)
                if owner and owner.binding and not owner.ended and process.pid not in device.graphics_pids:
                    users[device.instance_of_pid.get(process.pid)][owner.binding] = None
            for instance, holders in users.items():
                for holder in holders:
                    held[device.info.id][holder].append(slice_part(device, instance).split(len(holders)))
        return dict(held)

    def close(self) -> None:
        if self._kubelet:
            self._kubelet.close()


def _as_bindings(held: _Held) -> tuple[Binding, ...]:
    by_holder: dict[Binding, dict[str, list[Part]]] = defaultdict(dict)
    for gpu, holders in sorted(held.items()):
        for holder, parts in holders.items():
            by_holder[holder][gpu] = parts
    return tuple(_bound(*entry) for entry in sorted(by_holder.items(), key=lambda entry: entry[0].run))


def _bound(holder: Binding, by_gpu: dict[str, list[Part]]) -> Binding:
    shares = tuple(min(round(sum(part.share for part in own), 9), 1.0) for own in by_gpu.values())
    instances = tuple(
        tuple(sorted({part.instance for part in own if part.instance is not None})[:MAX_SLICES_PER_GPU])
        for own in by_gpu.values()
    )
    return replace(
        holder,
        gpus=tuple(by_gpu),
        shares=() if set(shares) == {1.0} else shares,
        instances=instances if any(instances) else (),
    )
