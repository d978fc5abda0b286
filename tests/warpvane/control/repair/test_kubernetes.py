"""`warpvane repair` on a real control plane, under the account of deploy/repair.yaml."""

from pathlib import Path

import pytest

from sinks.incidents.handling import handle
from sinks.nodes.records import node_history
from tests.support.alerting import channel
from tests.support.commands import refusal, run, run_json
from tests.support.doctor import doctor, said
from tests.support.repair_cluster import ACCOUNT, EVICTS, HANDS_OVER, OPTED_IN, TAKES, KubernetesRepairs
from tests.support.services import wait_for

CONDITION = "WarpvaneRepairNeeded"
RETURNS = ["returning", "returned"]


@pytest.fixture
def repairs(kube, fleet, monkeypatch):
    made = KubernetesRepairs(kube, fleet, monkeypatch)
    made.add("n1", "n2")
    return made


def told(webhook):
    """What the platform's channel got about repairs."""
    events = (each for each in webhook.received if each["data"].get("kind") == "repair")
    return [(each["type"].rpartition(".")[2], each["data"]["summary"]) for each in events]


def test_a_node_goes_from_xid_79_back_into_service_though_killed_at_every_point(repairs, fleet, webhook):
    repairs.configure(channel("platform", "webhook", webhook.url))
    fleet.tick()
    repairs.cron_job("diagnostic")
    repairs.run("victim", "n1", gpu=0)
    repairs.run("bystander", "n1", gpu=1)
    repairs.run("dns", "n1")
    repairs.break_gpu("n1")
    (planned,) = run_json("repair")["repairs"]
    assert planned["evicts"] == [f"{repairs.kube.name}/victim"]
    assert "Take node n1 out, for a reboot" in run("repair").stdout
    assert (repairs.steps(), repairs.is_cordoned("n1"), repairs.evicted()) == ([], False, [])

    assert repairs.apply_through_kills() == ["cordon", "evict victim"]
    fleet.settle()
    repairs.stop("victim")
    assert (repairs.apply_after(1), repairs.evicted(), repairs.state("n1")) == ([], [], "draining")
    repairs.stop("bystander")
    assert repairs.apply_through_kills() == ["evict dns"]
    repairs.stop("dns")
    assert repairs.apply_through_kills() == ["2 conditions"]
    assert repairs.conditions("n1")[CONDITION]["reason"] == "Reboot"
    assert repairs.apply_after(1) == []
    repairs.reboot("n1")
    assert repairs.apply_through_kills() == ["1 conditions"]
    assert repairs.apply_after(5) == ["clean"]
    repairs.pass_minutes(6)
    assert repairs.apply_through_kills() == ["job diagnostic"]
    repairs.end_job("diagnostic")
    assert repairs.apply_through_kills() == []
    repairs.pass_minutes(3)
    assert repairs.apply_through_kills() == ["uncordon"]

    repairs.pass_minutes(1)
    assert repairs.steps() == [
        *(*TAKES, *EVICTS, *EVICTS, *HANDS_OVER),
        *("checking", "clean", "starting_diagnostic", "diagnosing", *RETURNS),
    ]
    assert len(Path("kill-points").read_text().splitlines()) >= 44
    assert (repairs.is_cordoned("n1"), list(repairs.conditions("n1")), repairs.alerts()) == (
        False,
        ["Ready"],
        {},
    )
    history = [(each.state, each.source) for each in node_history(fleet.database, "prod", "n1")]
    assert [state for state, source in history if source == "automation"][-1] == "in_service"
    assert list(dict.fromkeys(state for state, _ in history[1:])) == [
        *("failed", "draining", "in_repair", "checking", "in_service")
    ]
    fleet.settle()
    (_, taken), (change, returned) = told(webhook)
    assert taken.startswith("Node n1 is out of service, for a reboot: ")
    assert (change, returned[:42]) == ("resolved", "Node n1 is back in service, after a reboot")


def test_a_node_whose_gpu_stays_away_remains_out_with_its_alert_open(repairs, fleet, webhook):
    repairs.configure(channel("platform", "webhook", webhook.url))
    fleet.tick()
    repairs.cron_job("remedy")
    assert "may make Jobs from CronJob" in said(doctor("kubernetes", "--for", "repair"), "kubernetes")
    repairs.break_gpu("n1")
    assert repairs.apply() == TAKES + HANDS_OVER
    spec = repairs.job_pod("remedy")["spec"]
    passed = {each["name"]: each.get("value") for each in spec["containers"][0]["env"]}
    assert (spec["nodeName"], spec["restartPolicy"]) == ("n1", "Never")
    assert (passed["REPAIR_REMEDY"], passed["REPAIR_GPU_UUIDS"]) == ("reboot", "GPU-n1-0")
    assert CONDITION not in repairs.conditions("n1")
    # The reboot ends the pod that asked for it.
    repairs.reboot("n1", mends=False)
    repairs.end_job("remedy", "Failed")
    assert (repairs.apply(), repairs.apply_after(8), repairs.apply_after(6)) == (
        ["checking"],
        [],
        ["kept_out"],
    )
    assert (repairs.apply_after(5), repairs.is_cordoned("n1"), repairs.state("n1")) == ([], True, "failed")
    alerts = repairs.alerts()
    assert alerts.keys() == {"Xid 79", "taken out", "kept out"}
    fleet.settle()
    assert any("Of its 4 GPUs, 3 gave readings" in summary for _, summary in told(webhook))
    report = run(*alerts["kept out"].action.split("`")[1].split()[1:])
    assert "GPU-n1-0" in report.stdout

    repairs.cordon("n1", False)
    assert (repairs.apply(), repairs.apply_after(3), repairs.is_cordoned("n1")) == (["released"], [], False)
    assert repairs.alerts().keys() == {"Xid 79"}


def test_what_people_do_to_a_node_stands(repairs, monkeypatch):
    names = "cordoned", "uncordoned", "recordoned", "exempted", "replaced", "vetoed"
    for name in names:
        repairs.add(name, pool=name)
    monkeypatch.setenv("WARPVANE_DETECTION_FLEET_WIDE_NODES", "9")
    repairs.break_gpu(*names[:3])
    repairs.pass_minutes(10)
    repairs.break_gpu(*names[3:])
    repairs.cordon("cordoned")
    assert repairs.spared() == {"cordoned": "it is cordoned by kubectl, and stays so"}
    assert repairs.apply().count("repairing") == 5

    repairs.cordon("uncordoned", False)
    repairs.cordon("recordoned", False)
    repairs.cordon("recordoned")
    repairs.patch("exempted", metadata={"labels": {"warpvane/repair": None}})
    repairs.kube.remove(repairs.node("replaced"))
    repairs.add("replaced", pool="replaced")
    repairs.cordon("replaced")
    (notice,) = run_json("incidents", "--kind", "repair", "--node", "vetoed")["incidents"]
    run_json("incidents", "resolve", notice["id"], "--by", "ana")
    assert sorted(repairs.apply()) == ["gone", *["released"] * 4]
    for name in ("cordoned", "recordoned", "exempted", "vetoed"):
        repairs.reboot(name)
    assert (repairs.apply_after(3), repairs.apply_after(5)) == ([], [])
    assert [name for name in names if not repairs.is_cordoned(name)] == ["uncordoned"]
    assert not any(CONDITION in repairs.conditions(name) for name in names)
    assert "has had no new fault since" in repairs.spared()["uncordoned"]
    # Nor does reclaim undo the uncordon.
    repairs.patch("uncordoned", metadata={"labels": {"warpvane/reclaim": "enabled"}})
    monkeypatch.setenv("WARPVANE_RECLAIM_CORDON", "true")
    monkeypatch.setenv("WARPVANE_RECLAIM_FRESH_S", "480")
    spared = run_json("reclaim", "--kubeconfig", repairs.cluster.kubeconfig())["spared"]
    assert {"name": "node uncordoned", "why": "`warpvane repair` has taken it out for this fault"} in spared


def test_a_drain_respects_budgets_and_marks_and_says_when_they_block_it(repairs):
    repairs.run("guarded", "n1", gpu=0, labels={"app": "guarded"})
    repairs.run("slow", "n1", gpu=1)
    repairs.run("marked", "n1", gpu=2, annotations={"karpenter.sh/do-not-disrupt": "true"})
    daemon_set = repairs.kube.replicated("DaemonSet", "agent")
    owner = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "name": "agent",
        "uid": daemon_set["metadata"]["uid"],
    }
    repairs.run("agent", "n1", ownerReferences=[owner])
    spec = {"selector": {"matchLabels": {"app": "guarded"}}, "minAvailable": 1}
    budget = repairs.kube.create("policy/v1", "PodDisruptionBudget", "keep", spec)
    path = f"/apis/policy/v1/namespaces/{repairs.kube.name}/poddisruptionbudgets/keep"
    wait_for(lambda: repairs.cluster.call("GET", path)["status"].get("currentHealthy"), "the budget")
    repairs.break_gpu("n1")
    assert (repairs.apply(), repairs.apply_after(8), repairs.evicted()) == (TAKES, [], [])
    assert (repairs.apply_after(3), repairs.evicted()) == (EVICTS, ["slow"])
    assert (repairs.apply_after(15), repairs.apply_after(1)) == (["blocked"], [])
    blocked = repairs.alerts()["drain blocked"].summary
    assert "guarded (Cannot evict pod as it would violate the pod's disruption budget" in blocked
    assert "marked (it has the annotation karpenter.sh/do-not-disrupt)" in blocked
    repairs.cluster.delete(budget)
    repairs.stop("marked")
    # No kubelet ends the two, as it couldn't on a GPU that is gone. They are overdue by the test's clock.
    assert (repairs.apply(), repairs.evicted()) == (EVICTS + HANDS_OVER, ["guarded", "slow"])
    assert "drain blocked" not in repairs.alerts()

    repairs.configure(remedy_s=120)
    assert repairs.apply_after(3) == ["kept_out"]
    assert "hadn't ended after 2 min" in repairs.said
    assert CONDITION not in repairs.conditions("n1")


def test_it_leaves_alone_what_it_must(repairs, monkeypatch):
    repairs.add("drill", pool="b")
    repairs.add("private", pool="c", labels={})
    repairs.add("gk3-autopilot", pool="d")
    repairs.add("silent", pool="e")
    repairs.pass_minutes(2)
    repairs.xid("drill", injected=True)
    for code, name in zip(
        (48, 95, 119, 140, 143), ("n1", "n2", "private", "gk3-autopilot", "silent"), strict=True
    ):
        repairs.xid(name, code)
        repairs.pass_minutes(0.5)
    repairs.configure(wait_s=600)
    assert "too new" in repairs.spared()["n1"]
    repairs.silent.add("silent")
    repairs.pass_minutes(11)
    assert [each["repair"]["node"] for each in run_json("repair")["repairs"]] == ["n1"]
    assert repairs.spared() == {
        "n2": "2 of 2 nodes of pool a would be out of service, and repair.out_pct is 10",
        "private": "it has not opted in",
        "gk3-autopilot": "Autopilot recreates a cordoned node, and repair.autopilot is off",
        "silent": "its readings are stale, so it may have been repaired",
    }
    assert "--apply runs only as" in refusal(
        "repair", "--apply", "--kubeconfig", repairs.cluster.kubeconfig()
    )
    repairs.fleet.skip(600)
    assert "and repair.fresh_s is 480, so no repair is planned" in refusal("repair", "--apply")

    repairs.patch("n2", "/status", status={"conditions": [{"type": "Ready", "status": "False"}]})
    repairs.patch("n2", metadata={"labels": {"warpvane/repair": None}})
    fleet_wide = [f"rolled-{number}" for number in range(5)]
    for name in fleet_wide:
        repairs.add(name, pool=name)
    repairs.pass_minutes(1)
    repairs.configure(wait_s=0)
    repairs.break_gpu(*fleet_wide)
    assert repairs.apply() == []
    spared = repairs.spared()
    assert spared["n1"].startswith("2 of 2 nodes")
    assert {spared.get(name, "")[:27] for name in fleet_wide} == {"5 nodes have the same fault"}


def test_a_reset_returns_a_node_quietly_and_the_same_fault_again_keeps_it_out(repairs):
    repairs.script("remedy")
    repairs.break_gpu("n1", code=95)
    assert repairs.apply() == TAKES + HANDS_OVER
    repairs.finish("remedy")
    repairs.patch("n1", spec={"taints": [{"key": "medik8s.io/drain", "effect": "NoSchedule"}]})
    assert (repairs.apply(), repairs.apply_after(3)) == (["checking"], [])
    repairs.patch("n1", spec={"taints": None})
    assert (repairs.apply(), repairs.apply_after(6)) == (["clean"], RETURNS)
    assert (repairs.apply_after(2), repairs.alerts(), repairs.is_cordoned("n1")) == ([], {}, False)
    assert repairs.state("n1") == "in_service"
    repairs.break_gpu("n1", code=95)
    assert (repairs.apply(), repairs.runs("remedy")) == ([*TAKES, "kept_out"], ["n1 reset 0"])
    assert "was for the same fault" in repairs.said


def test_a_gpu_that_was_reset_is_not_taken_for_broken_in_a_later_repair(repairs):
    repairs.break_gpu("n1", code=95)
    repairs.cordon("n1")
    repairs.pass_minutes(1)
    handle(repairs.fleet.database, [repairs.alerts()["Xid 95"].id], "resolved", "ana", "")
    repairs.cordon("n1", False)
    repairs.run("sound", "n1", gpu=0)
    repairs.pass_minutes(2)
    repairs.xid("n1", 119, gpu=1)
    assert (repairs.apply_after(5), repairs.evicted()) == (TAKES, [])


def test_it_goes_on_from_reclaims_cordon_and_spares_another_agents_condition(repairs, monkeypatch):
    repairs.patch("n1", metadata={"labels": {"warpvane/reclaim": "enabled"}})
    conditions = [{"type": each, "status": "True"} for each in ("Ready", "AcceleratedHardwareReady")]
    repairs.patch("n1", "/status", status={"conditions": conditions})
    repairs.configure("[reclaim]\ncordon = true\ncordoned_pct = 50\nfresh_s = 480\nwarning_s = 60\n")
    repairs.configure(condition="AcceleratedHardwareReady=False")
    for minutes in (0, 4):
        repairs.pass_minutes(minutes) if minutes else repairs.break_gpu("n1")
        run_json("reclaim", "--apply", "--kubeconfig", repairs.cluster.kubeconfig("warpvane-reclaim"))
    assert repairs.is_cordoned("n1")
    assert repairs.apply() == [*TAKES, "handing_over", "kept_out"]
    assert "EKS's node monitoring agent" in repairs.said
    assert repairs.conditions("n1")["AcceleratedHardwareReady"]["status"] == "True"


def test_its_account_can_do_little_else(kube):
    cluster = kube.cluster
    for name, labels, spec in (
        ("open", OPTED_IN, {}),
        ("private", {}, {}),
        ("held", OPTED_IN, {"unschedulable": True}),
    ):
        kube.node(name, {}, labels, **spec)
    headers = {
        "authorization": f"Bearer {cluster.token(ACCOUNT)}",
        "content-type": "application/merge-patch+json",
    }

    def may(path, **patch):
        return cluster.http.patch(f"/api/v1/nodes/{path}?dryRun=All", json=patch, headers=headers).is_success

    ready = {"type": "Ready", "status": "True"}
    ours = {"type": CONDITION, "status": "True", "message": "warpvane/repair 1: Xid 79"}
    wait_for(lambda: not may("private", spec={"unschedulable": True}), "the policy")
    assert may("open", spec={"unschedulable": True})
    assert may("open/status", status={"conditions": [ready, ours]})
    assert not may("private/status", status={"conditions": [ready, ours]})
    assert not may("held", spec={"unschedulable": None})
    assert not may("held", metadata={"annotations": {"warpvane/cordoned-for": "1"}})
    assert not may("open", metadata={"labels": {"tenant": "other"}})
    assert not may("open", spec={"taints": [{"key": "a", "effect": "NoExecute"}]})
    assert not may("open/status", status={"conditions": [ours | {"type": "Ready", "status": "False"}]})
    assert not may("open/status", status={"allocatable": {"cpu": "1"}})
    assert cluster.http.get("/apis/batch/v1/namespaces/warpvane/jobs/any", headers=headers).status_code == 403
