"""Notices nodes whose samples keep arriving but never reach the detectors."""

from dataclasses import dataclass

from schemas.clock import MINUTE_MS
from schemas.incidents import Severity
from schemas.store import Blindness
from schemas.text import duration, listed

# A spool that drains after an outage is late for a shorter time than this.
_ALERT_AFTER_MS = 5 * MINUTE_MS
# A new owner knows of no drops yet, which proves nothing until every node has had time to send.
_HEALTHY_AFTER_MS = MINUTE_MS
# An alert names only a few, and a flood of invented names must not fill the memory.
_MOST_NODES = 1_000
# Stands in for the node of a record that can't be read.
UNKNOWN_NODE = ""


@dataclass
class _Drops:
    first_ms: int
    last_ms: int
    reason: str
    # The count of evaluated samples at the first drop, which shows whether other nodes fare better.
    evaluated_before: int


class Unevaluated:
    def __init__(self) -> None:
        self.by_node: dict[str, _Drops] = {}
        self._evaluated = 0

    def note_dropped(self, node: str, reason: str, now_ms: int) -> None:
        drops = self.by_node.get(node)
        if drops and 0 <= now_ms - drops.last_ms <= _ALERT_AFTER_MS:
            drops.last_ms, drops.reason = now_ms, reason
        elif drops or len(self.by_node) < _MOST_NODES:
            self.by_node[node] = _Drops(now_ms, now_ms, reason, self._evaluated)

    def note_evaluated(self, node: str) -> None:
        self._evaluated += 1
        self.by_node.pop(node, None)
        self.by_node.pop(UNKNOWN_NODE, None)

    def blindness(self, cluster: str, now_ms: int) -> Blindness | None:
        # A node that has stopped sending is the business of `node_silent`.
        self.by_node = {
            node: drops for node, drops in self.by_node.items() if now_ms - drops.last_ms <= _ALERT_AFTER_MS
        }
        blind = {
            node: drops
            for node, drops in sorted(self.by_node.items())
            if drops.last_ms - drops.first_ms >= _ALERT_AFTER_MS
        }
        if not blind:
            return None
        oldest = min(blind.values(), key=lambda drops: drops.first_ms)
        nodes = tuple(node for node in blind if node != UNKNOWN_NODE)
        return Blindness(
            Severity.CRITICAL if oldest.evaluated_before == self._evaluated else Severity.WARNING,
            f"Samples from {listed(list(nodes)) if nodes else cluster} have arrived for "
            f"{duration((oldest.last_ms - oldest.first_ms) / 1000)} without being evaluated "
            f"({oldest.reason}), so those GPUs are unwatched.",
            "Read the logs of the worker and of those collectors. Late samples mean a slow link to Kafka, "
            "or a detection.lateness_s that is too short. For undecodable ones, upgrade the worker.",
            nodes,
        )

    def proves_health(self, watched_ms: int) -> bool:
        """Whether enough time without a failure has passed.

        After a restart, drops need time to show again.
        """
        return watched_ms >= (2 * _ALERT_AFTER_MS if self.by_node else _HEALTHY_AFTER_MS)
