"""A period's costliest incidents, and how soon its alerts were acknowledged and ended."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, or_, select

from schemas.incidents import DRILL_SUFFIX, NOTICE_KINDS, REPAIR_ACTOR, WATCHDOG_KINDS, PricedIncident
from sinks.database import tables
from sinks.incidents.losses import loss_between
from sinks.incidents.rows import read_incidents
from warpvane.reliability.models import Durations
from warpvane.reports.fleet.models import CostlyIncident, Response

MOST_INCIDENTS = 5
_BATCH = 50
_row = tables.incidents.c

# Whether an incident is to be shown. None shows all, without reading each.
ShowsIncident = Callable[[PricedIncident], bool] | None


def _of_the_fleet(cluster: str | None) -> list[ColumnElement[bool]]:
    return [
        _row.caused_by.is_(None),
        _row.kind.not_in(WATCHDOG_KINDS + NOTICE_KINDS),
        ~_row.subject.endswith(DRILL_SUFFIX),
        *[_row.cluster == cluster] * bool(cluster),
    ]


def _in_turn(connection: Connection, ids: Iterable[str]) -> Iterator[PricedIncident]:
    left = iter(ids)
    while batch := list(islice(left, _BATCH)):
        found = read_incidents(connection, batch)
        yield from (found[id].shown for id in batch if id in found)


def costliest(
    connection: Connection,
    period: tuple[datetime, datetime],
    cluster: str | None,
    shows: ShowsIncident,
    currencies: list[str],
) -> list[CostlyIncident]:
    """The first few in each currency, since amounts in two can't be ranked together."""
    since, until = period
    query = select(_row.wasted_usd, _row.id).where(
        *_of_the_fleet(cluster),
        _row.started_at < until,
        or_(_row.resolved_at.is_(None), _row.resolved_at > since),
    )
    found: dict[str, list[CostlyIncident]] = {code: [] for code in currencies}
    # SQLite holds money as text, and would put 9 above 100.
    ids = [id for amount, id in sorted(map(tuple, connection.execute(query)), reverse=True) if amount]
    for each in _in_turn(connection, ids):
        # No part of a loss is more than the whole, so none of the rest can get in.
        if all(len(o) == MOST_INCIDENTS and o[-1].lost_usd >= each.wasted_usd for o in found.values()):
            break
        if (lost := loss_between(each, since, until)) and (shows is None or shows(each)):
            same = {
                name: getattr(each, name) for name in CostlyIncident.__struct_fields__ if name != "lost_usd"
            }
            named: dict[str, Any] = {"workload": each.job, "team": each.team or "", "lost_usd": lost}
            own = [*found.get(each.currency, ()), CostlyIncident(**same | named)]
            found[each.currency] = sorted(own, key=lambda o: -o.lost_usd)[:MOST_INCIDENTS]
    return [each for own in found.values() for each in own]


def response_times(
    connection: Connection, period: tuple[datetime, datetime], cluster: str | None, shows: ShowsIncident
) -> Response:
    """Resolving an open alert or calling it false answers it as well as acknowledging does."""
    since, until = period
    alerted = (
        *_of_the_fleet(cluster),
        or_(_row.resolved_at.is_(None), _row.resolved_at >= since),
        _row.alerted_at >= since,
        _row.alerted_at < until,
        _row.quieted_by.is_(None),
    )
    alerts = connection.execute(select(_row.id, _row.alerted_at, _row.resolved_at).where(*alerted)).all()
    if shows:
        shown = {each.id for each in _in_turn(connection, (each.id for each in alerts)) if shows(each)}
        alerts = [each for each in alerts if each.id in shown]
    outbox = tables.outbox.c
    first_actions = (
        select(outbox.incident_id, func.min(outbox.changed_at))
        .join(tables.incidents, _row.id == outbox.incident_id)
        .where(outbox.handled.is_not(None), outbox.changed_at >= since, outbox.changed_at < until)
        .where(outbox.changed_at >= _row.alerted_at, ~_by_automation())
        .group_by(outbox.incident_id)
    )
    answered_at = dict(connection.execute(first_actions).all())
    lengths_s = defaultdict(list)
    for id, alerted_at, resolved_at in alerts:
        if id in answered_at and answered_at[id] <= (resolved_at or until):
            lengths_s["answer"].append((answered_at[id] - alerted_at).total_seconds())
        if resolved_at and resolved_at < until:
            lengths_s["end"].append(max((resolved_at - alerted_at).total_seconds(), 0))
    return Response(
        alerts=len(alerts),
        still_open=len(alerts) - len(lengths_s["end"]),
        to_acknowledge=Durations.of(lengths_s["answer"]),
        to_resolve=Durations.of(lengths_s["end"]),
    )


def _by_automation() -> ColumnElement[bool]:
    return tables.outbox.c.event.contains(f'"by":"{REPAIR_ACTOR}"')
