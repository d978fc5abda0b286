"""One message about many incidents: a group, a storm, what an outage held up, or the daily digest."""

from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from schemas.incidents import Severity

Occasion = Literal["group", "storm", "backlog", "reminder", "digest"]
SummaryType = Literal[
    "warpvane.summary.opened", "warpvane.summary.reminder", "warpvane.summary.resolved", "warpvane.digest"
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
