"""Incidents, and the event that tells the outside world of each change to one."""

import shlex
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from schemas.cluster import WorkloadClass
from schemas.events import XidKind
from schemas.text import counted, listed, qualified


class Severity(StrEnum):
    INFO = "info"
    WARNING = "warning"
    CRITICAL = "critical"

    @property
    def rank(self) -> int:
        return SEVERITIES.index(self) + 1


SEVERITIES = tuple(Severity)

Blame = Literal["application", "driver", "hardware", "unknown"]
Resolution = Literal[
    "recovered",
    "run_ended",
    "node_removed",
    "replaced",
    "rebooted",
    "superseded",
    "new_normal",
    "manual",
    "false_positive",
    "unwatched",
    "cordoned",
    "evicted",
    "withdrawn",
]
Action = Literal["acknowledged", "resolved", "false_positive"]
# The incidents that Warpvane raises about itself, by the wall clock.
WATCHDOG_KINDS = ("channel_failing", "cluster_quiet", "evaluation_failing", "source_failing", "worker_behind")
# The `cluster` of an incident that concerns no single cluster.
ALL_CLUSTERS = "(all)"
# The warnings that `reclaim` gives before it acts, and what `repair` says of its nodes.
NOTICE_KINDS = ("cordon", "reclaim", "repair")
# The action of a notice that has ended and leaves nothing to do.
NO_ACTION = "Nothing."
# The name under which `repair` changes nodes' states and resolves incidents.
REPAIR_ACTOR = "warpvane repair"
# An incident's `muted`, while a warning that has returned waits out its quiet hours.
CAME_BACK = "it has come back, and was reported before"
# Users' own rules share one kind. An incident's `cause` is its rule's name.
RULE_KIND = "rule"
# These slow the GPUs that they count as blocked, so that only a part of each one's time is lost.
SLOWING_KINDS = ("imbalance", "link_errors", "throttling")
# These say only that something was logged. It may be a program's own bug or a dead GPU, as its cause tells.
KINDS_OF_MANY_FAULTS = ("xid", "logged_fault")
# Ends the subject of a logged fault whose line was written from user space.
DRILL_SUFFIX = "/drill"
# How an incident relates to its `caused_by`. One that is `gathering` may yet become an alert of its own.
Link = Literal["symptom", "same_fault", "gathering"]
ChangeType = Literal["opened", "changed", "resolved"]
# A job may have thousands of pods, and a node dozens of jobs.
MAX_PODS_LISTED, MAX_WORK_LISTED = 16, 16


class GpuRef(Struct, frozen=True):
    node: str
    index: int | None = None
    uuid: str | None = None
    pci: str | None = None

    @property
    def label(self) -> str:
        if self.index is not None:
            return str(self.index)
        return f"{self.pci}.0" if self.pci else self.uuid or "?"

    @property
    def is_named(self) -> bool:
        return self.label != "?"

    def is_same(self, other: "GpuRef") -> bool:
        """By the best name that both have."""
        names = ((self.uuid, other.uuid), (self.pci, other.pci), (self.index, other.index))
        shared = next(((own, its) for own, its in names if own is not None and its is not None), (0, 1))
        return self.node == other.node and shared[0] == shared[1]

    @property
    def argument(self) -> str:
        """For `nvidia-smi -i`, in a command that someone will paste into a shell."""
        return shlex.quote(self.label)


def name_gpus(gpus: Iterable[GpuRef]) -> str:
    """
    >>> name_gpus([GpuRef("a", 0), GpuRef("a", 3), GpuRef("b", 1)])
    'GPUs 0 and 3 on a and GPU 1 on b'
    """
    by_node: dict[str, list[str]] = defaultdict(list)
    for gpu in gpus:
        by_node[gpu.node].append(gpu.label)
    if len(by_node) > 3:
        return f"{counted(sum(map(len, by_node.values())), 'GPU')} on {listed(list(by_node), 3)}"
    return listed(
        [f"GPU{'s' * (len(names) > 1)} {listed(names, 8)} on {node}" for node, names in by_node.items()]
    )


class Series(Struct, frozen=True):
    """Evenly spaced readings, the last of which ends at `until`."""

    name: str
    unit: str
    until: datetime
    step_s: int
    values: tuple[float | None, ...]


class XidTally(Struct, frozen=True):
    """The matching Xid lines that one device printed during an incident, with their count."""

    kind: XidKind
    code: int
    device: GpuRef
    text: str
    pid: int | None
    process: str | None
    count: int
    first_at: datetime
    last_at: datetime
    injected: bool = False
    # How often the GPU's memory had failed lately, this time included, once that makes a pattern.
    memory_failures: int = 0


class AffectedWork(Struct, frozen=True, kw_only=True):
    """A run that was on a GPU or a node while that had a fault."""

    run: str
    workload: str | None = None
    namespace: str | None = None
    team: str | None = None
    user: str | None = None
    # Only those on the faulty hardware.
    pods: tuple[str, ...] = ()
    slurm_job: str | None = None

    @property
    def job(self) -> str:
        return qualified(self.namespace, self.workload)


class Fault(Struct, frozen=True, kw_only=True):
    """What is wrong with one GPU, or with a node where no GPU can be named.

    An alert also lists the open incidents that are grouped under it. For those, GPUs of one node that
    share a cause are one entry, and the summary and figures stay on the incident that `incident_id` names.
    """

    incident_id: str
    # How that incident relates to the alert that lists it. None for the alert's own faults.
    link: Link | None = None
    kind: str
    # None for trouble that is on no one node.
    node: str | None
    gpus: tuple[GpuRef, ...] = ()
    severity: Severity
    blame: Blame
    cause: str | None = None
    summary: str = ""
    action: str
    facts: dict[str, float] = {}
    # The work that it last hit.
    workload: str | None = None
    namespace: str | None = None
    team: str | None = None
    user: str | None = None
    # The pool of the fault's node.
    pool: str = ""
    started_at: datetime
    # When it last called for a message of its own: it began, got worse, came back, or hit other work.
    # None if it never has.
    raised_at: datetime | None = None
    resolved_at: datetime | None = None
    # People have been notified of these, so neither calls for a message when it returns.
    earlier_causes: tuple[str, ...] = ()
    earlier_workloads: tuple[str, ...] = ()
    # Set on a workload's trouble that has taken its cause's blame: what would be advised if it stood alone.
    own_action: str | None = None
    # When it was last found unrepaired on a node that had been put back in service.
    back_in_service_at: datetime | None = None
    # Set with `back_in_service_at` if the remedy, such as a GPU reset, may have been carried out unseen.
    may_be_repaired: bool = False

    @property
    def is_raised_by_return(self) -> bool:
        return self.back_in_service_at is not None and self.back_in_service_at == self.raised_at

    @property
    def is_in_work(self) -> bool:
        """Whether it is a workload's trouble, whatever caused it, and no fault of a GPU or a node."""
        return self.blame == "application" or self.own_action is not None

    @property
    def job(self) -> str:
        return qualified(self.namespace, self.workload)

    def is_on(self, node: str | None, gpu: GpuRef | None) -> bool:
        """With no GPU, whether it is a fault of that node as a whole."""
        return any(map(gpu.is_same, self.gpus)) if gpu else self.node == node and not self.gpus


class OwnPart(Struct, frozen=True):
    """What an incident found by itself, before it was muted or took in the incidents that it explains."""

    severity: Severity
    summary: str
    action: str
    nodes: tuple[str, ...]
    gpus: tuple[GpuRef, ...]
    blocked_gpus: int
    lost_gpu_hours: dict[str, float]
    losing_gpus: dict[str, float]
    cleared_at: datetime | None = None
    # How its own trouble ended, while its members keep it open.
    resolution: Resolution | None = None
    blame: Blame | None = None


class Outage(Struct, frozen=True):
    """What a critical fault in a GPU, a driver or a node stops. The incident's totals include this."""

    # By model, the GPUs of its run while that run stands still.
    stalled_gpus: dict[str, float] = {}
    # By model, the incident's rate of loss summed over time.
    gpu_hours: dict[str, float] = {}
    # The most GPUs that it has stopped at once.
    most_gpus: int = 0


class Incident(Struct, frozen=True, kw_only=True):
    """The whole state of one incident. `severity` is the highest that it has reached since it last opened."""

    id: str
    cluster: str
    kind: str
    subject: str
    revision: int = 0
    severity: Severity
    workload: str | None = None
    namespace: str | None = None
    team: str | None = None
    user: str | None = None
    workload_class: WorkloadClass = "unknown"
    run: str | None = None
    # The first few of the run's `pod_count` pods. Those on the blamed GPUs come first.
    pods: tuple[str, ...] = ()
    pod_count: int = 0
    # As Slurm's commands take it.
    slurm_job: str | None = None
    # The first few runs that a fault of a GPU, a driver or a node has hit.
    affected: tuple[AffectedWork, ...] = ()
    nodes: tuple[str, ...] = ()
    # Empty where the data can't say which GPU is to blame.
    gpus: tuple[GpuRef, ...] = ()
    # When the trouble began, when Warpvane knew, and when it first became an alert.
    started_at: datetime
    opened_at: datetime
    alerted_at: datetime | None = None
    # When it last called for an alert: when it began or came back. A group's window counts from this.
    raised_at: datetime | None = None
    updated_at: datetime
    # The latest sign of the trouble itself, to within five minutes.
    last_seen_at: datetime | None = None
    # How often the trouble has come, and when it last came back.
    occurrences: int = 1
    returned_at: datetime | None = None
    # Set while trouble that keeps coming back is away, and its incident stays open to see if it returns.
    cleared_at: datetime | None = None
    resolved_at: datetime | None = None
    resolution: Resolution | None = None
    caused_by: str | None = None
    link: Link | None = None
    # The kinds of the incidents that this one explains.
    symptoms: tuple[str, ...] = ()
    # Why nobody is alerted, although it is serious enough.
    muted: str | None = None
    summary: str
    action: str
    # A command that changes nothing, to run first on its node. `{gpus}` is as in `vendors.Commands`.
    first_command: str = ""
    blame: Blame = "unknown"
    faults: tuple[Fault, ...] = ()
    cause: str | None = None
    facts: dict[str, float] = {}
    evidence: tuple[Series, ...] = ()
    # What the readings were compared with.
    reference: str = ""
    # For each metric that the detector reads, the share of recent windows in which the GPUs had it.
    coverage: dict[str, float] = {}
    # The detector's settings that were in force, and the overrides that made them so.
    settings: dict[str, int | float | str] = {}
    overrides: tuple[str, ...] = ()
    # The severity that those settings put in place of the detector's own.
    set_severity: Severity | None = None
    exempt_until: datetime | None = None
    xids: tuple[XidTally, ...] = ()
    # The boot of its node in which the trouble was last seen.
    boot_id: str | None = None
    # The pipeline knows no prices, so it counts losses in GPU time, by model ("" where unknown).
    lost_gpu_hours: dict[str, float] = {}
    losing_gpus: dict[str, float] = {}
    # What the incidents that it inhibited had lost when they ended, by kind and run. It is in the total.
    ended_gpu_hours: dict[str, dict[str, float]] = {}
    # How many GPUs it stops or slows. Where it is losing GPU time, these are the GPUs that lose it.
    blocked_gpus: int = 0
    outage: Outage | None = None
    # Left out where it would only repeat the fields above.
    own: OwnPart | None = None
    # The pool and capacity type of its first node, by which it is priced.
    pool: str = ""
    capacity: str = ""

    @property
    def job(self) -> str:
        return qualified(self.namespace, self.workload)

    @property
    def title(self) -> str:
        """Its kind, and for a user's rule which one."""
        return f"{self.kind} {self.cause}" if self.kind == RULE_KIND else self.kind

    @property
    def own_blame(self) -> Blame:
        """As its detector found it. A symptom is shown with the blame of the hardware that caused it."""
        return (self.own and self.own.blame) or self.blame

    @property
    def began_at(self) -> datetime:
        """When the trouble began this time."""
        return self.returned_at or self.started_at

    @property
    def faulty_gpus(self) -> list[GpuRef]:
        """Those of `gpus` that haven't recovered."""
        return [gpu for gpu in self.gpus if not self.has_recovered(gpu)]

    def has_recovered(self, gpu: GpuRef) -> bool:
        if not any(each.resolved_at for each in self.faults):
            return False
        own = [each for each in self.faults if any(map(gpu.is_same, each.gpus))]
        return bool(own) and all(each.resolved_at for each in own)

    @property
    def is_alert(self) -> bool:
        """Whether people should be notified of it. A symptom is inhibited by its cause's alert."""
        return self.severity is not Severity.INFO and self.caused_by is None and not self.muted


class Handling(Struct, frozen=True):
    """What a person last did about an incident."""

    action: Action
    by: str
    at: datetime
    note: str = ""
    # It was resolved while its nodes were out, which vouches for a repair that can't be seen.
    as_repaired: bool = False


class Undoing(Struct, frozen=True):
    """Who took back a false positive, when and why."""

    by: str
    at: datetime
    note: str = ""


class QuietEnd(Struct, frozen=True):
    """When a lesson stopped keeping an incident quiet, and why."""

    at: datetime
    why: str


class PricedIncident(Incident, frozen=True, kw_only=True):
    """An incident with its estimated loss. `unpriced` means that the fallback rate was used."""

    # The estimated loss, at the rate of its first node when it opened. It is a part of the ledger's cost, and
    # includes the loss of the incidents that it inhibits. The GPUs' worth of time that each kind loses:
    # `hang` and `crash_loop`, all of the run's; `outlier_run`, the same from when it is too long;
    # `throttling`, the run's times the clock's shortfall, which is an upper bound; `imbalance`, the run's
    # times the slower side's lag, or the unused GPUs; `baseline_shift`, the run's times the fall;
    # `idle_holding`, the idle GPUs; `underutilized`, the unused part; `hotspot` and `queue_stalled`, the free
    # or idle GPUs that the waiting work could use; `gpu_lost`, `node_silent`, `gpus_unadvertised` and
    # `fabric_errors`, the GPUs that can't be used; `memory_left_behind`, the held part of the card's memory;
    # `needs_recovery` and a critical `xid` or `logged_fault`, the blamed GPUs while they do no work. Other
    # kinds lose none of their own. A critical fault also loses the other GPUs of its run while none of them
    # works, through a reboot of up to 15 minutes. If the run still works two minutes after the fault, a later
    # stall is priced by its own incident.
    wasted_usd: Decimal
    # How fast the loss grows.
    usd_per_hour: Decimal
    unpriced: bool
    handling: Handling | None = None
    # The currency of the fields whose names say `usd`.
    currency: str = "USD"
    # Only on the revision that undoing it made.
    false_positive_undone: Undoing | None = None
    # The number of the lesson that keeps it quiet, or did to its end. `muted` then says so in words.
    quieted_by: int | None = None
    # Only on the revision that made it an alert after all.
    quiet_ended: QuietEnd | None = None


class Change(Struct, frozen=True):
    type: ChangeType
    incident: Incident


class AnomalyEvent(Struct, frozen=True, kw_only=True):
    """A CloudEvent in structured mode. `id` is the same on every delivery of one revision."""

    specversion: Literal["1.0"] = "1.0"
    # The incident's id and revision, as in `ed4a275ed837d4b3-2`. It is the same on every delivery.
    id: str
    # `/warpvane/` and the cluster.
    source: str
    type: Literal["warpvane.incident.opened", "warpvane.incident.changed", "warpvane.incident.resolved"]
    # The incident's id.
    subject: str
    # When the revision happened, which can be long before it was sent.
    time: datetime
    datacontenttype: Literal["application/json"] = "application/json"
    # The whole incident. Money is a JSON number with exact digits.
    data: PricedIncident


class LinkedEvent(AnomalyEvent, frozen=True, kw_only=True):
    """An event as it is sent, with links to its runbook and, where that is set, to its own page."""

    # The manual's section on its kind. CloudEvents allows only letters and digits in an attribute's name.
    docsurl: str
    incidenturl: str | UnsetType = UNSET
    # Only on an alert that says again what was said before.
    reminder: bool | UnsetType = UNSET


# Money is a JSON number with its exact digits, never a string.
encode_json = msgspec.json.Encoder(decimal_format="number").encode
