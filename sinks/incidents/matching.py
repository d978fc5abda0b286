"""Which incidents a route or a silence means."""

from typing import Annotated

from msgspec import Struct

from schemas.incidents import KINDS_OF_MANY_FAULTS, Blame, Incident, Severity
from schemas.matching import NOT_EMPTY, WORK_FIELDS, Names, conditions_of, meets


class Matcher(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Every field that is given must match one of its values. Names may hold `*` and `?`."""

    kind: Names = ()
    cause: Names = ()
    severity: Severity | Annotated[tuple[Severity, ...], NOT_EMPTY] = ()
    blame: Blame | Annotated[tuple[Blame, ...], NOT_EMPTY] = ()
    cluster: Names = ()
    pool: Names = ()
    namespace: Names = ()
    team: Names = ()
    user: Names = ()
    workload: Names = ()
    node: Names = ()
    id: Names = ()

    def conditions(self) -> dict[str, tuple[str, ...]]:
        return conditions_of(self, Matcher.__struct_fields__)

    def matches(self, incident: Incident) -> bool:
        return all(
            meets(field, names_of(incident, field), patterns) for field, patterns in self.conditions().items()
        )

    def means_hardware(self, fault: Incident) -> bool:
        """Whether it is meant for a hardware fault that it matches.

        One that says only whose work it is about matches a dead GPU because that work happened to be on it.
        """
        if not any(getattr(self, field) for field in WORK_FIELDS):
            return True
        names_kind = bool(self.kind) and fault.kind not in KINDS_OF_MANY_FAULTS
        return names_kind or bool(self.blame or self.cause or self.node or self.id)


def names_of(incident: Incident, field: str) -> tuple[str | None, ...]:
    if field == "node":
        return incident.nodes
    if field == "workload":
        return incident.workload, incident.job or None
    return (getattr(incident, field) or None,)
