"""The ways to change a Kubernetes object. Each has its description, its kubectl command and its API call."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from http import HTTPStatus
from typing import ClassVar

from collectors.cluster.api import NOT_FOUND, ApiError
from collectors.cluster.owners import PATH_PART
from schemas.text import counted
from warpvane.control.actions.errors import ActionError
from warpvane.control.actions.kinds import RAY_JOB, WORKLOAD, Field, Switch
from warpvane.control.actions.kubectl import Kubectl, compact, refusing
from warpvane.control.actions.live import LiveObject, LiveTarget, nested
from warpvane.control.actions.targets import Ref

_MAX_REPLICAS = 10_000
# Kubernetes keeps higher ones for the system.
_MAX_PRIORITY = 1_000_000_000
_QUEUE_LABEL = "metadata", "labels", "kueue.x-k8s.io/queue-name"
# KubeRay would call the job invalid, and leave it running.
_RAY_NEEDS = "KubeRay suspends only a job with its own cluster and shutdownAfterJobFinishes"


@dataclass(frozen=True)
class Change(ABC):
    ref: Ref

    @property
    def needs_value(self) -> str:
        return ""

    @abstractmethod
    def effect(self) -> str: ...

    @abstractmethod
    def command(self, kubectl: Kubectl) -> str:
        """A value that the user must fill in stands as a word in capitals."""

    @abstractmethod
    def apply(self, live: LiveTarget, found: LiveObject, value: str, kubectl: Kubectl) -> str:
        """Makes the change, and returns a sentence on what was done."""


@dataclass(frozen=True)
class Delete(Change):
    aftermath: str

    def effect(self) -> str:
        return f"Deletes {self.ref}{self.aftermath}."

    def command(self, kubectl: Kubectl) -> str:
        return kubectl("delete", self.ref)

    def apply(self, live: LiveTarget, found: LiveObject, value: str, kubectl: Kubectl) -> str:
        # Left to its default, a Job would leave its pods running.
        options = {"preconditions": {"uid": found.ref.uid}, "propagationPolicy": "Background"}
        live.write("DELETE", found.path, {"apiVersion": "v1", "kind": "DeleteOptions", **options})
        return f"Deleted {self.ref}."


@dataclass(frozen=True)
class Toggle(Change):
    switch: Switch
    holds: bool

    def effect(self) -> str:
        if self.ref.kind == WORKLOAD and self.holds:
            return f"Deactivates {self.ref}, so that Kueue stops any pods that it has and doesn't admit it."
        if self.ref.kind == WORKLOAD:
            return f"Activates {self.ref}, which then waits for Kueue to admit it."
        if self.holds:
            return f"Suspends {self.ref}, which stops all its pods and loses what they haven't saved."
        return f"Resumes {self.ref}, which makes its pods anew."

    @property
    def _wanted(self) -> object:
        return self.switch.held if self.holds else self.switch.released

    def command(self, kubectl: Kubectl) -> str:
        check = ""
        if self.ref.kind == RAY_JOB and self.holds:
            check = refusing(
                "(.spec.clusterSelector | length > 0) or (.spec.shutdownAfterJobFinishes | not)", _RAY_NEEDS
            )
        return kubectl.patch(self.ref, nested(self.switch.field, self._wanted), check)

    def apply(self, live: LiveTarget, found: LiveObject, value: str, kubectl: Kubectl) -> str:
        if self.ref.kind != WORKLOAD and found.at(_QUEUE_LABEL):
            raise ActionError(f"Kueue suspends and resumes {self.ref}, so act on its Workload")
        if (found.at(self.switch.field) not in (None, self.switch.released)) == self.holds:
            raise ActionError(f"{self.ref} {'is held already' if self.holds else 'is not held'}")
        lacks_own_cluster = found.at(("spec", "clusterSelector"))
        keeps_cluster = not found.at(("spec", "shutdownAfterJobFinishes"))
        if self.ref.kind == RAY_JOB and self.holds and (lacks_own_cluster or keeps_cluster):
            raise ActionError(_RAY_NEEDS)
        live.patch(found, self.switch.field, self._wanted)
        return _held(self.ref, Toggle(self.ref, self.switch, False).command(kubectl), self.holds)


@dataclass(frozen=True)
class Scale(Change):
    holds: bool

    @property
    def needs_value(self) -> str:
        return "" if self.holds else "Replicas"

    def effect(self) -> str:
        if self.holds:
            return f"Scales {self.ref} to no replicas, which stops all its pods until something scales it up."
        return f"Scales {self.ref} from no replicas to the number that you give."

    def command(self, kubectl: Kubectl, replicas: object = "REPLICAS") -> str:
        if self.holds:
            return kubectl("scale", self.ref, "--replicas=0")
        # Or it would resize a service that isn't held.
        return kubectl("scale", self.ref, "--current-replicas=0", f"--replicas={replicas}")

    def apply(self, live: LiveTarget, found: LiveObject, value: str, kubectl: Kubectl) -> str:
        wanted = 0 if self.holds else _number(value, "replicas", 1, _MAX_REPLICAS)
        had = found.at(("spec", "replicas"))
        if (had == 0) == self.holds:
            raise ActionError(f"{self.ref} {'is held already' if self.holds else 'is not held'}")
        # With the version, the count that we report is the one that we replaced.
        same = {"uid": found.ref.uid, "resourceVersion": found.at(("metadata", "resourceVersion"))}
        live.write("PATCH", f"{found.path}/scale", {"metadata": same, "spec": {"replicas": wanted}})
        if self.holds:
            return _held(self.ref, Scale(self.ref, False).command(kubectl, had or 1), True)
        return f"Released {self.ref} with {counted(wanted, 'replica')}."


@dataclass(frozen=True)
class VolcanoCommand(Change):
    """A Volcano Job has no suspend field. Its controller takes Commands, as from `vcctl job suspend`."""

    holds: bool
    _VERSION: ClassVar[str] = "bus.volcano.sh/v1alpha1"

    def effect(self) -> str:
        if self.holds:
            return f"Has Volcano abort {self.ref}, which stops all its pods until it is released."
        return f"Has Volcano resume {self.ref}, which makes its pods anew."

    @property
    def _order(self) -> dict[str, object]:
        action = "AbortJob" if self.holds else "ResumeJob"
        metadata = {"generateName": f"warpvane-{action.lower()}-"}
        return {"apiVersion": self._VERSION, "kind": "Command", "metadata": metadata, "action": action}

    def command(self, kubectl: Kubectl) -> str:
        target = "{target: {apiVersion, kind, name: .metadata.name, uid: .metadata.uid}}"
        return kubectl.create_from(self.ref, f"{compact(self._order)} + {target}")

    def apply(self, live: LiveTarget, found: LiveObject, value: str, kubectl: Kubectl) -> str:
        if (found.at(("status", "state", "phase")) in ("Aborting", "Aborted")) == self.holds:
            raise ActionError(f"{self.ref} {'is held already' if self.holds else 'is not held'}")
        job = {"apiVersion": found.body["apiVersion"], "kind": "Job", "name": self.ref.name}
        path = f"/apis/{self._VERSION}/namespaces/{live.namespace}/commands"
        live.write("POST", path, self._order | {"target": job | {"uid": found.ref.uid}})
        return _held(self.ref, VolcanoCommand(self.ref, False).command(kubectl), self.holds)


class SetPriority(Change):
    """Sets a Kueue Workload's priority, whose number may change although its class may not."""

    @property
    def needs_value(self) -> str:
        return "Priority (a whole number)"

    def effect(self) -> str:
        return f"Sets the priority by which Kueue admits and preempts {self.ref}; its pods keep theirs."

    def command(self, kubectl: Kubectl) -> str:
        return kubectl("patch", self.ref, "--type=merge", "--patch", '{"spec":{"priority":PRIORITY}}')

    def apply(self, live: LiveTarget, found: LiveObject, value: str, kubectl: Kubectl) -> str:
        priority = _number(value, "priority", -_MAX_PRIORITY, _MAX_PRIORITY)
        live.patch(found, ("spec", "priority"), priority)
        return f"Set the priority of {self.ref} to {priority}, from {found.at(('spec', 'priority')) or 0}."


class SetPriorityClass(Change):
    """Sets the priority class of a PodGroup, or of a Volcano Job, which hands it on to its PodGroup."""

    _FIELD: ClassVar[Field] = "spec", "priorityClassName"

    @property
    def needs_value(self) -> str:
        return "Priority class"

    def effect(self) -> str:
        return f"Sets the priority class by which Volcano orders {self.ref}; its pods keep theirs."

    def command(self, kubectl: Kubectl) -> str:
        exists = kubectl("get", "priorityclass", "CLASS")
        return f"{exists} && {kubectl.patch(self.ref, nested(self._FIELD, 'CLASS'))}"

    def apply(self, live: LiveTarget, found: LiveObject, value: str, kubectl: Kubectl) -> str:
        if not PATH_PART.fullmatch(value) or value.startswith("system-"):
            why = "the value must name a priority class, and none of the system's"
            raise ActionError(why, HTTPStatus.UNPROCESSABLE_ENTITY)
        try:
            # Volcano would take a misspelt class for the default one, and say nothing.
            live.api.metadata(f"/apis/scheduling.k8s.io/v1/priorityclasses/{value}")
        except ApiError as error:
            if error.status != NOT_FOUND:
                raise
            raise ActionError(
                f"there is no priority class {value}", HTTPStatus.UNPROCESSABLE_ENTITY
            ) from None
        live.patch(found, self._FIELD, value)
        return f"Set the priority class of {self.ref} to {value}, from {found.at(self._FIELD) or 'none'}."


def _held(ref: Ref, release: str, holds: bool) -> str:
    """Work without pods leaves the page, so the release command goes into the answer and the audit log."""
    return f"Held {ref}. To release it: {release}" if holds else f"Released {ref}."


def _number(value: str, what: str, least: int, most: int) -> int:
    if re.fullmatch(r"-?[0-9]{1,10}", value) and least <= int(value) <= most:
        return int(value)
    why = f"the {what} must be a whole number from {least:,} to {most:,}"
    raise ActionError(why, HTTPStatus.UNPROCESSABLE_ENTITY)
