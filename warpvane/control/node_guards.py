"""What must hold before `reclaim` or `repair` takes a node out of service."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime

from schemas.cluster import ClusterNode
from schemas.incidents import Severity
from sinks.incidents.faults import is_drill
from warpvane.control.hardware_faults import NodeFault


def is_actionable(fault: NodeFault) -> bool:
    """Whether it is critical, present and real."""
    incident = fault.incident
    return fault.severity is Severity.CRITICAL and not (fault.is_away or incident.muted or is_drill(incident))


def is_known_by(faults: Sequence[NodeFault], at: datetime) -> bool:
    """Whether none of the faults has begun or come back since."""
    return all(each.known_at <= at for each in faults)


def why_another_machine(
    stored: ClusterNode | None, uid: str, joined_at: datetime | None, faults: Sequence[NodeFault]
) -> str:
    """A cloud gives a new machine the name of the one that it replaces."""
    if stored is None or stored.uid != uid:
        return "it is not the node that the database knows by that name"
    if joined_at and all(each.known_at < joined_at for each in faults):
        return "it joined after the fault, which may have been another machine's of that name"
    return ""


class OutOfService:
    """Counts each pool's nodes, and those that are out of service for any reason."""

    def __init__(self, pools_by_node: Mapping[str, Collection[str]], out: Iterable[str]) -> None:
        self._pools_by_node = pools_by_node
        self.sizes = Counter(pool for pools in pools_by_node.values() for pool in pools)
        self._out: set[str] = set()
        self._counts: Counter[str] = Counter()
        for name in out:
            self.take(name)

    def over_cap(self, name: str, most_pct: int, always_allowed: int = 0) -> tuple[str, int] | None:
        """A pool that taking this node would put over the cap, and how many of its nodes would be out."""
        for pool in self._pools_by_node[name]:
            out = self._counts[pool] + (name not in self._out)
            if out > always_allowed and 100 * out > most_pct * self.sizes[pool]:
                return pool, out
        return None

    def take(self, name: str) -> None:
        if name not in self._out:
            self._out.add(name)
            self._counts.update(self._pools_by_node.get(name, ()))
