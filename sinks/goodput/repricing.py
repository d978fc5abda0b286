"""Gives lost time the rates and owners that a repricing gives the ledger."""

from collections.abc import Collection

from sqlalchemy import Connection

from schemas.goodput import MEASURES, RunTime
from sinks.database.connection import Database
from sinks.goodput.hours import RunHours, add_to, price_by_hour
from sinks.goodput.rows import add_hours, read_hours
from sinks.ledger.calendar import Calendar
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
    pricer = Pricer(prices, cluster)
    moves: RunHours = {}
    for old, measured in read_hours(connection, cluster, span_ms):
        start_ms, account, rate = old.start_ms, old.account, old.rate
        month = calendar.closed_month(start_ms)
        if month in pruned_months or (month and old.currency != prices.currency):
            continue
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
