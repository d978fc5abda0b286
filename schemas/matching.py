"""How the conditions of routes, silences, overrides, exemptions and rules match names."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, TypeVar

from msgspec import Meta

_Name = TypeVar("_Name", bound=str)
# An empty one would match everything, which is the opposite of how it reads.
NOT_EMPTY = Meta(min_length=1)
Names = Annotated[str, NOT_EMPTY] | Annotated[tuple[str, ...], NOT_EMPTY]
# The conditions that say whose work something is.
WORK_FIELDS = ("namespace", "team", "user", "workload")


def as_tuple(names: _Name | tuple[_Name, ...]) -> tuple[_Name, ...]:
    return names if isinstance(names, tuple) else (names,)


def is_among(name: str | None, patterns: Iterable[str]) -> bool:
    # A name with brackets in it must match itself, though it isn't its own pattern.
    return name is not None and any(name == each or fnmatchcase(name, each) for each in patterns)


def literally(name: str) -> str:
    """The pattern that matches only that name, since a workload may be called `*`."""
    return re.sub(r"([*?\[])", r"[\1]", name)


def conditions_of(settings: object, fields: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Those of the fields that are given."""
    return {field: as_tuple(given) for field in fields if (given := getattr(settings, field))}


def meets(field: str, names: Sequence[str | None], patterns: Sequence[str]) -> bool:
    """`names` are a thing's several nodes, or the several spellings of any other name.

    >>> meets("workload", ["train", "ml/train"], ["ml/*"]), meets("node", ["a1", "b1"], ["a*"])
    (True, False)
    """
    found = [is_among(name, patterns) for name in names]
    # Work on one node must not hide a fault that has spread to others.
    return any(found) and (field != "node" or all(found))
