"""Stores the demo's past incidents with their timelines, as if people had been alerted and had answered."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from msgspec.structs import replace
from sqlalchemy import update

from schemas.incidents import AnomalyEvent, Handling, Incident, PricedIncident
from sinks.database import tables
from sinks.database.connection import Database
from sinks.incidents.rows import add_to_outbox, as_event, write_past_incidents
from sinks.ledger.prices import Prices


def _timeline(ended: PricedIncident, answer_minutes: int | None) -> Iterator[AnomalyEvent]:
    faults = tuple(replace(each, resolved_at=None) for each in ended.faults)
    opened = replace(
        ended, revision=1, resolved_at=None, resolution=None, faults=faults, updated_at=ended.opened_at
    )
    yield as_event("opened", opened, ended.opened_at)
    if answer_minutes is not None:
        handling = Handling("acknowledged", "on-call", ended.opened_at + timedelta(minutes=answer_minutes))
        yield as_event("changed", replace(opened, revision=2, handling=handling), handling.at)
        ended = replace(ended, revision=3, handling=handling)
    yield as_event("resolved", ended, ended.updated_at)


def write_answered(
    database: Database, prices: Prices, incidents: Sequence[tuple[Incident, int | None]]
) -> None:
    """Each comes with the minutes until it was acknowledged. Nobody is notified of them."""
    timelines = [list(_timeline(prices.apply(each), minutes)) for each, minutes in incidents]
    with database.transaction() as connection:
        write_past_incidents(database, connection, [own[-1].data for own in timelines])
        add_to_outbox(database, connection, [(event, event.time) for own in timelines for event in own])
        connection.execute(update(tables.outbox).values(announced=False))
