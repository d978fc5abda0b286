"""What each kind of owner supports. Kinds are named as `collect-cluster` names them: `group/Kind`."""

from typing import Literal, NamedTuple

POD, JOB, CRON_JOB, RAY_JOB = "Pod", "batch/Job", "batch/CronJob", "ray.io/RayJob"
VOLCANO_JOB, POD_GROUP = "batch.volcano.sh/Job", "scheduling.volcano.sh/PodGroup"
WORKLOAD = "kueue.x-k8s.io/Workload"

Field = tuple[str, ...]


class Switch(NamedTuple):
    """A field that suspends the work. Releasing sets it to `released`, where None removes it."""

    field: Field
    held: object = True
    released: object = False


class Support(NamedTuple):
    # Whether the kind runs to completion. A service is never deleted from here.
    is_job: bool = False
    hold: Switch | Literal["scale", "command"] | None = None
    # Why a copy under another name wouldn't work. Empty if it would.
    no_copy: str = ""
    # The fields that belong to one run, and that a copy leaves out.
    own_fields: tuple[Field, ...] = ()


DEACTIVATE = Switch(("spec", "active"), False, True)
_SUSPEND = Switch(("spec", "suspend"))
_KUBEFLOW = Support(True, Switch(("spec", "runPolicy", "suspend")))
_BY_NAME = "its pods find each other by its name, so a copy under another might never meet"
_JOB_LABELS = [
    prefix + name for prefix in ("", "batch.kubernetes.io/") for name in ("controller-uid", "job-name")
]
_JOB_FIELDS: tuple[Field, ...] = (
    ("spec", "selector"),
    ("spec", "manualSelector"),
    *(("metadata", "labels", name) for name in _JOB_LABELS),
    *(("spec", "template", "metadata", "labels", name) for name in _JOB_LABELS),
)
# Admission works out the last three anew.
_POD_FIELDS = "nodeName", "ephemeralContainers", "priority", "preemptionPolicy", "overhead"

SUPPORT = {
    POD: Support(True, own_fields=tuple(("spec", name) for name in _POD_FIELDS)),
    JOB: Support(True, _SUSPEND, own_fields=_JOB_FIELDS),
    "apps/Deployment": Support(hold="scale"),
    "apps/ReplicaSet": Support(hold="scale"),
    "apps/StatefulSet": Support(hold="scale"),
    "leaderworkerset.x-k8s.io/LeaderWorkerSet": Support(hold="scale"),
    "apps/DaemonSet": Support(),
    "jobset.x-k8s.io/JobSet": Support(True, _SUSPEND, _BY_NAME),
    "kubeflow.org/MPIJob": _KUBEFLOW,
    "kubeflow.org/PyTorchJob": _KUBEFLOW,
    "kubeflow.org/TFJob": _KUBEFLOW,
    "kubeflow.org/Notebook": Support(
        hold=Switch(("metadata", "annotations", "kubeflow-resource-stopped"), "true", None)
    ),
    "trainer.kubeflow.org/TrainJob": Support(True, _SUSPEND),
    RAY_JOB: Support(True, _SUSPEND, own_fields=(("spec", "jobId"),)),
    "ray.io/RayCluster": Support(hold=_SUSPEND),
    "ray.io/RayService": Support(),
    VOLCANO_JOB: Support(True, "command", _BY_NAME),
}
# For the objects that are reached by name. An owner's version is in the reference to it.
VERSIONS = {WORKLOAD: ("v1beta2", "v1beta1"), POD_GROUP: ("v1beta1",)}


def resource_of(kind: str) -> str:
    """As kubectl takes it. Volcano's Job shares its name with the built-in one, so the group is needed."""
    group, _, name = kind.rpartition("/")
    return f"{name.lower()}s{f'.{group}' if group else ''}"
