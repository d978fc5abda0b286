"""Which incidents a route or a silence means."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from schemas.incidents import Blame, Incident, Severity

_Name = TypeVar("_Name", bound=str)
# An empty one would match everything, which is the opposite of how it reads.
_NOT_EMPTY = Meta(min_length=1)
Names = Annotated[str, _NOT_EMPTY] | Annotated[tuple[str, ...], _NOT_EMPTY]


def as_tuple(names: _Name | tuple[_Name, ...]) -> tuple[_Name, ...]:
    return names if isinstance(names, tuple) else (names,)


def is_among(name: str | None, patterns: Iterable[str]) -> bool:
    # A name with brackets in it must match itself, though it isn't its own pattern.
    return name is not None and any(name == each or fnmatchcase(name, each) for each in patterns)


class Matcher(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Every field that is given must match one of its values. Names may hold `*` and `?`."""

    kind: Names = ()
    cause: Names = ()
    severity: Severity | Annotated[tuple[Severity, ...], _NOT_EMPTY] = ()
    blame: Blame | Annotated[tuple[Blame, ...], _NOT_EMPTY] = ()
    cluster: Names = ()
    namespace: Names = ()
    team: Names = ()
    workload: Names = ()
    node: Names = ()
    id: Names = ()

    def conditions(self) -> dict[str, tuple[str, ...]]:
        given = {name: as_tuple(getattr(self, name)) for name in Matcher.__struct_fields__}
        return {name: patterns for name, patterns in given.items() if patterns}

    def matches(self, incident: Incident) -> bool:
        for field in Matcher.__struct_fields__:
            if given := getattr(self, field):
                found = [is_among(name, as_tuple(given)) for name in names_of(incident, field)]
                # Work on one node must not hide a fault that has spread to others.
                if not (any(found) and (field != "node" or all(found))):
                    return False
        return True


def names_of(incident: Incident, field: str) -> tuple[str | None, ...]:
    if field == "node":
        return incident.nodes
    return (incident.workload, incident.job or None) if field == "workload" else (getattr(incident, field),)
