"""What `team-totals` publishes."""

from decimal import Decimal

from msgspec import Struct

from schemas.summaries import Loss


class TeamTotals(Struct, frozen=True):
    """One team's incidents that have no `caused_by`. `team` is null for those that belong to none."""

    team: str | None
    open_incidents: int
    # Over every incident that the job has read, `info` ones included, less false positives.
    wasted_usd: Decimal
    # The rate of loss of the open incidents.
    usd_per_hour: Decimal
    currency: str = "USD"
    # `wasted_usd` and `usd_per_hour` cover only the incidents in `currency`.
    other_currencies: tuple[Loss, ...] = ()
