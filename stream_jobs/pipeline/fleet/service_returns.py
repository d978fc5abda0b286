"""The nodes that were put back in service while they had open incidents."""

from msgspec import Struct

from detectors.arrays.state import Section, from_section, to_section
from schemas.incidents import Incident

# A node that is put back as soon as it has booted is ready before its collector is.
STARTS_WITHIN_MS = 120_000


class ServiceReturn(Struct):
    at_ms: int
    # Those that have neither ended nor been found to be still there.
    incident_ids: list[str]


class ServiceReturns:
    def __init__(self) -> None:
        self.by_node: dict[str, ServiceReturn] = {}

    def awaits(self, own: Incident, at_ms: int) -> bool:
        """Whether the next readings are yet to show if the incident's trouble is still there."""
        returns = filter(None, map(self.by_node.get, own.nodes))
        return any(own.id in each.incident_ids and at_ms - each.at_ms < STARTS_WITHIN_MS for each in returns)

    def save(self) -> Section:
        return to_section(self.by_node)

    def restore(self, saved: Section) -> bool:
        self.by_node = (found := from_section(saved, dict[str, ServiceReturn])) or {}
        return found is not None
