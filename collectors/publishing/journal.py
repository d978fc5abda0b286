"""The interface that a collector's parts need of its spool, so that recorded data can use those parts too."""

from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from schemas.events import Event

_Value = TypeVar("_Value")


class Journal(Protocol):
    def add(self, event: Event) -> None: ...

    def together(self) -> AbstractContextManager[None]: ...

    def remember(self, name: str, value: object) -> None: ...

    def recall(self, name: str, shape: type[_Value]) -> _Value | None: ...
