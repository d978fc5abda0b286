"""The kinds of Kubernetes object that own pods, and what each says of its work."""

from typing import NamedTuple

from schemas.cluster import WorkloadClass


class Kind(NamedTuple):
    workload_class: WorkloadClass = "unknown"
    # Whether this kind often has an owner of its own. An operator that owns a Deployment is not followed,
    # since it may own many that have nothing else in common.
    climbs: bool = False
    # Whether the object outlives its runs, and so may be relabelled.
    lasts: bool = False


LEADER_WORKER_SET = "leaderworkerset.x-k8s.io/LeaderWorkerSet"
# The owners that are read, by group, since Volcano's Job shares its name with the built-in one.
KINDS = {
    "apps/ReplicaSet": Kind("inference", climbs=True),
    "apps/Deployment": Kind("inference", lasts=True),
    "apps/StatefulSet": Kind(climbs=True, lasts=True),
    "apps/DaemonSet": Kind(lasts=True),
    "batch/Job": Kind("batch", climbs=True),
    "batch/CronJob": Kind("batch", lasts=True),
    "batch.volcano.sh/Job": Kind("training"),
    "jobset.x-k8s.io/JobSet": Kind("training", climbs=True),
    "kubeflow.org/MPIJob": Kind("training"),
    "kubeflow.org/Notebook": Kind("interactive", lasts=True),
    "kubeflow.org/PyTorchJob": Kind("training"),
    "kubeflow.org/TFJob": Kind("training"),
    "trainer.kubeflow.org/TrainJob": Kind("training"),
    "ray.io/RayCluster": Kind(climbs=True),
    "ray.io/RayJob": Kind("batch"),
    "ray.io/RayService": Kind("inference", lasts=True),
    LEADER_WORKER_SET: Kind("inference", lasts=True),
}
