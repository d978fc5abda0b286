"""The open incidents as their owners see them, by subject and by node."""

from collections import defaultdict

from schemas.incidents import Incident


class Subjects:
    def __init__(self) -> None:
        self.by_kind: dict[str, dict[str, Incident]] = defaultdict(dict)
        # The nodes whose incidents have changed, for whoever keeps up with those to clear.
        self.changed_nodes: set[str] = set()
        self._by_node: dict[tuple[str, str], dict[str, Incident]] = {}

    def on_node(self, kind: str, node: str) -> list[Incident]:
        """By subject."""
        return [incident for _, incident in sorted(self._by_node.get((kind, node), {}).items())]

    def put(self, incident: Incident) -> None:
        if before := self.by_kind[incident.kind].get(incident.subject):
            self._take_off_nodes(before)
        self.by_kind[incident.kind][incident.subject] = incident
        for node in incident.nodes:
            self._by_node.setdefault((incident.kind, node), {})[incident.subject] = incident
        self.changed_nodes.update(incident.nodes)

    def remove(self, incident: Incident) -> None:
        self._take_off_nodes(self.by_kind[incident.kind].pop(incident.subject))

    def _take_off_nodes(self, incident: Incident) -> None:
        for node in set(incident.nodes):
            del (own := self._by_node[incident.kind, node])[incident.subject]
            if not own:
                del self._by_node[incident.kind, node]
        self.changed_nodes.update(incident.nodes)
