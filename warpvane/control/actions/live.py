"""Reads and writes a target's objects on the API server, checking UIDs so as never to hit a replacement."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from collectors.cluster.api import NOT_FOUND, Api, ApiError, Json
from collectors.cluster.owners import PATH_PART, controller_of
from sinks.clock import wall_clock
from warpvane.control.actions.errors import ActionError
from warpvane.control.actions.kinds import SUPPORT, VERSIONS, Field
from warpvane.control.actions.targets import Ref, Target
from warpvane.control.notices import post_event

_MAX_DEPTH = 8


class LiveObject(NamedTuple):
    """An object from the API server. `body` can hold commands and environments, so no message quotes it."""

    ref: Ref
    path: str
    body: Json

    def at(self, field: Field) -> Any:
        value: Any = self.body
        for key in field:
            value = value.get(key) if isinstance(value, dict) else None
        return value


class LiveTarget:
    def __init__(self, api: Api, target: Target, by: str) -> None:
        self.api, self.target, self.by = api, target, by
        self.namespace = target.address.namespace
        # Whether something may have changed, even if no answer comes.
        self.has_written = False

    @cached_property
    def start(self) -> LiveObject:
        """UIDs are random, so finding this one also shows that the credentials are the right cluster's."""
        return self._get(self.target.start)

    def owner_chain(self, first: LiveObject) -> Iterator[LiveObject]:
        """From that object up to the target's owner, both included."""
        found = first
        for _ in range(_MAX_DEPTH):
            yield found
            if found.ref[:2] == self.target.owner[:2]:
                return
            above = controller_of(found.body["metadata"])
            if above is None or (kind := above.kind.lstrip("/")) not in SUPPORT:
                break
            found = self._get(Ref(kind, above.name, above.uid), above.version)
        raise ActionError(f"{first.ref} doesn't belong to {self.target.owner} any more")

    @cached_property
    def owner(self) -> LiveObject:
        *_, owner = self.owner_chain(self.start)
        return owner

    def find(self, ref: Ref) -> LiveObject:
        """The target itself, its owner or its queue."""
        if ref == self.target.start:
            return self.start
        if ref == self.target.owner:
            return self.owner
        *_, its_owner = self.owner_chain(queue := self._get(ref))
        if its_owner.ref.uid != self.owner.ref.uid:
            raise ActionError(f"{ref} belongs to another {self.target.owner}")
        return queue

    def _get(self, ref: Ref, version: str = "") -> LiveObject:
        group, _, kind = ref.kind.rpartition("/")
        for each in [version] if version else self._versions(ref.kind):
            # Whoever can make a pod or an Event chooses these, so they must not steer the request.
            if not all(map(PATH_PART.fullmatch, (each, self.namespace, ref.name))):
                raise ActionError(f"{ref} is no name that Kubernetes gives")
            root = f"/apis/{group}/{each}" if group else "/api/v1"
            path = f"{root}/namespaces/{self.namespace}/{kind.lower()}s/{ref.name}"
            try:
                body = self.api.send("GET", path)
            except ApiError as error:
                if error.status != NOT_FOUND:
                    raise
                continue
            if body.get("metadata", {}).get("uid") != ref.uid:
                raise ActionError(
                    f"the API server's {ref} is not the one that Warpvane knows: it has been replaced,"
                    " or the credentials are another cluster's"
                )
            return LiveObject(ref, path, body)
        raise ActionError(
            f"the API server has no {ref}: it is gone, or the credentials are another cluster's"
        )

    def _versions(self, kind: str) -> tuple[str, ...]:
        group = kind.rpartition("/")[0]
        if kind in VERSIONS:
            return VERSIONS[kind]
        if kind not in SUPPORT:
            raise ActionError(f"objects of kind {kind} can't be acted on")
        if "." not in group:
            return ("v1",)
        return tuple(each["version"] for each in self.api.send("GET", f"/apis/{group}").get("versions", ()))

    def write(self, method: str, path: str, body: Json) -> Json:
        self.has_written = True
        return self.api.send(method, path, body)

    def patch(self, found: LiveObject, field: Field, value: object) -> None:
        """A UID can't be changed, so the server refuses this if another object has taken the name."""
        change = nested(field, value)
        change["metadata"] = change.get("metadata", {}) | {"uid": found.ref.uid}
        self.write("PATCH", found.path, change)

    def announce(self, ref: Ref, version: str, action: str, text: str) -> None:
        """Posts an Event, so that the owner sees who acted. The audit log has it even if this fails."""
        about = {"apiVersion": version, "kind": ref.kind.rpartition("/")[2], "namespace": self.namespace}
        about |= {"name": ref.name, "uid": ref.uid}
        now, reason = wall_clock(), f"Operator{action.capitalize()}"
        with suppress(ApiError):
            post_event(self.api, "warpvane-actions", str(now), about, reason, f"By {self.by}: {text}", now)


def nested(field: Field, value: object) -> Json:
    return {field[0]: nested(field[1:], value) if field[1:] else value}
