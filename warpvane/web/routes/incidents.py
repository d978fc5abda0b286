"""Incidents, and what people do about them."""

import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Literal

from fastapi import Path, Query
from msgspec import Struct
from msgspec.structs import asdict, replace
from pydantic import BaseModel, Field

from schemas.clock import HOUR_MS, MAX_TIME_MS, to_datetime
from schemas.errors import UserError
from schemas.incidents import Action, Blame, PricedIncident, Severity
from schemas.text import MAX_NOTE_CHARS, one_line
from sinks.alerts.handling import handle
from sinks.alerts.silences import Silence, add_silence, end_silence, find_silences
from sinks.channels.next_step import next_step
from sinks.clock import wall_clock
from sinks.history import find_history
from sinks.incident_search import Sought, find_incident, search_incidents
from sinks.matching import Matcher, as_tuple
from warpvane.explanation import Explanation, explain
from warpvane.links import runbooks_on_dashboard
from warpvane.views.fleet import FleetView, NotFoundError
from warpvane.web.api import Caller, MaybeText, Page, Paging, Routes, Search, Shared, View, WholeView

routes = Routes("incidents")
Id = Annotated[str, Path(max_length=64)]
Note = Annotated[str, Field(max_length=MAX_NOTE_CHARS)]
_MICROSECOND = timedelta(microseconds=1)
# To fill a page from which hidden incidents were taken. After that it is left short.
_MOST_SEARCHES = 20


class IncidentDetail(Explanation, kw_only=True):
    # The first thing to run, and where.
    command: str
    command_node: str | None
    project: str
    may_operate: bool
    # Whether the caller may silence its whole node or workload.
    may_silence_widely: bool


class Decision(BaseModel, extra="forbid"):
    action: Action
    note: Note = ""


class NewSilence(BaseModel, extra="forbid"):
    covers: Literal["incident", "node", "workload"] = "incident"
    minutes: Annotated[int, Field(ge=1, le=90 * 24 * 60)] = 120
    reason: Note = ""


class Decided(Struct):
    incident: PricedIncident
    changed: bool


@routes.get("/incidents")
def list_incidents(
    view: View,
    paging: Paging,
    state: Literal["open", "resolved"] | None = None,
    severity: Annotated[Severity | None, Query(description="At least this.")] = None,
    kind: MaybeText = None,
    namespace: MaybeText = None,
    workload: MaybeText = None,
    team: MaybeText = None,
    blame: Blame | None = None,
    node: Annotated[str | None, Query(max_length=253, description="One of whose GPUs it blames.")] = None,
    hours: Annotated[int | None, Query(ge=1, le=24 * 3660, description="Opened in the last so many.")] = None,
    symptoms: Annotated[bool, Query(description="Also those that another incident explains.")] = True,
    q: Search = "",
) -> Page[PricedIncident]:
    """The newest first. Evidence is left to each one's own route."""
    since = to_datetime(view.now_ms - hours * HOUR_MS) if hours else None
    names = kind, view.cluster, namespace, workload, team, blame, node
    # To a project, a symptom is one only if its cause can be seen too.
    sought = Sought(state, severity, *names, since, symptoms or view.scope is not None, q, view.pool_names())
    after = None
    if paging.cursor:
        if not (given := re.fullmatch(r"([0-9]{1,16})-([0-9a-f]+)", paging.cursor)):
            raise UserError("cursor must be the `next` of a page of incidents")
        after = to_datetime(0) + min(int(given[1]), MAX_TIME_MS * 1000) * _MICROSECOND, given[2]
    shown: list[PricedIncident] = []
    for _ in range(_MOST_SEARCHES):
        wanted = paging.limit - len(shown)
        found = search_incidents(view.database, sought, after, wanted + 1)
        shown += (each for each in view.among(found[:wanted]) if symptoms or each.caused_by is None)
        after = (found[wanted - 1].opened_at, found[wanted - 1].id) if len(found) > wanted else None
        if after is None or len(shown) == paging.limit:
            break
    cursor = f"{(after[0] - to_datetime(0)) // _MICROSECOND}-{after[1]}" if after else None
    return Page([replace(each, evidence=()) for each in shown], None, cursor)


def _visible(view: FleetView, id: str) -> PricedIncident:
    if (found := find_incident(view.database, id)) and view.shows_incident(found):
        return found
    raise NotFoundError("there is no such incident")


def _project(view: FleetView, incident: PricedIncident) -> str:
    return view.project_of(incident.cluster, incident.pool)


@routes.get("/incidents/{id}")
def get_incident(id: Id, view: WholeView, shared: Shared, caller: Caller) -> IncidentDetail:
    """One incident with its evidence, timeline, cause, symptoms and silences."""
    incident = _visible(view, id)
    history = find_history(view.database, incident.id)
    history = history._replace(
        incident=view.redacted(history.incident),
        revisions=[each._replace(incident=view.redacted(each.incident)) for each in history.revisions],
        cause=view.redacted(history.cause) if history.cause and view.shows_incident(history.cause) else None,
        symptoms=[replace(view.redacted(o), evidence=()) for o in history.symptoms if view.shows_incident(o)],
    )
    told = explain(history, runbooks_on_dashboard(shared.settings), list(_silences(view, ended_too=True)))
    step, project = next_step(incident), _project(view, incident)
    return IncidentDetail(
        **asdict(told),
        command=step.command,
        command_node=step.node,
        project=project,
        may_operate=caller.may_operate(project),
        may_silence_widely=caller.operates is None,
    )


@routes.post("/incidents/{id}/handling")
def handle_incident(id: Id, body: Decision, view: WholeView, caller: Caller) -> Decided:
    """Acknowledge it, resolve it, or call it false. Needs the operator role."""
    caller.must_operate(_project(view, incident := _visible(view, id)))
    ((handled, changed),) = handle(
        view.database, [incident.id], body.action, caller.name, one_line(body.note)
    )
    return Decided(view.redacted(handled), changed)


def _literally(*names: str) -> tuple[str, ...]:
    """A silence's names are patterns, and a workload may be called `*`."""
    return tuple(re.sub(r"([*?\[])", r"[\1]", name) for name in names)


@routes.post("/incidents/{id}/silences")
def silence_incident(id: Id, body: NewSilence, view: WholeView, caller: Caller) -> Silence:
    """Keep it from people for a while. Only an operator of all projects may cover its node or workload."""
    incident, matcher = _visible(view, id), Matcher(id=id)
    # Those could reach into another project.
    caller.must_operate(_project(view, incident) if body.covers == "incident" else "")
    if body.covers != "incident":
        if not (names := incident.nodes if body.covers == "node" else (incident.job,) * bool(incident.job)):
            raise UserError(f"this incident has no {body.covers}")
        wider = {"cluster": _literally(incident.cluster), body.covers: _literally(*names)}
        matcher = Matcher(**wider)  # type: ignore[arg-type]
    now = wall_clock()
    until = now + timedelta(minutes=body.minutes)
    return add_silence(view.database, matcher, now, until, one_line(body.reason), caller.name)


def _silenced_project(view: FleetView, silence: Silence) -> str:
    """Only a silence of one incident is a project's own."""
    ids = as_tuple(silence.matcher.id)
    incident = find_incident(view.database, ids[0]) if len(ids) == 1 else None
    return _project(view, incident) if incident and view.shows_incident(incident) else ""


def _silences(view: FleetView, ended_too: bool = False) -> Iterator[Silence]:
    for each in find_silences(view.database, ended_too):
        if view.scope is None or _silenced_project(view, each):
            yield each


@routes.get("/silences")
def list_silences(view: WholeView, paging: Paging) -> Page[Silence]:
    """Those in force or yet to begin."""
    return paging.of(_silences(view))


@routes.delete("/silences/{number}")
def lift_silence(number: Annotated[int, Path(ge=1, le=2**62)], view: WholeView, caller: Caller) -> Silence:
    """End it now. Needs the operator role."""
    if not (silence := next((each for each in _silences(view) if each.id == number), None)):
        raise NotFoundError("there is no such silence; it may have ended")
    caller.must_operate(_silenced_project(view, silence))
    return end_silence(view.database, number, caller.name)
