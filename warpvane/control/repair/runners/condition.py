"""Asks a repairer, such as medik8s, for the remedy with a condition on the Node."""

from collectors.cluster.api import Json
from schemas.cluster import REPAIR_MARK
from sinks.clock import wall_clock
from sinks.database.repair_log import Repair
from warpvane.control.repair.kubernetes import Kubernetes
from warpvane.control.repair.runners.runner import Outcome
from warpvane.control.repair.scheduler import RefusedError


class Condition:
    def __init__(self, kubernetes: Kubernetes, condition: str, repair: Repair) -> None:
        self._kubernetes, self._repair, self._node = kubernetes, repair, repair.scheduler_name
        self._type, _, self._status = condition.partition("=")

    @property
    def name(self) -> str:
        return f"whatever acts on the Node condition {self._type}={self._status}"

    def _all(self) -> list[Json]:
        found: list[Json] = self._kubernetes.items[self._node].get("status", {}).get("conditions") or []
        return found

    def _is_ours(self, condition: Json, id: str = "") -> bool:
        return bool(
            condition["type"] == self._type and condition.get("message", "").startswith(f"{REPAIR_MARK} {id}")
        )

    def outcome(self, has_begun: bool) -> Outcome:
        ours = next((each for each in self._all() if self._is_ours(each, self._repair.id)), None)
        if ours is None and not has_begun:
            return Outcome("absent")
        # A repairer can say that it is done by changing the condition or removing it.
        return Outcome("unwatched" if ours and ours["status"] == self._status else "succeeded")

    def start(self, timeout_s: int) -> None:
        others = [each for each in self._all() if not self._is_ours(each)]
        if any(each["type"] == self._type for each in others):
            raise RefusedError("something else, such as EKS's node monitoring agent, writes that condition")
        stamp, repair = f"{wall_clock():%Y-%m-%dT%H:%M:%SZ}", self._repair
        ours = {
            "type": self._type,
            "status": self._status,
            "reason": repair.remedy.capitalize(),
            "message": f"{REPAIR_MARK} {repair.id}: {repair.faults[0].summary}",
            "lastHeartbeatTime": stamp,
            "lastTransitionTime": stamp,
        }
        self._write([*others, ours])

    def stop(self, is_node_gone: bool = False) -> None:
        if not is_node_gone and any(map(self._is_ours, self._all())):
            self._write([each for each in self._all() if not self._is_ours(each)])

    def _write(self, conditions: list[Json]) -> None:
        """A merge patch replaces the whole list, so it must fail if kubelet has written since."""
        patch = {"metadata": self._kubernetes.as_read(self._node), "status": {"conditions": conditions}}
        self._kubernetes.api.send("PATCH", f"/api/v1/nodes/{self._node}/status", patch)
