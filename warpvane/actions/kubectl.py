"""Shell commands that do what an action does, with every name quoted."""

import json
import shlex

from warpvane.actions.kinds import resource_of
from warpvane.actions.targets import Ref


class Kubectl:
    def __init__(self, context: str, namespace: str) -> None:
        # With `=`, a value that begins with a hyphen is no flag.
        self._flags = [*[f"--context={context}"] * bool(context), f"--namespace={namespace}"]

    def __call__(self, *arguments: str | Ref) -> str:
        words = (each if isinstance(each, str) else named(each) for each in arguments)
        return shlex.join(["kubectl", *self._flags, *words])

    def patch(self, ref: Ref, change: object) -> str:
        return self("patch", ref, "--type=merge", "--patch", compact(change))

    def create_from(self, ref: Ref, jq_filter: str) -> str:
        return f"{self('get', ref, '-o', 'json')} | jq {shlex.quote(jq_filter)} | {self('create', '-f', '-')}"


def named(ref: Ref) -> str:
    return f"{resource_of(ref.kind)}/{ref.name}"


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
