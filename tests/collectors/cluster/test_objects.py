"""What the watcher makes of objects that only an operator or a real kubelet would write."""

import time

import msgspec
import pytest

from collectors.cluster.api import ApiError
from collectors.cluster.buckets import MAX_BUCKET_BYTES, into_buckets
from collectors.cluster.nodes import read_node
from collectors.cluster.objects import read_kueue_workload, read_pod, read_pod_group
from collectors.cluster.owners import KINDS, Owners
from collectors.settings import KubernetesSettings
from schemas.cluster import Pod, VirtualGpu, bucket_of
from tests.support.commands import refusal, spawn
from tests.support.kubernetes import RBAC
from tests.support.services import free_ports

GPU = "nvidia.com/gpu"
CREATED = "2026-04-22T05:00:00Z"


class StoredOwners:
    """Answers as `Api` does. A number in place of an object is the status of a refusal."""

    def __init__(self):
        self.found, self.asked = {}, []

    def metadata(self, path):
        self.asked.append(path)
        if isinstance(found := self.found.get(path, 404), int):
            raise ApiError(found, f"{path} answers {found}")
        return found

    def whole(self, path):
        return {"metadata": self.metadata(path)}

    def pod_under(self, *chain, labels=None):
        """Each link is "group/version/Kind/name", from the pod's own owner upwards."""
        owners = []
        for link in reversed(chain):
            version, kind, name = link.rsplit("/", 2)
            metadata = {"uid": f"uid-{name}", "ownerReferences": owners}
            self.found[f"/apis/{version}/namespaces/ml/{kind.lower()}s/{name}"] = metadata
            owners = [
                {"apiVersion": version, "kind": kind, "name": name, "uid": f"uid-{name}", "controller": True}
            ]
        metadata = {"name": "pod", "namespace": "ml", "uid": "uid-pod", "creationTimestamp": CREATED}
        return metadata | {"labels": labels, "ownerReferences": owners}


@pytest.fixture
def api():
    return StoredOwners()


@pytest.fixture
def owners(api):
    return Owners(api, KubernetesSettings())


JOB, JOBSET, RAY = "batch/v1/Job/j", "jobset.x-k8s.io/v1alpha2/JobSet/set", "ray.io/v1/RayCluster/ray"
REPLICAS, STATEFUL = "apps/v1/ReplicaSet/web-5d", "apps/v1/StatefulSet/s"
LWS = {"leaderworkerset.sigs.k8s.io/name": "vllm"}


@pytest.mark.parametrize(
    ("chain", "labels", "workload", "workload_class", "run"),
    [
        ([], {}, "pod", "unknown", "pod"),
        (["v1/Node/gpu-1"], {}, "pod", "unknown", "pod"),
        ([REPLICAS, "apps/v1/Deployment/web", "example.com/v1/Platform/all"], {}, "web", "inference", "pod"),
        ([REPLICAS, "argoproj.io/v1alpha1/Rollout/web"], {}, "web", "inference", "pod"),
        ([JOB, "batch/v1/CronJob/nightly"], {}, "nightly", "batch", "pod"),
        ([JOB], {"warpvane/class": "Training"}, "j", "training", "j"),
        ([JOB], {"warpvane/class": "trainig"}, "j", "batch", "pod"),
        ([JOB, JOBSET], {}, "set", "training", "set"),
        ([JOB, JOBSET, "trainer.kubeflow.org/v1alpha1/TrainJob/llama"], {}, "llama", "training", "llama"),
        (["kubeflow.org/v1/PyTorchJob/llama"], {}, "llama", "training", "llama"),
        (["batch.volcano.sh/v1alpha1/Job/mpi"], {}, "mpi", "training", "mpi"),
        ([STATEFUL], {}, "s", "unknown", "pod"),
        ([STATEFUL, "kubeflow.org/v1/Notebook/ana"], {}, "ana", "interactive", "pod"),
        ([RAY], {}, "ray", "unknown", "pod"),
        ([RAY, "ray.io/v1/RayJob/tune"], {}, "tune", "batch", "pod"),
        ([RAY, "ray.io/v1/RayService/chat"], {}, "chat", "inference", "pod"),
        (
            ["apps/v1/StatefulSet/vllm-0", "v1/Pod/vllm-0", "apps/v1/StatefulSet/vllm"],
            LWS,
            "vllm",
            "inference",
            "pod",
        ),
    ],
)
def test_owner_chains(api, owners, chain, labels, workload, workload_class, run):
    found = owners.ownership(api.pod_under(*chain, labels=labels))
    assert (found.top.name, found.workload_class, found.run) == (workload, workload_class, f"uid-{run}")


@pytest.mark.parametrize(
    ("owner", "labels", "workload"),
    [
        (REPLICAS, {"pod-template-hash": "5d"}, "web"),
        (JOB, {"jobset.sigs.k8s.io/jobset-name": "set"}, "set"),
        (RAY, {"ray.io/originated-from-cr-name": "tune"}, "tune"),
        (JOB, {}, "j"),
    ],
)
@pytest.mark.parametrize("status", [403, 404])
def test_labels_stand_in_for_an_owner_that_cant_be_read(api, owners, owner, labels, workload, status):
    pod = api.pod_under(owner, labels=labels)
    api.found = dict.fromkeys(api.found, status)
    assert owners.ownership(pod).top.name == workload


def test_a_reference_that_is_no_controller_or_no_name_is_not_followed(api, owners):
    pod = api.pod_under(JOB)
    pod["ownerReferences"][0]["name"] = "../secrets/key"
    assert owners.ownership(pod).top.name == "../secrets/key"
    assert api.asked == ["/api/v1/namespaces/ml"]
    pod["ownerReferences"][0]["controller"] = False
    assert owners.ownership(pod).top.name == "pod"


def test_owners_are_read_once_relabelled_in_time_and_remembered_when_deleted(api, owners, monkeypatch):
    pod, cron_job = (
        api.pod_under(JOB, "batch/v1/CronJob/nightly"),
        "/apis/batch/v1/namespaces/ml/cronjobs/nightly",
    )
    assert owners.ownership(pod) == owners.ownership(pod)
    assert len(api.asked) == len(set(api.asked)) == 3

    now_s = time.monotonic()
    api.found[cron_job]["labels"] = {"team": "data"}
    for later_s in (700, 1400):
        monkeypatch.setattr(time, "monotonic", lambda later_s=later_s: now_s + later_s)
        assert (owners.ownership(pod).top.name, owners.ownership(pod).team) == ("nightly", "data")
        api.found.clear()


def test_a_server_in_trouble_is_waited_for_but_a_broken_operator_is_not(api, owners):
    job, ray = api.pod_under(JOB, "batch/v1/CronJob/nightly"), api.pod_under(RAY)
    well, api.found = api.found, dict.fromkeys(api.found, 500)
    assert owners.ownership(ray).top.name == "ray"
    with pytest.raises(ApiError):
        owners.ownership(job)
    api.found = well
    assert owners.ownership(job).top.name == "nightly"


def test_the_role_reads_every_known_owner_and_can_change_nothing():
    rules = [rule for each in RBAC for rule in each.get("rules", ())]
    assert {verb for rule in rules for verb in rule["verbs"]} == {"get", "list", "watch"}
    readable = {
        f"{rule['apiGroups'][0]}/{name}"
        for rule in rules
        if rule["verbs"] == ["get"]
        for name in rule["resources"]
    }
    assert readable == {"/namespaces", *(f"{kind.lower()}s" for kind in KINDS)}


def asking(name, amounts, **more):
    return {"name": name, "resources": {"limits": amounts}, **more}


def test_containers_and_sidecars_add_up_and_an_init_container_runs_alone(api, owners):
    spec = {
        "initContainers": [
            asking("fetch", {GPU: 1, "cpu": 16}),
            asking("cache", {GPU: 1}, restartPolicy="Always"),
        ],
        "containers": [
            asking("a", {GPU: "2", "memory": "1Gi", "cpu": "250m"}),
            asking("b", {GPU: 1, "rdma/hca": 1}),
        ],
    }
    pod = read_pod({"metadata": api.pod_under(), "spec": spec}, owners)
    assert pod.requests == {GPU: 4, "cpu": 16, "memory": 2**30}


@pytest.mark.parametrize(
    ("spec", "kept"),
    [
        ({"containers": [asking("a", {"nvidia.com/mig-1g.10gb": 1})]}, True),
        ({"containers": [asking("a", {"nvidia.com/gpu.shared": 1})]}, True),
        ({"containers": [asking("a", {"volcano.sh/vgpu-number": 1})]}, True),
        ({"containers": [asking("a", {})], "resourceClaims": [{"name": "gpu"}]}, True),
        ({"containers": [asking("a", {"cpu": 8, GPU: 0})]}, False),
    ],
)
def test_which_work_wants_gpus(api, owners, spec, kept):
    assert bool(read_pod({"metadata": api.pod_under(), "spec": spec}, owners)) == kept
    workload = {"metadata": api.pod_under(), "spec": {"podSets": [{"template": {"spec": spec}}]}}
    assert bool(read_kueue_workload(workload, owners)) == kept


@pytest.mark.parametrize("annotation", ["hami.io/vgpu-devices-allocated", "volcano.sh/vgpu-ids-new"])
def test_the_real_gpus_behind_virtual_ones(api, owners, annotation):
    metadata = api.pod_under() | {
        "annotations": {annotation: ";GPU-a1,NVIDIA,3000,30:GPU-b2,NVIDIA,1024,0:;"}
    }
    pod = read_pod({"metadata": metadata, "spec": {"containers": [asking("a", {GPU: 2})]}}, owners)
    assert pod.virtual_gpus == (VirtualGpu("GPU-a1", 3000, 30), VirtualGpu("GPU-b2", 1024, 0))


def test_a_deleted_pod_no_longer_waits(api, owners):
    metadata = api.pod_under() | {"deletionTimestamp": CREATED}
    pod = read_pod({"metadata": metadata, "spec": {"containers": [asking("a", {GPU: 2})]}}, owners)
    assert pod.state == "finished"


def test_a_pod_names_its_volcano_group(api, owners):
    metadata = api.pod_under() | {"annotations": {"scheduling.k8s.io/group-name": "gang"}}
    pod = read_pod({"metadata": metadata, "spec": {"containers": [asking("a", {GPU: 2})]}}, owners)
    assert pod.pod_group == "gang"


def test_queued_work_has_the_name_that_its_pods_will_have(api, owners):
    group = read_pod_group({"metadata": api.pod_under(REPLICAS, "apps/v1/Deployment/web")}, owners)
    assert (group.workload, group.state) == ("web", "waiting")


@pytest.mark.parametrize(
    ("active", "holds", "state", "reason"),
    [
        (True, ["QuotaReserved"], "waiting", "admission check nodes: no stock"),
        (True, ["QuotaReserved", "Admitted", "Finished"], "finished", ""),
        (False, [], "finished", ""),
    ],
)
def test_kueue_states(api, owners, active, holds, state, reason):
    spec = {"active": active, "podSets": [{"template": {"spec": {"containers": [asking("a", {GPU: 8})]}}}]}
    status = {
        "conditions": [{"type": name, "status": "True", "message": "fine"} for name in holds],
        "admissionChecks": [{"name": "nodes", "state": "Pending", "message": "no stock"}],
    }
    found = read_kueue_workload({"metadata": api.pod_under(), "spec": spec, "status": status}, owners)
    assert (found.state, found.reason) == (state, reason)


@pytest.mark.parametrize(
    ("labels", "resource", "sharing", "capacity_type"),
    [
        ({"nvidia.com/gpu.sharing-strategy": "mps"}, "nvidia.com/gpu.shared", "mps", "on_demand"),
        ({"nvidia.com/gpu.product": "Tesla-T4-SHARED"}, GPU, "time_slicing", "on_demand"),
        ({"eks.amazonaws.com/capacityType": "SPOT"}, "nvidia.com/mig-3g.40gb", "mig", "spot"),
        ({"karpenter.sh/capacity-type": "spot"}, "volcano.sh/vgpu-number", "vgpu", "spot"),
        ({"cloud.google.com/gke-gpu-partition-size": "1g.5gb"}, GPU, "mig", "on_demand"),
        ({"cloud.google.com/gke-preemptible": "true"}, GPU, "none", "spot"),
    ],
)
def test_sharing_and_spot(labels, resource, sharing, capacity_type):
    status = {"capacity": {resource: "4"}, "allocatable": {resource: "4"}}
    found = read_node({"metadata": {"name": "gpu-1", "labels": labels}, "status": status})
    assert (found.sharing, found.capacity_type, found.advertised) == (sharing, capacity_type, {resource: 4})


def test_a_large_cluster_travels_whole_in_small_buckets():
    fields = {"uid": "u" * 36, "state": "waiting", "workload": "w", "run": "r", "reason": "x" * 500}
    pods = [Pod(name=f"pod-{number}", **fields) for number in range(40_000)]
    buckets = into_buckets(pods)
    assert sum(len(each.objects) for each in buckets) == len(pods)
    assert max(len(msgspec.json.encode(each)) for each in buckets) < MAX_BUCKET_BYTES / 4
    assert all(bucket_of(pod.key, each.buckets) == each.bucket for each in buckets for pod in each.objects)


def kubeconfig(write, port):
    return write(
        f"current-context: a\ncontexts: [{{name: a, context: {{cluster: a}}}}]\n"
        f"clusters: [{{name: a, cluster: {{server: 'https://127.0.0.1:{port}'}}}}]\n",
        "config",
    )


def test_unusable_credentials_are_named_and_never_quoted(write):
    command = "collect-cluster", "--output", "out.jsonl", "--kubeconfig"
    assert "no usable Kubernetes credentials in missing.yaml" in refusal(*command, "missing.yaml")
    assert "prod" in refusal(*command, kubeconfig(write, *free_ports(1)), "--context", "prod")
    line = refusal(*command, write("users: [token: hunter2\n: {", "broken"))
    assert "not a kubeconfig" in line
    assert "hunter2" not in line


def test_a_run_that_never_reached_the_cluster_fails(write, tmp_path):
    config = kubeconfig(write, *free_ports(1))
    done = spawn(
        "collect-cluster", "--output", "out.jsonl", "--kubeconfig", config, "--duration", 1, expect=2
    )
    assert "the cluster was never read" in done.stderr
    assert (tmp_path / "out.jsonl").read_text() == ""


def pod_with_sidecars(phase, main, sidecar):
    spec = {
        "nodeName": "n1",
        "containers": [{"name": "main", "resources": {"limits": {GPU: "1"}}}, {"name": "logs"}],
        "initContainers": [{"name": "proxy", "restartPolicy": "Always"}],
    }
    status = {
        "phase": phase,
        "containerStatuses": [{"name": "main"} | main, {"name": "logs"} | sidecar],
        "initContainerStatuses": [{"name": "proxy"} | sidecar],
    }
    metadata = {"name": "p", "namespace": "ml", "uid": "u", "creationTimestamp": CREATED}
    return read_pod(
        {"metadata": metadata, "spec": spec, "status": status}, Owners(StoredOwners(), KubernetesSettings())
    )


def exited(code, reason="Error", **more):
    return {"state": {"terminated": {"exitCode": code, "reason": reason} | more}}


def test_a_sidecars_exit_counts_only_where_it_stops_the_pod():
    looping = {"restartCount": 2, "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
    looping["lastState"] = exited(3)["state"]
    running = pod_with_sidecars("Running", {"state": {"running": {}}}, looping)
    assert (running.restarts, running.reason, running.exit_code) == (0, "", None)
    assert pod_with_sidecars("Pending", {}, looping).restarts == 4
    late = exited(3, finishedAt=CREATED)
    assert pod_with_sidecars("Failed", exited(137, "OOMKilled"), late).exit_reason == "OOMKilled"
    assert pod_with_sidecars("Failed", exited(0, "Completed"), late).exit_code == 3


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("hunter2\ntorch.OutOfMemoryError: CUDA out of memory.", "GpuOutOfMemory"),
        ("hunter2: out of memory", "Error"),
    ],
)
def test_of_a_termination_message_only_a_lack_of_gpu_memory_is_kept(message, reason):
    pod = pod_with_sidecars("Failed", exited(1, message=message), {})
    assert pod.exit_reason == reason
    assert "hunter2" not in repr(pod)
