"""Incidents, and what people do about them."""

import re
from datetime import datetime, timedelta
from typing import Annotated, Literal, cast

from fastapi import Path, Query
from msgspec.structs import asdict, replace
from pydantic import AwareDatetime, BaseModel, Field

from schemas.clock import HOUR_MS, MAX_TIME_MS, to_datetime
from schemas.errors import UserError
from schemas.incidents import Blame, PricedIncident, Severity
from schemas.matching import is_among, literally
from schemas.text import MAX_NAME_CHARS, MAX_NOTE_CHARS, listed, one_line
from sinks.alerts.channels.next_step import next_step
from sinks.alerts.silenced import ListedIncident, in_force, mark_silenced, marked
from sinks.alerts.silences import LONGEST, Silence, add_silence, end_silence, find_silences, silence_period
from sinks.database.queries import node_names
from sinks.incidents import handling
from sinks.incidents.matching import Matcher, names_of
from sinks.incidents.search import Sought, find_incident, search_incidents
from sinks.incidents.timeline import find_history
from warpvane.links import runbooks_on_dashboard
from warpvane.names import check_known
from warpvane.reports.explanation import Explanation, explain
from warpvane.web.api import Caller, MaybeText, Page, Paging, Routes, Search, Shared, View, WholeView
from warpvane.web.views.fleet import FleetView, NotFoundError
from warpvane.web.views.silences import ShownSilence, SilenceView

routes = Routes("incidents")
Id = Annotated[str, Path(max_length=64)]
Note = Annotated[str, Field(max_length=MAX_NOTE_CHARS)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]
Patterns = Annotated[list[Name], Field(min_length=1, max_length=1000, description="They may hold * and ?.")]
_MICROSECOND, _MINUTE = timedelta(microseconds=1), timedelta(minutes=1)


class IncidentDetail(Explanation, kw_only=True):
    # The first thing to run, and where.
    command: str
    command_node: str | None
    project: str
    may_operate: bool
    # Whether the caller may silence its whole node or workload.
    may_silence_widely: bool
    # The ids of its `silences` that the caller may end.
    may_end_silences: list[int]


class Decision(BaseModel, extra="forbid"):
    action: handling.Decision
    note: Note = ""
    revision: Annotated[
        int | None, Field(ge=1, lt=2**31, description="The one that was seen. A later fault is not covered.")
    ] = None


class _NewSilence(BaseModel, extra="forbid"):
    starts_at: Annotated[AwareDatetime | None, Field(description="Now, if left out.")] = None
    minutes: Annotated[int | None, Field(ge=1, le=LONGEST // _MINUTE, description="120, if left out.")] = None
    ends_at: Annotated[AwareDatetime | None, Field(description="In place of `minutes`.")] = None
    reason: Note = ""

    def period(self) -> tuple[datetime, datetime]:
        return silence_period(self.starts_at, self.minutes * _MINUTE if self.minutes else None, self.ends_at)


class NewSilence(_NewSilence):
    covers: Literal["incident", "node", "pool", "workload", "team", "user"] = "incident"


class NewWideSilence(_NewSilence):
    """Give at least one list. Each that is given must match."""

    nodes: Patterns = []
    pools: Patterns = []
    teams: Patterns = []
    users: Patterns = []
    cluster: Annotated[Name | None, Field(description="Needed only if several have such nodes.")] = None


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
    user: MaybeText = None,
    blame: Blame | None = None,
    node: Annotated[
        str | None, Query(max_length=253, description="One on which it has trouble of its own.")
    ] = None,
    hours: Annotated[int | None, Query(ge=1, le=24 * 3660, description="Opened in the last so many.")] = None,
    symptoms: Annotated[
        bool | Literal["unlisted"],
        Query(
            description="Also those grouped under an alert; `unlisted` only where that alert isn't listed."
        ),
    ] = True,
    q: Search = "",
) -> Page[ListedIncident]:
    """The newest first. Evidence is left to each one's own route."""
    since = to_datetime(view.now_ms - hours * HOUR_MS) if hours else None
    names = kind, view.cluster, namespace, workload, team, blame, node
    grouped = symptoms if symptoms == "unlisted" else "all" if symptoms else "none"
    sought = Sought(state, severity, *names, since, grouped, q, view.pool_names(), user=user)
    after = None
    if paging.cursor:
        if not (given := re.fullmatch(r"([0-9]{1,16})-([0-9a-f]+)", paging.cursor)):
            raise UserError("cursor must be the `next` of a page of incidents")
        after = to_datetime(0) + min(int(given[1]), MAX_TIME_MS * 1000) * _MICROSECOND, given[2]
    screen = None if view.scope is None else view.among
    found = search_incidents(view.database, sought, paging.limit + 1, after, screen)
    listed_incidents = mark_silenced(
        view.database, (replace(each, evidence=()) for each in found[: paging.limit])
    )
    shown = cast(list[ListedIncident], list(view.among(listed_incidents)))
    last = shown[-1] if len(found) > paging.limit else None
    return Page(
        shown, None, f"{(last.opened_at - to_datetime(0)) // _MICROSECOND}-{last.id}" if last else None
    )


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
    silences, seen = find_silences(view.database, ended_too=True), SilenceView(view, caller.may_operate)
    active = in_force(silences)
    history = history._replace(symptoms=[marked(each, active) for each in history.symptoms])
    url = runbooks_on_dashboard(shared.settings)
    explained = explain(history, url, silences, lambda silence: seen.as_seen(silence, [history.incident]))
    own = {each.id for each in explained.silences}
    step, project = next_step(incident), _project(view, incident)
    return IncidentDetail(
        **asdict(explained),
        command=step.command,
        command_node=step.node,
        project=project,
        may_operate=caller.may_operate(project),
        may_silence_widely=caller.operates is None,
        may_end_silences=[each.id for each in silences if each.id in own and seen.may_end(each)],
    )


@routes.post("/incidents/{id}/handling")
def handle_incident(id: Id, body: Decision, view: WholeView, caller: Caller) -> handling.Outcome:
    """Acknowledge it, resolve it, call it false, or undo that. Needs the operator role."""
    caller.must_operate(_project(view, incident := _visible(view, id)))
    (outcome,) = handling.handle(
        view.database,
        [incident.id],
        body.action,
        caller.name,
        one_line(body.note),
        body.revision,
        only_its_pool=caller.operates is not None,
    )
    return replace(outcome, incident=view.redacted(outcome.incident))


def _literally(*names: str) -> tuple[str, ...]:
    return tuple(map(literally, names))


@routes.post("/incidents/{id}/silences")
def silence_incident(id: Id, body: NewSilence, view: WholeView, caller: Caller) -> Silence:
    """Keep it from people for a while. Only an operator of all projects may cover more than it."""
    incident, matcher = _visible(view, id), Matcher(id=id)
    # Any wider silence could reach into another project.
    caller.must_operate(_project(view, incident) if body.covers == "incident" else "")
    if body.covers != "incident":
        found = (incident.job,) if body.covers == "workload" else names_of(incident, body.covers)
        if not (names := list(filter(None, found))):
            raise UserError(f"this incident has no {body.covers}")
        wider = {"cluster": _literally(incident.cluster), body.covers: _literally(*names)}
        matcher = Matcher(**wider)  # type: ignore[arg-type]
    return add_silence(view.database, matcher, *body.period(), one_line(body.reason), caller.name)


@routes.post("/silences")
def silence_nodes(body: NewWideSilence, view: WholeView, caller: Caller) -> Silence:
    """Silence nodes, pools, teams or users, now or later. Needs an operator of all projects."""
    caller.must_operate("")
    if not (body.nodes or body.pools or body.teams or body.users):
        raise UserError("name at least one node, pool, team or user")
    known = node_names(view.database)
    check_known("cluster", body.cluster, sorted(known))
    searched = {name: nodes for name, nodes in known.items() if body.cluster in (None, name)}
    # A silence of a misspelt node would let the maintenance page someone.
    for node in body.nodes:
        check_known("node", node, sorted(set().union(*searched.values())), as_pattern=True)
    clusters = sorted(name for name, nodes in searched.items() if any(is_among(o, body.nodes) for o in nodes))
    if len(clusters) > 1:
        raise UserError(f"the clusters {listed(clusters)} have such nodes; choose one")
    for pool in body.pools:
        check_known("pool", pool, sorted({each.card.name for each in view.pools}), as_pattern=True)
    matcher = Matcher(
        cluster=_literally(*clusters or filter(None, [body.cluster])),
        node=tuple(dict.fromkeys(body.nodes)),
        pool=tuple(dict.fromkeys(body.pools)),
        team=tuple(dict.fromkeys(body.teams)),
        user=tuple(dict.fromkeys(body.users)),
    )
    return add_silence(view.database, matcher, *body.period(), one_line(body.reason), caller.name)


@routes.get("/silences")
def list_silences(view: WholeView, paging: Paging, caller: Caller) -> Page[ShownSilence]:
    """Those in force or yet to begin, with the open incidents that each covers."""
    return paging.of(SilenceView(view, caller.may_operate).unended())


@routes.delete("/silences/{number}")
def lift_silence(number: Annotated[int, Path(ge=1, le=2**62)], view: WholeView, caller: Caller) -> Silence:
    """End it now. Needs the operator role."""
    seen = SilenceView(view, caller.may_operate)
    silence = next((each for each in find_silences(view.database) if each.id == number), None)
    if not (silence and seen.is_own(silence)):
        raise NotFoundError("there is no such silence that is yours to end; it may have ended")
    caller.must_operate(seen.project_of(silence))
    return end_silence(view.database, number, caller.name)
