"""One message about many incidents: a group, a storm, what an outage held up, a digest or a report."""

from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from schemas.incidents import Resolution, Severity

Occasion = Literal["group", "storm", "backlog", "reminder", "digest", "report"]
SummaryType = Literal[
    "warpvane.summary.opened",
    "warpvane.summary.reminder",
    "warpvane.summary.resolved",
    "warpvane.digest",
    "warpvane.report",
]


class Brief(Struct, frozen=True, kw_only=True):
    """An incident in a summary. In a digest, `wasted_usd` is the part that fell in that day."""

    id: str
    cluster: str
    kind: str
    severity: Severity
    workload: str | None
    namespace: str | None
    team: str | None
    resolved_at: datetime | None
    summary: str
    action: str
    wasted_usd: Decimal
    usd_per_hour: Decimal
    url: str | None
    currency: str = "USD"
    user: str | None = None
    pods: tuple[str, ...] = ()
    pod_count: int = 0
    slurm_job: str | None = None
    # Its node, where it is on only one.
    node: str | None = None
    cause: str | None = None
    resolution: Resolution | None = None


class Place(Struct, frozen=True, kw_only=True):
    """Where a fault is. `gpus` has each GPU's index, or else its PCI address or UUID."""

    node: str | None
    gpus: tuple[str, ...]
    # The work that it last hit, as `namespace/name`.
    workload: str | None
    user: str | None = None


class FaultGroup(Struct, frozen=True, kw_only=True):
    """Faults that share a cause and a remedy. NODE and GPU in the remedy stand for each place's own."""

    cluster: str
    kind: str
    severity: Severity
    cause: str | None
    action: str
    ended: bool
    places: tuple[Place, ...]


class Loss(Struct, frozen=True):
    """The money of the incidents that were priced in one currency."""

    currency: str
    wasted_usd: Decimal
    usd_per_hour: Decimal


class Section(Struct, frozen=True):
    """A part of the weekly report, in plain text."""

    title: str
    lines: tuple[str, ...]


class Summary(Struct, frozen=True, kw_only=True):
    """`incidents` has the most pressing, and the totals and `incident_ids` cover them all."""

    id: str
    occasion: Occasion
    severity: Severity
    summary: str
    open_count: int
    ended_count: int
    blocked_gpus: int
    wasted_usd: Decimal
    usd_per_hour: Decimal
    incidents: tuple[Brief, ...]
    incident_ids: tuple[str, ...]
    currency: str = "USD"
    # Every fault that is no application's, however many incidents there are. A digest and an end have none.
    faults: tuple[FaultGroup, ...] = ()
    # `wasted_usd` and `usd_per_hour` cover only the incidents in `currency`.
    other_currencies: tuple[Loss, ...] = ()
    # Only in the weekly report, which lists no incident, and whose `wasted_usd` is all that was lost.
    goodput: float | None = None
    sections: tuple[Section, ...] = ()


class SummaryEvent(Struct, frozen=True, kw_only=True):
    """A CloudEvent in structured mode, which webhooks get and the anomaly topic doesn't."""

    specversion: Literal["1.0"] = "1.0"
    id: str
    source: str = "/warpvane"
    type: SummaryType
    subject: str
    time: datetime
    datacontenttype: Literal["application/json"] = "application/json"
    data: Summary
