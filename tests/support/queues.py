"""Made-up clusters in which work waits."""

from schemas.cluster import ClusterNode, ClusterState, Constraints, Pod, QueuedWork, Requirement
from schemas.events import Timed, as_recording
from tests.support.scenarios import H100, at_minute

GPU = "nvidia.com/gpu"
NO_QUOTA = (
    "couldn't assign flavors to pod set main: insufficient unused quota for nvidia.com/gpu in flavor h100"
)


def node(name, gpus=8, resource=GPU, **fields):
    usual = {
        "state": "ready",
        "pool": "train",
        "gpu_model": H100,
        "labels": {},
        "advertised": {resource: gpus},
    }
    return ClusterNode(name=name, **usual | fields)


def pod(name, gpus=1, on="", resource=GPU, more=None, **fields):
    """A pod is named `workload-number`."""
    usual = {
        "namespace": "ml",
        "state": "running" if on else "waiting",
        "workload": name.partition("-")[0],
        "run": name,
        "created_ms": at_minute(0),
        "requests": {resource: gpus, **(more or {})},
    }
    return Pod(name=name, uid=name, node=on, **usual | fields)


def entry(scheduler, name, gpus=8, **fields):
    usual = {"state": "waiting", "workload": name.partition("-")[0], "queue": "lab", "requests": {GPU: gpus}}
    return QueuedWork(
        name=name, namespace="ml", scheduler=scheduler, created_ms=at_minute(0), **usual | fields
    )


def selecting(key, operator, *values):
    return Constraints(((Requirement(key, operator, values),),))


def stated(minutes, objects_at, *scenarios):
    """A log that states the cluster each minute, but for those at which `objects_at` gives None."""
    events = [event for scenario in scenarios for event in scenario.events()]
    for minute in range(minutes + 1):
        if (objects := objects_at(minute)) is not None:
            events.append(Timed(at_minute(minute), ClusterState(0, 1, tuple(objects))))
    return list(as_recording(sorted(events, key=lambda event: event.time_ms), "test"))
