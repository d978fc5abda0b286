"""Statements as CSV: plain, and in the shape of FOCUS 1.2."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import TextIO

from schemas.clock import to_datetime
from schemas.ledger import LEDGER_STATES, Account, Charge, Cost, add_up, round_usd
from sinks.ledger.charges import Charges
from sinks.prices import Prices, PriceSettings
from warpvane.cost.statement import CostLine, cents_of, in_cents

FOCUS_GROUPS = "cluster", *Account._fields
# A spreadsheet runs a cell that starts so, also after blanks, and in some locales a semicolon starts a cell.
_FORMULA = re.compile(r"(^|;)(?=\s*[=+\-@＝＋－＠])")  # noqa: RUF001 - Excel takes the wide forms too
_PRICING = {"spot": "Dynamic", "reserved": "Committed", "owned": "Other"}
_SERVICE = "GPU platform"
Row = Mapping[str, object]


def write_csv(file: TextIO, names: Sequence[str], rows: Iterable[Row]) -> None:
    writer = csv.DictWriter(file, names)
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, float | Decimal):
        return f"{Decimal(str(value)):f}"
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value


def write_plain(file: TextIO, by: Sequence[str], total: Cost, lines: Sequence[CostLine]) -> None:
    """With no line for the total, which a sum over a column would count again."""

    def figures(cost: Cost) -> dict[str, object]:
        return {
            "gpu_hours": cost.gpu_hours,
            **{name: getattr(cost, f"{name}_usd") for name in ("total", *LEDGER_STATES)},
            **{name: getattr(cost, name) for name in ("currency", "source", "energy_kwh")},
            **{
                name: getattr(cost, name)
                for name in ("requested_gpu_hours", "used_gpu_hours", "unpriced_gpu_hours")
            },
        }

    rows = (line.group | figures(line.cost) for line in in_cents(total, lines)[1])
    write_csv(file, [*by, *figures(total)], rows)


def write_focus(file: TextIO, charges: Charges, span_ms: tuple[int, int]) -> None:
    """A row for each account, state and rate. `charges` are by `FOCUS_GROUPS`."""
    alike: dict[tuple[tuple[str, ...], Charge], list[Charge]] = {}
    for key, own in sorted(charges.items()):
        for each in own:
            kind = each._replace(gpu_ms=0, energy_mj=None, used_us=None)
            alike.setdefault((key, kind), []).append(each)
    ordered = sorted(alike, key=lambda each: (each[0], each[1][:3], each[1][5:]))
    costs = [add_up(alike[each]) for each in ordered]
    total = add_up(charge for own in charges.values() for charge in own)
    billed, defaults = cents_of(total.total_usd, [each.total_usd for each in costs]), Prices(PriceSettings())
    rows = (
        _focus_row(key[0], Account(*key[1:]), kind, cost, amount, span_ms, defaults)
        for (key, kind), cost, amount in zip(ordered, costs, billed, strict=True)
    )
    blank = Charge("busy", 0, defaults.fallback)
    write_csv(file, list(_focus_row("", Account(""), blank, total, Decimal(0), span_ms, defaults)), rows)


def _focus_row(
    cluster: str,
    account: Account,
    kind: Charge,
    cost: Cost,
    billed: Decimal,
    span_ms: tuple[int, int],
    defaults: Prices,
) -> Row:
    start, end = (f"{to_datetime(each):%Y-%m-%dT%H:%M:%SZ}" for each in span_ms)
    listed = defaults.rate(account.model)
    list_price = listed.usd_per_hour if listed.priced and cost.currency == "USD" else kind.rate.usd_per_hour
    return {
        **dict.fromkeys(("BilledCost", "EffectiveCost", "ContractedCost"), billed),
        "ListCost": round_usd(list_price * Decimal(str(cost.gpu_hours))),
        "BillingCurrency": cost.currency,
        **dict.fromkeys(("BillingAccountId", "BillingAccountName"), account.project or cluster),
        **dict.fromkeys(("SubAccountId", "SubAccountName"), account.team),
        **dict.fromkeys(("BillingPeriodStart", "ChargePeriodStart"), start),
        **dict.fromkeys(("BillingPeriodEnd", "ChargePeriodEnd"), end),
        "ChargeCategory": "Usage",
        "ChargeClass": "Correction" if kind.for_month else "",
        "ChargeDescription": f"{account.model or 'GPU'}, {kind.state}",
        "ChargeFrequency": "Usage-Based",
        "PricingCategory": _PRICING.get(account.capacity, "Standard"),
        **dict.fromkeys(("PricingQuantity", "ConsumedQuantity"), cost.gpu_hours),
        **dict.fromkeys(("PricingUnit", "ConsumedUnit"), "GPU-Hours"),
        "ListUnitPrice": list_price,
        "ContractedUnitPrice": kind.rate.usd_per_hour,
        "ServiceCategory": "Compute",
        **dict.fromkeys(("ServiceName", "ProviderName", "PublisherName", "InvoiceIssuerName"), _SERVICE),
        "x_Cluster": cluster,
        **{f"x_{name.title().replace('_', '')}": value for name, value in account._asdict().items()},
        "x_State": kind.state,
        "x_Source": cost.source,
        "x_CorrectsMonth": kind.for_month,
        "x_EnergyKwh": cost.energy_kwh,
    }
