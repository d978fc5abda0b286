"""`reclaim --apply` on a real API server and scheduler, under its own account."""

import json
from decimal import Decimal

import pytest

from collectors.cluster.api import Api
from sinks.database.retention.settings import RetentionSettings
from sinks.database.retention.sweeper import prune_tables
from tests.support.alerting import DOWN, channel
from tests.support.commands import refusal, run, run_json, service
from tests.support.reclaim_cluster import ACCOUNT, LOW, OPTED_IN, ReclaimCluster
from tests.support.services import wait_for
from warpvane.control.reclaim.apply import Actor

WARNS, EVICTS = ["warned", "told"], ["evicting", "evicted"]
GANG = {"training.kubeflow.org/job-name": "ranks"}


def idle_pod_and_waiter(reclaim_cluster):
    reclaim_cluster.node("n1")
    reclaim_cluster.run("idle", "n1")
    reclaim_cluster.wait("urgent")
    reclaim_cluster.pass_minutes(33)


def idle_gang_and_waiter(reclaim_cluster):
    for number in "12":
        reclaim_cluster.node(f"n{number}")
        reclaim_cluster.run(f"rank-{number}", f"n{number}", labels=GANG | {"rank": number})
    reclaim_cluster.wait("urgent")
    reclaim_cluster.pass_minutes(33)
    assert reclaim_cluster.apply() == WARNS
    reclaim_cluster.pass_minutes(17)


def before_eviction(monkeypatch, number, interfere, dry_run=False):
    """Calls `interfere` once, just before that eviction is sent."""
    send, seen = Api.send, []

    def sending(self, method, path, body=None):
        if path.endswith("/eviction") and bool(body["deleteOptions"]["dryRun"]) == dry_run:
            seen.append(path)
            if len(seen) == number:
                interfere()
        return send(self, method, path, body)

    monkeypatch.setattr(Api, "send", sending)


def crash():
    raise SystemExit(137)


def test_an_idle_pod_makes_way_and_a_busy_an_exempt_and_a_budgeted_one_stay(
    kube, fleet, monkeypatch, webhook
):
    reclaim_cluster = ReclaimCluster(kube, fleet, monkeypatch)
    fleet.configure(channel("vision", "webhook", webhook.url, teams="vision"))
    fleet.tick()
    reclaim_cluster.node("n1", 4)
    reclaim_cluster.run("busy", "n1", load=95)
    reclaim_cluster.run("exempt", "n1", annotations={"warpvane/reclaim": "exempt"})
    reclaim_cluster.run("guarded", "n1", labels={"app": "guarded"})
    reclaim_cluster.run("idle", "n1")
    reclaim_cluster.budget("keep", {"app": "guarded"}, allows=0)
    reclaim_cluster.wait("urgent")
    reclaim_cluster.wait("later", priority=LOW + 1)
    reclaim_cluster.pass_minutes(33)

    taken, why = reclaim_cluster.plan()
    assert taken == {"urgent": ["idle"]}
    assert why.pop("later").startswith("the work that may be taken wouldn't free enough")
    assert why == {
        "busy": "it is at work, at 95% utilisation",
        "exempt": "it is marked exempt with warpvane/reclaim",
        "guarded": "disruption budget keep allows no eviction",
    }
    printed = run("reclaim").stdout
    assert "Frees    1 GPU\n  Saves    about $6.88 an hour" in printed
    assert (reclaim_cluster.events(), run_json("reclaim", "log")) == ({}, {"entries": []})

    # The wait doesn't begin while the owner's channel is down.
    webhook.outage = DOWN
    assert reclaim_cluster.apply() == ["warned"]
    assert "kubectl annotate pod" in reclaim_cluster.events()["idle", "ReclaimPlanned"]
    fleet.tick()
    reclaim_cluster.pass_minutes(2)
    assert reclaim_cluster.apply() == []
    webhook.outage = None
    fleet.settle()
    assert reclaim_cluster.apply() == ["told"]
    reclaim_cluster.pass_minutes(14)
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == ([], [])

    reclaim_cluster.pass_minutes(3)
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (EVICTS, ["idle"])
    reclaim_cluster.stop("idle")
    assert reclaim_cluster.node_of("urgent") == "n1"
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (["placed"], [])
    assert {each["metadata"]["name"] for each in reclaim_cluster.pods()} == {
        "busy",
        "exempt",
        "guarded",
        "urgent",
        "later",
    }

    fleet.settle()
    alerts = [each["data"] for each in webhook.received if each["data"].get("kind") == "reclaim"]
    assert "idle will be evicted at" in alerts[0]["summary"]
    assert (alerts[-1]["team"], alerts[-1]["summary"][:7], alerts[-1]["wasted_usd"]) == (
        "vision",
        "Evicted",
        0,
    )
    log = run_json("reclaim", "log")["entries"]
    assert [each["step"] for each in log] == [*WARNS, *EVICTS, "placed"]
    assert {each["account"] for each in log} == {f"system:serviceaccount:warpvane:{ACCOUNT}"}
    assert Decimal(str(log[-1]["action"]["saves_per_hour"])) == Decimal("6.88")
    assert "hunter2" not in json.dumps(log) + printed + run("reclaim", "log").stdout

    fleet.skip(2 * 86_400)
    assert prune_tables(fleet.database, RetentionSettings(reclaim_days=1), None).deleted == {"reclaim_log": 5}


def test_the_room_is_held_against_the_victims_own_replacements(reclaim_cluster):
    reclaim_cluster.set(inference=True)
    reclaim_cluster.node("n1", 2)
    template = {"metadata": {"labels": {"app": "small"}}, "spec": reclaim_cluster.spec(1, LOW)}
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "small"}}, "template": template}
    reclaim_cluster.kube.create("apps/v1", "Deployment", "small", spec)
    first, second = reclaim_cluster.kube.start_pods(2)
    reclaim_cluster.load = {first: 0, second: 0}
    reclaim_cluster.wait("urgent", gpus=2)
    reclaim_cluster.pass_minutes(33)
    assert reclaim_cluster.apply() == WARNS
    reclaim_cluster.pass_minutes(17)
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (EVICTS, sorted([first, second]))

    # One GPU comes free first, and a pod that would fit it is turned away.
    wait_for(lambda: len(reclaim_cluster.pods()) == 5, "the replacements")
    reclaim_cluster.stop(first)
    reclaim_cluster.wait("bystander", priority=LOW)
    reclaim_cluster.stop(second)
    assert reclaim_cluster.node_of("urgent") == "n1"
    reclaim_cluster.pass_minutes(6)
    assert reclaim_cluster.apply() == ["placed"]
    assert reclaim_cluster.plan()[1]["small"] == "it was itself evicted as unused within the last day"


def test_a_warning_is_withdrawn_when_its_grounds_have_gone(reclaim_cluster):
    names = (
        "woken",
        "stirred",
        "replaced",
        "exempted",
        "budgeted",
        "vetoed",
        "unheard",
        "unwanted",
        "relieved",
    )
    for name in names:
        reclaim_cluster.node(name, labels={"for": name})
        reclaim_cluster.run(name, name, labels={"app": name})
        reclaim_cluster.wait(f"for-{name}", nodeSelector={"for": name})
    reclaim_cluster.pass_minutes(33)
    assert reclaim_cluster.apply() == WARNS * len(names)

    reclaim_cluster.load |= {"woken": 90, "stirred": 10}
    reclaim_cluster.silent.add("unheard")
    reclaim_cluster.cluster.patch(
        reclaim_cluster.pod("exempted"), metadata={"annotations": {"warpvane/reclaim": "exempt"}}
    )
    reclaim_cluster.budget("late", {"app": "budgeted"}, allows=0)
    alerts = run_json("incidents", "--kind", "reclaim")["incidents"]
    run_json("incidents", "resolve", *(a["id"] for a in alerts if a["workload"] == "vetoed"), "--by", "ana")
    reclaim_cluster.stop("for-unwanted")
    reclaim_cluster.node("new", labels={"for": "relieved"})
    assert reclaim_cluster.node_of("for-relieved") == "new"
    # A stand-in holds the GPU meanwhile, or the waiter would take it.
    reclaim_cluster.run("stand-in", "replaced")
    reclaim_cluster.stop("replaced")
    reclaim_cluster.run("replaced", "replaced")
    reclaim_cluster.stop("stand-in")
    reclaim_cluster.pass_minutes(17)

    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (["withdrawn"] * len(names), [])
    for words in (
        "woken is left alone, since it is at work, at 90%",
        "stirred is left alone, since it isn't known to have been idle",
        "it wouldn't help for-replaced now",
        "exempted is left alone, since it is marked exempt",
        "disruption budget late allows no eviction",
        "its alert was closed (Resolved by ana",
        "unheard is left alone, since its GPU's readings are stale",
        "for-unwanted no longer waits",
        "for-relieved no longer waits",
    ):
        assert words in reclaim_cluster.said
    assert run_json("incidents", "--kind", "reclaim", "--open") == {"incidents": []}
    assert ("woken", "ReclaimWithdrawn") in reclaim_cluster.events()
    assert reclaim_cluster.plan()[1]["vetoed"].startswith("it is in its cool-down until")


def test_nothing_is_done_on_stale_data_as_someone_else_or_in_another_cluster(reclaim_cluster, tmp_path):
    idle_pod_and_waiter(reclaim_cluster)
    admin = reclaim_cluster.cluster.kubeconfig()
    assert "these credentials are those of admin" in refusal("reclaim", "--apply", "--kubeconfig", admin)
    watcher = reclaim_cluster.cluster.kubeconfig("warpvane-collect-cluster")
    assert 'cannot list resource "namespaces"' in refusal("reclaim", "--kubeconfig", watcher)
    assert "there is no cluster 'prd'; there are prod" in refusal("reclaim", "--cluster", "prd")
    assert "--every needs --apply" in refusal("reclaim", "--every", 60)
    assert reclaim_cluster.apply() == WARNS

    # Another process has the real time of day, to which these readings are from the future.
    with service(log := tmp_path / "reclaim.log", "reclaim", "--apply", "--every", 10) as process:
        wait_for(lambda: "ahead of this clock" in log.read_text(), log.read_text)
        process.terminate()
        assert process.wait(60) == 0
    reclaim_cluster.fleet.skip(20 * 60)
    assert "min old, and reclaim.fresh_s is 480, so nothing" in refusal("reclaim", "--apply")
    reclaim_cluster.pass_minutes(1, watched=False)
    assert "collect-cluster hasn't stated the pods" in refusal("reclaim", "--apply")
    # Nor is a warning of long ago acted on once readings are back.
    reclaim_cluster.pass_minutes(60)
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (["withdrawn"], [])

    # The same names, in what is to the database another cluster.
    reclaim_cluster.stop("urgent", "idle")
    reclaim_cluster.kube.remove(reclaim_cluster.cluster.call("GET", "/api/v1/nodes/n1"))
    reclaim_cluster.node("n1")
    reclaim_cluster.run("idle", "n1")
    assert "so it is another cluster's" in refusal("reclaim", "--apply")


def test_work_between_two_passes_counts_and_so_does_work_just_before_the_deadline(reclaim_cluster):
    reclaim_cluster.set(idle_s=600)
    idle_pod_and_waiter(reclaim_cluster)
    assert reclaim_cluster.apply() == WARNS
    reclaim_cluster.pass_minutes(14)
    # It is due by the clock, but the readings don't reach that far yet.
    reclaim_cluster.fleet.skip(61)
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == ([], [])
    reclaim_cluster.load["idle"] = 90
    reclaim_cluster.pass_minutes(3)
    reclaim_cluster.load["idle"] = 0
    reclaim_cluster.pass_minutes(12)
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (["withdrawn"], [])
    assert "idle has been at work since the warning" in reclaim_cluster.said


def test_a_pod_that_is_replaced_at_the_last_moment_is_not_the_one_evicted(reclaim_cluster, monkeypatch):
    idle_pod_and_waiter(reclaim_cluster)
    assert reclaim_cluster.apply() == WARNS
    reclaim_cluster.pass_minutes(17)
    before_eviction(monkeypatch, 1, lambda: reclaim_cluster.stop("idle") or reclaim_cluster.run("idle", "n1"))
    assert reclaim_cluster.apply()[:2] == EVICTS
    assert reclaim_cluster.evicted() == []


def test_a_budget_that_comes_at_the_last_moment_saves_the_whole_gang(reclaim_cluster, monkeypatch):
    idle_gang_and_waiter(reclaim_cluster)
    before_eviction(
        monkeypatch, 1, lambda: reclaim_cluster.budget("late", {"rank": "2"}, allows=0), dry_run=True
    )
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (["withdrawn"], [])
    assert "would violate the pod's disruption budget" in reclaim_cluster.said


@pytest.mark.parametrize(
    ("evictions", "load", "steps", "evicted"),
    [(0, 0, ["withdrawn"], []), (1, 0, EVICTS, ["rank-1", "rank-2"]), (1, 90, ["incomplete"], ["rank-1"])],
    ids=["before any", "in mid-gang", "and the rest goes to work"],
)
def test_what_a_crash_cuts_short_is_checked_again(
    reclaim_cluster, monkeypatch, evictions, load, steps, evicted
):
    idle_gang_and_waiter(reclaim_cluster)
    before_eviction(monkeypatch, evictions + 1, crash)
    assert run("reclaim", "--apply").returncode == 137
    # It can't yet be told from a reclaimer that is still at it.
    assert reclaim_cluster.apply() == []
    reclaim_cluster.load["rank-2"] = load
    reclaim_cluster.pass_minutes(4)
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (steps, evicted)
    assert ("nominatedNodeName" in reclaim_cluster.pod("urgent")["status"]) == (steps == EVICTS)


@pytest.mark.parametrize(
    ("change", "why"),
    [("cordon", "urgent no longer fits"), ("veto", "its alert was closed"), ("grow", "second have changed")],
)
def test_after_a_crash_the_next_victim_goes_only_if_its_grounds_still_hold(
    reclaim_cluster, monkeypatch, change, why
):
    node = reclaim_cluster.node("n1", 2)
    reclaim_cluster.run("first", "n1", priority=LOW - 1)
    reclaim_cluster.run("second", "n1", labels=GANG)
    reclaim_cluster.wait("urgent", gpus=2)
    reclaim_cluster.pass_minutes(33)
    assert reclaim_cluster.apply() == WARNS
    reclaim_cluster.pass_minutes(17)
    before_eviction(monkeypatch, 2, crash)
    assert run("reclaim", "--apply").returncode == 137
    if change == "cordon":
        reclaim_cluster.cluster.patch(node, spec={"unschedulable": True})
    elif change == "veto":
        alerts = run_json("incidents", "--kind", "reclaim")["incidents"]
        run_json(
            "incidents", "resolve", *(a["id"] for a in alerts if a["workload"] == "second"), "--by", "ana"
        )
    else:
        reclaim_cluster.run("launcher", "n1", gpus=0, labels=GANG)
    reclaim_cluster.pass_minutes(4)
    assert (reclaim_cluster.apply(), reclaim_cluster.evicted()) == (["incomplete"], ["first"])
    assert why in reclaim_cluster.said


def test_of_two_reclaimers_one_acts_and_room_is_not_held_for_ever(reclaim_cluster, monkeypatch):
    idle_gang_and_waiter(reclaim_cluster)
    before_eviction(monkeypatch, 2, reclaim_cluster.apply, dry_run=True)
    assert "another reclaimer is at work" in refusal("reclaim", "--apply")
    assert [each["step"] for each in run_json("reclaim", "log")["entries"]] == WARNS + EVICTS

    # No kubelet ends the victims, so the waiter is never bound.
    reclaim_cluster.pass_minutes(6)
    assert reclaim_cluster.apply() == ["unplaced"]
    assert "nominatedNodeName" not in reclaim_cluster.pod("urgent")["status"]
    assert reclaim_cluster.plan()[1]["urgent"].startswith("evicting didn't help it last time")


def test_a_node_is_cordoned_for_a_critical_fault_within_the_caps(reclaim_cluster, monkeypatch):
    for name in ("broken", "second", "spared", "well"):
        reclaim_cluster.node(name, labels={} if name == "spared" else OPTED_IN)
    reclaim_cluster.pass_minutes(11)
    for name, code in {"broken": 79, "second": 79, "spared": 79, "well": 31}.items():
        reclaim_cluster.xid(name, code)
        reclaim_cluster.pass_minutes(1)

    def cordoned():
        nodes = reclaim_cluster.cluster.call("GET", "/api/v1/nodes")["items"]
        return [each["metadata"]["name"] for each in nodes if each["spec"].get("unschedulable")]

    assert (reclaim_cluster.apply(), reclaim_cluster.plan()) == ([], ({}, {}))
    reclaim_cluster.set(cordon=True, cordoned_pct=50, cordons_per_hour=1)
    assert reclaim_cluster.plan()[1]["node second"] == "reclaim.cordons_per_hour, 1, is used up"
    reclaim_cluster.set(cordoned_pct=25, cordons_per_hour=5)
    assert reclaim_cluster.plan()[1] == {
        "node second": "2 of 4 GPU nodes would be out of service, and reclaim.cordoned_pct is 25",
        "node spared": "it has not opted in",
    }
    assert (reclaim_cluster.apply(), cordoned()) == (WARNS, [])
    assert "Xid 79" in reclaim_cluster.events("default")["broken", "CordonPlanned"]
    reclaim_cluster.pass_minutes(17)
    with monkeypatch.context() as patched:
        patched.setattr(Actor, "_note_cordoned", lambda *_: crash())
        assert (run("reclaim", "--apply").returncode, cordoned()) == (137, ["broken"])
    reclaim_cluster.pass_minutes(4)
    assert (reclaim_cluster.apply(), cordoned()) == (["cordoned"], ["broken"])

    reclaim_cluster.cluster.call("PATCH", "/api/v1/nodes/broken", {"spec": {"unschedulable": False}})
    assert reclaim_cluster.plan()[1]["node broken"].startswith("someone has uncordoned it")
    assert reclaim_cluster.apply() == WARNS
    reclaim_cluster.silent.add("second")
    reclaim_cluster.pass_minutes(17)
    assert (reclaim_cluster.apply(), cordoned()) == (["withdrawn"], [])


def test_the_account_can_do_no_more_than_reclaim_needs(reclaim_cluster):
    reclaim_cluster.node("in", labels=OPTED_IN)
    reclaim_cluster.node("out", gpus=0)
    reclaim_cluster.run("held", "in")
    reclaim_cluster.wait("waits")
    token = reclaim_cluster.cluster.token(ACCOUNT)

    def may(method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"authorization": f"Bearer {token}", "content-type": kind}
        answer = reclaim_cluster.cluster.http.request(
            method, path, params={"dryRun": "All"}, json=body, headers=headers
        )
        assert answer.is_success or answer.status_code in (403, 422), answer.text
        return answer.is_success

    held, waits = f"{reclaim_cluster.pods_path}/held", f"{reclaim_cluster.pods_path}/waits"
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "held"}}
    cordon = {"spec": {"unschedulable": True}, "metadata": {"annotations": {"warpvane/cordoned-for": "1"}}}
    assert may("POST", f"{held}/eviction", eviction)
    assert may("PATCH", f"{waits}/status", {"status": {"nominatedNodeName": "in"}})
    assert may("PATCH", "/api/v1/nodes/in", cordon)

    reclaim_cluster.cluster.patch(
        reclaim_cluster.kube.namespace, metadata={"labels": {"warpvane/reclaim": None}}
    )
    wait_for(lambda: not may("POST", f"{held}/eviction", eviction), "the policy")
    assert not may("DELETE", held)
    assert not may("GET", f"/api/v1/namespaces/{reclaim_cluster.kube.name}/secrets")
    assert not may("PATCH", f"{held}/status", {"status": {"phase": "Failed"}})
    assert not may("PATCH", f"{waits}/status", {"status": {"phase": "Failed"}})
    assert not may("PATCH", f"{waits}/status", {"metadata": {"labels": {"app": "other"}}})
    assert not may("PATCH", "/api/v1/nodes/out", cordon)
    assert not may(
        "PATCH", "/api/v1/nodes/in", cordon | {"metadata": cordon["metadata"] | {"labels": {"a": "b"}}}
    )
    assert not may("PATCH", "/api/v1/nodes/in", cordon | {"spec": {"unschedulable": False}})
