"""Reads the ledger for planning: each pool's hours, and each workload's days."""

from collections import defaultdict
from datetime import date, datetime
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Connection, case, cast, func, select

from schemas.clock import to_datetime, to_ms
from schemas.ledger import LEDGER_STATES
from sinks.database import tables

# Less is a lost sample or a collector's restart, and not worth reading the whole ledger for.
_NOTABLE_SHARE = 0.01


class PoolHour(NamedTuple):
    hour_ms: int
    busy_ms: int
    idle_ms: int
    unmeasured_ms: int
    unallocated_ms: int
    unavailable_ms: int
    # The part of `unmeasured_ms` that is known to have been allocated to a workload.
    unmeasured_held_ms: int = 0


class WorkloadDay(NamedTuple):
    namespace: str
    workload: str
    model: str
    pool: str
    capacity: str
    day: date
    gpu_ms: int


def _total(gpu_ms: ColumnElement[Any]) -> ColumnElement[int]:
    return cast(func.sum(gpu_ms), BigInteger)


def last_booked_hour_ms(connection: Connection, cluster: str) -> int | None:
    row = tables.ledger_pools.c
    query = select(row.hour).where(row.cluster == cluster, row.for_month == "")
    hour = connection.scalar(query.order_by(row.hour.desc()).limit(1))
    return to_ms(hour) if hour else None


def read_pool_hours(
    connection: Connection, cluster: str, since_ms: int, until_ms: int
) -> dict[tuple[str, str], list[PoolHour]]:
    """By pool and model. A correction that was posted to a later month is not of the hour that it is in."""
    row = tables.ledger_pools.c
    sums = (_total(case((row.state == state, row.gpu_ms), else_=0)) for state in LEDGER_STATES)
    query = (
        select(row.pool, row.model, row.hour, *sums)
        .where(row.cluster == cluster, row.for_month == "")
        .where(row.hour >= to_datetime(since_ms), row.hour < to_datetime(until_ms))
        .group_by(row.pool, row.model, row.hour)
    )
    found = {
        (pool, model, hour): PoolHour(to_ms(hour), *by_state)
        for pool, model, hour, *by_state in connection.execute(query).all()
    }
    unclear = {key[2] for key, own in found.items() if own.unmeasured_ms > _NOTABLE_SHARE * sum(own[1:])}
    held_ms = _unmeasured_but_held_ms(connection, cluster, sorted(unclear)) if unclear else {}
    pools = defaultdict(list)
    for key, own in found.items():
        pools[key[:2]].append(own._replace(unmeasured_held_ms=held_ms[key]) if key in held_ms else own)
    return pools


def _unmeasured_but_held_ms(
    connection: Connection, cluster: str, hours: list[datetime]
) -> dict[tuple[str, str, datetime], int]:
    """Some MIG GPUs never report their utilisation, so all their allocated time is booked as unmeasured."""
    row = tables.ledger.c
    query = (
        select(row.pool, row.model, row.hour, _total(row.gpu_ms))
        .where(row.hour.in_(hours), row.cluster == cluster, row.for_month == "", row.state == "unmeasured")
        .where((row.workload != "") | (row.namespace != "") | (row.user_name != ""))
        .group_by(row.pool, row.model, row.hour)
    )
    return {(pool, model, hour): gpu_ms for pool, model, hour, gpu_ms in connection.execute(query)}


def read_workload_days(connection: Connection, cluster: str, since: date) -> list[WorkloadDay]:
    row = tables.ledger_days.c
    names = [row[name] for name in WorkloadDay._fields[:-1]]
    query = select(*names, _total(row.gpu_ms)).group_by(*names)
    query = query.where(row.cluster == cluster, row.day >= since, row.workload != "", row.for_month == "")
    return [WorkloadDay._make(found) for found in connection.execute(query)]
