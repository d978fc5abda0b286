"""What `warpvane report --json` and its route answer with."""

from datetime import datetime
from decimal import Decimal

from msgspec import Struct

from schemas.goodput import Cause, Goodput, GoodputLine
from schemas.incidents import Severity
from warpvane.reliability.models import Durations, LemonReport, RepairTimes


class CostlyIncident(Struct, frozen=True, kw_only=True):
    id: str
    cluster: str
    kind: str
    severity: Severity
    # As `namespace/name`.
    workload: str
    team: str
    summary: str
    started_at: datetime
    resolved_at: datetime | None
    # The part of its estimated loss that fell in the period.
    lost_usd: Decimal
    currency: str


class Response(Struct, frozen=True, kw_only=True):
    """Both times count from the alert. An alert that nobody answered, or that is open, is in neither."""

    alerts: int
    still_open: int
    # Until a person first did anything about the open alert. What `warpvane repair` does doesn't count.
    to_acknowledge: Durations
    to_resolve: Durations


class Reclaimed(Struct, frozen=True, kw_only=True):
    evictions: int
    freed_gpus: float
    # The evictions after which the waiting work was seen to start.
    placed: int
    # By currency, what the unused part of those GPUs had been costing.
    idle_per_hour: dict[str, Decimal]
    cordons: int


class FleetReport(Goodput, frozen=True, kw_only=True):
    """The inherited fields are the whole period's."""

    since: datetime
    until: datetime
    # The zone in which days begin.
    timezone: str
    headline: str = ""
    # The period of the same length just before. None unless goodput was recorded throughout both.
    previous: Goodput | None
    # The first and the last may be partial.
    days: list[GoodputLine]
    teams: list[GoodputLine]
    # What was lost while prices were in other currencies. It is never added to `lost_usd`.
    other_currencies_by_cause: dict[str, dict[Cause, Decimal]]
    # The five that lost most. Each loss is the incident's own estimate, so they don't add up to the total.
    # Drills, symptoms and Warpvane's alerts about itself are left out.
    incidents: list[CostlyIncident]
    # What `warpvane lemons` gives for the 30 days up to the period's end, or for the period if that is
    # longer.
    reliability: LemonReport
    response: Response
    # The time to repair of the nodes that came back in the period, and how many are still out.
    repair: RepairTimes
    reclaimed: Reclaimed
    # What limits the figures.
    notes: list[str]
