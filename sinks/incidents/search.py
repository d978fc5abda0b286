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
from sinks.incidents.name_search import own_nodes, read_words
from sinks.incidents.names import INDEXED_FIELDS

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
    user: str | None = None

    def indexed_names(self) -> list[tuple[str, str]]:
        """The fields and names that `incident_names` can decide, the most telling first."""
        return [(field, name) for field in INDEXED_FIELDS if (name := getattr(self, field))]

    def conditions(self, table: FromClause) -> list[ColumnElement[bool]]:
        """Those that columns can decide."""
        row = table.c
        found = [
            row[name] == value if value else func.coalesce(row[name], "") == ""
            for name in ("kind", "cluster", "namespace", "blame")
            if (value := getattr(self, name)) is not None
        ]
        work = {"workload": row.workload, "team": row.team, "user": row.state["user"].as_string()}
        found += [func.coalesce(own, "") == "" for field, own in work.items() if getattr(self, field) == ""]
        for field, name in self.indexed_names():
            named = tables.incident_names.alias().c
            found.append(
                exists().where(named.incident_id == row.id, named.field == field, named.name == name)
            )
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
    prefilter = and_(true(), *(word.prefilter() for word in words))
    if screen is None:
        conditions.append(~sought.is_folded())
    rows = _newest_first(database, sought, conditions, prefilter, after, limit or _LARGEST_BATCH)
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
    sought: Sought,
    conditions: list[ColumnElement[bool]],
    prefilter: ColumnElement[bool],
    after: tuple[datetime, str] | None,
    batch: int,
) -> Iterator[tuple[PricedIncident, bool]]:
    row = tables.incidents.c
    # As a condition, the prefilter would have Postgres read the whole table again for every batch.
    columns = row.opened_at, row.id, case((prefilter, cast(row.state, Text))), sought.is_folded()
    query, time, key = select(*columns).where(*conditions), row.opened_at, row.id
    for field, name in sought.indexed_names()[:1]:
        # That name's own rows come in order, so a page costs the same however many others there are.
        named = tables.incident_names.c
        query = query.where(named.incident_id == row.id, named.field == field, named.name == name)
        time, key = named.opened_at, named.incident_id
    query = query.order_by(time.desc(), key.desc())
    while True:
        older = [time <= after[0], or_(time < after[0], key < after[1])] if after else []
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
