"""Reads the stored rows of runs' hours, and adds to them and to their days."""

from collections.abc import Iterator
from datetime import date, datetime
from functools import cache

from sqlalchemy import ColumnElement, Connection, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.goodput import MEASURES
from schemas.ledger import Account, Rate
from schemas.text import digest
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.sums import Row, RowId, SumsTable
from sinks.goodput.hours import Measured, RunHour, RunHours, add_to
from sinks.ledger.charges import within

AMOUNT_COLUMNS = tuple(f"{name}_ms" for name in MEASURES)
_HOURS = SumsTable(tables.goodput_hours, AMOUNT_COLUMNS)
_DAYS = SumsTable(tables.goodput_days, AMOUNT_COLUMNS)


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
    stored_at = wall_clock()
    lines: dict[str, tuple[Account, Rate, str]] = {}
    runs: dict[str, tuple[str, str, int, int]] = {}

    @cache
    def timed(start_ms: int) -> tuple[datetime, date, int]:
        hour = to_datetime(start_ms - start_ms % HOUR_MS)
        return hour, hour.date(), start_ms % HOUR_MS // MINUTE_MS

    @cache
    def key_of(account: Account, rate: Rate, currency: str) -> str:
        key = digest(*account, str(rate.usd_per_hour.normalize()), rate.priced, currency)
        lines[key] = account, rate, currency
        return key

    by_hour: dict[RowId, Measured] = {}
    by_day: dict[RowId, Measured] = {}
    for (start_ms, minutes, run, account, rate, currency), measured in hours.items():
        (hour, day, minute), day_key = timed(start_ms), key_of(account, rate, currency)
        runs[key := digest(day_key, run, minute, minutes)] = day_key, run, minute, minutes
        by_hour[hour, cluster, key] = measured
        add_to(by_day, (day, cluster, day_key), measured)

    def columns(day_key: str) -> Row:
        account, rate, currency = lines[day_key]
        return account._asdict() | rate._asdict() | {"currency": currency, "stored_at": stored_at}

    def describe_hour(id: RowId) -> Row:
        day_key, run, minute, minutes = runs[id[2]]
        return columns(day_key) | {"run": run, "minute": minute, "minutes": minutes}

    _HOURS.add(database, connection, by_hour, describe_hour)
    _DAYS.add(database, connection, by_day, lambda id: columns(id[2]))
