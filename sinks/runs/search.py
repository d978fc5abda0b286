"""Finds runs by their workload, or by any name that a person knows them by."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, func, or_, select

from sinks.database import tables

_row, _name = tables.run_attempts.c, tables.attempt_names.c
_MOST_SUGGESTED_FROM = 5_000


class WorkloadKey(NamedTuple):
    cluster: str
    namespace: str
    workload: str

    @property
    def condition(self) -> ColumnElement[bool]:
        return and_(
            _row.workload == self.workload, _row.cluster == self.cluster, _row.namespace == self.namespace
        )


def in_pools(pools: Collection[str]) -> ColumnElement[bool]:
    return func.coalesce(_row.attempt["pool"].as_string(), "").in_(pools)


def latest_runs(connection: Connection, *conditions: ColumnElement[bool], most: int) -> list[str]:
    """Those with an attempt that meets the conditions, the last to start first."""
    # Schedulers give whole seconds. Of two runs in one second, the one that failed has led to the other.
    ties = _row.ended_at.desc().nulls_first(), _row.outcome == "failed", _row.id
    query = select(_row.run).where(*conditions).order_by(_row.started_at.desc(), *ties)
    # Grouping would read every attempt of a workload that has millions.
    runs = list(dict.fromkeys(connection.scalars(query.limit(10 * most))))
    return runs[:most]


def workloads_named(
    connection: Connection, name: str, cluster: str | None
) -> dict[WorkloadKey, ColumnElement[bool]]:
    """Each workload that the name fits, with the condition that picks the attempts that are meant."""
    namespace, _, rest = name.partition("/")

    def listed_as(own: str) -> ColumnElement[bool]:
        return _row.id.in_(select(_name.attempt_id).where(_name.field.in_(("pod", "job")), _name.name == own))

    ways = [_row.run.in_((name, f"slurm/{name}")), listed_as(name), _row.workload == name]
    if rest:
        ways += [and_(_row.namespace == namespace, each) for each in (listed_as(rest), _row.workload == rest)]
    keys = select(_row.cluster, _row.namespace, _row.workload).distinct()
    keys = keys.where(*[_row.cluster == cluster] if cluster else [])
    found: dict[WorkloadKey, list[ColumnElement[bool]]] = {}
    for way in ways:
        for key in connection.execute(keys.where(way)):
            found.setdefault(WorkloadKey(*key), []).append(way)
    return {key: and_(key.condition, or_(*own)) for key, own in sorted(found.items())}


def recent_workloads(connection: Connection, cluster: str | None) -> list[WorkloadKey]:
    """The last to start a run comes first."""
    query = select(_row.started_at, _row.cluster, _row.namespace, _row.workload).where(_row.workload != "")
    query = query.where(*[_row.cluster == cluster] if cluster else []).order_by(_row.stored_at.desc())
    rows = sorted(connection.execute(query.limit(_MOST_SUGGESTED_FROM)), reverse=True)
    return list(dict.fromkeys(WorkloadKey(*key) for _, *key in rows))
