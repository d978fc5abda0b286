"""One cheap query for whether `notify` has anything to do, since most of the time it hasn't."""

from typing import NamedTuple

from sqlalchemy import bindparam, text

from sinks.alerts.transaction import AlertTransaction
from sinks.database.column_types import Instant

# It steps through the index from one channel to the next, since millions of deliveries may wait.
_WAITING_CHANNELS = """
    WITH RECURSIVE waiting (name) AS (
        SELECT min(channel) FROM deliveries WHERE state = 'pending'
        UNION ALL
        SELECT (SELECT min(channel) FROM deliveries WHERE state = 'pending' AND channel > name)
        FROM waiting WHERE name IS NOT NULL
    )
    SELECT name, 'channel' FROM waiting WHERE name IS NOT NULL
"""
_CHANNELS = text(_WAITING_CHANNELS)
_WORK = text(f"""
    {_WAITING_CHANNELS}
    UNION ALL SELECT CAST(min(id) AS text), 'outbox' FROM outbox WHERE announced IS NULL
    UNION ALL SELECT CAST(id AS text), 'silence' FROM silences WHERE starts_at <= :now AND ends_at > :now
""").bindparams(bindparam("now", type_=Instant))


class PendingWork(NamedTuple):
    has_unrouted: bool
    # Those with deliveries, whether or not these are due.
    channels: set[str]
    silences_in_force: set[str]


def find_work(transaction: AlertTransaction) -> PendingWork:
    found: dict[str, set[str]] = {"outbox": set(), "channel": set(), "silence": set()}
    for name, kind in transaction.connection.execute(_WORK, {"now": transaction.now}):
        if name is not None:
            found[kind].add(name)
    return PendingWork(bool(found["outbox"]), found["channel"], found["silence"])


def waiting_channels(transaction: AlertTransaction) -> set[str]:
    return set(transaction.connection.scalars(_CHANNELS))
