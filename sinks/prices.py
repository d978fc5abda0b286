"""What an hour of each GPU model costs."""

import re
from decimal import Decimal
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from schemas.incidents import Incident, PricedIncident
from schemas.ledger import Rate, round_usd

# AWS on-demand in us-east-1 on 2026-07-20: each model's cheapest instance, over its number of GPUs.
DEFAULT_USD_PER_HOUR = {
    "T4": "0.526",
    "A10G": "1.006",
    "L4": "0.8048",
    "L40S": "1.861",
    "V100": "3.06",
    "V100 32GB": "3.9015",
    "A100": "2.7447",
    "A100 80GB": "3.4309",
    "H100": "6.88",
    "H200": "7.912",
    "B200": "14.2416",
}
ANY_MODEL = "*"
_MAX_USD_PER_HOUR = 1_000_000


class PriceSettings(Struct, frozen=True):
    usd_per_hour: dict[str, Decimal] = {}
    fallback_usd_per_hour: Decimal = Decimal(1)

    def __post_init__(self) -> None:
        for model, price in [*self.usd_per_hour.items(), ("the fallback", self.fallback_usd_per_hour)]:
            if not (price.is_finite() and 0 <= price <= _MAX_USD_PER_HOUR):
                raise ValueError(f"the price of {model} must be from 0 to {_MAX_USD_PER_HOUR:,}")
            if model != ANY_MODEL and not _words(model):
                raise ValueError(f"{model!r} is not a GPU model")


def _words(model: str) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Z0-9]+", re.sub(r"(\d) GB", r"\1GB", model.upper())))


class Prices:
    """A price applies to every model whose name has all its words. The user's win, then the longest."""

    def __init__(self, settings: PriceSettings) -> None:
        self._fallback = Rate(round_usd(settings.fallback_usd_per_hour), priced=False)
        self._rates: dict[str, Rate] = {}
        defaults = {name: Decimal(price) for name, price in DEFAULT_USD_PER_HOUR.items()}
        self._listed = [
            (_words(name), round_usd(price))
            for prices in (settings.usd_per_hour, defaults)
            for name, price in sorted(prices.items(), key=lambda entry: -len(_words(entry[0])))
        ]

    def rate(self, model: str) -> Rate:
        if model not in self._rates:
            words = _words(model)
            matches = (Rate(price, priced=True) for wanted, price in self._listed if wanted <= words)
            self._rates[model] = next(matches, self._fallback)
        return self._rates[model]

    def apply(self, incident: Incident) -> PricedIncident:
        models = {*incident.lost_gpu_hours, *incident.losing_gpus}
        priced: dict[str, Any] = {
            "wasted_usd": self._usd(incident.lost_gpu_hours),
            "usd_per_hour": self._usd(incident.losing_gpus),
            "unpriced": not all(self.rate(model).priced for model in models),
        }
        return PricedIncident(**asdict(incident) | priced)

    def _usd(self, by_model: dict[str, float]) -> Decimal:
        amounts = (Decimal(str(amount)) * self.rate(model).usd_per_hour for model, amount in by_model.items())
        return round_usd(sum(amounts, Decimal(0)))


def dollars(amount: Decimal) -> str:
    return f"${amount:,.2f}"


def describe_loss(incident: PricedIncident) -> str | None:
    """The loss in words, or None where nothing has been lost yet."""
    parts = []
    if incident.wasted_usd:
        parts.append(
            f"about {dollars(incident.wasted_usd)}" + (" so far" if incident.resolved_at is None else "")
        )
    if incident.usd_per_hour:
        parts.append(f"{dollars(incident.usd_per_hour)} an hour while it lasts")
    if not parts:
        return None
    return ", and ".join(parts) + (
        " (an estimate, at the fallback price)" if incident.unpriced else " (an estimate)"
    )
