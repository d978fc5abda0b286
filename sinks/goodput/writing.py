"""Sums runs' time into hours, with the owners and rates that the ledger gives the same time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime
from schemas.goodput import MEASURES, Measure, RunTime, WindowLosses
from schemas.ledger import Account, LedgerDelta
from schemas.store import Output
from schemas.text import digest
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.ledger.entries import Pricer
from sinks.ledger.prices import Prices

_AMOUNTS = {name: f"{name}_ms" for name in MEASURES}


class RunHour(NamedTuple):
    """An hour, or the part of one that has one rate and lies in one billing day."""

    start_ms: int
    minutes: int
    account: Account
    run: str


def sum_by_hour(pricer: Pricer, times: Iterable[RunTime]) -> dict[RunHour, Counter[Measure]]:
    hours: dict[RunHour, Counter[Measure]] = defaultdict(Counter)
    for start_ms, minutes, account, run, measure, gpu_ms in times:
        hour_ms = start_ms - start_ms % HOUR_MS
        if len(pricer.parts(hour_ms)) == 1:
            hours[RunHour(hour_ms, 60, account, run)][measure] += gpu_ms
            continue
        minute = (start_ms - hour_ms) // MINUTE_MS
        delta = LedgerDelta(hour_ms, account, "busy", gpu_ms, minute=minute, minutes=minutes)
        for first, end, part in pricer.divide(delta):
            hours[RunHour(hour_ms + first * MINUTE_MS, end - first, account, run)][measure] += part.gpu_ms
    return hours


def write_goodput(
    database: Database, connection: Connection, prices: Prices, cluster: str, output: Output
) -> None:
    """For the cluster's owner, whose output may repeat losses that are stored."""
    losses = _new_losses(database, connection, cluster, output.losses)
    write_run_times(database, connection, prices, cluster, chain(output.run_times, losses))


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
    pricer = Pricer(prices, cluster)
    # One order for all writers, so that a worker and a repricing can't lock each other out.
    rows = sorted(_rows(pricer, cluster, sum_by_hour(pricer, times)), key=itemgetter("hour", "key"))
    database.upsert(connection, tables.run_hours, rows, _merge)


def _rows(pricer: Pricer, cluster: str, hours: dict[RunHour, Counter[Measure]]) -> Iterator[dict[str, Any]]:
    stored_at = wall_clock()
    for (start_ms, minutes, account, run), measured in hours.items():
        entry, minute = pricer.entry(start_ms, minutes, account, "busy"), start_ms % HOUR_MS // MINUTE_MS
        yield {
            "hour": to_datetime(start_ms - start_ms % HOUR_MS),
            "cluster": cluster,
            "key": digest(*account, run, minute),
            "minute": minute,
            "minutes": minutes,
            "run": run,
            **entry.account._asdict(),
            **entry.rate._asdict(),
            "currency": entry.currency,
            **{column: measured[name] for name, column in _AMOUNTS.items()},
            "stored_at": stored_at,
        }


def _merge(old: Any, new: Any) -> Any:
    return old + new if old.name in _AMOUNTS.values() else old
