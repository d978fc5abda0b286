"""How every stateful part goes into a snapshot and comes back."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

Section = Mapping[str, NDArray[Any]]
_Value = TypeVar("_Value")


class Stateful(Protocol):
    def save(self) -> Section: ...

    def restore(self, saved: Section) -> bool:
        """Take back what was saved if all of it fits. Otherwise stay as you are and return False."""


def to_section(value: object) -> Section:
    return {"json": np.frombuffer(msgspec.json.encode(value), np.uint8)}


def from_section(section: Section, shape: type[_Value]) -> _Value | None:
    try:
        return msgspec.json.decode(section["json"].tobytes(), type=shape)
    except (KeyError, msgspec.DecodeError):
        return None


def nest(name: str, section: Section) -> dict[str, NDArray[Any]]:
    """For a part that saves another along with itself."""
    return {f"{name}.{key}": array for key, array in section.items()}


def unnest(name: str, section: Section) -> Section:
    return {key.partition(".")[2]: array for key, array in section.items() if key.startswith(f"{name}.")}
