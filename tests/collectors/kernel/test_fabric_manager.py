"""The live collector's watch on Fabric Manager and on the GPUs' PCIe paths."""

import asyncio
import shutil
from contextlib import closing

import msgspec
import pytest

from collectors.kernel.fabric_manager import FabricManagerWatch
from collectors.publishing.spool import Spool
from collectors.settings import CollectSettings
from schemas.events import Message
from tests.support.commands import analyze
from tests.support.node import collecting
from tests.support.services import wait_for

SXID = (
    "[Sep 07 2026 07:53:55] [ERROR] [tid 841] detected NVSwitch fatal error {} on fid 0 on NVSwitch pci "
    "bus id 00000000:87:00.0 physical id 3 port 33\n"
)


def add_device(node, pci_class, *path):
    folder = "/".join(("sys/devices/pci0000:00", *path))
    node.write(f"{folder}/vendor", "0x10de\n")
    node.write(f"{folder}/class", f"{pci_class}\n")
    (node.folder / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (node.folder / "sys/bus/pci/devices" / path[-1]).symlink_to(node.folder / folder)


class Watched:
    def __init__(self, node):
        self.node, self.log, self.now_s = node, node.folder / "fabricmanager.log", 1000
        self.spool = Spool(node.folder / "spool", 1 << 24, "boot-1")
        node.process(2, "kthreadd")

    def start(self, pci_class="0x068000"):
        if pci_class:
            add_device(self.node, pci_class, "0000:87:00.0")
        folders = {f"{name}_dir": str(self.node.folder / name) for name in ("proc", "sys")}
        settings = CollectSettings(fabric_manager_logs=str(self.log), interval_s=0.01, **folders)
        self.close_watch()
        self.watch = FabricManagerWatch("gpu-1", settings, "boot-1", self.spool)

    def run(self, pid):
        self.node.process(pid, "nv-fabricmanage")

    def kill(self, pid):
        shutil.rmtree(self.node.folder / f"proc/{pid}")

    def events(self):
        batch = self.spool.peek()
        if batch.messages:
            self.spool.acknowledge(batch)
        return [msgspec.json.decode(each, type=Message).event for each in batch.messages]

    def wait(self, seconds, is_driver_up=True):
        for _ in range(seconds // 10):
            self.now_s += 10
            self.watch.check_process(is_driver_up, self.now_s)
        return ["up" if event.over else "down" for event in self.events()]

    def codes(self):
        asyncio.run(asyncio.sleep(0.02))
        asyncio.run(self.watch.poll_logs())
        return [event.code for event in self.events()]

    def close_watch(self):
        if hasattr(self, "watch"):
            self.watch.close()

    def close(self):
        self.close_watch()
        self.spool.close()


@pytest.fixture
def fabric(node):
    with closing(Watched(node)) as watched:
        yield watched


def test_its_death_and_return_are_reported_and_a_restart_is_not(fabric):
    fabric.start()
    fabric.run(900)
    assert fabric.wait(200) == ["up"]
    fabric.kill(900)
    assert fabric.wait(40) == []
    fabric.run(901)
    assert fabric.wait(300) == ["up"]
    fabric.node.write("proc/901/stat", "901 (nv-fabricmanage) Z 1 0\n")
    assert fabric.wait(140) == ["down"]
    fabric.run(902)
    assert fabric.wait(200) == ["up"]


def test_one_that_never_starts_or_keeps_crashing_is_down(fabric):
    fabric.start()
    assert (fabric.wait(290), fabric.wait(30)) == ([], ["down"])
    for pid in range(900, 906):
        fabric.run(pid)
        reported = fabric.wait(60)
        fabric.kill(pid)
        assert "up" not in reported + fabric.wait(20)


def test_it_is_not_missed_on_a_gb200(fabric):
    fabric.start("0x060400")
    assert fabric.wait(3600) == []


def test_it_is_not_missed_while_the_driver_is_away_or_the_hosts_processes_are_hidden(fabric):
    fabric.start()
    assert fabric.wait(3600, is_driver_up=False) == []
    fabric.kill(2)
    assert fabric.wait(3600) == []


def test_with_no_switch_on_the_bus_it_is_missed_once_it_has_run(fabric):
    fabric.start(None)
    fabric.run(900)
    assert fabric.wait(200) == ["up"]
    fabric.kill(900)
    fabric.start(None)
    assert fabric.wait(200) == ["down"]


def test_its_log_is_followed_from_the_end_and_across_a_restart(fabric):
    fabric.log.write_text(SXID.format(11001))
    fabric.start()
    assert fabric.codes() == []
    fabric.log.write_text(SXID.format(11001) + SXID.format(20034))
    fabric.start(None)
    assert (fabric.codes(), fabric.codes()) == ([20034], [])


def test_a_log_that_appears_later_is_read_from_its_start(fabric):
    fabric.start()
    assert (fabric.codes(), fabric.watch.problem) == ([], None)
    fabric.log.write_text(SXID.format(20034))
    assert fabric.codes() == [20034]


def test_a_log_that_cant_be_read_is_a_problem(fabric):
    fabric.log.mkdir()
    fabric.start()
    assert (fabric.codes(), fabric.watch.problem.kind) == ([], "fabric_log_unreadable")


def test_collect_ties_a_bridges_error_to_its_gpu_and_reads_fabric_managers_log(node, monkeypatch):
    log = node.folder / "fabricmanager.log"
    monkeypatch.setenv("WARPVANE_COLLECT_FABRIC_MANAGER_LOGS", f"{node.folder}/absent.log,{log}")
    add_device(node, "0x030200", "0000:00:01.0", "0000:19:00.0", "0000:1b:00.0")
    add_device(node, "0x068000", "0000:87:00.0")
    error = "PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer"
    with collecting(node):
        node.log(f"pcieport 0000:00:07.0: {error}", f"pcieport 0000:00:01.0: {error}")
        wait_for(lambda: node.events("logged_fault"), "the error")
        log.write_text(
            "[Sep 07 2026 07:53:55] [INFO] [tid 841] Fabric Manager is running\n" + SXID.format(20034)
        )
        wait_for(lambda: node.events("xid"), "the SXid")
    assert [event["pci"] for event in node.events("logged_fault")] == [["0000:1b:00"]]
    (alert,) = [each for each in analyze(node.output)["incidents"] if each["alerted_at"]]
    assert (alert["cause"], [gpu["index"] for gpu in alert["gpus"]]) == ("fatal PCIe error", [1])
