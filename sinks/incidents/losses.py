"""How much of an incident's loss fell in a period."""

from datetime import datetime, timedelta
from decimal import Decimal

from schemas.incidents import PricedIncident
from schemas.ledger import round_usd

_CENT, _SECOND = Decimal("0.01"), timedelta(seconds=1)


def loss_between(incident: PricedIncident, since: datetime, until: datetime | None = None) -> Decimal:
    """As if it lost at a steady rate. Under a cent is none, and so is what people have called no problem."""
    start, end = incident.started_at, incident.updated_at
    first, last = max(start, since), min(end, until or end)
    share = 1 if (first, last) == (start, end) else max(last - first, timedelta()) / max(end - start, _SECOND)
    amount = round_usd(incident.wasted_usd * Decimal(share))
    counts = amount >= _CENT and incident.resolution != "false_positive" and not incident.quieted_by
    return amount if counts else Decimal(0)
