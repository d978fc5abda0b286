"""What can be done to a piece of work, doing it, and the record of who did."""

from typing import Annotated

from fastapi import Depends, Query
from msgspec import Struct
from msgspec.structs import replace
from pydantic import BaseModel, Field

from schemas.text import MAX_NAME_CHARS
from sinks.database.action_log import AuditEntry, find_entries
from warpvane.control.actions.events_and_logs import DEFAULT_LINES, MAX_LINES, Log, WorkEvent
from warpvane.control.actions.offers import Action, Offer
from warpvane.control.actions.service import Request
from warpvane.control.actions.targets import Address, TargetKind, find_target
from warpvane.web.access import Identity
from warpvane.web.api import Caller, MaybeText, Page, Paging, Routes, Shared, Text, View, WholeView
from warpvane.web.views.fleet import FleetView, NotFoundError

routes = Routes("actions")
_Text = Annotated[str, Field(max_length=2 * MAX_NAME_CHARS)]


class Order(BaseModel, extra="forbid"):
    """`uid` is the one that came with the actions on offer, and `confirm` must equal `name`."""

    cluster: _Text
    kind: TargetKind
    namespace: _Text
    name: _Text
    uid: _Text
    action: Action
    value: _Text | int | None = None
    confirm: _Text = ""


class Offers(Struct):
    """Unless it is both `enabled` and `permitted`, each action is only a command to run."""

    enabled: bool
    permitted: bool
    uid: str
    owner: str
    items: list[Offer]


class WorkEvents(Struct):
    items: list[WorkEvent]


class Done(Struct):
    message: str


def _look_up(view: FleetView, caller: Identity, address: Address) -> Request:
    try:
        work = view.work(*address)
    except NotFoundError:
        return Request(caller.name, caller.may_operate(""), address, None)
    foreign = [
        each
        for each in view.cluster_view(address.cluster).work
        if each.namespace == address.namespace
        and each.state == "running"
        and not caller.may_operate(each.project)
    ]
    return Request(
        by=caller.name,
        is_operator=caller.may_operate(work.project),
        address=address,
        target=find_target(view.database, address),
        pool=work.pool or "",
        project=work.project,
        foreign_pods={each.name for each in foreign},
        foreign_workloads={each.workload for each in foreign},
    )


def _asked(
    view: WholeView, caller: Caller, cluster: Text, kind: TargetKind, namespace: Text, name: Text
) -> Request:
    return _look_up(view, caller, Address(cluster, kind, namespace, name))


Asked = Annotated[Request, Depends(_asked)]


@routes.get("/work/actions")
def list_actions(asked: Asked, view: WholeView, shared: Shared) -> Offers:
    """Each action, with its effect and its command, or why this work can't have it. It calls no cluster."""
    target, is_on = asked.found(), shared.actions.is_on(asked.address)
    offers, work = shared.actions.offers(target), view.cluster_view(asked.address.cluster).work
    ranks = {(asked.address.namespace, name) for name in target.ranks}
    if any((each.namespace, each.name) in ranks and not view.shows(each.project) for each in work):
        # The offer's text gives the size of the gang, which this person may not evict.
        withheld = {"supported": False, "why_not": "its gang spans projects", "effect": "", "command": ""}
        offers = [replace(each, **withheld) if each.action == "reclaim" else each for each in offers]
    return Offers(is_on, asked.is_operator, target.start.uid, str(target.owner), offers)


@routes.get("/work/events")
def get_work_events(asked: Asked, shared: Shared) -> WorkEvents:
    """Its newest Events and its owners'. Needs actions on and the operator role, and is audited."""
    return WorkEvents(shared.actions.events(asked))


@routes.get("/work/logs")
def get_work_log(
    asked: Asked, shared: Shared, lines: Annotated[int, Query(ge=1, le=MAX_LINES)] = DEFAULT_LINES
) -> Log:
    """The end of a pod's log. Needs actions on and the operator role, and is audited."""
    return shared.actions.log(asked, lines)


@routes.post("/work/actions")
def act_on_work(order: Order, view: WholeView, caller: Caller, shared: Shared) -> Done:
    """Change it. Needs actions on and the operator role, and is audited."""
    asked = _look_up(view, caller, Address(order.cluster, order.kind, order.namespace, order.name))
    value = "" if order.value is None else str(order.value)
    return Done(shared.actions.change(asked, order.action, order.uid, value, order.confirm))


@routes.get("/audit")
def list_audit(view: View, paging: Paging, pool: MaybeText = None) -> Page[AuditEntry]:
    """Every action that was asked for, newest first, with how it ended."""
    where = {
        "cluster": [view.cluster] if view.cluster else None,
        "pool": None if pool is None else [pool],
        "project": view.projects,
    }
    items, total = find_entries(view.database, where, paging.offset, paging.limit)
    page = paging.of(range(total))
    return Page(items, total, page.next, page.previous)
