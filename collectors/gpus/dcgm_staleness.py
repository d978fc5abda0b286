"""Finds stale GPUs on a page. An exporter that has lost a GPU or its engine serves blanks or old values."""

from collectors.gpus.reading import Device, NodeReading
from schemas.cluster import Problem
from schemas.vendors import vendor_of

# A powered GPU's energy counter always rises, and the exporter reads it every 30 s by default.
FROZEN_AFTER_S = 300
FROZEN = f"has not changed for {FROZEN_AFTER_S} s"


class StalenessCheck:
    def __init__(self) -> None:
        self._energy_since: dict[str, tuple[float, float]] = {}

    def check(self, devices: list[Device], now_s: float) -> NodeReading | None:
        """The GPUs that still update, and a problem for each that doesn't.

        None if the whole page has frozen.
        """
        reading, before, frozen = NodeReading(), self._energy_since, 0
        self._energy_since = {}
        for device in devices:
            gpu, cause = device.info.id, None
            if energy_j := device.metrics.get("energy_j"):
                last_j, since_s = before.get(gpu, (0, 0))
                self._energy_since[gpu] = energy_j, since_s if energy_j == last_j else now_s
                if now_s - self._energy_since[gpu][1] > FROZEN_AFTER_S:
                    cause, frozen = f"its energy counter {FROZEN}", frozen + 1
            elif not (device.metrics or device.slices or device.xid_marks):
                cause = f"{vendor_of(device.info.model).exporter} has no value for it"
            if cause:
                reading.problems.append(Problem("gpu_unreadable", f"GPU {device.info.index}: {cause}", gpu))
            else:
                reading.devices.append(device)
        return None if frozen == len(devices) else reading
