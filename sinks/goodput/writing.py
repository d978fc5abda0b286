"""Adds runs' time to its hours and days, and each loss only once."""

from collections.abc import Iterable, Sequence
from itertools import chain

from sqlalchemy import Connection, select

from schemas.goodput import RunTime, WindowLosses
from schemas.store import Output
from sinks.database import tables
from sinks.database.connection import Database
from sinks.goodput.excusing import excuse_new
from sinks.goodput.hours import price_by_hour
from sinks.goodput.rows import add_hours
from sinks.ledger.entries import Pricer
from sinks.ledger.prices import Prices


def write_goodput(
    database: Database, connection: Connection, prices: Prices, cluster: str, output: Output
) -> None:
    """For the cluster's owner, whose output may repeat losses that are stored."""
    losses = _new_losses(database, connection, cluster, output.losses)
    if output.run_times or losses:
        write_run_times(database, connection, prices, cluster, chain(output.run_times, losses))
    excuse_new(database, connection, cluster, losses)


def _new_losses(
    database: Database, connection: Connection, cluster: str, windows: Sequence[WindowLosses]
) -> list[RunTime]:
    if not windows:
        return []
    cursor, times = tables.goodput_cursors.c, []
    end_ms = connection.scalar(select(cursor.end_ms).where(cursor.cluster == cluster)) or 0
    for window in windows:
        if window.end_ms > end_ms or window.is_step_back:
            times += window.times
            end_ms = window.end_ms
    database.upsert(connection, tables.goodput_cursors, [{"cluster": cluster, "end_ms": end_ms}])
    return times


def write_run_times(
    database: Database, connection: Connection, prices: Prices, cluster: str, times: Iterable[RunTime]
) -> None:
    add_hours(database, connection, cluster, price_by_hour(Pricer(prices, cluster), times))
