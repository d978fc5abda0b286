"""Who the caller is, and signing in and out."""

from typing import Annotated

from fastapi import Request, Response
from msgspec import Struct
from pydantic import BaseModel, Field

from detectors.scheduling.causes import Cause
from warpvane.names import all_kinds
from warpvane.reports.waiting import CAUSE_WORDS
from warpvane.web.access import Identity, Proof
from warpvane.web.api import Caller, Routes, Services, Shared
from warpvane.web.cookies import cookie_name
from warpvane.web.settings import Role

routes = Routes("session")


class Session(Struct):
    name: str
    role: Role
    # Null is all of them.
    projects: list[str] | None
    can_sign_out: bool
    simulated: bool
    currency: str
    billing_timezone: str
    incident_kinds: list[str]
    # Null for a caller who hasn't signed in.
    signed_in_by: Proof | None
    # On the server, and readable only by the user who started it. Null where there is no such link.
    sign_in_link_file: str | None
    # How to word each `cause` of waiting work.
    waiting_causes: dict[Cause, str]


class SignIn(BaseModel):
    token: Annotated[str, Field(max_length=4096)]


class SignedOut(Struct):
    message: str = "signed out"


def _session(shared: Services, caller: Identity) -> Session:
    projects = None if caller.scope is None else sorted(caller.scope)
    about = shared.simulated, shared.prices.currency, shared.prices.billing.timezone, all_kinds()
    signing_in = caller.proof, shared.access.link.path
    return Session(caller.name, caller.role, projects, caller.by_session, *about, *signing_in, CAUSE_WORDS)


@routes.get("/session")
def get_session(shared: Shared, caller: Caller) -> Session:
    """Who you are, and what holds for every answer."""
    return _session(shared, caller)


@routes.post("/session")
def sign_in(body: SignIn, shared: Shared, request: Request, response: Response) -> Session:
    """Trade a token or a sign-in link's code for a cookie. Programs send `Authorization: Bearer` instead."""
    cookie, caller = shared.access.open_session(body.token, request)
    response.set_cookie(
        cookie_name(request),
        str(cookie),
        max_age=shared.settings.web.session_hours * 3600,
        httponly=True,
        samesite="strict",
        secure=request.headers.get("origin", "").startswith("https:"),
    )
    return _session(shared, caller)


@routes.delete("/session")
def sign_out(shared: Shared, request: Request, response: Response) -> SignedOut:
    """End the cookie's session, so that no copy of the cookie works either."""
    shared.access.end_session(request, shared.database)
    response.delete_cookie(cookie_name(request), httponly=True, samesite="strict")
    return SignedOut()
