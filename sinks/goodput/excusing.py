"""Takes the hangs and slowdowns that people have called no problem out of what was lost.

The pipeline never hears of people's marks. So a row's time moves to and from its `excused_` measures here,
by the incidents as they stand, and doing that again changes nothing.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, exists, or_, select

from schemas.clock import HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.goodput import MEASURES, SLOWDOWN_KINDS, Measure, RunTime
from schemas.incidents import AffectedWork, Incident
from sinks.database import tables
from sinks.database.account_fences import lock_accounts
from sinks.database.connection import Database, in_chunks
from sinks.goodput.hours import RunHour
from sinks.goodput.rows import add_hours, read_hours
from sinks.incidents.rows import read_stored

# A loss is booked from its onset, which may be a few windows before its incident's start.
_EARLIER_MS = 2 * MINUTE_MS
# The year 2200.
_NEVER_MS = 7_258_118_400_000
_EXCUSED: dict[Measure, Measure] = {
    "hang": "excused_hang",
    "slowdown": "excused_slowdown",
    "waiting": "excused_waiting",
}


class _Trouble(NamedTuple):
    measure: Measure
    work: tuple[Incident | AffectedWork, ...]
    start_ms: int
    end_ms: int
    is_excused: bool


def excuse_marked(database: Database, connection: Connection, incident: Incident) -> None:
    """Call when the incident's mark as a false positive has been set or taken back."""
    row = tables.incidents.c
    family = read_stored(connection, or_(row.id == incident.id, row.caused_by == incident.id))
    if own := [each.unhandled for each in family if each.shown.kind in ("hang", *SLOWDOWN_KINDS)]:
        lock_accounts(connection, incident.cluster)
        starts_ms, ends_ms = zip(*map(_span_ms, own), strict=True)
        _excuse(database, connection, incident.cluster, (min(starts_ms), max(ends_ms)))


def excuse_new(database: Database, connection: Connection, cluster: str, losses: Collection[RunTime]) -> None:
    """Call once they are written. A marked trouble may go on, and a lesson may keep the next one quiet."""
    if own := [each for each in losses if each.measure in ("hang", "slowdown")]:
        span_ms = min(each.start_ms for each in own), max(each.start_ms for each in own) + HOUR_MS
        for runs in in_chunks({each.run for each in own}):
            _excuse(database, connection, cluster, span_ms, tables.goodput_hours.c.run.in_(runs))


def _span_ms(incident: Incident) -> tuple[int, int]:
    end_ms = to_ms(incident.resolved_at) if incident.resolved_at else _NEVER_MS
    return to_ms(incident.started_at) - _EARLIER_MS, end_ms


def _excuse(
    database: Database,
    connection: Connection,
    cluster: str,
    span_ms: tuple[int, int],
    *only: ColumnElement[bool],
) -> None:
    row, start_ms, end_ms = tables.goodput_hours.c, span_ms[0] // HOUR_MS * HOUR_MS, span_ms[1]
    lost = row.hang_ms + row.slowdown_ms + row.excused_hang_ms + row.excused_slowdown_ms > 0
    if not (hours := list(read_hours(connection, cluster, (start_ms, end_ms), lost, *only))):
        return
    last_ms = max(hour.start_ms for hour, _ in hours) + HOUR_MS
    troubles, moves = list(_troubles(connection, cluster, start_ms, last_ms)), {}
    for hour, amounts in hours:
        stored = dict(zip(MEASURES, amounts, strict=True))
        whole = {measure: stored[measure] + stored[excused] for measure, excused in _EXCUSED.items()}
        wanted = {each: round(whole[each] * _excused_share(hour, each, troubles)) for each in _EXCUSED}
        # A hang in which the GPUs were idle leaves them idle. Only the time that they read as busy was work.
        wanted["waiting"] = min(wanted["hang"], whole["waiting"])
        move = dict.fromkeys(MEASURES, 0)
        for measure, excused in _EXCUSED.items():
            move[excused] = wanted[measure] - stored[excused]
            move[measure] = -move[excused]
        if any(move.values()):
            moves[hour] = list(move.values())
    add_hours(database, connection, cluster, moves)


def _troubles(connection: Connection, cluster: str, start_ms: int, end_ms: int) -> Iterator[_Trouble]:
    """Nothing unless one of them is excused, which is rare."""
    row, alert = tables.incidents.c, tables.incidents.alias("alert").c
    is_excused = or_(
        row.resolution == "false_positive",
        row.quieted_by.is_not(None),
        exists().where(
            alert.id == row.caused_by,
            or_(alert.resolution == "false_positive", alert.quieted_by.is_not(None)),
        ),
    )
    since = to_datetime(start_ms)
    near = (
        row.cluster == cluster,
        row.kind.in_(("hang", *SLOWDOWN_KINDS)),
        row.started_at < to_datetime(end_ms + _EARLIER_MS),
        # A person's closing sets `resolved_at`, though the trouble may have gone on.
        or_(row.resolved_at.is_(None), row.resolved_at >= since, row.extra_revisions > 0),
    )
    if excused := set(connection.scalars(select(row.id).where(*near, is_excused))):
        for each in (stored.unhandled for stored in read_stored(connection, *near)):
            measure: Measure = "hang" if each.kind == "hang" else "slowdown"
            yield _Trouble(measure, (each, *each.affected), *_span_ms(each), each.id in excused)


def _excused_share(hour: RunHour, measure: Measure, troubles: Iterable[_Trouble]) -> float:
    """Where true and false incidents share an hour, its loss is divided by how long each lasted in it."""
    end_ms = hour.start_ms + hour.minutes * MINUTE_MS
    within = [
        (each, length_ms)
        for each in troubles
        if each.measure == measure
        and (length_ms := min(each.end_ms, end_ms) - max(each.start_ms, hour.start_ms)) > 0
    ]
    own = [(each, ms) for each, ms in within if any(work.run == hour.run for work in each.work)]
    # A replica's workers are runs of their own, and its incident names only their leader.
    names = hour.account.namespace, hour.account.workload
    own = own or [
        (each, ms)
        for each, ms in within
        if any((work.namespace or "", work.workload) == names for work in each.work)
    ]
    return sum(ms for each, ms in own if each.is_excused) / sum(ms for _, ms in own) if own else 0
