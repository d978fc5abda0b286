"""Reads the stored rows of runs' hours, and adds to them and to their days."""

from collections.abc import Iterator
from datetime import date
from functools import cache
from operator import itemgetter
from typing import Any

from sqlalchemy import ColumnElement, Connection, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.goodput import MEASURES
from schemas.ledger import Account, Rate
from schemas.text import digest
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.goodput.hours import Measured, RunHour, RunHours, add_to
from sinks.ledger.charges import within

AMOUNT_COLUMNS = tuple(f"{name}_ms" for name in MEASURES)


def read_hours(
    connection: Connection, cluster: str, span_ms: tuple[int, int], *only: ColumnElement[bool]
) -> Iterator[tuple[RunHour, Measured]]:
    table = tables.goodput_hours
    for row in connection.execute(
        select(table).where(*within(table, cluster, None, span_ms), *only)
    ).mappings():
        start_ms = to_ms(row["hour"]) + row["minute"] * MINUTE_MS
        account = Account(*(row[name] for name in Account._fields))
        rate = Rate(row["usd_per_hour"], row["priced"])
        hour = RunHour(start_ms, row["minutes"], row["run"], account, rate, row["currency"])
        yield hour, [row[column] for column in AMOUNT_COLUMNS]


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
