"""`process`: the stream worker."""

import asyncio
from contextlib import nullcontext

from sinks.database.store import SqlStore
from stream_jobs.worker import Worker
from warpvane.cli.shared.database import service_database
from warpvane.cli.shared.options import (
    ConfigOption,
    DatabaseOption,
    DrainOption,
    KafkaOption,
    ListenOption,
    PriceOption,
    settings_from,
)
from warpvane.cli.shared.service import stop_on_signal
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.services import WorkerProbe
from warpvane.services.retention import pruning


def process(
    database: DatabaseOption = None,
    kafka: KafkaOption = None,
    price: PriceOption = None,
    drain: DrainOption = False,
    listen: ListenOption = None,
    config: ConfigOption = None,
) -> None:
    """Run a stream worker: telemetry in, incidents and cost out.

    Example: warpvane process --kafka 127.0.0.1:9092 --database postgresql://localhost/warpvane
    """
    settings = settings_from(config, database=database, kafka=kafka, prices=price, listen=listen)

    async def work(store: SqlStore) -> None:
        worker, stop = Worker(settings.kafka, settings.worker, settings.detection, store), stop_on_signal()
        async with monitored(settings.service, WorkerProbe(worker)):
            await worker.run(stop, drain)

    with service_database(settings) as opened, nullcontext() if drain else pruning(opened, settings):
        asyncio.run(work(SqlStore(opened, settings.price_list())))
