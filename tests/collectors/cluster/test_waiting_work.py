"""Why work waits, as a real API server, scheduler and Job controller make it wait."""

import time
from datetime import UTC, datetime

from collectors.cluster.constraints import read_constraints
from collectors.cluster.events import Note, refusals
from detectors.scheduling.fit import Room
from detectors.scheduling.work import shape_of
from schemas.clock import MINUTE_MS
from schemas.cluster import ClusterState, Refusal
from schemas.events import Message, Record
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support import queues
from tests.support.commands import run, run_json
from tests.support.database_check import play
from tests.support.queues import GPU
from tests.support.services import wait_for

AUTOSCALERS = {
    "adding": ("TriggeredScaleUp", "pod triggered scale-up: [{gpu-pool 1->2 (max: 2)}]"),
    "claimed": ("Nominated", "Pod should schedule on: nodeclaim/gpu-x59ct"),
    "capped": ("NotTriggerScaleUp", "pod didn't trigger scale-up: 1 max node group size reached"),
    "limited": (
        "FailedScheduling",
        'Failed to schedule pod, all available instance types exceed limits for nodepool: "gpu"',
    ),
}
CAUSES = {
    "late": "capacity",
    "wide": "fragmentation",
    "hungry": "cpu_memory",
    "intolerant": "no_fitting_node",
    "lost": "no_fitting_node",
    "polite": "priority",
    "greedy": "quota",
    **dict.fromkeys(("adding", "claimed"), "scale_up"),
    **dict.fromkeys(("capped", "limited"), "autoscaler_max"),
}


def required(*terms):
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def make_work_wait(kube):
    def pod(name, pool, gpus, cpu=0, **more):
        in_pool = {"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]}
        spec = kube.pod_spec(gpus, affinity=required(in_pool), **more)
        spec["containers"][0]["resources"]["limits"]["cpu"] = cpu
        return kube.create("v1", "Pod", name, spec)

    for name in ("full-1", "halves-1", "halves-2", "crowded-1"):
        kube.node(name, {GPU: 4}, {"pool": name[:-2]})
    kube.node("kept-1", {GPU: 4}, {"pool": "kept"}, taints=[{"key": "team", "effect": "NoSchedule"}])
    kube.node("full-2", {GPU: 4}, {"pool": "full"}, unschedulable=True)
    priority = {"name": kube.name}
    kube.create_cluster_wide(
        "scheduling.k8s.io/v1", "PriorityClass", priority, value=9, preemptionPolicy="Never"
    )
    pod("busy", "full", 4)
    pod("left", "halves", 3)
    pod("right", "halves", 3)
    pod("no-gpu", "crowded", 0, cpu=60)
    pod("guest", "kept", 1, tolerations=[{"key": "team", "operator": "Exists"}])
    kube.start_pods(5)

    pod("late", "full", 1)
    pod("wide", "halves", 2)
    pod("hungry", "crowded", 1, cpu=8)
    pod("intolerant", "kept", 1)
    pod("lost", "ful", 1)
    pod("polite", "full", 1, priorityClassName=kube.name)
    for name, (reason, message) in AUTOSCALERS.items():
        about = {"kind": "Pod", "name": name, "namespace": kube.name}
        event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": name, "namespace": kube.name}}
        event |= {"involvedObject": about | {"uid": pod(name, "full", 1)["metadata"]["uid"]}}
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        kube.cluster.create(event | {"reason": reason, "message": message, "lastTimestamp": now})

    # The API server enforces a quota by its status, which its controller would write.
    hard = {f"requests.{GPU}": "20"}
    quota = kube.create("v1", "ResourceQuota", "gpus", {"hard": hard})
    kube.cluster.patch(quota, "/status", status={"hard": hard, "used": hard})
    pods, probe = (
        f"/api/v1/namespaces/{kube.name}/pods",
        {"metadata": {"name": "p"}, "spec": kube.pod_spec()},
    )
    wait_for(lambda: "exceeded" in kube.cluster.http.post(f"{pods}?dryRun=All", json=probe).text, "the quota")
    kube.create("batch/v1", "Job", "greedy", kube.job_spec())


def test_each_cause_reaches_status_and_becomes_one_incident(kube, one_database, monkeypatch):
    make_work_wait(kube)
    with kube.watching() as view:

        def own():
            (watcher,) = view.objects("watcher").values()
            pods, nodes = view.objects("pod").values(), view.objects("node").values()
            refused = any(each.namespace == kube.name for each in watcher.refusals)
            return refused and all(pod.node or pod.reason for pod in pods) and (watcher, *pods, *nodes)

        state = ClusterState(0, 1, wait_for(own, view.log.read_text))
    assert view.objects("node")["full-1"].labels == {"pool": "full", "tenant": kube.name}

    now_ms = time.time_ns() // 10**6
    log = [Record(now_ms + n * 5 * MINUTE_MS, Message(1, "watcher", n, 0, state)) for n in range(10)]
    play(one_database, log[:1])
    monkeypatch.setenv("WARPVANE_DATABASE_URL", "sqlite:///test.db")
    waiting = run_json("status")["waiting"]["test"]
    assert {each["name"]: each["cause"] for each in waiting["items"]} == CAUSES
    assert (waiting["count"], waiting["by_cause"]["scale_up"]["count"], waiting["stale"]) == (11, 2, False)
    shown = run("status").stdout
    assert "2 fitting GPUs are free, but at most 1 on one node" in " ".join(shown.split())

    incidents = MemoryRun("test", DetectionSettings()).run(log).incidents()
    assert sorted((each.cause, each.severity) for each in incidents) == [
        ("autoscaler_max", "info"),
        ("capacity", "info"),
        ("cpu_memory", "warning"),
        ("fragmentation", "warning"),
        ("no_fitting_node", "warning"),
        ("no_fitting_node", "warning"),
        ("priority", "info"),
        ("quota", "info"),
        ("scale_up", "warning"),
    ]


def test_a_selector_and_one_term_of_the_affinity_must_both_hold():
    large = {"matchExpressions": [{"key": "memory", "operator": "Gt", "values": ["40000"]}]}
    named = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["c"]}]}
    constraints = read_constraints({"nodeSelector": {"zone": "x"}, "affinity": required(large, named, {})})
    nodes = {"a": ("x", "81559"), "b": ("y", "81559"), "c": ("x", "23034"), "d": ("x", "lots")}
    room = Room(
        queues.node(name, labels={"zone": zone, "memory": mib}) for name, (zone, mib) in nodes.items()
    )
    assert room.fitting(shape_of(queues.pod("p", constraints=constraints))).tolist() == [
        True,
        False,
        True,
        False,
    ]


def test_a_refusal_ends_with_the_next_pod_or_when_it_is_no_longer_repeated():
    notes = [
        Note("ml", "job", at_ms, refusal=Refusal("ml", "job", at_ms, {GPU: 1}, "")) for at_ms in (1000, 9000)
    ]

    def since_ms(now_ms, *made_ms):
        pods = [queues.pod("job-1", created_ms=each) for each in made_ms]
        return [each.since_ms for each in refusals(notes, pods, now_ms)]

    assert (since_ms(9000), since_ms(9000, 5000)) == ([1000], [9000])
    assert since_ms(10_000, 10_000) == since_ms(30 * MINUTE_MS) == []
