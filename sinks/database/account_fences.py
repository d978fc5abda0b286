"""The fence under which a worker writes a cluster's accounts: its ledger, goodput, history and checkpoint.

Its holder never waits for the cluster's own row. So whoever needs both takes that row first.
"""

from sqlalchemy import Connection, select, update

from sinks.database import tables
from sinks.database.connection import Database

_row = tables.account_fences.c


def lock_accounts(connection: Connection, cluster: str) -> int | None:
    """Waits for accounts that are being written, and returns how many times their owner has written them."""
    query = select(_row.commits).where(_row.cluster == cluster).with_for_update()
    commits: int | None = connection.scalar(query)
    return commits


def claim_accounts(database: Database, connection: Connection, cluster: str) -> None:
    database.upsert(connection, tables.account_fences, [{"cluster": cluster, "commits": 0}])


def count_commit(connection: Connection, cluster: str, before: int) -> bool:
    """Locks the accounts. False if they haven't been written just so many times, as in a restored backup."""
    fence = update(tables.account_fences).where(_row.cluster == cluster, _row.commits == before)
    return bool(connection.execute(fence.values(commits=before + 1)).rowcount)
