"""A pod's requests, which the real scheduler must bear out to the thousandth of a core."""

from pathlib import Path

import pytest

from collectors.cluster.api import Api
from collectors.cluster.objects import conditions_of, read_pod
from collectors.cluster.owners import Owners
from collectors.cluster.requests import pod_requests
from collectors.settings import KubernetesSettings
from tests.support.services import wait_for
from warpvane.control.live_objects import read_live_pod

GPU = "nvidia.com/gpu"


def container(name, cpu=None, **more):
    limits = {"cpu": str(cpu)} if cpu else {}
    return {"name": name, "image": "model", "resources": {"limits": limits}, **more}


def sidecar(name, cpu):
    return container(name, cpu, restartPolicy="Always")


def main(cpu=None):
    made = container("main", cpu)
    made["resources"]["limits"][GPU] = "1"
    return [made]


CASES = {
    "init after a sidecar": (
        {"initContainers": [sidecar("a", 2), container("b", 8)], "containers": main(1)},
        10,
    ),
    "init before a sidecar": (
        {"initContainers": [container("b", 8), sidecar("a", 2)], "containers": main(1)},
        8,
    ),
    "sidecars beside the work": (
        {"initContainers": [sidecar("a", 2), container("b", 1), sidecar("c", 3)], "containers": main(4)},
        9,
    ),
    "pod-level request": ({"resources": {"requests": {"cpu": "12"}}, "containers": main(2)}, 12),
    "pod-level limit alone": ({"resources": {"limits": {"cpu": "6"}}, "containers": main()}, 6),
    "pod-level limit over a request": ({"resources": {"limits": {"cpu": "6"}}, "containers": main(2)}, 2),
    "overhead": (
        {"resources": {"requests": {"cpu": "3"}}, "overhead": {"cpu": "250m"}, "containers": main(2)},
        3.25,
    ),
}


def stored(kube, name):
    return kube.cluster.call("GET", f"/api/v1/namespaces/{kube.name}/pods/{name}")


def counted_cpus(kube, name):
    """By the watcher and by reclaim."""
    api = Api(KubernetesSettings(str(kube.cluster.kubeconfig())), Path())
    item = stored(kube, name)
    return read_pod(item, Owners(api, KubernetesSettings())).requests["cpu"], read_live_pod(item).takes["cpu"]


def submit(kube, name, spec):
    pod = {"metadata": {"name": name}, "spec": spec | {"nodeSelector": {"tenant": kube.name}}}
    # Admission may not have heard of a new RuntimeClass yet.
    path = f"/api/v1/namespaces/{kube.name}/pods"
    wait_for(lambda: kube.cluster.http.post(path, json=pod).is_success, name)


def assert_fits_only_with(kube, name, spec, node_cpus):
    node = kube.node("gpu-1", {GPU: 8, "cpu": f"{round(1000 * node_cpus) - 1}m"})
    submit(kube, name, spec)
    wait_for(lambda: "Insufficient cpu" in str(conditions_of(stored(kube, name))), "the scheduler's refusal")
    kube.cluster.patch(node, "/status", status={"allocatable": {"cpu": str(node_cpus)}})
    assert wait_for(lambda: stored(kube, name)["spec"].get("nodeName"), "a node") == "gpu-1"


@pytest.mark.parametrize(("spec", "cpus"), CASES.values(), ids=CASES)
def test_the_watcher_reclaim_and_the_scheduler_count_alike(kube, spec, cpus):
    assert pod_requests(spec) == {"cpu": cpus, GPU: 1}
    if "overhead" in spec:
        fixed = {"handler": "kata", "overhead": {"podFixed": spec["overhead"]}}
        kube.create_cluster_wide("node.k8s.io/v1", "RuntimeClass", {"name": kube.name}, **fixed)
        spec = spec | {"runtimeClassName": kube.name}
    assert_fits_only_with(kube, "job", spec, cpus)
    assert counted_cpus(kube, "job") == (cpus, cpus)


@pytest.mark.parametrize(
    ("asks", "has", "reason", "takes"), [(2, 6, None, 6), (6, 2, "Deferred", 6), (600, 2, "Infeasible", 2)]
)
def test_a_pod_that_is_being_resized_takes_what_the_scheduler_sets_aside(kube, asks, has, reason, takes):
    submit(kube, "job", {"containers": main(asks), "nodeName": "gpu-1"})
    status = {"name": "main", "image": "model", "imageID": "", "ready": True, "restartCount": 0}
    status |= {"allocatedResources": {"cpu": has}, "resources": {"requests": {"cpu": has}}}
    pending = [{"type": "PodResizePending", "status": "True", "reason": reason}] if reason else []
    kube.report("job", phase="Running", containerStatuses=[status], conditions=pending)
    assert counted_cpus(kube, "job") == (takes, takes)
    assert_fits_only_with(kube, "next", {"containers": main(1)}, takes + 1)
