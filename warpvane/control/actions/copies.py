"""Runs work again, as a copy without what controllers stamped on the original."""

import re
from typing import Any

from collectors.cluster.api import CONFLICT, ApiError
from collectors.cluster.objects import conditions_of
from schemas.text import digest
from warpvane.control.actions.changes import Change
from warpvane.control.actions.errors import ActionError
from warpvane.control.actions.kinds import POD, RAY_JOB, SUPPORT, Field, Switch
from warpvane.control.actions.kubectl import Kubectl, compact, refusing
from warpvane.control.actions.live import LiveObject, LiveTarget

_ENDS = "Complete", "Succeeded", "Failed"
_END_FIELDS = {POD: "phase", RAY_JOB: "jobDeploymentStatus"}
# Kueue admits a group's pods together, and the group of a pod that has ended may have ended too.
_GROUP_LABEL = "metadata", "labels", "kueue.x-k8s.io/pod-group-name"

# The entries of any of these maps, however deep, that tie work to one run. They are matched as `key=value`,
# by Python and by jq. A dot may stand for any character, which spares the command its backslashes.
_STAMPED_MAPS = "labels", "annotations", "nodeSelector"
_STAMP = "^({})".format(
    "|".join(
        (
            # Kueue won't overwrite these with its new admission, so the copy would never start.
            "kueue.x-k8s.io/(workload(-slice-name)?|podset|tas|(cluster|local)-queue-name|role-hash|managed"
            "|prebuilt-workload-name|multikueue-origin|trainjob-override-idx)=",
            # The nodes that an autoscaler provisioned for that admission.
            "[^=]*/((consume-)?provisioning-request|provisioning-class-name)=",
            # The group that Volcano or KAI made for a bare pod, and the GPUs that it was given.
            "scheduling.k8s.io/group-name=podgroup-|pod-group-name=pg-",
            "(hami.io|volcano.sh)/(vgpu-(node|time|ids|devices)|devices-to-allocate|bind-)",
            # A pod's addresses.
            "cni.projectcalico.org/(podIP|containerID)|k8s.v1.cni.cncf.io/networks?-status"
            "|k8s.ovn.org/pod-networks",
            "batch.kubernetes.io/(cronjob-scheduled-timestamp|job-tracking)",
            "kubectl.kubernetes.io/last-applied|argocd.argoproj.io/tracking-id",
        )
    )
)
# Kueue's entries in these lists, by the field that names an entry. It adds anew those that the copy needs.
_STAMPED_LISTS = {"schedulingGates": "name", "runtimePatches": "manager"}
_KUEUE = "kueue.x-k8s.io/"


class Copy(Change):
    @property
    def _name(self) -> str:
        """Fixed, so that a second click makes no second copy, and short enough for a RayJob."""
        return f"{self.ref.name[:38].rstrip('.-')}-re{digest(self.ref.name)[:5]}"

    @property
    def _left_out(self) -> tuple[Field, ...]:
        support = SUPPORT[self.ref.kind]
        return (
            (*support.own_fields, support.hold.field)
            if isinstance(support.hold, Switch)
            else support.own_fields
        )

    @property
    def _has_not_ended(self) -> str:
        return f"{self.ref} hasn't ended, and a copy would run beside it"

    @property
    def _is_in_group(self) -> str:
        return f"{self.ref} is in a Kueue pod group, which is admitted only as a whole"

    def effect(self) -> str:
        return (
            f"Makes a copy of {self.ref} named {self._name}, which runs from the start once it is scheduled."
        )

    def command(self, kubectl: Kubectl) -> str:
        if field := _END_FIELDS.get(self.ref.kind):
            ends = f".status.{field}"
        else:
            ends = '.status.conditions[]? | select(.status == "True").type'
        steps = [refusing(f"[{ends}] | any(IN({compact(_ENDS)}[])) | not", self._has_not_ended)]
        if self.ref.kind == POD:
            steps.append(refusing(f"getpath({compact(_GROUP_LABEL)})", self._is_in_group))
        maps = ", ".join(f".{name}" for name in _STAMPED_MAPS)
        lists = ", ".join(
            f'(.{name} | arrays[] | select(.{key} | startswith("{_KUEUE}")))'
            for name, key in _STAMPED_LISTS.items()
        )
        stamps = f'{maps} | objects | .[to_entries[] | select("\\(.key)=\\(.value)" | test("{_STAMP}")).key]'
        metadata = f"(.metadata | {{labels, annotations, name: {compact(self._name)}}})"
        steps += [
            f"{{apiVersion, kind, spec, metadata: {metadata}}}",
            f"delpaths({compact(self._left_out)})",
            f"del(.. | objects | ({stamps}), {lists})",
        ]
        return kubectl.create_from(self.ref, " | ".join(steps))

    def apply(self, live: LiveTarget, found: LiveObject, value: str, kubectl: Kubectl) -> str:
        if not _has_ended(found):
            raise ActionError(self._has_not_ended)
        if self.ref.kind == POD and found.at(_GROUP_LABEL):
            raise ActionError(self._is_in_group)
        marks = {key: found.at(("metadata", key)) or {} for key in ("labels", "annotations")}
        body = {key: found.body[key] for key in ("apiVersion", "kind", "spec")}
        copy = found._replace(body=_unstamped(body | {"metadata": marks | {"name": self._name}}))
        for field in self._left_out:
            (copy.at(field[:-1]) or {}).pop(field[-1], None)
        try:
            live.write("POST", found.path.rpartition("/")[0], copy.body)
        except ApiError as error:
            if error.status == CONFLICT:
                raise ActionError(f"{self.ref} has been copied already, as {self._name}") from error
            raise
        return f"Created {self._name}, a copy of {self.ref}. It runs once it is admitted and scheduled."


def _has_ended(found: LiveObject) -> bool:
    if field := _END_FIELDS.get(found.ref.kind):
        return found.at(("status", field)) in _ENDS
    conditions = conditions_of(found.body)
    return any(conditions.get(name, {}).get("status") == "True" for name in _ENDS)


def _unstamped(value: Any, name: str = "") -> Any:
    """A deep copy of the field that is called `name`."""
    if isinstance(value, dict):
        return {
            key: _unstamped(each, key)
            for key, each in value.items()
            if not (name in _STAMPED_MAPS and re.match(_STAMP, f"{key}={each}"))
        }
    if isinstance(value, list):
        key = _STAMPED_LISTS.get(name)
        return [_unstamped(each) for each in value if not (key and each[key].startswith(_KUEUE))]
    return value
