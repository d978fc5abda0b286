"""What the database has of a cluster, and whether that is fresh enough to act on."""

import time
from collections.abc import Iterable

from sqlalchemy import select

from collectors.cluster.api import NO_ANSWER, ApiError
from schemas.clock import to_datetime, to_ms
from schemas.cluster import STALE_CLUSTER_MS, ClusterNode, Pod, QueuedWork, Watcher, is_slurm
from schemas.errors import UserError
from schemas.text import duration
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import Scope, find_objects, open_incidents
from sinks.history.usage import read_usage

# No action is begun on an older snapshot.
ACT_WITHIN_S = 60


class StoredCluster:
    """A subclass reads its journal, then the live cluster, and then calls `read_stored`.

    In that order, the cluster shows all of the journal's actions, and the readings are the newest part.
    """

    def __init__(self, cluster: str, fresh_s: int, settings_table: str) -> None:
        self.cluster, self._fresh_s, self._settings_table = cluster, fresh_s, settings_table
        self._began_s = time.monotonic()

    def read_stored(self, database: Database) -> None:
        cluster = self.cluster
        objects = find_objects(database, Scope(cluster)).get(cluster, [])
        self.is_slurm = is_slurm(objects)
        self.stored_pods = {each.uid: each for each in objects if isinstance(each, Pod)}
        self.stored_nodes = {each.name: each for each in objects if isinstance(each, ClusterNode)}
        self.queued = [each for each in objects if isinstance(each, QueuedWork) and each.state == "waiting"]
        reported_ms = max((each.stated_ms for each in objects if isinstance(each, Watcher)), default=0)
        self.incidents = open_incidents(database, cluster)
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
            limit = f"{self._settings_table}.fresh_s is {self._fresh_s}"
            self.staleness = f"the readings of cluster {cluster} are {when}, and {limit}"
        elif to_ms(self.now) - reported_ms > STALE_CLUSTER_MS:
            self.staleness = f"collect-cluster hasn't stated the pods of cluster {cluster} lately"

    @property
    def age_s(self) -> float:
        # The monotonic clock stops while a machine is suspended.
        return max(time.monotonic() - self._began_s, (wall_clock() - self.now).total_seconds())

    def check_age(self, most_s: int = ACT_WITHIN_S) -> None:
        if (age_s := self.age_s) > most_s:
            raise ApiError(
                NO_ANSWER, f"what was read of the cluster is {duration(age_s)} old, too old to act on"
            )

    def is_fresh(self, time_ms: int | None) -> bool:
        return time_ms is not None and abs(to_ms(self.now) - time_ms) <= self._fresh_s * 1000

    def reporting_nodes(self) -> set[str]:
        return {gpu.node for gpu in self.gpus if self.is_fresh(gpu.heard_ms)}

    def check_identity(self, live_ids: Iterable[str]) -> None:
        """Names such as gpu-01 repeat from cluster to cluster, and UIDs don't. Slurm has only names."""
        nodes = (each.slurm.name if each.slurm else each.uid for each in self.stored_nodes.values())
        if not (stored := {*self.stored_pods, *nodes} - {""}):
            raise UserError(
                f"the database has no pods or nodes of {self.cluster}; is collect-cluster running?"
            )
        if not stored.isdisjoint(live_ids):
            return
        if self.is_slurm:
            raise UserError(
                f"Slurm has none of the nodes that the database has for {self.cluster}, so it is another"
                " cluster's; see --cluster and SLURM_CONF"
            )
        raise UserError(
            f"the API server has none of the pods and nodes that the database has for {self.cluster},"
            " so it is another cluster's; see --cluster, --kubeconfig and --context"
        )
