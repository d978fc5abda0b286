"""Pages of incidents, the newest first."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import islice
from typing import Literal, NamedTuple

import msgspec
from sqlalchemy import (
    ColumnElement,
    FromClause,
    Text,
    and_,
    case,
    cast,
    exists,
    false,
    func,
    or_,
    select,
    true,
)

from schemas.incidents import SEVERITIES, PricedIncident, Severity
from schemas.text import printable
from sinks.database import tables
from sinks.database.connection import Database
from sinks.incidents.name_search import mentions, own_nodes, read_words

_LARGEST_BATCH = 2_000
_DECODER = msgspec.json.Decoder(PricedIncident)

# What a caller may see of some incidents, with no `caused_by` where the alert is hidden from that caller.
Redactor = Callable[[Iterable[PricedIncident]], Iterable[PricedIncident]]


class Sought(NamedTuple):
    """The filters of a search. None matches anything."""

    state: Literal["open", "resolved"] | None = None
    # At least this.
    severity: Severity | None = None
    kind: str | None = None
    cluster: str | None = None
    namespace: str | None = None
    workload: str | None = None
    team: str | None = None
    blame: str | None = None
    node: str | None = None
    opened_since: datetime | None = None
    # Which to keep of the incidents that are grouped under an alert. `unlisted` keeps those whose alert
    # isn't found too, and every one that is sought by a node or by words. `none` keeps only those whose
    # alert is outside `pools`.
    grouped: Literal["all", "unlisted", "none"] = "all"
    words: str = ""
    # By cluster.
    pools: Mapping[str, Collection[str]] | None = None
    opened_before: datetime | None = None
    unresolved_at: datetime | None = None

    def conditions(self, table: FromClause) -> list[ColumnElement[bool]]:
        """Those that columns can decide."""
        row = table.c
        same = "kind", "cluster", "namespace", "workload", "team", "blame"
        found = [
            row[name] == value if value else func.coalesce(row[name], "") == ""
            for name in same
            if (value := getattr(self, name)) is not None
        ]
        if self.state:
            found.append(row.resolved_at.is_(None) if self.state == "open" else row.resolved_at.is_not(None))
        if self.severity:
            found.append(row.severity.in_([each.value for each in SEVERITIES[self.severity.rank - 1 :]]))
        if self.opened_since:
            found.append(row.opened_at >= self.opened_since)
        if self.opened_before:
            found.append(row.opened_at < self.opened_before)
        if self.unresolved_at:
            found.append(or_(row.resolved_at.is_(None), row.resolved_at >= self.unresolved_at))
        if self.pools is not None:
            pool = func.coalesce(row.state["pool"].as_string(), "")
            own = (and_(row.cluster == name, pool.in_(pools)) for name, pools in self.pools.items() if pools)
            found.append(or_(false(), *own))
        return found

    def is_folded(self) -> ColumnElement[bool]:
        """Whether a row is left to the alert that it is grouped under."""
        caused_by = tables.incidents.c.caused_by
        if self.grouped == "none" and self.pools is None:
            return caused_by.is_not(None)
        is_by_name = self.node is not None or self.words.strip()
        if self.grouped == "all" or (self.grouped == "unlisted" and is_by_name):
            return false()
        alert = tables.incidents.alias("alert")
        folding = Sought(pools=self.pools) if self.grouped == "none" else self
        return exists().where(alert.c.id == caused_by, *folding.conditions(alert))


def search_incidents(
    database: Database,
    sought: Sought,
    limit: int | None = None,
    after: tuple[datetime, str] | None = None,
    screen: Redactor | None = None,
) -> list[PricedIncident]:
    """`after` is the last one's `opened_at` and id, so that new incidents don't shift a later page.

    Incidents are matched as `screen` leaves them, and returned whole.
    """
    with database.transaction(write=False) as connection:
        words = read_words(connection, printable(" ".join(sought.words.split())))
    conditions = sought.conditions(tables.incidents)
    prefilter = and_(true(), mentions(sought.node or ""), *(word.prefilter() for word in words))
    if screen is None:
        conditions.append(~sought.is_folded())
    rows = _newest_first(database, conditions, prefilter, sought.is_folded(), after, limit or _LARGEST_BATCH)
    # Names are matched last, so that a search can't reveal what is hidden from the caller.
    found = (
        stored
        for stored, is_folded in rows
        for each in (screen([stored]) if screen else [stored])
        if not (is_folded and each.caused_by)
        and (sought.node is None or sought.node in own_nodes(each))
        and all(word.matches(each) for word in words)
    )
    return list(islice(found, limit))


def _newest_first(
    database: Database,
    conditions: list[ColumnElement[bool]],
    prefilter: ColumnElement[bool],
    is_folded: ColumnElement[bool],
    after: tuple[datetime, str] | None,
    batch: int,
) -> Iterator[tuple[PricedIncident, bool]]:
    row = tables.incidents.c
    # As a condition, the prefilter would have Postgres read the whole table again for every batch.
    columns = row.opened_at, row.id, case((prefilter, cast(row.state, Text))), is_folded
    query = select(*columns).where(*conditions).order_by(row.opened_at.desc(), row.id.desc())
    while True:
        older = [row.opened_at <= after[0], or_(row.opened_at < after[0], row.id < after[1])] if after else []
        with database.transaction(write=False) as connection:
            rows = connection.execute(query.where(*older).limit(batch)).all()
        for opened_at, id, state, folded in rows:
            after = opened_at, id
            if state:
                yield _DECODER.decode(state), folded
        if len(rows) < batch:
            return
        batch = min(4 * batch, _LARGEST_BATCH)


def find_incident(database: Database, id: str) -> PricedIncident | None:
    row = tables.incidents.c
    with database.transaction(write=False) as connection:
        state = connection.scalar(select(row.state).where(row.id == id))
    return msgspec.convert(state, PricedIncident) if state else None
