"""`process`, and how a service opens its database."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Annotated

import typer

from sinks.database.connection import Database
from sinks.database.store import SqlStore
from stream_jobs.worker import Worker
from warpvane.cli.shared.options import (
    ConfigOption,
    DatabaseOption,
    KafkaOption,
    ListenOption,
    PriceOption,
    settings_from,
)
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.services import WorkerProbe
from warpvane.services.retention import pruning
from warpvane.settings.all import Settings

Drain = Annotated[
    bool, typer.Option("--drain", help="Exit once everything that is waiting has been handled.")
]


def process(
    database: DatabaseOption = None,
    kafka: KafkaOption = None,
    price: PriceOption = None,
    drain: Drain = False,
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


@contextmanager
def service_database(settings: Settings) -> Iterator[Database]:
    log_to_stderr(settings.service.log_format)
    with closing(Database(settings.database.url)) as database:
        if settings.database.auto_migrate:
            database.migrate()
        database.check_schema()
        yield database
