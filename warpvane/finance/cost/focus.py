"""A period as a FOCUS 1.2 dataset."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import TextIO

from schemas.clock import HOUR_MS, to_datetime
from schemas.ledger import Account, Charge, add_up
from sinks.ledger.prices import Prices, PriceSettings
from warpvane.finance.cost.exports import Row, filter_cells, write_csv
from warpvane.finance.cost.period import LedgerPeriod

_GROUPS = "cluster", *Account._fields
_PRICING = {"spot": "Dynamic", "reserved": "Committed", "owned": "Other"}
_SERVICE = "GPU platform"
# Fine enough that a million rows, each price times this rounded quantity, stay within a cent of the ledger.
_QUANTITY_STEP = Decimal("1e-9")
_CENT = Decimal("0.01")
_DEFAULTS = Prices(PriceSettings())


def write_focus(file: TextIO, period: LedgerPeriod) -> None:
    """A row for each billing month, account, state and rate."""
    blank = Charge("busy", 0, _DEFAULTS.fallback)
    names = [*_row("", Account(""), [blank], (0, 0), (0, 0)), *_filters(period)]
    write_csv(file, names, _rows(period))


def _rows(period: LedgerPeriod) -> Iterator[Row]:
    calendar, filters = period.calendar, _filters(period)
    for month, charges in period.by_month(_GROUPS):
        billed_ms = calendar.span_ms(month)
        used_ms = max(billed_ms[0], period.span_ms[0]), min(billed_ms[1], period.span_ms[1])
        for (cluster, *account), own in sorted(charges.items()):
            alike: dict[tuple[object, ...], list[Charge]] = defaultdict(list)
            for each in own:
                if period.filters.currency in (None, each.currency):
                    alike[each.for_month, each.currency, each.state, each.rate].append(each)
            for _, same in sorted(alike.items()):
                if sum(each.gpu_ms for each in same):
                    charged_ms = calendar.span_ms(same[0].for_month) if same[0].for_month else used_ms
                    yield _row(cluster, Account(*account), same, billed_ms, charged_ms) | filters


@lru_cache
def _utc(at_ms: int) -> str:
    return f"{to_datetime(at_ms):%Y-%m-%dT%H:%M:%SZ}"


@lru_cache
def _custom(name: str) -> str:
    return f"x_{name.title().replace('_', '')}"


def _filters(period: LedgerPeriod) -> dict[str, object]:
    return {_custom(name): value for name, value in filter_cells(period).items()}


def _trimmed(number: Decimal) -> Decimal:
    """With at least two decimals, since readers take a column of whole numbers for integers."""
    return number.quantize(_CENT) if number == number.quantize(_CENT) else number.normalize()


def _row(
    cluster: str,
    account: Account,
    same: list[Charge],
    billed_ms: tuple[int, int],
    charged_ms: tuple[int, int],
) -> dict[str, object]:
    kind, cost, model = same[0], add_up(same), account.model or "GPU"
    hours = _trimmed((Decimal(sum(each.gpu_ms for each in same)) / HOUR_MS).quantize(_QUANTITY_STEP))
    price, listed = _trimmed(kind.rate.usd_per_hour), _DEFAULTS.rate(account.model)
    list_price = _trimmed(listed.usd_per_hour) if listed.priced and kind.currency == "USD" else price
    billed = _trimmed(price * hours)
    adjusts = f", adjustment for {kind.for_month}" if kind.for_month else ""
    return {
        **dict.fromkeys(("BilledCost", "EffectiveCost", "ContractedCost"), billed),
        "ListCost": _trimmed(list_price * hours),
        "BillingCurrency": kind.currency,
        **dict.fromkeys(("BillingAccountId", "BillingAccountName"), account.project or cluster),
        **dict.fromkeys(("SubAccountId", "SubAccountName"), account.team),
        "BillingPeriodStart": _utc(billed_ms[0]),
        "ChargePeriodStart": _utc(charged_ms[0]),
        "BillingPeriodEnd": _utc(billed_ms[1]),
        "ChargePeriodEnd": _utc(charged_ms[1]),
        "ChargeCategory": "Usage",
        "ChargeClass": "Correction" if kind.for_month else "",
        "ChargeDescription": f"{model}, {kind.state}{adjusts}",
        "ChargeFrequency": "Usage-Based",
        "PricingCategory": _PRICING.get(account.capacity, "Standard"),
        **dict.fromkeys(("PricingQuantity", "ConsumedQuantity"), hours),
        **dict.fromkeys(("PricingUnit", "ConsumedUnit"), "GPU-Hours"),
        "ListUnitPrice": list_price,
        "ContractedUnitPrice": price,
        "ServiceCategory": "Compute",
        **dict.fromkeys(("ServiceName", "ProviderName", "PublisherName", "InvoiceIssuerName"), _SERVICE),
        "x_Cluster": cluster,
        **{_custom(name): value for name, value in account._asdict().items()},
        "x_State": kind.state,
        "x_Source": cost.source,
        "x_CorrectsMonth": kind.for_month,
        "x_EnergyKwh": cost.energy_kwh,
        "ServiceSubcategory": "Other (Compute)",
        "SkuId": model,
        "SkuPriceId": f"{model}/{account.capacity or 'on_demand'}/{price:f} {kind.currency}",
        "SkuMeter": "GPU time",
        "PricingCurrency": kind.currency,
        "PricingCurrencyContractedUnitPrice": price,
        "PricingCurrencyListUnitPrice": list_price,
        "PricingCurrencyEffectiveCost": billed,
        # Null, since no invoice or discount stands behind a row.
        **dict.fromkeys(("InvoiceId", "SkuPriceDetails", "CommitmentDiscountStatus"), ""),
    }
