"""Puts the routes, the guards and the pages together."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.middleware.gzip import GZipMiddleware

from schemas.errors import UserError
from schemas.store import StoreUnavailableError
from schemas.text import printable
from sinks.database.connection import Database
from sinks.database.queries import cluster_names
from warpvane.control.actions.errors import ActionError
from warpvane.control.actions.service import Actions
from warpvane.settings.all import Settings
from warpvane.web import manual, metrics, pagerduty
from warpvane.web.access import Access, warn_of_unknown_projects
from warpvane.web.api import Services, WholeView
from warpvane.web.guards import Guards
from warpvane.web.openapi import describe
from warpvane.web.routes import (
    actions,
    cost,
    fleet,
    goodput,
    gpus,
    incidents,
    lessons,
    nodes,
    report,
    runs,
    session,
    workloads,
)
from warpvane.web.sign_in_link import SignInLink
from warpvane.web.views.fleet import NotFoundError
from warpvane.web.views.goodput import GoodputCache
from warpvane.web.views.plans import Plans
from warpvane.web.views.rankings import Rankings
from warpvane.web.views.view_cache import ViewCache

STATIC = Path(__file__).with_name("static")
_ROUTES = [
    each.routes
    for each in (
        session,
        fleet,
        workloads,
        runs,
        nodes,
        gpus,
        incidents,
        lessons,
        cost,
        goodput,
        report,
        actions,
    )
]
# The browser's router draws each of these, so they all get index.html.
_PAGES = (
    "/ /pool /incidents /incidents/{id} /nodes /node /gpus /gpu /workload /cost /goodput /capacity /audit"
    " /report"
)
_DESCRIPTION = """GPUs, work, incidents and cost. Fields and routes are added, and never taken away.

`cluster` and `project` narrow the routes that take them. Lists of the present fleet are paged by position, so
an entry can move between pages as the fleet changes. Whatever is outside a caller's projects is a 404 or an
empty answer. The answer is 503 while the database is away. Fields whose names say `usd` hold whatever
`currency` says. In these descriptions, None is JSON's null.

Beside these routes are `/metrics`, the manual under `/docs`, `/healthz`, and `/readyz`, which fails while the
database can't be reached. The last three need no sign-in. `/webhooks/pagerduty` takes PagerDuty's signature.
"""
# An upgrade must show at once, and asking whether a file has changed costs little.
_REVALIDATE = {"cache-control": "no-cache"}


class _Files(StaticFiles):
    def file_response(self, *arguments: Any, **more: Any) -> Response:
        response = super().file_response(*arguments, **more)
        response.headers.update(_REVALIDATE)
        return response


def open_services(
    database: Database, settings: Settings, simulated: bool = False, link: SignInLink | None = None
) -> Services:
    projects = sorted({rule.project for rule in settings.billing.pools if rule.project})
    warn_of_unknown_projects(settings.web, projects)
    prices, access = settings.price_list(), Access(settings.web, link, projects)
    kept = ViewCache(database, prices), Plans(database, prices), GoodputCache()
    rankings = Rankings(database, settings.detection)
    return Services(
        database, settings, prices, access, *kept, simulated, Actions(database, settings), rankings
    )


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, ActionError):
        return JSONResponse({"detail": str(error)}, error.status)
    if isinstance(error, RequestValidationError):
        # Pydantic's own answer repeats the input, which may be a token.
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][1:] or first["loc"]))
        return JSONResponse({"detail": printable(f"{where}: {first['msg']}")}, 422)
    status = (
        404 if isinstance(error, NotFoundError) else 503 if isinstance(error, StoreUnavailableError) else 400
    )
    return JSONResponse({"detail": printable(str(error))}, status)


def create_app(services: Services) -> FastAPI:
    app = FastAPI(
        title="Warpvane",
        version=version("warpvane"),
        description=_DESCRIPTION,
        # Their pages load scripts from the internet.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={UserError: _refuse, RequestValidationError: _refuse},
    )
    app.state.services = services
    for each in _ROUTES:
        app.include_router(each.router)
    app.openapi = cache(lambda: describe(app, _ROUTES))  # type: ignore[method-assign]

    # The browser would otherwise find the modules one level of imports at a time.
    scripts = STATIC.glob("js/**/*.js")
    modules = (each.relative_to(STATIC).as_posix() for each in scripts if each.stem != "theme")
    preloads = {"link": ",".join(f"</static/{each}>;rel=modulepreload" for each in modules)}

    def page() -> Response:
        return FileResponse(STATIC / "index.html", headers=_REVALIDATE | preloads)

    def alive() -> Response:
        return PlainTextResponse("ok\n")

    def ready() -> Response:
        try:
            cluster_names(services.database)
        except StoreUnavailableError:
            return PlainTextResponse("the database can't be reached\n", 503)
        return alive()

    def scrape(view: WholeView) -> Response:
        return Response(metrics.render(view, services.goodput), media_type=metrics.CONTENT_TYPE)

    plain: dict[str, Callable[..., Response]] = {
        **dict.fromkeys(_PAGES.split(), page),
        "/docs": manual.contents,
        "/docs/{name:path}": manual.page,
        "/healthz": alive,
        "/readyz": ready,
        "/metrics": scrape,
    }
    for path, handler in plain.items():
        app.add_api_route(path, handler, methods=["GET", "HEAD"], include_in_schema=False)
    webhook = pagerduty.PagerDutyWebhook(
        services.database, services.settings, services.prices.billing.project_of
    )
    app.add_api_route(pagerduty.PATH, webhook.receive, methods=["POST"], include_in_schema=False)
    app.mount("/static", _Files(directory=STATIC))
    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.add_middleware(Guards, settings=services.settings.web)
    return app
