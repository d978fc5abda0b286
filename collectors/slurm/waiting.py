"""What a pending job asks for, where it may go, and what kind of reason it waits for."""

import re
from functools import lru_cache
from typing import NamedTuple

from collectors.slurm.nodes import FEATURE, GPU_TYPE, PARTITION, RESERVED
from collectors.slurm.notation import gpus_by_type, hosts
from collectors.slurm.records import Job, number, words
from schemas.cluster import NODE_NAME_KEY, Constraints, Requirement, SlurmWait, Toleration

# The first that matches the start of a reason. One that none matches is taken for demand.
_WAITS: dict[SlurmWait, re.Pattern[str]] = {
    "stuck": re.compile(
        r"DependencyNeverSatisfied|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
        r"|Partition(Config|NodeLimit|TimeLimit)|JobHoldMaxRequeue|ReservationDeleted|MaxMemPerLimit"
        r"|(QOS|Assoc)(Min|Max\w*Per(Job|Node))|.*requeued.held"
    ),
    "held": re.compile(r"Dependency|BeginTime|JobHeld|JobArrayTaskLimit|Reservation|Cleaning"),
    "quota": re.compile(r"QOS|Assoc|Max\w*Per(Account|Acct)|AccountingPolicy"),
    "nodes": re.compile(r"ReqNodeNotAvail|NodeDown|Partition(Down|Inactive)"),
}
_PLAIN_FEATURES = re.compile(r"[\w.:=-]+(?:[&,|][\w.:=-]+)*")
_MAX_NAMED = 64


class Request(NamedTuple):
    """So many GPUs, so many times over. With `spread`, each time on another node."""

    gpus: int
    parts: int
    spread: bool
    gpu_types: tuple[str, ...]


@lru_cache(1024)
def wait_of(reason: str) -> SlurmWait:
    return next((wait for wait, pattern in _WAITS.items() if pattern.match(reason)), "demand")


def request_of(job: Job) -> Request | None:
    """None for a job that asks for no GPU."""
    texts = job.tres_per_node, job.tres_per_socket, job.tres_per_task, job.tres_per_job
    asked = [gpus_by_type(text) for text in texts]
    per_node, per_socket, per_task, in_all = (sum(count for _, count in own) for own in asked)
    per_node = per_node or per_socket * (number(job.sockets_per_node) or 1)
    in_all = in_all or per_task * (number(job.tasks) or 1)
    nodes, types = (
        number(job.node_count) or 1,
        tuple(sorted({name for own in asked for name, _ in own if name})),
    )
    if per_node:
        return Request(per_node, max(nodes, in_all // per_node), True, types)
    if not in_all:
        return None
    if number(job.max_nodes) == nodes and not in_all % nodes:
        return Request(in_all // nodes, nodes, True, types)
    # Slurm may take them wherever they are free.
    return Request(per_task or 1, max(in_all // (per_task or 1), 1), False, types)


def constraints_of(job: Job, request: Request) -> Constraints:
    # A job that names fewer nodes than it needs may take any others too.
    named = hosts(job.required_nodes)
    only = tuple(named) if len(named) >= (number(job.node_count) or 1) else ()
    return _constraints(
        job.partition, job.features, request.gpu_types, only, job.excluded_nodes, bool(job.resv_name)
    )


@lru_cache(1024)
def _constraints(
    partitions: str,
    features: str,
    types: tuple[str, ...],
    only: tuple[str, ...],
    excluded: str,
    reserved: bool,
) -> Constraints:
    """What is too long or too intricate to send, such as `[rack1*2&rack2*2]`, rules out no node."""
    always = [Requirement(GPU_TYPE + each, "Exists") for each in types]
    for operator, names in ("In", only), ("NotIn", tuple(hosts(excluded))):
        if 0 < len(names) <= _MAX_NAMED:
            always.append(Requirement(NODE_NAME_KEY, operator, names))
    is_mixed = "|" in features and ("&" in features or "," in features)
    is_plain = len(features) <= 4 * _MAX_NAMED and _PLAIN_FEATURES.fullmatch(features) and not is_mixed
    choices = [re.split("[&,]", each) for each in features.split("|")] if is_plain else [[]]
    terms = tuple(
        (
            Requirement(PARTITION + partition, "Exists"),
            *(Requirement(FEATURE + each, "Exists") for each in wanted),
            *always,
        )
        for partition in words(partitions)
        for wanted in choices
    )
    return Constraints(terms if 0 < len(terms) <= _MAX_NAMED else ((),), (Toleration(RESERVED),) * reserved)
