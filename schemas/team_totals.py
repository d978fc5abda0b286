"""What `team-totals` publishes."""

from decimal import Decimal

from msgspec import Struct


class TeamTotals(Struct, frozen=True):
    """One team's incidents that have no `caused_by`. `team` is null for those that belong to none."""

    team: str | None
    open_incidents: int
    wasted_usd: Decimal
    usd_per_hour: Decimal
