"""Which incidents a route or a silence means."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from msgspec import Struct

from schemas.incidents import Blame, Incident, Severity

Names = str | tuple[str, ...]
_Name = TypeVar("_Name", bound=str)


def as_tuple(names: _Name | tuple[_Name, ...]) -> tuple[_Name, ...]:
    return names if isinstance(names, tuple) else (names,)


def is_among(name: str | None, patterns: Iterable[str]) -> bool:
    # A name with brackets in it must match itself, though it isn't its own pattern.
    return name is not None and any(name == each or fnmatchcase(name, each) for each in patterns)


class Matcher(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Every field that is given must match one of its values. Names may hold `*` and `?`."""

    kind: Names = ()
    severity: Severity | tuple[Severity, ...] = ()
    blame: Blame | tuple[Blame, ...] = ()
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
        for name, patterns in self.conditions().items():
            if name == "node":
                # Work on one node must not hide a fault that has spread to others.
                found = bool(incident.nodes) and all(is_among(node, patterns) for node in incident.nodes)
            elif name == "workload":
                found = is_among(incident.workload, patterns) or is_among(incident.job or None, patterns)
            else:
                found = is_among(getattr(incident, name), patterns)
            if not found:
                return False
        return True
