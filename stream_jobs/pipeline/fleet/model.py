"""A cluster's current state, apart from its readings and its incidents."""

from detectors.baselines.table import Baselines
from detectors.window import Placement
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.inventories import Inventories
from stream_jobs.pipeline.fleet.node_status import NodeStatusTracker
from stream_jobs.pipeline.fleet.replicas import Replicas
from stream_jobs.pipeline.fleet.state import Fleet


class ClusterModel:
    def __init__(self, baselines: Baselines, booting_s: int) -> None:
        self.fleet = Fleet(Placement(), baselines)
        self.cache = ClusterCache()
        self.status = NodeStatusTracker(self.fleet, self.cache, booting_s)
        self.replicas = Replicas(self.fleet, self.cache)
        self.inventories = Inventories()
