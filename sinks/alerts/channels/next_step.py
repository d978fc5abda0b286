"""The one command that someone who is paged should run first."""

import re
import shlex
from typing import NamedTuple

from schemas.incidents import NOTICE_KINDS, PricedIncident
from schemas.vendors import is_safe_command, selects_gpus, vendor_of_command

# The commands of an incident's advice that can be run at once. The rest are sketches, or wait for a step
# that the advice puts first, as a reset waits for the node to be drained. The list also keeps a job whose
# name has backticks in it from passing for a command. Each vendor adds its own tools' commands.
_SAFE = re.compile(
    r"(sudo )?dmesg \| grep \w+|journalctl -u [\w-]+|ipmitool sensor"
    r"|warpvane (capacity|reclaim|notify --test|doctor( \w+)?|status --cluster [\w.-]+)"
)
# These read the database, so they need not be run on a node.
_OURS = "warpvane "
_NEEDS_CLUSTER = "warpvane capacity", "warpvane reclaim"
# A name from a file or a label could be anything, such as a flag.
_KUBERNETES_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
_SLURM_JOB = re.compile(r"[0-9]+([_+][0-9]+)?")


class NextStep(NamedTuple):
    command: str
    node: str | None

    def __str__(self) -> str:
        return f"On {self.node}: {self.command}" if self.node else self.command


def _is_safe(command: str) -> bool:
    return bool(_SAFE.fullmatch(command)) or is_safe_command(command)


def own_command(incident: PricedIncident) -> str | None:
    """One that the work's owner may run, with no access to its nodes. It changes nothing."""
    if incident.slurm_job and _SLURM_JOB.fullmatch(incident.slurm_job):
        # Slurm forgets a job a few minutes after its end, and its accounting doesn't.
        has_ended = incident.kind in ("crash_loop", "memory_left_behind")
        return f"{'sacct -j' if has_ended else 'scontrol show job'} {incident.slurm_job}"
    namespace, pod = incident.namespace or "", next(iter(incident.pods), "")
    if not (_KUBERNETES_NAME.fullmatch(namespace) and _KUBERNETES_NAME.fullmatch(pod)):
        return None
    if incident.kind in ("crash_loop", "queue_stalled", "reclaim"):
        return f"kubectl describe pod -n {namespace} {pod}"
    return None if incident.kind == "memory_left_behind" else f"kubectl logs -n {namespace} {pod} --tail=50"


def next_step(incident: PricedIncident) -> NextStep:
    cluster = f"--cluster {shlex.quote(incident.cluster)}"
    # Such an alert goes to the work's own team, who can't log in to a node.
    if incident.blame == "application" and (command := own_command(incident)):
        return NextStep(command, None)
    if incident.kind in NOTICE_KINDS:
        # Their own command calls the action off, which is a choice and no first step.
        actor = "repair" if incident.kind == "repair" else "reclaim"
        return NextStep(f"warpvane {actor} log --since 1d {cluster}", None)
    gpus = incident.faulty_gpus or incident.gpus
    node = gpus[0].node if gpus else next(iter(incident.nodes), None)
    is_on_one_node = len({gpu.node for gpu in incident.gpus} or incident.nodes) == 1
    # The action's backticks mark its commands.
    for command in filter(_is_safe, re.findall(r"`([^`]*)`", incident.action)):
        if command in _NEEDS_CLUSTER:
            return NextStep(f"{command} {cluster}", None)
        # A bare `warpvane doctor` checks the machine that it runs on.
        if command.startswith(_OURS) and command != "warpvane doctor":
            return NextStep(command, None)
        # On another node, the same number is another GPU.
        if is_on_one_node or not selects_gpus(command):
            return NextStep(command, node)
    if incident.first_command.startswith(_OURS):
        return NextStep(incident.first_command, None)
    if node and incident.first_command:
        labels = ",".join(gpu.label for gpu in gpus if gpu.node == node and gpu.is_named)
        vendor = vendor_of_command(incident.first_command)
        return NextStep(vendor.select(incident.first_command, labels and shlex.quote(labels)), node)
    if incident.kind == "worker_behind":
        return NextStep("warpvane status", None)
    return NextStep(f"warpvane incidents explain {incident.id}", None)
