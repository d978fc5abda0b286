"""Writes and reads each cluster's current GPU usage."""

from collections.abc import Iterator
from datetime import timedelta
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import cramjam
import msgspec
import numpy as np
from sqlalchemy import Connection, Row, bindparam, delete, func, select

from schemas.clock import to_datetime, to_ms
from schemas.events import Process, Slice
from schemas.usage import (
    NO_TENTHS,
    USAGE_MINUTES,
    FleetUsage,
    GpuEntry,
    GpuUsage,
    PackedUsage,
    SliceTenths,
    SliceUsage,
    UsageColumns,
)
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database

# A larger cluster's row would be much of the WAL, and is outdated after a minute. So it is logged
# only now and then, for a replica to read, and for the minute after a crash or a failover.
ALWAYS_LOGGED_BYTES, LOGGED_EVERY = 50_000, timedelta(minutes=30)
_LOGGED_AS_OF = select(tables.fleet_use.c.as_of).where(tables.fleet_use.c.cluster == bindparam("cluster"))
_DELETE_LATEST = delete(tables.fleet_use_latest).filter_by(cluster=bindparam("cluster"))

_PERCENT_OF_TENTHS = np.array([*(tenths / 10 for tenths in range(NO_TENTHS)), None], object)
_percent = _PERCENT_OF_TENTHS.tolist().__getitem__
_Part = TypeVar("_Part", Slice, Process)
_gpu_of = attrgetter("gpu")
_decode_entries = msgspec.msgpack.Decoder(tuple[str, tuple[GpuEntry, ...]]).decode


def write_usage(database: Database, connection: Connection, cluster: str, usage: PackedUsage | None) -> None:
    if not usage:
        return
    table, as_of = tables.fleet_use, to_datetime(usage.at_ms)
    if not database.is_sqlite and len(usage.columns) > ALWAYS_LOGGED_BYTES:
        logged_as_of = connection.scalar(_LOGGED_AS_OF, {"cluster": cluster})
        if logged_as_of and logged_as_of <= as_of < logged_as_of + LOGGED_EVERY:
            table = tables.fleet_use_latest
    if table is tables.fleet_use:
        connection.execute(_DELETE_LATEST, {"cluster": cluster})
    row = {"cluster": cluster, "as_of": as_of, "stored_at": wall_clock(), "packed": usage.columns}
    database.upsert(connection, table, [row])


def _stored_row(database: Database, cluster: str) -> Row[Any] | None:
    with database.transaction(write=False) as connection:
        # A replica refuses to read an unlogged table.
        has_latest = not (database.is_sqlite or connection.scalar(select(func.pg_is_in_recovery())))
        for table in (tables.fleet_use_latest, tables.fleet_use) if has_latest else (tables.fleet_use,):
            if row := connection.execute(select(table).where(table.c.cluster == cluster)).first():
                return row
    return None


def read_usage(database: Database, cluster: str) -> FleetUsage | None:
    """None if no worker has stored it yet, or one of another version did. It may be of any age."""
    row = _stored_row(database, cluster)
    if row is None:
        return None
    try:
        # Raw entries point into what is decoded, and with cramjam's own buffer that crashes the interpreter.
        columns = msgspec.msgpack.decode(bytes(cramjam.zstd.decompress(row.packed)), type=UsageColumns)
        gpus = tuple(_gpus(columns))
    except (cramjam.DecompressionError, msgspec.DecodeError):
        return None
    metrics = {node: own for own, nodes in columns.nodes_by_metrics for node in nodes}
    return FleetUsage(cluster, to_ms(row.as_of), to_ms(row.stored_at), columns.minutes_end_ms, gpus, metrics)


def _gpus(columns: UsageColumns) -> Iterator[GpuUsage]:
    total_mib = _readings(columns.memory_total_mib)
    # In the order of `GpuUsage`'s fields.
    measures = list(
        zip(
            map(bool, columns.allocations_known),
            *map(_times, (columns.held_since_ms, columns.heard_ms, columns.measured_ms)),
            *map(_minutes, (columns.utilization_tenths, columns.sm_activity_tenths)),
            _times(columns.idle_since_ms),
            *map(_readings, (columns.memory_used_mib, columns.temperature_c, columns.power_w)),
            strict=True,
        )
    )
    limits = list(zip(_readings(columns.sm_clock_mhz), _readings(columns.power_limit_w), strict=True))
    for node, entries in sorted(map(_decode_entries, columns.entries_by_node), key=itemgetter(0)):
        slices, processes = _by_gpu(columns.slices.get(node, ())), _by_gpu(columns.processes.get(node, ()))
        for entry in entries:
            own = slices.get(entry.id, ())
            # Without slices to go by, only the node's labels say that its GPUs are sliced.
            sliced = bool(own if slices else columns.sliced[entry.slot])
            fixed = (
                node,
                entry.id,
                entry.index,
                entry.model,
                entry.nvlink_domain,
                total_mib[entry.slot],
                sliced,
            )
            slice_usage = _slice_usage(own, columns.slice_tenths.get(entry.slot, [])) if own else ()
            rest = own, entry.pool, entry.capacity, slice_usage, processes.get(entry.id, ())
            yield GpuUsage(*fixed, entry.allocations, *measures[entry.slot], *rest, *limits[entry.slot])  # type: ignore[call-arg]


def _by_gpu(parts: tuple[_Part, ...]) -> dict[str, tuple[_Part, ...]]:
    return {gpu: tuple(own) for gpu, own in groupby(sorted(parts, key=_gpu_of), _gpu_of)} if parts else {}


def _slice_usage(slices: tuple[Slice, ...], stored: list[SliceTenths]) -> tuple[SliceUsage, ...]:
    known = {
        each.instance: SliceUsage(
            each.instance, tuple(map(_percent, each.activity_tenths)), each.idle_since_ms
        )
        for each in stored
    }
    return tuple(known.get(each.instance) or SliceUsage(each.instance) for each in slices)


def _minutes(packed: bytes) -> Iterator[Any]:
    by_minute = _PERCENT_OF_TENTHS[np.frombuffer(packed, "<u2").reshape(-1, USAGE_MINUTES).T]
    return zip(*by_minute.tolist(), strict=True)


def _times(packed: bytes) -> Any:
    times_ms = np.frombuffer(packed, "<i8")
    return np.where(times_ms < 0, np.array(None), times_ms).tolist()


def _readings(packed: bytes) -> Any:
    values = np.frombuffer(packed, "<f4").astype(float).round(1)
    return np.where(np.isnan(values), np.array(None), values).tolist()
