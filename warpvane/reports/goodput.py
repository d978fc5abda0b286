"""A recording's goodput, in the shape that `analyze --json` prints."""

from collections import defaultdict
from collections.abc import Iterable

from schemas.goodput import MEASURES, Goodput, GoodputLine, PricedTime, RunTime, divide
from sinks.goodput.groups import Groups, report_of
from sinks.goodput.hours import price_by_hour
from sinks.ledger.entries import Pricer
from sinks.ledger.prices import Prices


class GoodputDetails(Goodput, frozen=True, kw_only=True):
    """Each list has whatever lost most first."""

    by_run: list[GoodputLine]
    by_workload: list[GoodputLine]
    by_team: list[GoodputLine]


def goodput_details(times: Iterable[RunTime], prices: Prices, cluster: str) -> GoodputDetails:
    hours = [
        (
            {"run": hour.run, **hour.account._asdict()},
            PricedTime(hour.rate, hour.currency, divide(dict(zip(MEASURES, measured, strict=True)))),
        )
        for hour, measured in price_by_hour(Pricer(prices, cluster), times).items()
    ]

    def lines(*keys: str) -> list[GoodputLine]:
        groups: Groups = defaultdict(list)
        for names, time in hours:
            groups[tuple(names[key] for key in keys)].append(time)
        return report_of(groups, keys, prices.currency).lines

    whole = report_of({(): [time for _, time in hours]}, (), prices.currency)
    return GoodputDetails(
        by_run=lines("namespace", "workload", "run"),
        by_workload=lines("namespace", "workload"),
        by_team=lines("team"),
        **whole.totals(),
    )
