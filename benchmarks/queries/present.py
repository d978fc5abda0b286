"""The fleet as it is now: its last minutes, simulated, through the real pipeline and store."""

from schemas.clock import MINUTE_MS, to_ms
from sinks.clock import wall_clock
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.hardware import A100, H100, Kit
from warpvane.simulator.spec import FleetSpec

CLUSTERS = [f"cluster-{number}" for number in range(4)]
# Long enough for the ten minutes that the dashboard looks back over.
_MINUTES = 12
_KITS = {Kit(H100, "nvml"): 1, Kit(A100, "dcgm"): 1}


def store_the_present(database: Database, gpus: int) -> None:
    store, end_ms = SqlStore(database, Prices(PriceSettings())), to_ms(wall_clock())
    start_ms = (end_ms // MINUTE_MS - _MINUTES) * MINUTE_MS
    for seed, cluster in enumerate(CLUSTERS):
        spec = FleetSpec(seed=seed, gpus=gpus // len(CLUSTERS), interval_s=30, faults=0, start_ms=start_ms)
        runner = ClusterRunner(cluster, store, DetectionSettings())
        for record in Simulation(spec, kits=_KITS).records():
            if record.time_ms > end_ms:
                break
            runner.feed_record(record)
        runner.commit(checkpoint=True)
