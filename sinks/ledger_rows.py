"""Books GPU time by the hour, and keeps the sums by day and by month that make long periods quick to read."""

from collections import Counter
from collections.abc import Iterable
from datetime import date
from typing import Any

from sqlalchemy import Connection

from schemas.clock import to_datetime
from schemas.ledger import Account, LedgerDelta, LedgerState
from schemas.text import digest
from sinks import tables
from sinks.clock import wall_clock
from sinks.database import Database
from sinks.prices import Prices

_Totals = Counter[tuple[date, Account, LedgerState]]


def write_ledger(
    database: Database, connection: Connection, prices: Prices, cluster: str, deltas: Iterable[LedgerDelta]
) -> None:
    hours, days, months = _Totals(), _Totals(), _Totals()
    for hour_ms, account, state, gpu_ms in deltas:
        hour = to_datetime(hour_ms)
        hours[hour, account, state] += gpu_ms
        days[hour.date(), account, state] += gpu_ms
        months[hour.date().replace(day=1), account._replace(workload=""), state] += gpu_ms
    stored_at = wall_clock()
    by_month = [row | {"stored_at": stored_at} for row in _rows(prices, cluster, "month", months)]
    for row in by_month:
        del row["workload"]
    database.upsert(connection, tables.ledger, _rows(prices, cluster, "hour", hours), add_to="gpu_ms")
    database.upsert(connection, tables.ledger_days, _rows(prices, cluster, "day", days), add_to="gpu_ms")
    database.upsert(connection, tables.ledger_months, by_month, add_to="gpu_ms", renew=["stored_at"])


def _rows(prices: Prices, cluster: str, period: str, totals: _Totals) -> list[dict[str, Any]]:
    rows = []
    for (start, account, state), gpu_ms in totals.items():
        rate = prices.rate(account.model)
        key = digest(*account, state, str(rate.usd_per_hour), rate.priced)
        row = {period: start, "cluster": cluster, "key": key, "state": state, "gpu_ms": gpu_ms}
        rows.append(row | account._asdict() | rate._asdict())
    return rows
