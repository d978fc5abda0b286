"""A lesson as people read it, with what it has kept quiet and the override that would make it permanent."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct
from sqlalchemy import select

from schemas.incidents import RULE_KIND, Incident, Severity
from schemas.matching import literally
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database, in_chunks
from sinks.incidents.lessons import Lesson


class ListedLesson(Struct, frozen=True):
    id: int
    cluster: str
    kind: str
    namespace: str | None
    workload: str | None
    team: str | None
    user: str | None
    # The only pool in which it holds, if any.
    pool: str | None
    # The incident that was marked.
    incident_id: str
    # An incident stays quiet while it is within all of these.
    severity: Severity
    causes: tuple[str, ...]
    symptoms: tuple[str, ...]
    gpus: int
    blocked_gpus: int
    limits: dict[str, float]
    created_by: str
    created_at: datetime
    note: str
    ends_at: datetime
    ended_by: str | None
    in_force: bool
    # The ids of the incidents that it keeps quiet, or kept quiet to their end, the newest first.
    quieted: list[str]
    # TOML for the worker's settings.
    override: str


def list_lessons(
    database: Database, lessons: Sequence[Lesson], shows: Callable[[Incident], bool] | None = None
) -> list[ListedLesson]:
    """`shows` says which incidents the reader may know of, if not all."""
    row, now = tables.incidents.c, wall_clock()
    quieted: dict[int, list[str]] = defaultdict(list)
    with database.transaction(write=False) as connection:
        for ids in in_chunks(each.id for each in lessons):
            query = select(row.quieted_by, row.id, *[row.state] * bool(shows)).where(row.quieted_by.in_(ids))
            for found in connection.execute(query.order_by(row.opened_at.desc())):
                if shows is None or shows(msgspec.convert(found.state, Incident)):
                    quieted[found.quieted_by].append(found.id)
    return [
        ListedLesson(
            **_fields(each.incident, "cluster kind namespace workload team user"),
            **_fields(each.extent, "severity causes symptoms gpus blocked_gpus"),
            **_fields(each, "id pool created_by created_at note ends_at ended_by"),
            incident_id=each.incident.id,
            limits=each.extent.limits(),
            in_force=each.ends_at > now,
            quieted=quieted[each.id],
            override=permanent_override(each.incident),
        )
        for each in lessons
    ]


def _fields(source: Struct, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}


def permanent_override(incident: Incident) -> str:
    """It makes the trouble `info`, so that it is still shown and priced."""
    names = {name: getattr(incident, name) for name in ("cluster", "namespace", "workload", "user")}
    # A JSON string is a TOML string too, as long as no character is escaped as a surrogate pair.
    lines = [
        f"{key} = {json.dumps(literally(name), ensure_ascii=False)}" for key, name in names.items() if name
    ]
    if incident.xids:
        # The detector's own severity would cover a GPU that falls off the bus under this workload too.
        codes = sorted({each.code for each in incident.xids})
        rules = ", ".join(f'{{ code = {code}, severity = "info" }}' for code in codes)
        lines += ["# For this workload, these replace any detection.xid.rules.", f"set.xid.rules = [{rules}]"]
    else:
        lines.append(
            f'set.{incident.cause if incident.kind == RULE_KIND else incident.kind}.severity = "info"'
        )
    return "\n".join(["[[detection.overrides]]", *lines, ""])
