"""Gathers the report for a period."""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace
from sqlalchemy import Connection, exists, func, select

from schemas.clock import to_datetime, to_ms
from schemas.goodput import Goodput
from schemas.text import listed
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import Scope, cluster_names
from sinks.goodput.reading import find_goodput
from sinks.ledger.calendar import Calendar
from sinks.ledger.charges import span_ms, within
from sinks.ledger.prices import Prices
from warpvane.reliability.lemons import USUAL_PERIOD, lemon_report, repair_times, shown_records
from warpvane.reliability.ranking import Ranking
from warpvane.reliability.service import Span
from warpvane.reports.fleet import wording
from warpvane.reports.fleet.incidents import ShowsIncident, costliest, response_times
from warpvane.reports.fleet.models import FleetReport
from warpvane.reports.fleet.reclaimed import find_reclaimed

WEEK = timedelta(days=7)

# Ranks the fleet's nodes over a period.
Ranker = Callable[[datetime, datetime], Ranking]


class Audience:
    """What the report's reader may see and has asked for. This one sees every project."""

    projects: frozenset[str] | None = None
    shows_incident: ShowsIncident = None

    def __init__(self, cluster: str | None = None) -> None:
        self.cluster = cluster

    def shows_pool(self, cluster: str, pool: str) -> bool:
        return self.cluster in (None, cluster)

    def shows_node(self, cluster: str, node: str) -> bool:
        return True


def make_report(
    database: Database, prices: Prices, rank: Ranker, audience: Audience, since: datetime, until: datetime
) -> FleetReport:
    """As in a cost statement, the period starts with the hour that `since` is in."""
    zone, cluster = prices.billing.zone, audience.cluster
    clusters = [cluster] if cluster else cluster_names(database)
    with database.transaction(write=False) as connection:
        since = to_datetime(span_ms(Calendar(connection, zone), Scope(cluster, since, until))[0])
        before = to_datetime(max(2 * to_ms(since) - to_ms(until), 0))
        gaps = dict(_unrecorded_until(connection, clusters, audience, before, until))
    scope = Scope(cluster, since, until)
    read = partial(find_goodput, database, projects=audience.projects, zone=zone)
    by_day = read(scope, ["day"], currency=prices.currency)
    currency, others = by_day.currency, by_day.lost_in_other_currencies
    # Rounded to the nearest hour, since goodput is stored by the hour and the last one is still filling.
    previous = (
        None if gaps else read(Scope(cluster, before + timedelta(minutes=30), since), currency=currency)
    )
    with database.transaction(write=False) as connection:
        incidents = costliest(
            connection, (since, until), cluster, audience.shows_incident, [currency, *others]
        )
        response = response_times(connection, (since, until), cluster, audience.shows_incident)
    ranking = rank(min(since, until - USUAL_PERIOD), until)
    nodes = [each.node for each in shown_records(ranking, audience.shows_pool)]
    report = FleetReport(
        **by_day.totals(),
        since=since,
        until=until,
        timezone=str(zone),
        previous=Goodput(**previous.totals()) if previous and previous.goodput is not None else None,
        days=by_day.lines,
        teams=read(scope, ["team"], currency=currency).lines,
        other_currencies_by_cause={code: read(scope, currency=code).lost_usd_by_cause for code in others},
        incidents=incidents,
        reliability=lemon_report(ranking, audience.shows_pool),
        response=response,
        repair=repair_times(nodes, Span(to_ms(since), to_ms(until))),
        reclaimed=find_reclaimed(database, scope, audience.shows_node),
        notes=[],
    )
    late = {name: at for name, at in gaps.items() if at is None or at > since}
    notes = [*_gap_notes(late), *wording.caveats(report)]
    return replace(report, headline=wording.headline(report), notes=notes)


def _unrecorded_until(
    connection: Connection, clusters: list[str], audience: Audience, since: datetime, until: datetime
) -> Iterator[tuple[str, datetime | None]]:
    """The clusters whose ledger has held time from before their goodput begins, and when that does."""
    hour, booked = tables.goodput_hours.c.hour, tables.ledger_pools
    for cluster in clusters:
        own = within(tables.goodput_hours, cluster, audience.projects, (to_ms(since), to_ms(until)))
        first = connection.scalar(select(func.min(hour)).where(*own))
        earlier = within(booked, cluster, audience.projects, (to_ms(since), to_ms(first or until)))
        if connection.scalar(select(exists().where(*earlier, booked.c.state.in_(("busy", "idle"))))):
            yield cluster, first


def _gap_notes(gaps: dict[str, datetime | None]) -> Iterator[str]:
    if missing := [name for name, first in gaps.items() if first is None]:
        yield f"No goodput is stored for {listed(missing)} in this period, so the losses there are missing."
    for name, first in gaps.items():
        if first:
            yield (f"Goodput and losses in {name} are stored only from {first:%Y-%m-%d %H:%M} UTC.")
