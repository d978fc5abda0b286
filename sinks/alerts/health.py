"""Each channel's health: its last send, its failures and its queue."""

from datetime import datetime, timedelta

from msgspec import Struct
from sqlalchemy import func, select

from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database


class ChannelHealth(Struct, frozen=True):
    name: str
    sent_at: datetime | None
    failing_since: datetime | None
    last_error: str | None
    waiting: int
    oldest_waiting_at: datetime | None
    # In the last day.
    refused: int


def channel_health(database: Database) -> list[ChannelHealth]:
    row, delivery = tables.channels.c, tables.deliveries.c
    own = select(func.count()).where(delivery.channel == row.name)
    waiting = own.where(delivery.state == "pending")
    refused = own.where(delivery.state == "refused", delivery.created_at > wall_clock() - timedelta(days=1))
    counts = (
        each.scalar_subquery()
        for each in (waiting, waiting.with_only_columns(func.min(delivery.created_at)), refused)
    )
    query = select(row.name, row.sent_at, row.failing_since, row.last_error, *counts).order_by(row.name)
    with database.transaction(write=False) as connection:
        return [ChannelHealth(*found) for found in connection.execute(query)]


def oldest_unrouted_at(database: Database) -> datetime | None:
    outbox = tables.outbox.c
    oldest = select(outbox.happened_at).where(outbox.announced.is_(None)).order_by(outbox.id).limit(1)
    with database.transaction(write=False) as connection:
        found: datetime | None = connection.scalar(oldest)
        return found
