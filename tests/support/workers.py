"""A worker in the test's own process, so that it can be patched."""

import asyncio
import threading
from contextlib import closing, contextmanager

from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.settings import WorkerSettings
from stream_jobs.worker import Worker
from warpvane.services.monitoring.services import WorkerProbe


@contextmanager
def working(deployment):
    with closing(Database(deployment.url)) as database, closing(asyncio.new_event_loop()) as loop:
        database.migrate()
        settings, stop = WorkerSettings(deployment.kafka.anomaly_topic, commit_every_s=1), asyncio.Event()
        worker = Worker(
            deployment.kafka, settings, DetectionSettings(), SqlStore(database, Prices(PriceSettings()))
        )
        thread = threading.Thread(target=loop.run_until_complete, args=(worker.run(stop),))
        thread.start()
        try:
            yield WorkerProbe(worker)
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()
