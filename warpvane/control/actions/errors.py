"""Why an action wasn't done, with the HTTP status that says so."""

from http import HTTPStatus

from schemas.errors import UserError
from schemas.text import printable


class UnsupportedError(Exception):
    """Why this kind of work, or work in this state, can't have that done to it."""


class ActionError(UserError):
    def __init__(self, why: str, status: HTTPStatus = HTTPStatus.CONFLICT) -> None:
        super().__init__(printable(f"{why[:1].upper()}{why[1:].rstrip('.')}."))
        self.status = status
