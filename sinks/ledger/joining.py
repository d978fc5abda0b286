"""Joins the ledger of a cluster's past to the one that its owner has kept since, node by node."""

from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import Connection, func, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.events import NODE_GONE_MS
from schemas.ledger import Account, LedgerDelta, PoolChange, PoolGpus
from sinks.database import tables
from sinks.database.connection import Database
from sinks.ledger.pool_changes import write_pool_changes


def first_booked_ms(connection: Connection, cluster: str) -> dict[str, int]:
    """Each node's first sample. It joined its pool then, unless that sample is still its only one."""
    cursor, change = tables.ledger_cursors.c, tables.pool_changes.c
    booked = select(cursor.node, cursor.booked_until).where(cursor.cluster == cluster)
    joined = select(change.node, func.min(change.changed_at)).where(change.cluster == cluster)
    queries = booked, joined.group_by(change.node)
    return {node: to_ms(at) for query in queries for node, at in connection.execute(query)}


def join_ledgers(
    database: Database,
    connection: Connection,
    cluster: str,
    cursors: Mapping[str, int],
    changes: Sequence[PoolChange],
) -> list[LedgerDelta]:
    """Returns the unmeasured time of the nodes that were silent where the two meet.

    A node that is silent still leaves its pool, and the owner gets its cursor to book the gap if it returns.
    """
    first_ms, holdings = first_booked_ms(connection, cluster), {each.node: each.holdings for each in changes}
    present = {node: at_ms for node, at_ms in cursors.items() if holdings.get(node)}
    silent = {node: at_ms for node, at_ms in present.items() if node not in first_ms}
    left = [PoolChange(node, at_ms, ()) for node, at_ms in silent.items()]
    write_pool_changes(database, connection, cluster, [*changes, *left], come_first=True)
    handed = [
        {"cluster": cluster, "node": node, "booked_until": to_datetime(ms)} for node, ms in silent.items()
    ]
    database.upsert(connection, tables.ledger_cursors, handed)
    return [
        delta
        for node, at_ms in present.items()
        if node in first_ms and first_ms[node] - at_ms <= NODE_GONE_MS
        for gpus in holdings[node]
        for delta in _unmeasured(gpus, at_ms, first_ms[node])
    ]


def _unmeasured(held: PoolGpus, from_ms: int, to_ms: int) -> Iterator[LedgerDelta]:
    account = Account(held.model, pool=held.pool, capacity=held.capacity)
    while from_ms < to_ms:
        hour_ms = from_ms - from_ms % HOUR_MS
        end_ms = min(to_ms, hour_ms + HOUR_MS)
        first, last = (from_ms - hour_ms) // MINUTE_MS, -((hour_ms - end_ms) // MINUTE_MS)
        gpu_ms = held.gpus * (end_ms - from_ms)
        yield LedgerDelta(hour_ms, account, "unmeasured", gpu_ms, minute=first, minutes=last - first)
        from_ms = end_ms
