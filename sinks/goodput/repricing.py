"""Gives lost time the rates and owners that a repricing gives the ledger."""

from collections.abc import Collection

from sqlalchemy import Connection, select

from schemas.clock import MINUTE_MS, to_ms
from schemas.goodput import MEASURES, RunTime
from schemas.ledger import Account, Rate
from sinks.database import tables
from sinks.database.connection import Database
from sinks.goodput.hours import RunHour, RunHours, add_to, price_by_hour
from sinks.goodput.writing import AMOUNT_COLUMNS, add_hours
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import within
from sinks.ledger.entries import Pricer
from sinks.ledger.prices import Prices


def reprice_goodput(
    database: Database,
    connection: Connection,
    prices: Prices,
    calendar: Calendar,
    cluster: str,
    span_ms: tuple[int, int],
    pruned_months: Collection[str],
) -> None:
    """Moves each row's time to its successor. It leaves alone what the ledger's repricing does."""
    pricer, table = Pricer(prices, cluster), tables.goodput_hours
    moves: RunHours = {}
    for row in connection.execute(select(table).where(*within(table, cluster, None, span_ms))).mappings():
        start_ms = to_ms(row["hour"]) + row["minute"] * MINUTE_MS
        account = Account(*(row[name] for name in Account._fields))
        rate = Rate(row["usd_per_hour"], row["priced"])
        old = RunHour(start_ms, row["minutes"], row["run"], account, rate, row["currency"])
        month = calendar.closed_month(start_ms)
        if month in pruned_months or (month and old.currency != prices.currency):
            continue
        measured = [row[column] for column in AMOUNT_COLUMNS]
        times = (
            RunTime(start_ms, old.minutes, account, old.run, *each)
            for each in zip(MEASURES, measured, strict=True)
            if each[1]
        )
        found = [
            (
                new._replace(rate=rate, currency=old.currency)
                if rate.priced and not new.rate.priced
                else new,
                own,
            )
            for new, own in price_by_hour(pricer, times).items()
        ]
        if any(new[3:] != old[3:] for new, _ in found):
            add_to(moves, old, [-each for each in measured])
            for new, own in found:
                add_to(moves, new, own)
    add_hours(database, connection, cluster, moves)
