"""Books GPU time by the hour, and keeps the sums by day and by month that make long periods quick to read."""

from collections import Counter
from collections.abc import Iterable
from datetime import date
from typing import Any

import msgspec
from sqlalchemy import JSON, Connection, Table, cast, func, literal, literal_column, select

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
    _add(database, connection, tables.ledger, _rows(prices, cluster, "hour", hours))
    _add(database, connection, tables.ledger_days, _rows(prices, cluster, "day", days))
    _add(database, connection, tables.ledger_months, by_month)


def _add(database: Database, connection: Connection, table: Table, rows: list[dict[str, Any]]) -> None:
    if not rows:
        return
    statement = database.insert(table)
    if not database.is_sqlite:
        # As one document, since the driver takes several times as long over a row as Postgres does.
        document = cast(literal(msgspec.json.encode(rows).decode()), JSON)
        unpacked = func.json_populate_recordset(literal_column(f"NULL::{table.name}"), document)
        statement = statement.from_select(list(rows[0]), select(unpacked.table_valued(*rows[0])))
    new = statement.excluded
    changes = {"gpu_ms": table.c.gpu_ms + new.gpu_ms} | {
        name: new[name] for name in ["stored_at"] if name in new
    }
    adding = statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)
    connection.execute(adding, rows if database.is_sqlite else None)


def _rows(prices: Prices, cluster: str, period: str, totals: _Totals) -> list[dict[str, Any]]:
    rows = []
    for (start, account, state), gpu_ms in totals.items():
        rate = prices.rate(account.model)
        key = digest(*account, state, str(rate.usd_per_hour), rate.priced)
        row = {period: start, "cluster": cluster, "key": key, "state": state, "gpu_ms": gpu_ms}
        rows.append(row | account._asdict() | rate._asdict())
    return rows
