"""A snapshot of a cluster: its objects from the API server, and its GPUs' usage from the database."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from urllib.parse import quote

from sqlalchemy import select

from collectors.cluster.api import NOT_FOUND, Api, ApiError, Json
from schemas.clock import to_datetime, to_ms
from schemas.cluster import STALE_CLUSTER_MS, ClusterNode, Pod, QueuedWork, Watcher, is_slurm
from schemas.errors import UserError
from schemas.text import duration
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import Scope, find_objects, open_incidents
from sinks.database.reclaim_log import Journal
from sinks.history.usage import read_usage
from sinks.incidents.lessons import find_lessons
from warpvane.control.reclaim import gangs
from warpvane.control.reclaim.objects import (
    Budget,
    LivePod,
    read_budget,
    read_live_node,
    read_live_pod,
    zone_of,
)
from warpvane.control.reclaim.wording import ENABLED, OPT_IN_LABEL


class ClusterSnapshot:
    def __init__(self, database: Database, api: Api, cluster: str, fresh_s: int) -> None:
        self.cluster, self._fresh_s, self._api = cluster, fresh_s, api
        self._began_s = time.monotonic()
        # The log is read first, so that the cluster shows all its actions. Usage is read last, to be newest.
        self.journal = Journal(database, cluster)
        self._read_cluster()
        objects = find_objects(database, Scope(cluster)).get(cluster, [])
        if is_slurm(objects):
            raise UserError(f"{cluster} is a Slurm cluster, and reclaim acts only on Kubernetes")
        self.stored_pods = {each.uid: each for each in objects if isinstance(each, Pod)}
        self.stored_nodes = {each.name: each for each in objects if isinstance(each, ClusterNode)}
        self.queued = [each for each in objects if isinstance(each, QueuedWork) and each.state == "waiting"]
        reported_ms = max((each.stated_ms for each in objects if isinstance(each, Watcher)), default=0)
        self._check_identity()
        self.incidents = open_incidents(database, cluster)
        self.lessons = [each for each in find_lessons(database) if each.incident.cluster == cluster]
        usage, clusters = read_usage(database, cluster), tables.clusters.c
        with database.transaction(write=False) as connection:
            is_live = connection.scalar(select(clusters.live).where(clusters.name == cluster))
        self.now = wall_clock()
        self.gpus = usage.gpus if usage else ()
        self.measured_until = to_datetime(usage.minutes_end_ms if usage else 0)
        # Why nothing may be decided just now.
        self.staleness = ""
        if usage is None or not is_live:
            self.staleness = f"no worker has stored live readings of cluster {cluster}"
        elif not self.is_fresh(usage.minutes_end_ms):
            age_s = (self.now - self.measured_until).total_seconds()
            when = f"{duration(age_s)} old" if age_s > 0 else f"{duration(-age_s)} ahead of this clock"
            self.staleness = f"the readings of cluster {cluster} are {when}, and reclaim.fresh_s is {fresh_s}"
        elif to_ms(self.now) - reported_ms > STALE_CLUSTER_MS:
            self.staleness = f"collect-cluster hasn't stated the pods of cluster {cluster} lately"
        gang_keys = ((pod.uid, pod.gang_keys) for pod in self.pods.values())
        members = ([self.pods[uid] for uid in uids] for uids in gangs.join(gang_keys, self.stored_pods))
        self.gangs = [
            sorted(gang, key=lambda pod: pod.name)
            for gang in members
            if any(pod.gpus or pod.has_claims for pod in gang)
        ]

    @property
    def age_s(self) -> float:
        # The monotonic clock stops while a machine is suspended.
        return max(time.monotonic() - self._began_s, (wall_clock() - self.now).total_seconds())

    def is_fresh(self, time_ms: int | None) -> bool:
        return time_ms is not None and abs(to_ms(self.now) - time_ms) <= self._fresh_s * 1000

    def _list(self, path: str, fields: str = "") -> Iterator[Json]:
        return (item for page in self._api.pages(path, fields) for item in page["items"] or ())

    def _read_cluster(self) -> None:
        self.nodes = {node.name: node for node in map(read_live_node, self._list("/api/v1/nodes"))}
        self.opted_in = {
            item["metadata"]["name"]
            for item in self._list("/api/v1/namespaces")
            if (item["metadata"].get("labels") or {}).get(OPT_IN_LABEL) == ENABLED
        }
        self.budgets: dict[str, list[Budget]] = defaultdict(list)
        for item in self._list("/apis/policy/v1/poddisruptionbudgets"):
            self.budgets[item["metadata"]["namespace"]].append(read_budget(item))
        # Pods without GPUs too, since they take a node's CPUs and memory.
        items = self._list("/api/v1/pods", "status.phase!=Succeeded,status.phase!=Failed")
        self.pods = {pod.uid: pod for pod in map(read_live_pod, items) if pod}
        volume_of = cache(self._volume_of)
        for pod in self.pods.values():
            if pod.state == "waiting" and pod.gpus and pod.claims:
                self.pods[pod.uid] = _with_volumes(
                    pod, [volume_of(pod.namespace, each) for each in pod.claims]
                )

    def _volume_of(self, namespace: str, claim: str) -> Json | None:
        try:
            path = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/{_part(claim)}"
            name = self._api.send("GET", path)["spec"].get("volumeName")
            return self._api.send("GET", f"/api/v1/persistentvolumes/{_part(name)}") if name else None
        except ApiError as error:
            if error.status != NOT_FOUND:
                raise
        return None

    def _check_identity(self) -> None:
        """Names such as gpu-01 repeat from cluster to cluster, and UIDs don't."""
        stored = {*self.stored_pods, *(each.uid for each in self.stored_nodes.values() if each.uid)}
        if not stored:
            raise UserError(
                f"the database has no pods or nodes of {self.cluster}; is collect-cluster running?"
            )
        if stored.isdisjoint([*self.pods, *(node.uid for node in self.nodes.values())]):
            raise UserError(
                f"the API server has none of the pods and nodes that the database has for {self.cluster},"
                " so it is another cluster's; see --cluster, --kubeconfig and --context"
            )


def _part(name: str) -> str:
    """Anyone who can make a pod can name its claim, so that must not steer the request."""
    return quote(name, safe="").replace(".", "%2E")


def _with_volumes(pod: LivePod, volumes: list[Json | None]) -> LivePod:
    if None in volumes:
        return replace(pod, obstacle=pod.obstacle or "it has a volume claim that isn't bound yet")
    return replace(pod, volume_zones=tuple(map(zone_of, filter(None, volumes))))
