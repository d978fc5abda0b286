"""What all routes share: the caller's view of the fleet, paging, and answers that are structs."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.security import HTTPBearer
from msgspec import Struct

from schemas.clock import to_ms
from schemas.errors import UserError
from schemas.incidents import encode_json
from schemas.text import MAX_NAME_CHARS
from sinks.clock import wall_clock
from sinks.database.connection import Database
from sinks.ledger.prices import Prices
from warpvane.control.actions.service import Actions
from warpvane.settings.all import Settings
from warpvane.web.access import Access, Identity
from warpvane.web.views.fleet import FleetView
from warpvane.web.views.goodput import GoodputCache
from warpvane.web.views.plans import Plans
from warpvane.web.views.rankings import Rankings
from warpvane.web.views.view_cache import ViewCache

PREFIX = "/api/v1"
MAX_PAGE = 1_000
_Item = TypeVar("_Item")
_Handler = TypeVar("_Handler", bound=Callable[..., Any])

Text = Annotated[str, Query(max_length=2 * MAX_NAME_CHARS)]
MaybeText = Annotated[str | None, Query(max_length=2 * MAX_NAME_CHARS)]
Hours = Annotated[int, Query(ge=1, le=24 * 92, description="How far back from the cluster's newest data.")]
Search = Annotated[
    str, Query(max_length=200, description="Words that must all be in its names, in any case.")
]


@dataclass
class Services:
    database: Database
    settings: Settings
    prices: Prices
    access: Access
    view_cache: ViewCache
    plans: Plans
    goodput: GoodputCache
    simulated: bool
    actions: Actions
    rankings: Rankings


def _services(request: Request) -> Services:
    found: Services = request.app.state.services
    return found


Shared = Annotated[Services, Depends(_services)]


# The bearer scheme is here so that /openapi.json declares it.
def _caller(
    request: Request, shared: Shared, _: Annotated[Any, Depends(HTTPBearer(auto_error=False))]
) -> Identity:
    return shared.access.identify(request, shared.database)


Caller = Annotated[Identity, Depends(_caller)]


def _whole_view(shared: Shared, caller: Caller) -> FleetView:
    return _view(shared, caller)


def _view(shared: Shared, caller: Caller, cluster: MaybeText = None, project: MaybeText = None) -> FleetView:
    cluster_views, now_ms = shared.view_cache.cluster_views(), to_ms(wall_clock())
    return FleetView(
        shared.database, shared.prices, cluster_views, now_ms, caller.scope, cluster or None, project
    )


# Narrowed by the `cluster` and `project` parameters. `WholeView` has none, for a route about one thing.
View = Annotated[FleetView, Depends(_view)]
WholeView = Annotated[FleetView, Depends(_whole_view)]


class Page(Struct, Generic[_Item]):
    """Pass `next` or `previous` as `cursor` for that page. `total` is null where it isn't counted."""

    items: list[_Item]
    total: int | None
    next: str | None
    previous: str | None = None


@dataclass
class _Paging:
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100
    cursor: Annotated[str, Query(max_length=100, description="An earlier page's `next`.")] = ""

    @property
    def offset(self) -> int:
        if self.cursor and not (self.cursor.isascii() and self.cursor.isdigit() and len(self.cursor) < 10):
            raise UserError("cursor must be the `next` or `previous` of a page of this list")
        return int(self.cursor or 0)

    def of(self, everything: Iterable[_Item]) -> Page[_Item]:
        items = everything if isinstance(everything, Sequence) else list(everything)
        start, end = self.offset, self.offset + self.limit
        previous = str(max(start - self.limit, 0)) if start else None
        return Page(list(items[start:end]), len(items), str(end) if end < len(items) else None, previous)


Paging = Annotated[_Paging, Depends()]


def matches(search: str, *names: object) -> bool:
    text = " ".join(str(name) for name in names if name is not None).casefold() if search else ""
    return all(word in text for word in search.casefold().split())


def as_json(value: object) -> Response:
    return Response(encode_json(value), media_type="application/json")


class Routes:
    """A router whose handlers return msgspec structs, of which FastAPI knows nothing."""

    def __init__(self, tag: str) -> None:
        self.router = APIRouter(prefix=PREFIX, tags=[tag])
        # For /openapi.json, by path and method.
        self.answers: dict[tuple[str, str], Any] = {}

    def get(self, path: str) -> Callable[[_Handler], _Handler]:
        return functools.partial(self._add, "get", path)

    def post(self, path: str) -> Callable[[_Handler], _Handler]:
        return functools.partial(self._add, "post", path)

    def delete(self, path: str) -> Callable[[_Handler], _Handler]:
        return functools.partial(self._add, "delete", path)

    def _add(self, method: str, path: str, handler: _Handler) -> _Handler:
        @functools.wraps(handler)
        def endpoint(**arguments: Any) -> Response:
            answer = handler(**arguments)
            if isinstance(answer, Response):
                return answer
            encoded = as_json(answer)
            if "response" in arguments:
                encoded.raw_headers += arguments["response"].raw_headers
            return encoded

        self.answers[PREFIX + path, method] = inspect.signature(handler).return_annotation
        self.router.add_api_route(
            path, endpoint, methods=[method.upper()], response_model=None, operation_id=handler.__name__
        )
        return handler


class TextFile(Response):
    media_type = "text/plain"

    def __init__(self, text: str, name: str) -> None:
        safe_name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-120:]
        super().__init__(text, headers={"content-disposition": f'attachment; filename="{safe_name}"'})


class CsvFile(TextFile):
    media_type = "text/csv"
