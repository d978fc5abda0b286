"""A collector that starts before its node's driver, or in a container that was given none of it."""

from contextlib import closing

import pytest

from collectors.gpus.host_driver import HostDriver
from collectors.gpus.reading import Device, NodeReading
from collectors.gpus.restarts import ContainerRestarts
from collectors.publishing.spool import Spool
from collectors.settings import CollectSettings
from schemas.cluster import Problem
from schemas.events import GpuInfo
from tests.support.doctor import doctor, own_places  # noqa: F401
from tests.support.node import collecting
from tests.support.services import wait_for

BLIND = NodeReading(problems=[Problem("library_missing", "")])
MISMATCHED = NodeReading(problems=[Problem("driver_mismatch", "")])


def host(node, uptime_s, loaded=False, gpus=2, bound_to=None):
    node.write("proc/uptime", f"{uptime_s}.25 900.00\n")
    if loaded:
        node.write("sys/module/nvidia/initstate", "live\n")
    for number in range(gpus):
        device = f"sys/bus/pci/devices/0000:1{number}:00.0"
        node.write(f"{device}/vendor", "0x10de\n")
        node.write(f"{device}/class", "0x030200\n")
        if bound_to:
            (node.folder / device / "driver").symlink_to(f"../../drivers/{bound_to}")
    return HostDriver(CollectSettings(proc_dir=str(node.folder / "proc"), sys_dir=str(node.folder / "sys")))


def withhold_library(node, monkeypatch):
    """A file that can't be loaded, so that a real driver on this machine is not found in its place."""
    node.write("no-driver/libnvidia-ml.so.1", "")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(node.folder / "no-driver"))


def test_a_pod_that_starts_before_the_driver_waits_then_exits_and_its_next_container_reads(node, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    withhold_library(node, monkeypatch)
    host(node, uptime_s=40)
    with collecting(node) as process:
        node.log("NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.")
        wait_for(lambda: node.events("xid") and len(node.events("samples")) > 1, "the Xid")
        assert (node.problems(), process.poll()) == ({("driver_starting", "")}, None)
        host(node, uptime_s=400, loaded=True)
        assert process.wait(60) == 0
    assert node.problems() == {("stopped", ""), ("library_missing", "")}
    monkeypatch.setenv("LD_LIBRARY_PATH", str(node.driver))
    with collecting(node):
        wait_for(lambda: node.problems() == set(), node.problems)
    assert (len(node.events("samples")[-1]["gpus"]), len(node.events("xid"))) == (2, 1)
    assert "driver_missing" not in node.output.read_text()


@pytest.mark.parametrize(
    ("pod", "nvml", "state", "kind"),
    [
        (True, "library_missing", {"uptime_s": 1199}, "driver_starting"),
        (True, "library_missing", {"uptime_s": 1200}, "driver_not_loaded"),
        (True, "library_missing", {"uptime_s": 9000, "loaded": True}, "library_missing"),
        (True, "driver_missing", {"uptime_s": 300, "loaded": True}, "driver_starting"),
        (True, "driver_missing", {"uptime_s": 9000, "loaded": True}, "driver_missing"),
        (True, "library_missing", {"uptime_s": 60, "gpus": 0}, "driver_missing"),
        (True, "library_missing", {"uptime_s": 9000, "bound_to": "vfio-pci"}, "driver_missing"),
        (True, "driver_mismatch", {"uptime_s": 60, "loaded": True}, "driver_mismatch"),
        (False, "driver_missing", {"uptime_s": 60}, "driver_missing"),
        (False, "driver_missing", {"uptime_s": 9000, "bound_to": "nouveau"}, "driver_not_loaded"),
    ],
)
def test_the_kernel_tells_the_nodes_fault_from_the_containers(node, monkeypatch, pod, nvml, state, kind):
    if pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert host(node, **state).explain(Problem(nvml, "")).kind == kind


def test_containers_that_stay_blind_exit_ever_later_until_a_reboot_or_a_reading(node):
    driver = host(node, uptime_s=9000, loaded=True)

    def lifetime_s(boot_id):
        with closing(Spool(node.folder / "spool", 1 << 20, boot_id)) as spool:
            restarts = ContainerRestarts(driver, spool, boot_id)
            return next(now_s for now_s in range(0, 9000, 10) if restarts.is_due(BLIND, now_s))

    assert [lifetime_s("boot-1") for _ in range(6)] == [0, 30, 90, 240, 660, 660]
    assert [lifetime_s("boot-2") for _ in range(2)] == [0, 30]
    with closing(Spool(node.folder / "spool", 1 << 20, "boot-2")) as spool:
        assert not ContainerRestarts(driver, spool, "boot-2").is_due(NodeReading([Device(GpuInfo("0"))]), 0)
    assert lifetime_s("boot-2") == 0


def test_a_container_that_began_during_an_upgrade_is_outdated_by_it_though_it_never_read_a_gpu(node):
    with closing(Spool(None, 1 << 20, "")) as spool:
        restarts = ContainerRestarts(host(node, uptime_s=9000), spool, "")
        assert not restarts.is_outdated(NodeReading(problems=[Problem("driver_released", "")]))
        assert restarts.is_outdated(MISMATCHED)


def test_doctor_names_what_gives_a_container_the_library(node, monkeypatch):
    withhold_library(node, monkeypatch)
    host(node, uptime_s=9000, loaded=True)
    (finding,) = doctor("driver")
    assert (finding["status"], finding["check"]) == ("failed", "library_missing")
    assert "NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES" in finding["fix"]
