"""When each node joined, changed or left its pool."""

from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection, select

from schemas.clock import to_datetime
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
