"""Which nodes have broken hardware, by their open incidents."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from schemas.incidents import Incident, Severity


class Fault(NamedTuple):
    incident: Incident
    severity: Severity
    summary: str


def hardware_faults(incidents: Iterable[Incident]) -> dict[str, list[Fault]]:
    """By node, the gravest first, counting the driver's. Each incident speaks for its own part alone.

    As published, it also has the nodes of the job that it stopped, and its symptoms' severity.
    """
    faults: dict[str, list[Fault]] = defaultdict(list)
    for incident in incidents:
        own = incident.own or incident
        severity = incident.set_severity or own.severity
        if incident.blame in ("hardware", "driver") and severity is not Severity.INFO:
            for node in {gpu.node for gpu in own.gpus} or own.nodes:
                faults[node].append(Fault(incident, severity, own.summary))
    return {node: sorted(own, key=lambda each: -each.severity.rank) for node, own in faults.items()}
