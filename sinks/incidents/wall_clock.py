"""The lifecycle of incidents that go by the wall clock: Warpvane's own troubles, and reclaim's notices.

Such an incident is open or resolved. Trouble that comes back within a day of recovering reopens its incident,
and notifies each time, because meanwhile no other alert may be getting through.
"""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from msgspec.structs import replace
from sqlalchemy import ColumnElement

from schemas.incidents import ChangeType, PricedIncident, Resolution
from sinks.alerts.transaction import AlertTransaction
from sinks.database import tables
from sinks.incidents.rows import read_stored, write_incidents

_REOPENS_WITHIN = timedelta(days=1)


def new_incident(now: datetime, **fields: Any) -> PricedIncident:
    """It carries no money. Where there is waste, the incident that found it counts that."""
    free = {"wasted_usd": Decimal(0), "usd_per_hour": Decimal(0), "unpriced": False}
    times = dict.fromkeys(("started_at", "opened_at", "alerted_at", "updated_at"), now)
    return PricedIncident(**{"revision": 1, **free, **times, **fields})


def revised(incident: PricedIncident, now: datetime, **fields: Any) -> PricedIncident:
    return replace(incident, revision=incident.revision + 1, updated_at=now, **fields)


def resolved(
    incident: PricedIncident, now: datetime, resolution: Resolution = "recovered", **fields: Any
) -> PricedIncident:
    return revised(incident, now, resolved_at=now, resolution=resolution, **fields)


def reopened_or_new(transaction: AlertTransaction, new: PricedIncident) -> PricedIncident:
    row = tables.incidents.c
    same = row.cluster == new.cluster, row.kind == new.kind, row.subject == new.subject
    stored = read_stored(transaction.connection, row.recovered_at >= transaction.now - _REOPENS_WITHIN, *same)
    if (
        earlier := max((each.unhandled for each in stored), key=lambda each: each.updated_at, default=None)
    ) is None:
        return new
    return replace(
        new,
        **{name: getattr(earlier, name) for name in ("id", "started_at", "opened_at", "alerted_at")},
        revision=earlier.revision + 1,
        occurrences=earlier.occurrences + 1,
        returned_at=new.started_at,
    )


def read_open(transaction: AlertTransaction, *conditions: ColumnElement[bool]) -> list[PricedIncident]:
    """People's actions take the routing lock too, so they can't come between this read and a write."""
    stored = read_stored(transaction.connection, tables.incidents.c.resolved_at.is_(None), *conditions)
    return [each.unhandled for each in stored]


def write(
    transaction: AlertTransaction,
    revisions: list[PricedIncident],
    refreshed: list[PricedIncident] | None = None,
) -> None:
    """`refreshed` have only newer figures, which make no event."""
    if incidents := [*(refreshed or ()), *revisions]:
        changes = [(_change(each), each) for each in revisions]
        write_incidents(transaction.database, transaction.connection, incidents, changes, live=True)


def _change(incident: PricedIncident) -> ChangeType:
    return "resolved" if incident.resolved_at else "opened" if incident.revision == 1 else "changed"
