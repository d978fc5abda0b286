"""kubelet's PodResources service, version 1."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from schemas.vendors import AMD_RESOURCES

_MAX_REPLY_BYTES = 16 << 20
_TIMEOUT_S = 3
# The fields that we read, as (name, number, message type or None for a string, repeated).
_MESSAGES: dict[str, list[tuple[str, int, str | None, bool]]] = {
    "Listing": [("pods", 1, "Pod", True)],
    "Allocatable": [("devices", 1, "Devices", True)],
    "Pod": [("name", 1, None, False), ("namespace", 2, None, False), ("containers", 3, "Container", True)],
    "Container": [("devices", 2, "Devices", True), ("claims", 5, "Claim", True)],
    "Devices": [("resource", 1, None, False), ("ids", 2, None, True)],
    "Claim": [("resources", 4, "ClaimResource", True)],
    "ClaimResource": [("driver", 2, None, False), ("device", 4, None, False)],
}
_GPU_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-", "volcano.sh/vgpu-number", *AMD_RESOURCES)
# HAMi and Volcano also offer memory and cores as devices, by the thousand.
_NOT_DEVICES = ("nvidia.com/gpumem", "nvidia.com/gpucores")
_DRA_DRIVER = "gpu.nvidia.com"


class KubeletError(Exception):
    pass


class PodDevices(NamedTuple):
    namespace: str
    name: str
    ids: tuple[str, ...]


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="pod_resources.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, number, type_name, repeated in fields:
            field = message.field.add(name=field_name, number=number, type_name=type_name)
            field.type = field.TYPE_MESSAGE if type_name else field.TYPE_STRING
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


class Kubelet:
    """Its calls block, so make them from a thread."""

    def __init__(self, socket: Path) -> None:
        self._target = f"unix://{socket.absolute()}"
        self._classes = _message_classes()
        self._channel: grpc.Channel | None = None

    def pods(self) -> list[PodDevices]:
        found = []
        for pod in self._call("List", "Listing").pods:
            # One resource can come in several entries, and a sidecar can share its pod's devices.
            if ids := tuple(
                dict.fromkeys(id for container in pod.containers for id in _container_ids(container))
            ):
                found.append(PodDevices(pod.namespace, pod.name, ids))
        return found

    def allocatable(self) -> list[str]:
        """Every GPU device id of the node, free or not."""
        return list(_gpu_ids(self._call("GetAllocatableResources", "Allocatable").devices))

    def _call(self, method: str, reply: str) -> Any:
        if self._channel is None:
            options = [
                ("grpc.max_receive_message_length", _MAX_REPLY_BYTES),
                ("grpc.default_authority", "localhost"),
            ]
            self._channel = grpc.insecure_channel(self._target, options)
        call = self._channel.unary_unary(
            f"/v1.PodResourcesLister/{method}", response_deserializer=self._classes[reply].FromString
        )
        try:
            return call(b"", timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            # A restarted kubelet has a new socket, which an old channel would back off from for minutes.
            self.close()
            raise KubeletError(f"kubelet answers {error.code().name}") from error

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()


def _gpu_ids(entries: Any) -> Iterator[str]:
    for entry in entries:
        if entry.resource.startswith(_GPU_RESOURCES) and not entry.resource.startswith(_NOT_DEVICES):
            yield from entry.ids


def _container_ids(container: Any) -> Iterator[str]:
    yield from _gpu_ids(container.devices)
    for claim in container.claims:
        yield from (resource.device for resource in claim.resources if resource.driver == _DRA_DRIVER)
