"""When each node joined, changed or left its pool."""

from collections.abc import Collection, Sequence

import msgspec
from sqlalchemy import Connection, select

from schemas.clock import MAX_TIME_MS, to_datetime, to_ms
from schemas.ledger import Holding, PoolChange
from sinks import tables
from sinks.clock import wall_clock
from sinks.database import Database, in_chunks


def write_pool_changes(
    database: Database, connection: Connection, cluster: str, changes: Sequence[PoolChange]
) -> None:
    """A new owner states every node again, which is no change."""
    stored, known = tables.pool_changes.c, {}
    for nodes in in_chunks({each.node for each in changes}):
        own = select(stored.node, stored.holdings).where(stored.cluster == cluster, stored.node.in_(nodes))
        for node, holdings in connection.execute(own.order_by(stored.changed_at)):
            known[node] = msgspec.convert(holdings, tuple[Holding, ...])
    # Only the last word on a moment counts.
    latest = {(node, at_ms): holdings for node, at_ms, holdings in changes}
    rows, place = [], {"cluster": cluster, "stored_at": wall_clock()}
    for (node, at_ms), holdings in latest.items():
        if holdings != known.get(node, ()):
            known[node] = holdings
            rows.append(place | {"node": node, "changed_at": to_datetime(at_ms), "holdings": holdings})
    database.upsert(connection, tables.pool_changes, rows)


def joined_pools_ms(database: Database, cluster: str, node: str, pools: Collection[str]) -> int:
    """Since when the node has been in no other named pool, or 0 if it never was."""
    row, joined_ms, was_elsewhere = tables.pool_changes.c, 0, False
    changes = select(row.changed_at, row.holdings).where(row.cluster == cluster, row.node == node)
    with database.transaction(write=False) as connection:
        for changed_at, holdings in connection.execute(changes.order_by(row.changed_at)):
            joined_ms = to_ms(changed_at) if was_elsewhere else joined_ms
            was_elsewhere = any(pool and pool not in pools for pool, *_ in holdings)
    # Its move is booked only with the next flush of the ledger.
    return MAX_TIME_MS if was_elsewhere else joined_ms
