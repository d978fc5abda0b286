"""Decides when a pod's collector exits, since a container gets the driver's files only as it is created."""

from msgspec import Struct

from collectors.gpus.host_driver import HostDriver
from collectors.gpus.reading import NodeReading
from collectors.publishing.journal import Journal

# How long each container in turn stays without the driver. NVIDIA's toolkit comes up a little after the
# module, so the first ones are brief. The last repeats, and is past the ten minutes after which kubelet
# forgets its back-off, so a collector that never gets the library still reads Xids nearly all the time.
_WAITS_S = (0, 30, 90, 240, 660)
_NOTE = "container-restarts"
_NO_DRIVER = {"library_missing", "driver_missing", "driver_starting"}


class _Restarts(Struct):
    boot_id: str = ""
    count: int = 0


class ContainerRestarts:
    def __init__(self, driver: HostDriver, journal: Journal, boot_id: str) -> None:
        self._driver, self._journal, self._boot_id = driver, journal, boot_id
        saved = journal.recall(_NOTE, _Restarts) or _Restarts()
        self._count = saved.count if saved.boot_id == boot_id else 0
        self._blind_since_s: float | None = None
        self._has_had_no_mismatch = False

    def is_outdated(self, reading: NodeReading) -> bool:
        """Whether the driver was upgraded under this container.

        A container that began with a mismatch stays, and alerts.
        """
        mismatched = any(problem.kind == "driver_mismatch" for problem in reading.problems)
        self._has_had_no_mismatch |= not mismatched
        return mismatched and self._has_had_no_mismatch

    def is_due(self, reading: NodeReading, now_s: float) -> bool:
        """The node has a driver that this container can't use, and it is time to try a new container."""
        if reading.devices and self._count:
            self._record(0)
        if _NO_DRIVER.isdisjoint(each.kind for each in reading.problems) or not self._driver.is_loaded():
            self._blind_since_s = None
            return False
        if self._blind_since_s is None:
            self._blind_since_s = now_s
        if now_s - self._blind_since_s < _WAITS_S[min(self._count, len(_WAITS_S) - 1)]:
            return False
        self._record(self._count + 1)
        return True

    def _record(self, count: int) -> None:
        self._count = count
        self._journal.remember(_NOTE, _Restarts(self._boot_id, count))
