"""An Indexed Job's pods are ranks or independent tasks, for the detectors and for reclaim alike."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from collectors.cluster.api import Api
from collectors.cluster.indexed_jobs import is_indexed_rank
from collectors.cluster.objects import read_pod
from collectors.cluster.owners import Owners
from collectors.settings import KubernetesSettings
from schemas.cluster import ClusterState
from schemas.events import Bindings, Timed, as_recording
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.kubernetes import path_of
from tests.support.scenarios import Scenario, at_minute
from warpvane.reclaim import gangs
from warpvane.reclaim.objects import read_live_pod

INDEX = "batch.kubernetes.io/job-completion-index"
FROM_INDEX = {"fieldRef": {"fieldPath": f"metadata.annotations['{INDEX}']"}}


def shell(line):
    return {"command": ["sh", "-c"], "args": [line]}


def env(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


@pytest.mark.parametrize(
    ("container", "is_rank"),
    [
        (shell("torchrun --nnodes=4 --nproc-per-node=8 train.py"), True),
        ({"command": ["torchrun", "--nnodes", "16", "train.py"]}, True),
        (shell("torchrun --nnodes=1:4 train.py"), True),
        (shell('torchrun --nnodes $N --node_rank="${JOB_COMPLETION_INDEX}" train.py'), True),
        ({"args": ["launch", "--machine_rank", "$(JOB_COMPLETION_INDEX)"]}, True),
        (shell("torchrun --rdzv-endpoint=$(JOB_NAME)-0.ranks:29500 train.py"), True),
        ({"env": [{"name": "PET_NODE_RANK", "valueFrom": FROM_INDEX}]}, True),
        (env(MASTER_ADDR="llama-0.llama"), True),
        (env(JAX_COORDINATOR_ADDRESS="10.0.3.7:6000"), True),
        ({"resources": {"limits": {"vpc.amazonaws.com/efa": 32}}}, True),
        ({"resources": {"limits": {"rdma/ib": 1}}}, True),
        ({}, False),
        (shell("python train.py --seed $JOB_COMPLETION_INDEX --lora_rank $JOB_COMPLETION_INDEX"), False),
        (shell("python embed.py --rank $JOB_COMPLETION_INDEX --world_size 64"), False),
        (shell("torchrun --standalone --nnodes=1 --node_rank=0 --nproc_per_node=8 train.py"), False),
        (shell("torchrun --master_addr=$(hostname) --rdzv_endpoint=localhost:0 train.py"), False),
        (env(MASTER_ADDR="127.0.0.1", WORLD_SIZE="8"), False),
        (env(MASTER_ADDR="", SEED="1"), False),
    ],
)
def test_ranks_are_pods_that_reach_for_each_other(container, is_rank):
    spec = {"containers": [container]}
    assert is_indexed_rank({"metadata": {"annotations": {INDEX: "0"}}, "spec": spec}) == is_rank
    assert not is_indexed_rank({"metadata": {}, "spec": spec})


def kinds_of_incident(pods):
    """Each pod has one GPU, and the last pod's does much less than the others."""
    scenario = Scenario(40, len(pods), 30).set(10, gpus=[len(pods) - 1], utilization_pct=45, power_w=400)
    for gpu, pod in enumerate(pods):
        scenario.held_by(pod.uid, gpus=[gpu])
    events = [Timed(at_minute(0), ClusterState(0, 1, tuple(pods)))]
    for timed in scenario.events():
        if isinstance(timed.event, Bindings):
            by_uid = tuple(replace(each, pod_uid=each.run) for each in timed.event.bindings)
            timed = Timed(timed.time_ms, Bindings(scenario.node, by_uid))
        events.append(timed)
    run = MemoryRun("test", DetectionSettings()).run(as_recording(events, "test"))
    return [each.kind for each in run.incidents()]


@pytest.mark.parametrize(
    ("of_job", "of_pod", "are_ranks"),
    [
        ({}, {"subdomain": "ranks"}, True),
        ({"completions": 40}, {}, False),
        ({}, {}, False),
        ({"backoffLimitPerIndex": 1}, {"subdomain": "ranks"}, False),
        ({"completionMode": "NonIndexed"}, {"subdomain": "ranks"}, False),
    ],
)
def test_the_job_controllers_pods_are_one_run_and_one_gang_or_neither(tenant, of_job, of_pod, are_ranks):
    tenant.node("gpu-1", {"nvidia.com/gpu": 4})
    template = {"spec": tenant.pod_spec(restartPolicy="Never", **of_pod)}
    spec = {"completionMode": "Indexed", "completions": 4, "parallelism": 4, "template": template}
    job = tenant.create("batch/v1", "Job", "train", spec | of_job)
    tenant.start_pods(4)
    items = tenant.cluster.call("GET", f"/api/v1/namespaces/{tenant.name}/pods")["items"]
    owners = Owners(Api(KubernetesSettings(str(tenant.cluster.kubeconfig())), Path()), KubernetesSettings())
    pods = [read_pod(item, owners) for item in items]
    # While the Job exists, its finalizer can keep these pods on a node whose name the next test uses.
    tenant.cluster.call("DELETE", f"{path_of(job)[1]}?propagationPolicy=Background")

    found = gangs.join(((each.uid, each.ties) for each in map(read_live_pod, items)), {})
    assert len({pod.run for pod in pods}) == len(found) == (1 if are_ranks else 4)
    assert kinds_of_incident(pods) == ["imbalance"] * are_ranks
