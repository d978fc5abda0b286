"""The node collector lets go of the driver when the GPU Operator marks its node."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from collectors.gpus.operator import maintenance
from tests.support.commands import service
from tests.support.services import wait_for

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
UPGRADE, MIG = "nvidia.com/gpu-driver-upgrade-state", "nvidia.com/mig.config.state"


@contextmanager
def collecting(node, kube, monkeypatch, account="warpvane-collect"):
    for name, value in kube.cluster.account_dir(account, kube.folder / "account").items():
        monkeypatch.setenv(name, value)
    log = node.folder / "collect.log"
    with service(log, "collect", "--output", node.output) as process:
        wait_for(lambda: node.problems() is not None, log.read_text)
        yield process
    assert "Traceback" not in log.read_text()


def holds_driver(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
    pids = [process.pid, *(pid for task in tasks for pid in task.read_text().split())]
    return any("libnvidia-ml" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)


def wait_for_problem(node, kind, detail):
    def is_reported():
        problems = node.events("status")[-1]["problems"]
        return any(each["kind"] == kind and detail in each["detail"] for each in problems)

    wait_for(is_reported, lambda: f"{detail!r} in {node.events('status')}")


def wait_for_sampling(node):
    wait_for(lambda: node.problems() == set() and len(node.events("samples")[-1]["gpus"]) == 2, node.problems)


def test_it_lets_go_for_an_upgrade_and_a_mig_change_and_comes_back(kube, node, monkeypatch):
    made = kube.node("gpu-1", {}, {PLUGIN: "true", UPGRADE: "pod-restart-required"})
    kube.node("gpu-2", {}, {PLUGIN: "paused-for-driver-upgrade"})
    # This leaves the server's cache of nodes behind etcd's latest version, as on any real cluster.
    kube.pod("unrelated")
    with collecting(node, kube, monkeypatch) as process:
        wait_for_problem(node, "driver_released", "upgrading the driver")
        assert not holds_driver(process)
        kube.cluster.patch(made, metadata={"labels": {UPGRADE: "upgrade-done"}})
        wait_for_sampling(node)

        for pause, reported in [
            ("paused-for-mig-change", "changing MIG"),
            ("paused-for-driver-upgrade", "upgrading"),
        ]:
            assert holds_driver(process)
            kube.cluster.patch(made, metadata={"labels": {PLUGIN: pause}})
            wait_for_problem(node, "driver_released", reported)
            assert not holds_driver(process)
            kube.cluster.patch(made, metadata={"labels": {PLUGIN: "true"}})
            wait_for_sampling(node)
    assert not any(
        each["kind"] == "gpu_lost" for event in node.events("status") for each in event["problems"]
    )


@pytest.mark.parametrize(
    ("account", "advice"),
    [
        ("warpvane-collect", "no such node, so pass its name"),
        ("warpvane-collect-cluster", "deploy/rbac.yaml"),
    ],
)
def test_a_wrong_node_name_or_a_missing_right_is_reported_while_samples_flow(
    kube, node, monkeypatch, account, advice
):
    with collecting(node, kube, monkeypatch, account):
        wait_for_problem(node, "operator_unwatched", advice)
        wait_for(lambda: len(node.events("samples")[-1]["gpus"]) == 2, "samples")


@pytest.mark.parametrize(
    ("labels", "lets_go"),
    [
        ({PLUGIN: "false", MIG: "success", UPGRADE: "upgrade-done"}, False),
        ({MIG: "failed"}, False),
        # Jobs run on in these states, for days if they like.
        ({UPGRADE: "upgrade-required"}, False),
        ({UPGRADE: "wait-for-jobs-required"}, False),
        ({UPGRADE: "drain-required"}, True),
        ({MIG: "pending"}, True),
        ({PLUGIN: "custom_paused-for-driver-upgrade"}, True),
        ({"example.com/rollout": "paused-for-review"}, False),
    ],
)
def test_which_labels_mean_maintenance(labels, lets_go):
    assert bool(maintenance(labels)) == lets_go
