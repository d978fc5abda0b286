"""Shell commands that do what an action does, with every name quoted."""

import json
import shlex

from warpvane.control.actions.kinds import resource_of
from warpvane.control.actions.targets import Ref


class Kubectl:
    def __init__(self, context: str, namespace: str) -> None:
        self.context = context
        # With `=`, a value that begins with a hyphen is no flag.
        self._flags = [*[f"--context={context}"] * bool(context), f"--namespace={namespace}"]

    def __call__(self, *arguments: str | Ref) -> str:
        words = (each if isinstance(each, str) else named(each) for each in arguments)
        return shlex.join(["kubectl", *self._flags, *words])

    def patch(self, ref: Ref, change: object, check: str = "") -> str:
        """`check` is a jq filter that the object must get through."""
        flags = "--type=merge", "--patch", compact(change)
        if check:
            return f"{self._through(ref, check)} | {self('patch', '-f', '-', *flags)}"
        return self("patch", ref, *flags)

    def create_from(self, ref: Ref, jq_filter: str) -> str:
        return f"{self._through(ref, jq_filter)} | {self('create', '-f', '-')}"

    def _through(self, ref: Ref, jq_filter: str) -> str:
        return f"{self('get', ref, '-o', 'json')} | jq {shlex.quote(jq_filter)}"

    def if_uid_matches(self, ref: Ref, command: str) -> str:
        """Runs the command only if that UID is there, so never in another cluster or on a replacement."""
        check = self("wait", ref, "--timeout=0", f"--for=jsonpath={{.metadata.uid}}={ref.uid}")
        return f"{check} && {command}" if ref.uid else command


def refusing(condition: str, why: str) -> str:
    """A jq filter that stops with that sentence, or else passes its input on."""
    return f"if {condition} then error({compact(why)}) else . end"


def named(ref: Ref) -> str:
    return f"{resource_of(ref.kind)}/{ref.name}"


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
