"""Pages of incidents, the newest first."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, and_, exists, false, func, or_, select

from schemas.incidents import SEVERITIES, PricedIncident, Severity
from sinks import tables
from sinks.database import Database


class Sought(NamedTuple):
    """None is any."""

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
    with_symptoms: bool = True
    words: str = ""
    # By cluster.
    pools: Mapping[str, Collection[str]] | None = None

    def conditions(self) -> list[ColumnElement[bool]]:
        row, blamed = tables.incidents.c, tables.incident_gpus.c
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
        if self.node is not None:
            found.append(exists().where(blamed.incident_id == row.id, blamed.node == self.node))
        if self.opened_since:
            found.append(row.opened_at >= self.opened_since)
        if not self.with_symptoms:
            found.append(row.caused_by.is_(None))
        searched = row.id, row.summary, row.workload, row.team
        found += [or_(*(o.icontains(word, autoescape=True) for o in searched)) for word in self.words.split()]
        if self.pools is not None:
            pool = func.coalesce(row.state["pool"].as_string(), "")
            own = (and_(row.cluster == name, pool.in_(pools)) for name, pools in self.pools.items() if pools)
            found.append(or_(false(), *own))
        return found


def search_incidents(
    database: Database, sought: Sought, after: tuple[datetime, str] | None, limit: int
) -> list[PricedIncident]:
    """`after` is the last one's `opened_at` and id, so that new incidents don't shift a later page."""
    row, conditions = tables.incidents.c, sought.conditions()
    if after:
        conditions += [row.opened_at <= after[0], or_(row.opened_at < after[0], row.id < after[1])]
    query = select(row.state).where(*conditions).order_by(row.opened_at.desc(), row.id.desc()).limit(limit)
    with database.transaction(write=False) as connection:
        return msgspec.convert(connection.scalars(query).all(), list[PricedIncident])


def find_incident(database: Database, id: str) -> PricedIncident | None:
    row = tables.incidents.c
    with database.transaction(write=False) as connection:
        state = connection.scalar(select(row.state).where(row.id == id))
    return msgspec.convert(state, PricedIncident) if state else None
