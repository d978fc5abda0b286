"""A snapshot of a cluster: its objects from the API server, and its GPUs' usage from the database."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from urllib.parse import quote

from collectors.cluster.api import NOT_FOUND, Api, ApiError, Json
from schemas.cluster import NODE_NAME_KEY, Constraints, Requirement
from schemas.errors import UserError
from sinks.database.connection import Database
from sinks.database.reclaim_log import RECLAIM_LOG
from sinks.database.repair_log import REPAIR_LOG
from sinks.incidents.lessons import find_lessons
from warpvane.control import gangs
from warpvane.control.journal import Journal
from warpvane.control.live_objects import (
    UNFINISHED,
    Budget,
    LivePod,
    list_items,
    read_budget,
    read_live_node,
    read_live_pod,
    zone_of,
)
from warpvane.control.marks import ENABLED, RECLAIM_LABEL
from warpvane.control.stored_cluster import StoredCluster


class ClusterSnapshot(StoredCluster):
    def __init__(self, database: Database, api: Api, cluster: str, fresh_s: int) -> None:
        super().__init__(cluster, fresh_s, "reclaim")
        self._api = api
        self.journal = Journal(database, RECLAIM_LOG, cluster)
        self.repairs = Journal(database, REPAIR_LOG, cluster).states
        self._read_cluster()
        self.read_stored(database)
        if self.is_slurm:
            raise UserError(f"{cluster} is a Slurm cluster, and reclaim acts only on Kubernetes")
        self.check_identity([*self.pods, *(node.uid for node in self.nodes.values())])
        self.lessons = [each for each in find_lessons(database) if each.incident.cluster == cluster]
        gang_keys = ((pod.uid, pod.gang_keys) for pod in self.pods.values())
        members = ([self.pods[uid] for uid in uids] for uids in gangs.join(gang_keys, self.stored_pods))
        self.gangs = [
            sorted(gang, key=lambda pod: pod.name)
            for gang in members
            if any(pod.gpus or pod.has_claims for pod in gang)
        ]

    def _read_cluster(self) -> None:
        self.nodes = {node.name: node for node in map(read_live_node, list_items(self._api, "/api/v1/nodes"))}
        self.opted_in = {
            item["metadata"]["name"]
            for item in list_items(self._api, "/api/v1/namespaces")
            if (item["metadata"].get("labels") or {}).get(RECLAIM_LABEL) == ENABLED
        }
        self.budgets: dict[str, list[Budget]] = defaultdict(list)
        for item in list_items(self._api, "/apis/policy/v1/poddisruptionbudgets"):
            self.budgets[item["metadata"]["namespace"]].append(read_budget(item))
        # Pods without GPUs too, since they take a node's CPUs and memory.
        items = list_items(self._api, "/api/v1/pods", UNFINISHED)
        self.pods = {pod.uid: pod for pod in map(read_live_pod, items) if pod}
        self._read_volumes()

    def _read_volumes(self) -> None:
        """Of waiting pods that want GPUs, and of their gangs' other members, which must start too."""
        users: dict[tuple[str, str], list[LivePod]] = defaultdict(list)
        for pod in self.pods.values():
            for claim in pod.volume_claims if pod.state in ("starting", "running") else ():
                users[pod.namespace, claim].append(pod)
        waiting = [pod for pod in self.pods.values() if pod.state == "waiting"]
        gpu_gangs = {key for pod in waiting if pod.gpus for key in pod.gang_keys}
        volume_of = cache(self._volume_of)
        for pod in waiting:
            for claim in pod.volume_claims if pod.gpus or pod.gang_keys & gpu_gangs else ():
                volume, others = volume_of(pod.namespace, claim), users[pod.namespace, claim]
                self.pods[pod.uid] = _with_volume(self.pods[pod.uid], claim, volume, others)

    def _volume_of(self, namespace: str, claim: str) -> Json | None:
        try:
            path = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{_part(claim)}"
            name = self._api.send("GET", path)["spec"].get("volumeName")
            return self._api.send("GET", f"/api/v1/persistentvolumes/{_part(name)}") if name else None
        except ApiError as error:
            if error.status != NOT_FOUND:
                raise
        return None


def _part(name: str) -> str:
    """Anyone who can make a pod can name its claim, so that must not steer the request."""
    return quote(name, safe="").replace(".", "%2E")


def _with_volume(pod: LivePod, claim: str, volume: Json | None, users: list[LivePod]) -> LivePod:
    """`users` are the pods that have the claim on a node now."""
    if volume is None:
        return replace(pod, obstacle=pod.obstacle or "it has a volume claim that isn't bound yet")
    modes, zones = volume["spec"].get("accessModes"), [zone_of(volume)]
    if users and modes == ["ReadWriteOncePod"]:
        held = f"its volume claim {claim} is for one pod at a time, and {users[0].name} has it"
        return replace(pod, obstacle=pod.obstacle or held)
    if users and modes == ["ReadWriteOnce"]:
        # The scheduler would bind the pod to another node, where it would hold GPUs and never start.
        attached = Requirement(NODE_NAME_KEY, "In", tuple(sorted({each.node for each in users})))
        zones.append(Constraints(((attached,),)))
    return replace(pod, volume_zones=(*pod.volume_zones, *zones))
