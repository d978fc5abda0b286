"""Which faults alert on a node that something has closed, and on one that is opened again."""

import pytest

from collectors.cluster.nodes import read_node
from collectors.slurm import nodes as slurm
from collectors.slurm.records import Node
from schemas.cluster import ClusterNode, Problem
from schemas.events import Boot, LoggedFault, Status
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.queues import stated
from tests.support.scenarios import Scenario, at_minute, pci

OPEN = ClusterNode(name="n1", state="ready")


def in_kubernetes(manager, taint=None):
    spec = {"taints": [{"key": taint, "effect": "NoSchedule"}]} if taint else {"unschedulable": True}
    fields = [{"manager": manager, "fieldsV1": {"f:spec": {f"f:{key}": {} for key in spec}}}]
    status = {"capacity": {"nvidia.com/gpu": "2"}}
    return read_node({"metadata": {"name": "n1", "managedFields": fields}, "spec": spec, "status": status})


def in_slurm(state, user, reason="failed its check", minute=2):
    words = {"reason": reason, "reason_set_by_user": user, "reason_changed_at": at_minute(minute) // 1000}
    return slurm.read_node(Node("n1", [state], gres="gpu:2", **words))


def node(minutes=16):
    return Scenario(minutes, 2, 30).event(0, Boot("n1", "a"))


def alerts(scenario, listed, minutes=16):
    log = stated(minutes, lambda minute: [listed(minute)], scenario, Scenario(minutes, 1, 30, node="n2"))
    # The last record ends the recording, and with it a silence.
    return [
        each for each in MemoryRun("test", DetectionSettings()).run(log[:-1]).incidents() if each.is_alert
    ]


@pytest.mark.parametrize(
    ("closed", "heard"),
    [
        (in_kubernetes("kubectl"), ""),
        (in_kubernetes("warpvane-repair"), ""),
        (in_kubernetes("kubectl-taint", "example.com/maintenance"), ""),
        (in_kubernetes("fault-quarantine"), "xid"),
        (in_kubernetes("cluster-autoscaler", "ToBeDeletedByClusterAutoscaler"), "xid"),
        (in_kubernetes("manager", "medik8s.io/drain"), "xid logged_fault node_silent"),
        (in_kubernetes("kube-controller-manager", "example.com/quarantined"), "xid logged_fault node_silent"),
        (in_slurm("DOWN", "ana"), ""),
        (in_slurm("DOWN", "root", "warpvane/repair 1f: Xid 79"), ""),
        (in_slurm("DRAIN", "root"), "xid"),
    ],
)
def test_only_a_persons_closing_mutes_a_hardware_fault(closed, heard):
    upgraded = node().event(3, LoggedFault("n1", "fabric_manager_down"))
    found = [
        each.kind
        for scenario in (node().xid(3, 64), upgraded, node().silent(4, 16))
        for each in alerts(scenario, lambda minute: closed if minute >= 2 else OPEN)
    ]
    assert found == heard.split()


def test_a_node_that_a_program_sets_down_for_its_silence_alerts():
    down = in_slurm("DOWN", "root", minute=6)
    (alert,) = alerts(node().silent(4, 16), lambda minute: down if minute >= 6 else OPEN)
    assert alert.kind == "node_silent"


UNLISTED = Status("n1", (Problem("gpu_lost", "GPU is lost"),))
WITH_FAULT, UNSEEN = "with its fault.", "and no repair has been seen."


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        (node(30).set(2, gpus=[1], steady=True, recovery_action=2), WITH_FAULT),
        (node(30).set(steady=True, nvlinks_up=18).set(2, gpus=[1], steady=True, nvlinks_up=16), WITH_FAULT),
        (node(30).set(2, gpus=[1], temperature_c=89), WITH_FAULT),
        (
            node(30)
            .set(2, gpus=[1], sm_clock_mhz=700, power_w=330)
            .set(2, gpus=[1], steady=True, clock_reasons=0x88),
            WITH_FAULT,
        ),
        (node(30).event(2, LoggedFault("n1", "pcie_fatal", (pci(1),))), WITH_FAULT),
        (node(30).event(2, LoggedFault("n1", "init_failed", (pci(7),))), WITH_FAULT),
        (node(30).event(2, LoggedFault("n1", "fabric_switch_failed")), UNSEEN),
        (node(30).event(2, UNLISTED).event(4, UNLISTED), WITH_FAULT),
        (node(30).silent(2, 30), WITH_FAULT),
        (node(30).xid(2, 94), None),
        (node(30).event(2, LoggedFault("n1", "pcie_non_fatal", (pci(1),))), None),
    ],
)
def test_each_kind_of_fault_is_named_at_its_nodes_return_unless_it_is_past(scenario, words):
    closed = in_kubernetes("kubectl")
    (alert,) = alerts(scenario, lambda minute: closed if 15 <= minute < 25 else OPEN, 30)
    assert alert.summary.startswith("n1 was returned") == bool(words)
    assert (words or "") in alert.summary
