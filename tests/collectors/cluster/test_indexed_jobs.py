"""An Indexed Job's pods are ranks or independent tasks. Reclaim never splits ranks."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from collectors.cluster.api import Api
from collectors.cluster.objects import read_pod
from collectors.cluster.owners import Owners
from collectors.settings import KubernetesSettings
from schemas.cluster import ClusterState
from schemas.events import Bindings, Timed, as_recording
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.kubernetes import path_of
from tests.support.scenarios import Scenario, at_minute
from warpvane.control import gangs
from warpvane.control.live_objects import read_live_pod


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
    ("of_job", "labels", "are_ranks"),
    [
        ({}, {}, True),
        ({}, {"warpvane/class": "batch"}, False),
        ({"completions": 40}, {}, False),
        ({"backoffLimitPerIndex": 1}, {}, False),
        ({"completionMode": "NonIndexed"}, {}, False),
    ],
)
def test_the_job_controllers_pods_are_ranks_if_they_all_run_at_once(kube, of_job, labels, are_ranks):
    kube.node("gpu-1", {"nvidia.com/gpu": 4})
    template = {"metadata": {"labels": labels}, "spec": kube.pod_spec(restartPolicy="Never")}
    spec = {"completionMode": "Indexed", "completions": 4, "parallelism": 4, "template": template}
    job = kube.create("batch/v1", "Job", "train", spec | of_job)
    kube.start_pods(4)
    items = kube.cluster.call("GET", f"/api/v1/namespaces/{kube.name}/pods")["items"]
    owners = Owners(Api(KubernetesSettings(str(kube.cluster.kubeconfig())), Path()), KubernetesSettings())
    pods = [read_pod(item, owners) for item in items]
    # While the Job exists, its finalizer can keep these pods on a node whose name the next test uses.
    kube.cluster.call("DELETE", f"{path_of(job)[1]}?propagationPolicy=Background")

    found = gangs.join(((each.uid, each.gang_keys) for each in map(read_live_pod, items)), {})
    assert len({pod.run for pod in pods}) == (1 if are_ranks else 4)
    assert len(found) == (4 if of_job.get("completionMode") else 1)
    assert kinds_of_incident(pods) == ["imbalance"] * are_ranks
