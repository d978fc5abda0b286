"""`collect-cluster` against a real API server, controller manager and scheduler."""

import signal
import subprocess
from contextlib import closing

import pytest

from sinks.database.connection import Database
from tests.support.commands import run, run_json, service, spawn
from tests.support.kubernetes import kubectl
from tests.support.kubernetes_namespace import WATCHER, owned_by
from tests.support.node import gpu_uuid
from tests.support.node_round import go_round
from tests.support.services import wait_for

GPU = "nvidia.com/gpu"
VOLCANO = "scheduling.volcano.sh/v1beta1"


def test_pods_reach_postgres_under_their_owners_names(kube, deployment, node, kubelet, tmp_path):
    kube.node("gpu-1", {GPU: 2})
    kube.replicated("Deployment", "chat", labels={"team": "serving"})
    kube.create("batch/v1", "Job", "embed", kube.job_spec(), labels={"team": "search"})
    chat, embed = sorted(kube.start_pods(2))
    kube.pod("too-big", gpus=8)
    kubelet.allocatable = [gpu_uuid(0), gpu_uuid(1)]
    kubelet.pods = {(kube.name, chat): (GPU, [gpu_uuid(0)]), (kube.name, embed): (GPU, [gpu_uuid(1)])}
    node.set(1, utilization=0, gpm1=0, gpm2=0, power_mw=120_000)
    log, kubeconfig = tmp_path / "services.log", kube.cluster.kubeconfig(WATCHER)
    pods = f"SELECT name, workload, state FROM fleet_objects WHERE namespace = '{kube.name}' ORDER BY name"
    reasons = "SELECT count(*) FROM fleet_objects WHERE detail::text LIKE '%Insufficient%'"
    booked = (
        "SELECT DISTINCT namespace, workload, team, state FROM ledger WHERE gpu_ms > 0 AND workload <> ''"
    )
    assert run("migrate").returncode == 0

    with (
        service(log, "collect-cluster", "--cluster", "lab", "--kubeconfig", kubeconfig),
        service(log, "process"),
    ):
        wait_for(lambda: deployment.sql(reasons) != [(0,)], log.read_text)
        with service(log, "collect", "--cluster", "lab"):
            wait_for(lambda: len(deployment.sql(booked)) >= 2, log.read_text)

    assert deployment.sql(pods) == [
        (chat, "chat", "running"),
        (embed, "embed", "running"),
        ("too-big", "too-big", "waiting"),
    ]
    assert sorted(deployment.sql(booked)) == [
        (kube.name, "chat", "serving", "busy"),
        (kube.name, "embed", "search", "idle"),
    ]
    status = " ".join(run("status").stdout.split())
    assert "lab: 1 collector, 1 GPU node, 2 pods running, 1 waiting" in status
    assert f"{kube.name}/too-big (pod too-big) wants 8 nvidia.com/gpu" in status
    assert "0/1 nodes are available: 1 Insufficient nvidia.com/gpu" in status
    assert "Stale" not in status
    stored = run_json("status")
    assert [each["name"] for each in stored["clusters"]["lab"] if each["kind"] == "watcher"] == [
        "collect-cluster"
    ]
    assert "hunter2" not in str(stored)
    assert "Traceback" not in log.read_text()


def test_a_pod_is_followed_from_waiting_to_its_end(kube):
    priority = {"name": kube.name}
    kube.create_cluster_wide("scheduling.k8s.io/v1", "PriorityClass", priority, value=900)
    with kube.watching() as view:
        kube.pod("no-gpu", gpus=0)
        pod = kube.create("v1", "Pod", "train", kube.pod_spec(2, priorityClassName=kube.name))
        view.until("pod", "train", state="waiting", priority=900, requests={GPU: 2}, owner_kind="Pod")

        kube.node("gpu-1", {GPU: 2})
        view.until("pod", "train", state="starting", node="gpu-1", reason="")

        container = {"name": "main", "image": "model", "imageID": "", "ready": False, "restartCount": 3}
        container["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
        container["lastState"] = {
            "terminated": {"reason": "OOMKilled", "exitCode": 137, "message": "hunter2"}
        }
        kube.report("train", phase="Running", containerStatuses=[container])
        crashing = view.until("pod", "train", state="running", reason="CrashLoopBackOff")
        assert (crashing.restarts, crashing.exit_reason, crashing.exit_code) == (3, "OOMKilled", 137)

        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "train"}}
        kube.cluster.call("POST", f"/api/v1/namespaces/{kube.name}/pods/train/eviction", eviction)
        kube.report("train", phase="Failed")
        view.until("pod", "train", state="finished", exit_reason="EvictionByEvictionAPI")

        kube.cluster.delete(pod)
        view.until_only("pod")


def test_owners_are_read_with_their_class_and_team(kube):
    kube.cluster.patch(kube.namespace, metadata={"labels": {"team": "research"}})
    kube.node("gpu-1", {GPU: 8})
    schedule = {"schedule": "@yearly", "suspend": True, "jobTemplate": {"spec": kube.job_spec()}}
    nightly = kube.create("batch/v1", "CronJob", "nightly", schedule, labels={"team": "data"})
    kube.create("batch/v1", "Job", "nightly-2901", kube.job_spec(), ownerReferences=owned_by(nightly))
    kube.replicated("StatefulSet", "lab", labels={"warpvane/class": "interactive"})
    kube.define("kubeflow.org/v1", "PyTorchJob")
    llama = kube.create("kubeflow.org/v1", "PyTorchJob", "llama", {}, labels={"team": "pretraining"})
    kube.pod("llama-master-0", ownerReferences=owned_by(llama))
    kube.pod("llama-worker-0", ownerReferences=owned_by(llama))
    names = sorted(kube.start_pods(4))

    with kube.watching() as view:
        pods = [view.until("pod", name, state="running") for name in names]
        assert [(pod.workload, pod.owner_kind, pod.workload_class, pod.team) for pod in pods] == [
            ("lab", "apps/StatefulSet", "interactive", "research"),
            ("llama", "kubeflow.org/PyTorchJob", "training", "pretraining"),
            ("llama", "kubeflow.org/PyTorchJob", "training", "pretraining"),
            ("nightly", "batch/CronJob", "batch", "data"),
        ]
        assert pods[1].run == pods[2].run == llama["metadata"]["uid"]
    assert "WARNING" not in view.log.read_text()


def test_nodes_under_each_clouds_labels(kube):
    gke = {
        "cloud.google.com/gke-nodepool": "l4-shared",
        "cloud.google.com/gke-spot": "true",
        "cloud.google.com/gke-accelerator": "nvidia-l4",
        "cloud.google.com/gke-gpu-sharing-strategy": "time-sharing",
    }
    eks = {
        "eks.amazonaws.com/nodegroup": "a100",
        "eks.amazonaws.com/capacityType": "ON_DEMAND",
        "node.kubernetes.io/instance-type": "p4d.24xlarge",
        "nvidia.com/gpu.product": "A100-SXM4-40GB-MIG-1g.5gb",
    }
    aks = {
        "kubernetes.azure.com/agentpool": "ncads",
        "kubernetes.azure.com/scalesetpriority": "spot",
        "kubernetes.azure.com/accelerator": "nvidia",
    }
    karpenter = {
        "karpenter.sh/nodepool": "training",
        "karpenter.sh/capacity-type": "reserved",
        "karpenter.k8s.aws/instance-gpu-name": "h100",
    }
    made = [
        kube.node("gke", {GPU: 4}, gke),
        kube.node("eks", {GPU: 56}, eks),
        kube.node("aks", {}, aks),
        kube.node("karpenter", {GPU: 8}, karpenter),
        kube.node("cpus", {}, {"nvidia.com/gpu.present": "false"}),
    ]
    with kube.watching() as view:
        assert {
            name: (node.state, node.pool, node.capacity_type, node.gpu_model, node.sharing, node.advertised)
            for name, node in view.objects("node").items()
        } == {
            "gke": ("ready", "l4-shared", "spot", "nvidia-l4", "time_slicing", {GPU: 4}),
            "eks": ("ready", "a100", "on_demand", "A100-SXM4-40GB", "mig", {GPU: 56}),
            "aks": ("ready", "ncads", "spot", "", "none", {}),
            "karpenter": ("ready", "training", "reserved", "h100", "none", {GPU: 8}),
        }
        kube.cluster.patch(made[0], spec={"unschedulable": True})
        unwell = {"allocatable": {GPU: "49"}, "conditions": [{"type": "Ready", "status": "Unknown"}]}
        kube.cluster.patch(made[1], "/status", status=unwell)
        kube.cluster.delete(made[2])
        kube.cluster.patch(
            made[3], spec={"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}
        )

        view.until("node", "gke", state="cordoned")
        view.until("node", "eks", state="not_ready", advertised={GPU: 49}, instance_type="p4d.24xlarge")
        view.until("node", "karpenter", state="cordoned")
        view.until_only("node", "gke", "eks", "karpenter")


def test_volcano_is_read_and_kueue_is_found_when_installed_later(kube, monkeypatch):
    monkeypatch.setenv("WARPVANE_KUBERNETES_DISCOVER_EVERY_S", "0.5")
    volcano = kube.define(VOLCANO, "PodGroup")
    unschedulable = {"type": "Unschedulable", "status": "True", "message": "4/4 tasks in gang unschedulable"}
    spec = {"minResources": {GPU: "32", "cpu": "500m"}, "queue": "big", "priorityClassName": "high"}
    gang = kube.create(VOLCANO, "PodGroup", "gang", spec, {"phase": "Inqueue", "conditions": [unschedulable]})
    kube.create(VOLCANO, "PodGroup", "cpus", {"minResources": {"cpu": "4"}})
    kube.create(VOLCANO, "PodGroup", "wrong-type", {"queue": 7})
    kube.create(VOLCANO, "PodGroup", "too-long", {"queue": "q" * 500_000})

    with kube.watching() as view:
        (found,) = view.objects("queued").values()
        assert (found.name, found.state, found.queue, found.priority_class) == (
            "gang",
            "waiting",
            "big",
            "high",
        )
        assert (found.requests, found.reason) == ({GPU: 32, "cpu": 0.5}, unschedulable["message"])
        view.until_logged(f"{kube.name}/wrong-type in /apis/{VOLCANO}/podgroups is left out")
        view.until_logged("is over 16,000 bytes")
        kube.cluster.patch(gang, status={"phase": "Running"})
        view.until("queued", "gang", state="running", reason="")

        job = kube.create("batch/v1", "Job", "tune", kube.job_spec() | {"suspend": True})
        spec = {"queueName": "lab", "podSets": [{"count": 3, "template": {"spec": kube.pod_spec(4)}}]}
        no_quota = {"type": "QuotaReserved", "status": "False", "message": "insufficient unused quota"}
        for version, priority in [
            ("kueue.x-k8s.io/v1beta1", {"priorityClassName": "low"}),
            ("kueue.x-k8s.io/v1beta2", {"priorityClassRef": {"name": "low"}}),
        ]:
            kueue = kube.define(version, "Workload")
            status, owners = {"conditions": [no_quota]}, owned_by(job)
            made = kube.create(version, "Workload", "job-1", spec | priority, status, ownerReferences=owners)
            found = view.until("queued", "job-1", state="waiting", workload="tune", requests={GPU: 12})
            assert (found.queue, found.priority_class, found.reason) == ("lab", "low", no_quota["message"])
            kube.cluster.patch(made, status={"conditions": [{"type": "Admitted", "status": "True"}]})
            view.until("queued", "job-1", state="running", reason="")
            kube.remove(kueue)
            view.until_only("queued", "gang")

        kube.remove(volcano)
        view.until_only("queued")


def test_in_a_pod_it_uses_the_service_account_and_splits_a_large_cluster(kube, monkeypatch, tmp_path):
    for name, value in kube.cluster.account_dir(WATCHER, tmp_path / "account").items():
        monkeypatch.setenv(name, value)
    # More than one page of a list. Another scheduler's name keeps ours from trying each.
    names, spec = [f"pod-{number}" for number in range(510)], kube.pod_spec(schedulerName="none")
    pods = [kube.create("v1", "Pod", name, spec) for name in names]
    with kube.watching(account=None) as view:
        view.until_only("pod", *names)
        reports = len(view.states())
        kube.cluster.delete(pods[0])
        view.until_only("pod", *names[1:])
        assert reports >= 8
        assert len(view.states()) == reports + 1


@pytest.mark.parametrize(("verb", "resource"), [("list", "nodes"), ("watch", "pods")])
def test_a_missing_right_is_named_and_ends_it(kube, verb, resource):
    kubeconfig = kube.cluster.kubeconfig(kube.account_without(verb, resource))
    done = spawn("collect-cluster", "--kubeconfig", kubeconfig, "--output", "out.jsonl", expect=2)
    (line,) = done.stderr.splitlines()
    assert f'"system:serviceaccount:warpvane:{kube.name}" cannot {verb} resource "{resource}"' in line
    assert "deploy/rbac.yaml" in line


@pytest.mark.parametrize(("verb", "resource"), [("get", "replicasets"), ("list", "podgroups")])
def test_a_lesser_missing_right_is_named_once_and_pods_still_flow(kube, verb, resource):
    kube.node("gpu-1", {GPU: 2})
    kube.replicated("Deployment", "chat")
    kube.replicated("Deployment", "embed")
    names = sorted(kube.start_pods(2))
    with kube.watching(account=kube.account_without(verb, resource)) as view:
        assert [view.until("pod", name).workload for name in names] == ["chat", "embed"]
    (warning,) = (line for line in view.log.read_text().splitlines() if "WARNING" in line)
    assert f'cannot {verb} resource "{resource}"' in warning


def test_a_wrong_token_is_refused_and_never_shown(kube, write):
    text = kube.cluster.kubeconfig().read_text().replace("admin-token", "hunter2\\n")
    done = spawn("collect-cluster", "--kubeconfig", write(text, "config"), "--output", "out.jsonl", expect=2)
    assert "Kubernetes doesn't accept our credentials" in done.stderr
    assert "hunter2" not in done.stderr


def test_a_broken_conversion_webhook_of_kueues_hides_no_pods(kube):
    kueue = kube.define("kueue.x-k8s.io/v1beta1", "Workload")
    kube.create("kueue.x-k8s.io/v1beta1", "Workload", "old", {"podSets": []})
    (old,) = kueue["spec"]["versions"]
    # The API server itself stands in for a webhook that is down: it has no such path.
    webhook = {"conversionReviewVersions": ["v1"], "clientConfig": {"url": f"{kube.cluster.url}/convert"}}
    versions = [old, old | {"name": "v1beta2", "storage": False}]
    kube.cluster.patch(
        kueue, spec={"versions": versions, "conversion": {"strategy": "Webhook", "webhook": webhook}}
    )
    wait_for(lambda: kube.cluster.http.get("/apis/kueue.x-k8s.io/v1beta2/workloads").status_code != 404, "it")
    try:
        with kube.watching() as view:
            kube.pod("train")
            view.until_only("pod", "train")
            view.until_logged("queued work is not followed")
    finally:
        kube.cluster.patch(
            kueue, spec={"versions": [old], "conversion": {"strategy": "None", "webhook": None}}
        )


def test_it_survives_api_server_restarts_and_an_expired_watch(kube):
    server = kube.cluster.api_server
    kube.define(VOLCANO, "PodGroup")
    kube.create(VOLCANO, "PodGroup", "gang", {})
    kube.node("gpu-1", {GPU: 2})
    kube.pod("stays")
    doomed = kube.pod("doomed")
    kube.start_pods(2)
    with kube.watching() as view:
        view.until("pod", "doomed", state="running")
        server.stop()
        try:
            view.until_logged("can't be reached")
        finally:
            server.start()
        kube.pod("after-one")
        view.until_only("pod", "stays", "doomed", "after-one")

        # A restarted server can't replay what came before it, and this write makes sure that something did.
        kube.cluster.patch(kube.namespace, metadata={"labels": {"moved": "on"}})
        view.process.send_signal(signal.SIGSTOP)
        server.stop()
        server.start()
        kube.cluster.delete(doomed)
        kube.pod("after-two")
        before = view.log.read_text()
        view.process.send_signal(signal.SIGCONT)

        view.until_only("pod", "stays", "after-one", "after-two")
        assert "/api/v1/pods has expired (410 Gone)" in view.log.read_text().removeprefix(before)
        for state in view.states():
            assert {"stays", "gang", "gpu-1"} <= {each.name for each in state.objects}


def test_a_nodes_state_follows_kubectl(kube, postgres_url):
    kube.node("gpu-1", {GPU: 2})
    kube.pod("train")
    kube.start_pods(1)
    closings = iter(["cordon gpu-1", "taint node gpu-1 example.com/maintenance=true:NoSchedule"])
    openings = iter(["uncordon gpu-1", "taint node gpu-1 example.com/maintenance-"])
    with kube.watching() as view, closing(Database(postgres_url)) as database:

        def do(command, state):
            subprocess.run(
                [kubectl(), "--kubeconfig", kube.cluster.kubeconfig(), *command.split()], check=True
            )
            view.until("node", "gpu-1", state=state)

        def end_work():
            kube.report("train", phase="Failed")
            view.until("pod", "train", state="finished")

        database.migrate()
        view.until("pod", "train", state="running")
        history = go_round(
            database,
            "gpu-1",
            listed=lambda: (*view.objects("node").values(), *view.objects("pod").values()),
            close=lambda: do(next(closings), "cordoned"),
            end_work=end_work,
            reopen=lambda: do(next(openings), "ready"),
        )
    assert [(each.by, each.reason) for each in (history[1], history[4])] == [
        ("kubectl", "It is cordoned."),
        ("kubectl-taint", "It has the taint example.com/maintenance."),
    ]
