"""Asks the kernel what is on the PCI bus, and why NVML won't start.

NVML can't tell a node's fault from its own container's.
"""

import os
from pathlib import Path

from collectors.host import read_text
from collectors.kernel.driver_messages import pci_address
from collectors.settings import CollectSettings
from schemas.cluster import Problem
from schemas.text import counted

# The GPU Operator builds the module anew at each boot, and gives its own pod about this long for that.
_DRIVER_START_S = 1200
_READ_AMD = "AMD's GPUs are read from its device-metrics-exporter; pass --dcgm-url http://localhost:5000"
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
# "Other bridge". The PCI bridges of a GB200, which has no Fabric Manager, are NVIDIA's too, of class 0x0604.
_NVSWITCH_CLASS = "0x0680"


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


class HostDriver:
    def __init__(self, settings: CollectSettings) -> None:
        self._sys_dir, self._proc_dir = Path(settings.sys_dir), Path(settings.proc_dir)

    def is_loaded(self) -> bool:
        return read_text(self._sys_dir, "module/nvidia/initstate") == "live"

    def gpus_on_bus(self) -> int:
        return len(self._devices(_DISPLAY_CLASS))

    def has_nvswitches(self) -> bool:
        return bool(self._devices(_NVSWITCH_CLASS))

    def bridges_above_gpus(self) -> dict[str, list[str]]:
        """By each GPU's address. A device's folder lies within those of its bridges."""
        return {
            pci: [part for part in gpu.resolve().parent.parts if pci_address(part)]
            for gpu in self._devices(_DISPLAY_CLASS) or self._amd_gpus()
            if (pci := pci_address(gpu.name))
        }

    def amd_gpus_by_serial(self) -> dict[str, str | None]:
        """Each one's address."""
        return {read_text(gpu, "serial_number"): pci_address(gpu.name) for gpu in self._amd_gpus()}

    def has_only_amd_gpus(self) -> bool:
        """Beside NVIDIA's cards, an AMD GPU is most likely the processor's own graphics."""
        return bool(self._amd_gpus()) and not self.gpus_on_bus()

    def logged_errors(self) -> str:
        """What the kernel's log is read for."""
        return "amdgpu's errors" if self.has_only_amd_gpus() else "Xids"

    def _amd_gpus(self) -> list[Path]:
        return [each for each in self._sys_dir.glob("bus/pci/drivers/amdgpu/*") if pci_address(each.name)]

    def _devices(self, pci_class: str) -> list[Path]:
        """NVIDIA's devices, less those passed through to virtual machines, which need no driver here."""
        return [
            each
            for each in self._sys_dir.glob("bus/pci/devices/*")
            if read_text(each, "vendor") == _NVIDIA
            and read_text(each, "class").startswith(pci_class)
            and "vfio" not in (each / "driver").resolve().name
        ]

    def explain(self, problem: Problem) -> Problem:
        """`problem` is why NVML didn't start."""
        if problem.kind not in ("library_missing", "driver_missing"):
            return problem
        loaded = self.is_loaded()
        if loaded and problem.kind == "library_missing":
            return Problem("library_missing", "the driver is loaded, but the collector has no NVML library")
        if gpus := self.gpus_on_bus():
            hardware, booting = f"the PCI bus has {counted(gpus, 'NVIDIA GPU')}", self._is_booting()
            if booting and in_pod():
                return Problem("driver_starting", f"{hardware}, and the driver is not up yet after a boot")
            if not (booting or loaded):
                detail = f"{hardware}, but NVIDIA's kernel module is not loaded ({problem.detail})"
                return Problem("driver_not_loaded", detail)
        if self.has_only_amd_gpus():
            return Problem("driver_missing", _READ_AMD)
        return Problem("driver_missing", problem.detail)

    def _is_booting(self) -> bool:
        uptime_s = read_text(self._proc_dir, "uptime").partition(".")[0]
        return uptime_s.isdecimal() and int(uptime_s) < _DRIVER_START_S
