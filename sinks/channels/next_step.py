"""The one command that someone who is paged should run first."""

import re
import shlex
from typing import NamedTuple

from schemas.incidents import NOTICE_KINDS, PricedIncident

# They show how a thing is done, and can't be pasted as they are.
_SKETCHES = ("py-spy", "kubectl logs")
_PROCESSES = "nvidia-smi{gpus} --query-compute-apps=gpu_bus_id,pid,process_name,used_memory --format=csv"
# For an action that names no command. None of these changes anything.
_ON_THE_NODE = {
    "xid": "sudo dmesg -T | grep -i xid",
    "gpu_lost": "nvidia-smi -L",
    "gpus_unadvertised": "nvidia-smi -L",
    "memory_errors": "nvidia-smi{gpus} -q -d ECC,ROW_REMAPPER",
    "throttling": "nvidia-smi{gpus} -q -d PERFORMANCE",
    **dict.fromkeys(("imbalance", "underutilized", "hotspot"), "nvidia-smi pmon -c 5"),
    **dict.fromkeys(("idle_holding", "memory_leak", "memory_spike", "hang"), _PROCESSES),
}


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
            return NextStep(
                command, node if len({gpu.node for gpu in incident.gpus} or incident.nodes) == 1 else None
            )
    if node and (template := _ON_THE_NODE.get(incident.kind)):
        labels = ",".join(gpu.label for gpu in incident.gpus if gpu.node == node)
        return NextStep(template.format(gpus=f" -i {shlex.quote(labels)}" if labels else ""), node)
    if incident.kind in ("node_silent", "worker_behind"):
        return NextStep("warpvane status", None)
    return NextStep(f"warpvane incidents explain {incident.id}", None)
