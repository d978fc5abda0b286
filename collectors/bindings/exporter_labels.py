"""Reads GPU allocations from dcgm-exporter's pod and job labels, and turns them into bindings."""

from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from collectors.bindings.device_ids import Part, slice_part
from collectors.bindings.inferred_runs import in_use
from collectors.gpus.reading import Consumer, Device
from schemas.events import MAX_SLICES_PER_GPU, Binding
from schemas.text import qualified

# For each GPU, its allocations and the parts that each has.
Held = dict[str, dict[Binding, list[Part]]]


def pod_allocation(namespace: str, name: str) -> Binding:
    return Binding(qualified(namespace, name), (), name, namespace, pod=name)


def unnamed_allocations(runs: dict[str, str]) -> Held:
    return {gpu: {Binding(run, ()): [Part(gpu, 1.0)]} for gpu, run in runs.items()}


class LabelledAllocations:
    def __init__(self, allocation_of: Callable[[Consumer], Binding]) -> None:
        self._allocation_of = allocation_of
        self._last: Held = {}

    def update(self, devices: list[Device], only_source: bool) -> Held:
        held: Held = defaultdict(lambda: defaultdict(list))
        for device in devices:
            for consumer in device.consumers:
                sharers = sum(other.instance == consumer.instance for other in device.consumers)
                part = slice_part(device, consumer.instance).split(sharers)
                held[device.info.id][self._allocation_of(consumer)].append(part)
        if not held and only_source:
            # When its own pod lookup fails, the exporter serves the page with no pod labels at all.
            held = {
                gpu: self._last[gpu]
                for device in devices
                if (gpu := device.info.id) in self._last and in_use(device)
            }
        self._last = dict(held)
        return self._last


def as_bindings(held: Held) -> tuple[Binding, ...]:
    by_allocation: dict[Binding, dict[str, list[Part]]] = defaultdict(dict)
    for gpu, allocations in sorted(held.items()):
        for allocation, parts in allocations.items():
            by_allocation[allocation][gpu] = parts
    return tuple(_bound(*entry) for entry in sorted(by_allocation.items(), key=lambda entry: entry[0].run))


def _bound(allocation: Binding, by_gpu: dict[str, list[Part]]) -> Binding:
    shares = tuple(min(round(sum(part.share for part in own), 9), 1.0) for own in by_gpu.values())
    instances = tuple(
        tuple(sorted({part.instance for part in own if part.instance is not None})[:MAX_SLICES_PER_GPU])
        for own in by_gpu.values()
    )
    return replace(
        allocation,
        gpus=tuple(by_gpu),
        shares=() if set(shares) == {1.0} else shares,
        instances=instances if any(instances) else (),
    )
