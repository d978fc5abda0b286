"""Which nodes have broken hardware, by their open incidents."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

from schemas.incidents import Blame, Incident, Severity
from sinks.incidents.faults import own_faults


class NodeFault(NamedTuple):
    node: str
    incident: Incident
    severity: Severity
    blame: Blame
    summary: str

    @property
    def is_away(self) -> bool:
        """Whether the fault comes and goes, and is absent just now."""
        return self.incident.cleared_at is not None

    @property
    def known_at(self) -> datetime:
        return self.incident.returned_at or self.incident.opened_at


def hardware_faults(incidents: Iterable[Incident]) -> dict[str, list[NodeFault]]:
    """By node, including the driver's faults. Current ones come first, and then the most severe."""
    faults: dict[str, list[NodeFault]] = defaultdict(list)
    for incident in incidents:
        for each in _own_faults(incident):
            if each.blame in ("hardware", "driver") and each.severity is not Severity.INFO:
                faults[each.node].append(each)
    return {
        node: sorted(own, key=lambda each: (each.is_away, -each.severity.rank))
        for node, own in faults.items()
    }


def _own_faults(incident: Incident) -> Iterator[NodeFault]:
    """As published, an incident also has the nodes of the job that it stopped, and its symptoms' severity."""
    own, entries = incident.own or incident, own_faults(incident)
    for each in entries:
        # While an intermittent fault is absent, every GPU has recovered and yet is suspect.
        if each.node and not each.is_in_work and (incident.cleared_at or not each.resolved_at):
            severity = incident.set_severity or each.severity
            yield NodeFault(each.node, incident, severity, each.blame, each.summary or own.summary)
    for node in () if entries else {gpu.node for gpu in own.gpus} or own.nodes:
        yield NodeFault(
            node, incident, incident.set_severity or own.severity, incident.own_blame, own.summary
        )
