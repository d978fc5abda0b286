"""What the audit log of `reclaim` holds."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from schemas.text import qualified
from sinks.database import tables
from sinks.database.step_logs import StepLog

Step = Literal[
    # An alert is raised for each victim's owner, and each pod gets an Event.
    "warned",
    # The alert has reached all of its channels, and only now does `warning_s` begin.
    "told",
    # The plan was made again at the deadline, and a dry run of every eviction has passed.
    "evicting",
    # The waiting pods were nominated to their nodes, and the Eviction API has taken each victim.
    "evicted",
    "cordoning",
    # The warning no longer holds, and nothing was done.
    "withdrawn",
    # The waiting work was bound to a node.
    "placed",
    # It wasn't bound soon after its victims had gone, and the nomination is lifted.
    "unplaced",
    # An eviction was cut short, and the rest can't or needn't be finished.
    "incomplete",
    "cordoned",
]
LAST_STEPS: tuple[Step, ...] = ("withdrawn", "placed", "unplaced", "incomplete", "cordoned")


class PodRef(Struct, frozen=True):
    """`node` is where it runs or, for a pod that waits, where it is to go."""

    name: str
    uid: str
    node: str


class Work(Struct, frozen=True, kw_only=True):
    """A pod, or a gang of them. It has waited, idled or been underused `since` then."""

    namespace: str
    workload: str
    team: str
    priority: int
    pods: tuple[PodRef, ...]
    gpus: float
    since: datetime
    user: str = ""

    @property
    def job(self) -> str:
        return qualified(self.namespace, self.workload)

    @property
    def uids(self) -> frozenset[str]:
        return frozenset(pod.uid for pod in self.pods)


class Victim(Work, frozen=True, kw_only=True):
    use: Literal["idle", "underused"]
    utilization_pct: float
    # What the unused part of its GPUs costs.
    unused_per_hour: Decimal
    priced: bool
    # Whether a controller will make its pods again.
    comes_back: bool


class _Action(Struct, frozen=True, kw_only=True, tag_field="kind"):
    # All are empty in a plan that nobody has applied.
    id: str = ""
    warned_at: datetime | None = None
    due_at: datetime | None = None
    acted_at: datetime | None = None


class Eviction(_Action, frozen=True, kw_only=True, tag="eviction"):
    waiter: Work
    victims: tuple[Victim, ...]
    frees_gpus: float
    saves_per_hour: Decimal
    currency: str

    @property
    def pod_count(self) -> int:
        return sum(len(victim.pods) for victim in self.victims)


class Cordon(_Action, frozen=True, kw_only=True, tag="cordon"):
    node: str
    node_uid: str
    incident_ids: tuple[str, ...]
    fault: str


Action = Eviction | Cordon


class Entry(Struct, frozen=True):
    id: int
    cluster: str
    at: datetime
    step: Step
    account: str
    summary: str
    action: Action

    @property
    def is_last(self) -> bool:
        return self.step in LAST_STEPS


# A day is the longest cool-down.
RECLAIM_LOG = StepLog(tables.reclaim_log, Entry, "reclaimer", LAST_STEPS, timedelta(days=1), "cordoned")
