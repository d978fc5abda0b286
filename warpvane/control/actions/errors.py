"""The errors of actions: why one wasn't done, with the HTTP status to answer."""

from http import HTTPStatus

from schemas.errors import UserError
from schemas.text import printable


class UnsupportedError(Exception):
    """The action doesn't apply to this kind of work, or to work in this state."""


class ActionError(UserError):
    def __init__(self, why: str, status: HTTPStatus = HTTPStatus.CONFLICT) -> None:
        super().__init__(printable(f"{why[:1].upper()}{why[1:].rstrip('.')}."))
        self.status = status
