"""Marks the channels that have left the settings. Only a sender knows them, and the pruner needs to."""

from collections.abc import Collection

from sqlalchemy import select, union, update

from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import ROUTING_LOCK, Database


def note_channels(database: Database, names: Collection[str]) -> None:
    """Mark every other channel as missing. A sender that is merely down marks none."""
    channel, delivery, log_entry = tables.channels.c, tables.deliveries.c, tables.notification_log.c
    in_use = union(
        select(delivery.channel).where(delivery.state == "pending"),
        select(log_entry.channel).where(log_entry.ended_at.is_(None)),
    )
    with database.transaction(write=False) as connection:
        others = set(connection.scalars(in_use)) - set(names)
    now = wall_clock()
    with database.transaction(ROUTING_LOCK) as connection:
        # Deliveries can be older than the table of channels, or have waited in shadow mode.
        if rows := [{"name": name, "not_before": now, "digest_at": now, "refused": False} for name in others]:
            connection.execute(database.insert(tables.channels).on_conflict_do_nothing(), rows)
        ours, marked = channel.name.in_(list(names)), channel.missing_since.is_not(None)
        connection.execute(update(tables.channels).where(ours, marked).values(missing_since=None))
        connection.execute(update(tables.channels).where(~ours, ~marked).values(missing_since=now))
