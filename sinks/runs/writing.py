"""Writes attempts with their verdicts, and judges them again when a fault comes late or is dismissed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, delete, select

from schemas.clock import to_datetime
from schemas.incidents import Incident, PricedIncident
from schemas.runs import AFTER_EXIT_MS, BEFORE_EXIT_MS, Attempt, StoredAttempt, Verdict
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database, in_chunks
from sinks.incidents.dismissals import read_dismissals
from sinks.runs.reading import incidents_on, read_attempts
from sinks.runs.signs import faults_on_hardware, find_signs, strongest
from sinks.runs.verdicts import judge

_row, _name = tables.run_attempts.c, tables.attempt_names.c
# Signs that are older than an incident's latest by this much were there at its earlier changes.
_NEW_WITHIN = timedelta(hours=1)


def write_attempts(
    database: Database,
    connection: Connection,
    changed: Mapping[str, Attempt | None],
    moved: Iterable[Incident],
) -> None:
    """Call in the fenced commit, after the incidents that have `moved` are written."""
    for ids in in_chunks(id for id, attempt in changed.items() if attempt is None):
        connection.execute(delete(tables.run_attempts).where(_row.id.in_(ids)))
        connection.execute(delete(tables.attempt_names).where(_name.attempt_id.in_(ids)))
    attempts = [each for each in changed.values() if each]
    ids = [each.id for each in attempts if _needs_verdict(each)]
    ids += [id for each in moved for id in _exited_around(connection, each)]
    stored = _by_id(connection, ids)
    verdicts = _judge(
        connection, [*attempts, *(o.attempt for id, o in stored.items() if id not in changed)], stored
    )
    _write(
        database, connection, [o for o in verdicts if o.attempt.id in changed or o != stored[o.attempt.id]]
    )
    if names := [row for each in attempts for row in _names(each)]:
        database.upsert(connection, tables.attempt_names, names)


def write_past_attempts(
    database: Database,
    connection: Connection,
    changed: Mapping[str, Attempt | None],
    moved: Iterable[Incident],
) -> None:
    """Only those that have ended. The cluster's owner has its own attempt for a run that goes on."""
    ended = {
        id: attempt and replace(attempt, is_followed=False)
        for id, attempt in changed.items()
        if attempt is None or attempt.ended_ms is not None
    }
    write_attempts(database, connection, ended, moved)


def judge_again(database: Database, connection: Connection, incident: Incident) -> None:
    """Call when the incident's mark as a false positive has been set or taken back."""
    nodes = {*incident.nodes, *(each.node for each in incident.faults if each.node)}
    stored = _by_id(connection, _exited_on(connection, nodes, incident.started_at, None))
    verdicts = _judge(connection, [each.attempt for each in stored.values()], stored)
    _write(database, connection, [each for each in verdicts if each != stored[each.attempt.id]])


def _needs_verdict(attempt: Attempt) -> bool:
    return attempt.outcome not in ("running", "succeeded")


def _by_id(connection: Connection, ids: Iterable[str]) -> dict[str, StoredAttempt]:
    chunks = in_chunks(set(ids))
    return {o.attempt.id: o for chunk in chunks for o in read_attempts(connection, _row.id.in_(chunk))}


def _exited_around(connection: Connection, incident: Incident) -> list[str]:
    faults = faults_on_hardware(incident)
    times = [*(each.started_at for each in faults), *(each.last_at for each in incident.xids)]
    if not times:
        return []
    nodes = {*(each.node for each in faults if each.node), *(each.device.node for each in incident.xids)}
    first = min(at for at in times if at >= max(times) - _NEW_WITHIN)
    return _exited_on(connection, nodes, first, max(times))


def _exited_on(
    connection: Connection, nodes: Iterable[str], first: datetime, last: datetime | None
) -> list[str]:
    """The attempts for whose exits a fault between those times would count."""
    period = [_name.at >= first - timedelta(milliseconds=AFTER_EXIT_MS)]
    period += [_name.at <= last + timedelta(milliseconds=BEFORE_EXIT_MS)] if last else []
    query = select(_name.attempt_id).where(_name.field == "node", *period)
    return [id for chunk in in_chunks(nodes) for id in connection.scalars(query.where(_name.name.in_(chunk)))]


def _judge(
    connection: Connection, attempts: Sequence[Attempt], stored: Mapping[str, StoredAttempt]
) -> list[StoredAttempt]:
    on_node: dict[tuple[str, str], list[PricedIncident]] = defaultdict(list)
    if wanting := list(filter(_needs_verdict, attempts)):
        since = to_datetime(min(each.started_ms for each in wanting))
        for node, incident in incidents_on(connection, {n for each in wanting for n in each.gpus}, since):
            on_node[incident.cluster, node].append(incident)
    signs = {}
    for attempt in wanting:
        near = {each.id: each for node in attempt.gpus for each in on_node[attempt.cluster, node]}
        # An incident keeps only the first and last time of a line that repeats, so what was found stays.
        before = stored[attempt.id].verdict.signs if attempt.id in stored else ()
        kept = [each for each in before if each.kind == "xid" and each.bearing == "own"]
        signs[attempt.id] = strongest([*find_signs(attempt, list(near.values())), *kept])
    ids = (each.incident_id for own in signs.values() for each in own)
    false_ids = read_dismissals(connection, ids).false_ids
    return [
        StoredAttempt(
            attempt,
            judge(
                attempt, tuple(replace(o, is_dismissed=o.incident_id in false_ids) for o in signs[attempt.id])
            )
            if attempt.id in signs
            else Verdict(),
        )
        for attempt in attempts
    ]


def _names(attempt: Attempt) -> list[dict[str, Any]]:
    at = to_datetime(attempt.exit.at_ms if attempt.exit else attempt.started_ms)
    jobs = {attempt.batch_job, attempt.workload.rpartition("/")[2]} - {attempt.workload}
    if attempt.run.startswith("slurm/"):
        # The id of its array or its heterogeneous job.
        jobs.update(re.findall(r"^slurm/(\d+)[_+]", attempt.run))
    names = {
        "pod": list(attempt.pods),
        "job": sorted(jobs - {""}),
        "node": attempt.nodes if _needs_verdict(attempt) else [],
    }
    return [
        {"attempt_id": attempt.id, "field": field, "name": name, "at": at}
        for field, own in names.items()
        for name in own
    ]


def _write(database: Database, connection: Connection, found: Sequence[StoredAttempt]) -> None:
    now = wall_clock()
    database.upsert(
        connection, tables.run_attempts, [_as_row(each.attempt, each.verdict, now) for each in found]
    )


def _as_row(attempt: Attempt, verdict: Verdict, now: datetime) -> dict[str, Any]:
    repeated = "id", "cluster", "run", "namespace", "workload", "team", "outcome", "is_followed"
    return {name: getattr(attempt, name) for name in repeated} | {
        "gpus": min(max(attempt.gpu_count, 0), 1e9),
        "restarts": min(max(attempt.restarts, 0), 2**31 - 1),
        "queued_at": to_datetime(attempt.queued_ms) if attempt.queued_ms else None,
        "started_at": to_datetime(attempt.started_ms),
        "ended_at": None if attempt.ended_ms is None else to_datetime(attempt.ended_ms),
        "cause": verdict.cause,
        "attempt": msgspec.to_builtins(attempt),
        "verdict": msgspec.to_builtins(verdict),
        "stored_at": now,
    }
