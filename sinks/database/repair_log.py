"""What the audit log of `repair` holds."""

from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct

from schemas.incidents import GpuRef
from sinks.database import tables
from sinks.database.step_logs import StepLog

Step = Literal[
    "cordoning",
    # The node is cordoned with the annotation `warpvane/cordoned-for`, or drained with a reason that begins
    # `warpvane/repair`.
    "draining",
    "evicting",
    # Work is still there well after its deadline. The repair goes on once the node is empty.
    "blocked",
    # The node is empty, and its remedy is being started.
    "handing_over",
    "repairing",
    # The remedy has ended. Every GPU must give readings, the faults must end, and the node must be ready.
    "checking",
    # That is so, and must last for `clean_s` with no new hardware or driver incident.
    "clean",
    "starting_diagnostic",
    "diagnosing",
    "returning",
    # It failed, or has had this repair before, and stays out until a person returns it.
    "kept_out",
    "returned",
    # A person has taken over.
    "released",
    # The node was deleted, or replaced by another of its name, which is left alone.
    "gone",
]
LAST_STEPS: tuple[Step, ...] = ("returned", "released", "gone")
# In rising order: a node gets the strongest that any of its faults calls for.
Remedy = Literal["reset", "reboot", "replace"]


class RepairFault(Struct, frozen=True, kw_only=True):
    incident_id: str
    kind: str
    cause: str
    # Empty for a fault of the whole node.
    gpus: tuple[GpuRef, ...]
    summary: str
    remedy: Remedy
    # Its incident ends only when new work runs there, which can't happen while the node is out.
    ends_with_work: bool = False
    # Otherwise the work on its GPUs may finish, as when the driver asks for a reboot on behalf of another.
    breaks_work: bool = True


class Repair(Struct, frozen=True, kw_only=True):
    # Empty in a plan that nobody has applied.
    id: str = ""
    # As Warpvane names the node, and as its scheduler does.
    node: str
    scheduler_name: str
    node_uid: str
    pool: str
    # The one that calls for the strongest remedy is first.
    faults: tuple[RepairFault, ...]
    gpu_count: int
    # The earlier repair of the same fault, if any. Such a node is drained and kept out.
    repeats: str = ""
    taken_at: datetime | None = None
    # Whether people have been told that the drain is blocked.
    is_blocked: bool = False
    # The work that step `evicting` is about, and afterwards that which was refused.
    evicting: tuple[str, ...] = ()
    # How the remedy or the diagnostic was begun, and where its outcome will be. Settings may change.
    runner: str = ""
    # The node's boot when it was handed over.
    boot_id: str = ""
    handed_over_at: datetime | None = None
    remedy_ended_at: datetime | None = None
    # Why the remedy isn't known to have succeeded.
    remedy_doubt: str = ""
    clean_since: datetime | None = None
    diagnostic_began_at: datetime | None = None

    @property
    def remedy(self) -> Remedy:
        return self.faults[0].remedy

    @property
    def incident_ids(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.incident_id for each in self.faults))

    @property
    def gpus(self) -> tuple[GpuRef, ...]:
        found: list[GpuRef] = []
        broken = [each for each in self.faults if each.breaks_work] or self.faults
        for gpu in (gpu for each in broken for gpu in each.gpus):
            if not any(map(gpu.is_same, found)):
                found.append(gpu)
        return tuple(found)


class RepairEntry(Struct, frozen=True):
    id: int
    cluster: str
    at: datetime
    step: Step
    account: str
    summary: str
    action: Repair

    @property
    def is_last(self) -> bool:
        return self.step in LAST_STEPS


# A month is the most that `repair.repeat_s` can be.
REPAIR_LOG = StepLog(tables.repair_log, RepairEntry, "repairer", LAST_STEPS, timedelta(days=30), "released")
