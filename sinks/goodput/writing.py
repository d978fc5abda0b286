"""Adds runs' time to its hours and days, and each loss only once."""

from collections.abc import Iterable, Sequence
from datetime import date
from functools import cache
from itertools import chain
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime
from schemas.goodput import MEASURES, RunTime, WindowLosses
from schemas.ledger import Account, Rate
from schemas.store import Output
from schemas.text import digest
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.goodput.hours import Measured, RunHours, add_to, price_by_hour
from sinks.ledger.entries import Pricer
from sinks.ledger.prices import Prices

AMOUNT_COLUMNS = tuple(f"{name}_ms" for name in MEASURES)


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
    add_hours(database, connection, cluster, price_by_hour(Pricer(prices, cluster), times))


def add_hours(database: Database, connection: Connection, cluster: str, hours: RunHours) -> None:
    stored_at, moment = wall_clock(), cache(to_datetime)

    @cache
    def shared(account: Account, rate: Rate, currency: str) -> dict[str, Any]:
        key = digest(*account, str(rate.usd_per_hour.normalize()), rate.priced, currency)
        named = {"cluster": cluster, "key": key, "currency": currency, "stored_at": stored_at}
        return named | account._asdict() | rate._asdict()

    by_hour = []
    days: dict[tuple[date, Account, Rate, str], Measured] = {}
    for (start_ms, minutes, run, account, rate, currency), measured in hours.items():
        row, hour = shared(account, rate, currency), moment(start_ms - start_ms % HOUR_MS)
        minute = start_ms % HOUR_MS // MINUTE_MS
        own = {"hour": hour, "minute": minute, "minutes": minutes, "run": run}
        by_hour.append(row | own | {"key": digest(row["key"], run, minute, minutes)} | _amounts(measured))
        add_to(days, (hour.date(), account, rate, currency), measured)
    by_day = [shared(*key[1:]) | {"day": key[0]} | _amounts(measured) for key, measured in days.items()]
    for table, period, rows in (
        (tables.goodput_hours, "hour", by_hour),
        (tables.goodput_days, "day", by_day),
    ):
        # One order for all writers, so that a worker and a repricing can't lock each other out.
        database.upsert(connection, table, sorted(rows, key=itemgetter(period, "key")), _merge)


def _amounts(measured: Measured) -> dict[str, int]:
    return dict(zip(AMOUNT_COLUMNS, measured, strict=True))


def _merge(old: Any, new: Any) -> Any:
    return old + new if old.name in AMOUNT_COLUMNS else old
