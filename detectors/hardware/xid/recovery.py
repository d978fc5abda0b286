"""The evidence that a GPU which logged a critical Xid is healthy again. A reboot alone is none."""

from collections.abc import Sequence

from detectors.cluster import Allocation, Gpu, Node, find_gpu, is_replaced
from detectors.events import WindowClosed
from detectors.hardware.xid.catalog import RESETS
from detectors.hardware.xid.lines import diagnose, entry_of, is_fixed_by_reset, needs_action
from detectors.hardware.xid.resets import Resets
from detectors.window import Window
from schemas.clock import MINUTE_MS, to_ms
from schemas.incidents import GpuRef, Incident, Resolution, XidTally

# By then a node that is new to us has said what runs on it.
_BINDINGS_KNOWN_MS = 10 * MINUTE_MS


def has_rebooted(incident: Incident, node: Node) -> bool:
    return None not in (incident.boot_id, node.boot_id) and incident.boot_id != node.boot_id


def allocation_at(node: Node, gpu: Gpu | None, time_ms: int) -> Allocation | None:
    """The device's allocation then. An unmatched device has one only if one run had the whole node."""
    allocations = {
        each.allocation if each.since_ms <= time_ms else None
        for each in ([gpu] if gpu else node.gpus.values())
    }
    return allocations.pop() if len(allocations) == 1 else None


def representative_gpus(node: Node, device: GpuRef | None) -> list[Gpu]:
    """The GPUs whose readings show the device's health. There are none if it is missing from the node."""
    if device and (gpu := find_gpu(node, device)):
        return [gpu]
    is_missing = device and (device.index is not None or any(gpu.info.pci for gpu in node.gpus.values()))
    return [] if is_missing else list(node.gpus.values())


def is_readable(device: GpuRef | None, node: Node, window: Window) -> bool:
    now, node_status, gpus = window.readings, window.node_status, representative_gpus(node, device)
    return bool(gpus) and all(
        now.was_read[gpu.slot] and not (node_status.gone[gpu.slot] or node_status.driver_down[gpu.slot])
        for gpu in gpus
    )


def repair_of(
    device: GpuRef | None,
    lines: Sequence[XidTally],
    incident: Incident,
    node: Node,
    event: WindowClosed,
    resets: Resets,
) -> Resolution | None:
    """What shows the device with these lines to be healthy again, if anything does."""
    if device and is_replaced(node, device):
        return "replaced"
    now, gpus, rebooted = (
        event.window.readings,
        representative_gpus(node, device),
        has_rebooted(incident, node),
    )
    # Nothing shows that a switch was replaced, so a reboot and later work on all its GPUs must do.
    if not (
        (is_fixed_by_reset(lines) or (device is None and rebooted))
        and is_readable(device, node, event.window)
    ):
        return None
    signs = [line for line in lines if needs_action(line) and entry_of(line).blame != "application"]
    last_ms = to_ms(max(line.last_at for line in signs or lines))
    cleared = [resets.follow(incident.id, gpu, now, last_ms) for gpu in gpus]
    if any(now.remap_failed[gpu.slot] > 0 or now.remap_pending[gpu.slot] > 0 for gpu in gpus):
        return None
    if rebooted and is_fixed_by_reset(lines):
        # A window may still hold samples from before the reboot.
        return "rebooted" if all(now.first_ms[gpu.slot] >= (node.booted_ms or 0) for gpu in gpus) else None
    if all(cleared) and diagnose(lines, None).remedy in RESETS:
        return "recovered"
    # The job that hit the fault can spin at 100% on a dead GPU, so only a later job is proof.
    works = all(now.working[gpu.slot] and is_reallocated(gpu, last_ms, incident, node) for gpu in gpus)
    return (
        "recovered" if works and event.at_ms >= last_ms + 1000 * int(incident.settings["quiet_s"]) else None
    )


def is_reallocated(gpu: Gpu, after_ms: int, incident: Incident, node: Node) -> bool:
    """After a cold start every run looks new, so then only its name can tell."""
    watched = node.first_seen_ms <= to_ms(max(incident.opened_at, incident.began_at))
    # Another pipeline found it in the node's past, and may have had another name for the same run.
    if not watched and incident.alerted_at and node.first_seen_ms < to_ms(incident.alerted_at):
        return gpu.since_ms > max(after_ms, node.first_seen_ms + _BINDINGS_KNOWN_MS)
    another = incident.run is not None and gpu.allocation is not None and gpu.allocation.run != incident.run
    return gpu.since_ms > after_ms and (watched or another)
