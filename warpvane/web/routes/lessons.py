"""What was learned from "not a problem". A lesson belongs to the project of the incident that was marked."""

from typing import Annotated

from fastapi import Path, Query
from msgspec.structs import asdict, replace

from sinks.incidents.learning import Unlearned, undo_lesson
from sinks.incidents.lessons import Lesson, find_lessons
from sinks.incidents.listed_lessons import ListedLesson, list_lessons
from sinks.incidents.search import find_incident
from warpvane.web.api import Caller, MaybeText, Page, Paging, Routes, View, WholeView
from warpvane.web.views.fleet import FleetView, NotFoundError

routes = Routes("lessons")


class ShownLesson(ListedLesson, frozen=True):
    may_undo: bool


def _visible(view: FleetView, ended_too: bool) -> list[Lesson]:
    return [each for each in find_lessons(view.database, ended_too) if view.shows_incident(each.incident)]


def _project(view: FleetView, lesson: Lesson) -> str:
    return view.project_of(lesson.incident.cluster, lesson.incident.pool)


@routes.get("/lessons")
def list_learned(
    view: View,
    paging: Paging,
    caller: Caller,
    ended: Annotated[bool, Query(description="Also those that have ended.")] = False,
    incident: Annotated[MaybeText, Query(description="Only those that it taught, or that quiet it.")] = None,
) -> Page[ShownLesson]:
    """What stays quiet, the newest first, each with the override that would make it permanent."""
    found = _visible(view, ended)[::-1]
    if incident:
        about = find_incident(view.database, incident)
        quieted_by = about.quieted_by if about and view.shows_incident(about) else None
        found = [each for each in found if incident == each.incident.id or each.id == quieted_by]
    page = paging.of(found)
    listed = list_lessons(view.database, page.items, None if view.scope is None else view.shows_incident)
    shown = [
        ShownLesson(**asdict(each), may_undo=each.in_force and caller.may_operate(_project(view, lesson)))
        for lesson, each in zip(page.items, listed, strict=True)
    ]
    return Page(shown, page.total, page.next, page.previous)


@routes.delete("/lessons/{number}")
def unlearn(number: Annotated[int, Path(ge=1, le=2**62)], view: WholeView, caller: Caller) -> Unlearned:
    """End it now, so that the open incidents that it kept quiet alert. Needs the operator role."""
    if not (lesson := next((each for each in _visible(view, True) if each.id == number), None)):
        raise NotFoundError("there is no such lesson")
    caller.must_operate(_project(view, lesson))
    outcome = undo_lesson(view.database, number, caller.name)
    alerting = (find_incident(view.database, id) for id in outcome.alerting)
    return replace(outcome, alerting=[each.id for each in alerting if each and view.shows_incident(each)])
