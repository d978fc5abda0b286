"""What the parts of a collector ask of its spool, so that recorded data can pass through them too."""

from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from schemas.events import Event

_Value = TypeVar("_Value")


class Journal(Protocol):
    def add(self, event: Event) -> None: ...

    def together(self) -> AbstractContextManager[None]: ...

    def remember(self, name: str, value: object) -> None: ...

    def recall(self, name: str, shape: type[_Value]) -> _Value | None: ...
