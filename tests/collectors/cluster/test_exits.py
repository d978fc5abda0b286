"""How pods end on a real control plane, from `collect-cluster` to `warpvane why`. The test plays kubelet."""

from datetime import UTC, datetime, timedelta

from tests.support.commands import run_json
from tests.support.database_check import play
from tests.support.kubernetes import path_of
from tests.support.runs import attempts_of, watchers_log
from tests.support.services import wait_for

GPU = "nvidia.com/gpu"


class Kubelet:
    def __init__(self, kube):
        self._kube, self._path = kube, f"/api/v1/namespaces/{kube.name}/pods"

    def find(
        self, prefix, wanted=lambda pod: pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending"
    ):
        def look():
            pods = self._kube.cluster.call("GET", self._path)["items"]
            return [
                o["metadata"]["name"] for o in pods if o["metadata"]["name"].startswith(prefix) and wanted(o)
            ]

        return wait_for(look, f"a pod of {prefix}")[0]

    def start(self, prefix):
        self._kube.report(name := self.find(prefix), phase="Running")
        return name

    def end(self, name, code, reason="Error", after_s=0, **more):
        at = f"{datetime.now(UTC) + timedelta(seconds=after_s):%FT%TZ}"
        state = {"terminated": {"exitCode": code, "reason": reason, "finishedAt": at, "message": "hunter2"}}
        main = {
            "name": "main",
            "image": "m",
            "imageID": "m",
            "ready": False,
            "restartCount": 0,
            "state": state,
        }
        self._kube.report(name, phase="Failed" if code else "Succeeded", containerStatuses=[main | more])

    def delete(self, name, grace_s=0):
        self._kube.cluster.call("DELETE", f"{self._path}/{name}?gracePeriodSeconds={grace_s}")

    def stop(self, prefix):
        """Once something has asked for its deletion."""
        self.end(name := self.find(prefix, lambda pod: "deletionTimestamp" in pod["metadata"]), 143)
        self.delete(name)


def test_each_way_to_end(kube, one_database):
    kubelet = Kubelet(kube)
    kube.node("gpu-1", {GPU: 12})
    template = {"template": {"spec": kube.pod_spec(restartPolicy="Never")}}
    ranks = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
    urgent = kube.create_cluster_wide("scheduling.k8s.io/v1", "PriorityClass", {"name": kube.name}, value=9)
    names = "oom", "drained", "cancelled", "recovered", "victim", "embed", "ranks", "late"
    with kube.watching() as view:
        jobs = [
            kube.create("batch/v1", "Job", name, template | more)
            for name, more in (("embed", {}), ("ranks", ranks), ("late", {"activeDeadlineSeconds": 3}))
        ]
        kubelet.end(kubelet.start("embed"), 1, after_s=-20)
        kubelet.start("late")
        for name in names[:4]:
            kube.pod(name)
            kubelet.start(name)
        # Between two of the watcher's rounds it fails, goes, and has a successor of its name.
        kubelet.end("oom", 137, "OOMKilled")
        kubelet.delete("oom")
        kube.pod("oom")
        kubelet.end(kubelet.start("oom"), 0, "Completed")
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "drained"}}
        kube.cluster.call("POST", f"/api/v1/namespaces/{kube.name}/pods/drained/eviction", eviction)
        kubelet.delete("cancelled", 30)
        kubelet.end("recovered", 0, "Completed", lastState={"terminated": {"exitCode": 1}})
        kubelet.start("ranks-0")
        kubelet.end(kubelet.start("ranks-1"), 139)
        for name in ("drained", "cancelled", "ranks-0", "late"):
            kubelet.stop(name)
        kubelet.end(kubelet.start("embed"), 0, "Completed")
        kube.pod("victim", 12)
        kubelet.start("victim")
        kube.create("v1", "Pod", "urgent", kube.pod_spec(priorityClassName=urgent["metadata"]["name"]))
        kubelet.stop("victim")

        def ended():
            found = attempts_of(watchers_log(view.output))
            return sum(each.namespace == kube.name and each.outcome != "running" for each in found) == 10

        wait_for(ended, lambda: str(attempts_of(watchers_log(view.output))))
    for job in jobs:
        kube.cluster.call("DELETE", f"{path_of(job)[1]}?propagationPolicy=Background")

    play(one_database, watchers_log(view.output))
    told = {
        name: run_json("why", f"{kube.name}/{name}", "--database", one_database.url)["runs"] for name in names
    }
    assert {
        name: [(o["outcome"], o["exit_reason"], o["cause"]) for o in runs] for name, runs in told.items()
    } == {
        "oom": [("failed", "OOMKilled", "host_memory"), ("succeeded", "Completed", None)],
        "drained": [("failed", "EvictionByEvictionAPI", "preemption")],
        "cancelled": [("stopped", "Deleted", None)],
        "recovered": [("succeeded", "Completed", None)],
        "victim": [("failed", "PreemptionByScheduler", "preemption")],
        "embed": [("failed", "Error", "application"), ("succeeded", "Completed", None)],
        "ranks": [("failed", "Error", "application")],
        "late": [("failed", "DeadlineExceeded", "time_limit")],
    }
    assert told["embed"][1]["retry_of"] == told["embed"][0]["name"]
    (gang,) = told["ranks"]
    assert (gang["signal"], gang["gpu_count"], gang["nodes"], gang["hardware"]) == (
        "SIGSEGV",
        2,
        ["gpu-1"],
        "unknown",
    )
    assert f"{gang['pods'][1]} on gpu-1 went first" in gang["steps"][-1]["text"]
