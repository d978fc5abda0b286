"""From the device ids of each Kubernetes GPU provider to a physical GPU and a share of it."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from collectors.gpus.reading import Device
from collectors.kernel.driver_messages import pci_address
from schemas.gpu_models import mig_share

# What follows a device's id when it is one of several replicas: NVIDIA's, GKE's, then HAMi's and Volcano's.
_REPLICA = re.compile(r"(.+?)(?:::\d+|/vgpu\d+|(?<=-[0-9a-f]{12})-\d+)?")
_GKE = re.compile(r"nvidia(?P<minor>\d{1,4})(?:/gi(?P<instance>\d{1,4}))?")
_DRA = re.compile(r"gpu-(?P<minor>\d{1,4})(?:-mig-(?P<slices>\d)g.*)?")
_OLD_MIG = re.compile(r"MIG-(?P<uuid>GPU-[^/]+)/(?P<instance>\d{1,4})/\d+")


class Part(NamedTuple):
    gpu: str
    share: float
    # The MIG instance, where it is one and the id says which. DRA's ids don't.
    instance: int | None = None

    def split(self, ways: int) -> "Part":
        return self._replace(share=self.share / max(ways, 1))


def is_claim(device_id: str) -> bool:
    """Whether the id comes from a DRA claim, where several pods may name one device."""
    return device_id.startswith("gpu-")


def _base(device_id: str) -> str:
    match = _REPLICA.fullmatch(device_id)
    return match[1] if match else device_id


class DeviceIds:
    def __init__(self, devices: Iterable[Device], offered: Iterable[str]) -> None:
        self._devices = {device.info.id: device for device in devices}
        self._replicas = Counter(map(_base, set(offered)))

    def shared_gpus(self) -> set[str]:
        parts = (self._whole(base) for base, count in self._replicas.items() if count > 1)
        return {part.gpu for part in parts if part}

    def resolve(self, device_id: str) -> Part | None:
        base = _base(device_id)
        part = self._whole(base)
        return part and part.split(self._replicas[base])

    def _whole(self, base: str) -> Part | None:
        if base in self._devices:
            return Part(base, 1.0)
        # AMD's device plugin names a GPU, or its first partition, by its address.
        if pci := pci_address(base):
            for each in self._devices.values():
                if each.info.pci == pci:
                    return slice_part(each, each.slices[0].instance if each.slices else None)
        if (old := _OLD_MIG.fullmatch(base)) and old["uuid"] in self._devices:
            return slice_part(self._devices[old["uuid"]], int(old["instance"]))
        if (gke := _GKE.fullmatch(base)) and (device := self._by_minor(int(gke["minor"]))):
            return slice_part(device, int(gke["instance"]) if gke["instance"] else None)
        if (dra := _DRA.fullmatch(base)) and (device := self._by_minor(int(dra["minor"]))):
            return Part(
                device.info.id, mig_share(device.info.model, int(dra["slices"])) if dra["slices"] else 1.0
            )
        for device in self._devices.values():
            for piece in device.slices:
                if base in piece.uuids:
                    return Part(device.info.id, piece.share / len(piece.uuids), piece.instance)
        return None

    def _by_minor(self, minor: int) -> Device | None:
        """dcgm-exporter doesn't give the minor, so there the index has to stand in for it."""
        for device in self._devices.values():
            if minor == (device.info.index if device.info.minor is None else device.info.minor):
                return device
        return None


def slice_part(device: Device, instance: int | None) -> Part:
    shares = (piece.share for piece in device.slices if piece.instance == instance)
    share = 1.0 if instance is None else next(shares, mig_share(device.info.model, 1))
    return Part(device.info.id, share, instance)
