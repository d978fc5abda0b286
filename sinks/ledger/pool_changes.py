"""When each node joined, changed or left its pool."""

from collections.abc import Callable, Iterator, Sequence

import msgspec
from sqlalchemy import Connection, select

from schemas.clock import MAX_TIME_MS, to_datetime, to_ms
from schemas.ledger import PoolChange, PoolGpus
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database, in_chunks


def write_pool_changes(
    database: Database,
    connection: Connection,
    cluster: str,
    changes: Sequence[PoolChange],
    come_first: bool = False,
) -> None:
    """A new owner reports every node again, which is no change. `come_first` is for a cluster's past."""
    stored, known = tables.pool_changes.c, {}
    for nodes in in_chunks(() if come_first else {each.node for each in changes}):
        own = select(stored.node, stored.holdings).where(stored.cluster == cluster, stored.node.in_(nodes))
        for node, holdings in connection.execute(own.order_by(stored.changed_at)):
            known[node] = msgspec.convert(holdings, tuple[PoolGpus, ...])
    # Only a node's last change at any moment counts.
    latest = {(node, at_ms): holdings for node, at_ms, holdings in changes}
    rows, place = [], {"cluster": cluster, "stored_at": wall_clock()}
    for (node, at_ms), holdings in latest.items():
        if holdings != known.get(node, ()):
            known[node] = holdings
            rows.append(place | {"node": node, "changed_at": to_datetime(at_ms), "holdings": holdings})
    database.upsert(connection, tables.pool_changes, rows)


def spans_without_gpus_ms(connection: Connection, cluster: str) -> Iterator[tuple[int, int]]:
    """Each time from when the cluster's last GPU node left until the next one joined."""
    row, emptied_ms = tables.pool_changes.c, None
    changes = select(row.node, row.changed_at, row.holdings).where(row.cluster == cluster)
    present: set[str] = set()
    for node, changed_at, holdings in connection.execute(changes.order_by(row.changed_at)):
        if holdings and emptied_ms is not None:
            yield emptied_ms, to_ms(changed_at)
        (present.add if holdings else present.discard)(node)
        emptied_ms = None if present else to_ms(changed_at)


def joined_pools_ms(
    database: Database, cluster: str, nodes: Sequence[str], is_own: Callable[[str, str], bool]
) -> dict[str, int]:
    """For each node, since when its named pools have passed `is_own(node, pool)`; 0 if always."""
    row, joined_ms = tables.pool_changes.c, dict.fromkeys(nodes, 0)
    changes = select(row.node, row.changed_at, row.holdings).where(row.cluster == cluster)
    for some in in_chunks(nodes):
        with database.transaction(write=False) as connection:
            found = connection.execute(changes.where(row.node.in_(some)).order_by(row.changed_at))
            for node, changed_at, holdings in found:
                if any(pool and not is_own(node, pool) for pool, *_ in holdings):
                    # This stands until its move back is booked, with the next flush of the ledger.
                    joined_ms[node] = MAX_TIME_MS
                elif joined_ms[node] == MAX_TIME_MS:
                    joined_ms[node] = to_ms(changed_at)
    return joined_ms
