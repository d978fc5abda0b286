"""What an hour of a GPU costs, by its model, its place and the date."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct, field
from msgspec.structs import asdict

from schemas.clock import MAX_TIME_MS, to_ms
from schemas.incidents import Incident, PricedIncident
from schemas.ledger import SLICE_MS, Capacity, Rate, round_usd
from schemas.matching import is_among
from sinks.ledger.billing import MAX_RULES, BillingSettings

# AWS on-demand in us-east-1: each model's cheapest instance, over its number of GPUs. They are from the
# price table in aws/karpenter-provider-aws.
DEFAULTS_DATE = date(2026, 7, 20)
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
    "B300": "17.802",
    "RTX PRO 6000": "3.3631",
    "GB200": "16.00",
    "GB300": "18.00",
    "MI300X": "6.00",
}
# AWS lists no on-demand price for these. The GB200's and GB300's are from a third party's survey, in which
# other clouds asked from 10.50 to 27.04 for a GB200. The MI300X's is from copies of Oracle's price list.
_OTHER_SOURCES = dict.fromkeys(("GB200", "GB300"), ("Oracle", date(2026, 10, 18)))
_OTHER_SOURCES["MI300X"] = "Oracle", date(2027, 1, 2)
ANY_MODEL = "*"
_MAX_PER_HOUR = 1_000_000
# Words that only some of NVML, GKE and the node labels put in one model's name.
_OPTIONAL_WORDS = frozenset(
    ["NVIDIA", "TESLA", "GEFORCE", "MEGA", "VWS", "SHARED", "141GB", "AMD", "INSTINCT", "OAM"]
)


class DatedRate(Struct, frozen=True):
    per_hour: Decimal
    # A TOML date or time, or one in quotes.
    start: Any = field(default=None, name="from")
    cluster: str = ""
    pool: str = ""
    model: str = ""
    capacity: Capacity | None = None

    def __post_init__(self) -> None:
        _check_price(self.model or ANY_MODEL, self.per_hour)
        if self.start_ms(UTC) % SLICE_MS:
            raise ValueError("from must be on a multiple of five minutes, as in 2026-04-22T14:35:00")

    def start_ms(self, zone: tzinfo) -> int:
        start = self.start
        if start is None:
            return 0
        with suppress(ValueError):
            start = datetime.fromisoformat(start.strip()) if isinstance(start, str) else start
        if not (isinstance(start, date) and 1972 < start.year < 2200):
            raise ValueError("from must be a date or a time, as in 2026-04-22 or 2026-04-22T14:35:00")
        moment = start if isinstance(start, datetime) else datetime.combine(start, time())
        return to_ms(moment if moment.tzinfo else moment.replace(tzinfo=zone))


class PriceSettings(Struct, frozen=True):
    usd_per_hour: dict[str, Decimal] = {}
    """[Your prices](cost.md#prices), by model."""
    fallback_usd_per_hour: Decimal = Decimal(1)
    """The price of a model that has no other."""
    currency: str = "USD"
    """The currency of all your prices."""
    rates: Annotated[tuple[DatedRate, ...], Meta(max_length=MAX_RULES)] = ()
    """[Prices from a date](cost.md#prices), by cluster, pool, model and capacity."""

    def __post_init__(self) -> None:
        for model, price in [*self.usd_per_hour.items(), ("the fallback", self.fallback_usd_per_hour)]:
            _check_price(model, price)
        if not re.fullmatch("[A-Z]{3}", self.currency):
            raise ValueError("currency must be a code of three capitals, such as USD or EUR")
        seen: dict[object, int] = {}
        for number, each in enumerate(self.rates, 1):
            what = each.start_ms(UTC), each.cluster, each.pool, _wanted_words(each.model), each.capacity
            if (first := seen.setdefault(what, number)) != number:
                raise ValueError(f"rates {first} and {number} price the same GPUs from the same time")


def _check_price(model: str, price: Decimal) -> None:
    if not (price.is_finite() and 0 <= price <= _MAX_PER_HOUR):
        raise ValueError(f"the price of {model} must be from 0 to {_MAX_PER_HOUR:,}")
    if model != ANY_MODEL and not _words(model):
        raise ValueError(f"{model!r} is not a GPU model")


def _words(model: str) -> frozenset[str]:
    """A MIG profile's memory is not the card's."""
    card = re.sub(r"[ _-]MIG[ _-].*", "", model.upper())
    return frozenset(re.findall(r"[A-Z0-9]+", re.sub(r"(\d) GB", r"\1GB", card)))


def _wanted_words(model: str) -> frozenset[str]:
    return _words(model) - _OPTIONAL_WORDS or _words(model)


def is_same_model(one: str, other: str) -> bool:
    return _wanted_words(one) == _wanted_words(other)


def doubts_about(models: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The names in a price list that won't match as they seem to, each with the reason."""
    spellings: dict[frozenset[str], str] = {}
    for model in models:
        if foreign := re.search(r"[^\W\x00-\x7f]", model):
            yield model, f"U+{ord(foreign[0]):04X} is not ASCII, and is left out when models are matched"
        if (first := spellings.setdefault(_words(model), model)) != model:
            yield model, f"is the same model as {first!r}, whose price is used; remove one"


class PriceSource(NamedTuple):
    cloud: str
    dated: date

    def __str__(self) -> str:
        return f"{self.cloud} on-demand, {self.dated}"


class Listing(NamedTuple):
    rate: DatedRate
    words: frozenset[str]
    start_ms: int
    is_default: bool = False

    @property
    def source(self) -> PriceSource | None:
        """None for a price from the settings."""
        if not self.is_default:
            return None
        return PriceSource(*_OTHER_SOURCES.get(self.rate.model, ("AWS", DEFAULTS_DATE)))

    def applies(self, words: frozenset[str], cluster: str, pool: str, capacity: str) -> bool:
        own = self.rate
        placed = is_among(cluster, [own.cluster or "*"]) and is_among(pool, [own.pool or "*"])
        return placed and self.words <= words and own.capacity in (None, capacity or "on_demand")


def _listings(rates: Iterable[DatedRate], zone: tzinfo, is_default: bool = False) -> list[Listing]:
    """The one that wins comes first."""

    def rank(each: Listing) -> tuple[int, ...]:
        own = each.rate
        named = sum(map(bool, (own.cluster, own.capacity, each.words)))
        return (
            bool(own.pool),
            named,
            bool(own.capacity),
            len(each.words),
            each.start_ms,
            len(_words(own.model)),
        )

    found = (Listing(each, _wanted_words(each.model), each.start_ms(zone), is_default) for each in rates)
    return sorted(found, key=rank, reverse=True)


def _undated(prices: dict[str, Decimal] | dict[str, str]) -> Iterator[DatedRate]:
    return (DatedRate(Decimal(price), model=model) for model, price in prices.items())


class Prices:
    def __init__(self, settings: PriceSettings, billing: BillingSettings | None = None) -> None:
        self.currency = settings.currency
        self.billing = billing or BillingSettings()
        self.fallback = Rate(round_usd(settings.fallback_usd_per_hour), priced=False)
        zone = self.billing.zone
        self.listings = [
            *_listings(settings.rates, zone),
            *_listings(_undated(settings.usd_per_hour), zone),
            # There is no exchange rate here, so the defaults serve only dollars.
            *_listings(_undated(DEFAULT_USD_PER_HOUR if self.currency == "USD" else {}), zone, True),
        ]
        self.changes_ms = sorted({0, *(each.start_ms for each in self.listings)})
        differs = {
            "prices": settings != PriceSettings(),
            "billing.timezone": self.billing.timezone != "UTC",
            "billing.unallocated": self.billing.unallocated != "apart",
        }
        self.own_settings = [name for name, is_own in differs.items() if is_own]
        self._look_up = lru_cache(10_000)(self._find)

    def rate(
        self, model: str, cluster: str = "", pool: str = "", capacity: str = "", at_ms: int | None = None
    ) -> Rate:
        """With no time, the rate of now."""
        at_ms = to_ms(datetime.now(UTC)) if at_ms is None else min(max(at_ms, 0), MAX_TIME_MS)
        since_ms = self.changes_ms[bisect_right(self.changes_ms, at_ms) - 1]
        return self._look_up(model, cluster, pool, capacity, since_ms)

    def _find(self, model: str, cluster: str, pool: str, capacity: str, at_ms: int) -> Rate:
        found = self.listing(model, cluster, pool, capacity, at_ms)
        return Rate(round_usd(found.rate.per_hour), priced=True) if found else self.fallback

    def listing(self, model: str, cluster: str, pool: str, capacity: str, at_ms: int) -> Listing | None:
        place = _words(model), cluster, pool, self.billing.capacity_of(cluster, pool) or capacity
        return next((each for each in self.listings if each.start_ms <= at_ms and each.applies(*place)), None)

    def apply(self, incident: Incident) -> PricedIncident:
        """At the rates of when it opened, so that its loss never shrinks with a price."""
        place = incident.cluster, incident.pool, incident.capacity, to_ms(incident.opened_at)
        rates = {
            model: self.rate(model, *place) for model in (*incident.lost_gpu_hours, *incident.losing_gpus)
        }

        def worth(by_model: dict[str, float]) -> Decimal:
            amounts = (Decimal(str(gpus)) * rates[model].usd_per_hour for model, gpus in by_model.items())
            return round_usd(sum(amounts, Decimal(0)))

        priced: dict[str, Any] = {
            "wasted_usd": worth(incident.lost_gpu_hours),
            "usd_per_hour": worth(incident.losing_gpus),
            "unpriced": not all(rate.priced for rate in rates.values()),
            "currency": self.currency,
        }
        return PricedIncident(**asdict(incident) | priced)


def money(amount: Decimal, currency: str) -> str:
    """
    >>> money(Decimal("-1234.5"), "USD"), money(Decimal(3), "EUR")
    ('-$1,234.50', '3.00 EUR')
    """
    return f"{'-' * (amount < 0)}${abs(amount):,.2f}" if currency == "USD" else f"{amount:,.2f} {currency}"


def moneys(by_currency: Mapping[str, Decimal]) -> str:
    """
    >>> moneys({"EUR": Decimal(3), "USD": Decimal(2)})
    '3.00 EUR and $2.00'
    """
    return " and ".join(money(amount, currency) for currency, amount in by_currency.items())


def describe_loss(incident: PricedIncident) -> str | None:
    """The loss in words, or None where nothing has been lost yet."""
    parts = []
    if incident.wasted_usd:
        so_far = " so far" if incident.resolved_at is None else ""
        parts.append(f"about {money(incident.wasted_usd, incident.currency)}{so_far}")
    if incident.usd_per_hour:
        parts.append(f"{money(incident.usd_per_hour, incident.currency)} an hour while it lasts")
    if not parts:
        return None
    return ", and ".join(parts) + (
        " (an estimate, at the fallback price)" if incident.unpriced else " (an estimate)"
    )
