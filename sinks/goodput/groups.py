"""The ways to group goodput, and the report that the groups add up to."""

from collections.abc import Sequence
from itertools import chain
from typing import Literal

from msgspec.structs import asdict

from schemas.goodput import GoodputLine, GoodputReport, PricedTime, add_up_goodput

Grouping = Literal[
    "day",
    "run",
    "workload",
    "team",
    "cluster",
    "project",
    "pool",
    "namespace",
    "user",
    "cost-centre",
    "model",
    "capacity",
]
# The keys of a line's group, where those aren't just the grouping. A name is unique only within the others.
_KEYS: dict[Grouping, tuple[str, ...]] = {
    "run": ("cluster", "namespace", "workload", "run"),
    "workload": ("cluster", "namespace", "workload"),
    "pool": ("cluster", "pool"),
    "cost-centre": ("cost_centre",),
}
Groups = dict[tuple[str, ...], list[PricedTime]]


def keys_of(by: Sequence[Grouping]) -> list[str]:
    return list(dict.fromkeys(key for each in by for key in _KEYS.get(each, (each,))))


def report_of(groups: Groups, keys: Sequence[str], currency: str) -> GoodputReport:
    everything = list(chain.from_iterable(groups.values()))
    codes = {each.currency for each in everything}
    currency = currency if currency in codes else min(codes, default=currency)
    lines = [
        GoodputLine(group=dict(zip(keys, group, strict=True)), **asdict(add_up_goodput(own, currency)))
        for group, own in sorted(groups.items())
        if keys
    ]
    lines.sort(key=lambda line: (line.group.get("day", ""), -line.lost_usd, -line.lost_gpu_hours))
    return GoodputReport(lines=lines, **asdict(add_up_goodput(everything, currency)))
