"""A Slurm node's GPUs, partitions and state, and the labels by which jobs are matched with it."""

import re
from typing import Literal

from collectors.slurm.notation import gpus_by_type
from collectors.slurm.records import Node, number, words
from schemas.clock import MAX_TIME_MS
from schemas.cluster import REPAIR_MARK, SLURM_GPU, Closing, ClusterNode, SlurmNode, Taint

MAX_REASON_CHARS = 300
PARTITION, FEATURE, GPU_TYPE = "partition:", "feature:", "gpu:"
RESERVED = "reserved"
# Like a node that an autoscaler has removed, these are not expected to send anything.
_ABSENT = {"FUTURE", "POWERED_DOWN", "POWERING_DOWN"}
_OUT_OF_SERVICE = {"DRAIN", "FAIL", "MAINTENANCE", "MAINT", "REBOOT_ISSUED"}
_BROKEN = {"DOWN", "ERROR", "UNKNOWN", "NOT_RESPONDING", "POWERING_UP", "INVALID", "INVALID_REG"}
# Slurm or its usual health check drained the node, so no person need know yet.
DRAINED_ITSELF = re.compile(
    r"gres/|Kill task failed|(Pro|Epi)log error|Low [A-Za-z]|batch job complete failure|Duplicate jobid|NHC:"
)
_DOWNED_ITSELF = re.compile(
    r"Not responding|unexpectedly rebooted|ResumeTimeout|timed out|NO NETWORK ADDRESS"
)
_MIG_TYPE = re.compile(r"\dg\.\d+gb")


def states_of(node: Node) -> list[str]:
    return [each.upper() for each in (*words(node.state), *node.state_flags)]


def read_node(node: Node) -> ClusterNode | None:
    types = gpus_by_type(node.gres)
    states = states_of(node)
    if not (count := sum(count for _, count in types)) or _ABSENT.intersection(states):
        return None
    names = [name for name, _ in types if name]
    labels = [
        *(PARTITION + each for each in node.partitions),
        *(FEATURE + each for each in words(node.features)),
        *(GPU_TYPE + each for each in names),
    ]
    is_divided = any(map(_MIG_TYPE.search, names))
    host = {"cpu": number(node.cpus), "memory": (number(node.real_memory) or 0) << 20}
    return ClusterNode(
        name=node.name,
        state=_state(set(states), node),
        pool=next(iter(node.partitions), ""),
        gpu_model=names[0] if len(set(names)) == 1 and not is_divided else "",
        sharing="mig" if is_divided else "none",
        advertised={SLURM_GPU: count},
        labels=dict.fromkeys(labels, ""),
        taints=(Taint(RESERVED),) if "RESERVED" in states else (),
        allocatable={name: amount for name, amount in host.items() if amount},
        slurm=SlurmNode(node.name, tuple(node.partitions), "+".join(states), node.reason[:MAX_REASON_CHARS]),
        closing=_closing(set(states), node),
    )


def _closing(states: set[str], node: Node) -> Closing | None:
    if not states & {"DOWN", *_OUT_OF_SERVICE}:
        return None
    if not node.reason:
        return Closing()
    at_ms = 1000 * int(number(node.reason_changed_at) or 0)
    user = node.reason_set_by_user or ""
    # Health checks and cloud managers run as root, and nothing tells them from an administrator's sudo.
    is_known = user not in ("", "root", "slurm") or node.reason.startswith(REPAIR_MARK)
    return Closing(
        user[:MAX_REASON_CHARS],
        at_ms=at_ms if 0 < at_ms <= MAX_TIME_MS else 0,
        origin="person" if is_known else "program",
    )


def _state(states: set[str], node: Node) -> Literal["ready", "not_ready", "cordoned"]:
    """A node that Slurm itself took out of service is not cordoned, since that mutes faults."""
    # Where Slurm runs as root, only the reason tells its own doing from an administrator's.
    by_person = (node.reason_set_by_user or "slurm") != "slurm" and not _DOWNED_ITSELF.search(node.reason)
    if states & _OUT_OF_SERVICE or ("DOWN" in states and node.reason and by_person):
        return "not_ready" if "INVALID_REG" in states or DRAINED_ITSELF.match(node.reason) else "cordoned"
    return "not_ready" if states & _BROKEN else "ready"
