"""Statements as plain CSV."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import TextIO

from schemas.clock import to_datetime
from schemas.ledger import LEDGER_STATES, add_up
from warpvane.finance.cost.period import LedgerPeriod
from warpvane.finance.cost.statement import CostLine, ledger_columns, statement_in_cents, statements

# A spreadsheet runs a cell that starts so, also after blanks, and in some locales a semicolon starts a cell.
_FORMULA = re.compile(r"(^|;)(?=\s*[=+\-@＝＋－＠])")  # noqa: RUF001 - Excel takes the wide forms too
_ALL = "(all)"
Row = Mapping[str, object]


def write_csv(file: TextIO, names: Sequence[str], rows: Iterable[Row]) -> None:
    writer = csv.DictWriter(file, names)
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, float | Decimal):
        return f"{Decimal(str(value)):f}"
    return _as_text(value) if isinstance(value, str) else value


@lru_cache(maxsize=4096)
def _as_text(cell: str) -> str:
    return _FORMULA.sub(r"\1'", cell)


def write_plain(file: TextIO, period: LedgerPeriod, by: Sequence[str]) -> None:
    """A row for each group and currency, and none for the total, which a sum would count again."""
    found = statements(period.charges(ledger_columns(by)), by, period.present_currency)
    zone = period.calendar.zone
    start, end = (to_datetime(each).astimezone(zone).isoformat() for each in period.span_ms)
    about = {"period_start": start, "period_end": end, "timezone": str(zone), **filter_cells(period)}
    rows = (
        line.group | line.placeholders | _figures(line) | about
        for each in found
        if period.filters.currency in (None, each.total.cost.currency)
        for line in statement_in_cents(each).lines
    )
    write_csv(file, [*by, *_figures(CostLine({}, add_up(()))), *about], rows)


def filter_cells(period: LedgerPeriod) -> dict[str, str]:
    cluster, projects, currency = period.filters
    return {
        "filter_cluster": cluster or _ALL,
        "filter_project": _ALL if projects is None else ", ".join(sorted(projects)),
        "filter_currency": currency or _ALL,
        "unallocated_policy": period.policy,
    }


def _figures(line: CostLine) -> dict[str, object]:
    cost, own = line.cost, line.own
    hours = "requested_gpu_hours", "used_gpu_hours", "unpriced_gpu_hours"
    return {
        "gpu_hours": cost.gpu_hours,
        **{name: getattr(cost, f"{name}_usd") for name in ("total", *LEDGER_STATES)},
        **{name: getattr(cost, name) for name in ("currency", "source", "energy_kwh", *hours)},
        "usage": own.total_usd,
        "adjustments": cost.total_usd - own.total_usd,
        "adjusted_months": " ".join(line.adjustments_usd),
        "usage_gpu_hours": own.gpu_hours,
        **{f"usage_{state}": getattr(own, f"{state}_usd") for state in LEDGER_STATES},
    }
