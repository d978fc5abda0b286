"""Finds an action's target, with its owner and its queue, from stored objects alone."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import msgspec
from sqlalchemy import select

from schemas.cluster import FleetObject, Pod, QueuedWork, Refusal, Watcher
from schemas.text import printable, qualified
from sinks.database import tables
from sinks.database.connection import Database
from warpvane.control.actions.kinds import CRON_JOB, JOB, POD, POD_GROUP, WORKLOAD

TargetKind = Literal["pod", "volcano", "kueue", "refused", "run"]
State = Literal["waiting", "starting", "running", "held", "finished"]


class Address(NamedTuple):
    """How the dashboard names a piece of work."""

    cluster: str
    kind: TargetKind
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {qualified(self.namespace, self.name)}"


class Ref(NamedTuple):
    kind: str
    name: str
    uid: str = ""

    def __str__(self) -> str:
        return f"{self.kind.rpartition('/')[2]}/{self.name}" if self.kind else self.name


@dataclass(frozen=True)
class Target:
    address: Address
    state: State
    workload: str
    # The object whose UID is known, from which its owner is reached. A run has neither kind nor UID.
    start: Ref
    # What a person would call the workload, except that under a CronJob it is this run's Job.
    owner: Ref
    # The Kueue Workload or Volcano PodGroup that it is, or that admits it.
    queue: Ref | None = None
    is_held_in_queue: bool = False
    # The pods of its run.
    ranks: tuple[str, ...] = ()
    is_inference: bool = False

    @property
    def is_bare(self) -> bool:
        """A pod may also be owned by another, as Spark's executors are."""
        return self.owner[:2] == self.start[:2]


def find_target(database: Database, address: Address) -> Target | None:
    """Only Slurm's runs are stored as objects, so the caller must have seen any other on a GPU."""
    run = Ref("", address.name)
    seen_on_a_gpu = Target(address, "running", "", run, run) if address.kind == "run" else None
    # Nothing is stored under such a name, and Postgres would refuse a NUL.
    if any(printable(each) != each for each in address):
        return seen_on_a_gpu
    row = tables.fleet_objects.c
    query = select(row.detail).where(row.cluster == address.cluster)
    here = row.namespace == address.namespace
    with database.transaction(write=False) as connection:
        named = [row.kind == Watcher.KIND] if address.kind == "refused" else [here, row.name == address.name]
        objects = msgspec.convert(connection.scalars(query.where(*named)).all(), list[FleetObject])
        if (found := _pick(objects, address)) is None:
            return seen_on_a_gpu
        if isinstance(found, Pod) and found.slurm:
            return Target(address, found.state, "", run, run)
        related = connection.scalars(query.where(here, row.workload == found.workload).order_by(row.name))
        return _target(address, found, msgspec.convert(related.all(), list[FleetObject]))


def _pick(objects: list[FleetObject], address: Address) -> Pod | QueuedWork | Refusal | None:
    for each in objects:
        if isinstance(each, Watcher) and address.kind == "refused":
            return next((r for r in each.refusals if (r.namespace, r.workload) == address[2:]), None)
        if isinstance(each, Pod) and address.kind == ("run" if each.slurm else "pod"):
            return each
        if isinstance(each, QueuedWork) and address.kind == each.scheduler:
            return each
    return None


def _target(address: Address, found: Pod | QueuedWork | Refusal, related: list[FleetObject]) -> Target:
    owner = _owner(found)
    if isinstance(found, QueuedWork):
        start = _queue_ref(found)
        state: State = "held" if found.held else found.state
        return Target(
            address, state, found.workload, start, owner if owner.kind else start, start, found.held
        )
    if isinstance(found, Refusal):
        target = Target(
            address, "waiting", found.workload, Ref(found.maker_kind, found.maker, found.uid), owner
        )
    else:
        ranks = tuple(
            each.name
            for each in related
            if isinstance(each, Pod) and each.run == found.run and each.state != "finished"
        )
        target = Target(
            address, found.state, found.workload, Ref(POD, found.name, found.uid), owner, ranks=ranks
        )
        target = replace(target, is_inference=found.workload_class == "inference")
    queues = [
        each
        for each in related
        if isinstance(each, QueuedWork) and _owner(each) == owner and (each.held or each.state != "finished")
    ]
    # Kueue can stand in front of Volcano, and then it is Kueue that decides.
    queue = min(queues, key=lambda each: each.scheduler != "kueue", default=None)
    return replace(target, queue=_queue_ref(queue), is_held_in_queue=queue.held) if queue else target


def _owner(found: Pod | QueuedWork | Refusal) -> Ref:
    if found.owner_kind == CRON_JOB and found.cron_run:
        return Ref(JOB, found.cron_run)
    return Ref(found.owner_kind, found.workload)


def _queue_ref(work: QueuedWork) -> Ref:
    return Ref(WORKLOAD if work.scheduler == "kueue" else POD_GROUP, work.name, work.uid)
