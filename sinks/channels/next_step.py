"""The one command that someone who is paged should run first."""

import re
import shlex
from typing import NamedTuple

from schemas.incidents import NOTICE_KINDS, PricedIncident

# They show how a thing is done, and can't be pasted as they are.
_SKETCHES = ("py-spy", "kubectl logs")
# These read the database, so they need not be run on a node.
_OURS = "warpvane "


class NextStep(NamedTuple):
    command: str
    node: str | None

    def __str__(self) -> str:
        return f"On {self.node}: {self.command}" if self.node else self.command


def next_step(incident: PricedIncident) -> NextStep:
    if incident.kind in NOTICE_KINDS:
        # Their own command calls the action off, which is a choice and no first step.
        return NextStep("warpvane reclaim log --since 1d", None)
    node = incident.gpus[0].node if incident.gpus else next(iter(incident.nodes), None)
    # The action's backticks mark its commands.
    for command in re.findall(r"`([^`]*)`", incident.action):
        if re.match(r"[a-z]\S* ", command) and not command.startswith(_SKETCHES):
            is_on_one_node = len({gpu.node for gpu in incident.gpus} or incident.nodes) == 1
            return NextStep(command, node if is_on_one_node and not command.startswith(_OURS) else None)
    if incident.first_command.startswith(_OURS):
        return NextStep(incident.first_command, None)
    if node and incident.first_command:
        labels = ",".join(gpu.label for gpu in incident.gpus if gpu.node == node)
        option = f" -i {shlex.quote(labels)}" if labels else ""
        return NextStep(incident.first_command.replace("{gpus}", option), node)
    if incident.kind == "worker_behind":
        return NextStep("warpvane status", None)
    return NextStep(f"warpvane incidents explain {incident.id}", None)
